from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.selection import fit_reconstruction, select_units_greedily


def compute_squared_error(activations, units, targets):
    design = np.column_stack([activations[:, units], np.ones(len(activations))]).astype(float)
    return np.square(design @ np.linalg.lstsq(design, targets)[0] - targets).sum()


@settings(max_examples=15, deadline=None)
@given(seed=st.integers(0, 10_000), units=st.integers(1, 8))
def test_each_choice_is_the_one_that_refitting_finds_best(seed, units):
    rng = np.random.default_rng(seed)
    activations = (rng.normal(size=(60, units)) @ rng.normal(size=(units, units))).clip(0).astype("f")
    targets = rng.normal(size=(60, 3)) + activations @ rng.normal(size=(units, 3))
    chosen = []
    for unit in select_units_greedily(activations, targets):
        errors = [compute_squared_error(activations, [*chosen, other], targets) for other in range(units)]
        assert errors[unit] == pytest.approx(min(errors), rel=1e-3)
        chosen.append(unit)
    assert compute_squared_error(activations, chosen, targets) == pytest.approx(
        compute_squared_error(activations, list(range(units)), targets), rel=1e-3
    )


def test_dead_and_dependent_units_are_never_selected():
    a, b = np.random.default_rng(0).random((2, 5000), "f")
    activations = np.column_stack([a, np.full(5000, 0.3, "f"), 1 - a, b, a + b, 0 * a])
    order = list(select_units_greedily(activations, a[:, None]))
    assert len(order) == 2
    assert not {1, 5} & set(order)


def test_a_wide_layer_finds_the_units_that_matter():
    activations = np.random.default_rng(0).random((400, 2000), "f")
    assert list(islice(select_units_greedily(activations, activations[:, [1500, 7]] * [3, 1]), 2)) == [
        1500,
        7,
    ]


def test_reconstruction_of_dependent_units_preserves_logits():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 200), "f")
    activations = np.column_stack([2 * a - b + 1, a * 1e-3, 0 * a, b * 100])
    head = [Dense(rng.normal(size=(4, 3)).astype("f"), np.ones(3, "f"))]
    folded = fit_reconstruction(activations, [3, 1, 2]).fold_into(head)
    np.testing.assert_allclose(
        forward(folded, activations[:, [3, 1, 2]]), forward(head, activations), atol=1e-3
    )
