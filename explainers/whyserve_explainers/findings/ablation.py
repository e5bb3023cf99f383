"""Feature ablation: the head's predictions without some features, and with only those features.

A feature is ablated by the minimum-norm change of the layer that sets it to its mean over the rows of other
classes. For a single unit this is mean ablation. The mean over all rows would favour the most frequent class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.network.decision import get_top_class
from whyserve_explainers.network.dense import Dense, forward


@dataclass(frozen=True)
class AblationResult:
    """Fields are named and documented as in `FeatureUse` of audit.proto."""

    images: int
    changed_without: float
    kept_alone: float


class FeatureAblation:
    """Ablates features of `activations` [rows, units], the whole input of `head`."""

    def __init__(self, head: Sequence[Dense], activations: np.ndarray) -> None:
        self._head, self._activations = head, activations
        self._decisions = get_top_class(forward(head, activations))
        _, self._groups, counts = np.unique(self._decisions, return_inverse=True, return_counts=True)
        sums = np.zeros((len(counts), activations.shape[1]))
        np.add.at(sums, self._groups, activations)
        other_counts = np.maximum(len(activations) - counts, 1)[:, None]
        self._baselines = ((sums.sum(axis=0) - sums) / other_counts).astype(np.float32)

    def ablate_features(
        self, directions: np.ndarray, class_index: int | None = None
    ) -> AblationResult | None:
        """Ablate the features `directions` [features, units] on one predicted class's rows, or on all.

        Returns None if there is no such row, or no other class to provide the baseline.
        """
        rows = np.flatnonzero((self._decisions == class_index) | (class_index is None))
        if not len(rows) or len(self._baselines) < 2:
            return None
        activations, baselines = self._activations[rows], self._baselines[self._groups[rows]]
        pseudo_inverse = (
            np.linalg.pinv(directions.astype(np.float64) @ directions.T, hermitian=True) @ directions
        )
        projection = (activations - baselines) @ directions.T @ pseudo_inverse.astype(np.float32)
        without, alone = (
            get_top_class(forward(self._head, edited))
            for edited in (activations - projection, baselines + projection)
        )
        decisions = self._decisions[rows]
        return AblationResult(
            len(rows), float(np.mean(without != decisions)), float(np.mean(alone == decisions))
        )
