"""Choosing and confirming names, and the search by attributes, on synthetic similarities."""

import numpy as np
import pytest

from whyserve_explainers.findings.context.counterexamples import LabelledSample
from whyserve_explainers.findings.names import attributes, selection
from whyserve_explainers.findings.names.vocabulary import build_vocabulary

TERM_COUNT = 60
FAMILIES = {"style": np.arange(10), "setting": np.arange(10, 20)}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def create_similarities(random, count, term=None, deviation=1):
    similarities = random.normal(0, deviation, (count, TERM_COUNT))
    if term is not None:
        similarities[:, term] += 5
    return similarities


def create_sample(labels, predicted, confidence=1.0):
    count = len(labels)
    return LabelledSample(
        np.arange(count), labels, predicted, np.ones(count) * confidence, np.zeros(count, bool)
    )


def test_a_difference_is_named_in_one_direction_and_needs_enough_images(random):
    inside, outside = create_similarities(random, 30, 7), create_similarities(random, 30)
    assert selection.name_difference(inside, outside, random) == [7]
    assert selection.name_difference(outside, inside, random) == []
    assert selection.name_difference(inside, outside, random, FAMILIES["setting"]) == []
    assert selection.name_difference(inside[:9], outside, random) == []


def test_chance_differences_are_chosen_but_rarely_confirmed(random):
    pairs = [create_similarities(random, 40, deviation=4).reshape(2, 20, -1) for _ in range(40)]
    assert all(selection.choose_terms(*pair) for pair in pairs)
    assert sum(bool(selection.name_difference(*pair, random)) for pair in pairs) <= 1


def test_a_term_that_matches_neither_set_is_no_name(random):
    inside, outside = create_similarities(random, 30), create_similarities(random, 30)
    inside[:, 7] -= 3
    outside[:, 7] -= 9
    assert selection.name_difference(inside, outside, random) == []


def test_a_concepts_name_must_follow_its_values_on_other_images(random):
    crops = create_similarities(random, 4, 7)
    others = np.concatenate([create_similarities(random, 20, 7), create_similarities(random, 80)])
    assert selection.name_concept(crops, others, -np.arange(100.0)) == [7]
    assert selection.name_concept(crops, others, np.arange(100.0)) == []


@pytest.mark.parametrize("uses_context", [True, False])
def test_a_correlated_attribute_is_a_shortcut_only_if_predictions_follow_it(random, uses_context):
    labels = np.arange(200) % 2
    contexts = labels ^ (np.arange(200) < 20)
    similarities = create_similarities(random, 200)
    similarities[np.arange(200), 12 + contexts] += 8
    predicted = contexts if uses_context else labels ^ (np.arange(200) % 19 == 0)
    shortcuts = list(
        attributes.find_attribute_shortcuts(create_sample(labels, predicted), similarities, FAMILIES, random)
    )
    assert len(shortcuts) == uses_context
    if uses_context:
        assert shortcuts[0].family is FAMILIES["setting"]
        assert sorted(shortcuts[0].finding.counterexamples.rows) == list(range(0, 20, 2))
        sides = similarities[contexts == 1], similarities[contexts == 0]
        assert attributes.name_context(*sides, FAMILIES.values(), random) == [13]


@pytest.mark.parametrize(("second_confidence", "expected_count"), [(1.0, 1), (5.0, 0)])
def test_a_moderate_effect_must_lower_confidence_in_both_classes(random, second_confidence, expected_count):
    rows = np.arange(200)
    labels, is_counterexample = rows % 2, rows < 20
    similarities = create_similarities(random, 200)
    similarities[rows, 12 + (labels ^ is_counterexample)] += 10
    is_wrong = np.isin(rows, [0, 2, 4, 6, 8, 100, 101, 102, 103])
    confidence = np.where(is_counterexample, np.where(labels, second_confidence, 1), 3) + random.random(200)
    sample = create_sample(labels, labels ^ is_wrong, confidence)
    assert (
        len(list(attributes.find_attribute_shortcuts(sample, similarities, FAMILIES, random)))
        == expected_count
    )


def test_constant_similarities_give_no_clear_context(random):
    is_class = np.arange(40) < 20
    assert not attributes.score_context(np.zeros((40, 3)), is_class, ~is_class, random).any()


def test_a_limited_sample_has_the_confused_classes_in_equal_numbers(random):
    labels = np.repeat(np.arange(10), 100)
    predicted = np.where((labels == 9) & (np.arange(1000) % 2 == 0), 8, labels)
    limited = attributes.limit_sample(create_sample(labels, predicted), 120, random)
    assert np.bincount(limited.labels)[[8, 9]].tolist() == [20, 20] and len(limited.rows) == 120
    assert np.array_equal(limited.predicted, predicted[limited.rows])


def test_a_users_terms_extend_the_vocabulary_without_repeats():
    vocabulary = build_vocabulary(["red", "a weld"], ["in the snow", "line 3"])
    assert len(vocabulary.terms) == len(set(vocabulary.terms)) == len(build_vocabulary().terms) + 2
    assert [vocabulary.terms[index] for index in vocabulary.families["custom"]] == ["in the snow", "line 3"]


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (["an oil painting", "a painting"], "a painting"),
        (["a horse", "horse"], "a horse"),
        (["pink", "petals"], "pink, petals"),
    ],
)
def test_a_name_does_not_repeat_itself(terms, expected):
    vocabulary = build_vocabulary(terms)
    assert vocabulary.format_name(map(vocabulary.terms.index, terms)) == expected
