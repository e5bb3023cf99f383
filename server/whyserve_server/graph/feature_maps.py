"""Finds the tensors of an image model that may be feature maps. Their geometry is measured elsewhere."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from whyserve_server.graph.inlined import InlinedGraph


def find_bottlenecks(graph: InlinedGraph, output: tf.Tensor) -> list[tf.Tensor]:
    """Return the tensors that every data path to `output` passes through, in forward order."""
    tensors, frontier = [output], {output}
    for op in reversed(graph.ops):
        if reached := frontier & set(op.outputs):
            if not (sources := graph.get_data_inputs(op)):
                break
            frontier = frontier - reached | set(sources)
            if len(frontier) == 1:
                tensors.extend(frontier)
    return tensors[::-1]


class FeatureMapCandidates:
    """The floating-point bottlenecks of a graph, in forward order. Their shapes depend on the image size."""

    def __init__(self, graph: InlinedGraph) -> None:
        self._graph = graph
        self._tensors = [
            tensor for tensor in find_bottlenecks(graph, graph.output) if tensor.dtype.is_floating
        ]
        with graph.servable.graph.as_default():
            self._shapes = [tf.shape(tensor, name="grid") for tensor in self._tensors]

    def read_shapes(self, feeds: Mapping[tf.Tensor, np.ndarray]) -> dict[tf.Tensor, tuple[int, ...]]:
        """Return the shapes, without the batch axis, of those that could hold several cells per image."""
        batch_size = len((self._graph.example | dict(feeds))[next(iter(self._graph.inputs.values()))])
        return {
            tensor: tuple(shape[1:].tolist())
            for tensor, shape in zip(self._tensors, self._graph.run(self._shapes, feeds), strict=True)
            if len(shape) in (3, 4) and shape[0] == batch_size and np.count_nonzero(shape[1:] > 1) > 1
        }


def flatten_cells(values: tf.Tensor, channels_first: bool) -> tf.Tensor:
    """Return a feature map or token sequence as float32 [batch, cells, channels]."""
    values, shape = tf.cast(values, tf.float32), tf.shape(values)
    if channels_first:
        return tf.transpose(tf.reshape(values, [shape[0], shape[1], -1]), (0, 2, 1))
    return tf.reshape(values, [shape[0], -1, shape[-1]])
