"""Rejects an output path that would overwrite one of the command's inputs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

# `--out` is absent: it only ever adds a new version directory.
_OUTPUT_PARAMETERS = ("report", "html")
# Inputs that are declared as `str`, because they may also be an id or a URL.
_STRING_INPUT_PARAMETERS = ("data", "reference", "upload", "models", "state")
_STDIN_DESCRIPTOR = 0


def check_output_paths(arguments: Mapping[str, Any]) -> None:
    """Checks a command's `arguments`, by parameter name. Every path that is not an output is an input."""
    for parameter in _OUTPUT_PARAMETERS:
        if (output_path := arguments.get(parameter)) is None:
            continue
        if not output_path.parent.is_dir():
            raise typer.BadParameter(
                f"the directory {output_path.parent} does not exist.", param_hint=f"--{parameter}"
            )
        if not output_path.is_file():
            continue
        output_stat = output_path.stat()
        for input_path in _list_input_files(arguments, output_path):
            with suppress(OSError):  # The input's reader reports a missing file.
                if os.path.samestat(output_stat, os.stat(input_path)):
                    name = "standard input" if input_path == _STDIN_DESCRIPTOR else f"the input {input_path}"
                    raise typer.BadParameter(
                        f"{output_path} would overwrite {name}. Choose another output path.",
                        param_hint=f"--{parameter}",
                    )


def _list_input_files(arguments: Mapping[str, Any], output_path: Path) -> Iterator[Path | int]:
    # No reader takes HTML from a directory, so an earlier report in one may be replaced.
    is_report = output_path.resolve().suffix.lower() in (".html", ".htm") and output_path.stat().st_nlink == 1
    for parameter, argument in arguments.items():
        if parameter in _OUTPUT_PARAMETERS or parameter == "out" or argument is None:
            continue
        for value in argument if isinstance(argument, list | tuple) else [argument]:
            if not (isinstance(value, Path) or parameter in _STRING_INPUT_PARAMETERS):
                continue
            path = Path(value)
            yield _STDIN_DESCRIPTOR if str(path) == "-" else path
            if not is_report:
                yield from _list_implied_files(
                    path, output_path, is_dataset=parameter in ("data", "reference")
                )


def _list_implied_files(path: Path, output_path: Path, *, is_dataset: bool) -> Iterator[Path]:
    """The files that are read because of `path`: a directory's, its label tables, or a table's images."""
    from whyserve.images.directories import (  # Commands that overwrite no file need no NumPy.
        find_image_error,
        walk_files,
    )
    from whyserve.images.label_tables import SUFFIXES, find_sibling_tables

    if path.is_dir():
        yield from walk_files(path, set())
        if is_dataset:
            yield from find_sibling_tables(path.resolve())
    elif is_dataset and path.suffix.lower() in SUFFIXES and not find_image_error(output_path):
        yield from walk_files(path.parent, set())
