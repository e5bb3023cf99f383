"""A training set for a text model, read from a table."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from whyserve.text_data import find_holdout_rows
from whyserve.text_files import TextFileError, read_rows
from whyserve.text_files.labels import clean_labels
from whyserve.text_files.rows import index_labels


@dataclass(frozen=True)
class LabelledTexts:
    texts: list[str]
    labels: list[int]
    """Indices into `classes`."""
    classes: list[str]


def read_labelled_texts(
    path: Path,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
) -> LabelledTexts:
    """Read the table at `path`, excluding the rows that its split column marks as hold-out."""
    with path.open("rb") as file:
        rows = list(
            read_rows(
                file,
                path.name,
                text_column=text_column,
                label_column=label_column,
                split_column=split_column,
                labelled=True,
            )
        )
    cells, _ = clean_labels([row.label or "" for row in rows])
    is_holdout = find_holdout_rows(path.name, rows, cells, split_column, [])
    rows = [
        replace(row, label=cell)
        for row, cell, is_holdout_row in zip(rows, cells, is_holdout, strict=True)
        if not is_holdout_row
    ]
    for row in rows:
        if not (row.text and row.label):
            missing = "label" if row.text else "text"
            raise TextFileError(f"{path.name}, line {row.line}: no {missing}. Complete or delete the row.")

    labels, classes = index_labels([row.label or "" for row in rows])
    sizes = Counter(labels)
    if len(sizes) < 2:
        raise TextFileError(f"{path.name} needs at least two classes for training, and has {len(sizes)}.")
    for row, label in zip(rows, labels, strict=True):
        if sizes[label] == 1:
            raise TextFileError(
                f"{path.name}, line {row.line}: no other row has the label {classes[label][:40]!r}. "
                "Correct it, or give each class at least two rows."
            )
    return LabelledTexts([row.text for row in rows], labels, classes)
