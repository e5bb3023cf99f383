"""Pixel statistics that describe an image's style and setting, and say little about its object.

They do not depend on the model, so two versions with one input size get the same descriptors.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.batching import Progress, Rows, ignore_progress, iter_batches, read_rows

ToUnitRange = Callable[[np.ndarray], np.ndarray]
"""Converts pixels [..., channels] to RGB or grey, from 0 for black to 1 for white."""

_GRID_SIDE = 48  # Statistics are sampled on a grid, so their cost does not grow with the image.
_BORDER_FRACTION = 1 / 8  # Of each side. An object seldom covers much of this border.
_CONTRAST_OFFSETS = (1 / 224, 3 / 224, 8 / 224)  # Of the shorter side: grain, strokes and shading.
_CONTRAST_EDGES = np.array([0.002, 0.006, 0.015, 0.04, 0.1, 0.25], np.float32)
_CHROMA_EDGES = np.array([0.02, 0.08, 0.2, 0.4], np.float32)
_LUMINANCE_EDGES = np.array([0.08, 0.25, 0.45, 0.65, 0.85, 0.96], np.float32)
_HUE_COUNT = 8
_OUTLINE_STEP = 5  # Odd, as the points of the left and right edges alternate.
_MAX_MONOCHROME_COLOUR = 0.005  # The fraction of coloured points in a monochrome image.


@dataclass(frozen=True)
class Descriptors:
    """Arrays with one row per image."""

    style: np.ndarray
    """[images, values]: histograms of local contrast, luminance and chroma. They ignore hue and position."""
    setting: np.ndarray
    """[images, values]: colour and contrast in the border."""
    outline: np.ndarray
    """[images, points, 3]: colours on the image's edge."""
    is_monochrome: np.ndarray
    """[images]"""

    @property
    def features(self) -> np.ndarray:
        return np.hstack([self.style, self.setting])


def compute_descriptors(
    images: Rows, rows: np.ndarray, to_unit_range: ToUnitRange, progress: Progress = ignore_progress
) -> Descriptors:
    """Describe `rows`, at least one, of `images` [images, height, width, channels], in batches."""
    batches: list[tuple[np.ndarray, ...]] = []
    for positions in iter_batches(np.arange(len(rows)), int(np.prod(images.shape[1:])), copies_per_row=4):
        progress("Searching for context shortcuts", positions[0] / len(rows))
        batches.append(_describe_batch(read_rows(images, rows[positions]), to_unit_range))
    return Descriptors(*map(np.concatenate, zip(*batches, strict=True)))


def _describe_batch(images: np.ndarray, to_unit_range: ToUnitRange) -> tuple[np.ndarray, ...]:
    count, height, width, channel_count = images.shape
    axes = (np.linspace(0, side - 1, min(side, _GRID_SIDE)).round().astype(int) for side in (height, width))
    y, x = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
    points = images.reshape(count, height * width, channel_count)

    def sample_planes(y_offset: int, x_offset: int) -> np.ndarray:
        """Return RGB [3, images, points]. An offset that would leave the image is negated."""
        rows = np.where(y + y_offset < height, y + y_offset, y - y_offset)
        columns = np.where(x + x_offset < width, x + x_offset, x - x_offset)
        pixels = to_unit_range(points.take(rows * width + columns, axis=1))
        return np.moveaxis(pixels, 2, 0)[[0, 1, 2] if channel_count >= 3 else [0, 0, 0]]

    planes = sample_planes(0, 0)
    is_top, is_bottom = y / height < _BORDER_FRACTION, y / height >= 1 - _BORDER_FRACTION
    is_border = is_top | is_bottom | (x / width < _BORDER_FRACTION) | (x / width >= 1 - _BORDER_FRACTION)
    style, setting = [], []

    def add_histograms(values: np.ndarray, edges: np.ndarray, *, in_border: bool = True) -> None:
        bins = (values >= edges[:, None, None]).sum(axis=0, dtype=np.uint8)  # Faster than np.digitize.
        style.append(_compute_histogram(bins, len(edges) + 1))
        if in_border:
            setting.append(_compute_histogram(bins[:, is_border], len(edges) + 1))

    chroma = np.ptp(planes, axis=0)
    add_histograms(planes.mean(axis=0), _LUMINANCE_EDGES)
    add_histograms(chroma, _CHROMA_EDGES)
    for offset in _CONTRAST_OFFSETS:
        step = max(1, round(offset * min(height, width)))
        differences = sample_planes(step, 0) - planes, sample_planes(0, step) - planes
        vertical, horizontal = (np.abs(difference.mean(axis=0)) for difference in differences)
        add_histograms(np.maximum(vertical, horizontal), _CONTRAST_EDGES)
        colour_contrast = np.maximum(np.ptp(differences[0], axis=0), np.ptp(differences[1], axis=0))
        add_histograms(colour_contrast, _CONTRAST_EDGES, in_border=False)
        anisotropy = (vertical - horizontal) / (vertical + horizontal + _CONTRAST_EDGES[1])
        setting.append(anisotropy[:, is_border].mean(axis=1, keepdims=True))

    red, green, blue = planes[:, :, is_border]
    hue = np.arctan2(np.sqrt(3) * (green - blue), 2 * red - green - blue) / (2 * np.pi)
    hue_bins = np.round(hue * _HUE_COUNT).astype(int) % _HUE_COUNT
    hue_bins[chroma[:, is_border] < _CHROMA_EDGES[1]] = _HUE_COUNT
    setting.append(_compute_histogram(hue_bins, _HUE_COUNT + 1))
    setting += [planes[:, :, mask].mean(axis=2).T for mask in (is_top, is_bottom)]
    outline = np.flatnonzero((y == 0) | (y == height - 1) | (x == 0) | (x == width - 1))
    return (
        np.hstack(style, dtype=np.float32),
        np.hstack(setting, dtype=np.float32),
        np.moveaxis(planes[:, :, outline[::_OUTLINE_STEP]], 0, 2),
        (chroma >= _CHROMA_EDGES[0]).mean(axis=1) <= _MAX_MONOCHROME_COLOUR,
    )


def _compute_histogram(bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Return [images, bin_count] for `bins` [images, points]. The square root stabilizes the variance."""
    offsets = np.arange(len(bins))[:, None] * bin_count
    counts = np.bincount((bins + offsets).ravel(), minlength=len(bins) * bin_count)
    return np.sqrt(counts.reshape(-1, bin_count) / bins.shape[1])
