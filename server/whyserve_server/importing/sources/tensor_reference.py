"""The reference predictions of a source that runs on tensors, and synthetic tensors to run it on."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from whyserve_server.errors import UnusableModel
from whyserve_server.importing.probes import generate_text
from whyserve_server.importing.sources.base import ReferenceBatch

type Tensors = dict[str, np.ndarray]

# (rows, free sequence length, free image size)
_BATCH_SIZES = ((3, 16, 224), (1, 9, 96), (2, 61, 160))
_ID_LIMITS = (1000, 100, 8, 2)  # The vocabulary size is unknown, so the largest accepted limit is used.


class TensorReference:
    """`run_source` maps inputs to outputs by alias. `notes` grows when the source rejects a probe."""

    def __init__(self, run_source: Callable[[Tensors], Tensors]) -> None:
        self._run_source, self._last_error = run_source, ""
        self.notes: list[str] = []

    def predict_outputs(self, inputs: Tensors) -> Tensors:
        """Return no outputs if the source has no finite prediction, as for a text shorter than a kernel."""
        if not (outputs := self.try_predict(inputs)):
            shapes = ", ".join(str(tensor.shape) for tensor in inputs.values())
            self.notes.append(f"Inputs of shape {shapes} were not compared: the source has no prediction.")
        return outputs

    def try_predict(self, inputs: Tensors) -> Tensors:
        """Return the outputs that may hold class scores, or none if the source fails."""
        try:
            outputs = self._run_source(inputs)
        except Exception as error:  # Each framework has its own exceptions.
            self._last_error = " ".join(str(error).split())[:400]
            return {}
        scores = {
            alias: output
            for alias, output in outputs.items()
            if output.dtype.kind == "f" and output.ndim <= 2
        }
        if not scores:
            described = ", ".join(
                f"`{alias}`: {value.dtype} {value.shape}" for alias, value in outputs.items()
            )
            raise UnusableModel(
                "NOT_A_CLASSIFIER",
                f"It has no float output of shape (rows, classes); got {described}. Export a model with a "
                "classification head, and its scores as a tensor.",
            )
        if not all(np.isfinite(output).all() for output in scores.values()):
            self._last_error = "Its output is not finite."
            return {}
        return scores

    def create_batches(
        self, specs: Mapping[str, tf.TensorSpec], *, has_float_ids: bool
    ) -> list[ReferenceBatch]:
        """Return batches of several sizes. They need no config, so every import is compared on them."""
        batches = []
        for sizes in _BATCH_SIZES:
            for id_limit in _ID_LIMITS:
                inputs = generate_tensors(specs, sizes, id_limit, has_float_ids=has_float_ids)
                if outputs := self.try_predict(inputs):
                    shapes = ", ".join(str(tensor.shape) for tensor in inputs.values())
                    batches.append(ReferenceBatch(f"random inputs of shape {shapes}", inputs, outputs))
                    break
        if not batches:
            has_free_size = any(spec.shape.rank == 4 and None in spec.shape[1:] for spec in specs.values())
            advice = " If it needs one image size, set `size` under [image] in a whyserve.toml beside it."
            raise UnusableModel(
                "UNSUPPORTED_SOURCE",
                f"The source model fails on random inputs of its own input shapes. {self._last_error}"
                + advice * has_free_size,
            )
        return batches


def count_classes(batch: ReferenceBatch, output: str | None) -> int:
    """Return the width of `output`, or else of the first output."""
    scores = batch.outputs.get(output or "", next(iter(batch.outputs.values())))
    return scores.shape[1] if scores.ndim == 2 else 1


def generate_tensors(
    specs: Mapping[str, tf.TensorSpec], sizes: tuple[int, int, int], id_limit: int, *, has_float_ids: bool
) -> Tensors:
    """`sizes` replace the free batch, sequence and image axes."""
    (row_count, length, image_size), generator = sizes, np.random.default_rng(sizes)
    tensors = {}
    for alias, spec in specs.items():
        free_sizes = [row_count, *[length if spec.shape.rank == 2 else image_size] * spec.shape.rank]
        shape = tuple(size or free_size for size, free_size in zip(spec.shape, free_sizes, strict=False))
        if spec.dtype == tf.string:
            word_counts = range(length, length + int(np.prod(shape)))
            values = np.array([generate_text(count).encode() for count in word_counts], object).reshape(shape)
        elif len(shape) == 2 and spec.dtype != tf.uint8 and (has_float_ids or not spec.dtype.is_floating):
            values = _generate_sequences(alias.lower(), shape, id_limit, generator)
        else:
            # Each row has its own brightness, since a pooled model gives all uniform noise the same output.
            row_scales = generator.uniform(0.2, 1, shape[:1] + (1,) * (len(shape) - 1))
            values = generator.random(shape) * row_scales * (255 if spec.dtype == tf.uint8 else 1)
        tensors[alias] = np.asarray(values, spec.dtype.as_numpy_dtype)
    return tensors


def _generate_sequences(
    alias: str, shape: tuple[int, ...], id_limit: int, generator: np.random.Generator
) -> np.ndarray:
    """The name only selects plausible values, which both models get. Each later row is padded more."""
    row_indices, positions = np.indices(shape)
    is_token = positions < np.maximum(shape[1] - 2 * row_indices, 1)
    if "mask" in alias:
        return is_token
    if "type" in alias or "segment" in alias:
        return np.zeros(shape)
    return positions if "position" in alias else generator.integers(1, id_limit, shape) * is_token
