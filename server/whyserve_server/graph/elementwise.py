"""Extracts the elementwise function between two layers: bias, BatchNorm, dropout and activation.

Exporters emit many different op sequences for these, so op types only delimit the chain. Its function is
measured by feeding probe values.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import tensorflow as tf

from whyserve_explainers.network.activations import Activation, identify_activation
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, describe_op
from whyserve_server.graph.precision import get_dtype_precision, upcast_to_float32

RESHAPES = {
    "Identity",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "EnsureShape",
    "StopGradient",
    "Cast",
}
_AFFINE = RESHAPES | {
    *("BiasAdd", "Add", "AddV2", "Sub", "Mul", "Neg", "RealDiv"),
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
}
_ELEMENTWISE = _AFFINE | {
    *("Relu", "Relu6", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Selu", "Softplus", "Softsign", "Exp", "Erf"),
    *("Erfc", "Pow", "Square", "Minimum", "Maximum", "ClipByValue", "Greater", "Less", "Select", "SelectV2"),
}
_GRID = np.linspace(-8, 8, 33)


@dataclass(frozen=True)
class Elementwise:
    """`activation(source * scale + shift) * post_scale + post_shift`. Each array is [units].

    `activated` is the activation's output tensor, or the end of the chain if there is no activation.
    """

    source: tf.Tensor
    scale: np.ndarray
    shift: np.ndarray
    activation: Activation
    activated: tf.Tensor
    post_scale: np.ndarray
    post_shift: np.ndarray


def skip_reshapes(graph: InlinedGraph, tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in RESHAPES and (sources := graph.get_data_inputs(tensor.op)):
        tensor = sources[0]
    return tensor


def find_elementwise_chain(graph: InlinedGraph, end: tf.Tensor) -> list[tf.Tensor]:
    """Return the bottleneck tensors of the elementwise chain that ends at `end`, its source first."""
    order = {op: index for index, op in enumerate(graph.ops)}
    chain, frontier = [end], {end}
    while True:
        latest = max(frontier, key=lambda tensor: order[tensor.op])
        if latest.op.type not in _ELEMENTWISE or not (sources := graph.get_data_inputs(latest.op)):
            return chain[::-1]
        frontier = frontier - {latest} | set(sources)
        if len(frontier) == 1:
            chain.extend(frontier)


def read_elementwise(graph: InlinedGraph, end: tf.Tensor, units: int) -> Elementwise:
    """Measure the chain that ends at `end`. `units` is the size of the last axis larger than 1."""
    path = find_elementwise_chain(graph, end)
    nonlinear_steps = [index for index, (a, b) in enumerate(pairwise(path)) if not _is_affine(graph, a, b)]
    first, last = (
        (nonlinear_steps[0], nonlinear_steps[-1] + 1) if nonlinear_steps else (len(path) - 1, len(path) - 1)
    )
    activation: Activation | None = Activation()
    if nonlinear_steps:
        responses = _probe_outputs(graph, path[first], path[last], _GRID, units)
        tolerance = get_dtype_precision(
            tensor.dtype for tensor in path[first : last + 1]
        ).elementwise_tolerance
        activation = (
            identify_activation(_GRID, responses[:, 0], tolerance)
            if np.allclose(responses, responses[:, :1], tolerance, tolerance)
            else None
        )
    if activation is None:
        raise UnsupportedGraph(f"{describe_op(path[last].op)} is not a known activation")
    scale, shift = _measure_affine(graph, path[: first + 1], units)
    post_scale, post_shift = _measure_affine(graph, path[last:], units)
    return Elementwise(path[0], scale, shift, activation, path[last], post_scale, post_shift)


def _is_affine(graph: InlinedGraph, start: tf.Tensor, end: tf.Tensor) -> bool:
    op = end.op
    is_single_op = len(sources := graph.get_data_inputs(op)) == 1 and sources[0] is start
    return (
        is_single_op
        and op.type in _AFFINE
        and not (op.type == "RealDiv" and graph.is_data_dependent(op.inputs[1]))
    )


def _measure_affine(graph: InlinedGraph, path: list[tf.Tensor], units: int) -> tuple[np.ndarray, np.ndarray]:
    if all(tensor.op.type in RESHAPES for tensor in path[1:]):
        return np.ones(units, np.float32), np.zeros(units, np.float32)
    # Large, so that rounding of the shift does not affect the measured scale. The first may overflow float16.
    for probe_value in (1024.0, 8.0):
        zero_output, probe_output = _probe_outputs(
            graph, path[0], path[-1], np.array([0, probe_value]), units
        ).astype(np.float64)
        if np.isfinite(probe_output).all():
            break
    return ((probe_output - zero_output) / probe_value).astype(np.float32), zero_output.astype(np.float32)


def _probe_outputs(
    graph: InlinedGraph, start: tf.Tensor, end: tf.Tensor, values: np.ndarray, units: int
) -> np.ndarray:
    """Return [values, units]: the value of `end` when `start` is filled with each of `values`."""
    example = graph.run(start)
    outputs = [graph.run(end, {start: np.full_like(example, value)}) for value in values]
    if outputs[0].size != example.size or example.size % units:
        raise UnsupportedGraph(f"{describe_op(end.op)} is not elementwise")
    return upcast_to_float32(np.stack([output.reshape(-1, units)[0] for output in outputs]))
