"""`whyserve records`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from whyserve import terminal
from whyserve.calls.records import DEFAULT_EXPORT_ROWS
from whyserve.cli.options import Json, Model, with_client
from whyserve.cli.text_view import build_terminal_legend, print_explanation, print_legend
from whyserve.client import Client
from whyserve.reports import records as wording
from whyserve.results import Record
from whyserve.terminal import print_line
from whyserve.v1 import records_pb2

_MAX_LISTED_IDS = 5


@with_client
def records(
    client: Client,
    model: Model,
    request_ids: Annotated[
        list[str] | None,
        Option("--request-id", metavar="ID", help="Show and explain this call's records. Repeatable."),
    ] = None,
    row: Annotated[
        int | None, Option(metavar="INDEX", help="With --request-id: only this example, from 0.")
    ] = None,
    period: Annotated[
        str | None,
        Option(
            "--period",
            metavar="7d|DATE|START..END",
            help="Only records of this period. Times are in ISO 8601, and in UTC unless they have an offset.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            metavar="N", help=f"The maximum records. Default: 20, or {DEFAULT_EXPORT_ROWS} with --export."
        ),
    ] = None,
    explain: Annotated[
        bool | None, Option(help="Show each record's explanation. Default: with --request-id or --json.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Attach the labels in a table of request_id and label."),
    ] = None,
    export: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a random sample for labelling, as .csv, .tsv, .xlsx or .jsonl."),
    ] = None,
    delete: Annotated[
        bool, Option("--delete", help="Delete the records of --request-id, and what was derived from them.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List, explain, export, label or delete a model's recorded predictions."""
    options: dict[str, object] = {
        "--request-id": request_ids,
        "--period": period,
        "--limit": limit,
        "--explain": explain,
    }
    options |= {"--row": row, "--labels": labels, "--export": export, "--delete": delete or None}
    _reject_unused_options({name for name, value in options.items() if value is not None})
    if delete:
        if not request_ids:
            raise typer.BadParameter("it needs --request-id.", param_hint="--delete")
        _print_deletion(client.delete_records(model, request_ids), as_json)
    elif labels:
        _print_labelling(client.label_records(model, labels), as_json)
    elif export:
        limit = DEFAULT_EXPORT_ROWS if limit is None else limit
        count = len(client.export_records(model, export, period=period or "", limit=limit))
        if as_json:
            sys.stdout.write(json.dumps({"file": str(export), "record_count": count}) + "\n")
        print_line(
            f"Wrote {count:,} records to {export}. Fill in `label`, then pass it to --labels.", stderr=True
        )
    else:
        explain = bool(request_ids or as_json) if explain is None else explain
        lookups: Sequence[str | None] = request_ids or [None]
        for request_id in lookups:
            matches = client.find_records(
                model, request_id, row_index=row, period=period or "", limit=limit, explain=explain
            )
            _print_records(matches, explain, as_json)


def print_record(record: records_pb2.Record, top: int = 10) -> None:
    """`top` is the number of n-grams in the table."""
    headline = wording.describe_recorded_prediction(record)
    print_line(f"Request {record.request_id}, row {record.row_index}: {headline}", "bold")
    print_line(wording.describe_call(record))
    for name, value in wording.list_raw_values(record):
        print_line(f"{name}: {value}")
    for note in wording.list_record_notes(record):
        print_line(note, "yellow" if note in record.notes else "dim")
    print_line()
    if record.HasField("text_explanation"):
        print_explanation(wording.build_text_view(record), top)
    elif record.HasField("image_explanation"):
        from whyserve.cli.image import can_draw_thumbnails, print_image_explanation  # They need NumPy.
        from whyserve.reports.image import ImageView

        print_image_explanation(ImageView("Image", record.image_explanation), can_draw_thumbnails())
        print_line()


def _reject_unused_options(names: set[str]) -> None:
    actions = {"--delete": {"--request-id"}, "--labels": set(), "--export": {"--period", "--limit"}}
    for action, allowed in actions.items():
        if action in names and (unused := names - allowed - {action}):
            raise typer.BadParameter(f"it cannot be used with {action}.", param_hint=min(unused))


def _print_records(matches: list[Record], explain: bool, as_json: bool) -> None:
    messages = [record.message for record in matches]
    if not matches:
        print_line("There are no matching records.", stderr=True)
    elif as_json:
        sys.stdout.writelines(json.dumps(record.to_dict()) + "\n" for record in matches)
    elif explain:
        for record in messages:
            print_record(record)
        views = [
            wording.build_text_view(record) for record in messages if record.HasField("text_explanation")
        ]
        print_legend({term: text for view in views for term, text in build_terminal_legend(view).items()})
    else:
        columns = {
            "Time (UTC)": list(map(wording.format_record_time, messages)),
            "Request id": [record.request_id for record in messages],
            "Row": [str(record.row_index) for record in messages] * any(row.row_index for row in messages),
            "Version": [str(record.model.version) for record in messages],
            "Prediction": list(map(wording.describe_recorded_prediction, messages)),
            "Label": [record.label for record in messages],
            "Text": list(map(wording.format_excerpt, messages)),
        }
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        table = terminal.build_table(list(columns), zip(*columns.values(), strict=True))
        table.columns[1].no_wrap = True
        terminal.create_console().print(table)


def _print_labelling(response: records_pb2.LabelRecordsResponse, as_json: bool) -> None:
    terminal.print_json(response) if as_json else print_line(f"Labelled {response.labelled_count:,} records.")
    _print_ids("Skipped, as no record matches", response.unknown_request_ids)
    _print_ids("Skipped, as calls with different inputs share the id", response.ambiguous_request_ids)
    if not response.labelled_count:
        raise typer.Exit(1)


def _print_deletion(response: records_pb2.DeleteRecordsResponse, as_json: bool) -> None:
    if as_json:
        terminal.print_json(response)
    else:
        print_line(
            f"Deleted {response.record_count:,} records, and {len(response.dataset_ids):,} data sets with "
            "their results."
        )
    _print_ids("No stored record had the request id", response.unknown_request_ids)
    _print_ids("Error: these files cannot be read, and may still hold the records", response.unreadable_files)
    if response.unreadable_files or not (response.record_count or response.dataset_ids):
        raise typer.Exit(1)


def _print_ids(heading: str, names: Sequence[str]) -> None:
    if names:
        remainder = f" and {len(names) - _MAX_LISTED_IDS:,} more" * (len(names) > _MAX_LISTED_IDS)
        print_line(f"{heading}: {', '.join(names[:_MAX_LISTED_IDS])}{remainder}", "yellow", stderr=True)
