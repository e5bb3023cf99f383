"""`whyserve drift`."""

from typing import Annotated

import typer
from typer import Option

from whyserve import terminal
from whyserve.calls.drift import assign_columns
from whyserve.calls.jobs import ImageSettings
from whyserve.cli.audit import Report, write_result
from whyserve.cli.gates import GATE_FAILED_STATUS
from whyserve.cli.jobs import DataPath, open_progress_bar, read_data
from whyserve.cli.options import (
    Json,
    Model,
    Version,
    parse_column_flags,
    parse_image_flags,
    with_client,
    with_flags,
)
from whyserve.client import Client
from whyserve.columns import ColumnOptions
from whyserve.reports import drift as wording
from whyserve.v1 import drift_pb2

_MAX_EVIDENCE_ROWS, _MAX_EXAMPLE_CHARS = 8, 50


@with_client
@with_flags("image", parse_image_flags)
@with_flags("columns", parse_column_flags)
def drift(
    client: Client,
    image: ImageSettings,
    columns: ColumnOptions,
    model: Model,
    reference: Annotated[
        str, Option(metavar="PATH", help="The data to compare with, in any form that --data takes.")
    ],
    data: DataPath,
    version: Version = None,
    significance: Annotated[
        float | None,
        Option(metavar="P", help="The maximum probability of a false alarm, 0.001 to 0.2. Default: 0.01."),
    ] = None,
    names: Annotated[
        bool | None, Option(help="Name changes in images with the naming model. Default: if it is set up.")
    ] = None,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help="Exit with 3 on drift, or on too few rows to rule it out.")
    ] = False,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Test whether two data sets differ, and show what changed."""
    reference_columns, current_columns = assign_columns(columns, reference, data)
    datasets = read_data(reference, reference_columns), read_data(data, current_columns)
    with open_progress_bar() as on_progress:
        result = client.compare_data(
            model,
            *datasets,
            version=version,
            significance=significance,
            names=names,
            on_progress=on_progress,
            **image,
        )
    write_result(result, print_drift, as_json, report)
    if fail_on_drift and not result.passed:
        terminal.print_line(
            f"Gate failed: {wording.describe_verdict(result.message)}", "bold red", stderr=True
        )
        raise typer.Exit(GATE_FAILED_STATUS)


def print_drift(drift: drift_pb2.Drift) -> None:
    terminal.print_line(
        f"{drift.model.name} version {drift.model.version}{' (from the cache)' * drift.cached}", "bold"
    )
    for name, summary in wording.list_summaries(drift):
        terminal.print_line(
            f"{name}: {wording.describe_rows(summary)}. Accuracy: {wording.format_accuracy(summary)}."
        )
    terminal.print_line(wording.describe_verdict(drift), "bold red" if drift.drift_detected else "bold")
    changes = [
        [
            wording.format_change(change),
            f"{change.reference_rate:.1%}",
            f"{change.current_rate:.1%}",
            _format_example(change),
        ]
        for change in drift.changes
    ]
    terminal.print_table(["Change", "Reference", "Current", "Example"], changes, right_aligned=(1, 2))
    evidence = [
        [entry.name, entry.label, f"{entry.reference_fraction:.1%}", f"{entry.current_fraction:.1%}"]
        for entry in drift.evidence[:_MAX_EVIDENCE_ROWS]
    ]
    terminal.print_table(["Evidence", "Supports", "Reference", "Current"], evidence, right_aligned=(2, 3))
    if evidence:
        terminal.print_line(wording.describe_evidence(drift), "dim")
    for note in drift.notes:
        terminal.print_line(note, "yellow")


def _format_example(change: drift_pb2.DataChange) -> str:
    example = change.examples[0]
    text, highlights = example.passage.text or example.name, example.passage.highlights
    start = max(highlights[0].start - _MAX_EXAMPLE_CHARS // 3, 0) if highlights else 0
    end = start + _MAX_EXAMPLE_CHARS
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
