"""Gradient rules for a packed graph.

TensorFlow's gradients resolve broadcasting at run time, which accounts for half of the backward ops.
"""

from functools import partial

import tensorflow as tf
from llvmlite.binding import get_host_cpu_features

from whyserve_server.graph.backward import Rule, propagate_dense
from whyserve_server.graph.packing import PackedGraph, build_batch_matmul

_ROW_STEP = 16  # Row counts are padded to a multiple of this: oneDNN caches 0.7 MB per bfloat16 shape.


def has_bfloat16() -> bool:
    """Without AVX-512 BF16 instructions, bfloat16 is slower than float32."""
    return bool(get_host_cpu_features().get("avx512bf16"))


def build_row_rules(graph: PackedGraph, is_rounded: tf.Tensor | None) -> dict[tf.Operation, Rule]:
    """Return rules for `build_modified_gradients`. Dense layers use bfloat16 while `is_rounded` is true."""

    def propagate_unpacking(op: tf.Operation, output_gradient: tf.Tensor, _: int) -> tf.Tensor:
        return tf.gather(tf.reshape(output_gradient, [-1, op.inputs[0].shape[1]]), graph.row_positions)

    by_type: dict[str, Rule] = dict.fromkeys(("Add", "AddV2", "BiasAdd", "Sub", "Mul"), _propagate_arithmetic)
    by_type["Mean"] = _propagate_mean
    if is_rounded is not None:
        by_type["MatMul"] = partial(_propagate_dense_mixed_precision, is_rounded)
    rules = {op: by_type[op.type] for op in graph.row_ops if op.type in by_type}
    rules |= dict.fromkeys(graph.products, _propagate_product)
    return rules | dict.fromkeys(graph.unpackings, propagate_unpacking)


def _propagate_arithmetic(op: tf.Operation, output_gradient: tf.Tensor, index: int) -> tf.Tensor:
    input_gradient = output_gradient * op.inputs[1 - index] if op.type == "Mul" else output_gradient
    if op.inputs[index].shape[1] != op.outputs[0].shape[1]:
        input_gradient = tf.reduce_sum(input_gradient, 1, keepdims=True)
    return -input_gradient if op.type == "Sub" and index else input_gradient


def _propagate_mean(op: tf.Operation, output_gradient: tf.Tensor, _: int) -> tf.Tensor:
    width = op.inputs[0].shape[1]
    return output_gradient * tf.fill([width], 1 / width)


def _propagate_product(op: tf.Operation, output_gradient: tf.Tensor, index: int) -> tf.Tensor:
    (x, y), adj_y = op.inputs, op.get_attr("adj_y")
    if index == 0:
        return build_batch_matmul(output_gradient, y, False, not adj_y)
    return (
        build_batch_matmul(output_gradient, x, True, False)
        if adj_y
        else build_batch_matmul(x, output_gradient, True, False)
    )


def _propagate_dense_mixed_precision(
    is_rounded: tf.Tensor, op: tf.Operation, output_gradient: tf.Tensor, _: int
) -> tf.Tensor:
    """The weights are cast in each pass, as a cached bfloat16 copy would add 50% to their memory."""
    exact, rounded = tf.raw_ops.Switch(data=output_gradient, pred=is_rounded)
    rounded, rows = tf.cast(rounded, tf.bfloat16), tf.shape(rounded)[0]
    with tf.control_dependencies([rounded]):
        weights = tf.cast(op.inputs[1], tf.bfloat16)
    rounded = tf.matmul(tf.pad(rounded, [[0, -rows % _ROW_STEP], [0, 0]]), weights, transpose_b=True)
    return tf.raw_ops.Merge(
        inputs=[propagate_dense(op, exact), tf.cast(rounded[:rows], output_gradient.dtype)]
    )[0]
