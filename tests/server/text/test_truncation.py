"""Edited texts contain exactly the part of a text that the model read."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from tests.support.transformer_models import build_wordpiece_tokenizer
from whyserve_server.text.editing import EditableText
from whyserve_server.text.tokenizers.base import PaddingConfig, SubwordTokenizer
from whyserve_server.text.tokenizers.words import estimate_word_spans
from whyserve_server.text.truncation import TruncationProbe, WordLimit, get_token_ids

WORDS = ["good", "goodly", "films", "bad", "the", ",", "unlisted", "plots"]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=20).map(" ".join)
INNER_TOKENIZER = build_wordpiece_tokenizer()


@pytest.mark.parametrize("truncates_start", [False, True])
@given(texts=st.lists(TEXTS, min_size=1, max_size=2), seed=st.integers(0, 99))
def test_a_deletion_removes_the_ids_of_its_words_and_adds_none(truncates_start, texts, seed):
    tokenizer = SubwordTokenizer(INNER_TOKENIZER, 1, PaddingConfig(10, truncates_start=truncates_start))
    runner = SimpleNamespace(tokenizers=(tokenizer,), preprocessor=SimpleNamespace(tokenizers=(tokenizer,)))
    is_pair = len(texts) == 2
    capacities = tokenizer.compute_pair_capacities(*texts) if is_pair else [None]
    tokens = list(map(tokenizer.tokenize, texts, capacities, strict=True))
    editable = EditableText(tuple(texts) if is_pair else texts[0], runner, tokens, None)
    deleted = np.random.default_rng(seed).random((3, len(editable.spans))) < [[0], [0.3], [0.8]]
    ids = np.concatenate([get_token_ids(part) for part in tokens])
    word_indices = np.concatenate(
        [part.word_indices + side * editable.pair_start for side, part in enumerate(tokens)]
    )
    for mask, item in zip(deleted, editable.delete_words(deleted), strict=True):
        encoded = tokenizer.encode_pair(*item)[0] if is_pair else tokenizer.encode(item)
        assert encoded[~np.isin(encoded, [2, 3])].tolist() == ids[~mask[word_indices]].tolist()


def create_probe(length, truncates_start=False, *, decay=1.0, is_softmax=True, bias=0.0):
    """A model that reads `length` tokens. A comma is a token, and a word with a hyphen is two."""

    def compute_logit(text):
        tokens = text.replace("-", " ").replace(",", " , ").split()
        tokens = tokens[-length:] if truncates_start else tokens[:length]
        values = np.sin([sum(token.encode()) for token in tokens])
        weights = decay ** np.arange(len(tokens))[::-1]
        return bias + 3 * (values @ weights) / max(weights.sum(), 1)

    def predict_texts(texts):
        logits = np.array([[0, compute_logit(text)] for text in texts])
        probabilities = softmax(logits, axis=1) if is_softmax else expit(logits[:, 1:] * [-1, 1])
        return probabilities.astype(np.float32)

    return TruncationProbe(predict_texts, is_softmax)


@pytest.mark.parametrize("is_softmax", [False, True])
@pytest.mark.parametrize("truncates_start", [False, True])
@pytest.mark.parametrize("length", [5, 128, 512])
def test_the_limit_is_measured_from_predictions(length, truncates_start, is_softmax):
    probe = create_probe(length, truncates_start, is_softmax=is_softmax)
    assert probe.measure_limit() == WordLimit(length, truncates_start)


@pytest.mark.parametrize("decay", [1.0, 0.9, 0.5])
def test_averaging_and_forgetting_are_not_truncation(decay):
    assert create_probe(10**6, decay=decay).measure_limit() is None


@pytest.mark.parametrize(
    ("text", "truncates_start", "expected"),
    [
        ("one two three four", False, "one two three four"),
        ("one two three four five six seven", False, "one two three four five"),
        ("one two three four five six seven", True, "three four five six seven"),
        ("one-two three-four five six", False, "one-two three-four five"),
        ("one two three four, five six", False, "one two three four,"),
        ("one two three, four-five six", True, "three, four-five six"),
    ],
)
def test_the_range_follows_tokens_and_not_words(text, truncates_start, expected):
    probe, limit = create_probe(5, truncates_start), WordLimit(5, truncates_start)
    assert text[probe.measure_range(text, estimate_word_spans(text), limit)].strip() == expected


def test_a_saturated_sigmoid_falls_back_to_the_word_limit():
    text, probe = "one two three four five six", create_probe(5, is_softmax=False, bias=40)
    assert text[
        probe.measure_range(text, estimate_word_spans(text), WordLimit(5, False))
    ] == text.removesuffix(" six")
