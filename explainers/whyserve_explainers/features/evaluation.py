"""Applies a rule set to every row in one streaming pass, reusing the sample's activations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.batching import Progress, iter_batches
from whyserve_explainers.features.feature_set import FeatureSet
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import forward
from whyserve_explainers.rules.ruleset import Ruleset
from whyserve_explainers.rules.sample import FeatureSample, compute_head_logits

_MAX_RETAINED_ROWS = 8000  # Estimates a proportion to within one point.
_MAX_RETAINED_VALUES = 1 << 24  # 64 MB of float32.


@dataclass(frozen=True)
class EvaluationResult:
    predicted: np.ndarray
    """[rows]: the deployed model's classes."""
    deciding: np.ndarray
    """[rows]: the index of the first matching rule, or -1."""
    confidence: np.ndarray
    """[rows]: the head's highest probability."""
    holdout_rows: np.ndarray
    """The indices of the distinct held-out rows, or of an evenly spaced subset."""
    holdout_units: np.ndarray
    """[holdout_rows, units]: their activations in the whole layer."""
    low: np.ndarray
    """[units]: the minimum activations on the training rows. `high` has the maxima."""
    high: np.ndarray


def evaluate_rules(
    model: SplitModel,
    data: Data,
    sample: FeatureSample,
    features: FeatureSet,
    ruleset: Ruleset,
    on_train_batch: Callable[[np.ndarray, np.ndarray], None],
    progress: Progress,
) -> EvaluationResult:
    """Call `on_train_batch` with ascending row indices and values [rows, features] for all training rows."""
    row_count, row_size, done_count = len(data.holdout), model.get_row_size(data), 0
    low, high = sample.low.copy(), sample.high.copy()
    predicted, deciding = np.empty((2, row_count), np.int32)
    confidence = np.zeros(row_count, np.float32)
    holdout_rows = np.flatnonzero(data.exclude_duplicates(data.holdout))
    max_retained = min(_MAX_RETAINED_ROWS, 1 + _MAX_RETAINED_VALUES // model.unit_count)
    holdout_rows = holdout_rows[:: 1 + len(holdout_rows) // max_retained]
    holdout_units = np.empty((len(holdout_rows), model.unit_count), np.float32)

    def record_batch(rows: np.ndarray, values: np.ndarray, classes: np.ndarray) -> None:
        nonlocal done_count
        progress("Applying the rules", done_count / row_count)
        done_count += len(rows)
        predicted[rows], deciding[rows] = classes, ruleset.match_rules(values, features.ids)
        if not data.holdout[rows[0]]:
            on_train_batch(rows, values)

    def compute_confidence(logits: np.ndarray) -> np.ndarray:
        return DecisionRule().compute_probabilities(logits).max(axis=1)

    sample_values = sample.values[:, sample.get_columns(features.ids)]
    for indices in iter_batches(np.argsort(sample.rows), row_size):
        record_batch(sample.rows[indices], sample_values[indices], sample.classes[indices])
    confidence[sample.rows] = compute_confidence(compute_head_logits(model.head, sample.pre_activations))
    unseen = ~data.holdout
    unseen[sample.rows] = False
    for rows in iter_batches(np.flatnonzero(unseen), row_size):
        units, classes = model.run_forward(rows)
        confidence[rows] = compute_confidence(forward(model.head, units))
        low, high = np.minimum(low, units.min(axis=0)), np.maximum(high, units.max(axis=0))
        record_batch(rows, features.compute_values(units), classes)
    for rows in iter_batches(np.flatnonzero(data.holdout), row_size):
        units, classes = model.run_forward(rows)
        confidence[rows] = compute_confidence(forward(model.head, units))
        is_retained = np.isin(rows, holdout_rows)
        holdout_units[np.searchsorted(holdout_rows, rows[is_retained])] = units[is_retained]
        record_batch(rows, features.compute_values(units), classes)
    return EvaluationResult(predicted, deciding, confidence, holdout_rows, holdout_units, low, high)
