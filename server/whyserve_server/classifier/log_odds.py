"""A class's log-odds and their gradient. Unlike its probability, they do not saturate."""

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.scoring import Scoring
from whyserve_server.graph.elementwise import skip_reshapes
from whyserve_server.graph.inlined import InlinedGraph

_EPSILON = 1e-30


class LogitReader:
    """Computes logits from `top`: the input of a final softmax or sigmoid, or else the model's output."""

    def __init__(self, graph: InlinedGraph, scoring: Scoring) -> None:
        last, self._scoring = skip_reshapes(graph, graph.output), scoring
        self.has_logits = scoring.activation == "logits" or last.op.type in ("Softmax", "Sigmoid")
        self.top = last.op.inputs[0] if scoring.activation != "logits" and self.has_logits else graph.output

    def read_logits(self, top: tf.Tensor) -> tf.Tensor:
        """Return [rows, outputs], from `top` or from a copy of it in another graph."""
        return self.read_logits_and_derivatives(top)[0]

    def read_logits_and_derivatives(self, top: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | float]:
        scoring = self._scoring
        values = tf.reshape(tf.cast(top, tf.float32), [-1, scoring.output_count])
        if self.has_logits:
            return values, 1.0
        probabilities = values / scoring.scale
        complement = 1.0 if scoring.kind == "softmax" else tf.maximum(1 - probabilities, 1e-7)
        return tf.math.log(probabilities / complement + _EPSILON), 1 / (values * complement + _EPSILON)


def compute_class_log_odds(
    values: np.ndarray, scoring: Scoring, target_class: int, *, are_logits: bool
) -> np.ndarray:
    """Convert logits or raw probabilities [rows, outputs] to [rows].

    A probability that was rounded to 0 counts as half of the smallest positive one. With a fixed epsilon,
    the last rounding step of a quantized output would outweigh every other change.
    """
    values, column = values.astype(np.float64), 0 if scoring.kind == "binary" else target_class
    target, others = values[:, column], np.delete(values, column, 1)
    if are_logits:
        log_odds = target - np.logaddexp.reduce(others, axis=1) if scoring.kind == "softmax" else target
    else:
        odds = np.stack([target, others.sum(axis=1) if scoring.kind == "softmax" else scoring.scale - target])
        odds = np.maximum(odds, odds[odds > 0].min(initial=scoring.scale) / 2)
        log_odds = np.log(odds[0] / odds[1])
    return -log_odds if scoring.kind == "binary" and target_class == 0 else log_odds


def build_log_odds_gradient(
    graph: InlinedGraph, scoring: Scoring, target: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a tensor near the output, and the gradient of each row's log-odds with respect to it.

    `target` is [rows] or [1] class indices, with a trailing axis of 1 for a binary model. A negative index
    selects the predicted class. The model's graph must be the default graph.
    """
    reader = LogitReader(graph, scoring)
    top, (logits, derivatives) = reader.top, reader.read_logits_and_derivatives(reader.top)
    if scoring.kind == "binary":
        is_positive = tf.sigmoid(logits) > scoring.threshold
        seed = tf.where(tf.where(target < 0, is_positive, target > 0), 1.0, -1.0)
    else:
        seed = tf.one_hot(tf.where(target < 0, tf.argmax(logits, 1, tf.int32), target), scoring.output_count)
        if scoring.kind == "softmax":
            seed -= tf.nn.softmax(logits - seed / _EPSILON)
    return top, tf.reshape(tf.cast(seed * derivatives, top.dtype), tf.shape(top))
