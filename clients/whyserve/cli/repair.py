"""`whyserve repair`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from whyserve import terminal
from whyserve.calls.audit import AuditOptions
from whyserve.cli.audit import parse_audit_flags
from whyserve.cli.gates import GATE_FAILED_STATUS
from whyserve.cli.jobs import DataPath, open_progress_bar, read_data
from whyserve.cli.options import Json, Model, Version, parse_column_flags, with_client, with_flags
from whyserve.client import Client
from whyserve.columns import ColumnOptions
from whyserve.v1 import repair_pb2

_MAX_CLASSES = 12


@with_client
@with_flags("options", parse_audit_flags)
@with_flags("columns", parse_column_flags)
def repair(
    client: Client,
    options: AuditOptions,
    columns: ColumnOptions,
    model: Model,
    data: DataPath,
    out: Annotated[
        Path,
        Option(metavar="DIR", help="A new directory, or this model's. The next version is added to it."),
    ],
    trigger: Annotated[
        list[str] | None,
        Option(metavar="PHRASE", help="A phrase that should have no effect. Repeatable. Default: detected."),
    ] = None,
    version: Version = None,
    as_json: Json = False,
) -> None:
    """Write a copy of a model that relies less on its shortcuts. Without a gain, exit with 3."""
    rows = read_data(data, columns)
    with open_progress_bar() as on_progress:
        repaired = client.repair(
            model, rows, out, version=version, triggers=trigger or (), on_progress=on_progress, **options
        )
    (terminal.print_json if as_json else _print_result)(repaired.result)
    for note in repaired.result.notes:
        terminal.print_line(note, "yellow", stderr=as_json)
    directory = repaired.directory
    terminal.print_line(f"Wrote {directory}" if directory else "No model was written.", stderr=as_json)
    if not directory:
        raise typer.Exit(GATE_FAILED_STATUS)


def _print_result(result: repair_pb2.RepairResult) -> None:
    terminal.print_line(
        f"{result.model.name} version {result.model.version}{' (from the cache)' * result.cached}", "bold"
    )
    for shortcut in result.shortcuts:
        text = f' "{shortcut.text}"' * bool(shortcut.text)
        terminal.print_line(f"Shortcut: {shortcut.kind}{text} in {shortcut.label}")
    _print_groups(result)
    change = "loses" if result.majority_loss >= 0 else "gains"
    terminal.print_line(
        f"Worst-group accuracy: {result.worst_group_before:.1%} before, {result.worst_group_after:.1%} "
        f"after. The majority {change} {100 * abs(result.majority_loss):.1f} points.",
        "bold",
    )
    terminal.print_line(
        f"The 95% lower bound on the gain for the {'minority' if result.shortcuts else 'worst class'} is "
        f"{100 * result.gain_bound:.1f} points."
    )
    terminal.print_line(
        "Measured on a hold-out that took no part in fitting or selection."
        if result.protocol == "holdout"
        else "Measured out of fold: each example was predicted by a repair selected and fitted without it.",
        "dim",
    )
    methods = "; ".join(trial.method for trial in result.trials if trial.selected)
    terminal.print_line(f"Selected from {len(result.trials)} methods: {methods}.", "dim")


def _print_groups(result: repair_pb2.RepairResult) -> None:
    classes = [group for group in result.groups if group.kind == "class"]
    displayed_classes = sorted(classes, key=lambda group: group.after - group.before)[:_MAX_CLASSES]
    rows = [
        [
            group.name,
            group.kind,
            f"{group.count:,}",
            f"{group.before:.1%}",
            f"{group.after:.1%}",
            f"{group.flip_rate_before:.0%} → {group.flip_rate_after:.0%}" * group.HasField("flip_rate_after"),
        ]
        for group in result.groups
        if group.kind != "class" or group in displayed_classes
    ]
    headers = ["Group", "Kind", "Count", "Before", "After", "Flip rate" * any(row[-1] for row in rows)]
    terminal.print_table(headers, rows, right_aligned=range(2, 6))
    if hidden_count := len(classes) - len(displayed_classes):
        terminal.print_line(f"and {hidden_count:,} classes that lose less (see --json)", "dim")
