"""Runs a classifier on texts or images, for its predictions and its intermediate tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from whyserve_explainers.batching import Rows
from whyserve_server.classifier.agreement import get_served_probabilities
from whyserve_server.classifier.log_odds import LogitReader
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph

_HEAD_CHECK_ROWS = 4  # Per batch. A head that was extracted incorrectly is wrong on nearly every row.


class BatchBuilder(Protocol):
    """Groups examples into batches, and converts a batch to model inputs."""

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size that the model accepts, or None if it accepts any."""

    @property
    def takes_files(self) -> bool:
        """Whether the signature takes encoded files, so that `build_inputs` feeds an inner tensor."""

    @property
    def allows_missing_predictions(self) -> bool:
        """Whether a non-finite output gives a NaN row instead of an error."""

    def plan_batches(
        self, examples: Rows, row_indices: np.ndarray, max_size: int | None = None
    ) -> Iterator[np.ndarray]:
        """Yield positions in `row_indices` that can share a batch."""

    def build_inputs(self, examples: np.ndarray, /) -> dict[str, np.ndarray]: ...

    def build_file_inputs(self, examples: np.ndarray, /) -> dict[str, np.ndarray] | None:
        """If `takes_files`, return the signature's inputs for an encoding of the first example."""

    def is_input_error(self, error: UnusableModel) -> bool:
        """Return whether `error` only means that the batch has no predictions."""


@dataclass(frozen=True)
class Outputs:
    """Selects the fields of `ModelOutputs` to compute.

    `layer` names the feature layer of `activations` and `cells`. `tensors` are names of graph tensors.
    """

    probabilities: bool = True
    layer: str = ""
    cells: bool = False
    logits: bool = False
    tensors: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelOutputs:
    """float32 arrays with one row per example: NaN if it has no prediction, and empty if not requested."""

    probabilities: np.ndarray
    """[rows, classes], from TF-Serving if it is configured."""
    activations: np.ndarray
    """[rows, units]"""
    cells: np.ndarray
    """[rows, cells, units]: the feature map before pooling, in the tensor's order."""
    logits: np.ndarray
    """[rows, outputs]"""
    tensors: tuple[np.ndarray, ...]
    """[rows, values] each."""


@dataclass(frozen=True)
class ModelRunner[Model: Classifier, Builder: BatchBuilder]:
    """Every model supports predictions. Activations need `model.layers`, and other outputs `model.graph`.

    `remote_predict` calls this version in TF-Serving. It is None if the local copy is the served model.
    """

    model: Model
    preprocessor: Builder
    remote_predict: PredictFunction | None = None

    @property
    def predict(self) -> PredictFunction:
        return self.remote_predict or self.model.predict

    def run(
        self,
        examples: Rows | Sequence[str],
        outputs: Outputs = Outputs(),
        *,
        row_indices: np.ndarray | None = None,
        feeds: Mapping[tf.Tensor, np.ndarray] | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> ModelOutputs:
        """Compute `outputs` in batches.

        If the graph is run for probabilities, each batch checks the layer's head and TF-Serving against it.

        Args:
            examples: Pixels [rows, height, width, channels], or texts.
            outputs: What to compute.
            row_indices: The rows of `examples` to run, in any order. All by default.
            feeds: Placeholder values that `outputs.tensors` need, the same for every batch.
            on_progress: Called with the number of rows done.
        """
        rows: Rows = np.array(examples, object) if isinstance(examples, Sequence) else examples
        row_indices = np.arange(rows.shape[0]) if row_indices is None else row_indices
        row_count, done_count, scoring = len(row_indices), 0, self.model.scoring
        fetches = self._build_fetches(outputs)
        results: dict[str, np.ndarray] = {}
        batches = list(self.preprocessor.plan_batches(rows, row_indices))
        for positions in batches:
            try:
                values = self._run_batch(rows[row_indices[positions]], outputs, fetches, feeds or {})
            except UnusableModel as error:
                if not self.preprocessor.is_input_error(error):
                    raise
                values = {}
            if values is None and len(positions) > 1:
                batches += list(positions[:, None])
                continue
            for key, array in (values or {}).items():
                if key not in results:
                    results[key] = np.full((row_count, *array.shape[1:]), np.nan, np.float32)
                results[key][positions] = array
            if on_progress:
                on_progress(done_count := done_count + len(positions))

        def get_result(key: str, width: int) -> np.ndarray:
            return results[key] if key in results else np.full((row_count, width), np.nan, np.float32)

        return ModelOutputs(
            get_result("probabilities", len(scoring.classes) * outputs.probabilities),
            get_result("activations", self.model.get_layer(outputs.layer).unit_count if outputs.layer else 0),
            get_result("cells", 0),
            get_result("logits", scoring.output_count * outputs.logits),
            tuple(get_result(name, 1) for name in outputs.tensors),
        )

    def build_inputs(self, examples: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs of one batch. Examples are repeated to fill a fixed batch size."""
        if size := self.preprocessor.fixed_batch_size:
            examples = np.resize(examples, (size, *examples.shape[1:]))
        return self.preprocessor.build_inputs(examples)

    def build_feeds(self, examples: np.ndarray, graph: InlinedGraph | None = None) -> dict[Any, np.ndarray]:
        """Return `build_inputs` by tensor, for `graph` or else the model's graph."""
        return (graph or self._graph).build_feeds(self.build_inputs(examples))

    @property
    def _graph(self) -> InlinedGraph:
        if self.model.graph is None:
            raise self.model.create_no_local_files_error()
        return self.model.graph

    @cached_property
    def _logits(self) -> tf.Tensor:
        reader = LogitReader(self._graph, self.model.scoring)
        with self._graph.servable.graph.as_default():
            return reader.read_logits(reader.top)

    def _build_fetches(self, outputs: Outputs) -> dict[str, tf.Tensor]:
        fetches = {name: self._graph.servable.graph.get_tensor_by_name(name) for name in outputs.tensors}
        if outputs.layer:
            layer = self.model.get_layer(outputs.layer)
            fetches["activations"] = layer.tensor
            if outputs.cells and layer.pooled_cells:
                fetches["cells"] = layer.pooled_cells.values
        if outputs.logits:
            fetches["logits"] = self._logits
        return fetches

    def _run_batch(
        self, examples: np.ndarray, outputs: Outputs, fetches: dict[str, tf.Tensor], feeds: Mapping[Any, Any]
    ) -> dict[str, np.ndarray] | None:
        """Return None if the model dropped rows, as a sparse lookup does for a text with no known word."""
        model, builder, inputs = self.model, self.preprocessor, self.build_inputs(examples)
        runs_graph = bool(fetches) or builder.takes_files
        if runs_graph:
            graph = self._graph
            raw, fetched = graph.run([graph.output, fetches], graph.build_feeds(inputs) | dict(feeds))
        else:
            raw, fetched = self.predict(model.signature.fill_inputs(inputs)), {}
        raw, row_count = np.reshape(raw, (-1, model.scoring.output_count)), len(examples)
        if len(raw) != (builder.fixed_batch_size or row_count):
            return None
        layer = model.get_layer(outputs.layer) if outputs.layer else None
        if layer and fetched["activations"].size != len(raw) * layer.unit_count:
            raise UnusableModel(
                "UNSUPPORTED_MODEL",
                f"Layer `{layer.name}` must have {layer.unit_count} values per example; it has shape "
                f"{fetched['activations'].shape} for {len(raw)} examples.",
            )
        values = {
            key: (array if key == "cells" else array.reshape(len(raw), -1))[:row_count]
            for key, array in fetched.items()
        }
        if not outputs.probabilities:
            return values
        valid = np.flatnonzero(
            np.isfinite(raw[:row_count]).all(axis=1) | (not builder.allows_missing_predictions)
        )
        probabilities = np.full((row_count, len(model.scoring.classes)), np.nan, np.float32)
        if len(valid):
            probabilities[valid] = model.scoring.to_probabilities(raw[valid])
            if layer:
                checked = valid[:_HEAD_CHECK_ROWS]
                layer.check_head(
                    model.scoring, values["activations"][checked].astype(np.float32), raw[checked]
                )
            if runs_graph and self.remote_predict:
                files = builder.build_file_inputs(examples)
                probabilities = get_served_probabilities(
                    model, self.remote_predict, inputs, files, probabilities
                )
        return values | {"probabilities": probabilities}
