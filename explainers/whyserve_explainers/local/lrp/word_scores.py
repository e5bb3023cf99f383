"""Estimates the occlusion effect of each word in a text CNN, without further forward passes.

An even split of n-gram relevance scores `the` as high as `worst`, and ignores a word that would replace the
best one after a deletion. Here each filter's increase over its value on an empty text is split between its
top two windows by the Shapley values of a maximum, and within a window by each word's filter response.
"""

import numpy as np
from numba import njit

from whyserve_explainers.local.lrp.convolution import SCALE
from whyserve_explainers.local.lrp.post_pooling import compute_features
from whyserve_explainers.network.activations import activate_scalar

_STEP = 1e-4


@njit(cache=True)
def compute_window_relevance(
    pooled: np.ndarray,
    empty_pooled: np.ndarray,
    post_pooling_steps: np.ndarray,
    trace: np.ndarray,
    layers: np.ndarray,
    parameters: np.ndarray,
    target: int,
    mutually_exclusive: bool,
) -> np.ndarray:
    """Return the log-odds attributed to each filter's best and second-best window, [2, filters]."""
    gradients = _compute_log_odds_gradients(trace, layers, parameters, target, mutually_exclusive)
    window_relevance = np.empty(pooled.shape, np.float32)
    for rank in range(2):
        for f, floor in enumerate(empty_pooled):
            window_relevance[rank, f] = max(pooled[rank, f], floor)
    empty = compute_features(empty_pooled, post_pooling_steps)
    best, second = (
        compute_features(window_relevance[0], post_pooling_steps),
        compute_features(window_relevance[1], post_pooling_steps),
    )
    for f, gradient in enumerate(gradients):
        window_relevance[1, f] = gradient * (second[f] - empty[f]) / 2
        window_relevance[0, f] = gradient * (best[f] - second[f]) + window_relevance[1, f]
    return window_relevance


@njit(cache=True, fastmath=True)
def _compute_log_odds_gradients(
    trace: np.ndarray, layers: np.ndarray, parameters: np.ndarray, target: int, mutually_exclusive: bool
) -> np.ndarray:
    """Return the gradient of the target's log-odds with respect to the features."""
    logits = trace[0, -1, : layers[-1].units]
    upper_gradients = np.zeros(len(logits), np.float32)
    if mutually_exclusive:
        max_other_logit = np.float32(-3e38)
        for output, logit in enumerate(logits):
            max_other_logit = max(max_other_logit, logit) if output != target else max_other_logit
        other_total = np.float32(0)
        for output, logit in enumerate(logits):
            upper_gradients[output] = np.exp(logit - max_other_logit) if output != target else 0
            other_total += upper_gradients[output]
        for output in range(len(logits)):
            # The largest other logit contributes 1 to the total, if there is another class.
            upper_gradients[output] /= -max(other_total, np.float32(1))
    if len(logits) == 1:
        upper_gradients[0] = 1 if target else -1
    else:
        upper_gradients[target] = 1
    for level in range(len(layers) - 1, -1, -1):
        layer = layers[level]
        lower_gradients = np.zeros(layer.inputs, np.float32)
        for unit in range(layer.units):
            total = np.float64(trace[0, level + 1, unit])
            difference = activate_scalar(layer.function, layer.alpha, total + _STEP)
            difference -= activate_scalar(layer.function, layer.alpha, total - _STEP)
            gradient = np.float32(upper_gradients[unit] * difference / (2 * _STEP))
            if gradient != 0:
                row = np.uint64(layer.weights + unit * layer.inputs)
                for i in range(np.uint64(layer.inputs)):
                    lower_gradients[i] += gradient * parameters[row + i]
        upper_gradients = lower_gradients
    return upper_gradients


@njit(cache=True, fastmath=True)
def distribute_to_words(
    window_relevance: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    first_index: int,
    word_indices: np.ndarray,
    word_count: int,
    table: np.ndarray,
    extra_rows: np.ndarray,
    layout: np.ndarray,
    terms: np.ndarray,
) -> np.ndarray:
    """Return scores [words]. `window_relevance` and `starts` are [2, filters], for the top two windows."""
    scores, weights = np.zeros(word_count, np.float32), np.empty(len(rows), np.float32)
    for branch in layout:
        for filter_index in range(branch.filters):
            f = branch.first_filter + filter_index
            for rank in range(2):
                if window_relevance[rank, f] == 0:
                    continue
                start = starts[rank, f]
                low, high = (
                    max(start, first_index),
                    min(start + branch.width, first_index + len(word_indices)),
                )
                total = np.float32(0)
                for position in range(low, high):
                    row, column = (
                        rows[position],
                        branch.first_column + (position - start) * branch.filters + filter_index,
                    )
                    response = (
                        table[row, column] if row < len(table) else extra_rows[row - len(table), column]
                    )
                    response = max(response if terms[SCALE, f] > 0 else -response, np.float32(0))
                    weights[position] = response * response + np.float32(1e-9)
                    total += weights[position]
                for position in range(low, high):
                    scores[word_indices[position - first_index]] += (
                        window_relevance[rank, f] * weights[position] / total
                    )
    return scores
