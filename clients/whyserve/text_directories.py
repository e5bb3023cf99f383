"""Reads a directory with one .txt file per text, in the layouts that image directories have."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from whyserve.columns import ColumnOptions
from whyserve.images.directories import IMAGE_SUFFIXES, read_image_directory
from whyserve.text_data import TextData
from whyserve.text_files import MAX_ROW_CHARS, TextFileError, read_lines

_UNLABELLED_DIRECTORIES = ("unsup", "unlabeled", "unlabelled")
_MAX_LINES_OF_SOLE_FILE = 10


def is_text_directory(paths: Sequence[Path]) -> bool:
    """Whether most of `paths` are .txt files. Image data sets often have one .txt file per image."""
    suffix_counts = Counter(path.suffix.lower() for path in paths)
    image_count = sum(suffix_counts[suffix] for suffix in IMAGE_SUFFIXES)
    return suffix_counts[".txt"] > 2 * image_count and 2 * suffix_counts[".txt"] >= len(paths)


def read_text_directory(directory: Path, columns: ColumnOptions) -> TextData:
    texts: dict[Path, str] = {}

    def load_text(path: Path) -> str:
        """Returns why the file is skipped, or ""."""
        if path.suffix.lower() != ".txt" or not path.is_file():
            return "is not a .txt file"
        if path.stat().st_size > MAX_ROW_CHARS:
            raise TextFileError(f"{path} is larger than {MAX_ROW_CHARS:,} bytes, the limit for one text.")
        with path.open("rb") as file:
            texts[path] = "".join(read_lines(file, str(path), MAX_ROW_CHARS)).strip()
        return "" if texts[path] else "is empty"

    listing = read_image_directory(directory, columns=columns, check_file=load_text, item_name="text")
    names, paths = list(listing.files), list(listing.files.values())
    # Beside class directories, a file is a README or a list of sources.
    keep_mask = listing.labels >= 0 if listing.class_names else np.ones(len(paths), bool)
    skipped = [f"{names[index]} has no class" for index in np.flatnonzero(~keep_mask)]
    text_paths = [paths[index] for index in np.flatnonzero(keep_mask)]
    _reject_line_files([texts[path] for path in text_paths], text_paths, len(listing.class_names))
    class_names = [name for name in listing.class_names if name.casefold() not in _UNLABELLED_DIRECTORIES]
    labels = listing.labels[keep_mask]
    if listing.class_names:
        indices = {name: index for index, name in enumerate(class_names)}
        labels = np.array([indices.get(name, -1) for name in listing.class_names], np.int32)[labels]
    return TextData(
        listing.name,
        [texts[path] for path in text_paths],
        labels,
        tuple(class_names),
        int(keep_mask[len(paths) - listing.holdout_count :].sum()),
        (*listing.skipped, *skipped),
    )


def _reject_line_files(texts: list[str], paths: list[Path], class_count: int) -> None:
    """A few long files, such as pos.txt and neg.txt, hold one text per line and not one per file."""
    line_counts = [text.count("\n") + 1 for text in texts]
    if len(texts) <= max(10, 3 * class_count) and np.median(line_counts) > _MAX_LINES_OF_SOLE_FILE:
        index = int(np.argmax(line_counts))
        raise TextFileError(
            f"Each .txt file in a directory is one text, but there are only {len(texts)} files, and "
            f"{paths[index]} has {line_counts[index]:,} lines. If each line is a text, give that file's "
            "path, or join the files in a table with the columns `text` and `label`."
        )
