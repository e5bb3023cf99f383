"""Dense layers as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from whyserve_explainers.network.activations import Activation


@dataclass(frozen=True)
class Dense:
    """`weights` is [inputs, units] and `bias` is [units]."""

    weights: np.ndarray
    bias: np.ndarray
    activation: Activation = field(default_factory=Activation)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        pre_activations = inputs @ self.weights + self.bias
        return pre_activations if self.activation.is_linear else self.activation(pre_activations)

    def select_units(self, units: Sequence[int]) -> Dense:
        return Dense(self.weights[:, list(units)], self.bias[list(units)], self.activation)

    def fold_input_affine(self, scale: np.ndarray, shift: np.ndarray) -> Dense:
        """Return the layer that computes `self(x * scale + shift)` from `x`. Both arguments are [inputs]."""
        return Dense(self.weights * scale[:, None], self.bias + shift @ self.weights, self.activation)


def forward(layers: Sequence[Dense], inputs: np.ndarray) -> np.ndarray:
    """Map [rows, inputs] to [rows, units of the last layer]."""
    for layer in layers:
        inputs = layer(inputs)
    return inputs
