"""Reference metrics of a pruned model, computed with plain TensorFlow and no server code."""

from pathlib import Path

import numpy as np
import tensorflow as tf


def compute_reference_accuracy(version_directory: Path, images: np.ndarray, labels: np.ndarray) -> float:
    """The model must take pixel values from 0 to 1."""
    model = tf.saved_model.load(str(version_directory))
    signature = model.signatures["serving_default"]
    ((alias, spec),) = signature.structured_input_signature[1].items()
    inputs = np.divide(images, 255, dtype=np.float32).reshape(-1, *spec.shape[1:])
    scores = [next(iter(signature(**{alias: batch}).values())) for batch in np.array_split(inputs, 10)]
    return float(np.mean(np.concatenate(scores).argmax(1) == labels))


def get_reported_rows(labels: np.ndarray) -> np.ndarray:
    """Return the test rows that `auto` keeps as the hold-out: every second row of each class."""
    return np.sort(np.concatenate([np.flatnonzero(labels == label)[::2] for label in np.unique(labels)]))
