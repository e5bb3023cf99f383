"""Replaces the last dense layers in every signature.

Exporters give each signature a separately named copy of the layers, so copies are matched by value: each
starts at a MatMul with the first layer's kernel, and ends at the tensor that equals its logits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_explainers.network.dense import Dense, forward
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.dense_head import HeadLayer
from whyserve_server.graph.edits.dense_ops import apply_activation
from whyserve_server.graph.edits.nodes import (
    GraphEdit,
    build_identity,
    count_parameters,
    create_disjoint_graph,
    extract_subgraph,
    get_node_name,
    get_nodes,
    get_signature_outputs,
    inline_calls,
)
from whyserve_server.graph.inlined import VARIABLES, InlinedGraph
from whyserve_server.graph.precision import get_compute_precision
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.signature import Signature

v1 = tf.compat.v1

_SCOPE = "analysis"
_PROBE_ROWS = 4  # More than one, so that a tensor that mixes rows cannot match the logits.

_Copy = tuple[tf.Tensor, tf.Tensor]
"""The inputs and the logits of one signature's copy of the layers, in the analysis graph."""


class DenseSwap:
    """`layers` is `dense` as NumPy layers. The first takes the values of the tensor `inputs`.

    The constructor raises UnusableModel if the model cannot be rewritten, before any training is done.
    """

    def __init__(
        self, inlined_graph: InlinedGraph, signature: Signature, name: str, dense: Sequence[HeadLayer]
    ) -> None:
        self._name, matmul = name, dense[0].matmul
        self.inputs: tf.Tensor = matmul.inputs[0]
        kernel = inlined_graph.run(matmul.inputs[1])
        weights = (kernel.T if matmul.get_attr("transpose_b") else kernel).astype(np.float32)
        if len(dense) > 1:
            after = dense[1].below
            first = Dense(weights * after.scale, after.shift, after.activation)
        else:  # Undo the folding of a BatchNorm below the output layer, which stays in the graph.
            scale, shift = dense[0].below.post_scale, dense[0].below.post_shift
            scale = np.where(scale == 0, 1, scale)
            first = dense[0].dense.fold_input_affine(1 / scale, -shift / scale)
        self.layers = [first, *(layer.dense for layer in dense[1:])]

        # A separate session, so that the serving graph does not grow.
        self.servable = Servable(inlined_graph.servable.directory)
        self._outputs = get_signature_outputs(self.servable)
        self._nodes = inline_calls(
            self.servable.graph, extract_subgraph(get_nodes(self.servable.graph), self._outputs.values())
        )
        self.original_parameter_count = count_parameters(self._nodes)

        inputs = self.servable.signatures[signature.name].inputs
        constants = {inputs[alias].name: value for alias, value in signature.constants.items()}
        self._copies = self._find_copies(kernel, constants)
        for start, logits in self._copies:
            end = _get_original_name(logits.op.name)
            self._nodes[end] = build_identity(end, _get_original_name(start.name), logits.dtype)
            self._starts.discard(end)  # A single layer without a bias ends at its MatMul.
        self._nodes = extract_subgraph(self._nodes, self._outputs.values())
        self._check_old_layer_is_unused()

    def count_model_parameters(self, layers: Sequence[Dense]) -> int:
        """Return the whole model's parameter count with `layers` substituted."""
        return count_parameters(self._nodes) + sum(layer.weights.size + layer.bias.size for layer in layers)

    def build_edit(self, layers: Sequence[Dense]) -> GraphEdit:
        """Build `layers` once per signature copy, with shared variables."""
        names = [self._name, *(f"{self._name}_head{index}" for index in range(1, len(layers)))]
        weights, connectors = {}, []

        def create_variable(value: np.ndarray, name: str) -> tf.Tensor:
            handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=value.shape, name=name)
            weights[handle.op.name] = value.astype(np.float32)
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32, name=f"{name}/read")

        with create_disjoint_graph(self._nodes).as_default() as graph:
            kernels = [
                create_variable(layer.weights, f"{n}/kernel") for n, layer in zip(names, layers, strict=True)
            ]
            biases = [
                create_variable(layer.bias, f"{n}/bias") for n, layer in zip(names, layers, strict=True)
            ]
            for copy_index, (inputs, logits) in enumerate(self._copies):
                entry = v1.placeholder(inputs.dtype, inputs.shape, f"pruned{copy_index}/inputs")
                values = tf.cast(entry, tf.float32)
                for name, layer, kernel, bias in zip(names, layers, kernels, biases, strict=True):
                    with tf.name_scope(f"pruned{copy_index}/{name}/"):
                        values = apply_activation(
                            layer.activation, tf.nn.bias_add(tf.matmul(values, kernel), bias)
                        )
                connectors += [
                    build_identity(entry.op.name, _get_original_name(inputs.name), inputs.dtype),
                    build_identity(
                        _get_original_name(logits.op.name), tf.cast(values, logits.dtype).name, logits.dtype
                    ),
                ]
        return GraphEdit(self._nodes | get_nodes(graph) | {node.name: node for node in connectors}, weights)

    def _find_copies(self, kernel: np.ndarray, constants: dict[str, np.ndarray]) -> list[_Copy]:
        graph = self.servable.graph
        sources = [
            name
            for name, node in self._nodes.items()
            if node.op in VARIABLES or node.op.startswith("Placeholder")
        ]
        with graph.as_default():
            graph_def = v1.GraphDef(node=self._nodes.values(), versions=graph.graph_def_versions)
            input_map = {name: graph.get_tensor_by_name(f"{name}:0") for name in sources}
            ops = tf.import_graph_def(graph_def, input_map, list(self._nodes), name=_SCOPE)
        starts = [
            op
            for op in ops
            if op.type == "MatMul"
            and op.inputs[1].shape.is_compatible_with(kernel.shape)
            and (value := self._try_evaluate(op.inputs[1], constants)) is not None
            and np.array_equal(value, kernel)
        ]
        copies = [self._locate_logits(matmul, constants) for matmul in sorted(starts, key=lambda op: op.name)]
        self._starts = {_get_original_name(op.name) for op in starts}
        self._kernels = extract_subgraph(
            self._nodes, [_get_original_name(op.inputs[1].name) for op in starts]
        )
        return [copy for copy in copies if copy]

    def _locate_logits(self, matmul: tf.Operation, constants: dict[str, np.ndarray]) -> _Copy | None:
        """Feed `matmul` a random probe, and find the downstream tensor that best matches its logits."""
        inputs = matmul.inputs[0]
        rows = (inputs.shape[0] if inputs.shape.rank else None) or _PROBE_ROWS
        probe = np.random.default_rng(0).normal(size=(rows, len(self.layers[0].weights))).astype(np.float32)
        logits = forward(self.layers, probe)
        errors = {}
        for tensor in _find_descendants(matmul):
            if tensor.dtype.is_floating and tensor.shape.is_compatible_with(logits.shape):
                value = self._try_evaluate(tensor, {**constants, inputs: probe})
                if value is not None and value.shape == logits.shape and np.isfinite(value).all():
                    errors[tensor] = np.abs(value - logits).max() / (1 + np.abs(logits).max())
        best = min(errors, key=errors.__getitem__, default=None)
        is_found = best is not None and errors[best] < get_compute_precision([inputs.dtype]).layer_tolerance
        return (inputs, best) if is_found else None

    def _try_evaluate(self, tensor: tf.Tensor, feeds: dict[Any, np.ndarray]) -> np.ndarray | None:
        """Return None if `tensor` needs an input that is not fed."""
        try:
            return self.servable.run(tensor, feeds)
        except UnusableModel:
            return None

    def _check_old_layer_is_unused(self) -> None:
        old = {*self._starts, *(name for name, node in self._kernels.items() if node.op in VARIABLES)}
        # Outputs can share an IdentityN, so trace each from its corresponding input.
        for output, tensor in self._outputs.items():
            node = self._nodes[get_node_name(tensor)]
            source = node.input[int(tensor.partition(":")[2] or 0)] if node.op == "IdentityN" else tensor
            if not self._copies or old & extract_subgraph(self._nodes, [source]).keys():
                raise UnusableModel(
                    "NOT_PRUNABLE",
                    f"The output {output} uses `{self._name}` other than through the class scores, so it "
                    "could not be kept. Export the model without that output.",
                )


def _find_descendants(op: tf.Operation) -> list[tf.Tensor]:
    """Return the outputs of `op` and its single-output descendants, breadth first."""
    descendants = [op]
    for reached in descendants:
        users = dict.fromkeys(user for tensor in reached.outputs for user in tensor.consumers())
        descendants += [user for user in users if user not in descendants]
    return [reached.outputs[0] for reached in descendants if len(reached.outputs) == 1]


def _get_original_name(name: str) -> str:
    return name.removeprefix(f"{_SCOPE}/")
