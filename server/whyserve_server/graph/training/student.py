"""A pruned region of a graph in its own session, with trainable weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_explainers.pruning.dependency_graph import Network
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.channels.groups import ChannelAnalysis
from whyserve_server.graph.channels.pruned_graph import build_pruned_region
from whyserve_server.graph.edits.nodes import Nodes, build_constant, build_identity, create_variables
from whyserve_server.graph.inlined import LOOKUPS, find_ancestors
from whyserve_server.graph.training.trainer import make_function

v1 = tf.compat.v1


class Student:
    """`inputs` and `output` mirror the region's. `variables` is keyed by weight name.

    `consumer_inputs` has a separate tensor for each consumer, so that each has a separate gradient.
    """

    def __init__(self, channels: ChannelAnalysis, network: Network) -> None:
        region, nodes = channels.region, build_pruned_region(channels, network)
        taps = [f"{consumer.op.name}/tap" for consumer in channels.consumers]
        for tap, consumer in zip(taps, channels.consumers, strict=True):
            inputs = nodes[consumer.op.name].input
            nodes[tap] = build_identity(
                tap, inputs[consumer.data_index], consumer.op.inputs[consumer.data_index].dtype
            )
            inputs[consumer.data_index] = tap
        for op in region.ops:
            if op.type in ("Conv2D", "Conv3D") and set(channels.shapes[op.inputs[1].name][0, :-2]) == {1}:
                _move_stride_to_slice(nodes, nodes[op.name])

        self.session = v1.Session()
        values = {f"weight{index}": network.weights[op.name] for index, op in enumerate(region.weights)}
        self.variables = dict(
            zip((op.name for op in region.weights), create_variables(self.session, values), strict=True)
        )
        self.inputs = [v1.placeholder(tensor.dtype, tensor.shape) for tensor in region.inputs]
        input_map = {
            tensor.name: placeholder for tensor, placeholder in zip(region.inputs, self.inputs, strict=True)
        }
        for op in region.weights:
            variable = self.variables[op.name]
            input_map[op.outputs[0].name] = (
                variable.handle if op.type == "VarHandleOp" else variable.read_value()
            )
        graph_def = v1.GraphDef(node=nodes.values(), versions=region.output.graph.graph_def_versions)
        output_names = [region.output.name, *(f"{tap}:0" for tap in taps)]
        self.output, *self.consumer_inputs = tf.import_graph_def(graph_def, input_map, output_names)

    def make_function(
        self, fetches: Sequence[tf.Tensor], extra_feeds: Sequence[tf.Tensor] = ()
    ) -> Callable[..., list[np.ndarray]]:
        """Return a function of the values of `inputs`, followed by those of `extra_feeds`."""
        return make_function(self.session, [*self.inputs, *extra_feeds], fetches)


def find_trainable_weights(channels: ChannelAnalysis) -> list[str]:
    """Exclude variances, which must stay positive, and embeddings, of which the data touches few rows."""
    region = channels.region
    fixed = [op.inputs[0].op for op in region.ops if op.type in (*LOOKUPS, "Rsqrt", "Sqrt")]
    fixed += [
        tensor.op for op in region.ops if op.type.startswith("FusedBatchNorm") for tensor in op.inputs[3:]
    ]
    frozen = {*region.frozen, *find_ancestors(op for op in fixed if op not in region.dynamic)}
    weights = channels.original.weights
    return [op.name for op in region.weights if op not in frozen and weights[op.name].dtype == np.float32]


def _move_stride_to_slice(nodes: Nodes, pointwise: Any) -> None:
    """With under 16 channels, oneDNN's gradient of a strided 1 x 1 convolution corrupts memory."""
    strides = pointwise.attr["strides"].list.i
    if max(strides) == 1 or pointwise.attr["padding"].s == b"EXPLICIT":
        return
    name, every_axis = f"{pointwise.name}/strided", {"i": 2 ** len(strides) - 1}
    ends = build_constant(f"{name}/ends", np.zeros(len(strides), np.int32))
    steps = build_constant(f"{name}/steps", np.array(strides, np.int32))
    attr = {
        "T": pointwise.attr["T"],
        "Index": ends.attr["dtype"],
        "begin_mask": every_axis,
        "end_mask": every_axis,
    }
    inputs = [pointwise.input[0], ends.name, ends.name, steps.name]
    nodes |= {
        node.name: node
        for node in (ends, steps, v1.NodeDef(name=name, op="StridedSlice", input=inputs, attr=attr))
    }
    pointwise.input[0], strides[:] = name, [1] * len(strides)


@contextmanager
def open_student(channels: ChannelAnalysis, network: Network) -> Iterator[Student]:
    """Yield a `Student` whose graph is the default graph. Raises UnusableModel if the graph fails."""
    try:
        with tf.Graph().as_default():
            student = Student(channels, network)
            with student.session:
                yield student
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.NotFoundError) as error:
        node = f" in `{error.node_def.name}`" if error.node_def else ""
        raise UnusableModel(
            "NOT_PRUNABLE",
            f"The pruned graph fails to run or train{node}: {type(error).__name__}. "
            "--layer prunes tensor dense layer and leaves the rest as it is.",
        ) from error
