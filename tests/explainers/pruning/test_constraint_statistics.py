"""Coverage of the paired loss bound, and error rates of the per-class test."""

from functools import cache

import numpy as np
import pytest

from whyserve_explainers.confidence import compute_max_accuracy_loss
from whyserve_explainers.network.decision import to_one_hot
from whyserve_explainers.pruning.accuracy_constraint import (
    AccuracyConstraint,
    count_required_examples,
    find_weak_class,
    select_validation_rows,
)


@cache
def compute_bound(lost_count, gained_count, unchanged_count):
    outcomes = np.repeat([0, 1, 2], [lost_count, gained_count, unchanged_count])
    return compute_max_accuracy_loss(outcomes != 1, outcomes != 0)


@pytest.mark.parametrize(
    ("example_count", "lost_rate", "gained_rate"),
    [
        (5, 0.4, 0),
        (5, 0.5, 0.5),
        (24, 0.11, 0),
        (24, 0.1, 0.02),
        (200, 0.014, 0),
        (200, 0.02, 0.005),
        (400, 0.02, 0.01),
    ],
)
def test_loss_bound_covers_the_true_loss(example_count, lost_rate, gained_rate):
    rates = [lost_rate, gained_rate, 1 - lost_rate - gained_rate]
    samples = np.random.default_rng(0).multinomial(example_count, rates, 5000).tolist()
    assert np.mean([compute_bound(*counts) >= lost_rate - gained_rate for counts in samples]) >= 0.95


@pytest.mark.parametrize("counts", [(0, 0, 24), (0, 1, 0), (0, 3, 20), (4, 1, 50), (200, 210, 9000)])
def test_loss_bound_matches_dirichlet_sampling(counts):
    samples = np.random.default_rng(0).gamma(np.add(counts, [1, 0, 0]), size=(100_000, 3))
    losses = (samples[:, 0] - samples[:, 1]) / samples.sum(axis=1)
    assert np.mean(losses <= compute_bound(*counts)) == pytest.approx(0.95, abs=0.003)


@pytest.mark.parametrize(("example_count", "expected"), [(24, False), (597, False), (598, True)])
def test_unchanged_predictions_pass_only_with_enough_examples(example_count, expected):
    decisions = to_one_hot(np.arange(example_count) % 3, 3)
    assert AccuracyConstraint(decisions, decisions, 0.005).evaluate_decisions(decisions).passed == expected
    assert (example_count >= count_required_examples(0.005)) == expected


@pytest.mark.parametrize(("required_count", "expected"), [(0, 280), (598, 598), (701, 280), (np.inf, 280)])
def test_selection_grows_to_the_required_count_with_at_most_half_the_rows(required_count, expected):
    labels, train_mask = np.repeat([0, 1], [1395, 5]), np.ones(1400, bool)
    selection = select_validation_rows(labels, train_mask, ~train_mask, 0, required_count)
    assert (selection.sum(), selection[labels == 1].sum()) == (expected, 1)


def find_weak_class_after_swap(original_errors, pruned_errors):
    """Each argument has the counts of class 0 predicted as 1, and of class 1 predicted as 0."""
    labels, rank = np.repeat(np.arange(10), 1000), np.tile(np.arange(1000), 10)
    original, pruned = (
        np.where(rank < np.pad(errors, (0, 8))[labels], 1 - labels, labels)
        for errors in (original_errors, pruned_errors)
    )
    return find_weak_class(*(to_one_hot(classes, 10) for classes in (original, labels, pruned)), 0.005)


@pytest.mark.parametrize(
    ("pruned_errors", "expected"),
    [((165, 235), -1), ((165, 300), 0), ((100, 365), 1), ((300, 100), 0)],
    ids=["boundary_shift", "class_0_loss", "class_1_loss", "large_boundary_shift"],
)
def test_class_test_allows_only_a_small_boundary_shift(pruned_errors, expected):
    assert find_weak_class_after_swap((100, 300), pruned_errors) == expected


@pytest.mark.parametrize(("class_count", "class_size"), [(10, 100), (100, 20)])
def test_class_test_rarely_rejects_an_equally_accurate_model(class_count, class_size):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(class_count), class_size)

    def sample_decisions():
        return to_one_hot(np.where(random.random(len(labels)) < 0.05, labels ^ 1, labels), class_count)

    expected = to_one_hot(labels, class_count)
    weak_classes = [
        find_weak_class(sample_decisions(), expected, sample_decisions(), 0.005) for _ in range(100)
    ]
    assert np.mean(np.array(weak_classes) >= 0) <= 0.05


def test_a_lost_rare_class_is_found_among_many_classes():
    labels = np.repeat(np.arange(200), [4] + [30] * 199)
    original = to_one_hot(labels, 200)
    assert find_weak_class(original, original, to_one_hot(np.maximum(labels, 1), 200), 0.005) == 0
