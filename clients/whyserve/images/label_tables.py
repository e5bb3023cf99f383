"""Reads image labels from a table. Columns are identified by their content."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from whyserve.columns import ColumnOptions
from whyserve.errors import InvalidArgument
from whyserve.images.data import escape_file_name
from whyserve.splits import extract_split, parse_split
from whyserve.text_files import read_lines
from whyserve.text_files.cells import UNREADABLE_CELL
from whyserve.text_files.columnar import open_parquet
from whyserve.text_files.formats import PARQUET, SIGNATURE_BYTES, XLSX, detect_binary_format
from whyserve.text_files.json_rows import MAX_DOCUMENT_CHARS, read_json_cell_rows
from whyserve.text_files.labels import NO_COLUMN, SPLIT_NAMES, clean_labels, find_label_columns
from whyserve.text_files.rows import (
    TextFileError,
    find_column,
    format_cells,
    normalize_header,
    select_split_column,
)
from whyserve.text_files.workbooks import read_sheet

DELIMITED_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*DELIMITED_SUFFIXES, *_JSON_SUFFIXES, ".parquet", ".pq", ".xlsx", ".xlsm")
STANDARD_STEMS = ("labels", "metadata")
MAX_TABLE_BYTES = 100 << 20  # A million rows take half of this.
_SEPARATORS = ",;\t|"
_SEARCHED_COLUMNS = 20
_CAPTION_NAMES = ("text", "caption", "prompt", "description")

_Row = tuple[int, list[str]]
"""A line's number and its cells."""


class NoLabelsError(ValueError):
    """The table does not label these images. The message completes the sentence "The file ..."."""


class UnreadableTableError(NoLabelsError):
    """The file is not a valid table."""


class UnknownColumnError(InvalidArgument):
    """A column option does not match this table."""


@dataclass
class TableLabels:
    """Each image's label and split, collected from tables. `notes` describe the unused rows."""

    labels: dict[Path, str] = field(default_factory=dict)
    splits: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    listed_paths: set[Path] = field(default_factory=set)

    def read_table(self, table: Path, images: ImageIndex, options: ColumnOptions) -> None:
        self.add_rows(read_table_parses(table), table, images, options)

    def add_rows(
        self, parses: list[list[_Row]], table: Path, images: ImageIndex, options: ColumnOptions
    ) -> None:
        """Add one table. `parses` holds its rows for each possible separator."""
        scored = [(images.find_image_column(rows), rows) for rows in parses]
        (column, count), rows = max(
            scored, key=lambda candidate: (candidate[0][1], sum(len(row) for _, row in candidate[1]))
        )
        if not count:
            raise NoLabelsError("names none of the images")
        first = next(
            index for index, (_, row) in enumerate(rows) if images.find_by_name(_get_cell(row, column))
        )
        start, header = _find_header(rows, first, column)
        rows = [
            (line, row) for line, row in rows[start:] if normalize_header(row) != normalize_header(header)
        ]
        name, unmatched_lines = escape_file_name(table.name), []
        image_rows = [row for _, row in rows if images.find_by_name(_get_cell(row, column))]
        columns, split_column = _select_columns(header, image_rows, column, name, options)
        labelled_rows = []
        for line, row in rows:
            row_location = f"{name}, line {line}"
            if not (matches := images.resolve_cell(_get_cell(row, column), table)):
                unmatched_lines.append(line)
                continue
            if len(matches) > 1:
                raise _build_data_error(
                    f"{row_location}: `{row[column][:100]}` matches {len(matches)} images. Use its full path."
                )
            if header and any(row[len(header) :]):
                raise _build_data_error(
                    f"{row_location}: more cells than the header has. Put the label in quotes."
                )
            if any("\n" in _get_cell(row, index) for index in columns):
                raise _build_data_error(f"{name}: a quote that closes on line {line} spans several rows.")
            labelled_rows.append((matches[0], row_location, _read_label(row, header, columns, row_location)))
            if split_column is not None and (split := parse_split(_get_cell(row, split_column))):
                self.splits[matches[0]] = split
        labels, notices = clean_labels([label for _, _, label in labelled_rows])
        self.notes += notices
        for (path, location, _), label in zip(labelled_rows, labels, strict=True):
            self.listed_paths.add(path)
            if label and self.labels.setdefault(path, label) != label:
                raise _build_data_error(
                    f"{location}: `{escape_file_name(path.name)[:100]}` already has another label. Keep one."
                )
        if unmatched_lines:
            self.notes.append(
                f"{len(unmatched_lines):,} rows of {name} name no image, from line {unmatched_lines[0]} on"
            )


class ImageIndex:
    """Finds an image by any trailing part of its path, with or without the suffix, in any letter case."""

    def __init__(self, images: Iterable[Path], directory: Path) -> None:
        self._directory = directory
        self._by_name: defaultdict[str, list[Path]] = defaultdict(list)
        for path in images:
            for name in {_normalize_name(path.name), _normalize_name(path.stem)}:
                self._by_name[name].append(path)

    def find_by_name(self, cell: str) -> list[Path]:
        return self._by_name.get(_normalize_name(cell).rpartition("/")[2], [])

    def find_image_column(self, rows: list[_Row]) -> tuple[int, int]:
        """Return the column that names the most images, and its score. Numeric names count half."""
        names = {(index, cell) for _, row in rows for index, cell in enumerate(row[:_SEARCHED_COLUMNS])}
        counts: Counter[int] = Counter()
        for index, cell in sorted(names):
            counts[index] += bool(self.find_by_name(cell)) * (1 if cell.isdecimal() else 2)
        headed = {index for _, row in rows[:1] for index, cell in enumerate(row) if cell}
        best = max(counts, key=lambda index: (counts[index] * (1 + (index in headed)), -index), default=0)
        return best, counts[best]

    def resolve_cell(self, cell: str, table: Path) -> list[Path]:
        """Choose among images of one name by the cell's directories, or else the table's location or name."""
        matches = self.find_by_name(cell)
        if len(matches) < 2 and "/" not in _normalize_name(cell) and not extract_split(table.stem)[0]:
            return matches
        directories, table_split = _normalize_name(cell).split("/")[-2::-1], extract_split(table.stem)[0]

        def score_match(path: Path) -> tuple[int, bool, bool]:
            path_directories = [_normalize_name(name) for name in path.parts[-2::-1]]
            shared = next(
                (n for n, (a, b) in enumerate(zip(path_directories, directories, strict=False)) if a != b),
                None,
            )
            depth = min(len(path_directories), len(directories)) if shared is None else shared
            return depth, table.parent in path.parents, path.name == cell

        def is_in_other_split(path: Path) -> bool:
            path_splits = {
                extract_split(name)[0] for name in path.relative_to(self._directory).parts[:-1]
            } - {None}
            cell_splits = {table_split, *(extract_split(name)[0] for name in directories[:2])} - {None}
            return bool(path_splits and cell_splits and not path_splits & cell_splits)

        matches = [path for path in matches if not is_in_other_split(path)]
        return [path for path in matches if score_match(path) == max(map(score_match, matches))]


def find_sibling_tables(directory: Path) -> Iterator[Path]:
    """Yield the parent directory's tables that are called `labels` or `metadata`, or after `directory`."""
    name = directory.name.casefold()
    for stem in dict.fromkeys((*STANDARD_STEMS, "Labels", directory.name, f"{name}_labels", f"{name}Labels")):
        yield from (path for suffix in SUFFIXES if (path := directory.parent / f"{stem}{suffix}").is_file())


def read_table_parses(table: Path) -> list[list[_Row]]:
    """Return the table's rows for each possible separator."""
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise UnreadableTableError(f"is larger than {MAX_TABLE_BYTES >> 20} MiB")
    try:
        with table.open("rb") as file:
            binary_format = detect_binary_format(table.name, file.read(SIGNATURE_BYTES))
            file.seek(0)
            if binary_format == PARQUET:
                return [open_parquet(file, table.name).read_cell_rows()]
            if binary_format == XLSX:
                return [[row for row in read_sheet(file, table.name, []) if row[1]]]
            if table.suffix.lower() in _JSON_SUFFIXES:
                return [read_json_cell_rows(read_lines(file, table.name, MAX_DOCUMENT_CHARS), table.name)]
    except TextFileError as error:
        raise UnreadableTableError(f"is not read: {str(error).removesuffix('.')}") from None
    text = _read_utf8(table)
    return [_parse_rows(text, separator) for separator in _SEPARATORS]


def _read_utf8(table: Path) -> str:
    try:
        return table.read_text(encoding="utf-8-sig").replace("\ufeff", "")
    except UnicodeDecodeError:
        raise UnreadableTableError(
            'is not UTF-8 text. Save it as UTF-8; in a spreadsheet, choose "CSV UTF-8"'
        ) from None


def _parse_rows(text: str, separator: str) -> list[_Row]:
    """Empty rows and trailing empty cells, which spreadsheets add, are dropped."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error:
        return []
    return rows


def _find_header(rows: list[_Row], first: int, column: int) -> tuple[int, list[str]]:
    """Return the index of the first data row, and the header, if any. A title has fewer cells than both."""
    above = [(index + 1, row) for index, (_, row) in enumerate(rows[:first]) if len(row) > max(1, column)]
    wide = [candidate for candidate in above if len(candidate[1]) >= len(rows[first][1])]
    return next(
        (candidate for candidate in above if find_label_columns(normalize_header(candidate[1]))),
        wide[0] if wide else (first, []),
    )


def _select_columns(
    header: list[str], rows: list[list[str]], image_column: int, name: str, options: ColumnOptions
) -> tuple[list[int], int | None]:
    """Return the indices of the label columns and of the split column."""
    names = normalize_header(header) or [""] * max(map(len, rows))
    label_column = options.get("label_column")
    try:
        if label_column == NO_COLUMN:
            label_indices = []
        elif label_column:
            label_indices = [find_column(names, label_column, name, "--label-column")]
        else:
            label_indices = _infer_label_columns(header, rows, image_column, options.get("split_column"))
        if image_column in label_indices:
            raise TextFileError(f"{name}: --label-column {label_column!r} is the column of file names.")
        return label_indices, select_split_column(
            names, options.get("split_column"), name, [image_column, *label_indices]
        )
    except TextFileError as error:
        raise UnknownColumnError(str(error), "BAD_DATA") from None


def _infer_label_columns(
    header: list[str], rows: list[list[str]], image_column: int, split_column: str | None
) -> list[int]:
    """Return one label column, or a set of one-hot columns."""
    names = normalize_header(header) or [""] * max(map(len, rows))
    others = [
        index
        for index, name in enumerate(names)
        if index != image_column
        and normalize_header([split_column or NO_COLUMN])[0] not in (name, str(index + 1))
        and name not in (*SPLIT_NAMES, *_CAPTION_NAMES)
        and (name or not header)
    ]
    named = [index for index in find_label_columns(normalize_header(header)) if index != image_column]
    if len(matches := named or others) == 1:
        return matches
    if (
        header
        and others
        and all(_normalize_integer(_get_cell(row, index)) in ("0", "1") for row in rows for index in others)
    ):
        return others
    raise NoLabelsError(
        f"has no unique label column among {format_cells(header or rows[0])}. "
        "Name it `label`, or choose with --label-column"
    )


def _read_label(row: list[str], header: list[str], columns: list[int], location: str) -> str:
    if any(_get_cell(row, index) == UNREADABLE_CELL for index in columns):
        raise _build_data_error(
            f"{location}: expected one label, and received several values or binary data."
        )
    if len(columns) == 1:
        return _normalize_integer(" ".join(_get_cell(row, columns[0]).split()))
    active_labels = [header[index] for index in columns if _normalize_integer(_get_cell(row, index)) == "1"]
    if len(active_labels) > 1:
        raise _build_data_error(
            f"{location}: the image has {len(active_labels)} labels, and only one can be used."
        )
    return active_labels[0] if active_labels else ""


def _normalize_integer(cell: str) -> str:
    """pandas saves an integer column with missing values as floats."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def _get_cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def _build_data_error(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_DATA")
