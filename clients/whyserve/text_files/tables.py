"""Reads the rows of a table whose layout is known."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice, tee

from whyserve.text_files.cells import CellRow
from whyserve.text_files.labels import find_label_columns
from whyserve.text_files.layout import Layout
from whyserve.text_files.rows import Row, TextFileError, normalize_header

_MARKDOWN_RULE = re.compile(r":?-{3,}:?")
_TOTAL_CELL = re.compile(r"(grand |sub)?(totals?|sum)\s*:?(\s*\d[\d.,]*( \w+)?)?", re.IGNORECASE)
_AGGREGATE_CELL = re.compile(r"[-+$€£]*\d[\d.,% ]*|=.*")
# Enough for any set of labels. Ids differ only in their digits, and count as one.
_MAX_TRACKED_VALUES = 1000
_QUOTING = 'Put the entire cell in quotes, and write each quote inside it as "".'


def read_table_rows(lines: Iterator[str], head: list[str], name: str, layout: Layout) -> Iterator[Row]:
    width = len(layout.header)
    for line, cells in drop_total_rows(_parse_rows(lines, head, name, layout), layout):
        width = width or len(cells)
        # An extra cell is usually the rest of a text that contains an unquoted separator.
        if any(cells[width:]):
            raise TextFileError(
                f"{name}, line {line}: {len(cells)} cells where {width} were expected. "
                f"Put a text that holds {layout.separator!r} in quotes."
            )
        if len(cells) <= max(layout.columns.text, layout.columns.label or 0):
            raise TextFileError(f"{name}, line {line}: too few cells. Complete or delete the row.")
        yield layout.columns.build_row(line, dict(enumerate(cells)).get)


def drop_total_rows(rows: Iterable[CellRow], layout: Layout) -> Iterator[CellRow]:
    """Yield the non-empty `rows`, except a spreadsheet's trailing totals.

    A text "Total" is still data if other data follows it, or if it has the label of an earlier row.
    """
    label_indices = (
        find_label_columns(layout.header) if layout.columns.label is None else [layout.columns.label]
    )
    seen_labels: set[str] = set()
    pending_rows: list[CellRow] = []
    for line, cells in rows:
        labels = {cells[index] for index in label_indices if index < len(cells) and cells[index]}
        pending_rows.append((line, cells))
        first_cell, *other_cells = filter(None, cells)
        if (
            _TOTAL_CELL.fullmatch(first_cell)
            and max(len(layout.header), len(cells)) > 1
            and all(map(_AGGREGATE_CELL.fullmatch, other_cells))
            and not (cells.index(first_cell) == layout.columns.text and labels & seen_labels)
        ):
            continue
        if len(seen_labels) < _MAX_TRACKED_VALUES:
            seen_labels |= labels
        yield from pending_rows
        pending_rows.clear()


def _parse_rows(lines: Iterator[str], head: list[str], name: str, layout: Layout) -> Iterator[CellRow]:
    parsed, raw = tee(islice(lines, layout.skip, None))
    reader = csv.reader(parsed, delimiter=layout.separator, skipinitialspace=True, strict=True)
    quotes = _StrayQuoteDetector(layout.separator, head[layout.skip :])
    while True:
        start = reader.line_num
        line = layout.skip + start + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            raise TextFileError(
                f"{name}, line {line}: a quote is not closed where its cell ends. {_QUOTING}"
            ) from None
        if quotes.has_merged_rows(cells, list(islice(raw, reader.line_num - start))):
            raise TextFileError(
                f"{name}, line {line}: a quote is closed only on line {layout.skip + reader.line_num}, and "
                f"the lines in between look like separate rows. {_QUOTING} If they are one text, save "
                "the file as JSON Lines."
            )
        if not _is_filler_row(cells, layout):
            yield line, cells


def _is_filler_row(cells: list[str], layout: Layout) -> bool:
    """Concatenated files repeat the header, and a Markdown table has a delimiter row and a code fence."""
    width = len(layout.header)
    if (
        not any(cells)
        or cells == ["```"]
        or (normalize_header(cells[:width]) == layout.header and not any(cells[width:]))
    ):
        return True
    return layout.separator == "|" and all(_MARKDOWN_RULE.fullmatch(cell) for cell in cells if cell)


class _StrayQuoteDetector:
    """Detects rows that two stray quotes have merged into one valid cell.

    Each such row still has all its separators, and starts or ends with an id or a label.
    """

    def __init__(self, separator: str, head: list[str]) -> None:
        self._separator = separator
        self._ends: dict[int, set[str]] = {0: set(), -1: set()}
        for cells in csv.reader(head, delimiter=separator, skipinitialspace=True):
            self._record_row(cells)

    def has_merged_rows(self, cells: list[str], lines: list[str]) -> bool:
        """Return whether the record `cells`, parsed from `lines`, is really several rows."""
        self._record_row(cells)
        if len(lines) < 2 or len(cells) < 2:
            return False
        rows = [line.rstrip("\n").split(self._separator) for line in lines if line.strip()]
        if min(map(len, rows)) < len(cells):
            return False
        if self._separator == "\t" and len(rows) > 2 and max(map(len, rows)) == len(cells):
            return True
        # In prose, a space follows the comma.
        starts = (row[0] for row in rows[1:] if not row[1].startswith(" "))
        ends = (row[-1] for row in rows[:-1])
        return bool(
            self._ends[0] & set(map(_mask_digits, starts)) or self._ends[-1] & set(map(_mask_digits, ends))
        )

    def _record_row(self, cells: list[str]) -> None:
        for end, values in self._ends.items():
            if (
                cells
                and len(values) < _MAX_TRACKED_VALUES
                and 0 < len(cells[end]) <= 40
                and "\n" not in cells[end]
            ):
                values.add(_mask_digits(cells[end]))


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
