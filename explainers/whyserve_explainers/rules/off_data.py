"""Off-data fidelity: agreement between rules and the head on out-of-distribution feature values.

A few units are selected that preserve the head's predictions when the rest of the layer is reconstructed from
them. Each is sampled independently from its marginal distribution, which removes the correlations of real
rows. The draws depend only on the model and the data, so all methods are evaluated on the same ones. Concepts
are few, so all of them are sampled.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.confidence import compute_lower_bound
from whyserve_explainers.network.decision import DecisionRule, get_top_class
from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.selection import fit_reconstruction, select_units_greedily
from whyserve_explainers.rules.ruleset import Ruleset
from whyserve_explainers.rules.sample import FeatureSample, compute_head_logits

MIN_AGREEMENT = 0.95  # Higher agreement takes many more units, whose draws would be mostly noise.
MIN_DRAWS = 100_000  # Measures a rule that matches 1% of the draws to within about 3 points.
MAX_DRAWS, MIN_DRAWS_PER_RULE = 500_000, 50
"""Sampling continues, up to MAX_DRAWS, while a rule with real support has fewer matches than this."""

_BATCH_SIZE = 20_000  # Bounds memory.


class OffDataSampler:
    """Draws synthetic feature values, labelled by the deployed head."""

    def __init__(self, sample: FeatureSample, head: Sequence[Dense]) -> None:
        self._sample = sample
        self.selected_columns, self.agreement = _select_columns(sample, head)
        self._pool = np.ascontiguousarray(sample.values[:, self.selected_columns])
        self._head = sample.fit_head(self.selected_columns, head)
        self._reconstruction = fit_reconstruction(sample.values, self.selected_columns)

    def draw_samples(
        self, count: int, units: Sequence[int] | np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return feature values [count, len(units)] and their classes [count]."""
        rows, width = self._pool.shape
        drawn = self._pool.take(random.integers(rows, size=(count, width)) * width + np.arange(width))
        columns = self._sample.get_columns(units)
        values = drawn @ self._reconstruction.weights[:, columns] + self._reconstruction.bias[columns]
        return values, get_top_class(forward(self._head, drawn))


def _select_columns(sample: FeatureSample, head: Sequence[Dense]) -> tuple[list[int], float]:
    """Return the selected columns, and the head's agreement with itself on their reconstruction."""
    logits = compute_head_logits(head, sample.pre_activations)
    decisions = get_top_class(logits)
    # Gram-Schmidt: each unit adds its orthogonal component, so the fit is updated incrementally.
    reconstructed = np.tile(sample.pre_activations.mean(axis=0), (len(logits), 1))
    basis = np.empty((len(sample.units), len(logits)), np.float32)
    selected_columns: list[int] = []
    agreement = 1.0
    for column in select_units_greedily(sample.values, DecisionRule().normalize_logits(logits)):
        earlier, new = (
            basis[: len(selected_columns)],
            sample.values[:, column] - sample.values[:, column].mean(),
        )
        for _ in range(2):  # The second pass removes the rounding error of the first.
            new -= (earlier @ new) @ earlier
        basis[len(selected_columns)] = new = new / np.linalg.norm(new)
        reconstructed += np.outer(new, new @ sample.pre_activations)
        selected_columns.append(column)
        agreement = float((get_top_class(compute_head_logits(head, reconstructed)) == decisions).mean())
        if agreement >= MIN_AGREEMENT and not sample.has_concepts:
            break
    return selected_columns or [0], agreement


@dataclass(frozen=True)
class OffDataResult:
    """Per rule: its fraction of the real rows, its matched draws, and those on which the head agrees."""

    supports: np.ndarray
    match_counts: np.ndarray
    agreement_counts: np.ndarray

    @classmethod
    def create_empty(cls, supports: np.ndarray) -> OffDataResult:
        return cls(supports, *np.zeros((2, len(supports)), np.int64))

    def compute_fidelity(self, rules: Iterable[int]) -> float | None:
        """Return the support-weighted fidelity of `rules`, skipping those with no draw. None if all are."""
        measured_rules = [rule for rule in rules if self.match_counts[rule]]
        if not measured_rules:
            return None
        weights = self.supports[measured_rules] if self.supports[measured_rules].any() else None
        return float(
            np.average(
                self.agreement_counts[measured_rules] / self.match_counts[measured_rules], weights=weights
            )
        )

    def compute_fidelity_bound(self, rows: int) -> float:
        """Return a lower confidence bound over all rules. The effective sample size is at most `rows`."""
        bounds = [
            compute_lower_bound(*counts)
            for counts in zip(self.agreement_counts, self.match_counts, strict=True)
        ]
        return compute_lower_bound(float(self.supports @ bounds) * rows, rows)


def measure_off_data(
    ruleset: Ruleset, supports: np.ndarray, sampler: OffDataSampler, random: np.random.Generator
) -> OffDataResult:
    """Evaluate `ruleset` on draws. `supports` [rules] is the fraction of real rows that each rule decides."""
    match_counts, agreement_counts = np.zeros((2, len(ruleset.rules)), np.int64)
    units = ruleset.units
    for drawn in range(0, MAX_DRAWS, _BATCH_SIZE):
        if drawn >= MIN_DRAWS and (match_counts[supports > 0] >= MIN_DRAWS_PER_RULE).all():
            break
        values, classes = sampler.draw_samples(_BATCH_SIZE, units, random)
        rule_indices = ruleset.match_rules(values, units)
        match_counts += np.bincount(rule_indices[rule_indices >= 0], minlength=len(match_counts))
        agreement_counts += np.bincount(
            rule_indices[ruleset.get_classes(rule_indices) == classes], minlength=len(agreement_counts)
        )
    return OffDataResult(supports, match_counts, agreement_counts)
