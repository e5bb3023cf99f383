"""Concepts: a decomposition of each class's evidence by non-negative matrix factorization (NMF).

NMF runs on gradient times activation at the spatial positions with the most evidence for the class. The
class's gradient is then divided among the components in proportion to their loadings. It is the gradient of
the log-odds, so under a linear head the concepts sum to the class's logit margin; concepts of the raw logit
would correlate more with each other. In a layer without spatial axes, each row is one position.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import Dense

CONCEPTS_PER_CLASS = (
    3  # With two, each is nearly the logit. Four are more similar, and fidelity is no higher.
)
MIN_CLASS_ROWS = 5  # With fewer, each concept would only represent one row.
MAX_CLASSES = 50  # Bounds the result's size, as each concept has weights and thumbnails.
POSITIONS_PER_ROW = 12  # A quarter of a 7x7 map. With 6, all can fall on one artifact and miss the object.

_FACTORISED_ROWS = 500  # Per class. Two thirds of 300 rows already give concepts that correlate at 0.99.
_EXAMPLE_COUNT = 6  # One row of thumbnails in a report.
_NEIGHBOUR_RADIUS = 0.2  # As a fraction of an axis: the adjacent cell of seven, which is in the same crop.
_FINITE_DIFFERENCE_STEP = 1e-2  # Well above float32 rounding error.


@dataclass(frozen=True)
class LocalActivations:
    """The activations at the spatial positions with the most evidence for each row's class."""

    values: np.ndarray
    """[rows, positions, units]."""
    positions: np.ndarray | None = None
    """[rows, positions, axes]: cell centres, from 0 to 1. None for a layer without spatial axes."""


@dataclass(frozen=True)
class Concept:
    class_index: int
    weights: np.ndarray
    """[units]. The concept's value is their dot product with the activations."""
    evidence_share: float
    """Its fraction of the difference in mean evidence between the class's rows and the others."""
    rows: tuple[int, ...]
    """The rows of the class in which it most exceeds the class's other concepts."""
    positions: np.ndarray | None
    """[rows, axes]: where it does so, if the layer has spatial axes."""


def compute_concept_values(units: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Map [rows, units] and [concepts, units] to [rows, concepts]. Sums in float64, for batch invariance."""
    return (units.astype(np.float64) @ weights.T).astype(np.float32)


def compute_class_gradients(head: Sequence[Dense], units: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the gradient [rows, units] of the log-odds of each row's entry in `classes`."""
    derivatives, step = [], _FINITE_DIFFERENCE_STEP
    for layer in head[:-1]:
        pre_activations = units @ layer.weights + layer.bias
        difference = layer.activation(pre_activations + step) - layer.activation(pre_activations - step)
        derivatives.append(difference / (2 * step))
        units = layer.activation(pre_activations)
    is_target = classes[:, None] == np.arange(len(head[-1].bias))
    other_probabilities = DecisionRule().compute_probabilities(np.where(is_target, -np.inf, head[-1](units)))
    gradient = (is_target - other_probabilities) @ head[-1].weights.T
    for layer, derivative in zip(head[-2::-1], derivatives[::-1], strict=True):
        gradient = (gradient * derivative) @ layer.weights.T
    return gradient


def select_top_positions(feature_maps: np.ndarray, gradients: np.ndarray) -> LocalActivations:
    """Rank the cells of `feature_maps` [rows, *spatial axes, units] by `gradients` [rows, units]."""
    shape = feature_maps.shape[1:-1]
    flat = feature_maps.reshape(len(feature_maps), -1, feature_maps.shape[-1])
    top_indices = np.argsort(-np.einsum("rpu,ru->rp", flat, gradients), axis=1)[:, :POSITIONS_PER_ROW]
    positions = (np.stack(np.unravel_index(top_indices, shape), axis=-1) + 0.5) / shape
    return LocalActivations(np.take_along_axis(flat, top_indices[..., None], axis=1), positions)


def find_concepts(
    head: Sequence[Dense],
    rows: np.ndarray,
    units: np.ndarray,
    classes: np.ndarray,
    local: LocalActivations | None,
) -> tuple[Concept, ...]:
    """Return the concepts ordered by class, then by descending `evidence_share`.

    `units` [rows, units] and `classes` [rows] belong to the row indices `rows`, which are in random order.
    `classes` must contain at least two classes. `local` may cover only the leading rows.
    """
    local = local or LocalActivations(units[:, None])
    counts = np.bincount(classes[: len(local.values)])
    frequent = np.argsort(-counts, kind="stable")[:MAX_CLASSES]
    total, is_signed = units.sum(axis=0, dtype=np.float64), units.min(axis=0) < 0
    concepts: list[Concept] = []
    for index in sorted(frequent[counts[frequent] >= min(MIN_CLASS_ROWS, int(counts.max()))].tolist()):
        class_units = units[classes == index]
        other_mean = (total - class_units.sum(axis=0, dtype=np.float64)) / (len(units) - len(class_units))
        members = np.flatnonzero(classes[: len(local.values)] == index)[:_FACTORISED_ROWS]
        members = members[np.argsort(rows[members])]  # Makes the result independent of the row order.
        values = local.values[members]
        gradient = compute_class_gradients(head, units[members], classes[members]).mean(axis=0)
        # The baseline is 0 for a non-negative unit, and the other classes' mean for a signed one.
        evidence = np.maximum((values - np.where(is_signed, other_mean, 0).astype(np.float32)) * gradient, 0)
        unit_fractions = _factorize_evidence(evidence.reshape(-1, len(gradient)))
        weights = (unit_fractions * gradient).astype(np.float32)
        gaps = np.maximum(weights @ (class_units.mean(axis=0) - other_mean), 1e-30)
        component_scores = evidence @ unit_fractions.T.astype(np.float32)
        component_scores /= np.maximum(component_scores.mean(axis=(0, 1)), 1e-30)
        for component in np.argsort(-gaps):
            # The strongest positions activate all components, so rank by the margin over the others.
            others = np.delete(component_scores, component, axis=2).max(axis=2, initial=0)
            margins = np.maximum(component_scores[..., component] - others, 0)
            top = np.argsort(-margins.max(axis=1))[:_EXAMPLE_COUNT]
            centres = None
            if local.positions is not None:
                centres = _compute_centres(local.positions[members[top]], margins[top])
            fraction, top_rows = float(gaps[component] / gaps.sum()), tuple(rows[members[top]].tolist())
            concepts.append(Concept(index, weights[component], fraction, top_rows, centres))
    return tuple(concepts)


def _compute_centres(positions: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return each row's centroid of its best position and the neighbours, weighted by squared margin."""
    best = positions[np.arange(len(positions)), margins.argmax(axis=1), None]
    is_neighbour = (np.abs(positions - best) <= _NEIGHBOUR_RADIUS).all(axis=-1)
    weights = (margins.astype(np.float64) ** 2 + 1e-30) * is_neighbour
    return np.einsum("rp,rpa->ra", weights / weights.sum(axis=1, keepdims=True), positions)


def _factorize_evidence(evidence: np.ndarray) -> np.ndarray:
    """Map [positions, units] to [components, units], with columns that sum to 1. Unused units are uniform."""
    from sklearn.decomposition import NMF  # Imported lazily, as it would slow the server's start.
    from sklearn.exceptions import ConvergenceWarning

    used = evidence.max(axis=0) > 0
    component_count = min(CONCEPTS_PER_CLASS, len(evidence), int(used.sum()))
    if component_count < 2:
        return np.ones((1, len(used)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        factors = NMF(component_count, init="nndsvda", max_iter=300, random_state=0)
        components = factors.fit(evidence[:, used] / evidence.max()).components_
    components = components[components.any(axis=1)]
    loadings = np.zeros((len(components), len(used)))
    loadings[:, used] = components / np.linalg.norm(components, axis=1, keepdims=True)
    loadings = loadings / np.maximum(loadings.max(axis=0), 1e-30) + 1e-9
    return loadings / loadings.sum(axis=0)
