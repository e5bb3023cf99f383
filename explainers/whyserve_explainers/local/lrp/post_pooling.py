"""An activation between a text CNN's pooling and its first dense layer. Most models have none."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from whyserve_explainers.network.activations import Activation, activate_scalar

_STEP = np.dtype(
    [("function", np.int64), ("alpha", np.float64), ("scale", np.float64), ("shift", np.float64)]
)


@dataclass(frozen=True)
class PostPoolingStep:
    """`activation(pooled * scale + shift)` for one filter."""

    activation: Activation
    scale: float
    shift: float


def pack_steps(steps: Sequence[PostPoolingStep]) -> np.ndarray:
    return np.array(
        [(step.activation.function, step.activation.alpha, step.scale, step.shift) for step in steps], _STEP
    )


@njit(cache=True)
def compute_features(pooled: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the first dense layer's input [filters]. `steps` has one record per filter, or is empty."""
    features = pooled.copy()
    for f, step in enumerate(steps):
        features[f] = activate_scalar(step.function, step.alpha, pooled[f] * step.scale + step.shift)
    return features
