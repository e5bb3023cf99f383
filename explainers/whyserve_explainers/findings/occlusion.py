"""Occludes a window of an image with the same window of another image.

Unlike a grey square, this keeps the occluded pixels in distribution.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.batching import iter_batches, read_rows
from whyserve_explainers.features.inputs import Data, SplitModel

Window = tuple[int, int, int, int]
"""Top, left, bottom and right. Bottom and right are exclusive."""

EMPTY_WINDOW: Window = (0, 0, 0, 0)


@dataclass(frozen=True)
class PatchOcclusion:
    """Pairs of data rows. Windows of each source image are pasted into its target image."""

    model: SplitModel
    data: Data
    source_rows: np.ndarray
    target_rows: np.ndarray

    def iter_activations(self, windows: list[Window]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield batches of (pair indices, window indices, feature activations of the edited targets)."""
        size = self.model.get_row_size(self.data)
        for pairs in iter_batches(np.arange(len(self.target_rows)), size):
            source_images, target_images = (
                read_rows(self.data.inputs, rows[pairs]) for rows in (self.source_rows, self.target_rows)
            )
            for window_indices in iter_batches(np.arange(len(windows)), size, copies_per_row=len(pairs)):
                edited = np.tile(target_images, (len(window_indices), 1, 1, 1, 1))
                for images, window_index in zip(edited, window_indices, strict=True):
                    top, left, bottom, right = windows[window_index]
                    images[:, top:bottom, left:right] = source_images[:, top:bottom, left:right]
                activations = self.model.features(edited.reshape(-1, *target_images.shape[1:]))
                yield np.tile(pairs, len(window_indices)), window_indices.repeat(len(pairs)), activations


def sample_indices(mask: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Sample `count` indices where `mask` is true, repeating them only if there are too few."""
    return np.resize(random.permutation(np.flatnonzero(mask)), count)
