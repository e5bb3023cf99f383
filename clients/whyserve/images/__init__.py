"""Reads image data sets from files and arrays, and identifies them by content."""

import os
from pathlib import Path
from typing import Unpack

from whyserve.columns import ColumnOptions, reject_options
from whyserve.errors import InvalidArgument
from whyserve.images.arrays import from_arrays, read_array_file
from whyserve.images.data import ImageData
from whyserve.images.directories import read_image_directory
from whyserve.images.label_tables import SUFFIXES

__all__ = ["ImageData", "from_arrays", "read_images"]


def read_images(path: str | os.PathLike[str], **columns: Unpack[ColumnOptions]) -> ImageData:
    """Read a `.npz` or `.npy` file, an image directory, or a label table and the images below it."""
    path = Path(path)
    if not path.exists():
        raise InvalidArgument(f"There is no file or directory {path}.", "BAD_DATA")
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        return read_image_directory(path.parent, path, columns=columns)
    if path.is_dir():
        return read_image_directory(path, columns=columns)
    reject_options(columns, f"{path.name} is not a table")
    return read_array_file(path)
