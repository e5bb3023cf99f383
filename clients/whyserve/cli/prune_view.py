"""Prints a pruning result."""

from collections import defaultdict
from collections.abc import Sequence

from whyserve import terminal
from whyserve.reports.wording import describe_image_handling
from whyserve.v1 import prune_pb2

_MAX_GROUPS, _MAX_CLASSES, _MAX_NAMES = 20, 12, 3
_METRIC_HEADINGS = {
    "holdout_accuracy": "Hold-out accuracy",
    "holdout_agreement": "Hold-out agreement",
    "accuracy": "In-sample accuracy",
    "agreement": "In-sample agreement",
}


def print_prune_result(result: prune_pb2.PruneResult) -> None:
    _print_headline(result)
    _print_stages(result)
    _print_holdout_loss(result)
    if not result.layer and len(result.stages) > 1:
        _print_table(
            ["Layer", "Units before", "After"],
            [[layer.name, f"{layer.before:,}", f"{layer.after:,}"] for layer in result.layers],
        )
    _print_unpruned_layers(result.left_whole)
    _print_recall(result.recall)
    if result.trials:
        _print_trials(result)
    if result.layer:
        _print_origins(result.stages[-1].origins)
    for line in describe_image_handling(result.image_handling):
        terminal.print_line(line, "dim")


def _print_table(headers: list[str], rows: list[list[str]]) -> None:
    terminal.create_console().print(
        terminal.build_table(headers, rows, right_aligned=range(1, len(headers))), ""
    )


def _print_headline(result: prune_pb2.PruneResult) -> None:
    first, last = result.stages[0], result.stages[-1]
    source = f"{result.model.name} version {result.model.version}"
    if result.layer:
        terminal.print_line(
            f"{source}, layer {result.layer}: {last.units} of {first.units} units kept", "bold"
        )
    else:
        terminal.print_line(f"{source}, all layers", "bold")
    if result.limit_exceeded:
        terminal.print_line("Rejected: the pruned model exceeds the limit on the hold-out.", "bold red")
    if result.pruned:
        terminal.print_line(
            f"{first.parameters / last.parameters:.2f} times fewer parameters, {result.speedup:.2f} times "
            f"as fast in batches, {result.bytes_before / 1e6:,.2f} MB to {result.bytes_after / 1e6:,.2f} MB"
        )
    terminal.print_line("")


def _print_stages(result: prune_pb2.PruneResult) -> None:
    metrics = [name for name in _METRIC_HEADINGS if name == "agreement" or result.stages[-1].HasField(name)]
    sizes = {"units": "Units", "parameters": "Parameters"} if result.layer else {"parameters": "Parameters"}
    rows = [
        [
            stage.name,
            *(f"{getattr(stage, name):,}" for name in sizes),
            *(f"{getattr(stage, name):.2%}" for name in metrics),
        ]
        for stage in result.stages
    ]
    _print_table(["Stage", *sizes.values(), *map(_METRIC_HEADINGS.__getitem__, metrics)], rows)


def _print_holdout_loss(result: prune_pb2.PruneResult) -> None:
    if not result.HasField("holdout_loss_bound"):
        return
    original, pruned = result.stages[0], result.stages[-1]
    if pruned.HasField("holdout_accuracy"):
        metric, loss = "accuracy", original.holdout_accuracy - pruned.holdout_accuracy
    else:
        metric, loss = "agreement", 1 - pruned.holdout_agreement
    limit_text = f" (limit {100 * result.max_loss:g})" if result.HasField("max_loss") else ""
    terminal.print_line(
        f"Hold-out {metric} loss: {100 * loss:.2f} points, 95% upper bound "
        f"{100 * result.holdout_loss_bound:.2f}{limit_text}.",
        "bold",
    )
    terminal.print_line("")


def _print_unpruned_layers(layers: Sequence[prune_pb2.LeftWhole]) -> None:
    names = defaultdict(list)
    for layer in layers:
        names[layer.reason].append(layer.name)
    for reason, layer_names in list(names.items())[:_MAX_GROUPS]:
        more = f" and {len(layer_names) - _MAX_NAMES} more" * (len(layer_names) > _MAX_NAMES)
        terminal.print_line(f"Not pruned: {', '.join(layer_names[:_MAX_NAMES])}{more}, as {reason}.")
    if len(names) > _MAX_GROUPS:
        terminal.print_line("More layers were not pruned (see --json).", "dim")
    if names:
        terminal.print_line("")


def _print_recall(classes: Sequence[prune_pb2.ClassRecall]) -> None:
    worst_classes = sorted(classes, key=lambda recall: recall.after - recall.before)[:_MAX_CLASSES]
    rows = [
        [recall.label, f"{recall.count:,}", f"{recall.before:.1%}", f"{recall.after:.1%}"]
        for recall in worst_classes
    ]
    if rows:
        title = (
            "Class"
            if len(worst_classes) == len(classes)
            else f"The {len(worst_classes)} of {len(classes):,} classes with the largest drop"
        )
        _print_table([title, "Held out", "Recall before", "After"], rows)


def _print_trials(result: prune_pb2.PruneResult) -> None:
    noun = "texts" if result.of_texts else "images"
    origin = f", {result.selection_from_holdout:,} of them from the hold-out" * bool(
        result.selection_from_holdout
    )
    validation_rows = f"{result.selection_images:,} validation {noun}{origin}"
    terminal.print_line(
        f"Loss in points on {validation_rows} (limit {100 * result.max_loss:g}), with 95% upper bounds:"
    )
    for trial in result.trials:
        size = f"{trial.units:6} kept" if result.layer else f"{trial.parameters:13,} parameters"
        loss = f"{100 * trial.loss:5.2f}, at most {100 * trial.loss_bound:5.2f}"
        terminal.print_line(f"{size}  {loss}  {_describe_verdict(trial)}")


def _describe_verdict(trial: prune_pb2.PruneTrial) -> str:
    if trial.weak_class:
        return f"fails: {trial.weak_class} exceeds the per-class limit"
    if trial.too_uncertain:
        return "fails: too many predictions change to bound the loss"
    return "passes" if trial.passed else "fails"


def _print_origins(origins: Sequence[prune_pb2.UnitOrigin]) -> None:
    if origins:
        terminal.print_line("Units kept: " + ", ".join(str(origin.unit) for origin in origins))
    merged = [origin for origin in origins if origin.duplicates or origin.complements]
    for origin in merged[:_MAX_GROUPS]:
        others = [*map(str, origin.duplicates), *(f"NOT {unit}" for unit in origin.complements)]
        terminal.print_line(f"  {origin.unit} merged with {', '.join(others)}")
    if len(merged) > _MAX_GROUPS:
        terminal.print_line(f"  and {len(merged) - _MAX_GROUPS} more groups (see --json)", "dim")
