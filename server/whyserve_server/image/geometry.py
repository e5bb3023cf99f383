"""The image position of each cell of a feature map, and the resampling of cell values to the image."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_ALIGNMENT_TOLERANCE = 0.15  # In cells. A smaller offset from the image's own tiling needs no resampling.
_OVERSAMPLING = 4  # Output values per cell, so that an offset of a fraction of a cell is representable.
_MAX_OVERSAMPLED_SIZE = 64


@dataclass(frozen=True)
class AxisGeometry:
    """`centers` is ascending. Both fields are fractions of the image's size along the axis."""

    centers: np.ndarray
    spacing: float

    @cached_property
    def resampling_matrix(self) -> np.ndarray:
        """[output size, cells]. Each column sums to 1, so a map keeps its total."""
        size = max(round(1 / self.spacing), 1)
        coordinates = self.centers * size - 0.5
        indices = np.rint(coordinates).clip(0, size - 1)
        if np.abs(coordinates - indices).max() <= _ALIGNMENT_TOLERANCE:
            return (np.arange(size)[:, None] == indices).astype(np.float32)
        size *= min(max(_MAX_OVERSAMPLED_SIZE // size, 1), _OVERSAMPLING)
        distances = np.abs((np.arange(size)[:, None] + 0.5) / size - self.centers)
        weights = (1 - distances / max(self.spacing, 1 / size)).clip(min=0)
        return (weights / weights.sum(axis=0)).astype(np.float32)

    def interpolate_centers(self, positions: np.ndarray) -> np.ndarray:
        """Convert fractions of the sequence of cells to fractions of the image."""
        cell_count = len(self.centers)
        return np.interp(positions * cell_count - 0.5, np.arange(cell_count), self.centers)


@dataclass(frozen=True)
class Geometry:
    """`cell_indices` is [height, width] in image order, and indexes the output of `flatten_cells`.

    It omits the cells that have no image position, such as class tokens, registers and padding.
    """

    channels_first: bool
    cell_indices: np.ndarray
    vertical: AxisGeometry
    horizontal: AxisGeometry

    def resample_cells(self, values: np.ndarray) -> np.ndarray:
        """Convert [..., cells] to [..., height, width] over the whole image, with 0 where no cell reads."""
        ordered = values[..., self.cell_indices]
        return self.vertical.resampling_matrix @ ordered @ self.horizontal.resampling_matrix.T

    def convert_positions(self, positions: np.ndarray) -> np.ndarray:
        """Convert [count, 2] fractions of `cell_indices`' height and width to fractions of the image's."""
        axes = zip((self.vertical, self.horizontal), positions.T, strict=True)
        return np.stack([axis.interpolate_centers(values) for axis, values in axes], axis=1)
