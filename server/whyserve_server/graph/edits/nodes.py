"""Utilities for editing a serving graph as NodeDefs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_server.graph.inlined import CALLS, VARIABLES, build_identity_node, expand_calls
from whyserve_server.graph.servable import Servable

Nodes = dict[str, Any]
"""NodeDefs by name."""

_MAX_FED_VALUES = 1 << 23  # TensorFlow copies what it is fed, and keeps the memory.


@dataclass(frozen=True)
class GraphEdit:
    """An edited graph, as `write_saved_model` takes it.

    `nodes` computes the signatures' outputs under their original names. `weights` has the value of each new
    or changed variable, by node name.
    """

    nodes: Nodes
    weights: Mapping[str, np.ndarray]


def get_node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def build_identity(name: str, source: str, dtype: tf.DType) -> Any:
    return build_identity_node(name, source, dtype.as_datatype_enum)


def build_constant(name: str, value: np.ndarray) -> Any:
    tensor = tf.make_tensor_proto(value)
    return tf.compat.v1.NodeDef(
        name=name, op="Const", attr={"dtype": {"type": tensor.dtype}, "value": {"tensor": tensor}}
    )


def create_variables(session: Any, values: Mapping[str, Any]) -> list[tf.Variable]:
    """Create a variable per entry of `values`. Values are fed, so the graph holds no copy of them."""
    variables, pending = [], {}
    for count_so_far, (name, value) in enumerate(values.items(), 1):
        dtype = tf.string if isinstance(value, bytes) else tf.as_dtype(value.dtype)
        variables.append(
            variable := tf.Variable(partial(tf.zeros, np.shape(value), dtype), name=name, dtype=dtype)
        )
        pending[variable.initializer.inputs[1]] = value
        if count_so_far == len(values) or sum(map(np.size, pending.values())) > _MAX_FED_VALUES:
            session.run([created.initializer for created in variables[-len(pending) :]], pending)
            pending = {}
    return variables


def strip_private_attributes(node: Any) -> Any:
    """Return a copy without `_` attributes, such as cached shapes that an edit invalidates."""
    attr = {key: value for key, value in node.attr.items() if not key.startswith("_")}
    return tf.compat.v1.NodeDef(name=node.name, op=node.op, input=node.input, attr=attr)


def get_signature_outputs(servable: Servable) -> dict[str, str]:
    """Map a description of each signature output, for error messages, to its tensor name."""
    return {
        f"`{alias}` of signature `{key}`": info.name
        for key, definition in servable.signatures.items()
        for alias, info in definition.outputs.items()
    }


def get_nodes(graph: tf.Graph) -> Nodes:
    return {op.name: op.node_def for op in graph.get_operations()}


def create_disjoint_graph(nodes: Nodes) -> tf.Graph:
    """Return an empty graph that reserves the names of `nodes`, which may come from an earlier edit."""
    graph = tf.Graph()
    for name in nodes:
        graph.unique_name(name)
    return graph


def extract_subgraph(nodes: Mapping[str, Any], tensors: Iterable[str]) -> Nodes:
    """Return the nodes that `tensors` depend on."""
    subgraph: Nodes = {}
    pending = list(tensors)
    while pending:
        if (name := get_node_name(pending.pop())) not in subgraph:
            subgraph[name] = nodes[name]
            pending.extend(nodes[name].input)
    return subgraph


def inline_calls(graph: tf.Graph, nodes: Nodes) -> Nodes:
    """Return `nodes` with each function call replaced by its body. Tensor names are preserved."""
    calls = [node for node in nodes.values() if node.op in CALLS]
    if not calls:
        return nodes
    with graph.as_default():
        result = {node.name: node for node in expand_calls(graph, list(nodes.values()))}
    for call in calls:
        types = call.attr["Tout"]
        results = [f"{call.name}/_result{index}" for index in range(len(types.list.type))]
        result[call.name] = tf.compat.v1.NodeDef(
            name=call.name, op="IdentityN", input=results, attr={"T": types}
        )
    return result


def find_called_functions(library: Any, nodes: Iterable[Any]) -> list[Any]:
    """Return the FunctionDefs of `library` that `nodes` call, transitively, such as loop bodies."""
    known = {function.signature.name: function for function in library.function}
    used, pending = [], list(nodes)
    while pending:
        for value in pending.pop().attr.values():
            for called in (value.func, *value.list.func):
                if called.name in known:
                    used.append(known.pop(called.name))
                    pending.extend(used[-1].node_def)
    return used


def count_parameters(nodes: Nodes) -> int:
    """Count the floats in variables, and in the constant arrays that hold a frozen graph's weights."""
    count = 0
    for node in nodes.values():
        if node.op in (*VARIABLES, "Const") and tf.as_dtype(node.attr["dtype"].type).is_floating:
            shape = node.attr["value"].tensor.tensor_shape if node.op == "Const" else node.attr["shape"].shape
            count += math.prod(dimension.size for dimension in shape.dim) if shape.dim else 0
    return count
