import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyserve_explainers.pruning import elimination
from whyserve_explainers.pruning.allocation import CostModel, UnitPruner, allocate_widths
from whyserve_explainers.pruning.dependency_graph import (
    UNPRUNABLE,
    Consumer,
    CostTerm,
    DependencyGraph,
    Network,
)
from whyserve_explainers.pruning.elimination import compute_removal_order, refit_weight
from whyserve_explainers.pruning.moments import Moments

QUICK = settings(max_examples=15, deadline=None, derandomize=True)


def build_moments(units, values, gradients):
    moments = Moments(np.array(units))
    moments.add_batch(np.float32(values), np.float32(gradients), np.random.default_rng(0))
    return moments


def sample_consumer(random, units):
    size = len(units)
    values = random.normal(size=(300, size)) @ random.normal(size=(size, size))
    return build_moments(units, values, random.normal(size=(300, 3)) @ random.normal(size=(3, size)))


def compute_reference_saliency(moments, removed):
    """The least-squares residual of the removed columns, weighted by the gradient moments."""
    values, out = moments.values, np.isin(moments.units, removed)
    estimates = np.linalg.lstsq(values[np.ix_(~out, ~out)], values[np.ix_(~out, out)])[0]
    errors = values[np.ix_(out, out)] - values[np.ix_(out, ~out)] @ estimates
    return np.trace(errors @ moments.gradients[np.ix_(out, out)])


@QUICK
@given(st.integers(0, 1000), st.integers(2, 7), st.integers(1, 3))
def test_order_and_saliencies_match_exhaustive_refitting(seed, count, size):
    random, units = np.random.default_rng(seed), np.arange(count)
    heads = random.permutation([*np.repeat(units, size), UNPRUNABLE, 99])
    consumers = [sample_consumer(random, heads), sample_consumer(random, units)]
    removed, totals = [], []
    while len(removed) < count - 1:
        saliencies = {
            unit: sum(compute_reference_saliency(consumer, [*removed, unit]) for consumer in consumers)
            for unit in set(units) - set(removed)
        }
        removed.append(min(saliencies, key=saliencies.get))
        totals.append(saliencies[removed[-1]])
    order, saliencies = compute_removal_order(units, consumers)
    assert order.tolist() == removed
    np.testing.assert_allclose(saliencies.cumsum(), totals, rtol=1e-4)


def test_saliencies_stay_exact_across_rounds(monkeypatch):
    monkeypatch.setattr(elimination, "_MAX_CANDIDATES", 6)
    consumer = sample_consumer(np.random.default_rng(0), np.arange(20))
    order, saliencies = compute_removal_order(np.arange(20), [consumer])
    slow = [compute_reference_saliency(consumer, order[:count]) for count in range(1, 20)]
    np.testing.assert_allclose(saliencies.cumsum(), slow, rtol=1e-4)


@pytest.mark.parametrize("position_count", [1, 3, 600])
def test_refit_compensates_for_a_linearly_dependent_unit(position_count):
    random = np.random.default_rng(0)
    values = random.normal(size=(4000 // position_count + 4, position_count, 4))
    values[..., 1] = 2 * values[..., 0] - values[..., 3]
    values, weight = values.reshape(len(values), -1), random.normal(size=(4 * position_count, 2)).astype("f")
    units = np.tile(np.arange(4), position_count)
    moments = build_moments(units, values, np.ones_like(values))
    narrow = refit_weight(weight, 0, moments, moments.units != 1)[units != 1]
    np.testing.assert_allclose(
        values[:, units != 1] @ narrow, values @ weight, atol=0.02 * position_count**0.5
    )


def test_rows_with_zero_gradient_are_ignored():
    random = np.random.default_rng(0)
    values, gradients = random.normal(size=(2, 50, 3))
    padded = build_moments(range(3), np.vstack([values, 9 + values]), np.vstack([gradients, 0 * gradients]))
    clean = build_moments(range(3), values, gradients)
    np.testing.assert_allclose([padded.values, padded.gradients], [clean.values, clean.gradients], rtol=1e-5)


def build_two_layers():
    first, second, fixed = np.arange(10), 10 + np.arange(10), np.full(5, UNPRUNABLE)
    axes = {"a": [fixed, first], "b": [first, second], "c": [second, fixed]}
    compute_terms = [CostTerm(1000, [first]), CostTerm(100, [first, second]), CostTerm(50, [])]
    return DependencyGraph(
        ["first", "second"], np.repeat([0, 1], 10), axes, [Consumer("b", 0, first)], compute_terms
    )


def test_allocation_minimizes_saliency_per_cost_saved():
    dependencies, start, saliencies = build_two_layers(), np.array([10, 10]), np.arange(10.0) ** 2
    cost = CostModel(dependencies, dependencies.compute_terms)
    assert cost(np.array([5, 2])) == pytest.approx(500 + 10 + 50)
    assert allocate_widths(start, [saliencies, 9 * saliencies], cost, 0.5).tolist() == [5, 10]
    assert allocate_widths(start, [1e6 * saliencies, saliencies], cost, 0.95).tolist() == [10, 5]
    assert allocate_widths(start, [saliencies, saliencies], cost, 0).tolist() == [2, 2]


def test_dead_and_duplicate_units_are_pruned_first_without_changing_logits():
    random, dependencies = np.random.default_rng(0), build_two_layers()
    weights = {
        name: random.normal(size=list(map(len, axes))).astype("f") for name, axes in dependencies.axes.items()
    }
    weights["a"][:, 5:] = weights["a"][:, :5] * [0, 1, 2, 3, 4]

    def run_network(layer_weights, inputs=random.normal(size=(500, 5))):  # noqa: B008
        return (
            (first := np.maximum(inputs @ layer_weights["a"], 0)),
            (second := np.tanh(first @ layer_weights["b"])),
            second @ layer_weights["c"],
        )

    first, second, logits = run_network(weights)
    moments = {
        ("b", 0): build_moments(range(10), first, random.normal(size=(500, 10))),
        ("c", 0): build_moments(range(10, 20), second, random.normal(size=(500, 10))),
    }
    narrow = UnitPruner(Network(dependencies, weights, np.ones(20, bool)), moments).prune_network(
        CostModel(dependencies, dependencies.compute_terms), 0.4
    )
    assert narrow.widths.tolist() == [5, 10]
    np.testing.assert_allclose(run_network(narrow.weights)[2], logits, atol=0.1)
