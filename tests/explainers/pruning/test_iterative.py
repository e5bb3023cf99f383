"""The iterative search, with a fake backend whose accuracy follows a known rule."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from whyserve_explainers.network.decision import to_one_hot
from whyserve_explainers.pruning.accuracy_constraint import AccuracyConstraint
from whyserve_explainers.pruning.allocation import create_moments
from whyserve_explainers.pruning.budget import Budget
from whyserve_explainers.pruning.dependency_graph import (
    UNPRUNABLE,
    Consumer,
    CostTerm,
    DependencyGraph,
    Network,
)
from whyserve_explainers.pruning.iterative import IterativePruner

UNITS, LABELS = np.arange(48), np.arange(1000) % 2


class FakeBackend:
    """A network needs `required_units`, minus one per epoch at a learning rate that does not diverge."""

    def __init__(self, required_units, max_learning_rate_scale=1):
        self.required_units, self.max_learning_rate_scale = required_units, max_learning_rate_scale

    def estimate_moments(self, network, stage):
        random, moments = np.random.default_rng(0), create_moments(network, network.dependencies.consumers)
        moments["out", 0].add_batch(*random.normal(size=(2, 200, network.widths[0])).astype("f"), random)
        return moments

    def retrain_network(self, network, training_budget, stage):
        trained_epochs = (
            training_budget.epochs
            if training_budget.learning_rate_scale <= self.max_learning_rate_scale
            else -20
        )
        return replace(
            network, weights=network.weights | {"trained_epochs": np.array(trained_epochs)}
        ), training_budget.epochs

    def predict_decisions(self, network):
        wrong = 20 * max(0, self.required_units - network.widths[0] - network.weights["trained_epochs"])
        return to_one_hot(LABELS ^ (np.arange(1000) < wrong), 2)

    def report_progress(self, stage, done, total):
        pass


def run_pruner(backend, epochs=(2, 6), budget=None):
    axes = {"out": [UNITS, np.full(2, UNPRUNABLE)], "trained_epochs": []}
    dependencies = DependencyGraph(
        ["hidden"], 0 * UNITS, axes, [Consumer("out", 0, UNITS)], [CostTerm(100, [UNITS])]
    )
    original = Network(
        dependencies, {"out": np.ones((48, 2), "f"), "trained_epochs": np.array(0)}, UNITS >= 0
    )
    targets = to_one_hot(LABELS, 2)
    pruner = IterativePruner(
        original, backend, AccuracyConstraint(targets, targets), budget or Budget(1000), epochs
    )
    pruner.run_search()
    return pruner


@pytest.mark.parametrize(("epochs", "min_units"), [((2, 6), 8), ((0, 3), 11), ((0, 0), 14)])
def test_search_reaches_the_minimum_width_that_passes_with_long_fine_tuning(epochs, min_units):
    pruner = run_pruner(FakeBackend(14), epochs)
    assert min_units <= pruner.best.widths[0] <= min_units + 1
    assert all(trial.evaluation.passed == (trial.keep_mask.sum() >= min_units) for trial in pruner.trials)
    assert not pruner.budget_exhausted
    assert not any(
        np.array_equal(previous.keep_mask, current.keep_mask) for previous, current in pairwise(pruner.trials)
    )


def test_where_no_size_passes_the_original_stays():
    pruner = run_pruner(FakeBackend(54))
    assert pruner.best.keep_mask.all() and not any(trial.evaluation.passed for trial in pruner.trials)


def test_learning_rate_is_reduced_when_fine_tuning_diverges():
    assert run_pruner(FakeBackend(14, max_learning_rate_scale=0.5)).best.widths[0] <= 9


def test_wall_clock_limit_stops_the_search():
    pruner = run_pruner(FakeBackend(3), budget=Budget(1000, wall_seconds=1e-6))
    assert pruner.budget_exhausted and len(pruner.trials) == 1 and not pruner.best.keep_mask.all()
