"""The pruning job: prunes, exports the model, and evaluates the exported files."""

from dataclasses import replace

import numpy as np

from whyserve.model_directory import PRUNING_RECORD, hash_file
from whyserve.v1 import prune_pb2
from whyserve_explainers.confidence import CONFIDENCE, compute_upper_bound
from whyserve_explainers.network.decision import are_rows_equal
from whyserve_explainers.pruning.accuracy_constraint import count_required_examples
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import Outputs
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.edits.writer import write_saved_model
from whyserve_server.jobs.batches import ModelRef, map_batches
from whyserve_server.jobs.context import JobContext
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.model_files import attach_files, copy_assets, measure_model_bytes, write_record
from whyserve_server.usecases.prune.context import PruningContext
from whyserve_server.usecases.prune.metrics import Baseline, add_warnings
from whyserve_server.usecases.prune.outcome import PruningOutcome, split_examples
from whyserve_server.usecases.prune.request import resolve_dense_layer
from whyserve_server.usecases.prune.single_layer import SingleLayerPruner
from whyserve_server.usecases.prune.speed import measure_speedup
from whyserve_server.usecases.prune.whole_network import WholeNetworkPruner

_MIN_EXPORT_AGREEMENT = 0.99  # Rounding can flip only near ties.


def run_pruning(job: JobContext) -> prune_pb2.PruneResult:
    context = PruningContext(job)
    options, model, noun = context.options, context.model, context.modality.noun
    assert model.servable
    result, splits = _create_result(context), split_examples(context)
    if options.layer:
        outcome = SingleLayerPruner(context, resolve_dense_layer(model, options.layer), result).prune_model(
            splits
        )
    else:
        outcome = WholeNetworkPruner(context, result).prune_model(splits)

    splits, stages, version_directory = (
        outcome.splits,
        list(outcome.stages),
        job.scratch_directory / "model" / "1",
    )
    rows, is_holdout = splits.rows, context.data.holdout
    result.holdout_images = int(splits.holdout.sum())
    result.selection_from_holdout = min(int(np.sum(splits.validation & is_holdout)), result.selection_images)
    baseline = Baseline(stages[0].decisions, context.labels[rows], ~is_holdout[rows], splits.holdout[rows])
    result.pruned = outcome.edit is not None
    if outcome.edit is None:
        result.stages.append(baseline.build_stage_message(stages[0]))
        result.notes.append(_describe_no_pruning(options, result.selection_images, noun))
        return result

    job.report_progress("Writing the model")
    write_saved_model(model.servable, outcome.edit, version_directory)
    copy_assets(model, version_directory)
    outcome = replace(outcome, edit=None)  # Free the edit's weights before loading the exported model.
    pruned = load_model(model.name, 1, version_directory, warm=False)
    stages[-1] = replace(stages[-1], decisions=_verify_exported_model(pruned, context, outcome))
    result.stages.extend(map(baseline.build_stage_message, stages))
    job.report_progress("Timing both models")
    result.speedup = measure_speedup(model, pruned, context.modality, rows)
    result.bytes_before, result.bytes_after = (
        measure_model_bytes(model.servable.directory),
        measure_model_bytes(version_directory),
    )
    add_warnings(result, baseline, stages[-1].decisions, model.scoring.classes, noun)
    if result.limit_exceeded:  # No files are sent, so no client can deploy this model.
        result.pruned = False
        return result
    write_record(model, options, result, version_directory / PRUNING_RECORD)
    result.files.extend(attach_files(job, version_directory))
    return result


def _create_result(context: PruningContext) -> prune_pb2.PruneResult:
    options, model, modality, dataset_info = (
        context.options,
        context.model,
        context.modality,
        context.job.dataset.info,
    )
    assert model.servable
    result = prune_pb2.PruneResult(
        model=model.spec,
        method=options.method,
        layer=options.layer,
        dataset_id=dataset_info.id,
        source_sha256=hash_file(model.servable.directory / "saved_model.pb"),
        max_loss=options.max_loss if options.HasField("max_loss") else None,
        holdout_copies=int(np.sum(context.data.holdout & context.data.is_duplicate)),
        image_handling=modality.image_handling,
        of_texts=dataset_info.holds_texts,
    )
    if (context.labels < 0).all():
        is_multi_label = model.scoring.kind == "multi_label"
        cause = "The model is multi-label" if is_multi_label else f"The {modality.noun} have no labels"
        result.notes.append(f"{cause}, so the original's predictions were used as labels.")
    return result


def _describe_no_pruning(options: prune_pb2.PruneOptions, validation_count: int, noun: str) -> str:
    if options.method == prune_pb2.PRUNE_METHOD_AUTO:
        if validation_count < (required_count := count_required_examples(options.max_loss)):
            requirement = f"at least {required_count:,.0f}" if options.max_loss else "a measured gain"
            return (
                f"{validation_count:,} validation {noun} are too few to confirm a limit of "
                f"{100 * options.max_loss:g} points with {CONFIDENCE:.0%} confidence, which needs "
                f"{requirement}. Even with no changed prediction, the upper bound on the loss is "
                f"{100 * compute_upper_bound(0, validation_count):.2f} points. "
                f"Add {noun}, or raise the limit."
            )
        return (
            f"No pruned size met the limit of {100 * options.max_loss:g} points. With {validation_count:,} "
            f"validation {noun}, each new error costs {100 / max(validation_count, 1):.2g} points."
        )
    return "No two units are duplicates or complements at these thresholds."


def _verify_exported_model(
    pruned: Classifier, context: PruningContext, outcome: PruningOutcome
) -> np.ndarray:
    """Return the exported model's decisions. Raises unless they match those that passed the limit."""
    assert pruned.graph
    rows, scoring, expected = outcome.splits.rows, pruned.scoring, outcome.stages[-1].decisions
    model_ref = ModelRef.from_model(pruned, context.options.image, is_served=False)
    outputs = Outputs(probabilities=False, tensors=(pruned.graph.output.name,))
    (raw,) = map_batches(
        model_ref, context.job.dataset.info.id, rows, outputs, stage="Running the saved model"
    ).tensors
    decisions = scoring.decision_rule.predict_from_probabilities(
        scoring.to_probabilities(raw)[:, -scoring.output_count :]
    )
    compared = decisions if len(expected) == len(rows) else decisions[outcome.splits.validation[rows]]
    if (agreement := are_rows_equal(compared, expected).mean()) < _MIN_EXPORT_AGREEMENT:
        raise UnusableModel(
            "NOT_PRUNABLE",
            f"The exported model agrees with the pruned graph on {agreement:.1%} of {len(expected):,} "
            f"examples; the minimum is {_MIN_EXPORT_AGREEMENT:.0%}. No model was written.",
        )
    return decisions
