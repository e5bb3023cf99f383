"""Maps a stored data set's labels to a model's class indices."""

import re
from collections.abc import Sequence

import numpy as np

from whyserve.text_files.labels import CLASS_LIKE_MARKERS
from whyserve_server.classifier.class_lookup import find_classes, format_names
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput
from whyserve_server.store.datasets import StoredDataset

_MINUS_ONE = "-1"


def get_model_labels(dataset: StoredDataset, model: Classifier) -> np.ndarray | None:
    """Return `map_labels` for `model`, or None if it is multi-label, which one class per row cannot label."""
    if model.scoring.kind == "multi_label":
        return None
    classes = model.scoring.classes
    if model.config.classes is None and classes == tuple(map(str, range(len(classes)))):
        _reject_ambiguous_order(dataset.info.class_names, len(classes))
    return map_labels(dataset, classes)


def map_labels(dataset: StoredDataset, classes: Sequence[str]) -> np.ndarray | None:
    """Return [rows] indices into `classes`, with -1 for a missing label, or None if no row has a label."""
    if not dataset.info.labelled_count:
        return None
    labels = dataset.labels
    if names := dataset.info.class_names:
        if (indices := _parse_indices_with_missing(names, classes)) is None:
            # Among numbers, a label that is not an index is the cause of an error, so it is matched first.
            indices_by_name = {name: _match_label(name, classes) for name in sorted(names, key=str.isdecimal)}
            return np.array([*map(indices_by_name.get, names), -1])[labels]
        labels = np.array([*indices, -1])[labels]
    elif -1 in labels and all(find_classes(str(label), classes) for label in np.unique(labels)):
        raise InvalidInput(
            "AMBIGUOUS_CLASSES",
            "The label -1 marks a missing label, but the model also has a class `-1`. Pass the labels as "
            "strings in Python, or use one directory per class.",
        )
    # A model trained on a subset of the digits names its classes by their original labels.
    numbered = {int(name): index for index, name in enumerate(classes) if name.isdecimal()} | {-1: -1}
    present, positions = np.unique(labels, return_inverse=True)
    if len(numbered) > len(classes) and set(present.tolist()) <= numbered.keys():
        return np.array([numbered[label] for label in present.tolist()])[positions]
    if labels.max() >= len(classes):
        counts_from_one = labels.max() == len(classes) and 0 not in present
        advice = (
            "They seem to start at 1: subtract 1."
            if counts_from_one
            else "Send only rows of those classes, or no labels."
        )
        raise InvalidInput(
            "UNKNOWN_CLASS",
            f"The labels run up to {labels.max()}, but the model has {len(classes)} classes "
            f"({format_names(classes)}). {advice}",
        )
    return labels


def _parse_indices_with_missing(names: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Return `names` as integers if they are class indices and -1 for a missing label, else None."""
    if not all(re.fullmatch(r"(-1|\+?[0-9]{1,9})(\.0*)?", name) for name in names):
        return None
    indices = [int(float(name)) for name in names]
    if -1 not in indices or find_classes(_MINUS_ONE, classes):
        return None
    if sorted(indices) in ([-1, 1], list(range(-1, len(classes) - 1))) and len(indices) == len(classes):
        quoted_names = format_names([f'"{index}"' for index in sorted(indices)])
        raise InvalidInput(
            "AMBIGUOUS_CLASSES",
            f"The labels are {format_names(names)} and the model has {len(classes)} classes, so -1 could be "
            "a class or a missing label. If it is a class, use the class names "
            f"({format_names(classes)}) as labels, or set `classes = [{quoted_names}]` in whyserve.toml, in "
            "the model's order. If not, leave those cells empty.",
        )
    return indices


def _reject_ambiguous_order(names: Sequence[str], class_count: int) -> None:
    """A numbered directory may mean that class index, or its position in Keras's lexicographic order."""
    if not names or not all(name.isdecimal() for name in names):
        return
    trained_on = list(names)
    if len(names) != class_count:  # Assume that the missing directories have the same zero padding.
        width = max((len(name) for name in names if name.startswith("0")), default=1)
        trained_on = [str(number).zfill(width) for number in range(class_count)]
    as_text, by_number = sorted(trained_on), sorted(trained_on, key=int)
    if any(
        text_name != number_name and text_name in names
        for text_name, number_name in zip(as_text, by_number, strict=True)
    ):
        text_line, number_line = (
            format_names([f'"{name}"' for name in order]) for order in (as_text, by_number)
        )
        raise InvalidInput(
            "AMBIGUOUS_CLASSES",
            "The data's classes are named by numbers, whose order as text is not their order as numbers, and "
            "the model does not name its classes. Add one of these to whyserve.toml:\n"
            f"classes = [{text_line}]  # if it was trained on such directories, which Keras sorts as text\n"
            f"classes = [{number_line}]  # if it was trained on the numbers",
        )


def _match_label(name: str, classes: Sequence[str]) -> int:
    if name.casefold() in CLASS_LIKE_MARKERS and name.casefold() not in map(str.casefold, classes):
        return -1  # A missing-value marker.
    matches = find_classes(name, classes)
    if len(matches) == 1:
        return matches[0]
    if choices := " or ".join(f"`{classes[index]}`" for index in matches[:5]):
        raise InvalidInput(
            "AMBIGUOUS_CLASSES",
            f"The data's class `{name[:100]}` could be {choices}. "
            "Use one of these names for the directory or label.",
        )
    raise InvalidInput(
        "UNKNOWN_CLASS",
        f"The data has the class `{name[:100]}`, but the model's classes are: {format_names(classes)}. "
        "Rename the directory or label, or name the classes in whyserve.toml. For a missing label, leave "
        "the cell empty.",
    )
