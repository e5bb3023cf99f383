"""Builds a pruned graph by replacing its weights and updating the target shape of each Reshape."""

from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_explainers.pruning.dependency_graph import Network
from whyserve_server.graph.channels.groups import ChannelAnalysis
from whyserve_server.graph.edits.nodes import (
    GraphEdit,
    Nodes,
    build_constant,
    extract_subgraph,
    get_node_name,
    strip_private_attributes,
)
from whyserve_server.graph.inlined import VARIABLES


def build_pruned_model(channels: ChannelAnalysis, network: Network) -> GraphEdit:
    """Return the edit that gives every signature the weights of `network`."""
    region, copies = channels.region, channels.region.copies
    nodes = {name: strip_private_attributes(node) for name, node in copies.nodes.items()}
    for op, sizes in _compute_reshape_sizes(channels, network).items():
        for name in copies.get_copies(op):
            _resize_reshape(nodes, name, sizes, channels.shapes[op.outputs[0].name].shape[1])
    weights = {}
    for op in (op for op in region.weights if op not in region.frozen):
        if op.type not in VARIABLES:
            nodes |= {name: build_constant(name, network.weights[op.name]) for name in copies.get_copies(op)}
        else:
            weights[op.name] = network.weights[op.name]
    return GraphEdit(extract_subgraph(nodes, copies.outputs.values()), weights)


def build_pruned_region(channels: ChannelAnalysis, network: Network) -> Nodes:
    """Return the region's nodes without its weights and inputs, which the caller must supply."""
    region = channels.region
    nodes = {
        op.name: strip_private_attributes(op.node_def) for op in region.ops if op.name not in network.weights
    }
    for op in region.ops:
        if op.name in nodes:
            nodes[op.name].input[:] = [tensor.name for tensor in op.inputs]
    for op, sizes in _compute_reshape_sizes(channels, network).items():
        _resize_reshape(nodes, op.name, sizes, channels.shapes[op.outputs[0].name].shape[1])
    return nodes


def _compute_reshape_sizes(channels: ChannelAnalysis, network: Network) -> dict[tf.Operation, dict[int, int]]:
    return {
        op: {index: len(network.filter_axis(axis)) for index, axis in axes.items()}
        for op, axes in channels.reshapes.items()
        if axes
    }


def _resize_reshape(nodes: Nodes, name: str, sizes: dict[int, int], rank: int) -> None:
    """Override the output axes in `sizes`. The other axes may be dynamic."""
    reshape: Any = nodes[name]
    type_attribute = {
        "type": reshape.attr["Tshape"].type if "Tshape" in reshape.attr else tf.int32.as_datatype_enum
    }
    new_shape = np.array(
        [sizes.get(index, 0) for index in range(rank)], tf.as_dtype(type_attribute["type"]).as_numpy_dtype
    )
    old_shape, shape_name = nodes.get(get_node_name(reshape.input[1])), f"{name}/narrowed"
    while shape_name in nodes:  # From an earlier pruning.
        shape_name += "_"
    if old_shape is not None and old_shape.op == "Const":
        nodes[shape_name] = build_constant(
            shape_name, np.where(new_shape > 0, new_shape, tf.make_ndarray(old_shape.attr["value"].tensor))
        )
    else:
        parts = [
            build_constant(f"{shape_name}/where", new_shape > 0),
            build_constant(f"{shape_name}/sizes", new_shape),
        ]
        inputs = [*(part.name for part in parts), reshape.input[1]]
        select = tf.compat.v1.NodeDef(
            name=shape_name, op="SelectV2", input=inputs, attr={"T": type_attribute}
        )
        nodes |= {node.name: node for node in (*parts, select)}
    reshape.input[1] = shape_name
