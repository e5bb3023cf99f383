"""Reads a directory of image files, labelled by class subdirectories, by a table, or not at all."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from whyserve.columns import ColumnOptions, reject_options
from whyserve.errors import InvalidArgument
from whyserve.images.data import ImageData, escape_file_name
from whyserve.images.decoding import InvalidImageError, check_decodable
from whyserve.images.label_tables import (
    DELIMITED_SUFFIXES,
    STANDARD_STEMS,
    SUFFIXES,
    ImageIndex,
    NoLabelsError,
    TableLabels,
    UnknownColumnError,
    UnreadableTableError,
    find_sibling_tables,
)
from whyserve.splits import TEST, TRAIN, VALIDATION, choose_holdout_split, extract_split
from whyserve.text_files.columnar import ColumnarTable
from whyserve.text_files.formats import is_tfrecord
from whyserve.text_files.labels import NO_COLUMN

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
MAX_FILE_BYTES = 50 << 20
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
# Words allowed next to "train" or "test" in a split's name. With others, as in "test tube", it is a class.
_SPLIT_FILLER_WORDS = {"", "set", "data", "dataset", "images", "imgs", "img", "seg", "split"}

_PathParts = dict[Path, list[str]]
"""Each file's path components, relative to the current data set root."""


def read_image_directory(
    directory: Path,
    table: Path | None = None,
    *,
    columns: ColumnOptions,
    check_file: Callable[[Path], str] | None = None,
    item_name: str = "image",
) -> ImageData:
    """Read the files below `directory`.

    Args:
        directory: The data set's root.
        table: A label table. If set, only the files that it labels are read.
        columns: The table's columns.
        check_file: Returns why a file is skipped, or "". By default, files must be decodable images.
        item_name: What one file is called in error messages.
    """
    all_paths = list(walk_files(directory, set()))
    tables = [path for path in all_paths if path.suffix.lower() in SUFFIXES and path.is_file()]
    paths = sorted(set(all_paths) - set(tables), key=lambda path: path.parts)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        file_errors = dict(zip(paths, pool.map(check_file or find_image_error, paths), strict=True))
    names = {path: escape_file_name(path.relative_to(directory).as_posix()) for path in paths}
    skipped = tuple(f"{names[path]} {file_error}" for path, file_error in file_errors.items() if file_error)
    parts = {path: names[path].split("/") for path in paths if not file_errors[path]}
    if not parts:
        example = f" For example, {skipped[0]}." if skipped else ""
        if any(is_tfrecord(path.name) for path in paths):
            example = (
                " It holds TFRecord files, which are not read. Save the images as files, or texts as a table."
            )
        elif tables and not table:
            example += f" For a table of texts, pass the file's path, such as {tables[0]}."
        raise InvalidArgument(f"{directory} holds no readable {item_name}.{example}", "BAD_DATA")
    reject_options(
        {"text_column": columns.get("text_column")}, f"each file in {directory} is one {item_name}"
    )

    if table:
        try:
            (table_labels := TableLabels()).read_table(table, ImageIndex(parts, directory), columns)
        except NoLabelsError as error:
            raise InvalidArgument(f"{escape_file_name(table.name)} {error}.", "BAD_DATA") from None
        listed_names = {
            path: names[path] for path in parts if path in (table_labels.labels or table_labels.listed_paths)
        }
        return _build_from_table(directory, listed_names, table_labels, skipped, columns)

    readable = list(parts)
    parts, holdout_paths = _split_by_directory(_strip_wrapper_directories(parts), directory)
    skipped += tuple(
        f"{names[path]} is outside the data set's directories" for path in readable if path not in parts
    )

    classes = sorted({part[0] for part in parts.values() if len(part) > 1})
    table_options = {key: value for key, value in columns.items() if value not in (None, NO_COLUMN)}
    if len(classes) > 1 and "label_column" not in table_options:
        reject_options(table_options, "the directories define the classes. Pass the table's path instead")
        cause = "is not read, as the directories define the labels. Pass its path to use it instead"
        skipped += tuple(f"{escape_file_name(path.name)} {cause}" for path in tables)
    else:
        tables += find_sibling_tables(directory.resolve())
        table_labels, notices = _read_tables(tables, ImageIndex(parts, directory), columns)
        skipped += notices
        if table_labels.listed_paths:
            return _build_from_table(
                directory, {path: names[path] for path in parts}, table_labels, skipped, columns
            )
        reject_options(table_options, f"no table lists the files in {directory}")
    if columns.get("label_column") == NO_COLUMN:
        classes = []
    if columns.get("split_column") == NO_COLUMN:
        holdout_paths = set()

    index = {name: position for position, name in enumerate(classes)}
    ordered = sorted(parts, key=holdout_paths.__contains__)
    labels = [index[parts[path][0]] if classes and len(parts[path]) > 1 else -1 for path in ordered]
    return ImageData(
        directory.resolve().name,
        np.array(labels, np.int32),
        files={names[path]: path for path in ordered},
        holdout_count=len(holdout_paths),
        class_names=tuple(classes),
        skipped=skipped,
    )


def read_image_frame(table: ColumnarTable, columns: ColumnOptions) -> ImageData | None:
    """Read a DataFrame with a column of image paths. Return None if it has no such column."""
    rows = table.read_cell_rows()
    first_cells = rows[1][1] if len(rows) > 1 else []
    column = next(
        (index for index, cell in enumerate(first_cells) if cell.lower().endswith(IMAGE_SUFFIXES)), None
    )
    if column is None:
        return None
    for number, cells in rows[1:]:
        if error := find_image_error(Path(cells[column])):
            raise InvalidArgument(f"{table.name}, row {number}: {cells[column][:200]!r} {error}.", "BAD_DATA")
        cells[column] = os.path.abspath(cells[column])
    paths = sorted({Path(cells[column]) for _, cells in rows[1:]}, key=lambda path: path.parts)
    directory = Path(os.path.commonpath([path.parent for path in paths]))
    table_labels = TableLabels()
    try:
        table_labels.add_rows([rows], directory / table.name, ImageIndex(paths, directory), columns)
    except NoLabelsError as error:
        raise InvalidArgument(f"{table.name} {error}.", "BAD_DATA") from None
    names = {path: escape_file_name(path.relative_to(directory).as_posix()) for path in paths}
    return _build_from_table(directory, names, table_labels, (), columns)


def _read_tables(
    tables: list[Path], images: ImageIndex, columns: ColumnOptions
) -> tuple[TableLabels, tuple[str, ...]]:
    """Return the labels from all `tables`, and a notice for each unused table."""
    table_labels, notices, column_errors = TableLabels(), [], []
    for table in tables:
        has_standard_name = table.stem.casefold() in STANDARD_STEMS
        try:
            if "submission" in table.stem.casefold():
                raise NoLabelsError("holds a competition's predictions, not labels")
            if (
                table.suffix.lower() not in DELIMITED_SUFFIXES
                and images.find_by_name(table.stem)
                and not has_standard_name
            ):
                raise NoLabelsError("describes one image, and is not a table of labels")
            table_labels.read_table(table, images, columns)
        except UnknownColumnError as error:
            column_errors.append(error)
            notices.append(error.message)
        except NoLabelsError as error:
            if isinstance(error, UnreadableTableError) and has_standard_name:
                raise InvalidArgument(f"{escape_file_name(table.name)} {error}.", "BAD_DATA") from None
            notices.append(f"{escape_file_name(table.name)} {error}")
    if column_errors and not table_labels.listed_paths:
        raise column_errors[0]
    return table_labels, tuple(notices)


def _build_from_table(
    directory: Path,
    names: dict[Path, str],
    table_labels: TableLabels,
    skipped: tuple[str, ...],
    columns: ColumnOptions,
) -> ImageData:
    """Integer labels are class indices, as in an array. A split with no labels is not a hold-out."""
    if not table_labels.labels and columns.get("label_column") != NO_COLUMN:
        raise InvalidArgument(f"The table of labels for {directory} gives no image a label.", "BAD_DATA")
    splits = {
        path: table_labels.splits.get(path)
        or next(filter(None, map(_parse_split_directory, name.split("/")[:-1])), None)
        for path, name in names.items()
    }
    labelled_paths = [path for path, label in table_labels.labels.items() if label != "-1"]
    split_column = columns.get("split_column")
    holdout = (
        ""
        if split_column == NO_COLUMN
        else choose_holdout_split({splits[path] for path in labelled_paths or names})
    )
    if split_column != NO_COLUMN and not (holdout and table_labels.splits):
        reject_options(
            {"split_column": split_column}, "it must mark some labelled rows, but not all, as `test` or `val`"
        )
    ordered = sorted(names, key=lambda path: splits[path] == holdout)
    label_values = set(table_labels.labels.values())
    # With only -1 and 1, -1 is more often the negative class than a missing label. The server decides.
    are_indices = label_values != {"-1", "1"} and all(
        re.fullmatch(r"-1|0|[1-9][0-9]{0,8}", label) for label in label_values
    )
    classes = () if are_indices else tuple(sorted(label_values))
    index = (
        {label: int(label) for label in label_values}
        if are_indices
        else {n: i for i, n in enumerate(classes)}
    )
    if table_labels.labels and (
        unlabelled := [name for path, name in names.items() if path not in table_labels.labels]
    ):
        skipped += (f"the labels of {len(unlabelled):,} images, such as {unlabelled[0]}: no row gives one",)
    return ImageData(
        directory.resolve().name,
        np.array([index.get(table_labels.labels.get(path, ""), -1) for path in ordered], np.int32),
        files={names[path]: path for path in ordered},
        holdout_count=sum(split == holdout for split in splits.values()),
        class_names=classes,
        skipped=(*skipped, *table_labels.notes),
    )


def _strip_wrapper_directories(path_parts: _PathParts) -> _PathParts:
    """An unpacked archive often wraps the class directories in another one, sometimes with a preview file."""
    while len(
        {components[0] for components in path_parts.values() if len(components) > 1}
    ) == 1 and _are_nested(path_parts):
        path_parts = {path: components[1:] for path, components in path_parts.items() if len(components) > 1}
    return path_parts


def _split_by_directory(path_parts: _PathParts, directory: Path) -> tuple[_PathParts, set[Path]]:
    """Return the path components below the split directories, if there are any, and the hold-out's paths."""
    splits = {
        top: _parse_split_directory(top)
        for top in {components[0] for components in path_parts.values() if len(components) > 1}
    }
    present_splits = set(splits.values())
    inside = {
        path: components
        for path, components in path_parts.items()
        if len(components) > 1 and splits[components[0]]
    }
    if len(present_splits - {None}) < 2 and present_splits != {
        TRAIN
    }:  # Beside `car/` and `ship/`, a `train/` is a class.
        return path_parts, set()
    if None in present_splits and not _are_nested(inside):
        raise InvalidArgument(
            f"{directory} has the subdirectories {sorted(splits)[:20]}, which could be classes or a split. "
            "Put the class directories inside `train/`, or remove those that belong to no split.",
            "BAD_DATA",
        )
    holdout = TEST if TEST in present_splits else VALIDATION
    holdout_paths = {path for path, components in inside.items() if splits[components[0]] == holdout}
    return {path: components[1:] for path, components in inside.items()}, holdout_paths


def _parse_split_directory(name: str) -> str | None:
    split, rest = extract_split(name)
    return split if set(rest.split(" ")) <= _SPLIT_FILLER_WORDS else None


def _are_nested(path_parts: _PathParts) -> bool:
    """Return whether most files are at least two directories deep."""
    return 2 * sum(len(components) > 2 for components in path_parts.values()) > len(path_parts)


def walk_files(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Yield files in name order. Symbolic links are followed, except into one of `ancestors`."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name.lower() in _IGNORED_NAMES:
            continue
        if path.is_dir():
            yield from walk_files(path, ancestors | {resolved})
        else:
            yield path


def find_image_error(path: Path) -> str:
    try:
        if not path.is_file():
            return "is not a regular file"
        if path.stat().st_size > MAX_FILE_BYTES:
            return f"is larger than {MAX_FILE_BYTES >> 20} MiB"
        check_decodable(path.read_bytes())
    except InvalidImageError as error:
        return str(error)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return ""
