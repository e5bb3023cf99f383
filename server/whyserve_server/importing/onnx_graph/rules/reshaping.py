"""Ops that reshape, join, split, repeat and pad."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.rules.indexing import slice_tensor
from whyserve_server.importing.onnx_graph.values import (
    Dimension,
    Layout,
    Partial,
    UnsupportedNode,
    Value,
    choose_layout,
    equals,
    get_dimensions,
    get_maximum,
    get_rank,
    get_static_shape,
    get_storage,
    is_constant,
    is_static,
    reorder,
    to_axes,
    to_dimensions,
    to_elements,
    to_int64,
    to_numbers,
    to_tensor,
    with_layout,
)


def reshape_value(x: Value, sizes: Sequence[Dimension]) -> tf.Tensor:
    tensor, layout = get_storage(x)
    stored_axes = [axis for axis in layout if tensor.shape[axis] != 1]
    # Moving an axis of size 1, as after global pooling, needs no transposition.
    return tf.reshape(tensor if stored_axes == sorted(stored_axes) else to_tensor(x), to_int64(list(sizes)))


@register_rule("Reshape")
def convert_reshape(x: Value, shape: Value, *, allowzero: Literal[0, 1] = 0) -> Value:
    sizes = to_dimensions(shape)
    for axis, size in enumerate(sizes[: 0 if allowzero else get_rank(x)]):
        if equals(size, 0):
            sizes[axis] = get_dimensions(x)[axis]
        elif not is_static(size) and not isinstance(shape, Partial):
            sizes[axis] = tf.where(size == 0, to_int64(get_dimensions(x)[axis]), size)
    return reshape_value(x, _infer_remaining_size(x, sizes))


def _infer_remaining_size(x: Value, sizes: list[Dimension]) -> list[Dimension]:
    """Replace -1 by a static size if the dynamic sizes are those of `x`."""
    if not any(equals(size, -1) for size in sizes) or all(map(is_static, sizes)):
        return sizes
    input_sizes = get_dimensions(x)
    input_ids, output_ids = (
        sorted(id(size) for size in shape if not is_static(size)) for shape in (input_sizes, sizes)
    )
    total, known = (abs(math.prod(filter(is_static, shape))) for shape in (input_sizes, sizes))
    if input_ids != output_ids or not known:
        return sizes
    return [total // known if equals(size, -1) else size for size in sizes]


@register_rule("Flatten")
def convert_flatten(x: Value, *, axis: int = 1) -> Value:
    sizes = get_dimensions(x)
    row_count, width = math.prod(sizes[:axis]), math.prod(sizes[axis:])
    return reshape_value(x, [-1 if is_static(width) and width else row_count, width])


@register_rule("Squeeze")
def convert_squeeze(x: Value, axes: Value = None) -> Value:
    sizes = get_static_shape(x)
    if axes is None and None in sizes:
        raise UnsupportedNode("no `axes` and an input of dynamic shape")
    removed = to_axes(
        [axis for axis, size in enumerate(sizes) if size == 1] if axes is None else axes, len(sizes)
    )
    if not removed:
        return x
    tensor, layout = get_storage(x)
    return with_layout(tf.squeeze(tensor, [layout[axis] for axis in removed]), remove_axes(layout, removed))


def remove_axes(layout: Layout, axes: Sequence[int]) -> Layout:
    """Return the layout that remains when the ONNX `axes` are removed."""
    stored_axes = [stored_axis for axis, stored_axis in enumerate(layout) if axis not in axes]
    return tuple(map(sorted(stored_axes).index, stored_axes))


@register_rule("Unsqueeze")
def convert_unsqueeze(x: Value, axes: Value) -> Value:
    tensor, inserted = to_tensor(x), to_numbers(axes, "axes")
    for axis in sorted(to_axes(inserted, get_rank(x) + len(inserted))):
        tensor = tf.expand_dims(tensor, axis)
    return tensor


@register_rule("Transpose")
def convert_transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    if is_constant(x):
        return x.transpose(perm)
    tensor, layout = get_storage(x)
    if perm is not None and sorted(perm) != sorted(layout):
        raise ValueError(f"perm={perm} is not a permutation of {len(layout)} axes")
    return with_layout(tensor, layout[::-1] if perm is None else [layout[axis] for axis in perm])


@register_rule("Concat")
def convert_concat(*parts: Value, axis: int) -> Value:
    layout = choose_layout(parts)
    return with_layout(tf.concat([to_tensor(part, layout) for part in parts], layout[axis]), layout)


@register_rule("ConcatFromSequence")
def convert_concat_from_sequence(parts: list[Value], *, axis: int, new_axis: Literal[0, 1] = 0) -> Value:
    return convert_concat(
        *(convert_unsqueeze(part, [axis]) if new_axis else part for part in parts), axis=axis
    )


@register_rule("Split")
def convert_split(
    x: Value, split: Value = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> tuple[Value, ...]:
    tensor, layout = get_storage(x)
    if split is None:
        count, total = num_outputs or output_count, get_dimensions(x)[axis]
        size = (total + count - 1) // count
        sizes = [size] * (count - 1) + [total - size * (count - 1)]
    else:
        sizes = to_dimensions(split)
    # Pruning has a rule for equal parts.
    is_even = all(equals(size, sizes[0]) for size in sizes)
    parts = tf.split(tensor, len(sizes) if is_even else to_int64(sizes), layout[axis], num=len(sizes))
    return tuple(with_layout(part, layout) for part in parts)


@register_rule("SplitToSequence")
def convert_split_to_sequence(
    x: Value, split: Value = None, *, axis: int = 0, keepdims: Literal[0, 1] = 1
) -> list[Value]:
    sizes = split
    if split is None or not get_rank(split):
        if (total := get_static_shape(x)[axis]) is None:
            raise UnsupportedNode("a dynamic number of parts")
        (size,) = to_numbers(split, "split") or [1]
        sizes = [min(size, total - start) for start in range(0, total, size)]
    parts = convert_split(x, sizes, axis=axis, output_count=0)
    return [convert_squeeze(part, [axis]) if split is None and not keepdims else part for part in parts]


@register_rule("Expand")
def convert_expand(x: Value, shape: Value) -> Value:
    input_sizes, sizes = get_dimensions(x), []
    for size, target in itertools.zip_longest(input_sizes[::-1], to_dimensions(shape)[::-1], fillvalue=1):
        if equals(target, 1) or equals(size, target) or (is_static(size) and size != 1):
            sizes.append(size)
        elif is_static(target) or equals(size, 1):
            sizes.append(target)
        else:
            sizes.append(tf.where(target == 1, size, target))
    if len(sizes) == len(input_sizes) and all(map(equals, sizes[::-1], input_sizes, strict=True)):
        return x
    return tf.broadcast_to(to_tensor(x), to_int64(sizes[::-1]))


@register_rule("Tile")
def convert_tile(x: Value, repeats: Value) -> Value:
    tensor, layout = get_storage(x)
    return with_layout(tf.tile(tensor, to_int64(reorder(to_dimensions(repeats), layout))), layout)


@register_rule("Pad")
def convert_pad(
    x: Value,
    pads: Value,
    value: Value = None,
    axes: Value = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    (tensor, layout), amounts = get_storage(x), to_dimensions(pads)
    padded_axes = range(len(layout)) if axes is None else to_axes(axes, len(layout))
    paddings = [[0, 0] for _ in layout]
    for axis, *pair in zip(
        padded_axes, amounts[: len(padded_axes)], amounts[len(padded_axes) :], strict=True
    ):
        paddings[layout[axis]] = pair
    if all(equals(amount, 0) for amount in amounts):
        return x
    crops = [[get_maximum(-amount, 0) for amount in pair] for pair in paddings]  # Negative amounts crop.
    paddings = [[get_maximum(amount, 0) for amount in pair] for pair in paddings]
    if mode == "constant":
        (fill_value,) = ([] if value is None else to_elements(value)) or [0]
        return with_layout(_crop_tensor(pad_tensor(tensor, paddings, fill_value), crops), layout)
    tensor = _crop_tensor(tensor, crops)
    for axis, (size, (before, after)) in enumerate(zip(get_dimensions(tensor), paddings, strict=True)):
        if not (equals(before, 0) and equals(after, 0)):
            indices, last = tf.range(to_int64(-before), to_int64(size + after)), to_int64(size - 1)
            if mode == "reflect":
                indices = last - tf.abs(indices % tf.maximum(2 * last, 1) - last)
            indices = indices % size if mode == "wrap" else tf.clip_by_value(indices, 0, last)
            tensor = tf.gather(tensor, indices, axis=axis)
    return with_layout(tensor, layout)


def _crop_tensor(tensor: tf.Tensor, crops: Sequence[Sequence[Dimension]]) -> tf.Tensor:
    starts = [None if equals(before, 0) else before for before, _ in crops]
    stops = [
        None if equals(after, 0) else get_dimensions(tensor)[axis] - after
        for axis, (_, after) in enumerate(crops)
    ]
    return slice_tensor(tensor, starts, stops, [1] * len(crops))


def pad_tensor(tensor: tf.Tensor, paddings: Sequence[Sequence[Dimension]], fill_value: Any = 0) -> tf.Tensor:
    amounts = [amount for pair in paddings for amount in pair]
    if all(equals(amount, 0) for amount in amounts):
        return tensor
    if is_static(fill_value) and fill_value:
        fill_value = tf.constant(np.array(fill_value, tensor.dtype.as_numpy_dtype))
    padded = tf.pad(tensor, tf.cast(to_int64(paddings), tf.int32), constant_values=fill_value)
    # TensorFlow infers no size if any amount is dynamic.
    padded.set_shape(
        [
            size + sum(pair) if size is not None and all(map(is_static, pair)) else None
            for size, pair in zip(tensor.shape, paddings, strict=True)
        ]
    )
    return padded


@register_rule("DepthToSpace")
def convert_depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch_size, depth, height, width = get_dimensions(x)
    channel_count = depth // blocksize**2
    parts = (blocksize, blocksize, channel_count) if mode == "DCR" else (channel_count, blocksize, blocksize)
    blocks = reshape_value(x, [batch_size, *parts, height, width])
    blocks = tf.transpose(blocks, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return reshape_value(blocks, [batch_size, channel_count, height * blocksize, width * blocksize])


@register_rule("SpaceToDepth")
def convert_space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch_size, depth, height, width = get_dimensions(x)
    height, width = height // blocksize, width // blocksize
    blocks = reshape_value(x, [batch_size, depth, height, blocksize, width, blocksize])
    blocks = tf.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape_value(blocks, [batch_size, depth * blocksize**2, height, width])
