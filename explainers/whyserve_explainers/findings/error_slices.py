"""Slice discovery: short rules for groups of rows with a much higher error rate than the rest.

Any search finds such groups by chance, so each is tested on rows that the search did not use.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # `scipy.stats` is slow to import; this defers it to its first use.
from scipy.special import xlogy

from whyserve_explainers.confidence import CONFIDENCE, compute_lower_bound
from whyserve_explainers.rules.premise_search import BinCondition
from whyserve_explainers.rules.quality import EXAMPLE_COUNT
from whyserve_explainers.rules.ruleset import Premise
from whyserve_explainers.rules.thresholds import compute_candidate_thresholds

MIN_ERROR_RATIO = 2  # On many rows a much smaller ratio would be significant too.

_MAX_CANDIDATES = 3  # Each additional candidate tightens the Bonferroni correction.
_MAX_PREMISES = 3  # A longer rule is hard to interpret.
_BEAM_WIDTH = 8  # Errors arise from feature interactions, and neither feature need be the best alone.
_MIN_SUPPORT = 0.04  # Fraction of the rows. A smaller group is rarely confirmed, and more often spurious.
_MAX_SUPPORT = (0.6, 0.4, 0.25)
"""Fraction of the rows, by premise count. A larger group only reflects the model's confidence."""
_PREMISE_PENALTY = 3.0  # In log likelihood: about what the best of many thresholds gains by chance.


@dataclass(frozen=True)
class Outcomes:
    """Labelled row indices, their feature values [rows, features], and the error indicator [rows]."""

    rows: np.ndarray
    values: np.ndarray
    is_wrong: np.ndarray

    def select_rows(self, indices: np.ndarray | slice) -> Outcomes:
        return Outcomes(self.rows[indices], self.values[indices], self.is_wrong[indices])

    def concatenate(self, other: Outcomes) -> Outcomes:
        return Outcomes(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class FailingGroup:
    """Fields are named as in audit.proto. The metrics are measured on the confirmation rows."""

    premises: tuple[Premise, ...]
    images: int
    error_rate: float
    error_rate_bound: float
    error_rate_elsewhere: float
    examples: tuple[int, ...]


def find_failing_groups(
    train_split: Outcomes, holdout_split: Outcomes, unit_ids: Sequence[int]
) -> tuple[FailingGroup, ...]:
    """Search `train_split` for high-error groups, and return those that `holdout_split` confirms.

    `unit_ids` identifies the feature columns. The family-wise error rate is about 1 - CONFIDENCE.
    """
    # A model makes few errors on its training rows. Half of the hold-out then joins the search.
    if train_split.is_wrong.sum() < holdout_split.is_wrong.sum() / 2:
        train_split, holdout_split = (
            train_split.concatenate(holdout_split.select_rows(slice(0, None, 2))),
            holdout_split.select_rows(slice(1, None, 2)),
        )
    if not len(unit_ids) or not train_split.is_wrong.any():
        return ()
    thresholds, groups = compute_candidate_thresholds(train_split.values), []
    candidates = list(_propose_groups(train_split, thresholds))
    is_uncovered = np.ones(len(holdout_split.rows), bool)
    for candidate in candidates:
        inside = _match_rows(holdout_split.values, thresholds, candidate)
        # Exclude the confirmed groups, whose errors alone could make this one significant.
        if not _is_significant(
            holdout_split.is_wrong[is_uncovered], inside[is_uncovered], (1 - CONFIDENCE) / len(candidates)
        ):
            continue
        is_uncovered &= ~inside
        count, wrong_rows = int(inside.sum()), holdout_split.rows[inside & holdout_split.is_wrong]
        premises = tuple(
            Premise(unit_ids[column], on, float(thresholds[column, level])) for column, level, on in candidate
        )
        metrics = (
            len(wrong_rows) / count,
            compute_lower_bound(len(wrong_rows), count),
            float(holdout_split.is_wrong[~inside].mean()),
        )
        groups.append(FailingGroup(premises, count, *metrics, tuple(wrong_rows[:EXAMPLE_COUNT].tolist())))
    return tuple(
        group for group in groups if group.error_rate >= MIN_ERROR_RATIO * group.error_rate_elsewhere
    )


def _is_significant(is_wrong: np.ndarray, inside: np.ndarray, significance_level: float) -> bool:
    """One-sided Fisher's exact test."""
    if inside.all() or not inside.any():
        return False
    counts = is_wrong[inside].sum() - 1, len(inside), is_wrong.sum(), inside.sum()
    return bool(scipy.stats.hypergeom.sf(*counts) < significance_level)


def _propose_groups(outcomes: Outcomes, thresholds: np.ndarray) -> Iterator[tuple[BinCondition, ...]]:
    """Yield the best group, remove its rows, and repeat."""
    min_size = max(_MIN_SUPPORT * len(outcomes.rows), 1)
    for _ in range(_MAX_CANDIDATES):
        if not outcomes.is_wrong.any() or not (best := _search_best_group(outcomes, thresholds, min_size)):
            return
        yield best
        outcomes = outcomes.select_rows(~_match_rows(outcomes.values, thresholds, best))


def _search_best_group(
    outcomes: Outcomes, thresholds: np.ndarray, min_size: float
) -> tuple[BinCondition, ...]:
    """Beam search for the premises that maximize the likelihood ratio of two error rates to one."""
    columns, bins = len(thresholds), thresholds.shape[1] + 1
    cells = sum((outcomes.values > condition for condition in thresholds.T), np.arange(columns) * bins)
    is_wrong = outcomes.is_wrong

    def count_matches(mask: np.ndarray) -> np.ndarray:
        """Count the rows of `mask` that satisfy each premise, as [off or on, column, level]."""
        below = np.bincount(cells[mask].ravel(), minlength=columns * bins).reshape(columns, bins).cumsum(1)
        return np.stack([below, below[:, -1:] - below])[..., :-1]

    beam: list[tuple[float, tuple[BinCondition, ...]]] = [(0.0, ())]
    best = beam[0]
    for length in range(1, _MAX_PREMISES + 1):
        extended, max_size = {}, len(is_wrong) * _MAX_SUPPORT[length - 1]
        for _, group in beam:
            inside = _match_rows(outcomes.values, thresholds, group)
            sizes, errors = count_matches(inside), count_matches(inside & is_wrong)
            rest, other_errors = len(is_wrong) - sizes, is_wrong.sum() - errors
            gains = (
                _compute_log_likelihood(errors, sizes)
                + _compute_log_likelihood(other_errors, rest)
                - _compute_log_likelihood(is_wrong.sum(), len(is_wrong))
            )
            gains[(sizes < min_size) | (sizes > max_size) | (errors * rest <= other_errors * sizes)] = -np.inf
            for on, column in np.argwhere(gains.max(axis=2) > 0).tolist():
                condition = BinCondition(column, int(gains[on, column].argmax()), bool(on))
                extended[tuple(sorted([*group, condition]))] = (
                    gains[on, column, condition.level] - _PREMISE_PENALTY * length
                )
        beam = sorted(((gain, group) for group, gain in extended.items()), reverse=True)[:_BEAM_WIDTH]
        small = (
            entry
            for entry in beam
            if _match_rows(outcomes.values, thresholds, entry[1]).mean() <= _MAX_SUPPORT[-1]
        )
        best = max([best, *small])
    return best[1]


def _compute_log_likelihood(errors: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    """Return the binomial log likelihood of `errors` in `rows` at the maximum-likelihood rate."""
    return xlogy(errors, errors) + xlogy(rows - errors, rows - errors) - xlogy(rows, rows)


def _match_rows(values: np.ndarray, thresholds: np.ndarray, group: tuple[BinCondition, ...]) -> np.ndarray:
    inside = np.ones(len(values), bool)
    for column, level, on in group:
        inside &= (values[:, column] > thresholds[column, level]) == on
    return inside
