"""Formal verification that the head predicts a rule's class at every point that matches the rule."""

from collections.abc import Sequence

import numpy as np

from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.rules.ruleset import Rule

_MARGIN = 1e-4  # Allows for float32 rounding in the deployed model.
_LIMITS = {
    ActivationType.SIGMOID: (0, 1),
    ActivationType.UNIT_CLIP: (0, 1),
    ActivationType.TANH: (-1, 1),
    ActivationType.RELU6: (0, 6),
    ActivationType.RELU: (0, -np.inf),
}


def compute_unit_ranges(
    activation: Activation, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the observed [units] ranges, widened to the activation's bounds where it has any."""
    floor, ceiling = _LIMITS.get(activation.function, (np.inf, -np.inf))
    return np.minimum(low, floor), np.maximum(high, ceiling)


def is_proved(rule: Rule, head: Sequence[Dense], low: np.ndarray, high: np.ndarray) -> bool:
    """Whether every point between `low` and `high` [units] that matches `rule` provably gets its class.

    Exact for a one-layer head. A deeper head uses interval bound propagation, which is sound but incomplete.
    """
    inner_low, inner_high = low.astype(np.float64), high.astype(np.float64)
    for premise in rule.premises:
        if premise.on:
            inner_low[premise.unit] = max(inner_low[premise.unit], premise.threshold)
        else:
            inner_high[premise.unit] = min(inner_high[premise.unit], premise.threshold)
    *hidden, last = head
    margin_weights = np.delete(last.weights[:, [rule.class_index]] - last.weights, rule.class_index, axis=1)
    margin_bias = np.delete(last.bias[rule.class_index] - last.bias, rule.class_index)

    if rule.at_least == len(rule.premises):
        for layer in hidden:
            if layer.activation.function > ActivationType.EXPONENTIAL or layer.activation.alpha < 0:
                return False  # Not monotonic, so the interval's endpoints do not bound it.
            middle = (inner_low + inner_high) / 2 @ layer.weights + layer.bias
            radius = (inner_high - inner_low) / 2 @ np.abs(layer.weights)
            inner_low, inner_high = layer.activation(middle - radius), layer.activation(middle + radius)
        return bool(
            (
                _compute_min_products(margin_weights, inner_low, inner_high).sum(axis=0) + margin_bias
                > _MARGIN
            ).all()
        )

    premise_units = [premise.unit for premise in rule.premises]
    if hidden or len(set(premise_units)) < len(premise_units):
        return False
    # The worst case satisfies only the premises that contribute least to the margin.
    unbound = _compute_min_products(margin_weights, low, high)
    contributions = np.sort(
        (_compute_min_products(margin_weights, inner_low, inner_high) - unbound)[premise_units], axis=0
    )
    return bool(
        (unbound.sum(axis=0) + contributions[: rule.at_least].sum(axis=0) + margin_bias > _MARGIN).all()
    )


def _compute_min_products(weights: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.minimum(weights * low[:, None], weights * high[:, None])
