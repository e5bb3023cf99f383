"""A relevance backward pass through an inlined graph (AttnLRP; Achtibat et al., 2024).

Relevance is a tensor's value times a modified gradient. Each op uses TensorFlow's gradient, with three
exceptions that conserve relevance:

- the standard deviation of a normalization layer is treated as a constant;
- so is a gate, as in GELU, swish or an LSTM;
- a product of two tensors that both receive relevance gives half to each (the uniform rule).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from whyserve_server.graph.elementwise import RESHAPES, find_elementwise_chain
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, describe_op
from whyserve_server.graph.tf_internals import get_gradient_function

_PRODUCTS = ("Mul", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
_CONSTANT_FOR_RELEVANCE = ("Rsqrt", "Sqrt", "StopGradient", "ZerosLike", "OnesLike")
_FUSED_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_SHIFTS_AND_SCALES = RESHAPES | {"Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg"}

Rule = Callable[[tf.Operation, tf.Tensor, int], tf.Tensor]
"""Maps (op, gradient at its output, input index) to the gradient at that input."""


def build_modified_gradients(
    graph: InlinedGraph,
    output: tf.Tensor,
    seed: tf.Tensor,
    sources: Sequence[tf.Tensor],
    rules: Mapping[tf.Operation, Rule] | None = None,
) -> list[tf.Tensor]:
    """Add the backward pass to the graph, and return one modified gradient per tensor in `sources`.

    `seed` is the gradient at `output`, with the same shape. `rules` overrides the gradients of specific ops.
    Raises UnsupportedGraph if no gradient reaches a source.
    """
    relevant_inputs = _find_relevant_inputs(graph, sources)
    incoming: defaultdict[str, list[tf.Tensor]] = defaultdict(list, {output.name: [seed]})

    def sum_gradients(tensor: tf.Tensor) -> tf.Tensor | None:
        parts = [tf.convert_to_tensor(part) for part in incoming[tensor.name]]
        return tf.add_n(parts) if len(parts) > 1 else next(iter(parts), None)

    with graph.servable.graph.as_default(), tf.name_scope("relevance"):
        for op in reversed(graph.ops):
            if op not in relevant_inputs or not any(incoming[output.name] for output in op.outputs):
                continue
            output_gradients = [sum_gradients(output) for output in op.outputs]
            input_gradients: Mapping[int, tf.Tensor] | Sequence[tf.Tensor | None]
            if rules and op in rules:
                input_gradients = {
                    index: rules[op](op, output_gradients[0], index) for index in relevant_inputs[op]
                }
            else:
                input_gradients = (
                    [propagate_dense(op, output_gradients[0])]
                    if is_dense(graph, op)
                    else _apply_gradient_function(op, output_gradients)
                )
            for index in relevant_inputs[op]:
                if (gradient := input_gradients[index]) is not None:
                    is_shared = op.type in _PRODUCTS and len(relevant_inputs[op]) == 2
                    incoming[op.inputs[index].name].append(gradient * 0.5 if is_shared else gradient)
        gradients = [sum_gradients(source) for source in sources]
    if any(gradient is None for gradient in gradients):
        raise UnsupportedGraph("no gradient reaches its input")
    return gradients


def has_attention(graph: InlinedGraph) -> bool:
    """Whether the graph has a matrix product of two data-dependent tensors."""
    return any(is_attention_product(graph, op) for op in graph.ops)


def is_attention_product(graph: InlinedGraph, op: tf.Operation) -> bool:
    return op.type in _PRODUCTS and op.type != "Mul" and len(graph.get_data_inputs(op)) == 2


def _find_relevant_inputs(graph: InlinedGraph, sources: Sequence[tf.Tensor]) -> dict[tf.Operation, list[int]]:
    """Map each op downstream of `sources` to the indices of its inputs that receive relevance."""
    relevant_tensors, relevant_inputs = {source.name for source in sources}, {}
    for op in graph.ops:
        inputs = [index for index, tensor in enumerate(op.inputs) if tensor.name in relevant_tensors]
        if op.type == "Mul" and len(inputs) == 2:
            inputs = [
                index for index in inputs if not _is_gate(graph, op.inputs[index], op.inputs[1 - index])
            ] or inputs
        if inputs and op.type not in _CONSTANT_FOR_RELEVANCE:
            relevant_inputs[op] = inputs
            relevant_tensors.update(
                output.name for output in op.outputs if output.dtype.is_floating or output.dtype == tf.variant
            )
    return relevant_inputs


def _is_gate(graph: InlinedGraph, factor: tf.Tensor, other: tf.Tensor) -> bool:
    op = factor.op
    while op.type in _SHIFTS_AND_SCALES and len(inputs := graph.get_data_inputs(op)) == 1:
        op = inputs[0].op
    if op.type in ("Sigmoid", "Erf", "Erfc"):
        return True
    # These are gates only of their own input: in approximate GELU, mish and hard swish.
    is_bounded = op.type in ("Tanh", "Relu6", "Minimum", "Maximum", "ClipByValue")
    return is_bounded and find_elementwise_chain(graph, factor)[0] is find_elementwise_chain(graph, other)[0]


def _apply_gradient_function(
    op: tf.Operation, output_gradients: list[tf.Tensor | None]
) -> list[tf.Tensor | None]:
    if op.type in _FUSED_NORMS and op.get_attr("is_training"):  # Keras 2 exports LayerNorm this way.
        return [_propagate_fused_norm(op, output_gradients[0]), *[None] * (len(op.inputs) - 1)]
    try:
        gradient = get_gradient_function(op)
    except LookupError:
        raise UnsupportedGraph(f"{describe_op(op)} has no gradient") from None
    if gradient is None:
        return [None] * len(op.inputs)
    if op.type.endswith(("While", "If")):
        # Their gradients rewrite the op, which is not allowed once it has run.
        op = op.graph.create_op(
            op.type, list(op.inputs), [output.dtype for output in op.outputs], attrs=dict(op.node_def.attr)
        )
    output_gradients = [
        tf.zeros_like(output) if part is None and output.dtype.is_floating else part
        for output, part in zip(op.outputs, output_gradients, strict=True)
    ]
    try:
        input_gradients = gradient(op, *output_gradients)
    except (ValueError, TypeError, LookupError, NotImplementedError, AssertionError) as error:
        raise UnsupportedGraph(f"the gradient of {describe_op(op)} cannot be built") from error
    return list(input_gradients) if isinstance(input_gradients, list | tuple) else [input_gradients]


def is_dense(graph: InlinedGraph, op: tf.Operation) -> bool:
    if "MatMul" not in op.type or graph.is_data_dependent(op.inputs[1]):
        return False
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    return not any(map(op.get_attr, flags)) and (op.type == "MatMul" or op.inputs[1].shape.rank == 2)


def propagate_dense(op: tf.Operation, output_gradient: tf.Tensor) -> tf.Tensor:
    """TensorFlow's gradient transposes the weights at each call, which is 4 times slower for a sentence."""
    rows = (
        output_gradient
        if op.type == "MatMul"
        else tf.reshape(output_gradient, [-1, tf.shape(op.inputs[1])[1]])
    )
    input_gradient = tf.transpose(tf.matmul(op.inputs[1], rows, transpose_b=True))
    return input_gradient if op.type == "MatMul" else tf.reshape(input_gradient, tf.shape(op.inputs[0]))


def _propagate_fused_norm(op: tf.Operation, output_gradient: tf.Tensor) -> tf.Tensor:
    axes = (0, 2, 3) if op.get_attr("data_format") == b"NCHW" else (0, 1, 2)
    _, variance = tf.nn.moments(op.inputs[0], axes, keepdims=True)
    scale = tf.reshape(op.inputs[1], tf.shape(variance)) * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    return (output_gradient - tf.reduce_mean(output_gradient, axes, keepdims=True)) * scale
