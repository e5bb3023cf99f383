"""Runs a Transformer through a packed copy of its graph, which skips padding, with dynamic batching."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.model import PredictFunction
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.backward import has_attention
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph
from whyserve_server.graph.packing import PackedGraph, pack_graph
from whyserve_server.text.batching import BatchFunction, DynamicBatcher, Inputs
from whyserve_server.text.embeddings import find_word_lookups
from whyserve_server.text.preprocessing import POLARIZED_TEXTS, PROBE_TEXTS, TextInput, TextPreprocessor
from whyserve_server.text.runner import TextRunner

_UNEVEN_TEXTS = ("good", POLARIZED_TEXTS[0], "not so bad")


class PackedModel:
    """Computes the exported graph's outputs in float32. `runner` forms batches for the packed graph."""

    def __init__(self, packed_graph: PackedGraph, runner: TextRunner) -> None:
        self.packed_graph, self.graph, self.runner = (
            packed_graph,
            packed_graph.graph,
            replace(runner, skips_padding=True),
        )
        # Non-text inputs may differ between requests.
        self.supports_batching = (
            runner.preprocessor.signature.specs.keys() == runner.preprocessor.roles.keys()
        )
        self._batcher = DynamicBatcher(runner.preprocessor)

    def predict(self, inputs: Inputs) -> np.ndarray:
        return self.run_pass(self._run_forward, inputs)[0]

    def run_pass(self, function: BatchFunction, inputs: Inputs) -> Sequence[np.ndarray]:
        return self._batcher.run_pass(function, inputs) if self.supports_batching else function(inputs)

    def _run_forward(self, inputs: Inputs) -> list[np.ndarray]:
        return [self.graph.run(self.graph.output, self.graph.build_feeds(inputs))]


def create_packed_model(
    graph: InlinedGraph, runner: TextRunner, predict: PredictFunction
) -> PackedModel | None:
    """Return None unless the model is a single-sequence Transformer whose packed copy matches its outputs."""
    preprocessor = runner.preprocessor
    if (
        preprocessor.needs_pair
        or preprocessor.signature.fixed_batch_size
        or runner.pads_to_batch
        or graph.precision.is_reduced  # The copy would round differently from the served graph.
        or not has_attention(graph)
    ):
        return None
    probe_graph = copy.copy(graph)
    probe_graph.example = graph.build_feeds(preprocessor.create_inputs(_UNEVEN_TEXTS))
    try:
        model = PackedModel(pack_graph(probe_graph, _build_token_mask(probe_graph, preprocessor)), runner)
        return model if _is_equivalent(model, preprocessor, predict) else None
    # TensorFlow raises ValueError for incompatible shapes.
    except UnsupportedGraph, UnusableModel, tf.errors.OpError, ValueError:
        return None


def _build_token_mask(graph: InlinedGraph, preprocessor: TextPreprocessor) -> tf.Tensor:
    """Return the non-padding mask [texts, length]: the model's mask input, or else derived from the ids."""
    aliases = {role: alias for alias, role in preprocessor.roles.items()}
    lookups = find_word_lookups(graph, aliases.get("ids") or aliases["text"])
    if len(lookups) != 1:
        raise UnsupportedGraph(f"it has {len(lookups)} token embedding lookups; packing requires 1")
    ids = graph.get_data_inputs(lookups[0])[0]
    if (example := graph.run(ids)).ndim != 2 or len(example) != len(_UNEVEN_TEXTS):
        raise UnsupportedGraph(f"its ids must have shape [texts, length]; got {example.shape}")
    with graph.servable.graph.as_default():
        if "mask" in aliases:
            return tf.cast(graph.inputs[aliases["mask"]], tf.bool)
        return tf.cumsum(tf.cast(tf.not_equal(ids, example[0, -1]), tf.int32), 1, reverse=True) > 0


def _is_equivalent(model: PackedModel, preprocessor: TextPreprocessor, predict: PredictFunction) -> bool:
    """Compare the exported graph on single texts with the packed copy on a batch and on a single text."""
    items: list[TextInput] = list(PROBE_TEXTS)
    if preprocessor.pair_tokenizer:
        items.append((POLARIZED_TEXTS[3], POLARIZED_TEXTS[1]))
    expected = np.concatenate([predict(preprocessor.create_inputs([item])) for item in (*items, items[0])])
    actual = np.concatenate(
        [model.predict(preprocessor.create_inputs(batch)) for batch in (items, items[:1])]
    )
    tolerance = model.runner.scoring.precision.padding_tolerance
    return actual.shape == expected.shape and np.allclose(actual, expected, tolerance, tolerance / 10)
