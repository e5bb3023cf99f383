"""Finds the embedding lookups of a graph."""

import numpy as np
import tensorflow as tf

from whyserve_server.graph.elementwise import RESHAPES
from whyserve_server.graph.inlined import LOOKUPS, InlinedGraph, get_weight_shape

_ID_PRESERVING_OP_TYPES = RESHAPES | {
    *("StridedSlice", "Slice", "ConcatV2", "Pack", "Transpose", "Pad", "PadV2", "ReverseV2", "Unique"),
    *("Minimum", "Maximum", "ClipByValue", "FloorMod", "Add", "AddV2", "Sub", "Select", "SelectV2"),
}


def find_embedding_lookups(graph: InlinedGraph) -> list[tf.Operation]:
    return [
        op
        for op in graph.ops
        if op.type in (*LOOKUPS, "OneHot")
        and graph.get_data_inputs(op) == [op.inputs[op.type in LOOKUPS]]
        and (op.outputs[0].dtype.is_floating or op.type == "OneHot")
        and not graph.is_learned(op.inputs[op.type in LOOKUPS])
    ]


def find_input_lookups(graph: InlinedGraph, alias: str) -> list[tf.Operation]:
    """Return the lookups whose indices are the values of input `alias`."""
    id_ops = {graph.inputs[alias].op}
    for op in graph.ops:
        is_bool = bool(op.outputs) and op.outputs[0].dtype == tf.bool
        if (
            op.type in _ID_PRESERVING_OP_TYPES
            and not is_bool
            and any(tensor.op in id_ops for tensor in graph.get_data_inputs(op))
        ):
            id_ops.add(op)
    return [op for op in find_embedding_lookups(graph) if graph.get_data_inputs(op)[0].op in id_ops]


def find_word_lookups(graph: InlinedGraph, alias: str) -> list[tf.Operation]:
    """Return the token lookups of input `alias`. Position and segment tables have fewer rows."""
    lookups = find_input_lookups(graph, alias)
    if graph.inputs[alias].dtype == tf.string:
        reached = {graph.inputs[alias].op}
        for op in graph.ops:
            if any(tensor.op in reached for tensor in graph.get_data_inputs(op)):
                reached.add(op)
        lookups = [op for op in find_embedding_lookups(graph) if op in reached]
    row_counts = [count_table_rows(graph, op) for op in lookups]
    return [op for op, row_count in zip(lookups, row_counts, strict=True) if row_count == max(row_counts)]


def find_table_source(lookup: tf.Operation) -> tf.Operation:
    """Return the variable or constant that holds the lookup's table."""
    op = lookup.inputs[0].op
    while op.type in ("Identity", "ReadVariableOp", "Cast"):
        op = op.inputs[0].op
    return op


def count_table_rows(graph: InlinedGraph, lookup: tf.Operation) -> int:
    if lookup.type == "OneHot":
        return int(graph.run(lookup.inputs[1]))
    return (
        get_weight_shape(find_table_source(lookup).outputs[0]) or read_embedding_table(graph, lookup).shape
    )[0]


def read_embedding_table(graph: InlinedGraph, lookup: tf.Operation) -> np.ndarray:
    table = lookup.inputs[0]
    if lookup.type == "ResourceGather":
        with graph.servable.graph.as_default():
            table = tf.raw_ops.ReadVariableOp(resource=table, dtype=lookup.outputs[0].dtype)
    return graph.run(table)
