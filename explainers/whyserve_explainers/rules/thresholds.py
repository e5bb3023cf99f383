"""Thresholds that binarize a unit's values."""

import numpy as np

from whyserve_explainers.network.activations import Activation, ActivationType

THRESHOLD_COUNT = 15  # The search tries each. With 16 bins per unit, its histograms fit in the CPU cache.
QUANTILE_ROWS = 4096  # Leaves a few rows beyond the 0.2% and 99.8% quantiles.


def compute_candidate_thresholds(values: np.ndarray) -> np.ndarray:
    """Map [rows, units] to float32 [units, THRESHOLD_COUNT]: rounded values evenly spaced over the range."""
    low, high = np.quantile(values[:QUANTILE_ROWS], [0.002, 0.998], axis=0).astype(np.float64)
    is_sparse = low == high
    low[is_sparse], high[is_sparse] = values[:, is_sparse].min(axis=0), values[:, is_sparse].max(axis=0)
    step = np.maximum((high - low) / THRESHOLD_COUNT, 1e-30)[:, None]
    digit = 10 ** (np.floor(np.log10(step)) - 1)
    return (np.round((low[:, None] + step * (np.arange(THRESHOLD_COUNT) + 0.5)) / digit) * digit).astype(
        np.float32
    )


def compute_on_thresholds(values: np.ndarray, activation: Activation) -> np.ndarray:
    """Return each unit's threshold of minimum within-group variance (Otsu's method). 0.5 for a sigmoid."""
    if activation.function == ActivationType.SIGMOID:
        return np.full(values.shape[1], 0.5, np.float32)
    thresholds = compute_candidate_thresholds(values)
    centred = values - values.mean(axis=0, dtype=np.float64).astype(np.float32)
    explained = []
    for threshold in thresholds.T:
        on = values > threshold
        count = on.sum(axis=0)
        explained.append(
            np.einsum("ru,ru->u", centred, on) ** 2 / np.maximum(count * (len(values) - count), 1)
        )
    return thresholds[np.arange(len(thresholds)), np.argmax(explained, axis=0)]


def floor_to_float32(value: float) -> float:
    """Return the float32 threshold that splits float32 values exactly as `value` does."""
    rounded = np.float32(value)
    return float(rounded if float(rounded) <= value else np.nextafter(rounded, np.float32(-np.inf)))
