"""Local search for the premises of one M-of-N rule, with all other rules fixed."""

from typing import NamedTuple

import numpy as np

from whyserve_explainers.rules import kernels
from whyserve_explainers.rules.thresholds import THRESHOLD_COUNT

MAX_PREMISES = 16  # A longer rule is unreadable.

_BINS = THRESHOLD_COUNT + 1
_EXCLUDED_COUNT = -100  # Low enough that no number of premises makes the row match, and fits in an int8.


class BinCondition(NamedTuple):
    """Satisfied by a row when `(its bin in the column > level) == on`."""

    column: int
    level: int
    on: bool


class BinnedValues:
    """Each value as the number of its column's thresholds below it. Real rows precede the draws."""

    def __init__(self, values: np.ndarray, thresholds: np.ndarray, real_count: int) -> None:
        self.real_count = real_count
        by_row = np.zeros(values.shape, np.uint8)
        for threshold in thresholds.T:
            by_row += values > threshold
        self.columns = by_row.T.copy()
        # Sparse storage: most values are in their column's modal bin, such as a ReLU's 0.
        self._modal_bins = np.array([np.bincount(column).argmax() for column in self.columns], np.uint8)
        is_listed = by_row != self._modal_bins
        self._cells = (by_row + np.arange(len(thresholds), dtype=np.uint16) * _BINS)[is_listed]
        self._starts = np.append(0, is_listed.sum(axis=1).cumsum()).astype(np.uint32)

    def add_condition(self, satisfied_counts: np.ndarray, condition: BinCondition, step: int) -> None:
        """Add `step` to `satisfied_counts` where `condition` is satisfied."""
        kernels.add_premise(
            satisfied_counts,
            self.columns[condition.column],
            condition.level,
            step * condition.on,
            step * (not condition.on),
        )

    def count_satisfied(self, conditions: list[BinCondition]) -> np.ndarray:
        satisfied_counts = np.zeros(len(self.columns[0]), np.int8)
        for condition in conditions:
            self.add_condition(satisfied_counts, condition, 1)
        return satisfied_counts

    def compute_cumulative_sums(self, rows: np.ndarray, packed: np.ndarray) -> np.ndarray:
        """Sum `packed` over the ascending `rows`, cumulatively by bin: [real or drawn, column, bin]."""
        sums = np.zeros((2, len(self._modal_bins), _BINS), np.int64)
        first_draw = rows.searchsorted(self.real_count)
        for kind_sums, part in zip(sums, (rows[:first_draw], rows[first_draw:]), strict=True):
            total = kernels.accumulate_histogram(
                part, packed, self._starts, self._cells, kind_sums.reshape(-1)
            )
            kind_sums[np.arange(len(kind_sums)), self._modal_bins] = total - kind_sums.sum(axis=1)
        return sums.cumsum(axis=2)


class PremiseSearch:
    """Improves `conditions`, of which `min_satisfied` must be satisfied.

    `packed` holds each row's gain from the rule (see `kernels`), or 0 if an earlier rule decides the row.
    `penalties` is the cost of a premise on each column.
    """

    def __init__(
        self,
        bins: BinnedValues,
        packed: np.ndarray,
        weight: float,
        penalties: np.ndarray,
        conditions: list[BinCondition],
        min_satisfied: int,
    ) -> None:
        self._bins, self._packed, self._weight, self._penalties = bins, packed, weight, penalties
        self.conditions, self.min_satisfied = list(conditions), min_satisfied
        self._satisfied_counts = bins.count_satisfied(conditions) + (packed == 0) * np.int8(_EXCLUDED_COUNT)

    def replace_premises(self) -> None:
        """Remove each premise in turn, and add the best replacement if it raises the objective."""
        for old in list(self.conditions):
            self._remove_condition(old)
            objective, condition = self._find_best_condition(self.min_satisfied - 1, self.min_satisfied - 1)
            stricter = (
                self._compute_objective(self.min_satisfied)
                if self.min_satisfied <= len(self.conditions)
                else -np.inf
            )
            looser = self._compute_objective(self.min_satisfied - 1) if self.min_satisfied > 1 else -np.inf
            if objective > max(stricter, looser):
                self._add_condition(condition)
            elif looser > stricter:
                self.min_satisfied -= 1

    def add_premises(self) -> None:
        """Add premises while the objective rises."""
        max_premises = min(MAX_PREMISES, len(self._penalties))
        while len(self.conditions) < max_premises:
            current_objective = self._compute_objective(self.min_satisfied) if self.conditions else -np.inf
            choices = [self.min_satisfied + 1, self.min_satisfied] if self.conditions else [1]
            objective, condition, min_satisfied = max(
                (*self._find_best_condition(min_satisfied - 1, min_satisfied - 1), min_satisfied)
                for min_satisfied in choices
            )
            if objective > current_objective:
                self._add_condition(condition)
                self.min_satisfied = min_satisfied
            elif len(self.conditions) + 2 > max_premises or not self._add_pair(current_objective):
                return

    def _add_pair(self, current_objective: float) -> bool:
        """Try to add two premises and raise M by one. A single premise only tightens or loosens the rule."""
        _, first = self._find_best_condition(self.min_satisfied - 1, self.min_satisfied)
        self._add_condition(first)
        objective, second = self._find_best_condition(self.min_satisfied, self.min_satisfied)
        if objective - self._penalties[first.column] <= current_objective:
            self._remove_condition(first)
            return False
        self._add_condition(second)
        self.min_satisfied += 1
        return True

    def _add_condition(self, condition: BinCondition) -> None:
        self.conditions.append(condition)
        self._bins.add_condition(self._satisfied_counts, condition, 1)

    def _remove_condition(self, condition: BinCondition) -> None:
        self.conditions.remove(condition)
        self._bins.add_condition(self._satisfied_counts, condition, -1)

    def _sum_matching_rows(self, min_satisfied: int) -> tuple[int, int]:
        real_count, satisfied_counts, packed = self._bins.real_count, self._satisfied_counts, self._packed
        return kernels.sum_matching_rows(
            satisfied_counts[:real_count], packed[:real_count], min_satisfied
        ), kernels.sum_matching_rows(satisfied_counts[real_count:], packed[real_count:], min_satisfied)

    def _compute_objective(self, min_satisfied: int) -> float:
        return kernels.compute_objective(*self._sum_matching_rows(min_satisfied), self._weight)

    def _find_best_condition(self, low: int, high: int) -> tuple[float, BinCondition]:
        """Return the best premise for rows that satisfy `low` to `high` premises. Rows with more match."""
        rows = np.flatnonzero((low <= self._satisfied_counts) & (self._satisfied_counts <= high))
        penalties = self._penalties.copy()
        # A rule uses each unit at most once.
        penalties[[condition.column for condition in self.conditions]] = np.inf
        cumulative_sums = self._bins.compute_cumulative_sums(rows, self._packed)
        objective, *condition = kernels.find_best_condition(
            cumulative_sums, *self._sum_matching_rows(high + 1), self._weight, penalties
        )
        return objective, BinCondition(*condition)
