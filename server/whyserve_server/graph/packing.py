"""Sequence packing: a copy of a Transformer's graph that skips padding, and shares the weights.

Token-wise ops run on one row per non-padding token. After the last attention layer, they run only on the
token that the classification head reads.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from whyserve_server.graph.backward import is_dense
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, clone_op

Shape = tuple[int, ...]

_ELEMENTWISE = {
    *("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg", "Maximum", "Minimum", "SquaredDifference"),
    *("Square", "Sqrt", "Rsqrt", "Pow", "Erf", "Erfc", "Tanh", "Sigmoid", "Relu", "StopGradient"),
}
_LAYOUT_OPS = {"Identity", "Reshape", "EnsureShape", "Transpose"}
_SELECTION_OPS = {"StridedSlice", "GatherV2"}


@dataclass(frozen=True)
class PackedGraph:
    """`row_ops` output [rows, width]. `unpackings` gather the rows back to their sequence positions.

    `products` is the attention products, whose operands are not broadcast.
    """

    graph: InlinedGraph
    row_ops: set[tf.Operation]
    unpackings: set[tf.Operation]
    products: set[tf.Operation]
    row_positions: tf.Tensor


def pack_graph(graph: InlinedGraph, is_real: tf.Tensor) -> PackedGraph:
    """`is_real` [texts, positions] is false for padding. The caller must check that padding has no effect.

    Token tensors are identified by their shapes on `graph.example`, which must hold several texts.
    """
    with graph.servable.graph.as_default(), tf.name_scope("packed"):
        plan = _PackingPlan(graph, is_real)
        if not plan.token_ops:
            raise UnsupportedGraph("it has no dense layer over its tokens")
        view, builder = copy.copy(graph), _PackedGraphBuilder(plan, is_real)
        view.output = builder.get_unpacked(graph.output)
    for cached in ("ops", "_varying", "_learned"):
        vars(view).pop(cached, None)
    return PackedGraph(view, builder.row_ops, builder.unpackings, builder.products, builder.row_positions)


def _measure_shapes(graph: InlinedGraph, is_real: tf.Tensor) -> dict[tf.Tensor, Shape]:
    """Return shapes on the example. Most are inferred, as each Shape op holds 10 kB until unloading."""
    ops = [op for op in graph.ops if graph.get_data_inputs(op)]
    tensors = {
        operand for op in ops for operand in (*op.inputs, *op.outputs) if operand.dtype == tf.float32
    } | {is_real}
    shapes = {operand: tuple(operand.shape) for operand in tensors if operand.shape.is_fully_defined()}
    broadcast = [op for op in ops if op.type in (*_ELEMENTWISE, "Identity") and op.outputs[0] in tensors]
    unknown = tensors - shapes.keys() - {op.outputs[0] for op in broadcast}
    measured = graph.servable.run_once([tf.shape(operand) for operand in unknown], graph.example)
    shapes |= {operand: tuple(shape.tolist()) for operand, shape in zip(unknown, measured, strict=True)}
    for op in broadcast:
        shapes[op.outputs[0]] = np.broadcast_shapes(*(shapes[operand] for operand in op.inputs))
    return shapes


class _PackingPlan:
    """Classifies the ops that the output depends on.

    `token_ops` is token-wise. `head` selects one token per text, and `tail` is the ops that feed only it.
    """

    def __init__(self, graph: InlinedGraph, is_real: tf.Tensor) -> None:
        self._graph = graph
        self.shapes = _measure_shapes(graph, is_real)
        self._text_count, self._sequence_length = self.shapes[is_real]
        self.token_ops: set[tf.Operation] = set()
        for op in graph.ops:
            if self._is_token_op(op):
                self.token_ops.add(op)
        picks = [op for op in graph.ops if self._is_token_selection(op)]
        self.head = picks[0] if len(picks) == 1 else None
        self.ops, self.tail = self._find_required_ops()

    def get_sources(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """Return the inputs that the packed copy of `op` reads."""
        if op in self.token_ops and op.type in _LAYOUT_OPS:
            return op.inputs[:1]
        return [] if self.is_shape_op(op) else op.inputs

    def is_shape_op(self, op: tf.Operation) -> bool:
        return op.type == "Shape" and op.inputs[0].op in self.token_ops

    def is_plain_product(self, op: tf.Operation) -> bool:
        if op.type != "BatchMatMulV2" or op.get_attr("adj_x") or op.outputs[0] not in self.shapes:
            return False
        return self.shapes[op.inputs[0]][:-2] == self.shapes[op.inputs[1]][:-2]

    def has_token_layout(self, tensor: tf.Tensor) -> bool:
        leading = self.shapes.get(tensor, ())[:-1]
        return leading in (
            (self._text_count, self._sequence_length),
            (self._text_count * self._sequence_length,),
        )

    def _is_token_op(self, op: tf.Operation) -> bool:
        if len(op.outputs) != 1 or not self.has_token_layout(op.outputs[0]):
            return False
        if is_dense(self._graph, op):
            return self.has_token_layout(op.inputs[0])
        if not any(operand.op in self.token_ops for operand in op.inputs):
            return False
        if op.type == "Mul" and any(map(self._is_mask, op.inputs)):
            return False  # The zeroed padding affects the result, as in mean pooling.
        if op.type in _ELEMENTWISE:
            return all(
                self.has_token_layout(operand) or set(self.shapes[operand][:-1]) <= {1}
                for operand in op.inputs
            )
        if op.type not in ("Mean", "Transpose"):
            return op.type in _LAYOUT_OPS
        axes, rank = tf.get_static_value(op.inputs[1]), len(self.shapes[op.inputs[0]])
        if axes is None:
            return False
        if op.type == "Transpose":
            return axes.tolist() == list(range(rank))
        return op.get_attr("keep_dims") and (axes.ravel() % rank).tolist() == [rank - 1]

    def _is_mask(self, factor: tf.Tensor) -> bool:
        return self.has_token_layout(factor) and not self._graph.is_learned(factor)

    def _is_token_selection(self, op: tf.Operation) -> bool:
        if op.type not in _SELECTION_OPS or op.inputs[0].op not in self.token_ops:
            return False
        *leading, width = self.shapes[op.inputs[0]]
        return len(leading) == 2 and self.shapes[op.outputs[0]] == (self._text_count, width)

    def _find_required_ops(self) -> tuple[list[tf.Operation], set[tf.Operation]]:
        needed, for_all_tokens, tail = {self._graph.output.op}, {self._graph.output.op}, set()
        for op in reversed(self._graph.ops):
            if op in needed:
                sources = [operand.op for operand in self.get_sources(op)]
                needed.update(sources)
                if op in self.token_ops and op not in for_all_tokens:
                    tail.add(op)
                else:
                    for_all_tokens.update(sources[op is self.head :])
        return [op for op in self._graph.ops if op in needed], tail


class _PackedGraphBuilder:
    """Each token tensor has up to three layouts: unpacked, non-padding rows, and the head's rows."""

    def __init__(self, plan: _PackingPlan, is_real: tf.Tensor) -> None:
        self._plan, self._size = plan, tf.shape(is_real)
        self._unpacked: dict[tf.Tensor, tf.Tensor] = {}
        self._rows: dict[tf.Tensor, tf.Tensor] = {}
        self.row_ops: set[tf.Operation] = set()
        self.unpackings: set[tf.Operation] = set()
        self.products: set[tf.Operation] = set()
        # A text that is all padding attends to the padding.
        is_real |= ~tf.reduce_any(is_real, 1, keepdims=True)
        self.row_positions = tf.reshape(tf.where(tf.reshape(is_real, [-1])), [-1])
        # Padding repeats a token of the same text, so that overflow in another text cannot reach it.
        real = tf.cast(is_real, tf.int32)
        before = tf.cumsum(tf.reduce_sum(real, 1, keepdims=True), exclusive=True)
        self._position_rows = before + tf.maximum(tf.cumsum(real, 1) - 1, 0)

        for op in plan.ops:
            if op == plan.head:
                self._unpacked[op.outputs[0]] = self._build_head(op)
            elif op in plan.tail:
                continue
            elif op in plan.token_ops:
                self._rows[op.outputs[0]] = self._build_token_op(op, self._gather_real_rows)
            elif plan.is_shape_op(op):
                self._unpacked[op.outputs[0]] = tf.cast(self._build_shape(op.inputs[0]), op.outputs[0].dtype)
            elif plan.is_plain_product(op):
                x, y = map(self.get_unpacked, op.inputs)
                self._unpacked[op.outputs[0]] = product = build_batch_matmul(
                    x, y, False, op.get_attr("adj_y")
                )
                self.products.add(product.op)
            elif any(operand in self._unpacked or operand.op in plan.token_ops for operand in op.inputs):
                cloned = clone_op(op, [self.get_unpacked(operand) for operand in op.inputs])
                self._unpacked.update(zip(op.outputs, cloned.outputs, strict=True))

    def get_unpacked(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return `tensor` in the layout of the exported graph."""
        if tensor not in self._unpacked and tensor.op in self._plan.token_ops:
            is_flat = len(self._plan.shapes[tensor]) == 2
            rows = tf.reshape(self._position_rows, [-1]) if is_flat else self._position_rows
            self._unpacked[tensor] = tf.raw_ops.GatherV2(params=self._rows[tensor], indices=rows, axis=0)
            self.unpackings.add(self._unpacked[tensor].op)
        return self._unpacked.get(tensor, tensor)

    def _build_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        *leading, width = self._plan.shapes[tensor]
        return tf.concat([self._size if len(leading) == 2 else [tf.reduce_prod(self._size)], [width]], 0)

    def _gather_real_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor not in self._rows:
            every_row = tf.reshape(self.get_unpacked(tensor), [-1, self._plan.shapes[tensor][-1]])
            self._rows[tensor] = tf.gather(every_row, self.row_positions)
        return self._rows[tensor]

    def _build_token_op(self, op: tf.Operation, get_rows: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        if op.type in _LAYOUT_OPS:
            return get_rows(op.inputs[0])
        if op.type == "Mean":
            rows = tf.reduce_mean(get_rows(op.inputs[0]), 1, keepdims=True)
        elif op.type in _ELEMENTWISE:
            operands = [
                get_rows(operand)
                if self._plan.has_token_layout(operand)
                else self._get_broadcast_operand(operand)
                for operand in op.inputs
            ]
            rows = clone_op(op, operands).outputs[0]
        else:
            rows = tf.matmul(get_rows(op.inputs[0]), self.get_unpacked(op.inputs[1]))
        rows.set_shape([None, self._plan.shapes[op.outputs[0]][-1]])
        self.row_ops.add(rows.op)
        # Prevents fusion with the bias, for which oneDNN caches a 0.7 MB kernel per row count.
        return tf.ensure_shape(rows, rows.shape) if rows.op.type == "MatMul" else rows

    def _get_broadcast_operand(self, tensor: tf.Tensor) -> tf.Tensor:
        return (
            tf.reshape(self.get_unpacked(tensor), [-1])
            if len(self._plan.shapes[tensor]) > 2
            else self.get_unpacked(tensor)
        )

    def _build_head(self, head: tf.Operation) -> tf.Tensor:
        """Apply `head` to the row indices first, and compute the tail only for the selected rows."""
        row_indices = tf.cast(self._position_rows[..., None], tf.float32)
        row_indices = clone_op(head, [row_indices, *map(self.get_unpacked, head.inputs[1:])]).outputs[0]
        picked = tf.cast(tf.reshape(row_indices, [-1]), tf.int32)
        head_rows: dict[tf.Tensor, tf.Tensor] = {}

        def gather_head_rows(tensor: tf.Tensor) -> tf.Tensor:
            if tensor not in head_rows:
                head_rows[tensor] = tf.gather(self._gather_real_rows(tensor), picked)
            return head_rows[tensor]

        for op in self._plan.ops:
            if op in self._plan.tail:
                head_rows[op.outputs[0]] = self._build_token_op(op, gather_head_rows)
        return gather_head_rows(head.inputs[0])


def build_batch_matmul(x: tf.Tensor, y: tf.Tensor, adj_x: bool, adj_y: bool) -> tf.Tensor:
    """oneDNN caches a 0.7 MB kernel per shape for `tf.matmul`, but does not rewrite this op."""
    return tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=x.dtype, adj_x=adj_x, adj_y=adj_y)
