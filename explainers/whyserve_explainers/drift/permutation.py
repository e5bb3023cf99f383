"""A two-sample permutation test over binary attributes and embeddings.

The inputs must be computed from the pooled rows, without the knowledge of which data set a row is from. The
test is then exact for exchangeable rows. Its statistics are combined by their minimum p-value, and single
attributes are adjusted by the max-T method of Westfall and Young.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array
from scipy.special import xlogy

_MIN_PERMUTATIONS = 1000  # Including the observed assignment.
_TAIL_PERMUTATIONS = 10  # Below `significance`. The extremes of all statistics must fit there.
_BLOCK_SIZE = 250  # Permutations in memory at once.
_TIE_TOLERANCE = 1e-4  # Relative. Equal statistics differ by float32 rounding error.


@dataclass(frozen=True)
class PermutationResult:
    """`statistics` and `adjusted_p_values` have one array [attributes] for each family."""

    p_value: float
    statistics: list[np.ndarray]
    adjusted_p_values: list[np.ndarray]


def run_permutation_test(
    is_current: np.ndarray,
    families: Sequence[csc_array],
    embeddings: Sequence[np.ndarray],
    significance: float,
    random: np.random.Generator,
) -> PermutationResult:
    """Test whether the rows of `is_current` [rows] have the distribution of the others.

    Args:
        is_current: The mask of the second sample.
        families: Binary matrices [rows, attributes]. Each contributes its largest and its total G statistic.
        embeddings: Centred matrices [rows, dimensions]. Each contributes the squared shift of its mean.
        significance: The level at which the p-value will be used, which sets the number of permutations.
        random: Draws the permutations.
    """
    observed = is_current.astype(np.float32)[:, None]
    count = max(_MIN_PERMUTATIONS, math.ceil(_TAIL_PERMUTATIONS / significance))

    def compute_statistics(assignments: np.ndarray) -> np.ndarray:
        values = [compute_g_statistics(family, assignments) for family in families]
        return np.array(
            [
                *(family_values.max(axis=0, initial=0) for family_values in values),
                *(family_values.sum(axis=0) for family_values in values),
                *(np.square(embedding.T @ assignments).sum(axis=0) for embedding in embeddings),
            ]
        )

    blocks = [compute_statistics(observed)]
    for start in range(1, count, _BLOCK_SIZE):
        assignments = random.permuted(np.tile(observed.T, (min(_BLOCK_SIZE, count - start), 1)), axis=1)
        blocks.append(compute_statistics(np.ascontiguousarray(assignments.T)))
    distributions = np.hstack(blocks)

    p_values = np.array([_compute_tail_fractions(values, values) for values in distributions])
    # Fisher's sum breaks the ties between equal minima.
    minima, log_sums = p_values.min(axis=0), np.log(p_values).sum(axis=0)
    is_extreme = (minima < minima[0]) | ((minima == minima[0]) & (log_sums <= log_sums[0] + _TIE_TOLERANCE))
    statistics = [compute_g_statistics(family, observed)[:, 0] for family in families]
    adjusted_p_values = [
        np.minimum(len(families) * _compute_tail_fractions(maxima, values), 1)
        for maxima, values in zip(distributions[: len(families)], statistics, strict=True)
    ]
    return PermutationResult(float(is_extreme.mean()), statistics, adjusted_p_values)


def compute_g_statistics(indicators: csc_array, assignments: np.ndarray) -> np.ndarray:
    """Return the likelihood-ratio statistic [attributes, assignments] of each 2x2 contingency table.

    `indicators` is [rows, attributes]. `assignments` [rows, assignments] is binary, with equal column sums.
    """
    row_count, current_count = len(assignments), round(float(assignments[:, 0].sum()))
    reference_count = row_count - current_count
    x_log_x = xlogy(np.arange(row_count + 1), np.arange(row_count + 1))
    totals = np.diff(indicators.indptr)[:, None]
    in_current = (indicators.T @ assignments).astype(np.intp)
    in_reference = totals - in_current
    cells = x_log_x[in_current] + x_log_x[current_count - in_current]
    cells += x_log_x[in_reference] + x_log_x[reference_count - in_reference]
    margins = x_log_x[totals] + x_log_x[row_count - totals] + x_log_x[[current_count, reference_count]].sum()
    return np.maximum(2 * (cells - margins + x_log_x[row_count]), 0)


def _compute_tail_fractions(distribution: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the fraction of the non-negative `distribution` that is at least each of `values`."""
    below_counts = np.searchsorted(np.sort(distribution), values * (1 - _TIE_TOLERANCE) - 1e-8)
    return (len(distribution) - below_counts) / len(distribution)
