"""Reductions, and other ops along an axis."""

from collections.abc import Callable
from typing import Literal

import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import RULES, Rule, register_rule
from whyserve_server.importing.onnx_graph.rules.reshaping import convert_flatten, remove_axes, reshape_value
from whyserve_server.importing.onnx_graph.values import (
    Layout,
    Value,
    get_dimensions,
    get_rank,
    get_storage,
    normalize_axis,
    to_axes,
    to_dimensions,
    to_tensor,
    with_layout,
)

type Reduction = Callable[[tf.Tensor, list[int], bool], tf.Tensor]

_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, *arguments: tf.reduce_sum(tf.abs(x), *arguments),
    "ReduceL2": lambda x, *arguments: tf.sqrt(tf.reduce_sum(tf.square(x), *arguments)),
    "ReduceLogSum": lambda x, *arguments: tf.math.log(tf.reduce_sum(x, *arguments)),
    "ReduceLogSumExp": tf.reduce_logsumexp,
    "ReduceMax": lambda x, *arguments: (tf.reduce_any if x.dtype.is_bool else tf.reduce_max)(x, *arguments),
    "ReduceMean": tf.reduce_mean,
    "ReduceMin": lambda x, *arguments: (tf.reduce_all if x.dtype.is_bool else tf.reduce_min)(x, *arguments),
    "ReduceProd": tf.reduce_prod,
    "ReduceSum": tf.reduce_sum,
    "ReduceSumSquare": lambda x, *arguments: tf.reduce_sum(tf.square(x), *arguments),
}


def _create_reduction_rule(function: Reduction) -> Rule:
    def convert_reduction(
        x: Value, axes: Value = None, *, keepdims: Literal[0, 1] = 1, noop_with_empty_axes: Literal[0, 1] = 0
    ) -> Value:
        tensor, layout = get_storage(x)
        reduced_axes = to_axes(axes, len(layout)) or (
            [] if noop_with_empty_axes else list(range(len(layout)))
        )
        result = function(tensor, sorted(layout[axis] for axis in reduced_axes), bool(keepdims))
        return with_layout(result, layout if keepdims else remove_axes(layout, reduced_axes))

    return convert_reduction


RULES.update({op_type: _create_reduction_rule(function) for op_type, function in _REDUCTIONS.items()})


@register_rule("GlobalAveragePool")
def convert_global_average_pool(x: Value) -> Value:
    return RULES["ReduceMean"](x, list(range(2, get_rank(x))))


@register_rule("GlobalMaxPool")
def convert_global_max_pool(x: Value) -> Value:
    return RULES["ReduceMax"](x, list(range(2, get_rank(x))))


def _create_index_rule(function: Callable[[tf.Tensor, int], tf.Tensor]) -> Rule:
    def convert_index_reduction(
        x: Value, *, axis: int = 0, keepdims: Literal[0, 1] = 1, select_last_index: Literal[0, 1] = 0
    ) -> Value:
        tensor, axis = to_tensor(x), normalize_axis(axis, get_rank(x))
        if select_last_index:
            indices = get_dimensions(x)[axis] - 1 - function(tf.reverse(tensor, [axis]), axis)
        else:
            indices = function(tensor, axis)
        return tf.expand_dims(indices, axis) if keepdims else indices

    return convert_index_reduction


RULES.update(ArgMax=_create_index_rule(tf.argmax), ArgMin=_create_index_rule(tf.argmin))


def _move_axis_last(x: Value, axis: int) -> tuple[tf.Tensor, Layout]:
    rank = get_rank(x)
    axis = normalize_axis(axis, rank)
    layout = (*range(axis), rank - 1, *range(axis, rank - 1))
    return to_tensor(x, layout), layout


def _create_softmax_rule(function: Callable[[tf.Tensor], tf.Tensor]) -> Rule:
    def convert_softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
        axis = normalize_axis((1 if opset < 13 else -1) if axis is None else axis, get_rank(x))
        if opset < 13 and axis < get_rank(x) - 1:  # These opsets normalize over all axes from `axis` on.
            return reshape_value(function(convert_flatten(x, axis=axis)), get_dimensions(x))
        tensor, layout = _move_axis_last(x, axis)
        return with_layout(function(tensor), layout)

    return convert_softmax


RULES.update(
    Softmax=_create_softmax_rule(tf.nn.softmax),
    LogSoftmax=_create_softmax_rule(tf.nn.log_softmax),
    Hardmax=_create_softmax_rule(lambda x: tf.one_hot(tf.argmax(x, -1), tf.shape(x)[-1], dtype=x.dtype)),
)


@register_rule("CumSum")
def convert_cumulative_sum(
    x: Value, axis: Value, *, exclusive: Literal[0, 1] = 0, reverse: Literal[0, 1] = 0
) -> Value:
    return tf.cumsum(to_tensor(x), to_axes(axis, get_rank(x))[0], bool(exclusive), bool(reverse))


@register_rule("TopK")
def convert_top_k(
    x: Value, k: Value, *, axis: int = -1, largest: Literal[0, 1] = 1, sorted: Literal[0, 1] = 1
) -> tuple[Value, Value]:
    """The order for `sorted=0` is unspecified, so the result is always sorted."""
    tensor, layout = _move_axis_last(x, axis)
    keys = tensor if largest else tf.bitwise.invert(tensor) if tensor.dtype.is_integer else -tensor
    indices = tf.math.top_k(keys, tf.cast(to_dimensions(k)[0], tf.int32)).indices
    values = tf.gather(tensor, indices, batch_dims=len(layout) - 1)
    return with_layout(values, layout), with_layout(tf.cast(indices, tf.int64), layout)
