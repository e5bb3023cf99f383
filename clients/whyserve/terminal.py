"""Terminal output that interprets neither markup nor control characters in users' text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from google.protobuf.message import Message
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from whyserve.json_encoding import to_dict

# Control characters, bidirectional overrides, and the surrogates in undecodable file names.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_text(text: str, *, keep_lines: bool = False) -> str:
    """Replace each unsafe character with one safe character, which preserves offsets."""
    text = _UNSAFE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)
    return text if keep_lines else text.replace("\n", " ")


def create_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_line(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    create_console(stderr=stderr).print(Text(sanitize_text(text), style), soft_wrap=True)


def build_table(
    headers: Sequence[str | Text], rows: Iterable[Sequence[str | Text]], *, right_aligned: Iterable[int] = ()
) -> Table:
    """Build a table with sanitized cells. `right_aligned` holds the indices of the numeric columns."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    numeric_columns = set(right_aligned)
    for index, header in enumerate(headers):
        result.add_column(
            _build_cell(header), justify="right" if index in numeric_columns else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*map(_build_cell, row))
    return result


def print_table(
    headers: Sequence[str | Text], rows: Sequence[Sequence[str | Text]], *, right_aligned: Iterable[int] = ()
) -> None:
    """Print a blank line and a table, or nothing if `rows` is empty."""
    if rows:
        print_line()
        create_console().print(build_table(headers, rows, right_aligned=right_aligned))


def _build_cell(value: str | Text) -> Text:
    return value if isinstance(value, Text) else Text(sanitize_text(value))


def print_json(message: Message) -> None:
    sys.stdout.write(json.dumps(to_dict(message)) + "\n")
