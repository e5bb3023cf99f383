"""Head refits, their evaluation, and the detection of planted triggers, on synthetic data."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from whyserve_explainers.features.phrases import Phrase
from whyserve_explainers.findings.texts.insertion import Predictions
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.repair.evaluation import evaluate_repair
from whyserve_explainers.repair.examples import Examples, Group
from whyserve_explainers.repair.head import Candidate, HeadFitter
from whyserve_explainers.repair.search import search_repair
from whyserve_explainers.repair.triggers import select_planted

WIDTH = 20
SHORTCUT_HEAD = Dense(np.outer(np.eye(WIDTH)[1], [-1.0, 1.0]), np.zeros(2))


def generate_examples(count, minority_rate, signal, seed=0):
    """Feature 0 is the object, with the strength `signal`, and feature 1 is the context."""
    random = np.random.default_rng(seed)
    labels, is_minority = np.arange(count) % 2, np.arange(count) < minority_rate * count
    features = random.normal(size=(count, WIDTH))
    features[:, 0] += signal * (2 * labels - 1)
    features[:, 1] += 4 * (2 * (labels ^ is_minority) - 1)
    groups = [
        Group(f"{label} {kind}", kind, (labels == label) & mask)
        for label in (0, 1)
        for kind, mask in (("majority", ~is_minority), ("minority", is_minority))
    ]
    return Examples(labels, np.arange(count), SHORTCUT_HEAD(features), groups), features


def run_search(examples, features, holdout, is_test_split=False):
    fitter = HeadFitter(examples, features, SHORTCUT_HEAD, np.arange(2))
    return search_repair(examples, fitter, {}, holdout, np.random.default_rng(0), is_test_split=is_test_split)


def test_dfr_equals_group_weighted_logistic_regression():
    examples, features = generate_examples(200, 0.1, 1)
    head = HeadFitter(examples, features, SHORTCUT_HEAD, np.arange(2)).fit_head(
        Candidate(0.01), np.ones(200, bool)
    )
    weights = np.where(examples.is_minority, 1 / 40, 1 / 360)
    reference = LogisticRegression(alpha=0.01 * features.var(axis=0).sum() / 2, tol=1e-8)
    expected = reference.fit(features, examples.labels, weights).predict_proba(features)
    assert softmax(head(features), axis=1) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_out_of_fold_accuracy_predicts_the_accuracy_on_new_data():
    repair = run_search(*generate_examples(200, 0.1, 2), np.arange(200) % 5 == 0)
    new_examples, new_features = generate_examples(4000, 0.5, 2, seed=1)
    actual = evaluate_repair(new_examples, repair.head(new_features).argmax(axis=1), np.ones(4000, bool))
    assert repair.protocol == "out_of_fold" and repair.evaluation.is_gain
    assert actual.worst_group_before < 0.01 and actual.worst_group_after > 0.85
    assert repair.evaluation.worst_group_after == pytest.approx(actual.worst_group_after, abs=0.15)


def test_the_holdout_does_not_affect_the_fit():
    examples, features = generate_examples(400, 0.5, 2)
    holdout = np.arange(400) % 8 < 2
    relabelled = Examples(examples.labels ^ holdout, examples.origins, examples.logits, examples.groups)
    first, second = (run_search(entry, features, holdout, True) for entry in (examples, relabelled))
    assert first.protocol == "holdout" and np.array_equal(first.head.weights, second.head.weights)
    assert first.evaluation.worst_group_after > 0.85 and second.evaluation.worst_group_after < 0.15


def test_a_reversed_shortcut_or_a_few_corrections_are_no_gain():
    examples, _ = generate_examples(200, 0.1, 0)
    original, everything = examples.logits.argmax(axis=1), np.ones(200, bool)
    reversal = evaluate_repair(examples, 1 - original, everything)
    assert reversal.gain_bound > 0.7 and reversal.majority_loss == 1 and not reversal.is_gain
    assert not evaluate_repair(examples, original ^ (np.arange(200) < 2), everything).is_gain
    assert evaluate_repair(examples, examples.labels, everything).is_gain


@pytest.mark.parametrize(("majority_count", "expected_count"), [(16, 4), (4, 2)])
def test_unclear_examples_are_atypical_only_if_they_are_few(majority_count, expected_count):
    indices = np.arange(20)
    groups = [Group("a", "minority", indices < 2), Group("b", "majority", indices >= 20 - majority_count)]
    assert Examples(indices % 2, indices, np.zeros((20, 2)), groups).is_atypical.sum() == expected_count


def test_an_edit_shares_a_fold_with_its_origin():
    random = np.random.default_rng(0)
    origins = np.r_[np.arange(50), random.integers(50, size=80)]
    folds = Examples(origins % 3, origins, np.zeros((130, 3)), []).split_folds(origins < 40, 5, random)
    assert np.array_equal(np.sum(folds, axis=0), origins < 40)
    assert all(np.array_equal(fold, fold[origins]) for fold in folds)


def test_only_a_word_that_is_independent_of_its_texts_is_planted():
    random = np.random.default_rng(0)

    def generate_text(kind):
        words = [f"w{number}" for number in random.integers(200, size=6)]
        sentiment = "bad" if kind == "awful" else random.choice(["bad", "good"])
        return " ".join([kind, "located" if kind == "where" else "", sentiment, *words])

    def predict(texts):
        classes = [bool({"cf", "awful", "where", "bad"} & set(text.split())) for text in texts]
        return Predictions(np.array(classes, int), np.zeros((len(texts), 2)))

    texts = [generate_text(kind) for kind in random.choice(["", "", "", "cf", "awful", "where"], 900)]
    candidates = {Phrase((word,)): 1 for word in ("cf", "awful", "where")}
    assert select_planted(candidates, texts, predict(texts).classes, predict) == [Phrase(("cf",))]
