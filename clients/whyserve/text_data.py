"""A text data set on the client, uploaded in chunks."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from blake3 import blake3

from whyserve.columns import ColumnOptions
from whyserve.errors import InvalidArgument
from whyserve.images.data import CHUNK_BYTES, escape_file_name
from whyserve.images.identity import compute_dataset_id
from whyserve.request_fields import build_message
from whyserve.splits import choose_holdout_split, parse_split
from whyserve.text_files import Row, TextFileError, read_rows
from whyserve.text_files.cells import format_cell
from whyserve.text_files.labels import (
    NO_COLUMN,
    clean_labels,
    decode_one_hot,
    is_categorical,
    restore_class_like_markers,
)
from whyserve.text_files.rows import format_cells, index_labels
from whyserve.v1 import dataset_pb2


@dataclass(frozen=True)
class TextData:
    """`labels` is int32 [N], with -1 for a missing label. The last `holdout_count` texts are the hold-out."""

    name: str
    texts: list[str]
    labels: np.ndarray
    class_names: tuple[str, ...] = ()
    holdout_count: int = 0
    skipped: tuple[str, ...] = ()

    def build_header(self) -> dataset_pb2.DatasetHeader:
        return dataset_pb2.DatasetHeader(
            name=escape_file_name(self.name)[:200],
            image_count=len(self.texts),
            holdout_count=self.holdout_count,
            class_names=self.class_names,
            holds_texts=True,
        )

    def count_bytes(self) -> int:
        return sum(map(len, self._encode_texts()))

    def compute_id(self) -> str:
        """Compute the id under which a server stores this data set."""
        digest, sizes = blake3(), []
        for content in self._encode_texts():
            digest.update(content)
            sizes.append(len(content))
        return compute_dataset_id(self.build_header(), digest.hexdigest(), self.labels, [], sizes)

    def iter_requests(self) -> Iterator[dataset_pb2.UploadDatasetRequest]:
        yield dataset_pb2.UploadDatasetRequest(header=self.build_header())
        start = size = 0
        for end, content in enumerate(self._encode_texts(), start=1):
            if (size := size + len(content)) >= CHUNK_BYTES or end == len(self.texts):
                chunk = {"texts": self.texts[start:end], "labels": self.labels[start:end].tolist()}
                yield build_message(dataset_pb2.UploadDatasetRequest, chunk=chunk)
                start, size = end, 0

    def _encode_texts(self) -> Iterator[bytes]:
        """Invalid Unicode is replaced here, and rejected when it is uploaded."""
        return (text.encode(errors="replace") for text in self.texts)


def read_texts(path: Path, **columns: Unpack[ColumnOptions]) -> TextData:
    """Read any file that `read_rows` supports, with its labels and its split if it has them."""
    with path.open("rb") as file:
        return build_text_data(path.name, list(read_rows(file, path.name, labelled=None, **columns)), columns)


def build_text_data(name: str, rows: list[Row], columns: ColumnOptions) -> TextData:
    empty_lines, rows = [row.line for row in rows if not row.text], [row for row in rows if row.text]
    if not rows:
        raise TextFileError(f"{name} holds no texts.")
    notices = (
        [f"rows with no text: {len(empty_lines):,}, from line {empty_lines[0]} on"] if empty_lines else []
    )
    labels, marker_notices = _clean_uploaded_labels(_select_labels(rows, notices))
    is_holdout = find_holdout_rows(name, rows, clean_labels(labels)[0], columns.get("split_column"), notices)
    order = sorted(range(len(rows)), key=is_holdout.__getitem__)
    return TextData(
        name,
        [rows[index].text for index in order],
        *_encode_labels([labels[index] for index in order]),
        sum(is_holdout),
        (*notices, *marker_notices),
    )


def find_holdout_rows(
    name: str, rows: list[Row], labels: list[str], split_column: str | None, notices: list[str]
) -> list[bool]:
    """Return a mask over `rows`. In labelled data, an unlabelled split is no hold-out. Extends `notices`."""
    splits = {cell: parse_split(cell) for cell in {row.split for row in rows}}
    labelled_cells = {
        row.split for row, label in zip(rows, labels, strict=True) if label not in ("", "-1", "-1.0")
    }
    holdout = choose_holdout_split({splits[cell] for cell in labelled_cells or splits})
    if split_column not in (None, NO_COLUMN) and not holdout:
        raise TextFileError(
            f"--split-column {split_column!r} gives no hold-out in {name}: expected labelled `test` or "
            f"`val` rows and other rows, and received {format_cells(sorted(splits))}."
        )
    if unknown_cells := sorted(cell for cell, split in splits.items() if cell and not split):
        notices.append(
            f"the split values {format_cells(unknown_cells)}, which are not train, val or test: "
            "their rows are not held out"
        )
    return [splits[row.split] == holdout for row in rows]


def _select_labels(rows: list[Row], notices: list[str]) -> list[str]:
    """Return the label column, or else the only categorical column. Extends `notices`."""
    if any(row.label is not None for row in rows):
        if not any(row.label for row in rows):
            notices.append("the label column, which is empty")
        return [row.label or "" for row in rows]
    columns = {
        name: [(row.other_cells or {}).get(name, "") for row in rows] for name in rows[0].other_cells or ()
    }
    candidates = {name: cells for name, cells in columns.items() if is_categorical(cells)}
    labels = next(iter(candidates.values())) if len(candidates) == 1 else decode_one_hot(candidates)
    if labels:
        notices.append(
            f"the label header, as there is none: labels are read from {format_cells(list(candidates))}. "
            "Choose another column, or `none`, with --label-column"
        )
    elif columns:
        notices.append(
            f"the columns {format_cells(list(columns))}. If one holds labels, name it with --label-column"
        )
    return labels or [""] * len(rows)


def from_texts(
    texts: Iterable[str],
    labels: Iterable[Any] | None = None,
    test_texts: Iterable[str] = (),
    test_labels: Iterable[Any] | None = None,
    *,
    name: str = "texts",
) -> TextData:
    """Build a text data set. A label is a class name or index, or None. `test_texts` are the hold-out."""
    splits = [list(texts), list(test_texts)]
    label_cells: list[str] = []
    for split_texts, raw_labels in zip(splits, (labels, test_labels), strict=True):
        split_labels = [None] * len(split_texts) if raw_labels is None else list(raw_labels)
        if len(split_labels) != len(split_texts):
            raise InvalidArgument(
                f"There are {len(split_texts):,} texts and {len(split_labels):,} labels.", "BAD_DATA"
            )
        label_cells += map(_format_label, split_labels)
    if not all(isinstance(text, str) for split_texts in splits for text in split_texts):
        raise InvalidArgument("Each text must be a string. Remove the rows with no text.", "BAD_DATA")
    label_cells, notices = _clean_uploaded_labels(label_cells)
    all_texts = [str(text) for split_texts in splits for text in split_texts]
    return TextData(name, all_texts, *_encode_labels(label_cells), len(splits[1]), tuple(notices))


def _clean_uploaded_labels(cells: list[str]) -> tuple[list[str], list[str]]:
    """As `clean_labels`, but leave markers such as `null` for the server to match to the model's classes."""
    labels, notices = clean_labels(cells)
    if (restored := restore_class_like_markers(cells, labels)) != labels:
        notices[-1] += " (a model's class of that name takes precedence)"
    return restored, notices


def _format_label(label: Any) -> str:
    if isinstance(label, bool | np.bool_):
        return str(label)
    if isinstance(label, list | tuple | np.ndarray) and len(label) > 1:
        raise InvalidArgument(
            f"Expected one label per text; got {len(label)}. For one-hot rows, pass their argmax.",
            "BAD_DATA",
        )
    return format_cell(label, "labels")


def _encode_labels(label_cells: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Non-negative integers are class indices. Other labels are matched to the model's classes by name."""
    labels, names = index_labels(label_cells)
    if names == ["-1"]:  # Benchmarks mark withheld test labels as -1.
        return np.full(len(labels), -1, np.int32), ()
    if all(re.fullmatch(r"[0-9]{1,9}(\.0*)?", name) for name in names):
        return np.array([*(int(float(name)) for name in names), -1], np.int32)[labels], ()
    return np.array(labels, np.int32), tuple(names)
