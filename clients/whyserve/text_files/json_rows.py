"""Reads JSON Lines, or one JSON list. Each record is an object, or the text itself."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from whyserve.text_files.cells import CellRow, format_any_cell, format_cell
from whyserve.text_files.labels import find_label_columns
from whyserve.text_files.rows import ColumnIndices, ColumnSelection, Row, TextFileError, normalize_header

# Only JSON Lines is streamed; any other JSON document is held in memory.
MAX_DOCUMENT_CHARS = 100_000_000
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_START = re.compile(rf"\s*(\[\s*)?\{{\s*{_STRING}\s*:|\s*\[\s*{_STRING}\s*(,\s*\"|\]\s*$)")
_SPACE = re.compile(r"\s*")
_COMMA = re.compile(r"\s*,?\s*")


class _Number(str):
    """A JSON number, kept as written, like a CSV cell."""


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None)


def is_json_start(head: list[str]) -> bool:
    return bool(_START.match("".join(line[:1000] for line in head)))


def read_json_rows(lines: Iterator[str], selection: ColumnSelection) -> Iterator[Row]:
    records: Iterable[tuple[int, Any]] = _iter_records(lines, selection.name)
    header: list[str] = []
    if selection.labelled is not False:  # Any record may be the first to have a label or a split.
        records = list(records)
        header = list(dict.fromkeys(normalize_header(_list_keys(records))))
    columns, labelled_keys = None, None
    for line, record in records:
        location = f"{selection.name}, line {line}"
        if type(record) is str and not (selection.labelled and header):
            if not header:
                selection.resolve_columns(["text"])  # Rejects options that name other columns.
            yield Row(line, format_cell(record, location))
            continue
        values = dict(zip(normalize_header(_check_object(record, location)), record.values(), strict=True))
        header = header or list(values)
        columns = columns or selection.resolve_columns(header)
        if columns.label is not None and not selection.label_column and header[columns.label] not in values:
            labelled_keys = labelled_keys or _list_cooccurring_keys(records, header[columns.label])
            _reject_other_label_key(values, header[columns.label], labelled_keys, location)
        yield _build_row(line, [values.get(key) for key in header], columns, location)


def read_json_cell_rows(lines: Iterator[str], name: str) -> list[CellRow]:
    """The keys of all records as row 0, and then the records. One object may map file names to labels."""
    records = [
        (line, _check_object(record, f"{name}, line {line}")) for line, record in _iter_records(lines, name)
    ]
    keys = _list_keys(records)
    if len(records) == 1 and all("." in key for key in keys):
        line, mapping = records[0]
        return [(0, ["file", "label"]), *((line, [key, format_any_cell(mapping[key])]) for key in keys)]
    return [
        (0, keys),
        *((line, [format_any_cell(record.get(key)) for key in keys]) for line, record in records),
    ]


def _build_row(line: int, values: list[Any], columns: ColumnIndices, location: str) -> Row:
    def get_cell(index: int) -> str:
        is_optional = index in columns.others.values()
        return format_any_cell(values[index]) if is_optional else format_cell(values[index], location)

    return columns.build_row(line, get_cell)


def _list_keys(records: Iterable[tuple[int, Any]]) -> list[str]:
    return list(dict.fromkeys(key for _, record in records if isinstance(record, dict) for key in record))


def _list_cooccurring_keys(records: Iterable[tuple[int, Any]], folded_key: str) -> set[str]:
    key_lists = (normalize_header(record) for _, record in records if isinstance(record, dict))
    return {key for keys in key_lists if folded_key in keys for key in keys}


def _check_object(record: Any, location: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise TextFileError(f'{location}: expected an object such as {{"text": "...", "label": "..."}}.')
    return record


def _reject_other_label_key(
    values: dict[str, Any], label_key: str, labelled_keys: set[str], location: str
) -> None:
    """Concatenated files may differ in their label key. `labelled_keys` occur together with `label_key`."""
    keys = [key for key in values if key not in labelled_keys]
    if indices := find_label_columns(keys):
        raise TextFileError(
            f"{location}: the label key is {keys[indices[0]]!r}, but other records have {label_key!r}. "
            "Use one key, or choose with --label-column."
        )


def _iter_records(lines: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yield (line number, record). The file is streamed if its first line is a complete record."""
    nonempty_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, first in islice(nonempty_lines, 1):
        if first.strip()[0] + first.strip()[-1] not in ("{}", '""'):
            yield from _decode_values(_join_document(chain([first], lines), name), number, name)
            return
        yield from _decode_values(first, number, name)
    for number, line in nonempty_lines:
        if line.lstrip().startswith("["):
            raise TextFileError(f"{name}, line {number}: expected a JSON Lines record, and received a list.")
        yield from _decode_values(line, number, name)


def _join_document(lines: Iterator[str], name: str) -> str:
    document_lines, size = [], 0
    for line in lines:
        document_lines.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARS:
            raise TextFileError(f"{name} has over {MAX_DOCUMENT_CHARS:,} characters. Save it as JSON Lines.")
    return "".join(document_lines)


def _decode_values(text: str, line: int, name: str) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for the values in `text`, or the items of its one list."""
    offset, end, counted_offset, first_line = _skip_pattern(_SPACE, text, 0), len(text.rstrip()), 0, line
    if text[offset] == "[":
        if text[end - 1] != "]":
            raise TextFileError(f"{name}, line {line}: a JSON list is not closed. The file may be truncated.")
        offset, end = _skip_pattern(_SPACE, text, offset + 1), end - 1
    while offset < end:
        line, counted_offset = line + text.count("\n", counted_offset, offset), offset
        try:
            value, offset = _DECODER.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            error_line = first_line + text.count("\n", 0, min(error.pos, end - 1))
            raise TextFileError(f"{name}, line {error_line}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise TextFileError(f"{name}, line {line}: the JSON is nested too deeply.") from None
        yield line, value
        offset = _skip_pattern(_COMMA, text, offset)


def _skip_pattern(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset
