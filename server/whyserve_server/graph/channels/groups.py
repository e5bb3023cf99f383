"""Builds a graph's `DependencyGraph`: prunable units, skipped layers and cost terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from whyserve_explainers.pruning.dependency_graph import (
    UNPRUNABLE,
    Axis,
    Consumer,
    CostTerm,
    DependencyGraph,
    Network,
)
from whyserve_server.graph.channels.names import derive_layer_names
from whyserve_server.graph.channels.region import PrunableRegion
from whyserve_server.graph.channels.rules import trace_op
from whyserve_server.graph.channels.tracer import ConsumerOp, TracedAxis, Tracer
from whyserve_server.graph.elementwise import RESHAPES
from whyserve_server.graph.inlined import InlinedGraph, read_weight

_VALUE_COST = 40  # Writing and reading one activation takes as long as this many multiplications.
_CLASS_OUTPUT_REASON = "its channels are the classes"


class SkippedLayer(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True)
class ChannelAnalysis:
    """`consumers` is parallel to `original.dependencies.consumers`.

    `reshapes` has the prunable output axes of each Reshape. `activation_count` is per example.
    """

    region: PrunableRegion
    original: Network
    consumers: Sequence[ConsumerOp]
    reshapes: Mapping[tf.Operation, Mapping[int, Axis]]
    shapes: Mapping[str, np.ndarray]
    skipped_layers: Sequence[SkippedLayer]
    activation_count: float

    @property
    def multiplication_count(self) -> float:
        """The original's time per example, in multiplications."""
        return sum(term.amount for term in self.original.dependencies.compute_terms)


def analyze_channels(
    graph: InlinedGraph, output: tf.Tensor, batches: Sequence[Mapping[tf.Tensor, Any]]
) -> ChannelAnalysis:
    """Trace the channels of all ops up to `output` [examples, ...].

    `batches` is two feed dictionaries that differ in every variable dimension.
    """
    region = PrunableRegion(graph, output)
    weights = dict(zip(region.weights, graph.run(list(map(read_weight, region.weights))), strict=True))
    tracer = Tracer(*_measure_tensors(graph, region, batches), region.dynamic, channel_count=1)
    tracer.frozen.append((np.zeros(1, int), "its channels are coupled to unprunable values"))
    for op in region.ops:
        if op not in weights:
            trace_op(tracer, op)
            continue
        tracer.add_weight(op, np.shape(weights[op]))
        if op in region.frozen:
            tracer.frozen += [
                (axis, region.frozen[op]) for axis in _filter_traced(tracer.traced[op.outputs[0].name])
            ]
    tracer.frozen[:0] = [
        (axis, _CLASS_OUTPUT_REASON) for axis in _filter_traced(tracer.traced.get(output.name, []))
    ]

    units = _UnitGroups(
        tracer, [axis for op in weights for axis in _filter_traced(tracer.traced[op.outputs[0].name])]
    )
    names = derive_layer_names(region.weighted)
    consumers = [
        consumer
        for consumer in tracer.consumers
        if (units.get_units(consumer.channel_ids) != UNPRUNABLE).any()
    ]
    batch_size = len(graph.run(output, batches[0]))
    results = [op.outputs[0] for op in region.ops if op in region.dynamic and _is_compute_op(op)]
    dependencies = DependencyGraph(
        units.get_layer_names(names),
        units.unit_layers,
        {
            op.name: list(map(units.get_units, _filter_traced(tracer.traced[op.outputs[0].name])))
            for op in weights
        },
        [
            Consumer(consumer.weight.name, consumer.axis, units.get_units(consumer.channel_ids))
            for consumer in consumers
        ],
        [term for result in results for term in _build_cost_terms(tracer, units, result, batch_size)],
    )
    return ChannelAnalysis(
        region,
        Network(
            dependencies,
            {op.name: value for op, value in weights.items()},
            np.ones(len(units.unit_layers), bool),
        ),
        consumers,
        {
            op: units.get_prunable_axes(tracer.get_axes(op.outputs[0]))
            for op in region.ops
            if op.type == "Reshape"
        },
        tracer.shapes,
        _list_skipped_layers(region, tracer, units, names),
        sum(math.prod(tracer.get_shape(result)) for result in results) / batch_size,
    )


class _UnitGroups:
    """Coupled channel ids form one unit. It is prunable if it has a consumer and no frozen id."""

    def __init__(self, tracer: Tracer, weight_axes: list[np.ndarray]) -> None:
        self._tracer = tracer
        couplings = np.hstack([np.zeros((2, 1), int), *map(np.stack, tracer.couplings)])
        links = coo_array((np.ones(couplings.shape[1]), tuple(couplings)), shape=(tracer.channel_count,) * 2)
        count, self.groups = connected_components(links, directed=False)
        is_prunable, is_produced = np.zeros((2, count), bool)
        for consumer in tracer.consumers:
            is_prunable[self.groups[consumer.channel_ids]] = True
        for _, channel_ids in tracer.producers:
            is_produced[self.groups[channel_ids]] = True
        for channel_ids, _ in tracer.frozen:
            is_prunable[self.groups[channel_ids]] = False
        is_prunable &= is_produced
        self._units = np.where(is_prunable, is_prunable.cumsum() - 1, UNPRUNABLE)[self.groups]
        # Units that occur equally often on the same axes get the same sum of axis hashes.
        sums, axis_hashes = (
            np.zeros(count, np.int64),
            np.random.default_rng(0).integers(1 << 40, size=len(weight_axes)),
        )
        for channel_ids, axis_hash in zip(weight_axes, axis_hashes, strict=True):
            np.add.at(sums, self.groups[channel_ids], axis_hash)
        _, firsts, kinds = np.unique(sums[is_prunable], return_index=True, return_inverse=True)
        self.unit_layers = firsts.argsort().argsort()[kinds]

    def get_units(self, channel_ids: np.ndarray) -> Axis:
        return self._units[channel_ids]

    def get_prunable_axes(self, axes: Sequence[TracedAxis]) -> dict[int, Axis]:
        units = {index: self.get_units(axis) for index, axis in enumerate(axes) if axis is not None}
        return {index: axis for index, axis in units.items() if (axis != UNPRUNABLE).any()}

    def get_layer_names(self, names: Mapping[tf.Operation, str]) -> list[str]:
        """Name each layer after its first producer."""
        layer_names_by_index: dict[int, str] = {}
        for op, channel_ids in self._tracer.producers:
            units = self.get_units(channel_ids)
            layers = [
                layer_index
                for layer_index in np.unique(self.unit_layers[units[units != UNPRUNABLE]]).tolist()
                if layer_index not in layer_names_by_index
            ]
            layer_names_by_index |= {
                layer: names[op] + f" (part {index + 1})" * (index > 0) for index, layer in enumerate(layers)
            }
        return [layer_names_by_index[layer] for layer in range(len(layer_names_by_index))]


def _list_skipped_layers(
    region: PrunableRegion, tracer: Tracer, units: _UnitGroups, names: Mapping[tf.Operation, str]
) -> list[SkippedLayer]:
    skipped = [
        SkippedLayer(names[op], region.get_frozen_reason(op))
        for op in region.weighted
        if op not in region.ops
    ]
    seen = set()
    for op, channel_ids in tracer.producers:
        group = units.groups[channel_ids[0]]
        if (units.get_units(channel_ids) == UNPRUNABLE).all() and group not in seen:
            seen.add(group)
            reasons = (reason for frozen_ids, reason in tracer.frozen if group in units.groups[frozen_ids])
            if (reason := next(reasons, "no weight consumes its channels")) != _CLASS_OUTPUT_REASON:
                skipped.append(SkippedLayer(names[op], reason))
    return skipped


def _build_cost_terms(
    tracer: Tracer, units: _UnitGroups, result: tf.Tensor, batch_size: int
) -> list[CostTerm]:
    values, axes = (
        math.prod(tracer.get_shape(result)) / batch_size,
        list(units.get_prunable_axes(tracer.get_axes(result)).values()),
    )
    is_pooling = "Pool" in result.op.type or result.op.type in ("Mean", "Max", "Sum")
    touched = math.prod(tracer.get_shape(result.op.inputs[0])) / batch_size if is_pooling else values
    terms = [CostTerm(_VALUE_COST * touched, axes)]
    if result.op in tracer.summed:
        count, summed = tracer.summed[result.op]
        terms.append(CostTerm(count * values, [*axes, *units.get_prunable_axes(summed).values()]))
    return terms


def _is_compute_op(op: tf.Operation) -> bool:
    return op.type not in RESHAPES and op.outputs[0].dtype.is_floating


def _filter_traced(axes: Sequence[TracedAxis]) -> list[np.ndarray]:
    return [axis for axis in axes if axis is not None]


def _measure_tensors(
    graph: InlinedGraph, region: PrunableRegion, batches: Sequence[Mapping[tf.Tensor, Any]]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each tensor's shape [2 batches, rank], and the values of constant integer inputs."""
    used = {tensor.name: tensor for op in region.ops for tensor in (*op.inputs, *op.outputs[:1])}
    used = {name: tensor for name, tensor in used.items() if tensor.dtype != tf.resource}
    shapes = {
        name: tensor.shape.as_list() for name, tensor in used.items() if tensor.shape.is_fully_defined()
    }
    with graph.servable.graph.as_default():
        shape_tensors = {name: tf.shape(tensor) for name, tensor in used.items() if name not in shapes}
    integers = {
        name: tensor
        for name, tensor in used.items()
        if tensor.dtype.is_integer and not graph.is_data_dependent(tensor)
    }
    (first, arguments), (second, _) = (graph.run([shape_tensors, integers], batch) for batch in batches)
    batch_shapes = shapes | first, shapes | second
    return {name: np.array([measured[name] for measured in batch_shapes], int) for name in used}, arguments
