"""Measures which pixels each cell of a tensor reads, by finite differences. It needs no gradient or op rule.

Let `d` be a cell's response to white noise, and `e` its response to the same noise times a function `f` of
the position. The expectation of `d . e` is the sum of `f` over the pixels, weighted by the squared Jacobian.
With `f = exp(2 pi i position)`, the phase is the center of the receptive field. Unlike a centroid, it is not
biased by a uniform dependence on the whole image (attention, normalization), and it wraps as a roll does.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.image.preprocessing import ImagePreprocessor

_INTEGER_AMPLITUDE = 0.12  # Of half the pixel range.
_BLOCK_COUNTS = (3, 7, 17, 41)  # Per axis, of the color blocks that a probe image is the sum of.


@dataclass(frozen=True)
class Sensitivity:
    """`energy` has the shape of the cells. `moments` is complex, with a leading axis for (y, x)."""

    energy: np.ndarray
    moments: np.ndarray


class SensitivityProbe:
    """Perturbs seeded random images, so a measurement is the same in every process."""

    def __init__(self, graph: InlinedGraph, preprocessor: ImagePreprocessor, tensor: tf.Tensor) -> None:
        self._graph, self._preprocessor, self._tensor = graph, preprocessor, tensor
        self._generator = np.random.default_rng(0)

    def measure_sensitivity(self, image_count: int) -> dict[bool, Sensitivity]:
        """Return the result for each value of `channels_first`."""
        height, width, _ = self._preprocessor.shape
        y, x = (2 * np.pi * (np.arange(size) + 0.5) / size for size in (height, width))
        masks = [np.ones(1), np.cos(y)[:, None], np.cos(x), np.sin(y)[:, None], np.sin(x)]
        products = np.zeros(1)
        for _ in range(image_count):
            # Central differences cancel the response to the noise's power, which has no sign.
            values = self._run_perturbed([*masks, *(-mask for mask in masks)])
            responses = values[: len(masks)] - values[len(masks) :]
            products = products + responses * responses[0]
        sums = {False: products.sum(axis=-1), True: products.sum(axis=1)}
        return {key: Sensitivity(total[0], total[1:3] + 1j * total[3:]) for key, total in sums.items()}

    def measure_energy(
        self, masks: Sequence[np.ndarray], image_count: int, channels_first: bool
    ) -> np.ndarray:
        """Return [masks, cells]: the squared response to noise within each [height, width] mask."""
        runs = (self._run_perturbed([np.zeros(1), *masks]) for _ in range(image_count))
        energy = np.sum([(values[1:] - values[0]) ** 2 for values in runs], axis=0)
        return energy.sum(axis=1 if channels_first else -1).reshape(len(masks), -1)

    def _run_perturbed(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Return the tensor for each mask, on one new image plus the mask times one new noise sample."""
        shape = self._preprocessor.shape
        noise = self._generator.choice(np.array([-127, 127], np.float32), shape)

        def build_input(levels: np.ndarray) -> np.ndarray:
            return self._preprocessor.build_inputs(np.rint(levels).astype(np.uint8)[None])[alias][0]

        alias = self._preprocessor.alias
        image, grey = build_input(self._generate_image()), build_input(np.full(shape, 128))
        is_float = image.dtype.kind == "f"
        amplitude = self._graph.precision.min_perturbation if is_float else _INTEGER_AMPLITUDE

        def perturb_image(mask: np.ndarray) -> np.ndarray:
            # Scaling after `build_input` gives perturbations that are finer than one 8-bit level.
            difference = build_input(128 + noise * mask[..., None]).astype(np.float32) - grey
            values = image + difference * amplitude
            return (values if is_float else np.rint(values)).astype(image.dtype)

        # Built one batch at a time, as the images may be large.
        return self._run_batches(alias, map(perturb_image, masks)).astype(np.float32)

    def _generate_image(self) -> np.ndarray:
        """Saturated blocks of several sizes activate more units than white noise does."""
        height, width, channels = self._preprocessor.shape
        image = self._generator.normal(0, 0.4, (height, width, channels))  # Breaks ties in max pooling.
        for count in _BLOCK_COUNTS:
            blocks = self._generator.normal(size=(count + 1, count + 1, channels))
            rows, columns = (
                (np.arange(size) * count / size + self._generator.random()).astype(int)
                for size in (height, width)
            )
            image += blocks[rows][:, columns]
        return 128 + 110 * np.tanh(image / 2)  # The margin keeps perturbed integers within 0 to 255.

    def _run_batches(self, alias: str, inputs: Iterable[np.ndarray]) -> np.ndarray:
        batch_size, outputs = self._preprocessor.fixed_batch_size or 1, []
        for rows in itertools.batched(inputs, batch_size, strict=False):
            batch = np.resize(rows, (batch_size, *rows[0].shape))
            outputs.append(
                self._graph.run(self._tensor, self._graph.build_feeds({alias: batch}))[: len(rows)]
            )
        return np.concatenate(outputs)
