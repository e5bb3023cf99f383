"""The dense layers of a text CNN, packed for kernels: forward passes and relevance propagation."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numba import njit

from whyserve_explainers.network.activations import activate
from whyserve_explainers.network.dense import Dense

_LAYER = np.dtype(
    [
        *((name, np.int64) for name in ("inputs", "units", "weights", "bias", "function")),
        ("alpha", np.float64),
    ]
)


class Ratio(IntEnum):
    """The LRP rule that distributes a unit's relevance. `ABSOLUTE` is LRP-A; LRP-0 is `SIGNED`, epsilon 0."""

    ABSOLUTE = 0
    SIGNED = 1


def pack_layers(dense_layers: Sequence[Dense]) -> tuple[np.ndarray, np.ndarray]:
    """Return one record of offsets per layer, and one flat array of all weights (unit-major) and biases."""
    layers = np.zeros(len(dense_layers), _LAYER)
    parts, offset = [], 0
    for index, dense in enumerate(dense_layers):
        inputs, units = dense.weights.shape
        activation = dense.activation
        layers[index] = (
            inputs,
            units,
            offset,
            offset + inputs * units,
            activation.function,
            activation.alpha,
        )
        parts += [dense.weights.T.ravel(), dense.bias]
        offset += (inputs + 1) * units
    return layers, np.concatenate(parts, dtype=np.float32)


@njit(cache=True, fastmath=True, inline="always")
def _apply_dense(
    layer: np.void, parameters: np.ndarray, inputs: np.ndarray, pre_activations: np.ndarray
) -> None:
    for unit in range(layer["units"]):
        row = np.uint64(layer["weights"] + unit * layer["inputs"])
        total = parameters[layer["bias"] + unit]
        for i in range(np.uint64(layer["inputs"])):
            total += parameters[row + i] * inputs[i]
        pre_activations[unit] = total


@njit(cache=True, fastmath=True)
def run_forward(features: np.ndarray, layers: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Return [2, layers + 1, max_width]: pre-activations and activations. Level 0 holds the features."""
    max_width = len(features)
    for layer in layers:
        max_width = max(max_width, layer.units)
    trace = np.zeros((2, len(layers) + 1, max_width), np.float32)
    for f, feature in enumerate(features):
        trace[1, 0, f] = feature
    for level, layer in enumerate(layers):
        pre_activations, outputs = trace[0, level + 1], trace[1, level + 1]
        _apply_dense(layer, parameters, trace[1, level], pre_activations)
        for unit in range(layer.units):
            outputs[unit] = pre_activations[unit]
        activate(layer.function, layer.alpha, outputs, layer.units)
    return trace


@njit(cache=True, fastmath=True, inline="always")
def compute_logits(
    pre_activations: np.ndarray, buffer: np.ndarray, layers: np.ndarray, parameters: np.ndarray
) -> None:
    """Convert the first layer's pre-activations to logits in place. Both arrays must fit the widest layer."""
    for level in range(1, len(layers)):
        previous_layer = layers[level - 1]
        for unit in range(previous_layer.units):
            buffer[unit] = pre_activations[unit]
        activate(previous_layer.function, previous_layer.alpha, buffer, previous_layer.units)
        _apply_dense(layers[level], parameters, buffer, pre_activations)


@njit(cache=True, fastmath=True)
def propagate_relevance(
    trace: np.ndarray, layers: np.ndarray, parameters: np.ndarray, ratio: int, epsilon: float
) -> np.ndarray:
    """Return the contributions [outputs, features], with each output's relevance set to 1 (Eq. 6)."""
    outputs = layers[-1].units
    upper_relevance = np.zeros((1, 1), np.float32)
    for level in range(len(layers) - 1, -1, -1):
        layer, inputs = layers[level], trace[1, level]
        count = np.uint64(layer.inputs)
        lower_relevance = np.zeros((outputs, layer.inputs), np.float32)
        for unit in range(layer.units):
            row = np.uint64(layer.weights + unit * layer.inputs)
            if trace[1, level + 1, unit] == 0 and level + 1 < len(layers):
                continue  # An inactive unit has no relevance.
            if ratio == Ratio.ABSOLUTE:
                denominator = np.float32(0)
                for i in range(count):
                    denominator += abs(parameters[row + i] * inputs[i])
            else:
                denominator = trace[0, level + 1, unit]
                denominator += np.float32(epsilon if denominator >= 0 else -epsilon)
            if abs(denominator) < 1e-30:
                continue
            is_output_layer = level + 1 == len(layers)  # An output unit has relevance only for itself.
            for output in range(unit, unit + 1) if is_output_layer else range(outputs):
                coefficient = (
                    np.float32(1) if is_output_layer else upper_relevance[output, unit]
                ) / denominator
                if coefficient != 0:
                    for i in range(count):
                        lower_relevance[output, i] += coefficient * parameters[row + i]
        for output in range(outputs):
            for i in range(count):
                lower_relevance[output, i] *= inputs[i]
        upper_relevance = lower_relevance
    return upper_relevance
