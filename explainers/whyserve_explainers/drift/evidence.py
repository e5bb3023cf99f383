"""Divides each decision's supporting evidence among words or concepts, and compares the two samples."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.features.concepts import compute_concept_values, find_concepts
from whyserve_explainers.network.dense import Dense

_MAX_ENTRIES = 12

Decision = tuple[int, int, Mapping[str, float]]
"""A row, its predicted class, and the attribution to that class of each named word or concept."""


@dataclass(frozen=True)
class Evidence:
    """`rows` are the current rows that it supports, the most dependent first."""

    name: str
    class_index: int
    reference_fraction: float
    current_fraction: float
    rows: list[int]


def summarize_evidence(decisions: Sequence[Decision], is_current: np.ndarray) -> list[Evidence]:
    """Return the entries with the largest mean fraction of the current decisions' positive attribution."""
    fractions: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for row, class_index, attributions in decisions:
        supporting = {name: value for name, value in attributions.items() if value > 0}
        total = sum(supporting.values())
        for name, value in supporting.items():
            fractions[name, class_index][row] = value / total
    current_count = sum(bool(is_current[row]) for row, _, _ in decisions)
    entries = []
    for (name, class_index), by_row in fractions.items():
        if rows := sorted((row for row in by_row if is_current[row]), key=lambda row: -by_row[row]):
            reference_sum = sum(value for row, value in by_row.items() if not is_current[row])
            reference_fraction = reference_sum / max(len(decisions) - current_count, 1)
            current_fraction = sum(by_row[row] for row in rows) / current_count
            entries.append(Evidence(name, class_index, reference_fraction, current_fraction, rows))
    return sorted(entries, key=lambda entry: -entry.current_fraction)[:_MAX_ENTRIES]


def attribute_to_concepts(
    head: Sequence[Dense], activations: np.ndarray, predicted: np.ndarray, random: np.random.Generator
) -> Iterable[Decision]:
    """Yield each row's decision, with its class's concept values relative to the other classes' mean.

    `activations` is [rows, units], and `predicted` [rows] has at least two classes.
    """
    order = random.permutation(len(predicted))
    concepts = find_concepts(head, order, activations[order], predicted[order], None)
    values = compute_concept_values(activations, np.array([concept.weights for concept in concepts]))
    classes = np.array([concept.class_index for concept in concepts])
    for class_index in np.unique(predicted).tolist():
        class_values, is_member = values[:, classes == class_index], predicted == class_index
        margins = class_values - class_values[~is_member].mean(axis=0)
        for row in np.flatnonzero(is_member).tolist():
            names = (f"concept {number}" for number in range(1, margins.shape[1] + 1))
            yield row, class_index, dict(zip(names, margins[row].tolist(), strict=True))
