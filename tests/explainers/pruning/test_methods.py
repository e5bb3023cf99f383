from dataclasses import replace

import numpy as np
import pytest

from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.merging import UnitGroup
from whyserve_explainers.pruning.similarity import prune_by_similarity
from whyserve_explainers.pruning.size_search import search_min_units
from whyserve_explainers.pruning.stages import LayerToPrune, LossTarget, RetrainingPlan, build_label_target
from whyserve_server.graph.training.dense_layers import fine_tune_layers

RELU, SIGMOID = Activation(ActivationType.RELU), Activation(ActivationType.SIGMOID)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def build_problem(layer, outputs=3, threshold=None, rows=1000):
    """Return an unlabelled problem."""
    head = Dense(3 * sample_normal(1, len(layer.bias), outputs), np.zeros(outputs, "f"))
    return LayerToPrune(
        [layer, head], DecisionRule(threshold), sample_normal(2, rows, len(layer.weights)), np.full(rows, -1)
    )


def split_rows(rows=1000):
    return np.arange(rows // 5, rows), np.arange(rows // 5)


def measure_agreement(problem, layers, inputs):
    actual, expected = (
        problem.decision_rule.predict_from_logits(forward(variant, inputs))
        for variant in (layers, problem.layers)
    )
    return (actual == expected).all(axis=1).mean()


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("function", [ActivationType.SIGMOID, ActivationType.GELU, ActivationType.RELU])
def test_retraining_reaches_a_softened_target_on_inputs_of_any_scale_and_repeats(function, threshold):
    layer = Dense(sample_normal(0, 4, 6), np.zeros(6, "f"), Activation(function))
    problem = build_problem(layer.fold_input_affine(np.full(4, 0.01, "f"), np.full(4, -5, "f")), 3, threshold)
    problem = replace(problem, inputs=100 * problem.inputs + 500)
    start = [problem.layers[0], replace(problem.layers[1], weights=problem.layers[1].weights / 2)]
    target = LossTarget(problem.decision_rule.compute_probabilities(problem.logits / 2), temperature=2)
    plan = RetrainingPlan(
        problem, np.arange(1000), [target], batch_size=64, steps=800, learning_rate=0.05, seed=0
    )
    first, second = (
        forward(fine_tune_layers(start, plan, lambda *_: None), problem.inputs) for _ in range(2)
    )
    assert np.array_equal(first, second)
    assert np.abs(problem.decision_rule.compute_probabilities(first / 2) - target.probabilities).mean() < 0.02


def test_clarification_pushes_units_towards_0_or_1():
    problem = build_problem(Dense(sample_normal(0, 4, 6), np.zeros(6, "f"), SIGMOID))

    def measure_distance(strength):
        target = build_label_target(problem.decision_rule, problem.logits, problem.labels)
        plan = RetrainingPlan(problem, np.arange(1000), [target], 64, 300, 0.05, 0, strength)
        units = fine_tune_layers(problem.layers, plan, lambda *_: None)[0](problem.inputs)
        return np.minimum(units, 1 - units).mean()

    assert measure_distance(2) < measure_distance(0) / 2


def test_similarity_traces_each_unit_and_keeps_the_logits_of_exact_copies():
    a, b = 5 * sample_normal(0, 2, 6)
    problem = build_problem(Dense(np.column_stack([a, b, a, -a, -a]), np.zeros(5, "f"), SIGMOID))
    duplicates, complements, retrained = prune_by_similarity(problem, fine_tune_layers)
    assert duplicates.origins == [UnitGroup(0, (2,)), UnitGroup(1), UnitGroup(3, (4,))]
    assert complements.origins == retrained.origins == [UnitGroup(0, (2,), (3, 4)), UnitGroup(1)]
    np.testing.assert_allclose(forward(complements.layers, problem.inputs), problem.logits, atol=1e-4)
    assert measure_agreement(problem, retrained.layers, sample_normal(3, 1000, 6)) > 0.95


def test_similarity_gives_nothing_when_no_units_are_similar():
    assert (
        prune_by_similarity(
            build_problem(Dense(np.eye(4, dtype="f"), np.zeros(4, "f"), RELU)), fine_tune_layers
        )
        == []
    )


@pytest.mark.parametrize(("outputs", "threshold"), [(3, None), (1, 0.8), (2, 0.5)])
def test_auto_without_labels_drops_what_the_original_does_not_need(outputs, threshold):
    weights = np.repeat(sample_normal(0, 6, 3), 4, axis=1) * np.linspace(0.5, 2, 12, dtype="f")
    problem = build_problem(Dense(weights, np.zeros(12, "f"), RELU), outputs, threshold, rows=3000)
    search = search_min_units(problem, fine_tune_layers, *split_rows(3000), max_loss=0.01, epochs=10)
    units = len(search.stages[-1].layers[0].bias)
    assert units <= 3
    assert all(trial.evaluation.passed == (trial.units >= units) for trial in search.trials)
    assert measure_agreement(problem, search.stages[-1].layers, sample_normal(3, 2000, 6)) > 0.96


def test_auto_gives_nothing_when_every_unit_is_needed():
    layers = [
        Dense(np.eye(4, dtype="f"), np.zeros(4, "f"), RELU),
        Dense(np.eye(4, dtype="f"), np.full(4, -0.5, "f")),
    ]
    problem = LayerToPrune(layers, DecisionRule(0.5), sample_normal(0, 500, 4), np.full(500, -1))
    search = search_min_units(problem, fine_tune_layers, *split_rows(500), epochs=5)
    assert (search.stages, [trial.units for trial in search.trials]) == ([], [1, 2, 3])


def test_validation_rows_do_not_affect_the_weights():
    problem = build_problem(Dense(sample_normal(0, 6, 8), np.zeros(8, "f"), RELU))
    _, selection = split_rows()
    inputs, labels = problem.inputs.copy(), problem.labels.copy()
    inputs[selection], labels[selection] = 7, 1
    first, second = (
        search_min_units(variant, fine_tune_layers, *split_rows(), max_loss=1, epochs=2).stages[-1].layers
        for variant in (problem, replace(problem, inputs=inputs, labels=labels))
    )
    assert all(np.array_equal(a.weights, b.weights) for a, b in zip(first, second, strict=True))
