"""Extracts a classifier's final dense layers from its graph."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense
from whyserve_server.graph.elementwise import (
    Elementwise,
    find_elementwise_chain,
    read_elementwise,
    skip_reshapes,
)
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, clone_op, describe_op

_MEANS = ("Mean", "AvgPool")
_SELECTIONS = ("GatherNd", "GatherV2", "StridedSlice")


@dataclass(frozen=True)
class HeadLayer:
    """A dense layer with its BatchNorm folded in.

    `dense` maps `below.activated` to this layer's activations. `below` is the elementwise chain that feeds
    `matmul`, from the previous layer or the backbone. `matmul` may be a 1 x 1 convolution.
    """

    dense: Dense
    matmul: tf.Operation
    below: Elementwise


def read_dense_head(graph: InlinedGraph) -> list[HeadLayer]:
    """Return the consecutive dense layers that end at the output, in forward order.

    The last layer returns logits: a final softmax or sigmoid is omitted. Raises UnsupportedGraph if the
    output does not come from a dense layer.
    """
    end = skip_reshapes(graph, graph.output)
    if end.op.type in ("Softmax", "LogSoftmax"):
        end = end.op.inputs[0]
    source = find_elementwise_chain(graph, end)[0]
    is_pooled = source.op.type in _MEANS or _is_token_selection(graph, source.op)
    producer = find_elementwise_chain(graph, source.op.inputs[0])[0].op if is_pooled else source.op
    weights = (_read_pointwise_weights if source.op.type in _MEANS else _read_weights)(graph, producer)
    if weights is None:
        raise UnsupportedGraph(f"the scores come from {describe_op(source.op)}, not from a dense layer")
    above = read_elementwise(graph, end, weights.shape[1])
    is_rescaled = (above.post_scale != 1).any() or above.post_shift.any()
    if above.activation.function not in (ActivationType.LINEAR, ActivationType.SIGMOID) or is_rescaled:
        raise UnsupportedGraph(f"the output layer ends in {describe_op(end.op)}")
    if is_pooled:
        return [_read_pooled_head(graph, weights, above)]

    layers: list[HeadLayer] = []
    while weights is not None:
        matmul = above.source.op
        try:
            below = read_elementwise(graph, matmul.inputs[0], len(weights))
        except UnsupportedGraph:  # Such as PReLU, which has a slope for each unit. The head starts above it.
            below = _create_identity(skip_reshapes(graph, matmul.inputs[0]), len(weights))
        dense = Dense(weights * above.scale, above.shift, above.activation if layers else Activation())
        layers.append(HeadLayer(dense.fold_input_affine(below.post_scale, below.post_shift), matmul, below))
        above, weights = below, _read_weights(graph, below.source.op)
    return layers[::-1]


def _read_pooled_head(graph: InlinedGraph, weights: np.ndarray, above: Elementwise) -> HeadLayer:
    """Rewrite a per-position dense layer, followed by pooling, as a dense layer on its pooled input.

    Pooling is a spatial mean, or the selection of one token per text, as in decoder classifiers.
    """
    pooling = above.source.op
    between = read_elementwise(graph, pooling.inputs[0], weights.shape[1])
    if not between.activation.is_linear:
        raise UnsupportedGraph(
            f"its scores go through {describe_op(between.activated.op)} before they are pooled"
        )
    producer = between.source.op
    with graph.servable.graph.as_default():
        if pooling.type in _MEANS:
            features = tf.reduce_mean(producer.inputs[0], (1, 2), name="pooled/mean")
        else:
            shape = tf.concat([tf.shape(pooling.inputs[0])[:-1], [len(weights)]], 0)
            selection = clone_op(pooling, [tf.reshape(producer.inputs[0], shape), *pooling.inputs[1:]])
            features = tf.reshape(selection.outputs[0], [-1, len(weights)], name="pooled/token")
    dense = Dense(weights * between.scale * above.scale, between.shift * above.scale + above.shift)
    return HeadLayer(dense, producer, _create_identity(features, len(weights)))


def _is_token_selection(graph: InlinedGraph, op: tf.Operation) -> bool:
    """Whether `op` maps [texts, length, classes] to [texts, classes]."""
    if op.type not in _SELECTIONS or not graph.is_data_dependent(op.inputs[0]):
        return False
    scores, selected = graph.run([op.inputs[0], op.outputs[0]])
    return scores.ndim == 3 and selected.shape == scores.shape[::2]


def _create_identity(tensor: tf.Tensor, units: int) -> Elementwise:
    ones, zeros = np.ones(units, np.float32), np.zeros(units, np.float32)
    return Elementwise(tensor, ones, zeros, Activation(), tensor, ones, zeros)


def _read_weights(graph: InlinedGraph, op: tf.Operation) -> np.ndarray | None:
    """Return [inputs, units] of a dense layer or of a 1 x 1 convolution on a 1 x 1 map, or else None."""
    if op.type == "MatMul" and not op.get_attr("transpose_a") and not graph.is_data_dependent(op.inputs[1]):
        weights = graph.run(op.inputs[1]).astype(np.float32)
        return weights.T if op.get_attr("transpose_b") else weights
    weights = _read_pointwise_weights(graph, op)
    return weights if weights is not None and graph.run(op.inputs[0])[0].size == len(weights) else None


def _read_pointwise_weights(graph: InlinedGraph, op: tf.Operation) -> np.ndarray | None:
    if op.type != "Conv2D" or op.get_attr("data_format") != b"NHWC" or graph.is_data_dependent(op.inputs[1]):
        return None
    kernel = graph.run(op.inputs[1]).astype(np.float32)
    return kernel[0, 0] if kernel.shape[:2] == (1, 1) and set(op.get_attr("strides")) == {1} else None
