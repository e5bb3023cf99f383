"""Walks an ONNX graph, and adds each node's TensorFlow ops to the graph being traced."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper

from whyserve_server.importing.onnx_graph.folding import apply_rule
from whyserve_server.importing.onnx_graph.nodes import (
    STANDARD_DOMAINS,
    find_live_nodes,
    find_unsupported_features,
    get_scope_name,
    get_subgraphs,
    read_attributes,
    read_tensor,
)
from whyserve_server.importing.onnx_graph.registry import get_parameters
from whyserve_server.importing.onnx_graph.rules import RULES
from whyserve_server.importing.onnx_graph.values import (
    TRACE_STATE,
    UnsupportedNode,
    Value,
    get_dtype,
    get_static_shape,
    is_constant,
    to_tensor,
)

type Scope = MutableMapping[str, Value]
type InputAdapter = Callable[[onnx.NodeProto, list[Value]], list[Value]]

_INVALID_NODE_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tf.errors.OpError

FAILED = object()
"""The value of the outputs of a node that was not converted, and of all that depends on them."""


class Interpreter:
    """Conversion continues after a failure, so that `unsupported` and `invalid` list every cause.

    Both map a description to the names of the nodes that it applies to.
    """

    def __init__(self, opset: int, adapt_inputs: InputAdapter | None = None) -> None:
        self._opset, self._adapt_inputs = opset, adapt_inputs
        self.unsupported: dict[str, list[str]] = {}
        self.invalid: dict[str, list[str]] = {}

    def convert_graph(self, graph: onnx.GraphProto, outer_scope: Scope) -> list[Value]:
        scope: Scope = ChainMap({}, outer_scope)
        for tensor in graph.initializer:
            try:
                scope[tensor.name] = read_tensor(tensor)
            except UnsupportedNode as error:
                scope[tensor.name] = FAILED
                self.unsupported.setdefault(f"a weight with {error}", []).append(tensor.name)
        for sparse_tensor in graph.sparse_initializer:
            scope[sparse_tensor.values.name] = FAILED
            self.unsupported.setdefault("a sparse weight", []).append(sparse_tensor.values.name)
        return self._convert_nodes(graph.node, scope, [output.name for output in graph.output], self._opset)

    def _convert_nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, output_names: Sequence[str], opset: int
    ) -> list[Value]:
        for node in find_live_nodes(nodes, output_names):
            node_name, outputs = node.name or node.output[0], None
            features = find_unsupported_features(node, opset)
            inputs = [self._get_value(scope, name, node_name) if name else None for name in node.input]
            try:
                if not features and not any(value is FAILED for value in inputs):
                    outputs = self._convert_node(node, inputs, scope, opset)
                elif node.op_type == "If":
                    self._check_subgraphs(node, opset)
            except UnsupportedNode as error:
                features.append(f"{node.op_type} with {error}")
            except _INVALID_NODE_ERRORS as error:
                cause = str(error).strip().partition("\n")[0][:300]
                self.invalid.setdefault(f"{node.op_type}: {cause}", []).append(node_name)
            for feature in features:
                self.unsupported.setdefault(feature, []).append(node_name)
            scope.update(zip(node.output, outputs or [FAILED] * len(node.output), strict=False))
        return [self._get_value(scope, name, name) for name in output_names]

    def _get_value(self, scope: Scope, name: str, node_name: str) -> Value:
        if name not in scope:
            self.invalid.setdefault(f"`{name}` is used before it is defined", []).append(node_name)
        return scope.get(name, FAILED)

    def _check_subgraphs(self, node: onnx.NodeProto, opset: int) -> None:
        for graph in get_subgraphs(node):
            for inner_node in graph.node:
                for feature in find_unsupported_features(inner_node, opset):
                    self.unsupported.setdefault(feature, []).append(inner_node.name or inner_node.op_type)
                self._check_subgraphs(inner_node, opset)

    def _convert_node(
        self, node: onnx.NodeProto, inputs: list[Value], scope: Scope, opset: int
    ) -> list[Value]:
        if node.op_type == "If":
            return self._convert_conditional(node, inputs[0], scope)
        if node.op_type not in RULES:
            return self._expand_definition(node, inputs, opset)
        rule, arguments = RULES[node.op_type], read_attributes(node)
        context = {"opset": opset, "output_count": len(node.output)}
        arguments |= {name: value for name, value in context.items() if name in get_parameters(rule)}

        def call_rule(operands: Sequence[Value]) -> list[Value]:
            result = rule(*operands, **arguments)
            return list(result) if isinstance(result, tuple) else [result]

        with tf.name_scope(get_scope_name(node)) as scope_name:
            TRACE_STATE.get().scope = scope_name.rstrip("/")
            inputs = self._adapt_inputs(node, inputs) if self._adapt_inputs else inputs
            outputs = apply_rule(node.op_type, call_rule, inputs)
        if any(node.output[len(outputs) :]):
            raise UnsupportedNode(f"{len(node.output)} outputs (supported: {len(outputs)})")
        return outputs

    def _convert_conditional(self, node: onnx.NodeProto, condition: Value, scope: Scope) -> list[Value]:
        attributes = read_attributes(node)
        branches = attributes["then_branch"], attributes["else_branch"]
        if is_constant(condition):
            return self.convert_graph(branches[not condition.item()], scope)

        def convert_branch(graph: onnx.GraphProto) -> list[tf.Tensor]:
            outputs = self.convert_graph(graph, scope)
            if any(value is FAILED or isinstance(value, list) for value in outputs):
                raise UnsupportedNode("a branch that cannot be converted")
            return [to_tensor(value) for value in outputs]

        predicate = tf.reshape(to_tensor(condition), [])
        outputs = tf.nest.flatten(tf.cond(predicate, *(partial(convert_branch, graph) for graph in branches)))
        if any(tensor.shape.rank is None for tensor in outputs):
            raise UnsupportedNode("branches whose outputs differ in rank")
        return outputs

    def _expand_definition(self, node: onnx.NodeProto, inputs: list[Value], opset: int) -> list[Value]:
        """Convert an op that the ONNX standard defines in terms of other ops."""
        schema = onnx.defs.get_schema(node.op_type, opset)
        function = _get_definition(schema, node, inputs, opset)
        attributes = {name: declared.default_value for name, declared in schema.attributes.items()}
        attributes |= {attribute.name: attribute for attribute in node.attribute}
        input_names = dict(zip(function.input, inputs + [None] * len(function.input), strict=False))
        for inner_node in function.node:
            inner_node.name = node.name or node.op_type
            for attribute in [attribute for attribute in inner_node.attribute if attribute.ref_attr_name]:
                name, source = attribute.name, attributes[attribute.ref_attr_name]
                if source.type:
                    attribute.CopyFrom(source)
                    attribute.name = name
                else:
                    inner_node.attribute.remove(attribute)
        outputs = {inner: outer for inner, outer in zip(function.output, node.output, strict=False) if outer}
        (inner_opset,) = (item.version for item in function.opset_import if item.domain in STANDARD_DOMAINS)
        values = self._convert_nodes(function.node, input_names, list(outputs), inner_opset)
        values_by_name = dict(zip(outputs.values(), values, strict=True))
        return [values_by_name.get(name) for name in node.output]


def _get_definition(
    schema: Value, node: onnx.NodeProto, inputs: list[Value], opset: int
) -> onnx.FunctionProto:
    def serialize_type(value: Value) -> bytes:
        if value is None or isinstance(value, list):
            return b""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(get_dtype(value).as_numpy_dtype))
        return helper.make_tensor_type_proto(element_type, get_static_shape(value)).SerializeToString()

    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        serialized = schema.get_function_with_opset_version(version)
    else:
        serialized = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [serialize_type(value) for value in inputs]
        )
    if not serialized:
        raise UnsupportedNode("attributes or input types for which ONNX gives no definition")
    return onnx.FunctionProto.FromString(serialized)
