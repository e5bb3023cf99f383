"""Ops that slice, gather and scatter."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.values import (
    Dimension,
    UnsupportedNode,
    Value,
    equals,
    get_dimensions,
    get_maximum,
    get_rank,
    get_static_shape,
    get_storage,
    is_constant,
    is_static,
    normalize_axis,
    reorder,
    to_axes,
    to_dimensions,
    to_int64,
    to_numbers,
    to_tensor,
    to_weight,
    with_layout,
)

_MAX_INT32 = 2**31 - 1  # Exporters write this, or more, for "to the end".
_SCATTER_FUNCTIONS = {
    "none": tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "max": tf.tensor_scatter_nd_max,
    "min": tf.tensor_scatter_nd_min,
}


def slice_tensor(
    tensor: tf.Tensor, starts: Sequence[Dimension], stops: Sequence[Dimension], steps: Sequence[int]
) -> tf.Tensor:
    """Slice every axis as Python does, with None for an open bound."""
    if all(bound is None for bound in (*starts, *stops)) and set(steps) <= {1}:
        return tensor
    begin, end = (to_int64([0 if bound is None else bound for bound in bounds]) for bounds in (starts, stops))
    begin_mask, end_mask = (
        sum(1 << axis for axis, bound in enumerate(bounds) if bound is None) for bounds in (starts, stops)
    )
    return tf.strided_slice(tensor, begin, end, to_int64(list(steps)), begin_mask, end_mask)


@register_rule("Slice")
def convert_slice(x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> Value:
    rank, first_indices = get_rank(x), to_dimensions(starts)
    slices: list[tuple[Dimension, Dimension, int]] = [(None, None, 1)] * rank
    for axis, start, stop, step in zip(
        range(len(first_indices)) if axes is None else to_axes(axes, rank),
        first_indices,
        to_dimensions(ends),
        to_numbers(steps, "steps") or [1] * len(first_indices),
        strict=True,
    ):
        static_size = get_static_shape(x)[axis]
        if step < 0:  # ONNX clamps the start to the first element, where Python gives an empty slice.
            start = get_maximum(start, -get_dimensions(x)[axis])
        start, stop, step = (
            max(-_MAX_INT32, min(number, _MAX_INT32)) if is_static(number) else number
            for number in (start, stop, step)
        )
        is_to_end = step > 0 and is_static(stop) and stop >= (static_size or _MAX_INT32)
        slices[axis] = None if step > 0 and equals(start, 0) else start, None if is_to_end else stop, step
    tensor, layout = get_storage(x)
    return with_layout(slice_tensor(tensor, *zip(*reorder(slices, layout), strict=True)), layout)


def _wrap_indices(indices: Value, size: Dimension) -> tf.Tensor:
    """Resolve negative indices. An index that is out of range stays so, and fails when the graph runs."""
    if is_constant(indices) and (indices >= 0).all():
        return tf.constant(indices.astype(np.int64))
    tensor = tf.cast(to_tensor(indices), tf.int64)
    return tf.where(tensor < 0, tensor + to_int64(size), tensor)


@register_rule("Gather")
def convert_gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis(axis, get_rank(x))
    if is_constant(indices) and not indices.ndim:
        return to_tensor(x)[(*[slice(None)] * axis, int(indices))]
    # Gathering from the variable itself does not read the whole embedding table.
    source = to_weight(x) if is_constant(x) else to_tensor(x)
    return tf.gather(source, _wrap_indices(indices, get_dimensions(x)[axis]), axis=axis)


def _build_coordinates(x: Value, indices: Value, axis: int) -> tf.Tensor:
    """Return the full coordinates in `x` of each element of `indices`, along a new last axis."""
    sizes, axis = get_dimensions(indices), normalize_axis(axis, get_rank(x))
    coordinates = [
        tf.broadcast_to(
            tf.reshape(tf.range(to_int64(size)), [-1] + [1] * (len(sizes) - index - 1)), to_int64(sizes)
        )
        for index, size in enumerate(sizes)
    ]
    coordinates[axis] = _wrap_indices(indices, get_dimensions(x)[axis])
    return tf.stack(coordinates, -1)


@register_rule("GatherElements")
def convert_gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    sizes, axis = get_dimensions(indices), normalize_axis(axis, get_rank(x))
    # A batched gather needs no coordinate tensor, which would be `rank` times the size of the output.
    stops = [
        None if index == axis or equals(size, data_size) else size
        for index, (size, data_size) in enumerate(zip(sizes, get_dimensions(x), strict=True))
    ]
    layout = (*range(axis), len(sizes) - 1, *range(axis, len(sizes) - 1))
    source = slice_tensor(to_tensor(x), [None] * len(sizes), stops, [1] * len(sizes))
    positions = to_tensor(_wrap_indices(indices, get_dimensions(x)[axis]), layout)
    return with_layout(tf.gather(to_tensor(source, layout), positions, batch_dims=len(sizes) - 1), layout)


def _wrap_coordinates(x: Value, indices: Value, first_axis: int = 0) -> tf.Tensor:
    if (axis_count := get_static_shape(indices)[-1]) is None:
        raise UnsupportedNode("`indices` whose last axis is dynamic")
    return _wrap_indices(indices, get_dimensions(x)[first_axis : first_axis + axis_count])


@register_rule("GatherND")
def convert_gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return tf.gather_nd(to_tensor(x), _wrap_coordinates(x, indices, batch_dims), batch_dims)


@register_rule("ScatterND")
def convert_scatter_nd(
    x: Value, indices: Value, updates: Value, *, reduction: Literal["none", "add", "max", "min"] = "none"
) -> Value:
    coordinates = _wrap_coordinates(x, indices)
    axis_count = coordinates.shape[-1]
    rows = tf.reshape(to_tensor(updates), to_int64([-1, *get_dimensions(x)[axis_count:]]))
    return _SCATTER_FUNCTIONS[reduction](to_tensor(x), tf.reshape(coordinates, [-1, axis_count]), rows)


@register_rule("ScatterElements", "Scatter")
def convert_scatter_elements(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "max", "min"] = "none",
) -> Value:
    return convert_scatter_nd(x, _build_coordinates(x, indices, axis), updates, reduction=reduction)


@register_rule("NonZero")
def convert_non_zero(x: Value) -> Value:
    return tf.transpose(tf.where(tf.cast(to_tensor(x), tf.bool)))


@register_rule("Compress")
def convert_compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    tensor = tf.reshape(to_tensor(x), [-1]) if axis is None else to_tensor(x)
    return tf.gather(tensor, tf.where(to_tensor(condition))[:, 0], axis=axis or 0)


@register_rule("ReverseSequence")
def convert_reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return tf.reverse_sequence(to_tensor(x), to_tensor(lengths), time_axis, batch_axis)
