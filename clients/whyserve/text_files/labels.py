"""The label rules that tables of texts and tables of images share. Headers are case-folded."""

import re
from collections import Counter
from collections.abc import Sequence

NO_COLUMN = "none"
SPLIT_NAMES = ("split", "set", "subset", "partition", "data set", "dataset", "data split", "split name")
_LABEL_WORD = "(labels?|class(es)?|categor(y|ies)|targets?|sentiments?|intents?|species|breeds?|diagnosis)"
# In order of precedence. Class names precede class ids, as they do not depend on the model's class order.
_LABEL_HEADERS = (
    "label",
    _LABEL_WORD,
    f"{_LABEL_WORD} ?(names?|text|str)",
    f"{_LABEL_WORD} ?(ids?|index|idx|num)",
    rf"(?!.*\b(pred\w*|model|auto|n|num)\b).+ {_LABEL_WORD}|ground ?truth|gold|truth|y true",
    "polarity|emotion|annotation|topic|tag",
)
CLASS_LIKE_MARKERS = frozenset(("nan", "n/a", "null"))
"""Missing-value markers that are a class if the model has one of that name, which only the server knows."""
_MISSING_MARKERS = CLASS_LIKE_MARKERS | {"#n/a", "<na>", "\\n"}
# These can be class names, so they mean "missing" only among numeric labels.
_AMBIGUOUS_MARKERS = frozenset(
    ("na", "none", "nil", "unknown", "unlabeled", "unlabelled", "missing", "-", "?", ".")
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?")
_PREFIXED_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(\s*,)?\s*")
_METADATA_HEADER = re.compile(
    r"|unnamed.*|(.* )?(pred|model|auto ).*|(.* )?"
    r"(id|idx|index|date|time|timestamp|year|length|count|at|url|lang|language|locale|"
    r"source|user|username|author|name|title|file|path|country|domain|channel|version|fold)"
)
_MAX_LABEL_CHARS = 50


def find_label_columns(header: Sequence[str]) -> list[int]:
    """The indices of the columns whose header names labels, at the highest precedence that has any."""
    for pattern in _LABEL_HEADERS:
        if indices := [index for index, name in enumerate(header) if re.fullmatch(pattern, name)]:
            return indices
    return []


def find_split_column(header: Sequence[str], used_columns: Sequence[int | None]) -> int | None:
    indices = (header.index(name) for name in SPLIT_NAMES if name in header)
    return next((index for index in indices if index not in used_columns), None)


def clean_labels(cells: Sequence[str]) -> tuple[list[str], list[str]]:
    """The labels, with "" for each missing-value marker, and a notice if there were markers."""
    spellings = {cell: _expand_exponent(cell.removeprefix("__label__")) for cell in set(cells)}
    labels = [spellings[cell] for cell in cells]
    counts = Counter(filter(None, labels))
    markers = {label for label in counts if label.casefold() in _MISSING_MARKERS}
    ambiguous_markers = {label for label in counts if label.casefold() in _AMBIGUOUS_MARKERS}
    class_labels = counts.keys() - markers - ambiguous_markers
    numbers = set(filter(_NUMBER.fullmatch, class_labels))
    if numbers == class_labels and len(numbers) > 1:
        markers |= ambiguous_markers
    elif numbers != class_labels and numbers <= {"-1", "-1.0"}:
        markers |= numbers
    if not markers:
        return labels, []
    notice = f"missing labels, written as {sorted(markers)}: {sum(counts[marker] for marker in markers):,}"
    return ["" if label in markers else label for label in labels], [notice]


def restore_class_like_markers(cells: Sequence[str], labels: list[str]) -> list[str]:
    """Put CLASS_LIKE_MARKERS back into `labels`, the result of `clean_labels(cells)`, if they are names."""
    if all(map(_NUMBER.fullmatch, set(labels) - {""})):
        return labels
    return [
        cell if cell.casefold() in CLASS_LIKE_MARKERS else label
        for cell, label in zip(cells, labels, strict=True)
    ]


def _expand_exponent(label: str) -> str:
    """`numpy.savetxt` writes the class index 1 as 1.000000000000000000e+00."""
    is_whole_number = re.fullmatch(r"-?\d(\.\d*)?[eE]\+0?\d", label) and float(label).is_integer()
    return str(int(float(label))) if is_whole_number else label


def extract_prefixed_labels(text: str) -> tuple[str, list[str]]:
    """Separates fastText's `__label__NAME` tokens, at the start or the end of `text`, from the text."""
    if "__label__" not in text or not (
        text.startswith("__label__") or text.split()[-1].startswith("__label__")
    ):
        return text, []
    labels = dict.fromkeys(match[1] for match in _PREFIXED_LABEL.finditer(text))
    return _PREFIXED_LABEL.sub("", text).strip(), list(labels)


def is_metadata_column(name: str) -> bool:
    return name in SPLIT_NAMES or bool(_METADATA_HEADER.fullmatch(name))


def is_categorical(cells: Sequence[str]) -> bool:
    """Whether a column has several short values that repeat, as labels do."""
    values = set(cells) - {""}
    return 1 < len(values) <= len(cells) / 2 and max(map(len, values)) <= _MAX_LABEL_CHARS


def decode_one_hot(columns: dict[str, list[str]]) -> list[str] | None:
    """For each row, the name of the column that holds 1. None unless `columns` are one-hot."""
    labels = []
    for cells in zip(*columns.values(), strict=True):
        values = [cell.casefold().removesuffix(".0") for cell in cells]
        names = [name for name, value in zip(columns, values, strict=True) if value in ("1", "true")]
        if len(names) != 1 or not set(values) <= {"0", "1", "false", "true"}:
            return None
        labels += names
    return labels or None
