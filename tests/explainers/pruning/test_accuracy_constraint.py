import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from whyserve_explainers.network.decision import to_one_hot
from whyserve_explainers.pruning.accuracy_constraint import (
    AccuracyConstraint,
    select_validation_rows,
    sort_stratified,
)


def evaluate_predictions(labels, predictions, max_loss, outputs=3):
    targets = to_one_hot(labels, outputs)
    return AccuracyConstraint(targets, targets, max_loss).evaluate_decisions(to_one_hot(predictions, outputs))


def test_losing_a_rare_class_fails_though_the_average_is_within_the_limit():
    labels = np.repeat([0, 1, 2], [1000, 1000, 8])
    evaluation = evaluate_predictions(labels, labels % 2, 0.01)
    assert (evaluation.loss < 0.005, evaluation.weak_class, evaluation.passed) == (True, 2, False)
    single_error = np.append(labels[:-1], 0)
    assert evaluate_predictions(labels, single_error, 0.01).passed


def test_either_class_of_a_single_sigmoid_can_be_the_weak_one():
    labels = np.repeat([0, 1], [10, 2000])
    assert evaluate_predictions(labels, np.ones_like(labels), 0.01, outputs=1).weak_class == 0
    assert evaluate_predictions(1 - labels, np.zeros_like(labels), 0.01, outputs=1).weak_class == 1


def test_a_loss_at_the_limit_needs_a_margin():
    labels = np.arange(1000) % 3
    predictions = np.where(np.arange(1000) < 10, (labels + 1) % 3, labels)
    assert [evaluate_predictions(labels, predictions, limit).passed for limit in (0.01, 0.016, 0.017)] == [
        False,
        False,
        True,
    ]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(100, 3000), st.integers(0, 3000), st.integers(1, 12))
def test_selection_prefers_unseen_rows_and_leaves_every_class_in_the_other_splits(
    seed, train_count, unseen_count, classes
):
    random = np.random.default_rng(seed)
    labels = np.append(
        random.integers(classes, size=train_count), random.integers(classes // 2 + 1, size=unseen_count)
    )
    unseen = np.arange(train_count + unseen_count) >= train_count
    chosen = select_validation_rows(labels, ~unseen, unseen, seed)
    assert chosen.sum() >= 15
    for label in np.unique(labels):
        unseen_selected, train_selected = (
            chosen[unseen & (labels == label)],
            chosen[~unseen & (labels == label)],
        )
        assert unseen_selected.tolist() == [index % 2 == 1 for index in range(len(unseen_selected))]
        assert not (len(train_selected) and train_selected.all())
        assert unseen_selected.any() or train_selected.any() or len(train_selected) < 2
        assert not (unseen_selected.sum() >= 200 and train_selected.any())


def test_a_sample_holds_every_class():
    labels = np.repeat([0, 1], [5000, 3])
    assert labels[sort_stratified(np.arange(5003), labels)[:50]].sum() == 3


def test_a_gain_with_a_large_standard_error_fails():
    rows = np.arange(300)
    targets, original, pruned = (to_one_hot(rows % 2 ^ wrong, 2) for wrong in (False, rows < 25, rows >= 290))
    evaluation = AccuracyConstraint(original, targets, 0.01).evaluate_decisions(pruned)
    assert (evaluation.loss < -0.04, evaluation.too_uncertain, evaluation.passed) == (True, True, False)
    assert AccuracyConstraint(original, targets, 0.02).evaluate_decisions(pruned).passed
