"""`whyserve datasets` and `whyserve jobs`, and the data and progress helpers of job commands."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from rich import filesize
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from typer import Option

from whyserve import terminal
from whyserve.calls.jobs import (
    STORED_DATASET_CAUSE,
    TRAFFIC_CAUSE,
    Data,
    OnProgress,
    is_stored_dataset,
    is_traffic,
)
from whyserve.cli.options import Json, parse_column_flags, with_client, with_flags
from whyserve.client import Client
from whyserve.columns import ColumnOptions, reject_options
from whyserve.v1 import dataset_pb2, job_pb2

DataPath = Annotated[
    str,
    Option(
        "--data",
        metavar="PATH",
        help="A table, a file of texts, a .npz or .npy file, a directory of images or .txt files, a "
        "stored data set's id, or recorded traffic: traffic:7d or traffic:START..END.",
    ),
]


def read_data(data: str, columns: ColumnOptions | None = None) -> Data:
    """Read the value of `--data`, and list the skipped inputs on standard error."""
    if is_stored_dataset(data):
        reject_options(columns or {}, TRAFFIC_CAUSE if is_traffic(data) else STORED_DATASET_CAUSE)
        return data
    from whyserve.data import read_path

    local_data = read_path(Path(data), **(columns or {}))
    for skipped in local_data.skipped:
        terminal.print_line(f"Skipped: {skipped}", "yellow", stderr=True)
    return local_data


@contextmanager
def open_progress_bar() -> Iterator[OnProgress]:
    """Yield a callback that draws a bar on standard error, or one line per stage if that is no terminal."""
    console = terminal.create_console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        stages = {"": bar.add_task("", visible=False)}

        def update_progress(job: job_pb2.Job) -> None:
            if job.stage not in stages:
                bar.remove_task(stages.popitem()[1])
                stages[job.stage] = bar.add_task(terminal.sanitize_text(job.stage), total=job.total or None)
                if not console.is_terminal:
                    terminal.print_line(f"{job.stage} ...", stderr=True)
            bar.update(stages[job.stage], completed=job.done, total=job.total or None)

        yield update_progress


@with_client
@with_flags("columns", parse_column_flags)
def datasets(
    client: Client,
    columns: ColumnOptions,
    upload: Annotated[
        str | None, Option(metavar="PATH", help="Upload these images or texts, and print their id.")
    ] = None,
    delete: Annotated[str | None, Option(metavar="ID", help="Delete a data set and its results.")] = None,
    as_json: Json = False,
) -> None:
    """List the stored data sets, or upload or delete one."""
    if upload is None:
        reject_options(columns, "it applies only with --upload")
    if delete is not None:
        client.delete_dataset(delete)
        terminal.print_line(f"Deleted {delete} and its results.", stderr=True)
    if upload is not None:
        with open_progress_bar() as on_progress:
            dataset = client.upload_dataset(read_data(upload, columns), on_progress=on_progress)
        terminal.print_json(dataset) if as_json else terminal.print_line(dataset.id)
    if delete is not None or upload is not None:
        return
    listing = client.list_datasets()
    if as_json:
        terminal.print_json(listing)
        return
    if listing.datasets:
        table = terminal.build_table(
            ["Id", "Name", "Contents", "Size", "Created"],
            map(_format_dataset_row, listing.datasets),
            right_aligned=(2, 3),
        )
        table.columns[0].no_wrap = True
        terminal.create_console().print(table)
    terminal.print_line(
        f"{filesize.decimal(listing.used_bytes)} of {filesize.decimal(listing.quota_bytes)} used.", "dim"
    )


@with_client
def jobs(
    client: Client,
    cancel: Annotated[str | None, Option(metavar="ID", help="Cancel this job.")] = None,
    as_json: Json = False,
) -> None:
    """List running and recent jobs, or cancel one."""
    job_list = client.list_jobs() if cancel is None else [client.cancel_job(cancel)]
    if as_json:
        terminal.print_json(job_pb2.ListJobsResponse(jobs=job_list) if cancel is None else job_list[0])
    elif job_list:
        table = terminal.build_table(
            ["Id", "Kind", "Model", "Created", "State"], map(_format_job_row, job_list)
        )
        table.columns[0].no_wrap = True
        terminal.create_console().print(table)
    else:
        terminal.print_line("There are no jobs.")


def _format_dataset_row(dataset: dataset_pb2.Dataset) -> list[str]:
    size = filesize.decimal(dataset.size_bytes)
    contents = f"{dataset.image_count:,} {'texts' if dataset.holds_texts else 'images'}"
    return [dataset.id, dataset.name, contents, size, _format_timestamp(dataset.created_at)]


def _format_job_row(job: job_pb2.Job) -> list[str]:
    state = job_pb2.JobState.Name(job.state).removeprefix("JOB_STATE_").lower()
    if job.state == job_pb2.JOB_STATE_RUNNING:
        state = job.stage + (f" ({job.done / job.total:.0%})" if job.total else "")
    elif job.state == job_pb2.JOB_STATE_FAILED:
        state += f": {job.error_message}"
    models = ", ".join(f"{model.name}/{model.version}" for model in job.models)
    return [job.id, job.kind, models, _format_timestamp(job.created_at), state]


def _format_timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
