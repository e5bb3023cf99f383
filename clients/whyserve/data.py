"""Loads a `data` argument as texts or as images."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from whyserve.columns import ColumnOptions, reject_options
from whyserve.errors import InvalidArgument
from whyserve.images import ImageData, from_arrays, read_images
from whyserve.images.directories import IMAGE_SUFFIXES, read_image_frame, walk_files
from whyserve.images.label_tables import DELIMITED_SUFFIXES, SUFFIXES
from whyserve.text_data import TextData, build_text_data, from_texts, read_texts
from whyserve.text_directories import is_text_directory, read_text_directory
from whyserve.text_files import TextFileError, read_frame_rows
from whyserve.text_files.columnar import ColumnarTable, convert_frame
from whyserve.text_files.formats import SIGNATURE_BYTES, is_numpy_file
from whyserve.text_files.rows import NoTextColumnError, format_cells

_IMAGE_SUFFIX = f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_IMAGE_CELL = re.compile(rf'(^|[,;\t|])"?[^\s,;|:"]+{_IMAGE_SUFFIX}"?\s*([,;\t|]|$)', re.IGNORECASE)
_MAX_PROBED_FILES = 1000


def load_data(data: Any, **columns: Unpack[ColumnOptions]) -> ImageData | TextData:
    """Read a path, a DataFrame, an array or a tuple. `columns` select the columns of a table."""
    if isinstance(data, str | os.PathLike):
        return read_path(Path(data), **columns)
    with _convert_file_errors():
        if (table := convert_frame(data)) and not _is_pixel_frame(data):
            return _read_frame(table, columns)
        reject_options(columns, f"the data is a {type(data).__name__}, not a table")
        if isinstance(data, ImageData | TextData):
            return data
        if isinstance(data, tuple) and all(isinstance(element, str) for element in data):
            data = list(data)
        parts = data if isinstance(data, tuple) else (data,)
        if len(parts) > 4:
            raise InvalidArgument(
                f"A data tuple must be (x, y) or (x, y, x_test, y_test); got {len(parts)} items.",
                "BAD_DATA",
            )
        parts = tuple(map(_unwrap_column, parts))
        first = next(iter(parts[0]), None) if hasattr(parts[0], "__len__") else None
        return from_texts(*parts) if isinstance(first, str) else from_arrays(*parts)


def read_path(
    path: Path,
    text_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
) -> ImageData | TextData:
    """Read a file or directory. A file holds texts, unless it is a NumPy file or a table of image labels."""
    columns = ColumnOptions(text_column=text_column, label_column=label_column, split_column=split_column)
    if path.is_dir() and is_text_directory(list(walk_files(path, set()))):
        with _convert_file_errors():
            return read_text_directory(path, columns)
    if not path.is_file() or path.suffix.lower() in (".npz", ".npy") or _is_image(path):
        return read_images(path, **columns)
    with path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES)
    may_label_images = path.suffix.lower() in SUFFIXES and not text_column
    is_delimited = path.suffix.lower() in DELIMITED_SUFFIXES
    if is_numpy_file(head) or (may_label_images and is_delimited and _has_image_names(head)):
        return read_images(path, **columns)
    try:
        return read_texts(path, **columns)
    except TextFileError as error:
        # A table may name its images without their suffixes.
        nearby_paths = islice(
            chain.from_iterable(map(path.parent.glob, ("*", "*/*", "*/*/*"))), _MAX_PROBED_FILES
        )
        if not (may_label_images and any(map(_is_image, nearby_paths))):
            raise InvalidArgument(str(error), "BAD_DATA") from None
        try:
            return read_images(path, **columns)
        except InvalidArgument as image_error:
            raise InvalidArgument(f"{error} As labels of images: {image_error.message}", "BAD_DATA") from None


def _read_frame(table: ColumnarTable, columns: ColumnOptions) -> ImageData | TextData:
    try:
        return build_text_data(table.name, list(read_frame_rows(table, **columns)), columns)
    except NoTextColumnError:
        if columns.get("text_column") or not (images := read_image_frame(table, columns)):
            raise
        return images


def _is_pixel_frame(frame: Any) -> bool:
    """A DataFrame of numbers only is an array of flat images."""
    return hasattr(frame, "__array__") and np.asarray(frame[:1]).dtype.kind in "buif"


def _unwrap_column(part: Any) -> Any:
    """Replace a DataFrame in a tuple with its values. Iterating over it would yield its column names."""
    if (table := convert_frame(part)) is None:
        return part
    if len(table.header) == 1:
        return [values[0] for values in table.read_values([0])]
    if _is_pixel_frame(part):
        return np.asarray(part)
    raise TextFileError(
        f"{table.name} in the tuple has the columns {format_cells(table.header)}; expected one. Pass single "
        "columns, or pass one table by itself, with a `split` column for the hold-out."
    )


@contextmanager
def _convert_file_errors() -> Iterator[None]:
    try:
        yield
    except TextFileError as error:
        raise InvalidArgument(str(error), "BAD_DATA") from None


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _has_image_names(head: bytes) -> bool:
    lines = head.decode(errors="replace").splitlines()
    return 2 * sum(bool(_IMAGE_CELL.search(line)) for line in lines) > len(lines)
