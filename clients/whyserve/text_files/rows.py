"""What all text file formats share: the row type, the error type and column selection."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from unicodedata import normalize

from whyserve.text_files.labels import NO_COLUMN, find_label_columns, find_split_column, is_metadata_column

TEXT_NAMES = ("text", "sentence", "review", "message", "question", "comment", "tweet", "content", "body")
LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target", "intent")


class TextFileError(ValueError):
    """The file is invalid or ambiguous. The message gives the location and the fix."""


class NoTextColumnError(TextFileError):
    """The table has no column of texts, so it may list images."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    """Where the row starts in the file, from 1."""
    text: str
    label: str | None = None
    """None if the file has no label column, and "" if this row has no label."""
    split: str = ""
    other_cells: dict[str, str] | None = None
    """By column name, the cells that could be labels if the header names no label column."""


@dataclass(frozen=True)
class ColumnIndices:
    text: int
    label: int | None = None
    split: int | None = None
    others: dict[str, int] = field(default_factory=dict)

    def list_indices(self) -> list[int]:
        return [
            index for index in (self.text, self.label, self.split, *self.others.values()) if index is not None
        ]

    def build_row(self, line: int, get_cell: Callable[[int], str | None]) -> Row:
        return Row(
            line,
            get_cell(self.text) or "",
            None if self.label is None else get_cell(self.label) or "",
            "" if self.split is None else get_cell(self.split) or "",
            {name: get_cell(index) or "" for name, index in self.others.items()} or None,
        )


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read from the file called `name`. `labelled` is None if labels may be missing."""

    name: str
    text_column: str | None
    label_column: str | None
    labelled: bool | None
    split_column: str | None = None

    @property
    def text_names(self) -> list[str]:
        return normalize_header([self.text_column] if self.text_column else TEXT_NAMES)

    @property
    def label_names(self) -> list[str]:
        return normalize_header([self.label_column] if self.label_column else LABEL_NAMES)

    def resolve_columns(self, header: list[str]) -> ColumnIndices:
        """Return the indices of the selected columns in a normalized `header`."""
        text = self._find_text_column(header)
        label = self._find_label_column(header, text)
        split = select_split_column(header, self.split_column, self.name, [text, label])
        if text == label or (split in (text, label) and split is not None):
            raise TextFileError(f"{self.name}: the text, label and split must be different columns.")
        if label is not None or self.labelled is not None:
            return ColumnIndices(text, label, split)
        others = {
            name: index
            for index, name in enumerate(header)
            if index not in (text, split) and not is_metadata_column(name)
        }
        return ColumnIndices(text, None, split, others)

    def _find_text_column(self, header: list[str]) -> int:
        if self.text_column:
            return find_column(header, self.text_column, self.name, "--text-column")
        names = ("text",) if "text" in header else TEXT_NAMES
        indices = [index for index, cell in enumerate(header) if cell in names]
        if not indices:
            raise NoTextColumnError(
                _describe_column_error(indices, header, "text", self.name, "--text-column")
            )
        return _get_only_column(indices, header, "text", self.name, "--text-column")

    def _find_label_column(self, header: list[str], text_index: int) -> int | None:
        if self.labelled is False:
            return None
        if self.label_column:
            return find_column(header, self.label_column, self.name, "--label-column")
        indices = find_label_columns(
            ["" if index == text_index else cell for index, cell in enumerate(header)]
        )
        if indices or self.labelled:
            return _get_only_column(indices, header, "label", self.name, "--label-column")
        return None


def find_column(header: list[str], column: str, table_name: str, option: str) -> int:
    """Return the index of `column`, the value of `option`: a name in `header`, or a number from 1."""
    indices = [index for index, cell in enumerate(header) if [cell] == normalize_header([column])]
    if not indices and column.isdecimal() and 1 <= int(column) <= len(header):
        return int(column) - 1
    return _get_only_column(indices, header, column, table_name, option)


def select_split_column(
    header: list[str], column: str | None, table_name: str, used_columns: list[int | None]
) -> int | None:
    if not column:
        return find_split_column(header, used_columns)
    return None if column == NO_COLUMN else find_column(header, column, table_name, "--split-column")


def _get_only_column(indices: list[int], header: list[str], column: str, table_name: str, option: str) -> int:
    if len(indices) != 1:
        raise TextFileError(_describe_column_error(indices, header, column, table_name, option))
    return indices[0]


def _describe_column_error(
    indices: list[int], header: list[str], column: str, table_name: str, option: str
) -> str:
    problem = "several columns that could be" if indices else "no column called"
    columns = format_cells(header)
    return f"{table_name} has {problem} {column!r}: its columns are {columns}. Choose with {option}."


def normalize_header(cells: Iterable[str]) -> list[str]:
    return [" ".join(cell.replace("_", " ").split()).casefold() for cell in cells]


def index_labels(labels: list[str]) -> tuple[list[int], list[str]]:
    """Return each label's class index (-1 if empty), and each class's most frequent spelling.

    Labels that differ only in case, spacing or the spelling of a number are one class.
    """
    keys = {label: _get_class_key(label) for label, _ in Counter(labels).most_common() if label}
    spellings = {key: label for label, key in reversed(keys.items())}
    numbers = {key: number for number, key in enumerate(sorted(spellings))}
    return [numbers[keys[label]] if label else -1 for label in labels], [spellings[key] for key in numbers]


def _get_class_key(label: str) -> tuple[float, str]:
    """Sorts numbers by value, before names."""
    with suppress(ValueError):
        if isfinite(number := float(label)):
            return number, ""
    return float("inf"), " ".join(normalize("NFKC", label).split()).casefold()


def format_cells(cells: list[str]) -> str:
    """Truncate `cells` for an error message; they may turn out to be long texts."""
    return str([cell[:40] for cell in cells[:30]])
