"""Finds the equivalent nodes across a SavedModel's signatures.

Exporters give each signature a separately named copy of the layers. Two nodes are equivalent if the same op
types lead to them from the same weights.
"""

from collections import defaultdict
from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import Any

import tensorflow as tf

from whyserve_server.graph.edits.nodes import (
    Nodes,
    extract_subgraph,
    get_node_name,
    get_nodes,
    get_signature_outputs,
    inline_calls,
)
from whyserve_server.graph.servable import Servable


class SignatureCopies:
    """Methods take ops of an `InlinedGraph` of the same servable. `weights` are variables or constants."""

    def __init__(self, servable: Servable, weights: Iterable[tf.Operation]) -> None:
        self.outputs = get_signature_outputs(servable)
        graph, tensors = servable.graph, self.outputs.values()
        self.nodes: Nodes = extract_subgraph(
            inline_calls(graph, extract_subgraph(get_nodes(graph), tensors)), tensors
        )
        self._weights = {self._get_original_name(op): op for op in weights}
        by_value = {
            _serialize_value(self.nodes[name]): name
            for name in self._weights
            if self.nodes[name].op == "Const"
        }
        class_ids: dict[object, int] = {}
        self._equivalence_classes: dict[str, int | None] = {}
        order = {name: [get_node_name(tensor) for tensor in node.input] for name, node in self.nodes.items()}
        for name in TopologicalSorter(order).static_order():
            node, below = (
                self.nodes[name],
                [self._equivalence_classes[get_node_name(tensor)] for tensor in self._get_inputs(name)],
            )
            origin = (
                name if name in self._weights else node.op == "Const" and by_value.get(_serialize_value(node))
            )
            if origin:
                self._equivalence_classes[name] = class_ids.setdefault(origin, len(class_ids))
            elif node.op == "Identity":
                self._equivalence_classes[name] = below[0]
            elif node.op.startswith("Shape") or all(class_id is None for class_id in below):
                self._equivalence_classes[name] = None
            else:
                self._equivalence_classes[name] = class_ids.setdefault((node.op, *below), len(class_ids))
        self._copies = defaultdict(list)
        for name, class_id in self._equivalence_classes.items():
            self._copies[class_id, self.nodes[name].op].append(name)

    def get_copies(self, op: tf.Operation) -> list[str]:
        """Return the names of the nodes equivalent to `op` in all signatures."""
        name = self._get_original_name(op)
        return (
            [name]
            if self._equivalence_classes[name] is None
            else self._copies[self._equivalence_classes[name], op.type]
        )

    def find_other_uses(self, scores: Iterable[tf.Operation]) -> dict[tf.Operation, str]:
        """Map each weight that an output uses other than through the ops `scores` to that output's name."""
        ends = {self._equivalence_classes[self._get_original_name(op)] for op in scores}
        weights = {self._equivalence_classes[name]: op for name, op in self._weights.items()}
        uses: dict[tf.Operation, str] = {}
        for output, tensor in self.outputs.items():
            seen, pending = set(), [self._resolve_source(tensor)]
            while pending:
                class_id = self._equivalence_classes[name := get_node_name(pending.pop())]
                if name not in seen and class_id is not None and class_id not in ends:
                    seen.add(name)
                    pending += self._get_inputs(name)
                    if class_id in weights:
                        uses.setdefault(weights[class_id], output)
        return uses

    def _get_inputs(self, name: str) -> list[str]:
        return [
            self._resolve_source(tensor) for tensor in self.nodes[name].input if not tensor.startswith("^")
        ]

    def _resolve_source(self, tensor: str) -> str:
        """Bypass IdentityN, which makes each of its outputs appear to depend on all its inputs."""
        name, _, index = tensor.partition(":")
        node = self.nodes[name]
        return self._resolve_source(node.input[int(index or 0)]) if node.op == "IdentityN" else tensor

    def _get_original_name(self, op: tf.Operation) -> str:
        """Strip the name scope that `InlinedGraph` adds."""
        return op.name if op.name in self.nodes else op.name.partition("/")[2]


def _serialize_value(constant: Any) -> bytes:
    return constant.attr["value"].SerializeToString(deterministic=True)
