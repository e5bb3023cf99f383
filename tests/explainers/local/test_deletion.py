"""The deletion method on models with known attributions."""

import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from whyserve_explainers.local.deletion import explain_by_deletion
from whyserve_explainers.local.perturbation import PerturbationRunner
from whyserve_explainers.local.word_effects import WordEffects
from whyserve_explainers.network.decision import Decision


def explain_model(compute_masked_logits, count, **limits):
    def predict_masks(deleted):
        positive = expit(compute_masked_logits(~deleted))
        return np.stack([1 - positive, positive], axis=1)

    perturbations = PerturbationRunner(predict_masks, count, **{"budget": 1000} | limits)
    effects = WordEffects(perturbations, np.arange(count), mutually_exclusive=True)
    decided = int(effects.probabilities.argmax())
    spans = np.stack([np.arange(count), np.arange(count) + 1], axis=1)
    return (
        explain_by_deletion(
            perturbations, spans, effects.estimate_effects(decided), Decision(decided), decided
        ),
        perturbations,
        decided,
    )


def get_marked_words(explanation, flag):
    return {tuple(range(ngram["start"], ngram["end"])) for ngram in explanation.ngrams if ngram[flag]}


@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), count=st.integers(0, 40))
def test_an_additive_model_is_explained_exactly(seed, count):
    random = np.random.default_rng(seed)
    weights, bias = random.normal(size=count) / 2, random.normal()
    explanation, _, decided = explain_model(lambda keep_mask: keep_mask @ weights + bias, count)
    weights, bias = (weights, bias) if decided else (-weights, -bias)
    assert explanation.word_relevance == pytest.approx(weights, abs=1e-4)
    totals = bias + weights[weights < 0].sum() + np.cumsum([0, *-np.sort(-weights[weights > 0])])
    assert explanation.sufficient_size == np.argmax(totals > 0)
    singles = {words for words in get_marked_words(explanation, "necessary") if len(words) == 1}
    assert singles == {(word,) for word in np.flatnonzero(weights > weights.sum() + bias)}


@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), count=st.integers(1, 25), budget=st.sampled_from([6, 15, 60, 1000]))
def test_sets_hold_for_any_model_and_budget(seed, count, budget):
    random = np.random.default_rng(seed)
    first, second = random.normal(size=(count, 6)), random.normal(size=6)

    def compute_logit(keep_mask):
        return np.tanh(keep_mask @ first + 0.3) @ second

    explanation, perturbations, decided = explain_model(compute_logit, count, budget=budget)

    def is_decision_preserved(deleted):
        return (compute_logit(~np.isin(np.arange(count), list(deleted))) > 0) == decided

    assert perturbations.forward_pass_count <= budget
    assert not any(is_decision_preserved(words) for words in get_marked_words(explanation, "necessary"))
    members = {word for (word,) in get_marked_words(explanation, "sufficient")}
    others = set(np.flatnonzero(explanation.word_relevance > 0)) - members
    assert is_decision_preserved(others) if explanation.sufficient_size >= 0 else perturbations.cut_short
    assert (
        not any(is_decision_preserved(others | {word}) for word in members)
        if explanation.is_minimal
        else perturbations.cut_short
    )


def test_redundant_words_are_necessary_as_a_phrase():
    explanation, _, _ = explain_model(lambda keep_mask: 6.0 * keep_mask[:, :2].any(axis=1) - 2, 8)
    assert get_marked_words(explanation, "necessary") == {(0, 1)}
    assert explanation.sufficient_size == 1


def test_a_saturated_model_still_ranks_its_words():
    weights = np.zeros(60)
    weights[50:] = 2
    explanation, _, _ = explain_model(lambda keep_mask: np.minimum(keep_mask @ weights, 4) - 1, 60)
    assert set(np.flatnonzero(explanation.word_relevance > 0)) == set(range(50, 60))


def test_a_long_text_is_searched_coarse_to_fine():
    weights = np.zeros(3000)
    weights[[17, 1500, 2999]] = 3, 2, -1
    explanation, perturbations, _ = explain_model(lambda keep_mask: keep_mask @ weights - 1.5, 3000)
    assert list(np.argsort(-explanation.word_relevance)[:2]) == [17, 1500]
    assert get_marked_words(explanation, "sufficient") == {(17,)}
    assert perturbations.forward_pass_count < 500


def test_a_deadline_too_near_for_a_batch_leaves_the_prediction():
    explanation, perturbations, _ = explain_model(
        lambda keep_mask: keep_mask.sum(axis=1) - 9.5, 20, deadline=time.monotonic(), seconds_per_row=0.001
    )
    assert (perturbations.forward_pass_count, perturbations.cut_short, explanation.sufficient_size) == (
        2,
        True,
        -1,
    )
    assert perturbations.out_of_time


def test_a_stale_speed_estimate_does_not_shorten_later_searches():
    explanation, perturbations, _ = explain_model(
        lambda keep_mask: keep_mask.sum(axis=1) - 9.5,
        20,
        deadline=time.monotonic() + 600,
        seconds_per_row=1e6,
    )
    assert perturbations.seconds_per_row < 1
    assert explanation.sufficient_size == 10


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), count=st.integers(2, 700), budget=st.sampled_from([6, 30, 1000]))
def test_block_effects_are_never_reported_as_word_scores(seed, count, budget):
    weights = np.random.default_rng(seed).normal(size=count) / count**0.5
    explanation, _, decided = explain_model(lambda keep_mask: keep_mask @ weights, count, budget=budget)
    measured = np.flatnonzero(~np.isnan(explanation.word_relevance))
    assert explanation.word_relevance[measured] == pytest.approx(
        weights[measured] * (2 * decided - 1), abs=1e-3
    )
    assert {start for start, end in explanation.ngrams[["start", "end"]] if end == start + 1} == set(measured)
