"""The compiled inner loops of `robust`. They allocate nothing, which keeps compilation short.

Rows are the real rows followed by the synthetic draws. A rule's objective is

    the sum of its rows' gains + weight * its real rows * its precision on the draws.

The precision is a ratio of two sums, so each row packs its gain, whether the rule is correct on it, and a
count of 1 into one integer (32, 16 and 16 bits). One addition per row and unit then scores every premise.
"""

import numpy as np
from numba import njit

PRIOR_DRAWS = 4.0
"""Pseudo-count of wrong draws per rule, so that a rule with few matches cannot have high precision."""
MAX_ROWS = (1 << 16) - 1
"""The limit of a 16-bit count, for real rows and draws each."""

_GAIN_SCALE = 256.0


def pack_gains(gain: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    return (np.rint(gain * _GAIN_SCALE).astype(np.int64) << 32) + (is_correct << 16) + 1


@njit(cache=True)
def compute_objective(real_sum: int, draw_sum: int, weight: float) -> float:
    precision = ((draw_sum >> 16) & MAX_ROWS) / ((draw_sum & MAX_ROWS) + PRIOR_DRAWS)
    return ((real_sum >> 32) + (draw_sum >> 32)) / _GAIN_SCALE + weight * (real_sum & MAX_ROWS) * precision


@njit(cache=True)
def assign_rule(rule_indices: np.ndarray, matches: np.ndarray, rule: int) -> None:
    """Assign `rule` to every row that it matches and that no earlier rule matches."""
    for row in range(len(rule_indices)):
        # Branch-free, so that it vectorizes: a row that does not match yields 65535.
        rule_indices[row] = min(rule_indices[row], np.uint16(np.uint16(rule) | np.uint16(matches[row] - 1)))


@njit(cache=True)
def count_pairs(
    rule_indices: np.ndarray, targets: np.ndarray, classes: np.ndarray, counts: np.ndarray
) -> None:
    """Count each row in `counts[its rule, whether that rule is correct]`."""
    for row in range(len(targets)):
        counts[rule_indices[row], np.uint8(classes[rule_indices[row]] == targets[row])] += 1


@njit(cache=True)
def add_premise(satisfied_counts: np.ndarray, bins: np.ndarray, level: int, above: int, below: int) -> None:
    for row in range(len(satisfied_counts)):
        satisfied_counts[row] += np.int8(above) if bins[row] > np.uint8(level) else np.int8(below)


@njit(cache=True)
def sum_matching_rows(satisfied_counts: np.ndarray, packed: np.ndarray, min_satisfied: int) -> int:
    total = 0
    for row in range(len(satisfied_counts)):
        total += packed[row] * (satisfied_counts[row] >= min_satisfied)
    return total


@njit(cache=True)
def accumulate_histogram(
    rows: np.ndarray, packed: np.ndarray, starts: np.ndarray, cells: np.ndarray, sums: np.ndarray
) -> int:
    """Add each row to its cells in the CSR arrays `starts` and `cells`, and return the total of the rows."""
    total = 0
    for row in rows:
        value = packed[row]
        total += value
        for index in range(starts[row], starts[row + 1]):
            sums[cells[index]] += value
    return total


@njit(cache=True)
def find_best_condition(
    cumulative_sums: np.ndarray, real_base: int, draw_base: int, weight: float, penalties: np.ndarray
) -> tuple[float, int, int, bool]:
    """Return (objective, column, level, on) of the best condition.

    `cumulative_sums[real or drawn, column, level]` sums the candidate rows at or below a level.
    """
    best = -np.inf, 0, 0, False
    last = cumulative_sums.shape[2] - 1
    for column in range(len(penalties)):
        real_all, draw_all = (
            real_base + cumulative_sums[0, column, last],
            draw_base + cumulative_sums[1, column, last],
        )
        for level in range(last):
            real, drawn = cumulative_sums[0, column, level], cumulative_sums[1, column, level]
            off = compute_objective(real_base + real, draw_base + drawn, weight) - penalties[column]
            on = compute_objective(real_all - real, draw_all - drawn, weight) - penalties[column]
            if max(on, off) > best[0]:
                best = max(on, off), column, level, on > off
    return best
