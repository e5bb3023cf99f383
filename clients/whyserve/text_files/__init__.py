"""Streams texts from a table, from JSON or from plain lines."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any

from whyserve.text_files.columnar import ColumnarTable, open_parquet
from whyserve.text_files.formats import PARQUET, SIGNATURE_BYTES, XLSX, detect_binary_format
from whyserve.text_files.json_rows import MAX_DOCUMENT_CHARS, is_json_start, read_json_rows
from whyserve.text_files.labels import NO_COLUMN, extract_prefixed_labels
from whyserve.text_files.layout import HEADER_SEARCH_LINES, detect_table_layout, find_table_layout
from whyserve.text_files.rows import ColumnSelection, Row, TextFileError, format_cells
from whyserve.text_files.tables import read_table_rows
from whyserve.text_files.workbooks import read_sheet_text_rows

__all__ = ["Row", "TextFileError", "read_frame_rows", "read_lines", "read_rows"]

MAX_ROW_CHARS = 10_000_000


def read_rows(
    file: IO[bytes],
    name: str,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    labelled: bool | None = False,
) -> Iterator[Row]:
    """Yield the non-empty rows of a Parquet, xlsx or UTF-8 file. UTF-8 files may be gzipped.

    The file is JSON if `name` or its start indicates it. It is a table if `name` ends in .csv or .tsv, if a
    column is selected, or if it has a header of several columns. Otherwise each line is a text.

    Args:
        file: A binary stream, which need not be seekable.
        name: The file's name, for its suffix and for error messages.
        text_column, label_column, split_column: A column's name, or its number from 1.
        labelled: True requires labels, False ignores them, and None reads them if the file has any.
    """
    selection = _build_selection(name, text_column, label_column, split_column, labelled)
    if file.seekable():
        head = file.read(SIGNATURE_BYTES)
        file.seek(-len(head), io.SEEK_CUR)
    else:
        pipe: Any = file
        head = pipe.peek(SIGNATURE_BYTES)
    binary_format = detect_binary_format(name, head)
    if binary_format and not file.seekable():
        file = io.BytesIO(file.read())
    if binary_format == PARQUET:
        rows = open_parquet(file, name).read_text_rows(selection)
    elif binary_format == XLSX:
        rows = read_sheet_text_rows(file, selection)
    else:
        rows = _read_utf8_rows(file, selection)
    yield from _extract_labels(rows, selection)


def read_frame_rows(
    table: ColumnarTable,
    text_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
) -> Iterator[Row]:
    selection = _build_selection(table.name, text_column, label_column, split_column, None)
    return _extract_labels(table.read_text_rows(selection), selection)


def _build_selection(
    name: str,
    text_column: str | None,
    label_column: str | None,
    split_column: str | None,
    labelled: bool | None,
) -> ColumnSelection:
    if label_column == NO_COLUMN:
        return ColumnSelection(name, text_column, None, False, split_column)
    return ColumnSelection(name, text_column, label_column, True if label_column else labelled, split_column)


def _read_utf8_rows(file: IO[bytes], selection: ColumnSelection) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    name, plain_name = selection.name, selection.name.lower().removesuffix(".gz")
    lines = read_lines(file, name, MAX_DOCUMENT_CHARS if plain_name.endswith(".json") else MAX_ROW_CHARS)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    lines = chain(head, lines)
    if plain_name.endswith((".json", ".jsonl", ".ndjson")) or is_json_start(head):
        return read_json_rows(lines, selection)
    has_columns = (
        selection.text_column or selection.label_column or selection.split_column not in (None, NO_COLUMN)
    )
    is_fasttext = bool(extract_prefixed_labels(next(filter(None, map(str.strip, head)), ""))[1])
    if has_columns or not is_fasttext:
        is_table = has_columns or selection.labelled or plain_name.endswith((".csv", ".tsv"))
        if layout := find_table_layout(head, selection) if is_table else detect_table_layout(head, selection):
            return read_table_rows(lines, head, name, layout)
    return (Row(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _extract_labels(rows: Iterable[Row], selection: ColumnSelection) -> Iterator[Row]:
    """Move fastText labels out of the texts, where the model would read them."""
    for row in rows:
        text, labels = extract_prefixed_labels(row.text)
        if not labels:
            yield row
        elif row.label is not None or selection.labelled is False:
            yield replace(row, text=text)
        elif len(labels) == 1:
            yield replace(row, text=text, label=labels[0])
        else:
            raise TextFileError(
                f"{selection.name}, line {row.line}: expected one fastText label, and received "
                f"{format_cells(labels)}. To read the texts without labels, give --label-column none."
            )


def read_lines(file: IO[bytes], name: str, limit: int) -> Iterator[str]:
    source = gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file
    text = io.TextIOWrapper(source, encoding="utf-8-sig")
    not_utf8 = f'{name} is not UTF-8 text. Save it as UTF-8; in a spreadsheet, choose "CSV UTF-8".'
    try:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if "\0" in line:
                raise TextFileError(not_utf8)
            if len(line) > limit:
                raise TextFileError(f"{name}, line {number}: longer than {limit:,} characters.")
            yield line.removeprefix("\ufeff")  # Concatenated files keep their byte order marks.
    except UnicodeDecodeError:
        raise TextFileError(not_utf8) from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise TextFileError(f"{name} is truncated, or is not a gzip file.") from None
