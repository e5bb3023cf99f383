"""Replaces the channels-first and grouped convolutions that Keras would compile with XLA."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import keras
import tensorflow as tf

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


@contextmanager
def use_plain_convolutions(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Within the block, `layers` trace to ops that run on a CPU without XLA, and that can be analysed."""
    convolutions = [
        layer
        for layer in layers
        if type(layer) in _CONVOLUTIONS and (layer.groups > 1 or layer.data_format == "channels_first")
    ]
    for layer in convolutions:
        vars(layer)["call"] = partial(_call_convolution, layer)
    try:
        yield
    finally:
        for layer in convolutions:
            del vars(layer)["call"]


def _call_convolution(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    is_channels_first, padding = layer.data_format == "channels_first", layer.padding
    values = keras.ops.moveaxis(inputs, 1, -1) if is_channels_first else inputs
    if padding == "causal":
        width = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        values, padding = tf.pad(values, [(0, 0), (width, 0), (0, 0)]), "valid"
    options = (layer.strides, padding, "channels_last", layer.dilation_rate)
    kernel = keras.ops.convert_to_tensor(layer.kernel)
    if layer.groups == 1:
        values = keras.ops.conv(values, kernel, *options)
    elif kernel.shape[-2] == 1 and layer.rank < 3 and len(set(layer.strides)) == 1:
        kernel = tf.reshape(kernel, [*layer.kernel_size, layer.groups, layer.filters // layer.groups])
        values = keras.ops.depthwise_conv(values, kernel, *options)
    else:
        groups = zip(tf.split(values, layer.groups, -1), tf.split(kernel, layer.groups, -1), strict=True)
        values = tf.concat([keras.ops.conv(*group, *options) for group in groups], -1)
    if layer.use_bias:
        values = tf.nn.bias_add(values, keras.ops.convert_to_tensor(layer.bias))
    # After the transpose, since a softmax activation applies to the last axis.
    return layer.activation(keras.ops.moveaxis(values, -1, 1) if is_channels_first else values)
