"""State of channel tracing. `rules` defines how each op propagates channels.

Every position of every weight axis gets a channel id. Ops propagate the ids, couple those that must be pruned
together, and freeze those that cannot be pruned.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from whyserve_server.graph.inlined import describe_op

TracedAxis = np.ndarray | None
"""The channel id at each position of an axis. None for an axis that no weight sizes, such as the batch."""


class ConsumerOp(NamedTuple):
    """`op` sums over `axes` of input `data_index`. The matching axes of `weight` start at `axis`."""

    op: tf.Operation
    data_index: int
    axes: Sequence[int]
    weight: tf.Operation
    axis: int
    channel_ids: np.ndarray


@dataclass
class Tracer:
    """`shapes` has each tensor's shape for two different batches, and `arguments` constant integer inputs.

    `dynamic` is the ops that depend on the model's inputs.
    """

    shapes: Mapping[str, np.ndarray]
    arguments: Mapping[str, np.ndarray]
    dynamic: set[tf.Operation]
    channel_count: int = 0
    traced: dict[str, list[TracedAxis]] = field(default_factory=dict)
    couplings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    frozen: list[tuple[np.ndarray, str]] = field(default_factory=list)
    consumers: list[ConsumerOp] = field(default_factory=list)
    producers: list[tuple[tf.Operation, np.ndarray]] = field(default_factory=list)
    """Each weighted op, with the ids of its output channels."""
    summed: dict[tf.Operation, tuple[int, list[TracedAxis]]] = field(default_factory=dict)
    """For each product, the number of terms per output value, and the contracted axes."""
    _owners: dict[int, tuple[tf.Operation, int]] = field(default_factory=dict)

    def add_weight(self, op: tf.Operation, shape: Sequence[int]) -> None:
        axes: list[TracedAxis] = []
        for axis, size in enumerate(shape):
            self._owners[self.channel_count] = op, axis
            axes.append(np.arange(self.channel_count, self.channel_count + size))
            self.channel_count += size
        self.traced[op.outputs[0].name] = axes

    def get_shape(self, tensor: tf.Tensor) -> list[int]:
        return self.shapes[tensor.name][0].tolist()

    def get_axes(self, tensor: tf.Tensor) -> list[TracedAxis]:
        return list(self.traced.get(tensor.name) or [None] * len(self.get_shape(tensor)))

    def get_argument(self, op: tf.Operation, index: int) -> np.ndarray:
        return self.arguments[op.inputs[index].name]

    def freeze_axes(
        self, axes: Iterable[TracedAxis], op: tf.Operation, reason: str = "mixes its channels"
    ) -> None:
        self.frozen += [(axis, f"{describe_op(op)} {reason}") for axis in axes if axis is not None]

    def merge_axes(self, axes: Sequence[TracedAxis], op: tf.Operation) -> TracedAxis:
        """Couple equally sized `axes` position by position, and return the merged axis."""
        known = [axis for axis in axes if axis is not None]
        self.couplings += [(known[0], other) for other in known[1:]]
        if len(known) < len(axes):
            self.freeze_axes(known, op, "couples its channels to unprunable values")
        return known[0] if known else None

    def add_consumer(
        self, op: tf.Operation, data_index: int, axes: Sequence[int], weight_side: TracedAxis
    ) -> None:
        """`weight_side` is the weight axis that matches `axes[0]` of the data input."""
        if weight_side is None:
            return
        features = int(np.prod([self.get_shape(op.inputs[data_index])[axis] for axis in axes]))
        channel_ids = np.repeat(weight_side, features // len(weight_side))
        weight, axis = self._owners.get(int(channel_ids[0]), (None, 0))
        weight_ids = self.traced[weight.outputs[0].name][axis] if weight else None
        if weight_ids is None or not np.array_equal(
            channel_ids, np.repeat(weight_ids, features // len(weight_ids))
        ):
            self.freeze_axes([weight_side], op, "consumes its channels with rearranged weights")
        else:
            self.consumers.append(ConsumerOp(op, data_index, axes, weight, axis, channel_ids))

    def add_producer(self, op: tf.Operation, axes: Iterable[TracedAxis]) -> None:
        if (first := next((axis for axis in axes if axis is not None and len(axis) > 1), None)) is not None:
            self.producers.append((op, first))
