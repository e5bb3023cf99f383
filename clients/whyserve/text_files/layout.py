"""Infers from a file's first lines whether it is a table, and its separator, header and columns."""

import csv
import re
from dataclasses import dataclass

from whyserve.text_files.labels import NO_COLUMN, find_label_columns
from whyserve.text_files.rows import (
    LABEL_NAMES,
    TEXT_NAMES,
    ColumnIndices,
    ColumnSelection,
    TextFileError,
    format_cells,
    normalize_header,
)

HEADER_SEARCH_LINES = 30
_SEPARATORS = "\t,;|"
# In a table of one column, commas belong to the text. NUL is rejected earlier, so it splits nothing.
NO_SEPARATOR = "\0"
_MIN_HEADERLESS_ROWS = 10
_ID_NAMES = ("id", "idx", "index")
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


@dataclass(frozen=True)
class Layout:
    separator: str
    skip: int
    """Lines before the first row of data."""
    header: list[str]
    """Empty if the file has none, and the columns were selected by number."""
    columns: ColumnIndices


@dataclass(frozen=True)
class _HeaderCandidate:
    """A line that may be the header, as one separator splits it and the lines around it."""

    number: int
    separator: str
    cells: list[str]
    above: list[list[str]]
    below: list[list[str]]

    @property
    def is_first(self) -> bool:
        return not any(self.above)

    @property
    def follows_blank_line(self) -> bool:
        return not self.is_first and not self.above[-1]

    @property
    def matches_row_width(self) -> bool:
        """Whether it has several cells, and most of the rows below have the same number."""
        rows = [row for row in self.below if row]
        fitting = sum(len(row) == len(self.cells) for row in rows)
        return len(self.cells) > 1 and 2 * fitting > len(rows)


def find_table_layout(head: list[str], selection: ColumnSelection) -> Layout:
    """For a file that is known to be a table."""
    if selection.text_column and selection.text_column.isdecimal():
        return _find_numbered_layout(head, selection)
    return _build_layout(_choose_header(_list_delimited_candidates(head), selection), head, selection)


def find_sheet_layout(rows: list[list[str]], selection: ColumnSelection) -> Layout:
    """For the first rows of a spreadsheet, whose cells are already separate."""
    if selection.text_column and selection.text_column.isdecimal():
        return _build_numbered_layout(rows, "\t", selection)
    header = _choose_header(_list_header_candidates(list(map(normalize_header, rows)), "\t"), selection)
    return Layout("\t", header.number, header.cells, selection.resolve_columns(header.cells))


def _choose_header(candidates: list[_HeaderCandidate], selection: ColumnSelection) -> _HeaderCandidate:
    named = [candidate for candidate in candidates if set(candidate.cells) & set(selection.text_names)]
    if headers := [candidate for candidate in named if _is_header(candidate, candidates, selection)]:
        # A title such as "Review" can precede the header, so a line with a label or id column wins.
        return max(
            headers,
            key=lambda candidate: (_has_label_or_id_column(candidate, selection), len(candidate.cells) > 1),
        )
    first = next(
        (candidate for candidate in candidates if candidate.matches_row_width),
        candidates[0] if candidates else None,
    )
    columns = f" Line {first.number} has the columns {format_cells(first.cells)}." if first else ""
    hint = f" Line {named[0].number} has such a cell, but looks like a row of data." if named else ""
    raise TextFileError(
        f"{selection.name} has no header with a column called {' or '.join(selection.text_names[:3])}."
        f"{columns}{hint} Name the column with --text-column, or pass its number if the file has no header."
    )


def detect_table_layout(head: list[str], selection: ColumnSelection) -> Layout | None:
    """For a file whose suffix does not indicate a table. Return None if each line is a text."""
    candidates = _list_delimited_candidates(head)
    for candidate in candidates:
        names = set(candidate.cells)
        if len(candidate.cells) < 2:
            continue
        # Prose has a space after its commas, and no tabs.
        is_tight = candidate.separator == "\t" or f"{candidate.separator} " not in head[candidate.number - 1]
        has_text, has_label_or_id = (
            bool(names & set(selection.text_names)),
            _has_label_or_id_column(candidate, selection),
        )
        if candidate.is_first and has_text and is_tight:
            return find_table_layout(head, selection)
        if not candidate.matches_row_width:
            continue
        if (
            has_text
            and (has_label_or_id or "text" in names)
            and (candidate.is_first or candidate.follows_blank_line)
        ):
            return _build_layout(candidate, head, selection)
        is_headed = (has_text and has_label_or_id) or ((has_text or has_label_or_id) and is_tight)
        if is_headed or (
            candidate.is_first and (candidate.separator == "\t" or (is_tight and _has_label_cells(candidate)))
        ):
            raise TextFileError(
                f"{selection.name} looks like a table: line {candidate.number} has the columns "
                f"{format_cells(candidate.cells)}. Name the text column with --text-column, or pass its "
                "number if there is no header."
            )
    return None


def _list_delimited_candidates(head: list[str]) -> list[_HeaderCandidate]:
    """Return a candidate for each non-empty line and each separator, in line order."""
    candidates = []
    for separator in _SEPARATORS:
        candidates += _list_header_candidates(
            [_parse_header_cells(line, separator) for line in head], separator
        )
    return sorted(candidates, key=lambda candidate: (candidate.number, -len(candidate.cells)))


def _list_header_candidates(rows: list[list[str]], separator: str) -> list[_HeaderCandidate]:
    return [
        _HeaderCandidate(index + 1, separator, cells, rows[:index], rows[index + 1 :])
        for index, cells in enumerate(rows)
        if cells
    ]


def _has_label_cells(candidate: _HeaderCandidate) -> bool:
    """Whether every line starts or ends with one of a few one-word values, as in `a fine film;positive`."""
    rows = [row for row in (candidate.cells, *candidate.below) if row]
    if len(rows) < _MIN_HEADERLESS_ROWS or min(map(len, rows)) < 2:
        return False
    columns = ({row[0] for row in rows}, {row[-1] for row in rows})
    return any(1 < len(values) <= len(rows) / 3 and " " not in "".join(values) for values in columns)


def _parse_header_cells(line: str, separator: str) -> list[str]:
    """Return the normalized cells, without the trailing empty ones that spreadsheets add."""
    cells = normalize_header(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
    while cells and not cells[-1]:
        cells.pop()
    return [] if len(cells) == 1 and not cells[0].strip(_SEPARATORS) else cells


def _has_label_or_id_column(candidate: _HeaderCandidate, selection: ColumnSelection) -> bool:
    return bool(
        set(candidate.cells) & {*selection.label_names, *LABEL_NAMES, *_ID_NAMES} - set(selection.text_names)
    )


def _is_header(
    candidate: _HeaderCandidate, candidates: list[_HeaderCandidate], selection: ColumnSelection
) -> bool:
    """Words such as "question" and "review" are also labels and titles, so a name alone is not enough."""
    cells, is_exact = candidate.cells, selection.text_names[0] in candidate.cells
    has_numbers = any(_NUMBER.fullmatch(cell) for cell in cells)
    if not is_exact:
        column = next(index for index, cell in enumerate(cells) if cell in selection.text_names)
        is_value = any(
            row != cells and row[column : column + 1] == [cells[column]] for row in candidate.below
        )
        is_title = len(cells) == 1 and any(
            other.matches_row_width and _has_label_or_id_column(other, selection) for other in candidates
        )
        if has_numbers or is_value or is_title:
            return False
    widest_above = max(map(len, candidate.above), default=0)
    if widest_above < min(2, len(cells)):
        return True
    # The lines above could be rows of the same table, and would be lost.
    evidence_count = is_exact + candidate.follows_blank_line + (widest_above < len(cells))
    return not has_numbers and (_has_label_or_id_column(candidate, selection) or evidence_count >= 2)


def _build_layout(candidate: _HeaderCandidate, head: list[str], selection: ColumnSelection) -> Layout:
    separator = candidate.separator if candidate.separator in head[candidate.number - 1] else NO_SEPARATOR
    return Layout(separator, candidate.number, candidate.cells, selection.resolve_columns(candidate.cells))


def _find_numbered_layout(head: list[str], selection: ColumnSelection) -> Layout:
    parses = {separator: list(csv.reader(head, delimiter=separator))[:10] for separator in _SEPARATORS}
    widths = {separator: {len(row) for row in rows if row} for separator, rows in parses.items()}
    consistent_separators = [
        separator for separator, row_widths in widths.items() if len(row_widths) == 1 and min(row_widths) > 1
    ]
    rows = parses[consistent_separators[0]] if consistent_separators else [[line] for line in head]
    layout = _build_numbered_layout(
        rows, consistent_separators[0] if consistent_separators else NO_SEPARATOR, selection
    )
    if len(consistent_separators) > 1 or (not consistent_separators and any(layout.columns.list_indices())):
        raise TextFileError(f"{selection.name}: cannot detect the column separator. Add a header line.")
    return layout


def _build_numbered_layout(rows: list[list[str]], separator: str, selection: ColumnSelection) -> Layout:
    """The first row is a header only if a selected column has a standard name in it."""
    options = {
        "--text-column": selection.text_column,
        "--label-column": selection.label_column if selection.labelled else None,
        "--split-column": None if selection.split_column == NO_COLUMN else selection.split_column,
    }
    indices = [int(value) - 1 if value and value.isdecimal() else None for value in options.values()]
    text, label, split = indices[0] or 0, indices[1], indices[2]
    used_indices = [index for index in indices if index is not None]
    if -1 in used_indices or len(set(used_indices)) < len(used_indices):
        raise TextFileError(
            "Column numbers start at 1, and must differ for the text, label and split; "
            f"got {[index + 1 for index in used_indices]}."
        )
    header, *data_rows = [normalize_header(row) for row in rows] or [[]]
    if max(used_indices) < len(header):
        has_label_name = label in find_label_columns(header) and not any(
            row[label : label + 1] == [header[label]] for row in data_rows if label is not None
        )
        if header[text] in TEXT_NAMES or has_label_name:
            return Layout(separator, 1, header, selection.resolve_columns(header))
    for (option, value), index in zip(options.items(), indices, strict=True):
        if index is None and (value or (option == "--label-column" and selection.labelled)):
            raise TextFileError(f"With a number for --text-column, give a number for {option} too.")
    if max(used_indices) >= (width := max(map(len, rows), default=0)) > 1:
        raise TextFileError(
            f"{selection.name} has {width} columns; got the column number {max(used_indices) + 1}."
        )
    return Layout(separator, 0, [], ColumnIndices(text, label, split))
