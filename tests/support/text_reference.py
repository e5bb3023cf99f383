"""The text paper's method, slowly and in float64, sharing no code with the product."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

PADDING = None  # The span of a window that holds no word.

ACTIVATIONS = {
    "linear": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "elu": lambda z: np.where(z > 0, z, np.expm1(z)),
    "swish": lambda z: z / (1 + np.exp(-z)),
    "gelu": lambda z: z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class BatchNorm:
    gamma: np.ndarray
    beta: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @property
    def scale(self):
        return self.gamma / np.sqrt(self.variance + 1e-3)

    def __call__(self, values):
        return (values - self.mean) * self.scale + self.beta


@dataclass(frozen=True)
class Branch:
    embedding: np.ndarray  # (tokens, dimensions)
    kernel: np.ndarray  # (width, dimensions, filters)
    bias: np.ndarray
    activation: str = "relu"
    padding: str = "valid"
    norm_before: BatchNorm | None = None
    norm_after: BatchNorm | None = None


@dataclass(frozen=True)
class Layer:
    weights: np.ndarray  # (inputs, units)
    bias: np.ndarray
    activation: str = "linear"


@dataclass(frozen=True)
class Network:
    """The last layer is linear; `scores` says what is made of its output."""

    branches: list[Branch]
    head: list[Layer]
    scores: str = "softmax"  # Or "logits", or "sigmoid".
    pooled_norm: BatchNorm | None = None
    threshold: float = 0.5

    @property
    def outputs(self):
        return len(self.head[-1].bias)

    @property
    def is_multi_label(self):
        return self.scores == "sigmoid" and self.outputs > 1


def pool_filters(network, ids, spans):
    """Each filter's best value and the span under its best window. `spans[i]` is None at padding."""
    values, window_spans = [], []
    for branch in network.branches:
        width = len(branch.kernel)
        if branch.padding == "same":
            starts = [position - (width - 1) // 2 for position in range(len(ids))]
        else:
            starts = list(range(len(ids) - width + 1))
        windows = [
            [position for position in range(start, start + width) if 0 <= position < len(ids)]
            for start in starts
        ]
        maps = np.array(
            [
                branch.bias
                + sum(
                    branch.embedding[ids[position]] @ branch.kernel[position - start] for position in window
                )
                for start, window in zip(starts, windows, strict=True)
            ]
        )
        if branch.norm_before:
            maps = branch.norm_before(maps)
        maps = ACTIVATIONS[branch.activation](maps)
        if branch.norm_after:
            maps = branch.norm_after(maps)
        for column in maps.T:
            words = [spans[position] for position in windows[column.argmax()] if spans[position] is not None]
            values.append(column.max())
            window_spans.append((words[0][0], words[-1][1]) if words else PADDING)
    return np.array(values), window_spans


def get_dense_layers(network):
    """The head, with a BatchNorm after the pooling counted as part of the first layer."""
    first, norm = network.head[0], network.pooled_norm
    if norm:
        first = Layer(
            norm.scale[:, None] * first.weights, norm(0.0) @ first.weights + first.bias, first.activation
        )
    return [first, *network.head[1:]]


def compute_probabilities(network, pooled):
    values = network.pooled_norm(pooled) if network.pooled_norm else pooled
    for layer in network.head:
        values = ACTIVATIONS[layer.activation](values @ layer.weights + layer.bias)
    if network.scores != "sigmoid":
        powers = np.exp(values - values.max())
        return powers / powers.sum()
    on = ACTIVATIONS["sigmoid"](values)
    return on if network.is_multi_label else np.array([1 - on[0], on[0]])


def compute_filter_contributions(network, pooled, ratio, epsilon):
    """Eq. 6 with the ratios of Eq. 8, 4 or 5, every class starting at 1: (filters, classes)."""
    result, values = np.eye(len(pooled)), pooled
    for layer in get_dense_layers(network):
        products = values[:, None] * layer.weights
        pre_activations = products.sum(axis=0) + layer.bias
        denominators = {
            "absolute": np.abs(products).sum(axis=0),
            "zero": pre_activations,
            "epsilon": pre_activations + np.where(pre_activations >= 0, epsilon, -epsilon),
        }[ratio]
        result = result @ np.divide(
            products, denominators, out=np.zeros_like(products), where=denominators != 0
        )
        values = ACTIVATIONS[layer.activation](pre_activations)
    return np.hstack([-result, result]) if network.outputs == 1 else result


class Explanation:
    """Everything that the paper says about one text. N-grams are keyed by their spans."""

    def __init__(self, network, ids, spans, *, ratio="absolute", epsilon=0.01, target=None):
        self.network = network
        self.pooled, window_spans = pool_filters(network, ids, spans)
        self.probabilities = compute_probabilities(network, self.pooled)
        if network.outputs == 1:
            self.predicted = int(self.probabilities[1] > network.threshold)
        else:
            self.predicted = int(self.probabilities.argmax())
        self.target = self.predicted if target is None else target
        self.decision = self.predict_without([])

        filters = {
            span: [i for i, window_span in enumerate(window_spans) if window_span == span]
            for span in window_spans
        }
        self.filters = {
            span: filter_indices
            for span, filter_indices in filters.items()
            if self.pooled[filter_indices].any()
        }
        by_filter = compute_filter_contributions(network, self.pooled, ratio, epsilon)
        self.contributions = {
            span: by_filter[filter_indices].sum(axis=0) for span, filter_indices in self.filters.items()
        }
        self.relevance = {span: self._compute_relevance(row) for span, row in self.contributions.items()}
        self.positive = [span for span, value in self.relevance.items() if value > 0]

    def _compute_relevance(self, row):
        if self.network.scores == "sigmoid":
            return row[self.target]
        return row[self.target] - np.delete(row, self.target).mean()  # Eq. 11

    def predict_without(self, ngrams):
        pooled = self.pooled.copy()
        for span in ngrams:
            pooled[self.filters[span]] = 0
        scores = compute_probabilities(self.network, pooled)
        if self.network.is_multi_label:
            return bool(scores[self.target] > self.network.threshold)
        if self.network.outputs == 1:
            return int(scores[1] > self.network.threshold)
        return int(scores.argmax())

    def is_sufficient(self, kept_spans):
        return (
            self.predict_without([span for span in self.positive if span not in kept_spans]) == self.decision
        )

    def find_necessary_ngrams(self):
        return {span for span in self.positive if self.predict_without([span]) != self.decision}

    def find_greedy_set(self):
        kept_spans = sorted(self.positive, key=self.relevance.get)
        while kept_spans and self.is_sufficient(kept_spans[1:]):
            kept_spans = kept_spans[1:]
        return set(kept_spans)

    def find_smallest_sets(self):
        """All sufficient sets of the least size, by trying every subset."""
        for size in range(len(self.positive) + 1):
            sets = [set(kept_spans) for kept_spans in itertools.combinations(self.positive, size)]
            if sufficient_sets := [kept_spans for kept_spans in sets if self.is_sufficient(kept_spans)]:
                return sufficient_sets
        raise AssertionError("keeping every n-gram is always sufficient")
