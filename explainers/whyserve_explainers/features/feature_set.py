"""Computes an audit's feature values from a layer's activations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.features.concepts import compute_concept_values


@dataclass(frozen=True)
class FeatureSet:
    """`ids` are the ascending feature ids in premises: unit indices or, with `weights`, its row indices."""

    ids: Sequence[int]
    weights: np.ndarray | None = None
    """[concepts, units]."""

    def compute_values(self, units: np.ndarray) -> np.ndarray:
        """Map the whole layer's activations [rows, units] to [rows, ids]."""
        return (units if self.weights is None else compute_concept_values(units, self.weights))[:, self.ids]

    def get_directions(self, ids: Sequence[int], unit_count: int) -> np.ndarray:
        """Return [ids, units]: the weights whose dot product with the activations is each feature's value."""
        if self.weights is not None:
            return self.weights[list(ids)]
        return np.equal.outer(ids, np.arange(unit_count)).astype(np.float32)
