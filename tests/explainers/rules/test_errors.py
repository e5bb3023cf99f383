"""Error counts and high-error groups."""

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from whyserve_explainers.findings.error_slices import Outcomes, find_failing_groups
from whyserve_explainers.findings.errors import count_errors

UNIT_IDS = range(10, 18)


def generate_outcomes(random, count, group_error_rate, base_error_rate):
    values = random.normal(size=(count, len(UNIT_IDS))).astype(np.float32)
    error_rates = np.where((values[:, 2] > 0.5) & (values[:, 5] <= 0), group_error_rate, base_error_rate)
    return Outcomes(np.arange(count), values, random.random(count) < error_rates)


@pytest.mark.parametrize("seed", range(5))
def test_the_counts_are_those_of_the_confusion_matrix(seed):
    random = np.random.default_rng(seed)
    labels, predicted, confidence = (
        random.integers(-1, 4, 300),
        random.integers(5, size=300),
        random.random(300),
    )
    errors = count_errors(np.arange(100, 300), labels, predicted, confidence)
    rows = 100 + np.flatnonzero(labels[100:] >= 0)
    matrix = confusion_matrix(labels[rows], predicted[rows])
    assert (errors.images, errors.wrong) == (len(rows), len(rows) - matrix.trace())
    assert [entry.recall for entry in errors.recalls] == (
        matrix.diagonal()[:4] / matrix.sum(axis=1)[:4]
    ).tolist()
    assert all(entry.recall_bound < entry.recall for entry in errors.recalls)
    assert all(entry.images == matrix[entry.labelled, entry.predicted] for entry in errors.confusions)
    assert errors.confusions[0].images == (matrix * (1 - np.eye(5))).max()
    wrong = [row for row in rows if labels[row] != predicted[row]]
    assert [entry.row for entry in errors.mistakes] == sorted(wrong, key=lambda row: -confidence[row])[:8]


def test_no_labels_give_none_and_no_errors_give_a_bound():
    rows, zeros = np.arange(29), np.zeros(29, int)
    assert count_errors(rows, zeros - 1, zeros, zeros) is None
    errors = count_errors(rows, zeros, zeros, zeros)
    assert not errors.confusions and not errors.mistakes and 0.9 < errors.accuracy_bound < 0.91


@pytest.mark.parametrize("is_memorised", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_planted_group_is_found(seed, is_memorised):
    random = np.random.default_rng(seed)
    train_split = generate_outcomes(random, 1500, *([0, 0] if is_memorised else [0.6, 0.03]))
    holdout_split = generate_outcomes(random, 1000, 0.6, 0.03)
    group = find_failing_groups(train_split, holdout_split, UNIT_IDS)[0]
    assert {(12, True), (15, False)} <= {(premise.unit, premise.on) for premise in group.premises}
    evaluation_split = holdout_split.select_rows(slice(1, None, 2)) if is_memorised else holdout_split
    inside = np.all(
        [premise.is_satisfied(evaluation_split.values[:, premise.unit - 10]) for premise in group.premises],
        axis=0,
    )
    assert (group.images, group.error_rate) == (inside.sum(), evaluation_split.is_wrong[inside].mean())
    assert group.error_rate_bound > 0.4 > 0.1 > group.error_rate_elsewhere


def test_group_absent_from_the_holdout_is_rarely_reported():
    def run_trial(random):
        return find_failing_groups(
            generate_outcomes(random, 600, 0.6, 0.05), generate_outcomes(random, 300, 0.1, 0.1), UNIT_IDS
        )

    assert sum(bool(run_trial(np.random.default_rng(seed))) for seed in range(40)) <= 4
