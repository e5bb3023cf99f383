"""Matrix products. A product with weights becomes a rank-2 MatMul, which analyses read as a dense layer."""

from typing import Literal

import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.rules.reshaping import convert_transpose, reshape_value
from whyserve_server.importing.onnx_graph.values import (
    UnsupportedNode,
    Value,
    get_dimensions,
    get_rank,
    is_constant,
    to_tensor,
)


@register_rule("MatMul")
def convert_matmul(x: Value, y: Value) -> Value:
    if get_rank(x) == 1:
        return tf.squeeze(convert_matmul(to_tensor(x)[None], y), -1 if get_rank(y) == 1 else -2)
    if get_rank(y) == 1:
        return tf.squeeze(convert_matmul(x, y[:, None] if is_constant(y) else to_tensor(y)[:, None]), -1)
    tensor = to_tensor(x)
    if is_constant(y) and y.ndim == 2 and get_rank(x) > 2:
        rows = tf.matmul(tf.reshape(tensor, [-1, len(y)]), to_tensor(y))
        return reshape_value(rows, [*get_dimensions(tensor)[:-1], y.shape[1]])
    return tf.matmul(tensor, to_tensor(y))


@register_rule("Gemm")
def convert_gemm(
    x: Value,
    y: Value,
    bias: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
) -> Value:
    if (get_rank(x), get_rank(y)) != (2, 2):
        raise UnsupportedNode(f"operands of rank {get_rank(x)} and {get_rank(y)} (supported: 2)")
    product = convert_matmul(convert_transpose(x) if transA else x, convert_transpose(y) if transB else y)
    product = product if alpha == 1 else product * alpha
    if bias is None or beta == 0:
        return product
    offsets = to_tensor(bias) if beta == 1 else to_tensor(bias) * beta
    is_vector = offsets.shape.is_fully_defined() and offsets.shape == product.shape[1:]
    return tf.nn.bias_add(product, offsets) if is_vector else product + offsets


@register_rule("Einsum")
def convert_einsum(*operands: Value, equation: str) -> Value:
    return tf.einsum(equation.replace(" ", ""), *map(to_tensor, operands))
