"""A rule audit: sample features, fit rules, apply them to all rows, and measure them."""

from dataclasses import dataclass

import numpy as np

from whyserve_explainers.audits.candidates import ValidatePredictions, sample_candidates
from whyserve_explainers.audits.fitting import fit_rules
from whyserve_explainers.audits.metrics import RulesetMetrics, measure_ruleset
from whyserve_explainers.audits.options import Options, RandomStreams
from whyserve_explainers.batching import Progress, ignore_progress
from whyserve_explainers.features.evaluation import EvaluationResult, evaluate_rules
from whyserve_explainers.features.feature_set import FeatureSet
from whyserve_explainers.features.inputs import AuditError, Data, SplitModel
from whyserve_explainers.features.rule_images import RuleImages, generate_rule_images
from whyserve_explainers.features.statistics import Feature, FeatureStatistics, PixelStatistics
from whyserve_explainers.network.activations import Activation
from whyserve_explainers.rules.off_data import OffDataSampler
from whyserve_explainers.rules.ruleset import Ruleset
from whyserve_explainers.rules.sample import FeatureSample


@dataclass(frozen=True)
class RuleAudit:
    ruleset: Ruleset
    features: tuple[Feature, ...]
    """Every unit in a premise, or every concept, in the order of `feature_set.ids`."""
    feature_set: FeatureSet
    sample: FeatureSample
    evaluation: EvaluationResult
    metrics: RulesetMetrics
    rule_images: dict[int, RuleImages]
    merged_units: int
    """The number of candidate features after selection and merging."""
    budget_reached: bool
    off_data_agreement: float
    """The fraction of predictions that the features sampled for off-data fidelity reproduce."""

    def average_image_metric(self, name: str) -> float | None:
        """Return the mean over the rules of the `RuleImages` field `name`."""
        values = [getattr(images, name) for images in self.rule_images.values()]
        return sum(values) / len(values) if values else None


def audit_rules(
    model: SplitModel,
    data: Data,
    options: Options,
    progress: Progress = ignore_progress,
    validate: ValidatePredictions = lambda rows, classes, is_test_split: None,
) -> RuleAudit:
    """Extract and measure rules, or raise AuditError. `model` must be bound to the rows of `data`.

    `validate` gets the predictions of the training sample before any fitting, and later of the test split.
    The result is deterministic, and memory grows by under 40 bytes per row.
    """
    if (train_count := np.count_nonzero(~data.holdout)) < 2:
        raise AuditError(
            "TOO_FEW_IMAGES", f"Rules need at least 2 {data.noun} outside the hold-out; got {train_count}."
        )
    if options.method == "oas" and len(model.head) > 1:
        raise AuditError(
            "HEAD_TOO_DEEP",
            f"OAS needs exactly 1 dense layer above the feature layer; got {len(model.head)}. "
            "Set `layer` to the one that feeds the output, or use another `method`.",
        )
    streams = RandomStreams.from_seed(options.seed)
    sample, merged, concepts = sample_candidates(model, data, options, streams.sample, progress, validate)
    sampler = OffDataSampler(sample, model.head)
    ruleset, budget_reached = fit_rules(
        model, sample, merged, sampler, options, streams.fitting, progress, has_pixels=data.has_pixels
    )

    if concepts:
        feature_set = FeatureSet(range(len(concepts)), np.array([concept.weights for concept in concepts]))
        statistics = FeatureStatistics(sample, feature_set.ids, Activation(), concepts)
    else:
        feature_set = FeatureSet(ruleset.units)
        statistics = (
            PixelStatistics(sample, feature_set.ids, model.activation, merged, data.inputs)
            if data.has_pixels
            else FeatureStatistics(sample, feature_set.ids, model.activation)
        )
    evaluation = evaluate_rules(model, data, sample, feature_set, ruleset, statistics.add_batch, progress)
    if data.has_test_split:
        test_rows = np.flatnonzero(data.exclude_duplicates(data.holdout))
        validate(test_rows, evaluation.predicted[test_rows], True)

    progress("Measuring the rules", 0)
    features = statistics.build_features()
    return RuleAudit(
        ruleset=ruleset,
        features=features,
        feature_set=feature_set,
        sample=sample,
        evaluation=evaluation,
        metrics=measure_ruleset(model, data, ruleset, feature_set, evaluation, sampler, streams.evaluation),
        rule_images=generate_rule_images(
            model, data, sample, ruleset, features, streams.rule_images, progress
        ),
        merged_units=len(merged.groups),
        budget_reached=budget_reached,
        off_data_agreement=sampler.agreement,
    )
