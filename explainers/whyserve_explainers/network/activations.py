"""The activation functions of extracted layers, compiled so that Numba kernels can call them."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numba import njit


class ActivationType(IntEnum):
    LINEAR = 0
    RELU = 1
    RELU6 = 2
    UNIT_CLIP = 3
    LEAKY_RELU = 4
    SIGMOID = 5
    TANH = 6
    ELU = 7
    SELU = 8
    SOFTPLUS = 9
    SOFTSIGN = 10
    EXPONENTIAL = 11
    GELU = 12
    GELU_TANH = 13
    SWISH = 14
    HARD_SWISH = 15
    MISH = 16


@dataclass(frozen=True)
class Activation:
    """`alpha` is the negative slope of leaky ReLU, or the negative saturation scale of ELU."""

    function: ActivationType = ActivationType.LINEAR
    alpha: float = 0.0

    @property
    def name(self) -> str:
        return self.function.name.lower()

    @property
    def is_linear(self) -> bool:
        return self.function == ActivationType.LINEAR

    @property
    def is_strictly_increasing(self) -> bool:
        if self.function in (ActivationType.LEAKY_RELU, ActivationType.ELU):
            return self.alpha > 0
        return self.is_linear or ActivationType.SIGMOID <= self.function <= ActivationType.EXPONENTIAL

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return a new float32 array of the same shape."""
        result = np.array(values, dtype=np.float32, order="C")
        activate(int(self.function), self.alpha, result.reshape(-1), result.size)
        return result


@njit(cache=True, inline="always")
def activate(function: int, alpha: float, values: np.ndarray, count: int) -> None:
    """Apply `function` to the first `count` values, in place."""
    if function == ActivationType.RELU:  # A separate loop, so that it vectorizes.
        for i in range(count):
            values[i] = max(values[i], np.float32(0))
    elif function != ActivationType.LINEAR:
        for i in range(count):
            values[i] = activate_scalar(function, alpha, np.float64(values[i]))


@njit(cache=True)
def activate_scalar(function: int, alpha: float, x: float) -> float:
    if function == ActivationType.LINEAR:
        return x
    if function == ActivationType.RELU:
        return max(x, 0.0)
    if function == ActivationType.RELU6:
        return min(max(x, 0.0), 6.0)
    if function == ActivationType.UNIT_CLIP:
        return min(max(x, 0.0), 1.0)
    if function == ActivationType.LEAKY_RELU:
        return x if x > 0 else alpha * x
    if function == ActivationType.SIGMOID:
        return 1 / (1 + math.exp(-x))
    if function == ActivationType.TANH:
        return math.tanh(x)
    if function == ActivationType.ELU:
        return x if x > 0 else alpha * math.expm1(x)
    if function == ActivationType.SELU:
        return 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * math.expm1(x))
    if function == ActivationType.SOFTSIGN:
        return x / (1 + abs(x))
    if function == ActivationType.EXPONENTIAL:
        return math.exp(x)
    if function == ActivationType.GELU:
        return x * (1 + math.erf(x / math.sqrt(2))) / 2
    if function == ActivationType.GELU_TANH:
        return x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    if function == ActivationType.SWISH:
        return x / (1 + math.exp(-x))
    if function == ActivationType.HARD_SWISH:
        return x * min(max(x + 3, 0.0), 6.0) / 6
    softplus = max(x, 0.0) + math.log1p(math.exp(-abs(x)))
    if function == ActivationType.SOFTPLUS:
        return softplus
    if function == ActivationType.MISH:
        return x * math.tanh(softplus)
    raise ValueError("unknown activation")


def identify_activation(
    inputs: np.ndarray, outputs: np.ndarray, tolerance: float = 1e-5
) -> Activation | None:
    """Return the activation that best maps `inputs` to `outputs`, or None if none is within `tolerance`.

    `inputs` ascend and span -1. `tolerance` is both relative and absolute.
    """
    at_minus_one = float(np.interp(-1, inputs, outputs))
    alphas = {ActivationType.LEAKY_RELU: -at_minus_one, ActivationType.ELU: at_minus_one / math.expm1(-1)}
    candidates = (Activation(function, alphas.get(function, 0.0)) for function in ActivationType)
    matches = [
        candidate for candidate in candidates if np.allclose(candidate(inputs), outputs, tolerance, tolerance)
    ]
    return min(matches, key=lambda match: np.abs(match(inputs) - outputs).sum(), default=None)
