"""A signature's graph with its function calls inlined, so that inner tensors can be read, fed and fetched."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_server.graph.precision import Precision, get_compute_precision
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.signature import Signature
from whyserve_server.graph.tf_internals import function_def_to_graph_def, get_function_def

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
WEIGHTED = ("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Einsum")
"""Op type prefixes of matrix products and convolutions."""
LOOKUPS = ("ResourceGather", "GatherV2", "Gather")
VARIABLES = {"VarHandleOp", "VariableV2", "Variable"}
_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_SCOPE = "flat"


class UnsupportedGraph(Exception):
    """The graph lacks the structure that an analysis requires. The message names the blocking op."""


class InlinedGraph:
    """The inlined nodes are added to the servable's session, and share its variables and tables.

    `example` is a valid feed dictionary. It supplies the inputs when only inner tensors are fed.
    """

    def __init__(self, servable: Servable, signature: Signature) -> None:
        self.servable, self._signature = servable, signature
        definition = servable.signatures[signature.name]
        self._tensors = tensors = {
            alias: servable.graph.as_graph_element(info.name) for alias, info in definition.inputs.items()
        }
        self.inputs: dict[str, tf.Tensor] = {alias: tensors[alias] for alias in signature.inputs}
        self.output: tf.Tensor = _inline_output(
            servable.graph.as_graph_element(definition.outputs[signature.output].name)
        )
        self.example: dict[tf.Tensor, np.ndarray] = {
            tensors[alias]: value for alias, value in signature.constants.items()
        }

    def build_feeds(self, inputs: Mapping[str, np.ndarray]) -> dict[tf.Tensor, np.ndarray]:
        """Map data `inputs`, keyed by alias, to feeds for all inputs, keyed by tensor."""
        return {self._tensors[alias]: value for alias, value in self._signature.fill_inputs(inputs).items()}

    def replace_input(self, alias: str, tensor: tf.Tensor, example: np.ndarray) -> InlinedGraph:
        """Return a view of this graph in which the inner `tensor` replaces the input `alias`."""
        view = copy.copy(self)
        for cached in ("_varying", "_learned"):
            vars(view).pop(cached, None)
        view.inputs, view._tensors = self.inputs | {alias: tensor}, self._tensors | {alias: tensor}
        view.example = view.build_feeds({alias: example})
        return view

    def run(self, fetches: Any, feeds: Mapping[tf.Tensor, Any] | None = None) -> Any:
        """Like `Session.run`. Inputs missing from `feeds` take their example or constant values."""
        merged = self.example | dict(feeds or {})
        if self._signature.row_constants and all(tensor in merged for tensor in self.inputs.values()):
            merged = self.build_feeds(
                {alias: merged[tensor] for alias, tensor in self.inputs.items()}
            ) | dict(feeds or {})
        return self.servable.run(fetches, merged)

    @cached_property
    def ops(self) -> list[tf.Operation]:
        """Every op that the output depends on, in topological order."""
        return find_ancestors([self.output.op])

    @cached_property
    def _varying(self) -> set[tf.Operation]:
        varying = {tensor.op for tensor in self.inputs.values()}
        for op in self.ops:
            if op.type not in _SHAPE_ONLY and any(tensor.op in varying for tensor in op.inputs):
                varying.add(op)
        return varying

    def is_data_dependent(self, tensor: tf.Tensor) -> bool:
        """Whether the tensor depends on the data's values, and not only on weights and shapes."""
        return tensor.op in self._varying

    @cached_property
    def _learned(self) -> set[tf.Operation]:
        learned: set[tf.Operation] = set()
        for op in self.ops:
            inputs = self.get_data_inputs(op) if op in self._varying else []
            if inputs and (op.type.startswith(WEIGHTED) or any(tensor.op in learned for tensor in inputs)):
                learned.add(op)
        return learned

    def is_learned(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` is downstream of a weighted layer."""
        return tensor.op in self._learned

    @cached_property
    def precision(self) -> Precision:
        """The lowest precision from the first weighted layer on. Weights stored in 16 bits do not count."""
        tensors = [self.output, *(tensor for op in self._learned for tensor in op.outputs)]
        return get_compute_precision({tensor.dtype for tensor in tensors})

    @cached_property
    def weights(self) -> list[tf.Tensor]:
        """The values of the variables and constant arrays that the output depends on."""
        return [read_weight(op) for op in self.ops if is_weight(op)]

    def get_data_inputs(self, op: tf.Operation) -> list[tf.Tensor]:
        return [tensor for tensor in op.inputs if self.is_data_dependent(tensor)]


def describe_op(op: tf.Operation) -> str:
    return f"{op.type} `{'/'.join(op.name.split('/')[-2:])}`"


def clone_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    attributes = {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}
    return op.graph.create_op(op.type, inputs, attrs=attributes)


def is_weight(op: tf.Operation) -> bool:
    if op.type == "Const":
        return op.outputs[0].dtype.is_floating and bool(op.outputs[0].shape.rank)
    return op.type in VARIABLES


def read_weight(op: tf.Operation) -> tf.Tensor:
    if op.type != "VarHandleOp":
        return op.outputs[0]
    with op.graph.as_default():
        return tf.raw_ops.ReadVariableOp(resource=op.outputs[0], dtype=op.get_attr("dtype"))


def get_weight_shape(tensor: tf.Tensor) -> list[int]:
    """Return the static shape of a variable's handle or value, or of a constant; [] if unknown."""
    op = tensor.op.inputs[0].op if tensor.op.type == "ReadVariableOp" else tensor.op
    shape = tf.TensorShape(op.get_attr("shape")) if op.type == "VarHandleOp" else tensor.shape
    return shape.as_list() if shape.is_fully_defined() else []


def find_inner_functions(op: tf.Operation) -> list[Any]:
    """Return the FunctionDefs that a loop or conditional calls, transitively."""
    functions: dict[str, Any] = {}
    pending = [op.node_def] if op.type.endswith(("While", "If", "Case")) else []
    while pending:
        for value in pending.pop().attr.values():
            for name in {value.func.name, *(function.name for function in value.list.func)} - {
                "",
                *functions,
            }:
                functions[name] = get_function_def(op.graph, name)
                pending += functions[name].node_def
    return list(functions.values())


def collect_op_types(ops: Iterable[tf.Operation]) -> set[str]:
    """Return the types of `ops` and of the ops inside their loops and conditionals."""
    return {
        op_type
        for op in ops
        for op_type in (
            op.type,
            *(node.op for function in find_inner_functions(op) for node in function.node_def),
        )
    }


def find_ancestors(roots: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Return `roots` and all their ancestors, in topological order."""
    ordered, seen = [], set()
    stack: list[tuple[tf.Operation | None, Iterator[tf.Operation]]] = [(None, iter(roots))]
    while stack:
        op, inputs = stack[-1]
        unseen = next((input_op for input_op in inputs if input_op not in seen), None)
        if unseen is None:
            ordered.append(op)
            stack.pop()
        else:
            seen.add(unseen)
            stack.append((unseen, (tensor.op for tensor in unseen.inputs)))
    return ordered[:-1]


def _inline_output(output: tf.Tensor) -> tf.Tensor:
    graph, ops = output.graph, find_ancestors([output.op])
    if not any(op.type in (*CALLS, "IdentityN") for op in ops):
        return output
    # Inputs, variables and tables are shared; all other ops are copied.
    shared = {op.name: op for op in ops if not op.inputs or op.type == "PlaceholderWithDefault"}
    with graph.as_default():
        nodes = expand_calls(graph, [op.node_def for op in ops if op.name not in shared])
        name = _bypass_identity_n(nodes, _get_result_name(output.name, [output.op.node_def]))
        input_map = {name: op.outputs[0] for name, op in shared.items()}
        placeholders = [_build_placeholder(name, tensor.dtype) for name, tensor in input_map.items()]
        graph_def = tf.compat.v1.GraphDef(node=placeholders + nodes, versions=graph.graph_def_versions)
        name = name if ":" in name else f"{name}:0"
        (inlined,) = tf.import_graph_def(graph_def, input_map, [name], name=_SCOPE)
    return inlined


def _bypass_identity_n(nodes: list[Any], output: str) -> str:
    """Rewire around IdentityN, which adds false dependencies. Return the new name of `output`."""
    identity_inputs = {node.name: node.input for node in nodes if node.op == "IdentityN"}

    def resolve_source(tensor: str) -> str:
        name, _, index = tensor.partition(":")
        return resolve_source(identity_inputs[name][int(index or 0)]) if name in identity_inputs else tensor

    for node in nodes:
        node.input[:] = [resolve_source(name) for name in node.input]
    return resolve_source(output)


def _build_placeholder(name: str, dtype: tf.DType) -> Any:
    attr = {"dtype": tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)}
    return tf.compat.v1.NodeDef(name=name, op="Placeholder", attr=attr)


def build_identity_node(name: str, source: str, dtype: int) -> Any:
    return tf.compat.v1.NodeDef(name=name, op="Identity", input=[source], attr={"T": {"type": dtype}})


def expand_calls(graph: tf.Graph, nodes: list[Any]) -> list[Any]:
    """Copy `nodes`, replacing each call by its body. Control edges, used for asserts, are dropped."""
    expanded, calls = [], [node for node in nodes if node.op in CALLS]
    for original in nodes:
        node = tf.compat.v1.NodeDef(name=original.name, op=original.op)
        node.input.extend(
            _get_result_name(name, calls) for name in original.input if not name.startswith("^")
        )
        for key, value in original.attr.items():
            if not key.startswith("_"):
                node.attr[key].CopyFrom(value)
        if node.op not in CALLS:
            expanded.append(node)
            continue
        function = get_function_def(graph, node.attr["f"].func.name)
        body, tensor_names = function_def_to_graph_def(function, include_library_functions=False)
        arguments = dict(zip((arg.name for arg in function.signature.input_arg), node.input, strict=True))

        def get_outer_name(inner: str, call: str = node.name, arguments: dict[str, str] = arguments) -> str:
            return arguments.get(inner.partition(":")[0], f"{call}/{inner}")

        for inner in expand_calls(graph, [inner for inner in body.node if inner.name not in arguments]):
            inner.name = f"{node.name}/{inner.name}"
            inner.input[:] = [get_outer_name(name) for name in inner.input]
            expanded.append(inner)
        for index, result in enumerate(function.signature.output_arg):
            source = get_outer_name(_get_result_name(tensor_names[function.ret[result.name]], body.node))
            expanded.append(build_identity_node(f"{node.name}/_result{index}", source, result.type))
    return expanded


def _get_result_name(tensor: str, nodes: Iterable[Any]) -> str:
    """Return the name of `tensor` after the calls among `nodes` are expanded."""
    name, _, index = tensor.partition(":")
    is_call = any(node.name == name and node.op in CALLS for node in nodes)
    return f"{name}/_result{index or 0}" if is_call else tensor
