"""Equivalents of two NumPy and SciPy functions that are much faster on many small arrays."""

from collections.abc import Sequence

import numpy as np


def compute_quantiles(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Equivalent to `np.quantile(values, levels, axis=0)`."""
    ordered, last = np.sort(values, axis=0), len(values) - 1
    quantiles = []
    for level in levels:
        index, remainder = divmod(level * last, 1)
        low, high = ordered[int(index)], ordered[min(int(index) + 1, last)]
        quantiles.append(low + (high - low) * remainder)
    return np.array(quantiles)


def apply_max_filter(images: np.ndarray) -> np.ndarray:
    """Apply a 3 by 3 maximum filter to [images, height, width]."""
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1)), "edge")
    rows = np.maximum(np.maximum(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
    return np.maximum(np.maximum(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])
