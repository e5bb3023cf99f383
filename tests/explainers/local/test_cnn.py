"""Random text CNNs against a reference implementation of the paper."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import text_reference as slow
from whyserve_explainers.local.explanation import Tokens
from whyserve_explainers.local.lrp import convolution
from whyserve_explainers.local.lrp.cnn import LrpOptions, TextCnn
from whyserve_explainers.local.lrp.convolution import Branch
from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.decision import Decision
from whyserve_explainers.network.dense import Dense

RELU = Activation(ActivationType.RELU)


def create_tokens(words, length):
    ids = np.array([*words, *[0] * (length - len(words))], np.int32)
    indices = np.arange(len(words), dtype=np.int32)
    return Tokens(ids, 0, indices, np.stack([indices, indices + 1], axis=1), indices < 0, False, 0)


def create_cnn_and_reference(seed, widths, hidden, classes):
    random = np.random.default_rng(seed)

    def draw_weights(*shape):
        return random.normal(size=shape).astype(np.float32)

    parts = [(draw_weights(9, 4), draw_weights(width, 4, 3), draw_weights(3)) for width in widths]
    sizes = [3 * len(widths), *hidden, classes]
    dense = [(draw_weights(a, b), draw_weights(b)) for a, b in pairwise(sizes)]
    fast = TextCnn(
        [Branch(*part, RELU) for part in parts],
        [*(Dense(*layer, RELU) for layer in dense[:-1]), Dense(*dense[-1])],
        "softmax",
    )
    head = [slow.Layer(*layer, "linear" if layer is dense[-1] else "relu") for layer in dense]
    return fast, slow.Network([slow.Branch(*(array.astype(float) for array in part)) for part in parts], head)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    widths=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    hidden=st.lists(st.integers(2, 9), max_size=2),
    classes=st.integers(2, 5),
    words=st.lists(st.integers(1, 8), max_size=8),
)
def test_values_and_sets_are_the_papers(seed, widths, hidden, classes, words):
    cnn, network = create_cnn_and_reference(seed, widths, hidden, classes)
    tokens = create_tokens(words, 8)
    expected = slow.Explanation(
        network, list(tokens.ids), [*map(tuple, tokens.spans.tolist()), *[None] * (8 - len(words))]
    )
    # An n-gram that adds equally to every class is positive or not by rounding alone.
    assume(
        all(
            abs(expected.relevance[key]) > 1e-5
            for key, contributions in expected.contributions.items()
            if contributions.any()
        )
    )
    forward = cnn.predict(tokens.ids)
    assert forward.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    explanation = cnn.explain(tokens, forward, Decision(expected.predicted), expected.predicted, LrpOptions())
    keys = [
        slow.PADDING if ngram["padding"] else (ngram["start"], ngram["end"]) for ngram in explanation.ngrams
    ]
    assert set(keys) == set(expected.filters)
    for key, contributions in zip(keys, explanation.contributions, strict=True):
        assert contributions == pytest.approx(expected.contributions[key], abs=1e-4)
    assert {
        key for key, ngram in zip(keys, explanation.ngrams, strict=True) if ngram["necessary"]
    } == expected.find_necessary_ngrams()
    assert {
        key for key, ngram in zip(keys, explanation.ngrams, strict=True) if ngram["sufficient"]
    } in expected.find_smallest_sets()
    if explanation.sufficient_size == 0:
        pooled = expected.pooled.copy()
        for span in expected.positive:
            pooled[expected.filters[span]] = 0
        assert explanation.baseline_probabilities == pytest.approx(
            slow.compute_probabilities(network, pooled), abs=1e-4
        )


def test_ids_beyond_the_table_give_the_same_explanation(monkeypatch):
    whole, _ = create_cnn_and_reference(3, [1, 3], [5], 3)
    monkeypatch.setattr(convolution, "MAX_TABLE_BYTES", 4 * 12 * 4)
    partial, _ = create_cnn_and_reference(3, [1, 3], [5], 3)
    assert len(partial.convolution.table) == 4
    tokens = create_tokens([8, 2, 7, 8, 1, 5], 8)
    actual, expected = (
        cnn.explain(tokens, cnn.predict(tokens.ids), Decision(0), 0, LrpOptions()) for cnn in (partial, whole)
    )
    assert actual.contributions == pytest.approx(expected.contributions, abs=1e-5)
    assert actual.word_relevance == pytest.approx(expected.word_relevance, abs=1e-5)


def test_words_share_a_filter_as_shapley_values_share_a_maximum():
    # One filter that reads 5, 3 and 0 from the three words; the log-odds are twice its maximum.
    branch = Branch(
        np.array([[0], [5], [3], [0]], np.float32), np.ones((1, 1, 1), np.float32), np.zeros(1), RELU
    )
    cnn = TextCnn([branch], [Dense(np.array([[-1.0, 1.0]]), np.zeros(2))], "softmax")
    tokens = create_tokens([2, 1, 3], 5)
    words = cnn.explain(tokens, cnn.predict(tokens.ids), Decision(1), 1, LrpOptions()).word_relevance
    assert words == pytest.approx([2 * 3 / 2, 2 * (5 - 3 / 2), 0], abs=1e-4)
