"""Sliding-window occlusion for one image (Zeiler and Fergus, 2014), in both directions.

A window's effect is the mean of two score changes: from occluding it in the image, and from restoring it in
the fully occluded image. The first alone is 0 if the evidence is redundant or the output is saturated. The
mean is the window's Shapley value if regions interact only in pairs, and 0 if the model ignores the window.
"""

from collections.abc import Iterable, Iterator

import numpy as np

GRID_SIZE = 8
WINDOW_SIZE = 2  # In cells, with a stride of 1. Some window then holds any object of one cell.


def build_masks(height: int, width: int) -> np.ndarray:
    """Return [masks, cell rows, cell columns] booleans for an image of that size, True where it is visible.

    The first half is the whole image, then each window occluded. The second half is the inverse of the first.
    """
    row_spans, column_spans = _build_spans(height), _build_spans(width)
    windows = row_spans[:, None, :, None] & column_spans[None, :, None, :]
    windows = np.concatenate([np.zeros_like(windows[0, :1]), *windows])
    return np.concatenate([~windows, windows])


def generate_occluded_images(image: np.ndarray, mask_batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield [rows, height, width, channels] for each batch of rows of `build_masks`.

    Occluded pixels of `image` [height, width, channels] take its mean colour, which needs no pixel range.
    """
    row_cells, column_cells = (_assign_cells(size) for size in image.shape[:2])
    mean_colour = image.mean(axis=(0, 1), dtype=np.float64)
    baseline = (mean_colour if image.dtype.kind == "f" else mean_colour.round()).astype(image.dtype)
    for masks in mask_batches:
        yield np.where(masks[:, row_cells][:, :, column_cells, None], image, baseline)


def compute_occlusion_map(masks: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return [cell rows, cell columns]: the mean effect of the windows on each cell. `scores` is [masks]."""
    (occluded, restored), windows = scores.reshape(2, -1), masks[len(masks) // 2 :]
    effects = ((occluded[0] - occluded) + (restored - restored[0])) / 2
    return (np.tensordot(effects, windows, 1) / windows.sum(axis=0)).astype(np.float32)


def _build_spans(size: int) -> np.ndarray:
    """Return [windows, cells] booleans along an axis of `size` pixels. A short axis has 1-pixel windows."""
    if size < GRID_SIZE:
        return np.eye(size, dtype=bool)
    offsets = np.arange(GRID_SIZE) - np.arange(GRID_SIZE - WINDOW_SIZE + 1)[:, None]
    return (offsets >= 0) & (offsets < WINDOW_SIZE)


def _assign_cells(size: int) -> np.ndarray:
    """Return the cell index of each pixel along an axis of `size` pixels."""
    return (2 * np.arange(size) + 1) * min(size, GRID_SIZE) // (2 * size)
