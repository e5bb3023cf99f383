"""Converts typed values from JSON, Parquet, xlsx and DataFrames to the text that a CSV cell would hold."""

import math
import re
from typing import Any

from whyserve.text_files.rows import TextFileError

UNREADABLE_CELL = "<several values, or binary data>"

type CellRow = tuple[int, list[str]]
"""A row's number, from 1, and its cells."""


def format_cell(value: Any, location: str) -> str:
    """A missing value is "", and a list of one item is that item. `location` starts any error message."""
    if hasattr(value, "tolist"):  # A NumPy scalar or array.
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | tuple | dict):
        raise TextFileError(
            f"{location}: expected one text or label, and received a {type(value).__name__} of "
            f"{len(value):,} items. Save one record for each text, with one label; in pandas, with "
            'orient="records".'
        )
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise TextFileError(
                f"{location}: expected text, and received bytes that are not UTF-8."
            ) from None
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise TextFileError(f"{location}: a \\u escape is an unpaired surrogate, not a character.")
    return text.strip()


def format_any_cell(value: Any) -> str:
    """For a column that may be unused: a value that is not one text or label is UNREADABLE_CELL."""
    try:
        return format_cell(value, "")
    except TextFileError:
        return UNREADABLE_CELL
