"""The bounded sample of feature values from which rules are extracted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.selection import fit_reconstruction


@dataclass(frozen=True)
class FeatureSample:
    """Rows are shuffled, so any prefix is a random sample too."""

    rows: np.ndarray
    units: np.ndarray
    """Ascending unit indices: the whole layer, or the selected units of a wide one."""
    values: np.ndarray
    """[rows, units]."""
    pre_activations: np.ndarray
    """[rows, width] of the head's first layer, computed from the whole feature layer."""
    classes: np.ndarray
    """[rows] the deployed model's predictions."""
    low: np.ndarray
    """The minimum of each unit of the whole layer."""
    high: np.ndarray
    has_concepts: bool = False
    """Whether `units` and `values` refer to concepts."""

    def get_columns(self, units: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.searchsorted(self.units, units)

    def fit_head(self, columns: Sequence[int], head: Sequence[Dense]) -> list[Dense]:
        """Return a head that takes only `columns`, with the rest of the layer reconstructed from them."""
        width = len(columns)
        if width == len(head[0].weights) and not self.has_concepts:
            return [Dense(head[0].weights[list(columns)], head[0].bias, head[0].activation), *head[1:]]
        fit = fit_reconstruction(np.hstack([self.values[:, columns], self.pre_activations]), range(width))
        return [Dense(fit.weights[:, width:], fit.bias[width:], head[0].activation), *head[1:]]


def compute_head_logits(head: Sequence[Dense], pre_activations: np.ndarray) -> np.ndarray:
    """Return logits [rows, classes] from the pre-activations [rows, width] of the head's first layer."""
    return forward(head[1:], head[0].activation(pre_activations)) if len(head) > 1 else pre_activations
