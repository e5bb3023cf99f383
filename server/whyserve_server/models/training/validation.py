"""The validation split that selects the best epoch."""

from collections.abc import Callable

import keras
import numpy as np

OnEpoch = Callable[[int, float], None]
"""Called with the 1-based epoch number and its validation accuracy."""

VALIDATION_FRACTION = 0.1  # Leaves most rows for training.


def select_validation_mask(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a stratified mask [rows] with VALIDATION_FRACTION of each class, and at least one row."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        mask[rows[: max(1, round(VALIDATION_FRACTION * len(rows)))]] = True
    return mask


def report_epochs(on_epoch: OnEpoch) -> keras.callbacks.Callback:
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: on_epoch(epoch + 1, logs["val_accuracy"])
    )
