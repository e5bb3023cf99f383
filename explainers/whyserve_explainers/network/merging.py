"""Merges units with similar activations (duplicates) or opposite ones (complements), after FEB-RE.

Sigmoid units are compared by the paper's Eq. 5: one minus their mean absolute difference. Sparse ReLU units
all score high on that, so other activations are compared by correlation and merged by least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import cdist, squareform

from whyserve_explainers.network.decision import get_top_class
from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.selection import LinearReconstruction, fit_reconstruction

DUPLICATE_THRESHOLD, COMPLEMENT_THRESHOLD = 0.9, 0.1  # From the paper.
_AUDIT_SIMILARITY_ROWS = 4000  # Estimates a similarity to within about 0.01.


@dataclass(frozen=True)
class UnitGroup:
    """`unit` is kept, and represents the other units of the group."""

    unit: int
    duplicates: tuple[int, ...] = ()
    complements: tuple[int, ...] = ()


@dataclass(frozen=True)
class MergeResult:
    """`groups` partitions the units, and ascends by `unit`. `head` takes `activations[:, kept_units]`."""

    groups: list[UnitGroup]
    head: list[Dense]

    @property
    def kept_units(self) -> list[int]:
        return [group.unit for group in self.groups]


def merge_duplicates(
    activations: np.ndarray,
    head: Sequence[Dense],
    *,
    is_sigmoid: bool,
    threshold: float = DUPLICATE_THRESHOLD,
) -> MergeResult:
    """Merge groups whose pairwise similarity is at least `threshold`. `activations` is [rows, units]."""
    similarity, _ = compute_similarities(activations, is_sigmoid=is_sigmoid)
    tree = _MergeTree(similarity, np.zeros_like(similarity, bool), threshold)
    return _merge_groups(activations, head, tree.get_groups(tree.steps), by_weights=is_sigmoid)


def merge_complements(
    activations: np.ndarray,
    head: Sequence[Dense],
    *,
    is_sigmoid: bool,
    threshold: float = COMPLEMENT_THRESHOLD,
) -> MergeResult:
    """Merge pairs whose opposite similarity is at least `1 - threshold`, the most opposite first."""
    _, opposite_similarity = compute_similarities(activations, is_sigmoid=is_sigmoid)
    pairs = np.argwhere(np.triu(opposite_similarity >= 1 - threshold, 1)).tolist()
    unpaired, groups = set(range(len(opposite_similarity))), []
    for first, second in sorted(pairs, key=lambda pair: -opposite_similarity[pair[0], pair[1]]):
        if {first, second} <= unpaired:
            unpaired -= {first, second}
            groups.append(UnitGroup(first, complements=(second,)))
    return _merge_groups(activations, head, [*groups, *map(UnitGroup, unpaired)], by_weights=is_sigmoid)


def merge_while_faithful(
    activations: np.ndarray,
    head: Sequence[Dense],
    *,
    is_sigmoid: bool,
    decisions: np.ndarray | None = None,
    max_loss: float = 0.005,  # Small compared with the fidelity loss of any ruleset.
) -> MergeResult:
    """Merge duplicates and complements, most similar first, while agreement drops less than `max_loss`.

    Args:
        activations: [rows, units].
        head: The layers that map `activations` to logits.
        is_sigmoid: Selects the similarity measure.
        decisions: [rows] class indices to agree with. Defaults to the predictions of `head`.
        max_loss: The allowed drop in the fraction of rows that agree.
    """
    head_classes = get_top_class(forward(head, activations))
    decisions = head_classes if decisions is None else decisions
    min_agreement = np.mean(head_classes == decisions) - max_loss
    sample = activations[:: -(-len(activations) // _AUDIT_SIMILARITY_ROWS)]
    similarity, opposite_similarity = compute_similarities(sample, is_sigmoid=is_sigmoid)
    tree = _MergeTree(
        np.maximum(similarity, opposite_similarity), opposite_similarity > similarity, DUPLICATE_THRESHOLD
    )

    best = MergeResult([UnitGroup(unit) for unit in range(len(similarity))], list(head))
    accepted_steps, rejected_steps = 0, tree.steps + 1
    steps = tree.steps  # Bisection starts with all merges, which usually pass.
    while steps > accepted_steps:
        merged = _merge_groups(activations, head, tree.get_groups(steps), by_weights=False)
        if (
            np.mean(get_top_class(forward(merged.head, activations[:, merged.kept_units])) == decisions)
            > min_agreement
        ):
            best, accepted_steps = merged, steps
        else:
            rejected_steps = steps
        steps = (accepted_steps + rejected_steps) // 2
    return best


def compute_similarities(activations: np.ndarray, *, is_sigmoid: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's similarity to every unit and to its opposite: two [units, units] arrays, max 1."""
    if is_sigmoid:
        units = np.ascontiguousarray(activations.T, np.float64)
        rows = len(activations)
        return 1 - cdist(units, units, "cityblock") / rows, 1 - cdist(units, 1 - units, "cityblock") / rows
    is_constant = np.ptp(activations, axis=0) == 0
    standardized = np.where(is_constant, 0, activations - activations.mean(axis=0))
    standardized /= np.where(is_constant, 1, np.linalg.norm(standardized, axis=0))
    correlation = (standardized.T @ standardized).astype(np.float64)
    np.fill_diagonal(correlation, 1)
    # As in the paper, constant units merge into one.
    return np.where(np.outer(is_constant, is_constant), 1, correlation), -correlation


class _MergeTree:
    """Complete-linkage clustering, so that no chain of neighbours joins dissimilar units."""

    def __init__(self, similarity: np.ndarray, is_opposite: np.ndarray, threshold: float) -> None:
        self._similarity, self._is_opposite = similarity, is_opposite
        # Rounded, so that exact duplicates pass a threshold of 1.
        distances = squareform(1 - similarity, checks=False).round(6).clip(min=0)
        self._links = linkage(distances, "complete") if len(distances) else np.empty((0, 4))
        self.steps = int(np.sum(self._links[:, 2] <= 1 - threshold))

    def get_groups(self, steps: int) -> list[UnitGroup]:
        """Return the groups after `steps` merges. Each keeps its medoid."""
        units = len(self._similarity)
        clusters = {unit: [unit] for unit in range(units)}
        for step, (left, right) in enumerate(self._links[:steps, :2].astype(int).tolist()):
            clusters[units + step] = sorted(clusters.pop(left) + clusters.pop(right))
        groups = []
        for members in clusters.values():
            unit = members.pop(int(self._similarity[np.ix_(members, members)].sum(axis=1).round(6).argmax()))
            complements = tuple(other for other in members if self._is_opposite[unit, other])
            duplicates = tuple(other for other in members if other not in complements)
            groups.append(UnitGroup(unit, duplicates, complements))
        return groups


def _merge_groups(
    activations: np.ndarray, head: Sequence[Dense], groups: list[UnitGroup], *, by_weights: bool
) -> MergeResult:
    """`by_weights` substitutes a for each duplicate of unit a, and 1 - a for each complement."""
    groups = sorted(groups, key=lambda group: group.unit)
    if not by_weights:
        return MergeResult(
            groups, fit_reconstruction(activations, [group.unit for group in groups]).fold_into(head)
        )
    weights = np.zeros((len(groups), activations.shape[1]), np.float32)
    for row, group in zip(weights, groups, strict=True):
        row[[group.unit, *group.duplicates]] = 1
        row[list(group.complements)] = -1
    return MergeResult(
        groups, LinearReconstruction(weights, (weights < 0).sum(axis=0, dtype=np.float32)).fold_into(head)
    )
