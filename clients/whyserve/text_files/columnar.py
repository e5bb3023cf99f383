"""Reads tables whose columns have names and types: Parquet files and DataFrames."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from whyserve.text_files.cells import CellRow, format_any_cell, format_cell
from whyserve.text_files.rows import (
    TEXT_NAMES,
    ColumnSelection,
    Row,
    TextFileError,
    format_cells,
    normalize_header,
)

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class ColumnarTable:
    name: str
    header: list[str]
    read_values: Callable[[list[int]], Iterable[Sequence[Any]]]
    """Yields each row's values in the columns with these indices."""

    def read_text_rows(self, selection: ColumnSelection) -> Iterator[Row]:
        columns = selection.resolve_columns(normalize_header(self.header))
        indices = columns.list_indices()
        for number, values in enumerate(self.read_values(indices), 1):
            location = f"{self.name}, row {number}"
            cells = {
                index: format_any_cell(value)
                if index in columns.others.values()
                else format_cell(value, location)
                for index, value in zip(indices, values, strict=True)
            }
            yield columns.build_row(number, cells.__getitem__)

    def read_cell_rows(self) -> list[CellRow]:
        """The header, as row 0, and all rows."""
        rows = self.read_values(list(range(len(self.header))))
        return [(0, self.header), *enumerate((list(map(format_any_cell, row)) for row in rows), 1)]


def open_parquet(file: IO[bytes], name: str) -> ColumnarTable:
    from pyarrow import parquet, types  # The import would slow every command's start.

    with _convert_parquet_errors(name):
        reader = parquet.ParquetFile(file)
        schema = reader.schema_arrow
    has_texts = bool(set(normalize_header(schema.names)) & set(TEXT_NAMES))
    for field in schema:
        if not has_texts and types.is_struct(field.type) and "bytes" in field.type.names:
            raise TextFileError(
                f"{name} embeds files in the column {field.name!r}, which is not read. Save the images in "
                "one directory per class, or as .npz."
            )

    def read_values(indices: list[int]) -> Iterator[Sequence[Any]]:
        names = [schema.names[index] for index in indices]
        with _convert_parquet_errors(name):
            for batch in reader.iter_batches(_BATCH_ROWS, columns=names):
                yield from zip(*(batch.column(column).to_pylist() for column in names), strict=True)

    return ColumnarTable(name, _check_unique(schema.names, name), read_values)


def convert_frame(frame: Any) -> ColumnarTable | None:
    """For a pandas, Polars, Arrow or Hugging Face table, a dict of columns, or a list of dicts; else None."""
    name = f"The {type(frame).__name__}"
    if isinstance(frame, list) and frame and all(isinstance(record, Mapping) for record in frame):
        keys = dict.fromkeys(key for record in frame for key in record)
        frame = {key: [record.get(key) for record in frame] for key in keys}
    if isinstance(frame, Mapping):
        column_keys = list(frame)
    elif hasattr(type(frame), "column_names") or hasattr(type(frame), "columns"):
        column_keys = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    else:
        return None

    def read_values(indices: list[int]) -> Iterable[Sequence[Any]]:
        columns = [frame[column_keys[index]] for index in indices]
        if any(isinstance(column, str) or not hasattr(column, "__len__") for column in columns):
            raise TextFileError(f"{name} must map each column name to a list of values.")
        if len(lengths := set(map(len, columns))) > 1:
            raise TextFileError(f"{name} has columns of different lengths: {sorted(lengths)}.")
        return zip(
            *(column.to_pylist() if hasattr(type(column), "to_pylist") else column for column in columns),
            strict=True,
        )

    return ColumnarTable(name, _check_unique(list(map(str, column_keys)), name), read_values)


def _check_unique(header: list[str], name: str) -> list[str]:
    if len(set(header)) < len(header):
        raise TextFileError(f"{name} has duplicate column names: {format_cells(header)}.")
    return header


@contextmanager
def _convert_parquet_errors(name: str) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise TextFileError(f"{name} is not a valid Parquet file ({str(error)[:200]}).") from None
