"""Normalization layers, from primitive ops. They use Rsqrt or Sqrt, as the relevance pass expects."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import RULES, register_rule
from whyserve_server.importing.onnx_graph.rules.elementwise import map_operands
from whyserve_server.importing.onnx_graph.values import (
    UnsupportedNode,
    Value,
    get_channels_last_layout,
    get_dtype,
    get_rank,
    get_storage,
    is_constant,
    normalize_axis,
    to_tensor,
    with_layout,
)


def _normalize_axes(x: Value, axes: Sequence[int], epsilon: float, is_centered: bool = True) -> Value:
    tensor, layout = get_storage(x)
    stored_axes = sorted(layout[axis] for axis in axes)
    if is_centered:
        tensor -= tf.reduce_mean(tensor, stored_axes, keepdims=True)
    variance = tf.reduce_mean(tf.square(tensor), stored_axes, keepdims=True)
    return with_layout(tensor * tf.math.rsqrt(variance + epsilon), layout)


def _apply_affine(x: Value, scale: Value, bias: Value) -> Value:
    scaled = map_operands(tf.multiply, x, scale)
    return scaled if bias is None else map_operands(tf.add, scaled, bias)


def _align_with_channels(vector: Value, rank: int) -> Value:
    shape = [-1] + [1] * (rank - 2)
    return vector.reshape(shape) if is_constant(vector) else tf.reshape(to_tensor(vector), shape)


def _get_trailing_axes(x: Value, axis: int) -> range:
    return range(normalize_axis(axis, get_rank(x)), get_rank(x))


@register_rule("LayerNormalization")
def convert_layer_normalization(
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Value:
    return _apply_affine(_normalize_axes(to_tensor(x), _get_trailing_axes(x, axis), epsilon), scale, bias)


@register_rule("RMSNormalization")
def convert_rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Value:
    normalized = _normalize_axes(to_tensor(x), _get_trailing_axes(x, axis), epsilon, is_centered=False)
    return _apply_affine(tf.cast(normalized, get_dtype(scale)), scale, None)


@register_rule("InstanceNormalization")
def convert_instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias = (_align_with_channels(vector, get_rank(x)) for vector in (scale, bias))
    return _apply_affine(_normalize_axes(x, range(2, get_rank(x)), epsilon), scale, bias)


@register_rule("BatchNormalization")
def convert_batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0, 1] = 0,
) -> Value:
    del momentum  # It only updates the running statistics, in training.
    if not all(map(is_constant, (scale, bias, mean, variance))):
        raise UnsupportedNode("non-constant parameters")
    if training_mode:  # PyTorch exports weight standardization this way.
        if not is_constant(x):
            raise UnsupportedNode("training_mode=1, which mixes the examples of a batch")
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes, np.float64), x.var(axes, np.float64)
    factors = scale.astype(np.float64) / np.sqrt(variance.astype(np.float64) + epsilon)
    scale, bias = (
        _align_with_channels(vector.astype(get_dtype(x).as_numpy_dtype), get_rank(x))
        for vector in (factors, bias.astype(np.float64) - mean.astype(np.float64) * factors)
    )
    return _apply_affine(x, scale, bias)


@register_rule("LpNormalization")
def convert_lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    return map_operands(tf.math.divide_no_nan, x, RULES[f"ReduceL{p}"](x, [axis]))


@register_rule("LRN")
def convert_local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size % 2 == 0 or get_rank(x) != 4:
        raise UnsupportedNode(f"size={size} on rank {get_rank(x)} (supported: odd sizes on rank 4)")
    layout = get_channels_last_layout(4)
    return with_layout(tf.nn.lrn(to_tensor(x, layout), size // 2, bias, alpha / size, beta), layout)
