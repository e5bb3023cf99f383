"""`whyserve import` and `whyserve setup-names`."""

import json
import signal
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from whyserve import importing
from whyserve.cli.jobs import open_progress_bar, read_data
from whyserve.cli.options import Json, parse_column_flags, with_flags
from whyserve.columns import ColumnOptions, reject_options
from whyserve.terminal import print_line

Revision = Annotated[str | None, Option(help="Hub branch, tag or commit. Default: main.")]


@with_flags("columns", parse_column_flags)
def import_model(
    source: Annotated[str, Argument(help="A Hugging Face id or directory, an .onnx file or a .keras file.")],
    out: Annotated[
        Path, Option(metavar="ROOT/NAME", help="Model directory. The next version is added to it.")
    ],
    columns: ColumnOptions,
    data: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help=f"Also verify on up to {importing.MAX_DATA_ROWS} of these texts or image files.",
        ),
    ] = None,
    revision: Revision = None,
    max_length: Annotated[
        int | None, Option(min=1, help="Tokens per text. Default: the model's maximum.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Convert a model to a SavedModel, and write it only if its predictions match the source's."""
    if data is None:
        reject_options(columns, "there is no --data")
    rows = read_data(data, columns) if data else None
    _run_import(
        importing.import_model, as_json, source, out, data=rows, revision=revision, max_length=max_length
    )


def set_up_names(
    source: Annotated[
        str, Argument(help="A SigLIP checkpoint: a Hugging Face id or directory.")
    ] = importing.DEFAULT_NAMING_MODEL,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIRECTORY", help="Default: WHYSERVE_NAMING_MODEL, or ~/.local/share/whyserve/naming."
        ),
    ] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Download and convert the vision-language model with which image audits name their findings."""
    _run_import(importing.set_up_names, as_json, source, out, revision=revision)


def _run_import(
    function: Callable[..., importing.ImportResult], as_json: bool, *arguments: Any, **options: Any
) -> None:
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    try:
        with open_progress_bar() as on_progress:
            result = function(*arguments, on_progress=on_progress, **options)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if as_json:
        print(json.dumps(asdict(result) | {"path": str(result.path), "version": result.version}))
        return
    differences = {"probability": result.max_probability_difference, "logit": result.max_logit_difference}
    print_line(
        f"Largest difference from the source on {result.input_count} inputs: "
        + ", ".join(f"{name} {value:.2g}" for name, value in differences.items() if value is not None)
        + "."
    )
    for line in "\n".join(f"Note: {note}" for note in result.notes).splitlines():
        print_line(line, "yellow")
    print_line(f"Wrote {result.path}.")
