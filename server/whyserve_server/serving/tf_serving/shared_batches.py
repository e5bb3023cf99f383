"""Precautions for a TF-Serving that batches whyserve's requests with production requests.

A whole batch fails if one request has a different shape or makes the model fail. A model that pads to the
longest text in the batch also changes the output of every request in it.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.agreement import create_mismatch_error, measure_disagreement
from whyserve_server.classifier.config import ImageConfig, IncompleteConfigError, ModelConfig
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.errors import Unavailable, UnusableModel
from whyserve_server.text.model import TextModel

Inputs = dict[str, np.ndarray]

_BATCHING_ENABLED = "TF-Serving has batching enabled"
_PROBE_WORDS = ("good", "not", "time")
_MAX_ATTEMPTS = 3  # Each attempt joins another batch, in case one fails or the search misses its padding.
# Padding lengths up to the first are always searched, and up to the second while the error decreases.
_MIN_SEARCHED_PADDING, _MAX_SEARCHED_PADDING = 1024, 65536


def require_same_inputs(served: Any, local: Any) -> None:
    """Raise unless two SignatureDefs have the same input dtypes and shapes."""

    def get_input_specs(definition: Any) -> dict[str, Any]:
        return {alias: (info.dtype, info.tensor_shape) for alias, info in definition.inputs.items()}

    if served is None or get_input_specs(served) != get_input_specs(local):
        raise create_mismatch_error()


def require_production_shapes(
    definition: Any, config: ModelConfig, inputs: Mapping[str, np.ndarray], *, has_files: bool
) -> None:
    """Raise `IncompleteConfigError` unless `inputs` are known to be compatible with production batches."""
    for alias in inputs.keys() - config.feeds.keys():
        value, shape = inputs[alias], tf.TensorShape(definition.inputs[alias].tensor_shape)
        if value.dtype == object:
            if not has_files and config.image != ImageConfig():
                raise UnusableModel(
                    "NO_LOCAL_FILES",
                    f"{_BATCHING_ENABLED}, and without the model's files whyserve cannot check which image "
                    "files would fail a batch. Put the version in the model root.",
                )
            if not has_files and config.text.length is None:
                raise IncompleteConfigError(
                    f"{_BATCHING_ENABLED}, and without the model's files whyserve cannot check which texts "
                    "would fail a batch or change its outputs. Put the version in the model root, or, if it "
                    "takes texts, declare that it pads every text to a fixed length.",
                    "[text]",
                    "length = <tokens per text>",
                )
        elif shape[1:].is_fully_defined():
            continue
        elif value.ndim == 2 and value.shape[1] != config.text.length:
            raise IncompleteConfigError(
                f"{_BATCHING_ENABLED}, so requests must have the same length as production requests.",
                "[text]",
                "length = <ids per text in production's requests>",
            )
        elif value.ndim > 2 and config.image.size not in set(pairwise(value.shape[1:])):
            raise IncompleteConfigError(
                f"{_BATCHING_ENABLED}, so images must have the same size as production images. The model "
                "accepts any size, so only images of the size in its whyserve.toml are sent.",
                "[image]",
                "size = [<height>, <width>]",
            )


class BatchSafeTextPredictor:
    """Runs the forward passes of one explanation, with outputs that do not depend on other requests.

    The local copy runs first, so a text that fails the model is never sent. If batch padding can change the
    output, the local copy runs all passes, and one request verifies that TF-Serving has the same model.
    """

    def __init__(self, model: TextModel, send: PredictFunction) -> None:
        self._model, self._runner = model, model.runner
        self._send: PredictFunction = lambda inputs: send(model.runner.preprocessor.pad_inputs(inputs))
        specs = model.signature.inputs.values()
        self._takes_strings = any(spec.dtype == object for spec in specs)
        self._has_fixed_batch_size = any(spec.shape and spec.shape[0] for spec in specs)
        self._variable_length_inputs = [
            alias
            for alias, spec in model.signature.inputs.items()
            if spec.dtype != object and (spec.shape is None or None in spec.shape[1:])
        ]
        self._is_verified = False

    def __call__(self, inputs: Inputs) -> np.ndarray:
        model, may_be_padded = self._model, self._runner.pads_to_batch or bool(self._variable_length_inputs)
        if model.servable is None:
            if self._runner.pads_to_batch:
                raise UnusableModel(
                    "NO_LOCAL_FILES",
                    f"{_BATCHING_ENABLED}, and the output of `{model.name}` depends on batch padding. "
                    f"Explaining it needs version {model.version} in the model root.",
                )
            return self._send(inputs)
        local = model.predict(inputs)
        if self._is_verified:
            return local
        row = 0
        if not may_be_padded:
            served = self._send_with_retries(inputs)
            errors = self._compute_disagreement(served, local)
            if errors.max() <= 1:
                return served
            row = int(errors.argmax())  # The cause may be a padding effect too small to detect at load time.
        self._verify_agreement(
            inputs | {alias: inputs[alias][row : row + 1] for alias in self._list_batched_inputs(inputs)}
        )
        self._is_verified = True
        return local

    def _send_with_retries(self, inputs: Inputs) -> np.ndarray:
        """Send `inputs`, which succeeded locally, so a rejection is probably caused by another request."""
        for _ in range(_MAX_ATTEMPTS):
            with suppress(UnusableModel):
                return self._send(inputs)
        raise Unavailable(
            "TF_SERVING_UNAVAILABLE",
            f"{_BATCHING_ENABLED}, and rejected {_MAX_ATTEMPTS} batches with inputs that succeed locally. "
            "Other callers' requests have a different shape or fail the model, or it serves another model.",
        )

    def _verify_agreement(self, inputs: Inputs) -> None:
        """Add probe words, since a different model could match a single output at some padding length."""
        if not self._has_fixed_batch_size:
            tokenizer = self._runner.tokenizer
            words = tokenizer.sample_words(np.random.default_rng(0), 3) if tokenizer else _PROBE_WORDS
            with_probes = self._append_texts(inputs, words)
            with suppress(UnusableModel):
                self._model.predict(with_probes)
                inputs = with_probes
        self._model.predict(inputs)
        if not any(
            self._is_explained_by_padding(self._send_with_retries(inputs), inputs)
            for _ in range(_MAX_ATTEMPTS)
        ):
            raise create_mismatch_error()

    def _is_explained_by_padding(self, served: np.ndarray, inputs: Inputs) -> bool:
        """Search for a padding length that reproduces `served`: by doubling, then on ever finer grids."""

        @cache
        def compute_error(length: int) -> float:
            try:
                local = self._model.predict(self._pad_inputs(inputs, length))[: len(served)]
            except UnusableModel:
                return np.inf
            return float(self._compute_disagreement(served, local).max())

        can_pad = not self._has_fixed_batch_size and (self._takes_strings or self._variable_length_inputs)
        if compute_error(0) <= 1 or not can_pad:
            return compute_error(0) <= 1
        text_length = max(len(value.flat[0]) if value.dtype == object else 0 for value in inputs.values())
        lengths = [0, 1]
        while compute_error(last := lengths[-1]) > 1 and last < _MAX_SEARCHED_PADDING:
            is_long = last > max(_MIN_SEARCHED_PADDING, 2 * text_length)
            if is_long and compute_error(last) >= compute_error(lengths[-2]):
                break
            lengths.append(2 * last)
        while True:
            # Break ties towards the longest: a text shorter than the explained one adds no padding.
            best = min(reversed(range(len(lengths))), key=lambda index: compute_error(lengths[index]))
            low, high = lengths[max(best - 1, 0)], lengths[min(best + 1, len(lengths) - 1)]
            if compute_error(lengths[best]) <= 1 or high - low <= 2:
                return compute_error(lengths[best]) <= 1
            lengths = np.unique(np.linspace(low, high, 9).round()).astype(int).tolist()

    def _pad_inputs(self, inputs: Inputs, length: int) -> Inputs:
        """Simulate batching with a text of `length` characters, or with rows of `length` more ids."""
        if self._takes_strings and length:
            return self._append_texts(inputs, [("a " * length)[:length]])
        # TF-Serving pads a tensor with its first value.
        return inputs | {
            alias: np.pad(inputs[alias], [(0, 0), (0, length)], constant_values=inputs[alias].flat[0])
            for alias in self._variable_length_inputs
        }

    def _append_texts(self, inputs: Inputs, texts: Iterable[str]) -> Inputs:
        preprocessor = self._runner.preprocessor
        original, appended = (
            preprocessor.pad_inputs(inputs),
            preprocessor.pad_inputs(preprocessor.create_inputs(list(texts))),
        )
        return original | {
            alias: np.concatenate([original[alias], appended[alias]])
            for alias in self._list_batched_inputs(original)
        }

    def _list_batched_inputs(self, inputs: Inputs) -> list[str]:
        return [alias for alias in inputs if alias not in self._model.signature.constants]

    def _compute_disagreement(self, served: np.ndarray, local: np.ndarray) -> np.ndarray:
        """Return each row's error relative to the tolerance. NaN, as for an empty text, equals NaN."""
        to_probabilities = self._model.scoring.to_probabilities
        return measure_disagreement(
            to_probabilities(np.nan_to_num(served)),
            to_probabilities(np.nan_to_num(local)),
            self._model.scoring.precision,
        )
