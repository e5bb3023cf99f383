"""Drift metrics: aggregate statistics of model inputs and predictions. No input is retained.

A server has one `DriftMetrics`, shared by every service that predicts.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_server.classifier.model import Classifier
from whyserve_server.runtime.metrics import Metrics

MAX_CLASS_SERIES = 100  # Intent models have up to about this many classes, and a chart can show no more.
NO_LABEL = "(none)"
_LABEL_CHARS = 100


class DriftMetrics:
    """Thread-safe. Record only callers' original inputs, never perturbed copies."""

    def __init__(self, metrics: Metrics, *, use_class_names: bool = True) -> None:
        # Looking up a series by its labels takes longer than updating it.
        self._get_text_series = functools.cache(functools.partial(_TextSeries, metrics))
        self._get_prediction_series = functools.cache(
            functools.partial(_PredictionSeries, metrics, use_class_names)
        )

    def record_prediction(
        self, model: Classifier, probabilities: np.ndarray, predicted_class: int | None = None
    ) -> None:
        """Record one prediction. `probabilities` has shape (classes,); `predicted_class` is optional."""
        scoring = model.scoring
        is_multi_label = scoring.kind == "multi_label"
        series = self._get_prediction_series(model.name, scoring.classes, is_multi_label)
        if predicted_class is None or is_multi_label:  # A multi-label caller may have chosen the label.
            predicted_class = int(scoring.predict_classes(probabilities))
        confidence = probabilities.item(predicted_class)
        if is_multi_label and not scoring.get_decision(probabilities, predicted_class).label_is_on:
            predicted_class, confidence = -1, 1 - confidence
        series.classes[predicted_class].inc()
        series.confidence.observe(confidence)

    def record_text(self, model: Classifier, tokens: Sequence[Tokens] | None) -> None:
        """Record one text or pair. `tokens` has one entry per segment, or is None without a tokenizer."""
        if not tokens:
            return
        words = unknown = 0
        truncated = False
        for segment_tokens in tokens:
            words += len(segment_tokens.unknown) + segment_tokens.dropped_count
            unknown += int(np.count_nonzero(segment_tokens.unknown)) + segment_tokens.dropped_count
            truncated |= segment_tokens.truncated
        series = self._get_text_series(model.name)
        series.texts.inc()
        series.words.inc(words)
        if unknown:
            series.unknown.inc(unknown)
        if truncated:
            series.truncated.inc()


def build_class_labels(classes: Sequence[str], use_class_names: bool) -> list[str]:
    """Return each class's metric label. Beyond `MAX_CLASS_SERIES`, ranges such as `#10-19` share one.

    Separate series for the most frequent classes would differ between workers and replicas.
    """
    size = math.ceil(len(classes) / MAX_CLASS_SERIES)
    if size == 1:
        return [name[:_LABEL_CHARS] if use_class_names else f"#{index}" for index, name in enumerate(classes)]
    starts = (index - index % size for index in range(len(classes)))
    return [f"#{start}-{min(start + size, len(classes)) - 1}" for start in starts]


class _PredictionSeries:
    """Series are created at 0: Prometheus sees no increase in a counter that first appears at 1."""

    def __init__(
        self,
        metrics: Metrics,
        use_class_names: bool,
        model: str,
        classes: tuple[str, ...],
        is_multi_label: bool,
    ) -> None:
        labels = build_class_labels(classes, use_class_names) + [NO_LABEL] * is_multi_label
        self.classes = [metrics.predictions.labels(model, label) for label in labels]
        self.confidence = metrics.confidence.labels(model)


class _TextSeries:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self.texts, self.truncated = metrics.texts.labels(model), metrics.truncated_texts.labels(model)
        self.words, self.unknown = metrics.words.labels(model), metrics.unknown_words.labels(model)
