"""Runs the searches for error slices and artifacts on the results of a rule audit."""

import numpy as np

from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.audits.options import RandomStreams
from whyserve_explainers.batching import Progress, ignore_progress
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.findings.artifacts.search import ArtifactSearchResult, find_artifacts
from whyserve_explainers.findings.error_slices import FailingGroup, Outcomes, find_failing_groups
from whyserve_explainers.network.dense import forward


def search_error_slices(data: Data, audit: RuleAudit) -> tuple[FailingGroup, ...]:
    """Find slices of the audit's features on the training sample, and confirm them on the hold-out."""
    labels, sample, evaluation, features = (
        data.filled_labels,
        audit.sample,
        audit.evaluation,
        audit.feature_set,
    )

    def get_outcomes(rows: np.ndarray, values: np.ndarray) -> Outcomes:
        return Outcomes(rows, values, evaluation.predicted[rows] != labels[rows]).select_rows(
            labels[rows] >= 0
        )

    train = get_outcomes(sample.rows, sample.values[:, sample.get_columns(features.ids)])
    holdout = get_outcomes(evaluation.holdout_rows, features.compute_values(evaluation.holdout_units))
    return find_failing_groups(train, holdout, features.ids)


def search_artifacts(
    model: SplitModel, data: Data, predicted: np.ndarray, seed: int, progress: Progress = ignore_progress
) -> ArtifactSearchResult:
    """Search the distinct images of each label. An unlabelled image has its class in `predicted` [rows]."""
    labels = data.filled_labels
    return find_artifacts(
        data.inputs,
        np.where(data.is_duplicate, -1, np.where(labels >= 0, labels, predicted)),
        lambda images: forward(model.head, model.features(images)),
        RandomStreams.from_seed(seed).artifacts,
        progress,
        is_labelled=bool((labels >= 0).any()),
        test_mask=data.holdout if data.has_test_split else None,
    )
