"""Accuracy, confidence and change rates of a sample, overall and by period."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from whyserve.v1 import drift_pb2
from whyserve_explainers.confidence import compute_lower_bound, compute_upper_bound
from whyserve_server.usecases.compare_data.samples import Sample

_ONE_SIDED_CONFIDENCE = 0.975
_MAX_PERIODS, _ROWS_PER_PERIOD = 31, 20
_HOUR, _DAY = 3600, 86_400
_PERIOD_SECONDS = (1, 10, 60, 600, _HOUR, 3 * _HOUR, 6 * _HOUR, _DAY, 7 * _DAY, 28 * _DAY, 364 * _DAY)


def summarize_sample(sample: Sample[Any]) -> drift_pb2.DataSummary:
    group_sizes = np.bincount(sample.groups)
    largest_group = int(group_sizes.argmax())
    return drift_pb2.DataSummary(
        dataset=sample.modality.dataset.info,
        distinct_count=int(np.count_nonzero(group_sizes)),
        tested_count=len(sample.rows),
        mean_confidence=_compute_mean_confidence(sample.probabilities),
        accuracy=_measure_accuracy(sample.is_correct),
        largest_group_count=int(group_sizes.max()),
        most_repeated=sample.modality.render_rows([largest_group])[0] if group_sizes.max() > 1 else None,
    )


def build_timeline(
    sample: Sample[Any], change_masks: np.ndarray, *, is_reference: bool
) -> Iterator[drift_pb2.DriftPeriod]:
    """Yield the periods that have tested rows. `change_masks` is [changes, tested rows]."""
    if (times := sample.modality.dataset.times) is None:
        return
    max_count = np.clip(len(sample.rows) // _ROWS_PER_PERIOD, 1, _MAX_PERIODS)
    min_seconds = np.ptp(times[sample.rows]) / max_count
    seconds = next((seconds for seconds in _PERIOD_SECONDS if seconds >= min_seconds), _PERIOD_SECONDS[-1])
    periods = times // seconds
    for period in np.unique(periods[sample.rows]):
        is_inside = periods[sample.rows] == period
        yield drift_pb2.DriftPeriod(
            start_time=period * seconds,
            end_time=(period + 1) * seconds,
            is_reference=is_reference,
            tested_count=int(is_inside.sum()),
            change_rates=change_masks[:, is_inside].mean(axis=1).tolist(),
            mean_confidence=_compute_mean_confidence(sample.probabilities[is_inside]),
            accuracy=_measure_accuracy(sample.is_correct[periods[sample.labelled_rows] == period]),
        )


def _measure_accuracy(is_correct: np.ndarray) -> drift_pb2.MeasuredAccuracy | None:
    if not (count := len(is_correct)):
        return None
    correct_count = int(is_correct.sum())
    return drift_pb2.MeasuredAccuracy(
        count=count,
        value=correct_count / count,
        lower_bound=compute_lower_bound(correct_count, count, _ONE_SIDED_CONFIDENCE),
        upper_bound=compute_upper_bound(correct_count, count, _ONE_SIDED_CONFIDENCE),
    )


def _compute_mean_confidence(probabilities: np.ndarray) -> float | None:
    confidence = probabilities.max(axis=1)
    return None if np.isnan(confidence).all() else float(np.nanmean(confidence))
