"""Detects drift, and selects the significant, non-redundant attributes that describe it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.drift.attributes import Attribute, AttributeFamily
from whyserve_explainers.drift.embeddings import whiten_components
from whyserve_explainers.drift.permutation import run_permutation_test

EXAMPLE_COUNT = 6

_FAMILY_WISE_ERROR_RATE = 0.05
_MAX_INPUT_CHANGES, _MAX_PREDICTION_CHANGES = 12, 4
_MAX_PROPERTIES = 6  # Properties correlate, and would leave no room for phrases and concepts.
_MAX_CANDIDATES = 200  # Per family.
_MAX_OVERLAP = 0.7  # Of the smaller attribute's rows, for two phrases or two concepts to be distinct.


@dataclass(frozen=True)
class Change:
    """`rows` have the attribute and are from the sample in which it is more frequent, best example first."""

    attribute: Attribute
    reference_rate: float
    current_rate: float
    p_value: float
    rows: np.ndarray


def detect_drift(
    is_current: np.ndarray,
    families: Sequence[AttributeFamily],
    components: Sequence[np.ndarray],
    significance: float,
    random: np.random.Generator,
) -> tuple[float, list[Change]]:
    """Return the p-value and, if it is at most `significance`, the changes: inputs first, by strength.

    `components` are principal components [rows, dimensions]. See `run_permutation_test` for the rest.
    """
    indicators, embeddings = [family.indicators for family in families], map(whiten_components, components)
    test = run_permutation_test(is_current, indicators, list(embeddings), significance, random)
    if test.p_value > significance:
        return test.p_value, []
    candidates = [
        (statistics[index], float(p_values[index]), family.get_attribute(index))
        for family, statistics, p_values in zip(
            families, test.statistics, test.adjusted_p_values, strict=True
        )
        for index in np.argsort(-statistics, kind="stable")[:_MAX_CANDIDATES].tolist()
        if p_values[index] <= _FAMILY_WISE_ERROR_RATE
    ]
    changes: list[Change] = []
    for _, p_value, attribute in sorted(candidates, key=lambda candidate: -candidate[0]):
        change = _build_change(attribute, p_value, is_current)
        same_kind = [other for other in changes if other.attribute.kind == attribute.kind]
        is_full = attribute.kind == "property" and len(same_kind) >= _MAX_PROPERTIES
        if not (is_full or any(_is_redundant(change, other) for other in same_kind)):
            changes.append(change)
    inputs = [change for change in changes if change.attribute.kind != "prediction"]
    predictions = [change for change in changes if change.attribute.kind == "prediction"]
    return test.p_value, inputs[:_MAX_INPUT_CHANGES] + predictions[:_MAX_PREDICTION_CHANGES]


def _build_change(attribute: Attribute, p_value: float, is_current: np.ndarray) -> Change:
    reference_rate, current_rate = (float(attribute.mask[mask].mean()) for mask in (~is_current, is_current))
    rows = np.flatnonzero(attribute.mask & (is_current == (current_rate > reference_rate)))
    if attribute.scores is not None:
        rows = rows[np.argsort(-attribute.scores[rows], kind="stable")]
    return Change(attribute, reference_rate, current_rate, p_value, rows)


def _is_redundant(change: Change, stronger: Change) -> bool:
    if change.attribute.topic:
        return change.attribute.topic == stronger.attribute.topic
    first, second = change.attribute.mask, stronger.attribute.mask
    has_same_sign = (change.current_rate > change.reference_rate) == (
        stronger.current_rate > stronger.reference_rate
    )
    return has_same_sign and bool((first & second).sum() > _MAX_OVERLAP * min(first.sum(), second.sum()))
