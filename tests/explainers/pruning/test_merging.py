from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.merging import (
    UnitGroup,
    merge_complements,
    merge_duplicates,
    merge_while_faithful,
)

A, B = expit(4 * np.random.default_rng(0).normal(size=(2, 500))).astype("f")


def sample_head(units, seed=0):
    rng = np.random.default_rng(seed)
    return [Dense(rng.normal(size=(units, 4)).astype("f"), rng.normal(size=4).astype("f"))]


@pytest.mark.parametrize(
    ("merge", "is_sigmoid", "third", "group"),
    [
        (merge_duplicates, True, A, UnitGroup(0, duplicates=(2,))),
        (merge_duplicates, False, 3 * A + 1, UnitGroup(0, duplicates=(2,))),
        (merge_complements, True, 1 - A, UnitGroup(0, complements=(2,))),
        (merge_complements, False, 5 - 2 * A, UnitGroup(0, complements=(2,))),
        (merge_while_faithful, True, 1 - A, UnitGroup(0, complements=(2,))),
        (merge_while_faithful, False, 2 * A, UnitGroup(0, duplicates=(2,))),
    ],
)
def test_exact_copies_and_opposites_merge_with_the_logits_unchanged(merge, is_sigmoid, third, group):
    activations, head = np.column_stack([A, B, third]), sample_head(3)
    merged = merge(activations, head, is_sigmoid=is_sigmoid)
    assert merged.groups == [group, UnitGroup(1)]
    np.testing.assert_allclose(
        forward(merged.head, activations[:, :2]), forward(head, activations), atol=1e-4
    )


@settings(max_examples=25, deadline=None)
@given(seed=st.integers(0, 10_000), units=st.integers(1, 12), threshold=st.floats(0.6, 1))
def test_every_pair_in_a_group_passes_equation_5_and_no_two_groups_could_join(seed, units, threshold):
    rng = np.random.default_rng(seed)
    activations = expit(rng.normal(size=(40, 2)) @ rng.normal(size=(2, units))).astype("f")
    merged = merge_duplicates(activations, sample_head(units), is_sigmoid=True, threshold=threshold)

    def compute_min_similarity(members):
        pairs = combinations(activations.T[members], 2)
        return min((1 - sum(abs(a - b)) / len(a) for a, b in pairs), default=1)

    groups = [[group.unit, *group.duplicates] for group in merged.groups]
    assert sorted(unit for members in groups for unit in members) == list(range(units))
    assert all(compute_min_similarity(members) >= threshold - 1e-5 for members in groups)
    assert all(
        compute_min_similarity(first + other) < threshold + 1e-5 for first, other in combinations(groups, 2)
    )


def test_sparse_relu_units_stay_apart_and_dead_ones_become_one():
    sparse = (np.random.default_rng(0).normal(size=(500, 6)) - 1.5).clip(0).astype("f")
    activations = np.column_stack([sparse, np.zeros((500, 3), "f")])
    merged = merge_duplicates(activations, sample_head(9), is_sigmoid=False)
    assert merged.groups == [*map(UnitGroup, range(6)), UnitGroup(6, duplicates=(7, 8))]


def test_an_audit_keeps_similar_units_whose_difference_decides_the_class():
    activations = np.column_stack([A, A + 0.05 * (B - 0.5), B[::-1], B[::-1]])
    head = [Dense(np.array([[1, -1], [-1, 1], [0, 0], [0, 0]], "f"), np.zeros(2, "f"))]
    assert merge_while_faithful(activations, head, is_sigmoid=True).groups == [
        UnitGroup(0),
        UnitGroup(1),
        UnitGroup(2, (3,)),
    ]
