"""The subgraph that pruning may change. Upstream ops run unchanged and feed it."""

from collections.abc import Iterable

import tensorflow as tf

from whyserve_server.graph.edits.signature_copies import SignatureCopies
from whyserve_server.graph.inlined import (
    LOOKUPS,
    WEIGHTED,
    InlinedGraph,
    describe_op,
    find_ancestors,
    is_weight,
)
from whyserve_server.graph.tf_internals import get_gradient_function


class PrunableRegion:
    """`ops` leads from `inputs` and `weights` to `output`, in topological order.

    `frozen` maps each weight that must not change to the reason. `dynamic` is the ops that depend on the
    model's inputs, and `weighted` those that multiply or index weights with them.
    """

    def __init__(self, graph: InlinedGraph, output: tf.Tensor) -> None:
        self.output, ops = output, find_ancestors([output.op])
        input_ops = {tensor.op for tensor in (*graph.example, *graph.inputs.values())}
        self.dynamic = _find_descendants(
            ops, input_ops | {op for op in ops if op.type.startswith("Placeholder")}
        )
        weights = {op for op in ops if is_weight(op) or self._is_filled(op)}
        self._from_weights = _find_descendants(ops, weights) - self.dynamic
        self.weighted = [op for op in ops if self._is_weighted(op)]
        learned = _find_descendants(ops, self.weighted)
        # Exclude preprocessing constants, such as means: they may differ between signatures.
        weights &= set(find_ancestors(self._get_static_inputs(learned)))
        self.copies = SignatureCopies(graph.servable, weights)

        below = set(find_ancestors(tensor.op for op in self.weighted for tensor in op.inputs))
        scores = _find_descendants(ops, (op for op in self.weighted if op not in below))
        self.frozen = {
            weight: f"the output {output_name} uses it other than through the class scores"
            for weight, output_name in self.copies.find_other_uses(scores).items()
        }
        for op in (op for op in ops if op in learned and not _is_differentiable(op)):
            reason = f"it is upstream of {describe_op(op)}, which cannot be retrained"
            self.frozen = dict.fromkeys(weights.intersection(find_ancestors([op])), reason) | self.frozen

        changing = _find_descendants(ops, weights - self.frozen.keys())
        inside = _find_descendants(ops, (op for op in self.weighted if op in changing))
        inside |= set(find_ancestors(self._get_static_inputs(inside)))
        for weight in weights.intersection(find_ancestors(self._get_static_inputs(self.dynamic - inside))):
            self.frozen.setdefault(weight, "it preprocesses the model's input")
        self.ops = [op for op in ops if op in inside]
        self.weights = [op for op in self.ops if op in weights]
        self.inputs = list(
            {
                tensor.name: tensor for op in self.ops for tensor in op.inputs if tensor.op not in inside
            }.values()
        )

    def get_frozen_reason(self, op: tf.Operation) -> str:
        """`op` must be a weighted op upstream of the region."""
        return next(
            self.frozen[weight]
            for weight in find_ancestors(self._get_static_inputs([op]))
            if weight in self.frozen
        )

    def _is_filled(self, op: tf.Operation) -> bool:
        """Whether `op` is a constant array built by Fill, as `tf.zeros` is."""
        return op.type == "Fill" and op not in self.dynamic and op.outputs[0].dtype.is_floating

    def _is_weighted(self, op: tf.Operation) -> bool:
        is_mixing = op.type.startswith(WEIGHTED) or op.type in LOOKUPS
        return (
            is_mixing and op in self.dynamic and any(tensor.op in self._from_weights for tensor in op.inputs)
        )

    def _get_static_inputs(self, ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        return [tensor.op for op in ops for tensor in op.inputs if tensor.op not in self.dynamic]


def _is_differentiable(op: tf.Operation) -> bool:
    if op.type.endswith(("While", "If", "Case")) or op.type in ("Enter", "Switch", "Merge"):
        return False
    try:
        if any(tensor.dtype.is_floating for tensor in op.outputs):
            get_gradient_function(op)
    except LookupError:
        return False
    return True


def _find_descendants(ops: list[tf.Operation], sources: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The result includes `sources`. `ops` must be in topological order."""
    descendants = set(sources)
    for op in ops:
        if any(tensor.op in descendants for tensor in op.inputs):
            descendants.add(op)
    return descendants
