"""Builds backward passes that attribute a class or a concept to image positions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.log_odds import build_log_odds_gradient
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.backward import build_modified_gradients
from whyserve_server.graph.elementwise import skip_reshapes
from whyserve_server.graph.feature_maps import find_bottlenecks, flatten_cells
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, describe_op
from whyserve_server.image.feature_map_search import FeatureMapSearch
from whyserve_server.image.geometry import Geometry
from whyserve_server.image.preprocessing import ImagePreprocessor


@dataclass(frozen=True)
class RelevancePass:
    """Feed `target`, fetch `relevance`, and call `to_maps`. Without `geometry`, it is per input."""

    target: tf.Tensor
    relevance: tf.Tensor
    geometry: Geometry | None

    def to_maps(self, fetched: np.ndarray, preprocessor: ImagePreprocessor) -> np.ndarray:
        """Convert the fetched `relevance` to [rows, height, width]."""
        return self.geometry.resample_cells(fetched) if self.geometry else preprocessor.sum_channels(fetched)


@dataclass(frozen=True)
class _Seed:
    """`gradient` starts a backward pass at `top`, and depends on `placeholder`."""

    placeholder: tf.Tensor
    top: tf.Tensor
    gradient: tf.Tensor
    bottlenecks: list[tf.Tensor]


class RelevanceBuilder:
    """A cell's relevance is its activations times their modified gradient, summed over channels.

    It is computed at a high feature map, which keeps the backward pass short, or at the input if no feature
    map passes the geometry check. Each pass is added to the graph on first use. Thread-safe.
    """

    def __init__(self, graph: InlinedGraph, scoring: Scoring, search: FeatureMapSearch) -> None:
        self._graph, self._scoring, self._search = graph, scoring, search
        self._seeds: dict[tf.Tensor | None, _Seed] = {}
        self._passes: dict[tuple[str, str, bool | None], tf.Tensor] = {}
        self._failures: dict[tuple[str, str, bool | None], str] = {}  # A retry would add its ops again.
        self._lock = threading.Lock()

    def get_class_pass(self, preprocessor: ImagePreprocessor) -> RelevancePass:
        """Return the pass for log-odds. Its `target` is a class index [1], or -1 for the predicted class."""
        return self._get_pass(None, preprocessor)

    def get_concept_pass(self, activations: tf.Tensor, preprocessor: ImagePreprocessor) -> RelevancePass:
        """Return the pass for `activations @ weights`. Its `target` is the weights [units]."""
        return self._get_pass(activations, preprocessor)

    def check_geometry(self, preprocessor: ImagePreprocessor) -> None:
        """Measure the heat maps' layer now. Raises UnusableModel if no layer has a verified geometry."""
        self._select_source(find_bottlenecks(self._graph, self._graph.output), preprocessor)

    def get_geometry(self, tensor: tf.Tensor, preprocessor: ImagePreprocessor) -> Geometry | None:
        return self._search.get_geometry(tensor, preprocessor)

    def _get_pass(self, activations: tf.Tensor | None, preprocessor: ImagePreprocessor) -> RelevancePass:
        with self._edit_graph():
            if activations not in self._seeds:
                self._seeds[activations] = self._build_seed(activations)
            seed = self._seeds[activations]
        source, geometry = self._select_source(seed.bottlenecks, preprocessor)
        key = (seed.placeholder.name, source.name, geometry.channels_first if geometry else None)
        with self._edit_graph():
            if key in self._failures:
                raise UnsupportedGraph(self._failures[key])
            if key not in self._passes:
                try:
                    (gradient,) = build_modified_gradients(self._graph, seed.top, seed.gradient, [source])
                except UnsupportedGraph as error:
                    self._failures[key] = str(error)
                    raise
                relevance = source * gradient
                if geometry:
                    relevance = tf.reduce_sum(flatten_cells(relevance, geometry.channels_first), -1)
                self._passes[key] = relevance
            return RelevancePass(seed.placeholder, self._passes[key], geometry)

    @contextmanager
    def _edit_graph(self) -> Iterator[None]:
        with self._lock, self._graph.servable.graph.as_default():
            try:
                yield
            except UnsupportedGraph as error:
                raise _create_error(str(error)) from error

    def _build_seed(self, activations: tf.Tensor | None) -> _Seed:
        if activations is None:
            placeholder = tf.compat.v1.placeholder(tf.int32, [None])
            targets = placeholder[:, None] if self._scoring.kind == "binary" else placeholder
            top, gradient = build_log_odds_gradient(self._graph, self._scoring, targets)
        else:
            placeholder = tf.compat.v1.placeholder(tf.float32, [None])
            tiled = tf.tile(placeholder, [tf.size(activations) // tf.size(placeholder)])
            top, gradient = activations, tf.cast(tf.reshape(tiled, tf.shape(activations)), activations.dtype)
        return _Seed(placeholder, top, gradient, find_bottlenecks(self._graph, top))

    def _select_source(
        self, tensors: list[tf.Tensor], preprocessor: ImagePreprocessor
    ) -> tuple[tf.Tensor, Geometry | None]:
        if len(tensors) == 1:
            raise _create_error("its features have no spatial positions")
        if layer := self._search.select_layer(tensors, preprocessor):
            return layer
        source = next(tensor for tensor in tensors if tensor.dtype.is_floating)
        if any(skip_reshapes(self._graph, source) is tensor for tensor in self._graph.inputs.values()):
            return source, None
        # Integer pixels have no gradient, and the graph may have moved them before the cast.
        if geometry := self.get_geometry(source, preprocessor):
            return source, geometry
        raise _create_error(
            f"no layer from {describe_op(source.op)} up passed the check of which pixels its cells read"
        )


def _create_error(cause: str) -> UnusableModel:
    return UnusableModel("UNSUPPORTED_MODEL", f"The gradient method gives no heat map: {cause}.")
