"""Resize, one axis at a time: each output cell is a weighted sum of gathered input cells."""

import math
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.values import (
    Dimension,
    UnsupportedNode,
    Value,
    equals,
    get_dimensions,
    get_storage,
    is_static,
    to_axes,
    to_dimensions,
    to_elements,
    to_int64,
    with_layout,
)

_ROUNDING_FUNCTIONS = {
    "round_prefer_floor": lambda x: tf.math.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: tf.floor(x + 0.5),
    "floor": tf.floor,
    "ceil": tf.math.ceil,
}


@register_rule("Resize")
def convert_resize(
    x: Value,
    roi: Value = None,
    scales: Value = None,
    sizes: Value = None,
    *,
    antialias: Literal[0, 1] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0, 1] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    opset: int,
) -> Value:
    del roi, extrapolation_value  # They apply only to the coordinate mode `tf_crop_and_resize`.
    if opset < 11:
        raise UnsupportedNode(f"opset {opset}, which does not specify its coordinates (the minimum is 11)")
    (tensor, layout), input_sizes = get_storage(x), get_dimensions(x)
    if mode != "nearest" and not tensor.dtype.is_floating:
        raise UnsupportedNode(f"mode={mode!r} on {tensor.dtype.name}")
    if mode == "nearest" and coordinate_transformation_mode == "half_pixel_symmetric":
        raise UnsupportedNode(
            "mode='nearest' and half_pixel_symmetric, where rounding errors select the cell"
        )
    output_sizes = [] if sizes is None else to_dimensions(sizes)
    resized_axes = range(len(layout)) if axes is None else to_axes(axes, len(layout))
    for axis, target in zip(resized_axes, output_sizes or to_elements(scales), strict=True):
        size, stored_axis = input_sizes[axis], layout[axis]
        if equals(target, size if output_sizes else 1):
            continue
        if output_sizes:
            output_size, scale = target, _to_float32(target) / _to_float32(size)
        else:
            scale = _to_float32(target)
            length = scale * _to_float32(size)
            output_size = int(length) if is_static(length) else tf.cast(length, tf.int64)
        coordinates = _compute_coordinates(coordinate_transformation_mode, size, output_size, scale)
        if mode == "nearest":
            indices = tf.cast(_ROUNDING_FUNCTIONS[nearest_mode](coordinates), tf.int64)
            tensor = tf.gather(tensor, tf.clip_by_value(indices, 0, to_int64(size - 1)), axis=stored_axis)
        else:
            if antialias and not is_static(scale):
                raise UnsupportedNode("antialias=1 and a dynamic scale")
            stretch = 1 / min(float(scale), 1) if antialias else 1
            indices, weights = _compute_taps(coordinates, cubic_coeff_a if mode == "cubic" else None, stretch)
            if exclude_outside:
                weights *= tf.cast((indices >= 0) & (indices < size), weights.dtype)
            weights = tf.cast(weights / tf.reduce_sum(weights, 1, keepdims=True), tensor.dtype)
            cells = tf.gather(tensor, tf.clip_by_value(indices, 0, to_int64(size - 1)), axis=stored_axis)
            weights = weights[(..., *[None] * (len(layout) - stored_axis - 1))]
            tensor = tf.reduce_sum(cells * weights, stored_axis + 1)
    return with_layout(tensor, layout)


def _to_float32(number: Dimension) -> Any:
    """Coordinates are float32 as in ONNX Runtime, since their rounding selects the nearest cell."""
    return np.float32(number) if is_static(number) else tf.cast(number, tf.float32)


def _compute_coordinates(mode: str, size: Dimension, output_size: Dimension, scale: Any) -> tf.Tensor:
    """Return the input coordinate of each output cell."""
    cells = tf.cast(tf.range(to_int64(output_size)), tf.float32)
    length, output_length = _to_float32(size), _to_float32(output_size)
    match mode:
        case "asymmetric":
            return _divide_exactly(cells, scale)
        case "tf_half_pixel_for_nn":
            return _divide_exactly(cells + 0.5, scale)
        case "align_corners":
            return _divide_exactly(cells * (length - 1), tf.maximum(output_length - 1, 1))
    centers = _divide_exactly(cells + 0.5, scale) - 0.5
    if mode == "half_pixel_symmetric":
        return centers + length / 2 * (1 - output_length / (scale * length))
    return tf.where(output_length > 1, centers, 0) if mode == "pytorch_half_pixel" else centers


def _divide_exactly(dividend: tf.Tensor, divisor: Any) -> tf.Tensor:
    """Grappler multiplies by the reciprocal of a constant, which rounds differently in float32."""
    return tf.cast(tf.cast(dividend, tf.float64) / tf.cast(divisor, tf.float64), tf.float32)


def _compute_taps(coordinates: tf.Tensor, cubic: float | None, stretch: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Return input indices and unnormalized weights, both [outputs, taps]. `cubic` is None for linear."""
    radius = math.ceil((1 if cubic is None else 2) * stretch)
    indices = tf.cast(tf.floor(coordinates), tf.int64)[:, None] + np.arange(1 - radius, radius + 1)
    distances = tf.abs(tf.cast(indices, tf.float32) - coordinates[:, None]) / stretch
    if cubic is None:
        return indices, tf.maximum(1 - distances, 0)
    inner = ((cubic + 2) * distances - (cubic + 3)) * distances * distances + 1
    outer = (((distances - 5) * distances + 8) * distances - 4) * cubic
    return indices, tf.where(distances <= 1, inner, tf.where(distances < 2, outer, 0))
