"""`robust`: a short decision list of M-of-N rules, optimized for on-data and off-data fidelity.

Hill climbing maximizes one score, in units of real rows:

    rows that agree with the model + OFF_DATA_WEIGHT * rows * off-data fidelity
    - a penalty for each rule, premise and feature.

The off-data term uses draws labelled by the head, separate from those used for evaluation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from whyserve_explainers.rules import kernels
from whyserve_explainers.rules.kernels import PRIOR_DRAWS
from whyserve_explainers.rules.premise_search import BinCondition, BinnedValues, PremiseSearch
from whyserve_explainers.rules.ruleset import Premise, Rule, Ruleset
from whyserve_explainers.rules.thresholds import compute_candidate_thresholds

OFF_DATA_WEIGHT = 0.25  # Real rows dominate: four points of off-data fidelity equal one point of fidelity.


class LengthTarget(NamedTuple):
    """The target mean premise count, applied if it costs less than `max_loss` of the rows.

    With `is_per_rule`, the target is for the longest rule, and rules get as short as `max_loss` allows.
    """

    premise_count: int
    max_loss: float
    is_per_rule: bool = False

    def is_met(self, lengths: list[int]) -> bool:
        return (
            max(lengths, default=0) <= self.premise_count
            if self.is_per_rule
            else sum(lengths) <= self.premise_count * len(lengths)
        )


# About six premises can be read at a glance, which is worth a point or so of fidelity.
UNIT_LENGTH_TARGET = LengthTarget(6, 0.015)
# Each premise is a row of thumbnails to study, so rules are always shortened.
CONCEPT_LENGTH_TARGET = LengthTarget(4, 1.0)
# A rule is read as one sentence. This costs about a point of hold-out fidelity.
PHRASE_LENGTH_TARGET = LengthTarget(4, 0.05, True)

_ROUNDS = 3  # Each costs about as much as the initial search.
_REPLACED_RULES_DIVISOR = 5  # A round replaces the weakest fifth: enough to leave a local optimum.
_REORDER_DISTANCE = 3  # A rule is tried at both ends and this far each way, so reordering stays linear.
# A premise's chance gain grows with the square root of the row count. The divisor is tuned: at 24,000 rows,
# a rule or premise must gain 8 rows.
_PENALTY_DIVISOR = 20
_FEATURE_COST = 0.5  # In rule penalties. Favours reusing a feature, as each must be interpreted separately.
_PENALTY_GROWTH = 1.4  # Small steps, so that shortening stops near the length target.
# No single premise outweighs its errors, so a new rule starts with its errors discounted. The discount is
# larger if its class already has a rule, as few rows are left to gain. Both values are tuned.
_FIRST_RULE_ERROR_WEIGHT, _LATER_RULE_ERROR_WEIGHT = 0.4, 0.15
_MAX_DRAW_VALUE = 50  # 50 * 256 (the fixed-point scale) * 65,535 rows fits in the 32-bit packed gain.
_UNDECIDED = -1
_UNDECIDED_CREDIT = 0.6  # An early rule must be correct on clearly more than half of its rows.
_DEFAULT_CREDIT = 0.85  # The default rule explains less than others, so no class should rely on it alone.


@dataclass(frozen=True, eq=False)
class _CandidateRule:
    class_index: int
    conditions: list[BinCondition]
    min_satisfied: int
    matches: np.ndarray


_RuleList = list[_CandidateRule]
"""In priority order. The last is the default rule."""


def extract_robust_rules(
    values: np.ndarray,
    classes: np.ndarray,
    drawn_values: np.ndarray,
    drawn_classes: np.ndarray,
    units: np.ndarray,
    *,
    max_rules: int,
    progress: Callable[[float], None],
    length_target: LengthTarget = UNIT_LENGTH_TARGET,
) -> Ruleset:
    """Return a decision list that ends with a default rule.

    Args:
        values: [rows, len(units)], with at most `kernels.MAX_ROWS` rows.
        classes: [rows] the model's class indices.
        drawn_values: [draws, len(units)] off-data values, with at most `kernels.MAX_ROWS` draws.
        drawn_classes: [draws] the head's class indices.
        units: The unit index of each column.
        max_rules: The maximum number of rules, including the default rule.
        progress: Receives the completed fraction. It may raise to cancel the search.
        length_target: How far to shorten the rules at the end.
    """
    thresholds = compute_candidate_thresholds(values)
    targets = np.concatenate([classes, drawn_classes]).astype(np.int32)
    search = _RuleListSearch(
        BinnedValues(np.vstack([values, drawn_values]), thresholds, len(values)), targets, progress
    )

    # Until the default rule has a class, no rule gains by matching rows that it gets wrong.
    rules = [_CandidateRule(_UNDECIDED, [], 0, np.ones(len(targets), np.uint8))]
    rules = search.refit_rules(search.add_rules(rules, max_rules))
    for round_index in range(_ROUNDS):
        search.progress_fraction = (round_index + 1) / (_ROUNDS + 1)
        rules = search.refit_rules(search.reorder_rules(search.choose_default(rules)))
        renewed = search.add_rules(
            search.prune_rules(rules, len(rules) // _REPLACED_RULES_DIVISOR), max_rules
        )
        rules = search.select_best(rules, search.refit_rules(renewed))
    rules = search.shorten_rules(
        search.prune_rules(search.choose_default(search.refit_rules(rules)), 0), length_target
    )
    # If no row reaches the default rule, the rule before it becomes the default.
    while len(rules) > 1 and _find_first_matches(rules).max() < len(rules) - 1:
        rules = [*rules[:-2], replace(rules[-1], class_index=rules[-2].class_index)]

    def build_premises(rule: _CandidateRule) -> tuple[Premise, ...]:
        ordered = sorted(rule.conditions, key=lambda condition: (not condition.on, condition.column))
        return tuple(
            Premise(int(units[index]), on, float(thresholds[index, level])) for index, level, on in ordered
        )

    return Ruleset(tuple(Rule(build_premises(rule), rule.min_satisfied, rule.class_index) for rule in rules))


class _RuleListSearch:
    """The hill-climbing moves over rule lists."""

    def __init__(self, bins: BinnedValues, targets: np.ndarray, progress: Callable[[float], None]) -> None:
        self._bins, self._targets, self._real_count, self._progress = bins, targets, bins.real_count, progress
        self._rule_penalty = self._premise_penalty = math.sqrt(bins.real_count) / _PENALTY_DIVISOR
        self.progress_fraction = 0.0

    def select_best(self, *choices: _RuleList) -> _RuleList:
        return max(choices, key=self._compute_score)

    def add_rules(self, rules: _RuleList, max_rules: int) -> _RuleList:
        """Add rules for the classes with the most unexplained rows, while the score rises."""
        exhausted_classes: list[int] = []
        real_targets = self._targets[: self._real_count]
        while len(rules) < max_rules:
            explained = np.append(_get_classes(rules)[:-1], _UNDECIDED)[
                _find_first_matches(rules)[: self._real_count]
            ]
            wrong = np.bincount(real_targets[explained != real_targets], minlength=real_targets.max() + 1)
            wrong[exhausted_classes] = 0
            if not wrong.any():
                break
            class_index, last = int(wrong.argmax()), len(rules) - 1
            positions = [last, 0] if class_index in _get_classes(rules)[:-1] else [last]
            longer = self.select_best(
                rules, *(self._add_rule(rules, index, class_index) for index in positions)
            )
            if longer is rules:
                exhausted_classes.append(class_index)
            rules = longer
        return rules

    def refit_rules(self, rules: _RuleList) -> _RuleList:
        score, row_values = self._compute_score(rules), self._compute_row_values(rules)
        for index in range(len(rules) - 1):
            others = _remove_rule(rules, index)
            rule = self._refit_rule(others, np.delete(row_values, index, axis=0), index, rules[index], 1.0)
            if (rule.conditions, rule.min_satisfied) == (rules[index].conditions, rules[index].min_satisfied):
                continue
            if (new_score := self._compute_score(changed := _insert_rule(others, index, rule))) > score:
                rules, score, row_values = changed, new_score, self._compute_row_values(changed)
        return rules

    def reorder_rules(self, rules: _RuleList) -> _RuleList:
        for rule in rules[:-1]:
            index, last = rules.index(rule), len(rules) - 2
            positions = sorted(
                {0, max(index - _REORDER_DISTANCE, 0), min(index + _REORDER_DISTANCE, last), last} - {index}
            )
            rules = self.select_best(
                rules, *(_insert_rule(_remove_rule(rules, index), position, rule) for position in positions)
            )
        return rules

    def prune_rules(self, rules: _RuleList, count: int) -> _RuleList:
        """Remove the `count` least useful rules, and any others whose removal does not lower the score."""
        scores_without = {
            rule: self._compute_score(_remove_rule(rules, index)) for index, rule in enumerate(rules[:-1])
        }
        for dropped, rule in enumerate(sorted(scores_without, key=scores_without.__getitem__, reverse=True)):
            shorter = _remove_rule(rules, rules.index(rule))
            if dropped >= count and self._compute_score(shorter) < self._compute_score(rules):
                break
            rules = shorter
        return rules

    def shorten_rules(self, rules: _RuleList, length_target: LengthTarget) -> _RuleList:
        """Raise the premise penalty until `length_target` is met. Revert if that exceeds its `max_loss`."""
        shorter, floor = rules, self._compute_reward(rules) - length_target.max_loss * self._real_count
        while not length_target.is_met([len(rule.conditions) for rule in shorter[:-1]]):
            self._premise_penalty *= _PENALTY_GROWTH
            last, shorter = shorter, self.prune_rules(self.refit_rules(shorter), 0)
            if self._compute_reward(shorter) < floor:
                return last if length_target.is_per_rule else rules
        return shorter

    def choose_default(self, rules: _RuleList) -> _RuleList:
        present = np.unique(self._targets[: self._real_count]).tolist()
        return self.select_best(*([*rules[:-1], replace(rules[-1], class_index=index)] for index in present))

    def _compute_score(self, rules: _RuleList) -> float:
        self._progress(self.progress_fraction)  # Called often, so that a cancelled job ends promptly.
        columns = _list_columns(rules)
        penalty = self._rule_penalty * (
            len(rules) + _FEATURE_COST * len(set(columns))
        ) + self._premise_penalty * len(columns)
        return self._compute_reward(rules) - penalty

    def _compute_reward(self, rules: _RuleList) -> float:
        real, _ = counts = self._count_outcomes(rules)
        return float((real * self._compute_row_values(rules, counts)[:, 0]).sum())

    def _add_rule(self, rules: _RuleList, index: int, class_index: int) -> _RuleList:
        rule, row_values = replace(rules[-1], class_index=class_index), self._compute_row_values(rules)
        has_rule = class_index in _get_classes(rules)[:-1]
        for error_weight in (_LATER_RULE_ERROR_WEIGHT if has_rule else _FIRST_RULE_ERROR_WEIGHT, 1.0):
            rule = self._refit_rule(rules, row_values, index, rule, error_weight)
        return _insert_rule(rules, index, rule)

    def _refit_rule(
        self,
        others: _RuleList,
        row_values: np.ndarray,
        position: int,
        rule: _CandidateRule,
        error_weight: float,
    ) -> _CandidateRule:
        """Return an improved rule for `position`. `row_values` are those of the list `others`."""
        # Gains by [fallback rule, real or drawn, fallback is correct, this rule is correct].
        is_correct = np.array([0, 1])
        gains = np.array([is_correct, [0, 0]])[:, None] - row_values[..., None]
        table = kernels.pack_gains(np.where(gains < 0, gains * error_weight, gains), is_correct)
        table[:position] = 0
        fallback = _find_first_matches(others).astype(np.intp)
        # The flat index into `table`, whose strides are 8, 4, 2 and 1.
        index = 8 * fallback + 2 * (_get_classes(others)[fallback] == self._targets)
        index += self._targets == rule.class_index
        index[self._real_count :] += 4

        penalties = np.full(
            len(self._bins.columns), self._premise_penalty + _FEATURE_COST * self._rule_penalty
        )
        penalties[_list_columns(others)] = self._premise_penalty
        search = PremiseSearch(
            self._bins, table.take(index), OFF_DATA_WEIGHT, penalties, rule.conditions, rule.min_satisfied
        )
        search.replace_premises()
        search.add_premises()
        matches = (self._bins.count_satisfied(search.conditions) >= search.min_satisfied).view(np.uint8)
        return _CandidateRule(rule.class_index, search.conditions, search.min_satisfied, matches)

    def _compute_row_values(self, rules: _RuleList, counts: np.ndarray | None = None) -> np.ndarray:
        """Return the marginal score of one row, as [rule, real or drawn, wrong or correct]."""
        real, drawn = self._count_outcomes(rules) if counts is None else counts
        draws, is_correct = drawn.sum(axis=1, keepdims=True) + PRIOR_DRAWS, np.array([0, 1])
        precision = drawn[:, 1:] / draws
        real_values = is_correct + OFF_DATA_WEIGHT * precision
        draw_values = OFF_DATA_WEIGHT * real.sum(axis=1, keepdims=True) / draws * (is_correct - precision)
        real_values[-1] *= _DEFAULT_CREDIT
        if rules[-1].class_index == _UNDECIDED:
            real_values[-1], draw_values[-1] = (1 + OFF_DATA_WEIGHT) * _UNDECIDED_CREDIT, 0
        return np.stack([real_values, draw_values.clip(-_MAX_DRAW_VALUE, _MAX_DRAW_VALUE)], axis=1)

    def _count_outcomes(self, rules: _RuleList) -> np.ndarray:
        """Return row counts as [real or drawn, rule, wrong or correct]."""
        counts, rule_indices = np.zeros((2, len(rules), 2), np.int64), _find_first_matches(rules)
        for kind_counts, part in zip(
            counts, (slice(self._real_count), slice(self._real_count, None)), strict=True
        ):
            kernels.count_pairs(rule_indices[part], self._targets[part], _get_classes(rules), kind_counts)
        return counts


def _find_first_matches(rules: _RuleList) -> np.ndarray:
    rule_indices = np.full(len(rules[-1].matches), len(rules) - 1, np.uint16)
    for index, rule in enumerate(rules[:-1]):
        kernels.assign_rule(rule_indices, rule.matches, index)
    return rule_indices


def _get_classes(rules: _RuleList) -> np.ndarray:
    return np.array([rule.class_index for rule in rules], np.int32)


def _list_columns(rules: _RuleList) -> list[int]:
    return [condition.column for rule in rules for condition in rule.conditions]


def _insert_rule(rules: _RuleList, index: int, rule: _CandidateRule) -> _RuleList:
    return [*rules[:index], rule, *rules[index:]]


def _remove_rule(rules: _RuleList, index: int) -> _RuleList:
    return rules[:index] + rules[index + 1 :]
