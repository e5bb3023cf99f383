"""Selects the layer at which maps are computed, among those whose measured geometry passes its check."""

import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from whyserve_server.graph.backward import is_attention_product
from whyserve_server.graph.feature_maps import FeatureMapCandidates
from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.image.geometry import Geometry
from whyserve_server.image.geometry_fit import measure_geometry
from whyserve_server.image.preprocessing import ImagePreprocessor

_MIN_CELL_COUNT = 16  # A coarser map localizes too little, so a lower layer is used.
_MAX_ATTEMPTS = 6  # Each costs a graph optimization and at least 15 forward passes.
_MAX_CACHED_INPUTS = 256
_RESIDUAL_OP_TYPES = ("Add", "AddV2", "Identity", "Cast")


@dataclass
class _Measurements:
    """The results for one image size and pixel range. A geometry of None failed its check."""

    shapes: dict[tf.Tensor, tuple[int, ...]]
    geometries: dict[tf.Tensor, Geometry | None] = field(default_factory=dict)
    selections: dict[tf.Tensor, tuple[tf.Tensor, Geometry] | None] = field(default_factory=dict)
    """The result of `select_layer`, by the highest of its tensors."""


class FeatureMapSearch:
    """Measures each tensor once per image size and pixel range. Safe to share between threads."""

    def __init__(self, graph: InlinedGraph, candidates: FeatureMapCandidates) -> None:
        self._graph, self._candidates = graph, candidates
        self._cache: dict[tuple[object, ...], _Measurements] = {}
        self._lock = threading.Lock()

    def get_geometry(self, tensor: tf.Tensor, preprocessor: ImagePreprocessor) -> Geometry | None:
        """Return None if the tensor's cells have no verified image positions."""
        with self._lock:
            measurements = self._get_measurements(preprocessor)
            if tensor in measurements.shapes and tensor not in measurements.geometries:
                value_count = math.prod(measurements.shapes[tensor])
                measurements.geometries[tensor] = measure_geometry(
                    self._graph, preprocessor, tensor, value_count
                )
            return measurements.geometries.get(tensor)

    def select_layer(
        self, tensors: list[tf.Tensor], preprocessor: ImagePreprocessor
    ) -> tuple[tf.Tensor, Geometry] | None:
        """Return the preferred feature map among the bottlenecks `tensors`, which have the lowest first."""
        with self._lock:
            measurements = self._get_measurements(preprocessor)
        if tensors[-1] not in measurements.selections:
            measurements.selections[tensors[-1]] = self._search_layers(
                tensors, measurements.shapes, preprocessor
            )
        return measurements.selections[tensors[-1]]

    def _search_layers(
        self,
        tensors: list[tf.Tensor],
        shapes: dict[tf.Tensor, tuple[int, ...]],
        preprocessor: ImagePreprocessor,
    ) -> tuple[tf.Tensor, Geometry] | None:
        layers = [tensor for tensor in tensors if tensor in shapes and self._graph.is_learned(tensor)]
        coarse_shapes: list[list[int]] = []
        ranked = dict.fromkeys(self._rank_layers(layers, shapes))
        remaining = (tensor for tensor in ranked if sorted(shapes[tensor]) not in coarse_shapes)
        for tensor in itertools.islice(remaining, _MAX_ATTEMPTS):
            geometry = self.get_geometry(tensor, preprocessor)
            # A trained ViT has a few high-norm tokens that respond to every pixel, and so fail the check.
            if not geometry and (embeddings := _find_residual_start(self._graph, tensor, shapes)) is not None:
                geometry = self.get_geometry(embeddings, preprocessor)
            if geometry:
                if geometry.cell_indices.size >= _MIN_CELL_COUNT:
                    return tensor, geometry
                coarse_shapes.append(sorted(shapes[tensor]))
        return None

    def _get_measurements(self, preprocessor: ImagePreprocessor) -> _Measurements:
        key = (preprocessor.shape, *preprocessor.black.tolist(), *preprocessor.white.tolist())
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHED_INPUTS:
                del self._cache[next(iter(self._cache))]
            images = np.zeros((preprocessor.fixed_batch_size or 1, *preprocessor.shape), np.uint8)
            feeds = self._graph.build_feeds(preprocessor.build_inputs(images))
            self._cache[key] = _Measurements(self._candidates.read_shapes(feeds))
        return self._cache[key]

    def _rank_layers(
        self, layers: list[tf.Tensor], shapes: dict[tf.Tensor, tuple[int, ...]]
    ) -> Iterator[tf.Tensor]:
        """Yield the highest and the lowest layer of each shape, from the top down.

        A class token collects the evidence of the patches, so the search then starts halfway up. There the
        maps of ViT-B/16 did best in a deletion test, compared with its patches and three other depths.
        """
        graph = self._graph
        order = {op: index for index, op in enumerate(graph.ops)}
        token_layers = [tensor for tensor in layers if len(shapes[tensor]) == 2]
        concatenations = [op for op in graph.ops if _adds_constant_tokens(graph, op)]
        start = min((order[op] for op in concatenations), default=len(order))
        if encoder := [tensor for tensor in token_layers if order[tensor.op] >= start]:
            # Above the last attention, the patch tokens no longer affect the class token.
            attention_indices = (order[op] for op in graph.ops if is_attention_product(graph, op))
            limit = min(
                order[encoder[(len(encoder) - 1) // 2].op], max(attention_indices, default=len(order))
            )
            layers = [tensor for tensor in layers if order[tensor.op] <= limit]
        for _, group in itertools.groupby(reversed(layers), key=shapes.__getitem__):
            stage = list(group)
            yield from (stage[0], stage[-1])


def _find_residual_start(
    graph: InlinedGraph, tensor: tf.Tensor, shapes: dict[tf.Tensor, tuple[int, ...]]
) -> tf.Tensor | None:
    """Return the class token's concatenation if only additions, which move no token, lead to `tensor`."""
    while tensor.op.type in _RESIDUAL_OP_TYPES:
        sources = [source for source in tensor.op.inputs if shapes.get(source) == shapes[tensor]]
        if len(sources) != 1:
            return None
        (tensor,) = sources
    return tensor if _adds_constant_tokens(graph, tensor.op) else None


def _adds_constant_tokens(graph: InlinedGraph, op: tf.Operation) -> bool:
    is_padding = op.type in ("Pad", "PadV2")
    if not is_padding and not (op.type == "ConcatV2" and len(graph.get_data_inputs(op)) < len(op.inputs) - 1):
        return False
    return graph.is_learned(op.outputs[0]) and op.outputs[0].shape.rank in (3, None)
