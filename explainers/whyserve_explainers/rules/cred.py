"""CRED: an entropy decision tree on the features, with C4.5 pruning, converted to rules."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import betaincinv

from whyserve_explainers.rules.ruleset import Premise, Rule, Ruleset
from whyserve_explainers.rules.thresholds import floor_to_float32

if TYPE_CHECKING:
    from sklearn.tree import DecisionTreeClassifier

CONFIDENCE = 0.25  # C4.5's default.

Bounds = dict[tuple[int, bool], float]


def extract_cred_rules(
    values: np.ndarray, units: np.ndarray, classes: np.ndarray, *, max_rules: int, seed: int
) -> Ruleset:
    """Return at most `max_rules` disjoint rules, by decreasing support.

    Args:
        values: [rows, len(units)].
        units: The unit index of each column.
        classes: [rows] class indices to fit.
        max_rules: The maximum number of leaves.
        seed: Breaks ties between splits.
    """
    from sklearn.tree import DecisionTreeClassifier  # Slow to import, and only this method needs it.

    model = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=max_rules, random_state=seed)
    return convert_tree_to_rules(model.fit(values, classes), units, prune=True)


def convert_tree_to_rules(model: DecisionTreeClassifier, units: np.ndarray, *, prune: bool) -> Ruleset:
    """Return one rule per leaf. `units` holds the unit index of each input column."""
    tree = model.tree_
    left, right, sizes = tree.children_left, tree.children_right, tree.n_node_samples
    majority = tree.value[:, 0].argmax(axis=1)
    is_leaf = left < 0
    if prune:
        errors = estimate_pessimistic_errors(sizes, np.rint(sizes * (1 - tree.value[:, 0].max(axis=1))))
        for node in np.flatnonzero(~is_leaf)[::-1]:  # Children are numbered after their parents.
            subtree_errors = errors[left[node]] + errors[right[node]]
            both_leaves = is_leaf[left[node]] and is_leaf[right[node]]
            is_redundant = both_leaves and majority[left[node]] == majority[right[node]]
            is_leaf[node] = is_redundant or errors[node] <= subtree_errors
            errors[node] = min(errors[node], subtree_errors)

    def iter_leaves() -> Iterator[tuple[int, Bounds]]:
        stack: list[tuple[int, Bounds]] = [(0, {})]
        while stack:
            node, bounds = stack.pop()
            if is_leaf[node]:
                yield node, bounds
                continue
            # A deeper threshold on the same side of a unit is always tighter, and replaces the earlier one.
            unit, threshold = int(units[tree.feature[node]]), floor_to_float32(float(tree.threshold[node]))
            stack.append((left[node], bounds | {(unit, False): threshold}))
            stack.append((right[node], bounds | {(unit, True): threshold}))

    return Ruleset(
        tuple(
            Rule.from_conjunction(
                [Premise(*key, threshold) for key, threshold in bounds.items()],
                int(model.classes_[majority[node]]),
            )
            for node, bounds in sorted(iter_leaves(), key=lambda leaf: -sizes[leaf[0]])
        )
    )


def estimate_pessimistic_errors(sizes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """C4.5's estimate for a leaf: its size times the upper confidence bound of its error rate."""
    return sizes * betaincinv(errors + 1, sizes - errors, 1 - CONFIDENCE)
