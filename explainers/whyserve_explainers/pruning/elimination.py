"""Optimal Brain Surgeon (Hassibi and Stork, 1993) on whole units.

Greedily removes the unit with the lowest saliency: the increase in loss after its consumers are refitted by
least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
from scipy.linalg.blas import dgemm
from scipy.linalg.lapack import dpotri

from whyserve_explainers.pruning.moments import Moments

# Each round removes half of this many least salient units using small submatrices, and then updates the full
# matrices once.
_MAX_CANDIDATES = 384


@dataclass(frozen=True)
class _SaliencyState:
    """One consumer's inverse input moments and gradient moments. A unit's columns are contiguous."""

    inverse: np.ndarray
    gradients: np.ndarray
    columns_per_unit: int

    def compute_saliencies(self, units: np.ndarray) -> np.ndarray:
        if self.columns_per_unit == 1:
            return self.gradients[units, units] / self.inverse[units, units]
        columns = self._get_columns(units).reshape(-1, self.columns_per_unit)
        blocks = columns[:, :, None], columns[:, None, :]
        return np.trace(np.linalg.solve(self.inverse[blocks], self.gradients[blocks]), axis1=1, axis2=2)

    def select_units(self, units: np.ndarray) -> _SaliencyState:
        """Return the submatrices for `units`, valid while all other units are kept."""
        columns = self._get_columns(units)
        return _SaliencyState(
            self.inverse[columns].take(columns, 1),
            self.gradients[columns].take(columns, 1),
            self.columns_per_unit,
        )

    def remove_units(self, units: np.ndarray) -> None:
        """Update in place. The rows and columns of `units` are invalid afterwards."""
        removed_columns = self._get_columns(units)
        inverse_rows, gradients = self.inverse[removed_columns], self.gradients[removed_columns]
        shift = np.linalg.inv(inverse_rows[:, removed_columns]) @ inverse_rows
        half = gradients - gradients[:, removed_columns] @ shift / 2
        changes = (
            (self.inverse, inverse_rows, shift),
            (self.gradients, np.vstack([shift, half]), np.vstack([half, shift])),
        )
        for matrix, left, right in changes:
            dgemm(-1, left.T, right.T, 1, matrix.T, trans_b=True, overwrite_c=True)

    def _get_columns(self, units: np.ndarray) -> np.ndarray:
        return (units[:, None] * self.columns_per_unit + np.arange(self.columns_per_unit)).ravel()


def compute_removal_order(units: np.ndarray, consumers: Sequence[Moments]) -> tuple[np.ndarray, np.ndarray]:
    """Return all but one of `units` in removal order, and the saliency of each removal."""
    states = [_build_state(moments, units) for moments in consumers if units[0] in moments.units]
    order: list[int] = []
    saliencies: list[float] = []
    while len(units) > 1:
        all_indices = np.arange(len(units))
        candidates = np.argsort(
            sum(state.compute_saliencies(all_indices) for state in states), kind="stable"
        )[:_MAX_CANDIDATES]
        candidate_states, remaining, removed = (
            [state.select_units(candidates) for state in states],
            np.arange(len(candidates)),
            [],
        )
        for _ in range(len(units) - 1 if len(units) <= _MAX_CANDIDATES else _MAX_CANDIDATES // 2):
            candidate_saliencies = np.sum(
                [state.compute_saliencies(remaining) for state in candidate_states], axis=0
            )
            least_salient = remaining[candidate_saliencies.argmin(keepdims=True)]
            saliencies.append(max(float(candidate_saliencies.min()), 0))
            removed.append(candidates[least_salient[0]])
            remaining = remaining[remaining != least_salient]
            for state in candidate_states:
                state.remove_units(least_salient)
        order += units[removed].tolist()
        for state in states:
            state.remove_units(np.array(removed))
        states, units = (
            [state.select_units(np.delete(all_indices, removed)) for state in states],
            np.delete(units, removed),
        )
    return np.array(order, int), np.array(saliencies)


def _build_state(moments: Moments, units: np.ndarray) -> _SaliencyState:
    columns = np.flatnonzero(np.isin(moments.units, units))
    inverse, _ = dpotri(scipy.linalg.cholesky(moments.values.T, overwrite_a=True), overwrite_c=True)
    inverse += np.triu(inverse, 1).T
    sorted_by_unit = _SaliencyState(inverse, moments.gradients, 1).select_units(
        columns[np.argsort(moments.units[columns], kind="stable")]
    )
    return replace(sorted_by_unit, columns_per_unit=len(columns) // len(units))


def refit_weight(weight: np.ndarray, axis: int, moments: Moments, keep_mask: np.ndarray) -> np.ndarray:
    """Return `weight` with the removed columns' contribution moved to the kept ones by least squares."""
    values = moments.values
    estimates = scipy.linalg.solve(
        values[np.ix_(keep_mask, keep_mask)], values[np.ix_(keep_mask, ~keep_mask)], assume_a="pos"
    )
    features = weight.reshape(int(np.prod(weight.shape[:axis])), moments.positions.size, -1).copy()
    compensation = estimates.astype(np.float32) @ features[:, moments.positions[:, ~keep_mask]]
    features[:, moments.positions[:, keep_mask]] += compensation.astype(weight.dtype)
    return features.reshape(weight.shape)
