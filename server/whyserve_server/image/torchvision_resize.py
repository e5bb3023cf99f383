"""Reproduces torchvision's antialiased resize of 8-bit images, which transformers 5 uses by default.

It has Pillow's filters, but rounds their weights to 16 bits. That changes some pixels by one level, which
is enough to move a probability by more than 0.01.
"""

import numpy as np
from numba import njit
from PIL import Image

_MAX_WEIGHT, _MAX_PRECISION_BITS = 1 << 15, 22


def _evaluate_cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


# Pillow's `resample`: (support, the weight at distances within it).
FILTERS = {
    Image.Resampling.BILINEAR.value: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC.value: (2, _evaluate_cubic),
    Image.Resampling.LANCZOS.value: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize_levels(levels: np.ndarray, height: int, width: int, resample: int) -> np.ndarray:
    """Resize uint8 [height, width, channels], first horizontally and then vertically."""
    levels = _resize_middle_axis(levels, width, resample)
    return _resize_middle_axis(levels.reshape(1, len(levels), -1), height, resample).reshape(
        height, width, -1
    )


def _resize_middle_axis(levels: np.ndarray, size: int, resample: int) -> np.ndarray:
    if (input_size := levels.shape[1]) == size:
        return levels
    radius, evaluate_filter = FILTERS[resample]
    scale = input_size / size
    stretch, centres = max(scale, 1), scale * (np.arange(size) + 0.5)
    starts = np.maximum((centres - radius * stretch + 0.5).astype(np.int64), 0)
    counts = np.minimum((centres + radius * stretch + 0.5).astype(np.int64), input_size) - starts
    taps = np.arange(counts.max())
    distances = np.abs((taps + starts[:, None] - centres[:, None] + 0.5) * (1 / stretch))
    weights = np.where((taps < counts[:, None]) & (distances < radius), evaluate_filter(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    bits = 0
    while bits < _MAX_PRECISION_BITS and int(0.5 + weights.max() * (2 << bits)) < _MAX_WEIGHT:
        bits += 1
    fixed_weights = (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32)
    levels = np.ascontiguousarray(levels).view()
    levels.flags.writeable = False  # Numba compiles once for read-only arrays, and again for writable ones.
    return _apply_weights(levels, starts, counts, fixed_weights, bits)


@njit(cache=True, nogil=True)
def _apply_weights(
    levels: np.ndarray, starts: np.ndarray, counts: np.ndarray, weights: np.ndarray, bits: int
) -> np.ndarray:
    result = np.empty((levels.shape[0], len(starts), levels.shape[2]), np.uint8)
    for row in range(result.shape[0]):
        for index in range(result.shape[1]):
            for column in range(result.shape[2]):
                total = 1 << (bits - 1)
                for tap in range(counts[index]):
                    total += weights[index, tap] * np.int64(levels[row, starts[index] + tap, column])
                result[row, index, column] = min(max(total >> bits, 0), 255)
    return result
