"""Feature layers: the tensors that split a classifier into a backbone and a dense head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from whyserve.v1 import model_pb2
from whyserve_explainers.network.activations import Activation
from whyserve_explainers.network.dense import Dense, forward
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.dense_head import HeadLayer, read_dense_head
from whyserve_server.graph.feature_maps import find_bottlenecks, flatten_cells
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph
from whyserve_server.graph.precision import Precision, upcast_to_float32


@dataclass(frozen=True)
class PooledCells:
    """`values` is [rows, cells, units], from the feature map `source`. Its mean over cells is the layer."""

    values: tf.Tensor
    source: tf.Tensor
    channels_first: bool


@dataclass(frozen=True)
class FeatureLayer:
    """`head` maps `tensor`, flattened to [rows, units], to logits. `head_layers` adds the head's graph ops.

    `dense_layer` is set if a dense layer produces the units, and `pooled_cells` if average pooling does.
    """

    name: str
    tensor: tf.Tensor
    activation: Activation
    head_layers: tuple[HeadLayer, ...]
    dense_layer: HeadLayer | None
    pooled_cells: PooledCells | None = None

    @property
    def head(self) -> list[Dense]:
        return [layer.dense for layer in self.head_layers]

    @property
    def unit_count(self) -> int:
        return len(self.head_layers[0].dense.weights)

    def to_message(self) -> model_pb2.Layer:
        return model_pb2.Layer(name=self.name, units=self.unit_count, activation=self.activation.name)

    def check_head(self, scoring: Scoring, activations: np.ndarray, output: np.ndarray) -> None:
        """Raise UNSUPPORTED_MODEL unless `head` maps `activations` [rows, units] to the graph's `output`."""
        logit_scoring = replace(scoring, activation="logits", scale=1.0)
        logits = forward(self.head, upcast_to_float32(activations).reshape(-1, self.unit_count))
        tolerance = scoring.precision.get_head_tolerance(float(np.abs(logits).max()))
        if not np.allclose(
            logit_scoring.to_probabilities(logits), scoring.to_probabilities(output), atol=tolerance
        ):
            raise UnusableModel(
                "UNSUPPORTED_MODEL",
                f"The dense layers extracted above `{self.name}` do not reproduce the model's output.",
            )


def read_feature_layers(
    graph: InlinedGraph,
    scoring: Scoring,
    feature_maps: Sequence[tf.Tensor] = (),
    *,
    on_noise: bool = True,
    has_embedding: bool = False,
) -> list[FeatureLayer]:
    """Return the feature layers, highest first, each checked against the graph.

    Args:
        graph: The model's graph.
        scoring: How to read its output.
        feature_maps: Tensors that a layer may be pooled from, lowest first.
        on_noise: Check on random inputs instead of the graph's example.
        has_embedding: Whether the input of the first dense layer is learned in any case.
    """
    try:
        head = read_dense_head(graph)
    except UnsupportedGraph as error:
        raise UnusableModel("UNSUPPORTED_MODEL", f"It cannot be audited: {error}.") from error
    layers: list[FeatureLayer] = []
    for index in reversed(range(len(head))):
        head_input = head[index].below
        if has_embedding or graph.is_learned(head[index].matmul.inputs[0]):
            name = _get_layer_name(head_input.source.op, {layer.name for layer in layers})
            is_plain = all(layer.matmul.type == "MatMul" for layer in head[index - 1 :])
            dense_layer = head[index - 1] if index and is_plain else None
            layers.append(
                FeatureLayer(
                    name, head_input.activated, head_input.activation, tuple(head[index:]), dense_layer
                )
            )
    if not layers:
        raise UnusableModel(
            "NO_FEATURE_LAYER",
            "It has no hidden layer: the output is a linear function of the input, so it has no features.",
        )
    backbone = set(find_bottlenecks(graph, head[0].matmul.inputs[0]))
    last_feature_map = [feature_map for feature_map in feature_maps if feature_map in backbone][-1:]
    for max_value in (2, 255):  # Faint noise saturates no score, but may give a constant feature map.
        fetches = [graph.output, [layer.tensor for layer in layers], last_feature_map]
        output, values, feature_map_values = graph.run(
            fetches, _generate_noise_feeds(graph, max_value) if on_noise else {}
        )
        is_informative = any(
            np.ptp(map_values, axis=1).any() and np.ptp(map_values, axis=-1).any()
            for map_values in feature_map_values
        )
        if is_informative or not last_feature_map:
            break
    for layer, activations in zip(layers, values, strict=True):
        layer.check_head(scoring, activations, output)
    if is_informative:
        layers[-1] = replace(
            layers[-1],
            pooled_cells=_match_pooled_cells(
                layers[-1], last_feature_map[0], values[-1], feature_map_values[0], scoring.precision
            ),
        )
    return layers


def select_feature_layer(name: str, layers: list[FeatureLayer], model_name: str) -> FeatureLayer:
    """Return the layer called `name`, or the first if `name` is empty."""
    names = [layer.name for layer in layers]
    if name and name not in names:
        raise InvalidInput(
            "UNKNOWN_LAYER",
            f"`{model_name}` has no layer `{name[:100]}`. It has: {', '.join(names) or 'none'}.",
        )
    return layers[names.index(name) if name else 0]


def _match_pooled_cells(
    layer: FeatureLayer,
    feature_map: tf.Tensor,
    activations: np.ndarray,
    values: np.ndarray,
    precision: Precision,
) -> PooledCells | None:
    """Return the cells if the activations are their mean. A BatchNorm after the pooling is folded in."""
    head_input = layer.head_layers[0].below
    activations, values = upcast_to_float32(activations), upcast_to_float32(values)
    for channels_first in (False, True):
        cells = np.moveaxis(values, 1, -1) if channels_first else values
        if cells.shape[-1] != layer.unit_count or not layer.activation.is_linear:
            continue
        means = (
            cells.reshape(len(cells), -1, layer.unit_count).mean(1, np.float32) * head_input.scale
            + head_input.shift
        )
        if np.allclose(
            means, activations.reshape(means.shape), atol=precision.layer_tolerance * np.abs(means).max()
        ):
            with feature_map.graph.as_default():
                scaled = flatten_cells(feature_map, channels_first) * head_input.scale + head_input.shift
            return PooledCells(scaled, feature_map, channels_first)
    return None


def _get_layer_name(op: tf.Operation, used_names: set[str]) -> str:
    """Return the op's innermost scope, which Keras names after the layer."""
    *scopes, op_name = [
        part for part in op.name.split("/") if part != "flat" and "PartitionedCall" not in part
    ] or ["layer"]
    name = scopes[-1] if scopes else op_name
    return f"{name}_{len(used_names)}" if name in used_names else name


def _generate_noise_feeds(graph: InlinedGraph, max_value: float) -> dict[tf.Tensor, np.ndarray]:
    """Return random inputs, since zeros would not exercise the first layer's weights."""
    generator = np.random.default_rng(0)
    examples = graph.run(graph.inputs)
    return {
        graph.inputs[alias]: generator.uniform(0, max_value, example.shape).astype(example.dtype)
        for alias, example in examples.items()
    }
