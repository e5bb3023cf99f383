"""Samples the training rows and builds the candidate features for rules: concepts, or merged units."""

from collections.abc import Callable

import numpy as np

from whyserve_explainers.audits.options import Options
from whyserve_explainers.batching import Progress
from whyserve_explainers.features.concepts import Concept
from whyserve_explainers.features.inputs import AuditError, Data, SplitModel
from whyserve_explainers.features.sampling import sample_concepts, sample_units
from whyserve_explainers.network.activations import ActivationType
from whyserve_explainers.network.merging import MergeResult, UnitGroup, merge_while_faithful
from whyserve_explainers.rules.sample import FeatureSample

ValidatePredictions = Callable[[np.ndarray, np.ndarray, bool], None]
"""Takes row indices, their predicted classes, and whether they are the test split. It raises to abort."""


def sample_candidates(
    model: SplitModel,
    data: Data,
    options: Options,
    random: np.random.Generator,
    progress: Progress,
    validate: ValidatePredictions,
) -> tuple[FeatureSample, MergeResult, tuple[Concept, ...]]:
    """Return the sample, its merged features, and the concepts if `options` selects them."""

    def validate_sample(rows: np.ndarray, classes: np.ndarray) -> None:
        is_distinct = data.exclude_duplicates(~data.holdout)[rows]
        validate(rows[is_distinct], classes[is_distinct], False)
        if len(np.unique(classes)) < 2:
            raise AuditError(
                "SINGLE_CLASS",
                f"Rules need at least 2 predicted classes, but all {len(classes):,} sampled {data.noun} are "
                f"predicted as class {classes[0]}. Check the data's classes and the model's preprocessing.",
            )

    if options.features == "concepts":
        sample, concepts = sample_concepts(model, data, random, progress, validate_sample)
        ids = range(len(concepts))
        return sample, MergeResult(list(map(UnitGroup, ids)), sample.fit_head(ids, model.head)), concepts
    sample = sample_units(model, data, random, progress)
    validate_sample(sample.rows, sample.classes)
    progress("Merging features", 0)
    merged = merge_while_faithful(
        sample.values,
        sample.fit_head(range(len(sample.units)), model.head),
        is_sigmoid=model.activation.function == ActivationType.SIGMOID,
        decisions=sample.classes,
    )
    return sample, merged, ()
