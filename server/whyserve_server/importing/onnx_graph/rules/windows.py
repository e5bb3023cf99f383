"""Convolution and pooling. They run channels-last, in the forms whose gradients TensorFlow has on the CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.rules.indexing import slice_tensor
from whyserve_server.importing.onnx_graph.rules.reshaping import (
    convert_pad,
    convert_transpose,
    pad_tensor,
    reshape_value,
)
from whyserve_server.importing.onnx_graph.values import (
    Dimension,
    UnsupportedNode,
    Value,
    equals,
    get_channels_last_layout,
    get_dimensions,
    get_dtype,
    get_maximum,
    get_rank,
    get_static_shape,
    is_constant,
    to_int64,
    to_tensor,
    with_layout,
)

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window:
    """The geometry of a sliding window over `x`. A 1-D window becomes 2-D, with a height of 1.

    `tensor` is `x`, channels-last. `paddings` has a (before, after) pair for each of its axes.
    """

    def __init__(
        self,
        x: Value,
        kernel_shape: Sequence[int],
        strides: list[int] | None,
        dilations: list[int] | None,
        pads: list[int] | None,
        auto_pad: str,
    ) -> None:
        self._axis_count = count = get_rank(x) - 2
        if not 1 <= count <= 3:
            raise UnsupportedNode(f"{count} spatial axes (supported: 1 to 3)")
        self._layout = get_channels_last_layout(count + 2)
        self.tensor, pads = to_tensor(x, self._layout), pads or [0] * 2 * count
        self.kernel_shape, self.strides, self.dilations = (
            [1] * (count == 1) + list(values or [1] * count) for values in (kernel_shape, strides, dilations)
        )
        pairs = [(0, 0)] * (count == 1) + list(zip(pads[:count], pads[count:], strict=True))
        if count == 1:
            self.tensor = tf.expand_dims(self.tensor, 1)
        self._spans = [
            (size - 1) * dilation + 1
            for size, dilation in zip(self.kernel_shape, self.dilations, strict=True)
        ]
        if auto_pad.startswith("SAME"):
            pairs = [self._compute_same_padding(axis, auto_pad) for axis in range(len(pairs))]
        self.paddings = [(0, 0), *pairs, (0, 0)]

    def _compute_same_padding(self, axis: int, auto_pad: str) -> tuple[Dimension, Dimension]:
        stride, total = self.strides[axis], self._spans[axis] - 1
        if stride > 1:
            total = get_maximum(total - (get_dimensions(self.tensor)[axis + 1] - 1) % stride, 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        return before, total - before

    def compute_ceil_paddings(self) -> list[tuple[Dimension, Dimension]]:
        """Return the further padding that completes a last window, unless that starts in the padding."""
        paddings: list[tuple[Dimension, Dimension]] = []
        for size, (before, after), span, stride in zip(
            get_dimensions(self.tensor)[1:-1], self.paddings[1:-1], self._spans, self.strides, strict=True
        ):
            last_start = -get_maximum(
                (span - size - before - after) // stride, -((size + before - 1) // stride)
            )
            paddings.append((0, get_maximum(last_start * stride + span - size - before - after, 0)))
        return [(0, 0), *paddings, (0, 0)]

    def apply_function(
        self,
        function: Callable[[tf.Tensor, list[int]], tf.Tensor],
        padded: tf.Tensor,
        supports_strides: bool = True,
    ) -> tf.Tensor:
        """`function(tensor, strides)` applies the window with no padding and no dilation."""
        ones = [1] * len(self.strides)
        if self.dilations == ones and supports_strides:
            return function(padded, self.strides)
        result = tf.nn.with_space_to_batch(padded, self.dilations, "VALID", lambda x, *_: function(x, ones))
        open_bounds = [None] * padded.shape.rank
        return slice_tensor(result, open_bounds, open_bounds, [1, *self.strides, 1])

    def restore_axes(self, result: tf.Tensor) -> Value:
        return with_layout(tf.squeeze(result, 1) if self._axis_count == 1 else result, self._layout)


def _transpose_kernel(kernel: Value, output_channels: slice = slice(None)) -> Value:
    """Return `kernel[output_channels]` as [*window, inputs, outputs], with at least 2 window axes."""
    source = kernel if is_constant(kernel) else to_tensor(kernel)
    source = source[output_channels, :, None] if get_rank(kernel) == 3 else source[output_channels]
    return convert_transpose(source, perm=[*range(2, get_rank(source)), 1, 0])


def _get_kernel_shape(kernel: Value, kernel_shape: list[int] | None) -> list[int]:
    if None in (shape := get_static_shape(kernel)):
        raise UnsupportedNode("a kernel of dynamic shape")
    if kernel_shape not in (None, shape[2:]):
        raise ValueError(f"kernel_shape={kernel_shape} does not match the weights of shape {shape}")
    return shape


@register_rule("Conv")
def convert_convolution(
    x: Value,
    kernel: Value,
    bias: Value = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    output_count, group_width, *window_shape = _get_kernel_shape(kernel, kernel_shape)
    window = Window(x, window_shape, strides, dilations, pads, auto_pad)
    is_same = set(window.strides + window.dilations) == {1} and all(
        equals(before, (size - 1) // 2) and equals(after, size // 2)
        for size, (before, after) in zip(window.kernel_shape, window.paddings[1:-1], strict=True)
    )
    padding, is_planar = "SAME" if is_same else "VALID", len(window.strides) == 2
    is_depthwise = is_planar and group > 1 and group_width == 1

    def convolve(tensor: tf.Tensor, steps: list[int]) -> tf.Tensor:
        if is_depthwise:
            filters, shape = _transpose_kernel(kernel), [*window.kernel_shape, group, output_count // group]
            filters = filters.reshape(shape) if is_constant(filters) else reshape_value(filters, shape)
            return tf.nn.depthwise_conv2d(tensor, to_tensor(filters), [1, *steps, 1], padding)
        # TensorFlow has no gradient for a grouped convolution on the CPU.
        function, width = tf.nn.conv2d if is_planar else tf.nn.conv3d, output_count // group
        results = [
            function(
                part,
                to_tensor(_transpose_kernel(kernel, slice(index * width, (index + 1) * width))),
                [1, *steps, 1],
                padding,
            )
            for index, part in enumerate(tf.split(tensor, group, -1) if group > 1 else [tensor])
        ]
        return tf.concat(results, -1) if group > 1 else results[0]

    padded = window.tensor if is_same else pad_tensor(window.tensor, window.paddings)
    result = window.apply_function(convolve, padded, not is_depthwise or len(set(window.strides)) == 1)
    return window.restore_axes(result if bias is None else tf.nn.bias_add(result, to_tensor(bias)))


@register_rule("ConvTranspose")
def convert_transposed_convolution(
    x: Value,
    kernel: Value,
    bias: Value = None,
    *,
    auto_pad: Literal["NOTSET", "VALID"] = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    """Insert zeros between the input's cells, and convolve with the flipped kernel."""
    if not is_constant(kernel):
        raise UnsupportedNode("a non-constant kernel")
    _, group_width, *window_shape = _get_kernel_shape(kernel, kernel_shape)
    count, tensor = len(window_shape), to_tensor(x)
    pads, starts, ends = pads or [0] * 2 * count, [0, 0], [0, 0]
    for index, stride in enumerate(strides or [1] * count):
        sizes, axis = get_dimensions(tensor), index + 2
        cells = reshape_value(tensor, [math.prod(sizes[: axis + 1]), 1, math.prod(sizes[axis + 1 :])])
        sizes[axis] *= stride
        tensor = reshape_value(pad_tensor(cells, [(0, 0), (0, stride - 1), (0, 0)]), sizes)
        margin = (window_shape[index] - 1) * (dilations[index] if dilations else 1)
        starts.append(margin - pads[index])
        ends.append(
            margin - pads[count + index] - stride + 1 + (output_padding[index] if output_padding else 0)
        )
    filters = np.flip(kernel, tuple(range(2, kernel.ndim))).reshape(group, -1, group_width, *window_shape)
    filters = filters.swapaxes(1, 2).reshape(group * group_width, -1, *window_shape)
    return convert_convolution(
        convert_pad(tensor, starts + ends), filters, bias, dilations=dilations, group=group
    )


def _pool_tensor(window: Window, function: Callable[..., tf.Tensor], padded: tf.Tensor) -> tf.Tensor:
    return window.apply_function(lambda x, steps: function(x, window.kernel_shape, steps, "VALID"), padded)


@register_rule("MaxPool")
def convert_max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: Literal[0] = 0,
    strides: list[int] | None = None,
) -> Value:
    window, lowest = Window(x, kernel_shape, strides, dilations, pads, auto_pad), get_dtype(x).min
    padded = pad_tensor(window.tensor, window.paddings, lowest)
    if ceil_mode and auto_pad == "NOTSET":
        padded = pad_tensor(padded, window.compute_ceil_paddings(), lowest)
    function = tf.nn.max_pool2d if len(window.strides) == 2 else tf.nn.max_pool3d
    return window.restore_axes(_pool_tensor(window, function, padded))


@register_rule("AveragePool")
def convert_average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    count_include_pad: Literal[0, 1] = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    window = Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    function = tf.nn.avg_pool2d if len(window.strides) == 2 else tf.nn.avg_pool3d
    ceil_paddings = window.compute_ceil_paddings() if ceil_mode and auto_pad == "NOTSET" else []
    partly_padded = pad_tensor(window.tensor, window.paddings)
    padded = pad_tensor(partly_padded, ceil_paddings)
    result = _pool_tensor(window, function, padded)
    if padded is not (partly_padded if count_include_pad else window.tensor):
        # Divide by the fraction of each window that counts. The mask is boolean so that it is no weight.
        mask = tf.fill(to_int64([1, *get_dimensions(window.tensor)[1:-1], 1]), True)
        mask = pad_tensor(tf.cast(mask, result.dtype), window.paddings, count_include_pad)
        result /= _pool_tensor(window, function, pad_tensor(mask, ceil_paddings))
    return window.restore_axes(result)
