"""Gives a dynamic batch axis to a graph that was exported with a batch size of 1.

Exporters write that size into constants. They are rewritten on the assumption that the examples are
independent, and `find_batch_error` then tests the result.
"""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx
import tensorflow as tf

from whyserve_server.importing.onnx_graph.nodes import read_attributes
from whyserve_server.importing.onnx_graph.values import (
    Value,
    equals,
    get_dimensions,
    get_static_shape,
    is_static,
    pack_elements,
    to_dimensions,
    to_tensor,
)

_PROBE_BATCH_SIZE = 3
_PROBE_LENGTH, _PROBE_IMAGE_SIZE = 8, 224
_TOLERANCE = 1e-3  # Relative to the largest output. A cast to float16 can round by this much.


class BatchAdapter:
    """Rewrites a node's inputs. Call it for every node, in topological order."""

    def __init__(self, inputs: Mapping[str, tf.Tensor]) -> None:
        self._batch_size = get_dimensions(next(iter(inputs.values())))[0]
        self._batched_names = set(inputs)
        self._time_major_sizes: set[int] = set()

    def __call__(self, node: onnx.NodeProto, inputs: list[Value]) -> list[Value]:
        is_batched = [name in self._batched_names for name in node.input]
        if not any(is_batched) or node.op_type in ("Shape", "Size"):
            return inputs
        self._batched_names.update(filter(None, node.output))
        if node.op_type == "Reshape" and is_batched[0]:
            return [inputs[0], self._adapt_shape(*inputs)]
        if node.op_type == "Resize" and len(inputs) == 4 and inputs[3] is not None:
            is_complete = "axes" not in read_attributes(node)
            return [*inputs[:3], self._adapt_shape(inputs[0], inputs[3])] if is_complete else inputs
        if node.op_type in ("Gather", "GatherND") and is_batched == [True, False]:
            is_on_first_axis = not any(read_attributes(node).values())
            return [inputs[0], self._offset_indices(node.op_type, *inputs)] if is_on_first_axis else inputs
        if node.op_type == "Concat" and read_attributes(node)["axis"] != 0:
            return [
                value if has_batch else self._repeat_rows(value)
                for value, has_batch in zip(inputs, is_batched, strict=True)
            ]
        return inputs

    def _adapt_shape(self, data: Value, shape: Value) -> Value:
        sizes, target = get_static_shape(data), to_dimensions(shape)
        if None not in sizes:
            return shape
        outer_size = math.prod(sizes[: sizes.index(None)])  # Of the axes before the batch, in memory order.
        leading = list(itertools.takewhile(lambda size: is_static(size) and size > 0, target))
        if len(leading) == len(target) and sizes.count(None) == 1:
            merged_size = math.prod(target) // math.prod(filter(None, sizes))
            outer_size *= merged_size if merged_size in self._time_major_sizes else 1
        axes = [axis for axis in range(len(leading)) if math.prod(leading[:axis]) == outer_size]
        if axes:
            axis = axes[0]
            if 0 < axis == len(target) - 1 and target[axis] > 1:  # As in [steps, 1, width] to [steps, width].
                axis -= 1
                self._time_major_sizes.add(target[axis])
            target[axis] = self._batch_size * target[axis]
        return pack_elements(target, [len(target)], tf.int64)

    def _offset_indices(self, op_type: str, data: Value, indices: Value) -> Value:
        """Make each example read its own rows of `data`. Attention masks are indexed this way."""
        shape = get_static_shape(indices)
        if len(shape) < 2 or shape[0] != 1 or get_static_shape(data)[0] is not None:
            return indices
        offsets = tf.range(self._batch_size) * (get_dimensions(data)[0] // self._batch_size)
        offsets = tf.reshape(offsets, [-1] + [1] * (len(shape) - 1))
        if op_type == "GatherND":
            offsets *= tf.one_hot(0, shape[-1], dtype=tf.int64)
        return tf.cast(to_tensor(indices), tf.int64) + offsets

    def _repeat_rows(self, value: Value) -> Value:
        """Repeat a constant such as a class token for each example."""
        sizes = get_dimensions(value)
        if len(sizes) < 2 or not equals(sizes[0], 1):
            return value
        return tf.tile(to_tensor(value), [self._batch_size] + [1] * (len(sizes) - 1))


def find_batch_error(
    predict: Callable[[dict[str, tf.Tensor]], dict[str, tf.Tensor]], specs: Mapping[str, tf.TensorSpec]
) -> str | None:
    """Return how a batch's outputs differ from those of its examples alone, or None if they do not."""
    generator, inputs = np.random.default_rng(0), {}
    for name, spec in specs.items():
        default_size = _PROBE_IMAGE_SIZE if spec.shape.rank >= 4 else _PROBE_LENGTH
        shape = [_PROBE_BATCH_SIZE, *(size or default_size for size in spec.shape[1:])]
        # 0 and 1 are valid as token ids, segment ids and mask values.
        values = generator.normal(size=shape) if spec.dtype.is_floating else generator.integers(2, size=shape)
        if not spec.dtype.is_floating and spec.shape.rank > 1:
            values[:, 0] = 1  # A mask of zeros may give NaN.
        inputs[name] = tf.cast(values, spec.dtype)
    try:
        outputs = predict(inputs)
        rows = [
            predict({name: tensor[index : index + 1] for name, tensor in inputs.items()})
            for index in range(_PROBE_BATCH_SIZE)
        ]
    except tf.errors.OpError as error:
        return f"a batch of {_PROBE_BATCH_SIZE} fails ({error.message.strip().splitlines()[-2:][0][:200]})"
    for name, output in outputs.items():
        if not output.shape.rank or any(row[name].shape != (1, *output.shape[1:]) for row in rows):
            return f"the output `{name}` has shape {output.shape} for a batch of {_PROBE_BATCH_SIZE}"
        expected = np.concatenate([row[name] for row in rows]).astype(np.float64)
        tolerance = _TOLERANCE * np.abs(expected).max() if output.dtype.is_floating else 0
        if output.shape != expected.shape or not np.allclose(np.float64(output), expected, 0, tolerance):
            return f"the output `{name}` of an example depends on the rest of the batch"
    return None
