"""Measures a rule set: fidelity, feature ablation, off-data fidelity and proofs."""

from dataclasses import dataclass

import numpy as np

from whyserve_explainers.features.evaluation import EvaluationResult
from whyserve_explainers.features.feature_set import FeatureSet
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.findings.ablation import AblationResult, FeatureAblation
from whyserve_explainers.rules.off_data import OffDataResult, OffDataSampler, measure_off_data
from whyserve_explainers.rules.proofs import compute_unit_ranges, is_proved
from whyserve_explainers.rules.quality import ClassReport, Quality, RuleMetrics, RuleReport
from whyserve_explainers.rules.ruleset import Ruleset

MIN_NECESSITY, MIN_SUFFICIENCY = 0.25, 0.9
"""Off-data samples impute the layer from a few units, which gives those the effect of all correlated units.
If the rules' features are neither necessary nor sufficient, off-data fidelity would measure only that."""


@dataclass(frozen=True)
class RulesetMetrics:
    rules: tuple[RuleReport, ...]
    classes: tuple[ClassReport, ...]
    quality: Quality
    ablation: AblationResult | None
    """Of all features in the rules."""
    class_ablations: dict[int, AblationResult | None]
    """Of the features in each class's rules."""
    off_data: OffDataResult


def measure_ruleset(
    model: SplitModel,
    data: Data,
    ruleset: Ruleset,
    feature_set: FeatureSet,
    evaluation: EvaluationResult,
    sampler: OffDataSampler,
    random: np.random.Generator,
) -> RulesetMetrics:
    is_distinct = data.exclude_duplicates(np.ones_like(data.holdout))
    metrics = RuleMetrics(
        ruleset, evaluation.deciding, evaluation.predicted, data.filled_labels, data.holdout, is_distinct
    )
    ablator = FeatureAblation(model.head, evaluation.holdout_units)

    def ablate_features(class_index: int | None) -> AblationResult | None:
        ids = Ruleset(tuple(rule for rule in ruleset.rules if class_index in (None, rule.class_index))).units
        directions = feature_set.get_directions(ids, model.unit_count)
        return ablator.ablate_features(directions, class_index) if ids else None

    ablation = ablate_features(None)
    if ablation and ablation.changed_without < MIN_NECESSITY and ablation.kept_alone < MIN_SUFFICIENCY:
        off_data = OffDataResult.create_empty(metrics.supports)
    else:
        off_data = measure_off_data(ruleset, metrics.supports, sampler, random)
    has_units = feature_set.weights is None
    low, high = compute_unit_ranges(model.activation, evaluation.low, evaluation.high)
    rules = tuple(
        metrics.evaluate_rule(index, off_data, proved=has_units and is_proved(rule, model.head, low, high))
        for index, rule in enumerate(ruleset.rules)
    )
    return RulesetMetrics(
        rules=rules,
        classes=tuple(metrics.evaluate_class(index, off_data) for index in range(model.class_count)),
        quality=metrics.evaluate_ruleset(off_data, rules),
        ablation=ablation,
        class_ablations={
            index: ablate_features(index) for index in {rule.class_index for rule in ruleset.rules}
        },
        off_data=off_data,
    )
