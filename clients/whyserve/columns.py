"""The options that select a table's columns."""

from collections.abc import Mapping
from typing import Any, TypedDict

from whyserve.errors import InvalidArgument


class ColumnOptions(TypedDict, total=False):
    """The columns to read from a table, by name or by number from 1. "none" reads no label or no split."""

    text_column: str | None
    label_column: str | None
    split_column: str | None


def pop_column_options(options: Any) -> ColumnOptions:
    """Remove the column options from the dictionary `options`, and return those that are set."""
    values = {key: options.pop(key, None) for key in ColumnOptions.__annotations__}
    columns: Any = {key: str(value) for key, value in values.items() if value is not None}
    return columns


def reject_options(options: Mapping[str, Any], cause: str) -> None:
    """Raise `InvalidArgument` if any of `options` is set. `cause` says why it cannot be used."""
    for key, value in options.items():
        if value is not None:
            raise InvalidArgument(f"--{key.replace('_', '-')} cannot be used: {cause}.", "BAD_OPTION")
