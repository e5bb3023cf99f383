"""The rule algorithms, each against a reference implementation or a known result."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binom
from sklearn.tree import DecisionTreeClassifier

from whyserve_explainers.features.maps import StreamingCorrelation, compute_rule_map, sample_images
from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.rules.cred import (
    convert_tree_to_rules,
    estimate_pessimistic_errors,
    extract_cred_rules,
)
from whyserve_explainers.rules.oas import extract_oas_rules, iter_smallest_subsets
from whyserve_explainers.rules.proofs import is_proved
from whyserve_explainers.rules.robust import extract_robust_rules
from whyserve_explainers.rules.ruleset import Premise, Rule, Ruleset
from whyserve_explainers.rules.thresholds import compute_on_thresholds, floor_to_float32

seeds = st.integers(0, 10_000).map(np.random.default_rng)
quick = settings(max_examples=40, deadline=None)
SIGMOID, RELU = Activation(ActivationType.SIGMOID), Activation(ActivationType.RELU)


def generate_rule(random, units, classes=3):
    premise_units = random.permutation(units)[: random.integers(1, units + 1)]
    premises = tuple(
        Premise(int(u), bool(random.integers(2)), float(random.integers(1, 4) / 4)) for u in premise_units
    )
    return Rule(premises, int(random.integers(1, len(premise_units) + 1)), int(random.integers(classes)))


@quick
@given(seeds)
def test_the_first_matching_rule_decides(random):
    rules = tuple(generate_rule(random, 5) for _ in range(4))
    rows = (random.integers(0, 5, (50, 5)) / 4).astype(np.float32)  # Many lie on a threshold.

    def is_match(rule, row):
        return sum((row[p.unit] > p.threshold) == p.on for p in rule.premises) >= rule.at_least

    expected = [next((index for index, rule in enumerate(rules) if is_match(rule, row)), -1) for row in rows]
    assert Ruleset(rules).match_rules(rows).tolist() == expected
    assert Ruleset(rules).match_rules(rows[:, ::-1], [4, 3, 2, 1, 0]).tolist() == expected


@quick
@given(seeds, st.integers(1, 60))
def test_streamed_correlation_is_pearsons(random, batch):
    left = (1000 + random.normal(size=(60, 3))).astype(np.float32)
    right = random.integers(0, 256, (60, 5)).astype(np.uint8)
    left[:, 0], right[:, 0] = 0.1, 77
    correlation = StreamingCorrelation()
    for start in range(0, 60, batch):
        correlation.add_batch(left[start : start + batch], right[start : start + batch])
    expected = np.zeros((3, 5))
    expected[1:, 1:] = np.corrcoef(left[:, 1:].T, right[:, 1:].T)[:2, 2:]
    np.testing.assert_allclose(correlation.compute_matrix(), expected, atol=1e-5)


def test_a_rules_map_and_its_samples():
    maps = np.eye(4, dtype=np.float32)[:3]
    rule = Rule.from_conjunction([Premise(5, True, 0.5), Premise(7, False, 0.5)], 0)
    assert compute_rule_map(rule, {5: maps[0], 7: maps[1]}).tolist() == [0.5, -0.5, 0, 0]
    samples = sample_images(rule, [5, 7, 9], maps, 200, np.random.default_rng(0))
    assert (samples[:, [0, 1, 3]] == [1, 0, 0.5]).all()
    assert samples[:, 2].min() < 0.05 < 0.95 < samples[:, 2].max()


def test_thresholds_are_learned_except_for_sigmoids():
    random = np.random.default_rng(0)
    values = np.where(random.random((2000, 1)) < 0.1, random.normal(30, 1, (2000, 1)), 0).astype(np.float32)
    assert 0 <= compute_on_thresholds(values, RELU)[0] < 25
    assert compute_on_thresholds(values / 100, SIGMOID)[0] == 0.5


@given(st.floats(-1e6, 1e6))
def test_a_float32_threshold_splits_as_the_original(value):
    threshold = np.float32(floor_to_float32(value))
    assert float(threshold) <= value < float(np.nextafter(threshold, np.float32(np.inf)))


def test_pessimistic_errors_are_the_binomial_limit():
    assert estimate_pessimistic_errors(np.array([6, 9, 1]), np.zeros(3)) / [6, 9, 1] == pytest.approx(
        [0.206, 0.143, 0.750], abs=1e-3
    )
    assert binom.cdf(3, 40, estimate_pessimistic_errors(np.array(40), np.array(3)) / 40) == pytest.approx(
        0.25
    )


@quick
@given(seeds)
def test_a_trees_rules_decide_as_the_tree(random):
    values, classes = random.normal(size=(200, 3)).astype(np.float32), random.choice([0, 2, 5], 200)
    tree = DecisionTreeClassifier(max_leaf_nodes=20, random_state=0).fit(values, classes)
    ruleset = convert_tree_to_rules(tree, np.arange(3), prune=False)
    assert (ruleset.get_classes(ruleset.match_rules(values)) == tree.predict(values)).all()


def test_cred_prunes_noise_away():
    random = np.random.default_rng(0)
    values = random.integers(0, 4, (3000, 3)).astype(np.float32)
    classes = ((values[:, 1] > 1) ^ (random.random(3000) < 0.1)).astype(int)
    rules = extract_cred_rules(values, np.array([10, 11, 12]), classes, max_rules=60, seed=0).rules
    assert set(rules) == {Rule.from_conjunction([Premise(11, on, 1.5)], int(on)) for on in (False, True)}


@quick
@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(-3, 40))
def test_shortest_sets_are_all_the_shortest(gains, missing):
    subsets = (subset for size in range(9) for subset in itertools.combinations(range(len(gains)), size))
    sufficient = [subset for subset in subsets if sum(gains[index] for index in subset) >= missing]
    actual = sorted(
        tuple(sorted(subset)) for subset in iter_smallest_subsets(np.array(gains, float), missing)
    )
    assert actual == [subset for subset in sufficient if len(subset) == len(sufficient[0])]


@quick
@given(seeds)
def test_oas_rules_activate_their_output_whatever_the_other_units_do(random):
    corners = np.array(list(itertools.product([0, 1], repeat=6)), np.float32)
    output = Dense(random.normal(0, 3, (6, 3)), random.normal(size=3))
    logits = output(corners)
    active = expit(logits - logits.mean(axis=1, keepdims=True)) >= 0.8

    def extract_rules(layer):
        return extract_oas_rules(corners, np.arange(6), layer, SIGMOID, logits.argmax(axis=1), max_rules=500)

    ruleset, budget_reached = extract_rules(output)
    assert not budget_reached
    assert {rule.class_index for rule in ruleset.rules} == set(np.flatnonzero(active.any(axis=0)))
    for rule in ruleset.rules:
        assert active[Ruleset((rule,)).match_rules(corners) == 0, rule.class_index].all()
    shifted = Dense(output.weights + random.normal(0, 9, (6, 1)), output.bias + 9)
    assert set(extract_rules(shifted)[0].rules) == set(ruleset.rules)


def test_oas_reports_an_exhausted_budget():
    values = np.random.default_rng(0).integers(0, 2, (50, 40)).astype(np.float32)
    output = Dense(np.tile([1.0, -1.0], (40, 1)), np.array([-20.0, 20.0]))
    ruleset, budget_reached = extract_oas_rules(
        values, np.arange(40), output, SIGMOID, np.zeros(50), max_rules=30
    )
    assert budget_reached
    assert len(set(ruleset.rules)) == 30


@settings(max_examples=300, deadline=None)
@given(seeds, st.booleans())
def test_proofs_are_sound_and_for_one_layer_complete(random, deep):
    head = [Dense(random.normal(size=(4, 2)), random.normal(size=2))]
    if deep:
        head.insert(0, Dense(random.normal(size=(4, 4)), random.normal(size=4), RELU))
    rule = generate_rule(random, 4, classes=2)
    axes = [[0, 1] for _ in range(4)]
    for premise in rule.premises:
        axes[premise.unit] += [premise.threshold, premise.threshold + 1e-6]
    points = np.array(list(itertools.product(*axes)), np.float32)
    inside = points[Ruleset((rule,)).match_rules(points) == 0]
    holds = (forward(head, inside).argmax(axis=1) == rule.class_index).all()
    proved = is_proved(rule, head, np.zeros(4), np.ones(4))
    assert holds or not proved
    assert deep or proved == holds


def extract_robust(values, drawn, predict):
    units = np.arange(values.shape[1])
    return extract_robust_rules(
        values, predict(values), drawn, predict(drawn), units, max_rules=6, progress=lambda _: None
    )


def test_robust_finds_a_majority_vote():
    values, drawn = np.random.default_rng(0).integers(0, 2, (2, 3000, 9)).astype(np.float32)

    def predict(rows):
        return (rows[:, :5].sum(axis=1) >= 3).astype(int)

    ruleset = extract_robust(values, drawn, predict)
    assert (ruleset.rules[0].at_least, len(ruleset.rules[0].premises), ruleset.units) == (
        3,
        5,
        [0, 1, 2, 3, 4],
    )
    assert (ruleset.get_classes(ruleset.match_rules(drawn)) == predict(drawn)).all()


def test_robust_selects_the_causal_unit_over_a_correlated_one():
    values, drawn = np.random.default_rng(0).integers(0, 2, (2, 2000, 3)).astype(np.float32)
    values[:, 0] = values[:, 2] = values[:, 1]
    assert extract_robust(values, drawn, lambda rows: rows[:, 1].astype(int)).units == [1]
