"""Selects units by greedy least squares, and reconstructs the other units from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.network.dense import Dense

# A unit with a smaller fraction of its variance unexplained is linearly dependent on the selected ones.
_MIN_RESIDUAL_VARIANCE = 1e-5
# Up to this width, the full covariance matrix is cheaper than one column per selected unit.
_MAX_FULL_COVARIANCE_UNITS = 1024


def select_units_greedily(activations: np.ndarray, targets: np.ndarray) -> Iterator[int]:
    """Lazily yield unit indices by forward selection (orthogonal least squares).

    Each unit most reduces the squared error of a linear fit of `targets` [rows, outputs] from `activations`
    [rows, units]. Constant and linearly dependent units are never yielded.
    """
    centred = _subtract_mean(activations)
    units = centred.shape[1]
    covariance = centred.T @ centred if units <= _MAX_FULL_COVARIANCE_UNITS else None
    # Both are updated to describe each unit's residual after projecting out the selected units.
    target_covariance = (centred.T @ _subtract_mean(targets)).astype(np.float64)
    variance = np.einsum("ij,ij->j", centred, centred, dtype=np.float64)
    floor = _MIN_RESIDUAL_VARIANCE * variance
    projections = np.empty((0, units))
    while (is_candidate := variance > floor).any():
        gains = np.square(target_covariance).sum(axis=1) / np.where(is_candidate, variance, 1)
        best = int(np.where(is_candidate, gains, -1).argmax())
        yield best
        column = centred.T @ centred[:, best] if covariance is None else covariance[best]
        length = np.sqrt(variance[best])
        projection = (column - projections[:, best] @ projections) / length
        target_covariance -= np.outer(projection, target_covariance[best] / length)
        variance -= np.square(projection)
        variance[best] = 0
        projections = np.vstack([projections, projection])


@dataclass(frozen=True)
class LinearReconstruction:
    """Estimates all units as `kept_values @ weights + bias`. `weights` is [kept units, units]."""

    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, kept_values: np.ndarray) -> np.ndarray:
        return kept_values @ self.weights + self.bias

    def fold_into(self, head: Sequence[Dense]) -> list[Dense]:
        """Return the head that takes the kept units and computes `head` on their reconstruction."""
        first, *rest = head
        folded = Dense(self.weights @ first.weights, first.bias + self.bias @ first.weights, first.activation)
        return [folded, *rest]


def fit_reconstruction(activations: np.ndarray, kept_units: Sequence[int]) -> LinearReconstruction:
    """Fit every column of `activations` [rows, units] from `kept_units` by least squares."""
    centred, columns = _subtract_mean(activations), list(kept_units)
    covariance = (centred[:, columns].T @ centred).astype(np.float64)
    # Solved on correlations, so that the rank cutoff is independent of each unit's scale.
    scale = np.sqrt(covariance[:, columns].diagonal())
    scale = np.where(scale > 0, scale, 1)[:, None]
    inverse = np.linalg.pinv(covariance[:, columns] / scale / scale.T, rcond=1e-7, hermitian=True)
    weights = inverse @ (covariance / scale) / scale
    weights[:, columns] = np.eye(len(columns))
    means = activations.mean(axis=0, dtype=np.float64)
    return LinearReconstruction(
        weights.astype(np.float32), (means - means[columns] @ weights).astype(np.float32)
    )


def _subtract_mean(values: np.ndarray) -> np.ndarray:
    return np.subtract(values, values.mean(axis=0, dtype=np.float64).astype(np.float32), dtype=np.float32)
