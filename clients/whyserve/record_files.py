"""Writes records as a table for labelling, and reads labels back from one."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from whyserve.errors import InvalidArgument
from whyserve.images.label_tables import UnreadableTableError, read_table_parses
from whyserve.images.previews import encode_record_image
from whyserve.text_files import Row, TextFileError, read_rows
from whyserve.text_files.labels import NO_COLUMN, clean_labels
from whyserve.text_files.layout import HEADER_SEARCH_LINES
from whyserve.text_files.rows import normalize_header
from whyserve.v1 import records_pb2

_EXPORT_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
_ID_HEADERS = (re.compile("(x[ -])?request[ -]?id"), re.compile("id"))  # In order of precedence.
_ROW_HEADER = re.compile("row[ -]?index")
_TEXT_MARKER = "'"  # A spreadsheet keeps a cell that starts with it as text. No request id contains it.
_FORMULA = re.compile(r"\s*[-=+@＝＋－＠]|[\t\r]")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet could convert to a number, a date, a time or a Boolean.
_CONVERTIBLE = re.compile(rf"[\d\s.,:/%$€£()+eTZ-]*([ap]m?)?|[\d\s.,/-]*{_MONTH}[\d\s.,/-]*|true|false", re.I)
_XML_ILLEGAL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def check_export_path(path: Path) -> None:
    """An existing file is never replaced, since it may hold labels that are not attached yet."""
    if path.suffix.lower() not in _EXPORT_SUFFIXES:
        raise InvalidArgument(
            f"The export file must end in {', '.join(_EXPORT_SUFFIXES)}; got {path.name!r}.", "BAD_OPTION"
        )
    if not path.parent.is_dir():
        raise InvalidArgument(f"The directory {path.parent} does not exist.", "BAD_OPTION")
    if (path.exists() and path.stat().st_size) or get_image_directory(path).exists():
        existing = path if path.exists() else get_image_directory(path)
        raise InvalidArgument(f"{existing} already exists. Remove it, or choose another name.", "BAD_OPTION")


def get_image_directory(path: Path) -> Path:
    return path.with_name(f"{path.stem}-images")


def write_records(records: Sequence[records_pb2.Record], path: Path) -> None:
    """Write a table with an empty `label` column. It omits the predictions, which would bias the labels."""
    rows = [_build_row(record, number, path) for number, record in enumerate(records, 1)]
    header = list(dict.fromkeys(name for row in rows for name in row))
    table: list[list[Any]] = [header, *([row.get(name, "") for name in header] for row in rows)]
    match path.suffix.lower():
        case ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        case ".xlsx":
            _write_workbook(table, path)
        case suffix:
            # Without the byte order mark, Excel assumes the system's code page. Quoting every cell keeps a
            # spreadsheet that splits at semicolons from starting a formula inside a text.
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(
                    file, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_STRINGS
                )
                writer.writerows(map(_escape_cell, row) for row in table)


def read_labels(path: Path) -> tuple[list[records_pb2.RecordLabel], list[str]]:
    """Return the labels in the table at `path`, and notes about the rows that have none."""
    try:
        id_column, row_column = _find_columns(path)
        with path.open("rb") as file:
            # The readers keep three columns, so the id takes the place of the text and the row index that of
            # the split.
            rows = list(
                read_rows(file, path.name, text_column=id_column, split_column=row_column, labelled=True)
            )
    except TextFileError as error:
        advice = re.sub(r" Choose with --label-column\.", " Name one column `label`.", str(error))
        raise InvalidArgument(advice, "BAD_DATA") from None
    except UnreadableTableError as error:
        raise InvalidArgument(f"{path.name} {error}.", "BAD_DATA") from None
    cells = [row.label or "" for row in rows]
    names = clean_labels(cells)[0]
    labels = [_build_label(row, name, path) for row, name in zip(rows, names, strict=True) if name]
    if not labels:
        raise InvalidArgument(f"{path.name} has no labels. Fill in its `label` column.", "BAD_DATA")
    unlabelled_count = len(rows) - len(labels)
    return labels, [f"{unlabelled_count:,} rows of {path.name} have no label."] * bool(unlabelled_count)


def _build_row(record: records_pb2.Record, number: int, path: Path) -> dict[str, Any]:
    row = {"request_id": record.request_id, "row_index": record.row_index, "label": record.label}
    if record.HasField("text"):
        return row | {"text": record.text} | ({"text_pair": record.text_pair} if record.text_pair else {})
    suffix, content = encode_record_image(record)
    (directory := get_image_directory(path)).mkdir(exist_ok=True)
    (directory / (name := f"{number:05}{suffix}")).write_bytes(content)
    return row | {"file_name": f"{directory.name}/{name}"}


def _escape_cell(value: Any) -> Any:
    is_unsafe = value and isinstance(value, str) and (_FORMULA.match(value) or _CONVERTIBLE.fullmatch(value))
    return _TEXT_MARKER + value if is_unsafe else value


def _write_workbook(table: Iterable[list[Any]], path: Path) -> None:
    from openpyxl import Workbook  # The import would slow every command's start.
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Records")

    def build_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, _XML_ILLEGAL.sub("\ufffd", value))
        cell.data_type, cell.number_format = "s", "@"  # Never a formula, even after an edit.
        return cell

    for row in table:
        sheet.append(list(map(build_cell, row)))
    workbook.save(path)


def _find_columns(path: Path) -> tuple[str, str]:
    """Return the names of the columns of request ids and of row indices."""
    headers = [
        normalize_header(cells) for rows in read_table_parses(path) for _, cells in rows[:HEADER_SEARCH_LINES]
    ]
    for pattern in _ID_HEADERS:
        if candidates := [header for header in headers if any(map(pattern.fullmatch, header))]:
            header = max(candidates, key=len)
            return next(filter(pattern.fullmatch, header)), next(
                filter(_ROW_HEADER.fullmatch, header), NO_COLUMN
            )
    raise TextFileError(f"{path.name} must have a header with the columns `request_id` and `label`.")


def _build_label(row: Row, name: str, path: Path) -> records_pb2.RecordLabel:
    request_id = row.text.removeprefix(_TEXT_MARKER)
    row_index = re.fullmatch(r"(?:([0-9]{1,9})(?:[.,]0+)?)?", row.split)
    if not request_id or not row_index:
        raise InvalidArgument(
            f"{path.name}, line {row.line}: a label needs a `request_id`, and `row_index` must be empty or "
            f"an integer from 0; got {request_id[:100]!r} and {row.split[:100]!r}.",
            "BAD_DATA",
        )
    return records_pb2.RecordLabel(
        request_id=request_id,
        label=name.removeprefix(_TEXT_MARKER),
        row_index=int(row_index[1]) if row_index[1] else None,
    )
