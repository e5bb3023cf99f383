"""Reads the table in an xlsx workbook."""

import warnings
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any
from zipfile import BadZipFile

from whyserve.text_files.cells import CellRow, format_any_cell
from whyserve.text_files.labels import find_label_columns
from whyserve.text_files.layout import HEADER_SEARCH_LINES, find_sheet_layout
from whyserve.text_files.rows import ColumnSelection, Row, TextFileError, format_cells, normalize_header
from whyserve.text_files.tables import drop_total_rows


def read_sheet_text_rows(file: IO[bytes], selection: ColumnSelection) -> Iterator[Row]:
    rows = read_sheet(file, selection.name, selection.text_names)
    layout = find_sheet_layout([cells for _, cells in rows[:HEADER_SEARCH_LINES]], selection)
    data_rows = (
        row for row in rows[layout.skip :] if any(row[1]) and normalize_header(row[1]) != layout.header
    )
    for number, cells in drop_total_rows(data_rows, layout):
        yield layout.columns.build_row(number, dict(enumerate(cells)).get)


def read_sheet(file: IO[bytes], name: str, header_names: list[str]) -> list[CellRow]:
    """The rows of the only visible sheet with data, or the only one with a label or `header_names` column."""
    from openpyxl import load_workbook  # The import would slow every command's start.

    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
            workbook = load_workbook(file, read_only=True, data_only=True)
            heads = {
                sheet.title: [
                    normalize_header(cells) for _, cells in islice(_read_rows(sheet), HEADER_SEARCH_LINES)
                ]
                for sheet in workbook.worksheets
                if sheet.sheet_state == "visible"
            }
            titles = [title for title, head in heads.items() if any(head)]
            candidates = (
                [title for title in titles if any(set(cells) & set(header_names) for cells in heads[title])]
                or [title for title in titles if any(map(find_label_columns, heads[title]))]
                or titles
            )
            if len(candidates) == 1:
                return list(_read_rows(workbook[candidates[0]]))
    except (
        BadZipFile,
        EOFError,
        KeyError,
        IndexError,
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
        zlib.error,
    ) as error:
        raise TextFileError(f"{name} is not a valid xlsx workbook ({str(error)[:200]}).") from None
    if not candidates:
        raise TextFileError(f"{name} has no data in the first {HEADER_SEARCH_LINES} rows of a visible sheet.")
    raise TextFileError(
        f"{name} has several sheets with a table: {format_cells(candidates)}. Hide all but one, or join "
        "them in one sheet with a `split` column."
    )


def _read_rows(sheet: Any) -> Iterator[CellRow]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers declare too small a range, which would drop rows.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [format_any_cell(unescape(value) if isinstance(value, str) else value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells
