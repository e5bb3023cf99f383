"""Runs an extracted text CNN and explains its prediction by LRP."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numba import njit

from whyserve_explainers import kernel_cache
from whyserve_explainers.local.explanation import Explanation, Tokens
from whyserve_explainers.local.lrp import head
from whyserve_explainers.local.lrp.ablation import mark_sets
from whyserve_explainers.local.lrp.convolution import Branch, Convolution, convolve_and_pool
from whyserve_explainers.local.lrp.head import Ratio
from whyserve_explainers.local.lrp.ngrams import group_filters, rank_ngrams
from whyserve_explainers.local.lrp.post_pooling import PostPoolingStep, compute_features, pack_steps
from whyserve_explainers.local.lrp.word_scores import compute_window_relevance, distribute_to_words
from whyserve_explainers.network.decision import Decision
from whyserve_explainers.network.dense import Dense

Arrays = tuple[np.ndarray, ...]


class ForwardPass(NamedTuple):
    """A forward pass's probabilities, and the intermediate values that LRP reads."""

    rows: np.ndarray
    extra_rows: np.ndarray
    pooled: np.ndarray
    starts: np.ndarray
    trace: np.ndarray
    probabilities: np.ndarray


class LrpOptions(NamedTuple):
    ratio: Ratio = Ratio.ABSOLUTE
    epsilon: float = 0.0
    greedy: bool = False
    even_word_split: bool = False


class TextCnn:
    """The last dense layer outputs logits, which `output_activation` converts to probabilities.

    A single sigmoid output is reported as two classes. Thread-safe.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        dense_layers: Sequence[Dense],
        output_activation: Literal["softmax", "sigmoid"],
        post_pooling: Sequence[PostPoolingStep] = (),
        pad_id: int = 0,
    ) -> None:
        self.convolution = convolution = Convolution(branches)
        widths = np.repeat(convolution.layout["width"], convolution.layout["filters"])
        post_pooling_steps = pack_steps(post_pooling)
        self._is_softmax = output_activation == "softmax"
        self._output_count = dense_layers[-1].weights.shape[1]
        self._is_binary = self._output_count == 1
        # Numba unboxes plain tuples several times faster than named tuples, and call overhead dominates.
        self._network = (
            convolution.table,
            convolution.layout,
            convolution.terms,
            post_pooling_steps,
            *head.pack_layers(dense_layers),
        )
        self._per_filter = (
            widths,
            compute_features(np.zeros(len(widths), np.float32), post_pooling_steps),
            self.predict(np.full(2 * widths.max(), pad_id, np.int32)).pooled[0],
            np.ascontiguousarray(dense_layers[0].weights, np.float32),
        )

    @staticmethod
    def is_kernel_cache_missing() -> bool:
        return kernel_cache.is_uncached(_run_lrp_kernel)

    def predict(self, ids: np.ndarray) -> ForwardPass:
        """Run `ids`: int32 [at least `convolution.min_input_length`], each below `convolution.id_count`."""
        rows = self.convolution.look_up_rows(ids)
        return ForwardPass(*rows, *_run_forward_kernel(*rows, self._network, self._is_softmax))

    def get_logits(self, forward: ForwardPass) -> np.ndarray:
        return forward.trace[0, -1, : self._output_count]

    def explain(
        self,
        tokens: Tokens,
        forward: ForwardPass,
        decision: Decision,
        target: int,
        options: LrpOptions,
        *,
        with_sets: bool = True,
    ) -> Explanation:
        """Explain class `target` from `forward`, the result of `predict(tokens.ids)`.

        `with_sets` is valid only if `target` is the class of `decision`.
        """
        output, side, logit_threshold = decision.output, 0, 0.0
        if decision.threshold is not None:
            output = 0 if self._is_binary else output
            side, logit_threshold = (
                (1 if decision.is_on else -1),
                math.log(decision.threshold / (1 - decision.threshold)),
            )
        text = tokens.spans, tokens.word_indices, tokens.first_index
        query = target, with_sets, output, side, logit_threshold, self._is_softmax
        option_values = (int(options.ratio), *options[1:])
        return Explanation(
            *_run_lrp_kernel(text, forward[:-1], self._network, self._per_filter, query, option_values)
        )


@njit(cache=True, nogil=True)
def _run_forward_kernel(
    rows: np.ndarray,
    extra_rows: np.ndarray,
    network: Arrays,
    is_softmax: bool,
) -> Arrays:
    table, layout, terms, post_pooling_steps, layers, parameters = network
    pooled, starts = convolve_and_pool(rows, table, extra_rows, layout, terms)
    trace = head.run_forward(compute_features(pooled[0], post_pooling_steps), layers, parameters)
    return pooled, starts, trace, _compute_probabilities(trace[0, -1, : layers[-1].units], is_softmax)


@njit(cache=True)
def _compute_probabilities(logits: np.ndarray, is_softmax: bool) -> np.ndarray:
    probabilities = np.empty(max(len(logits), 2), np.float32)
    max_logit, total = logits[0], np.float32(0)
    for logit in logits:
        max_logit = max(max_logit, logit)
    for output, logit in enumerate(logits):
        probabilities[output] = math.exp(logit - max_logit) if is_softmax else 1 / (1 + math.exp(-logit))
        total += probabilities[output]
    if len(logits) == 1:
        probabilities[0], probabilities[1] = 1 - probabilities[0], probabilities[0]
    elif is_softmax:
        for output in range(len(logits)):
            probabilities[output] /= total
    return probabilities


# Releasing the GIL lets batches run in parallel without starving the admission control thread.
@njit(cache=True, nogil=True)
def _run_lrp_kernel(
    text: tuple[np.ndarray, np.ndarray, int],
    forward: Arrays,
    network: Arrays,
    filters: Arrays,
    query: tuple[int, bool, int, int, float, bool],
    options: tuple[int, float, bool, bool],
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, float, bool, bool, np.ndarray, int]:
    spans, word_indices, first_index = text
    rows, extra_rows, pooled, starts, trace = forward
    table, layout, terms, post_pooling_steps, layers, parameters = network
    widths, ablated_features, empty_pooled, first_weights = filters
    target, with_sets, output, side, logit_threshold, is_softmax = query
    ratio, epsilon, greedy, even_word_split = options
    mutually_exclusive = side == 0
    groups, ranges = group_filters(pooled[0], starts[0], widths, first_index, word_indices)
    per_filter = head.propagate_relevance(trace, layers, parameters, ratio, epsilon)
    ngrams, contributions, words = rank_ngrams(per_filter, groups, ranges, spans, target, mutually_exclusive)
    if not even_word_split:
        credits = compute_window_relevance(
            pooled, empty_pooled, post_pooling_steps, trace, layers, parameters, target, mutually_exclusive
        )
        words = distribute_to_words(
            credits, starts, rows, first_index, word_indices, len(spans), table, extra_rows, layout, terms
        )
    size, total, is_smallest = -1, 0.0, False
    baseline, supporting_count = np.empty(0, np.float32), 0
    if with_sets:
        size, is_smallest, supporting_count, logits = mark_sets(
            ngrams,
            groups,
            trace,
            ablated_features,
            first_weights,
            layers,
            parameters,
            output,
            side,
            logit_threshold,
            greedy,
        )
        if size == 0:
            baseline = _compute_probabilities(logits, is_softmax)
    for rank, ngram in enumerate(ngrams):
        total += contributions[rank, target] if ngram.sufficient else 0.0
    return (
        ngrams,
        contributions,
        words,
        size,
        total,
        size >= 0 and not greedy,
        is_smallest,
        baseline,
        supporting_count,
    )
