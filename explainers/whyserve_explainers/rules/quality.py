"""Ruleset metrics: per rule, per class and overall.

Fields are named and documented as in audit.proto, where a row is called an image. Fractions are in [0, 1], or
None if the denominator is 0. "Fitted" rows are the training split.
"""

from dataclasses import dataclass

import numpy as np

from whyserve_explainers.confidence import compute_lower_bound
from whyserve_explainers.rules.off_data import OffDataResult
from whyserve_explainers.rules.ruleset import Rule, Ruleset

EXAMPLE_COUNT = 6  # The number that fits in one row of a report.
# A rule that is wrong on about a third of its draws describes the data, not the model.
WEAK_FIDELITY_THRESHOLD = 0.7


@dataclass(frozen=True)
class RuleReport:
    rule: Rule
    images: int
    share: float
    fidelity: float | None
    holdout_fidelity: float | None
    accuracy: float | None
    off_data_fidelity: float | None
    proved: bool
    weak: bool
    examples: tuple[int, ...]


@dataclass(frozen=True)
class ClassReport:
    """Metrics over the rows that the deployed model predicts as this class."""

    class_index: int
    images: int
    rule_count: int
    fidelity: float | None
    holdout_fidelity: float | None
    coverage: float | None
    accuracy: float | None
    off_data_fidelity: float | None
    holdout_images: int
    holdout_accuracy: float | None


@dataclass(frozen=True)
class Quality:
    fidelity: float
    holdout_fidelity: float | None
    off_data_fidelity: float | None
    accuracy: float | None
    holdout_accuracy: float | None
    model_accuracy: float | None
    coverage: float
    default_share: float
    mean_rule_share: float
    mean_premises: float
    fitted_images: int
    holdout_images: int
    holdout_copies: int
    holdout_fidelity_bound: float
    off_data_fidelity_bound: float


class RuleMetrics:
    """Computes the metrics of `ruleset`. A row that no rule matches counts as wrong.

    Args:
        ruleset: The rules to evaluate.
        rule_indices: [rows] the first matching rule, or -1.
        predicted: [rows] the model's class indices.
        labels: [rows] class indices, -1 if unlabelled.
        holdout: [rows] true outside the training split.
        is_distinct: [rows] false for a duplicate of an earlier row.
    """

    def __init__(
        self,
        ruleset: Ruleset,
        rule_indices: np.ndarray,
        predicted: np.ndarray,
        labels: np.ndarray,
        holdout: np.ndarray,
        is_distinct: np.ndarray,
    ) -> None:
        self._rules, self._rule_indices, self._predicted = ruleset.rules, rule_indices, predicted
        self._labels, self._labelled = labels, labels >= 0
        self._train_mask, self._holdout_mask, self._is_distinct = ~holdout, holdout & is_distinct, is_distinct
        rule_classes = ruleset.get_classes(rule_indices)
        self._faithful, self._correct = rule_classes == predicted, rule_classes == labels
        self._covered = np.array([*(not rule.is_default for rule in self._rules), False])[rule_indices]
        self._counts = np.bincount(rule_indices[self._train_mask] + 1, minlength=len(self._rules) + 1)[1:]
        self.supports = self._counts / np.count_nonzero(self._train_mask)

    def evaluate_rule(self, index: int, off_data: OffDataResult, *, proved: bool) -> RuleReport:
        mask = self._rule_indices == index
        off_data_fidelity = off_data.compute_fidelity([index])
        return RuleReport(
            rule=self._rules[index],
            images=int(self._counts[index]),
            share=float(self.supports[index]),
            fidelity=compute_masked_mean(self._faithful, mask & self._train_mask),
            holdout_fidelity=compute_masked_mean(self._faithful, mask & self._holdout_mask),
            accuracy=compute_masked_mean(self._correct, mask & self._train_mask & self._labelled),
            off_data_fidelity=off_data_fidelity,
            proved=proved,
            weak=not proved if off_data_fidelity is None else off_data_fidelity < WEAK_FIDELITY_THRESHOLD,
            examples=tuple(np.flatnonzero(mask & self._train_mask & self._faithful)[:EXAMPLE_COUNT].tolist()),
        )

    def evaluate_class(self, index: int, off_data: OffDataResult) -> ClassReport:
        mask = self._predicted == index
        rules = [rule_index for rule_index, rule in enumerate(self._rules) if rule.class_index == index]
        return ClassReport(
            class_index=index,
            images=int(np.count_nonzero(mask & self._train_mask)),
            rule_count=len(rules),
            fidelity=compute_masked_mean(self._faithful, mask & self._train_mask),
            holdout_fidelity=compute_masked_mean(self._faithful, mask & self._holdout_mask),
            coverage=compute_masked_mean(self._covered, mask & self._train_mask),
            accuracy=compute_masked_mean(self._correct, (self._labels == index) & self._train_mask),
            off_data_fidelity=off_data.compute_fidelity(rules),
            holdout_images=int(np.count_nonzero(mask & self._holdout_mask)),
            holdout_accuracy=compute_masked_mean(self._correct, (self._labels == index) & self._holdout_mask),
        )

    def evaluate_ruleset(self, off_data: OffDataResult, reports: tuple[RuleReport, ...]) -> Quality:
        lengths = [len(report.rule.premises) for report in reports if not report.rule.is_default]
        holdout_count = int(np.count_nonzero(self._holdout_mask))
        return Quality(
            fidelity=compute_masked_mean(self._faithful, self._train_mask) or 0.0,
            holdout_fidelity=compute_masked_mean(self._faithful, self._holdout_mask),
            off_data_fidelity=off_data.compute_fidelity(range(len(reports))),
            accuracy=compute_masked_mean(self._correct, self._train_mask & self._labelled),
            holdout_accuracy=compute_masked_mean(self._correct, self._holdout_mask & self._labelled),
            model_accuracy=compute_masked_mean(
                self._predicted == self._labels, self._train_mask & self._labelled
            ),
            coverage=compute_masked_mean(self._covered, self._train_mask) or 0.0,
            default_share=sum(report.share for report in reports if report.rule.is_default),
            mean_rule_share=float(self.supports.mean()),
            mean_premises=sum(lengths) / max(len(lengths), 1),
            fitted_images=int(np.count_nonzero(self._train_mask)),
            holdout_images=holdout_count,
            holdout_copies=int(np.count_nonzero(~self._train_mask & ~self._is_distinct)),
            holdout_fidelity_bound=compute_lower_bound(
                int(np.sum(self._faithful & self._holdout_mask)), holdout_count
            ),
            off_data_fidelity_bound=off_data.compute_fidelity_bound(
                int(np.sum(self._train_mask & self._is_distinct))
            ),
        )


def compute_masked_mean(values: np.ndarray, mask: np.ndarray) -> float | None:
    """Return the fraction of true `values` where `mask` is true, or None if it is nowhere true."""
    count = int(np.count_nonzero(mask))
    return int(np.count_nonzero(values & mask)) / count if count else None
