"""The guided method's sets hold however good or bad the first scores are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from whyserve_explainers.local.guided import compute_ranking_agreement, explain_guided
from whyserve_explainers.local.perturbation import PerturbationRunner
from whyserve_explainers.network.decision import Decision


def explain_model(compute_masked_logits, scores, budget=1000):
    count = len(scores)
    perturbations = PerturbationRunner(
        lambda deleted: softmax(compute_masked_logits(~deleted), axis=1), count, budget=budget
    )
    whole = softmax(compute_masked_logits(np.ones((1, count), bool))[0])
    decided = int(whole.argmax())
    spans = np.stack([np.arange(count), np.arange(count) + 1], axis=1)
    return (
        explain_guided(perturbations, spans, scores, whole, Decision(decided), decided),
        perturbations,
        decided,
    )


@settings(max_examples=80)
@given(seed=st.integers(0, 10**6), count=st.integers(1, 200), budget=st.sampled_from([6, 15, 1000]))
def test_what_is_marked_holds_for_any_model_scores_and_budget(seed, count, budget):
    random = np.random.default_rng(seed)
    first, second = random.normal(size=(count, 6)) / count**0.5, random.normal(size=(6, 3))

    def compute_logits(keep_mask):
        return np.tanh(keep_mask @ first + 0.3) @ second

    explanation, perturbations, decided = explain_model(compute_logits, random.normal(size=count), budget)

    def is_decision_preserved(deleted):
        return compute_logits(~np.isin(np.arange(count), list(deleted))).argmax() == decided

    members = set(explanation.ngrams["start"][explanation.ngrams["sufficient"]])
    others = set(np.flatnonzero(explanation.word_relevance > 0)) - members
    assert perturbations.forward_pass_count <= min(budget, 45)
    assert is_decision_preserved(others)
    assert not (explanation.is_minimal and any(is_decision_preserved(others | {word}) for word in members))
    assert not any(
        is_decision_preserved([word]) for word in explanation.ngrams["start"][explanation.ngrams["necessary"]]
    )


def test_deletions_correct_the_order_of_the_top_words():
    weights = np.array([1, 5, 0.5, 0.1, -2, 0.1, 0.1, 0.1])
    first_guess = weights * [3, 0.4, 1, 1, 1, 1, 1, 1]
    explanation, _, _ = explain_model(
        lambda keep_mask: np.stack([0 * keep_mask[:, 0] + 2.0, keep_mask @ weights], 1), first_guess
    )
    assert explanation.ngrams[0][["start", "sufficient", "necessary"]].item() == (1, True, True)
    assert explanation.contributions[:, 0] == pytest.approx(-explanation.contributions[:, 1])


@pytest.mark.parametrize(("sign", "expected"), [(1, 1), (0, 0), (-1, -1)])
def test_agreement_with_deletion(sign, expected):
    weights = np.array([[0, 0, 0], [1, -2, 0.5]]).T
    perturbations = PerturbationRunner(lambda deleted: softmax(~deleted @ weights, axis=1), 3, budget=9)
    assert compute_ranking_agreement([(perturbations, sign * weights[:, 1], 1, True)]) == pytest.approx(
        expected
    )
