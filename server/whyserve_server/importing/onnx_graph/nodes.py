"""Reads ONNX nodes, and finds those that have no conversion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper, numpy_helper

from whyserve_server.importing.onnx_graph.registry import find_unsupported_attributes
from whyserve_server.importing.onnx_graph.rules import RULES
from whyserve_server.importing.onnx_graph.values import UnsupportedNode, convert_dtype, widen_dtype

STANDARD_DOMAINS = ("", "ai.onnx")
MIN_OPSET = 7  # Earlier opsets broadcast differently.
MAX_OPSET = 29  # The rules follow the operator specifications up to this opset.


def read_tensor(tensor: onnx.TensorProto) -> Any:
    dtype = widen_dtype(convert_dtype(tensor.data_type))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:  # `to_array` would read the working directory.
        raise UnsupportedNode(f"external data in the tensor `{tensor.name}`")
    return numpy_helper.to_array(tensor).astype(dtype.as_numpy_dtype, copy=False)


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _read_attribute(attribute) for attribute in node.attribute}


def _read_attribute(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [string.decode(errors="replace") for string in attribute.strings]
    return helper.get_attribute_value(attribute)


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def get_scope_name(node: onnx.NodeProto) -> str:
    """Return a valid TensorFlow scope: the PyTorch module's path if it is recorded, else the node's name."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    module_paths = re.findall(r"'([^']*)'", metadata.get("pkg.torch.onnx.name_scopes", ""))[:-1]
    name = next(filter(None, (*module_paths[-1:], node.name, node.op_type)))
    return re.sub(r"[^A-Za-z0-9_.]+", ".", name).strip("._") or node.op_type


def find_live_nodes(nodes: Sequence[onnx.NodeProto], output_names: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that the outputs depend on, with the names of unused trailing outputs removed."""
    live_names, live_nodes = set(output_names), []
    for node in reversed(nodes):
        if live_names.isdisjoint(filter(None, node.output)):
            continue
        # Before opset 14, the extra outputs of BatchNormalization are what selects training, so they stay.
        has_training_mode = any(attribute.name == "training_mode" for attribute in node.attribute)
        if has_training_mode or node.op_type in ("Dropout", "LayerNormalization", "MaxPool"):
            while node.output[-1] not in live_names:
                node.output.pop()
        live_nodes.append(node)
        live_names.update(_list_input_names(node))
    return live_nodes[::-1]


def _list_input_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in get_subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner_node in graph.node:
            yield from _list_input_names(inner_node)


def find_unsupported_features(node: onnx.NodeProto, opset: int) -> list[str]:
    """Describe what prevents the node's conversion, as far as that is known without its inputs."""
    if node.domain not in STANDARD_DOMAINS:
        return [f"op {node.op_type} of domain {node.domain}"]
    if not onnx.defs.has(node.op_type, opset):
        return [f"op {node.op_type}"]
    schema = onnx.defs.get_schema(node.op_type, opset)
    if schema.since_version > MAX_OPSET:
        return [f"op {node.op_type} of opset {schema.since_version}"]
    has_definition = schema.has_function or schema.has_context_dependent_function
    if node.op_type not in RULES and node.op_type != "If" and not has_definition:
        return [f"op {node.op_type}"]
    try:
        attributes = read_attributes(node)
    except UnsupportedNode as error:
        return [f"{node.op_type} with {error}"]
    features = [f"attribute `{name}`" for name in attributes if name not in schema.attributes]
    if node.op_type in RULES:
        features += find_unsupported_attributes(RULES[node.op_type], attributes)
    return [f"{node.op_type} with {feature}" for feature in dict.fromkeys(features)]
