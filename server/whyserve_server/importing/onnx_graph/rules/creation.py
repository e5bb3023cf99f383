"""Ops that create constants, shapes, ranges and sequences."""

import math
from typing import Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.values import (
    Value,
    convert_dtype,
    get_dimensions,
    get_dtype,
    get_rank,
    normalize_axis,
    pack_elements,
    to_dimensions,
    to_elements,
    to_int64,
    to_numbers,
    to_tensor,
    widen_dtype,
)


@register_rule("Constant")
def convert_constant(
    *,
    value: Value = None,
    value_float: Value = None,
    value_floats: Value = None,
    value_int: Value = None,
    value_ints: Value = None,
) -> Value:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@register_rule("ConstantOfShape")
def convert_constant_of_shape(shape: Value, *, value: Value = None) -> Value:
    return tf.fill(to_int64(to_dimensions(shape)), np.float32(0) if value is None else value.reshape(()))


@register_rule("Shape")
def convert_shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = get_dimensions(x)[start:end]
    return pack_elements(sizes, [len(sizes)], tf.int64)


@register_rule("Size")
def convert_size(x: Value) -> Value:
    return pack_elements([math.prod(get_dimensions(x))], [], tf.int64)


@register_rule("Range")
def convert_range(start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Value:
    first, end, step = (tf.reshape(to_tensor(value), []) for value in (start, limit, delta))
    count = tf.math.ceil((tf.cast(end, tf.float64) - tf.cast(first, tf.float64)) / tf.cast(step, tf.float64))
    # Unlike ONNX, `tf.range(first, end, step)` fails on an empty range.
    indices = tf.range(tf.maximum(tf.cast(count, tf.int64), 0))
    return first + tf.cast(indices, first.dtype) * step


@register_rule("EyeLike")
def convert_eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return tf.cast(
        _build_diagonal_offsets(x) == k, get_dtype(x) if dtype is None else widen_dtype(convert_dtype(dtype))
    )


@register_rule("Trilu")
def convert_trilu(x: Value, k: Value = None, *, upper: Literal[0, 1] = 1) -> Value:
    offsets, (diagonal,) = _build_diagonal_offsets(x), [0] if k is None else to_dimensions(k)
    keep_mask = offsets >= diagonal if upper else offsets <= diagonal
    return tf.where(keep_mask, to_tensor(x), tf.zeros([], get_dtype(x)))


def _build_diagonal_offsets(x: Value) -> tf.Tensor:
    rows, columns = (tf.range(to_int64(size)) for size in get_dimensions(x)[-2:])
    return columns - rows[:, None]


@register_rule("OneHot")
def convert_one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    class_count = tf.cast(to_elements(depth)[0], tf.int64)
    classes, (off_value, on_value) = tf.cast(to_tensor(indices), tf.int64), to_elements(values)
    return tf.one_hot(
        tf.where(classes < 0, classes + class_count, classes),
        tf.cast(class_count, tf.int32),
        on_value,
        off_value,
        normalize_axis(axis, get_rank(indices) + 1),
        get_dtype(values),
    )


@register_rule("SequenceConstruct")
def convert_sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@register_rule("SequenceEmpty")
def convert_sequence_empty(*, dtype: int = 1) -> list[Value]:
    convert_dtype(dtype)
    return []


@register_rule("SequenceInsert")
def convert_sequence_insert(sequence: list[Value], item: Value, position: Value = None) -> list[Value]:
    (index,) = to_numbers(position, "position") or [len(sequence)]
    return [*sequence[:index], item, *sequence[index:]]


@register_rule("SequenceAt")
def convert_sequence_at(sequence: list[Value], position: Value) -> Value:
    return sequence[to_numbers(position, "position")[0]]


@register_rule("SequenceLength")
def convert_sequence_length(sequence: list[Value]) -> Value:
    return np.array(len(sequence), np.int64)
