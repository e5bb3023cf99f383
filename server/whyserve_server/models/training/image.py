"""The image paper's networks: dense ReLU layers, a clarified sigmoid feature layer, and a softmax."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np

from whyserve_server.classifier.config import ImageConfig
from whyserve_server.models.training.clarification import Clarification
from whyserve_server.models.training.export import export_version
from whyserve_server.models.training.validation import OnEpoch, report_epochs, select_validation_mask

# From the paper: layer sizes for ten classes and for four, and the batch size.
FULL_LAYERS, PARTIAL_LAYERS, BATCH_SIZE = (400, 200, 100, 50), (200, 100, 50, 16), 32
EARLY_STOPPING_EPOCHS = 4  # The validation loss often rises for an epoch or two, and then falls further.
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))


@dataclass(frozen=True, kw_only=True)
class ImageNetOptions:
    layers: tuple[int, ...] | None = None
    """The hidden layers, the feature layer last. Default: the paper's for this many classes."""
    clarification: float = 0.5
    epochs: int = 20
    """The maximum. The epoch with the lowest validation loss is kept."""
    seed: int = 0
    image_config: ImageConfig = field(default_factory=ImageConfig)
    """How the image files were decoded. Written to whyserve.toml, so that audits decode them the same way."""


def train_image(
    images: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    model_directory: Path,
    options: ImageNetOptions,
    on_epoch: OnEpoch = lambda epoch, accuracy: None,
) -> tuple[Path, float]:
    """Add a version to `model_directory`. Return its path and its validation accuracy.

    `images` is [N, height, width] or [N, height, width, channels], uint8 or float. `labels` [N] indexes
    `classes`.
    """
    keras.utils.set_random_seed(options.seed)
    images = images[..., None] if images.ndim == 3 else images
    black, white = _infer_float_range(images) if images.dtype.kind == "f" else (0, 1)
    if images.dtype.kind != "f":
        images = np.divide(images, 255, dtype=np.float32)
    *backbone, features = options.layers or (FULL_LAYERS if len(classes) > 4 else PARTIAL_LAYERS)
    model = keras.Sequential(
        [
            keras.Input(images.shape[1:], name="image"),
            *([keras.layers.Rescaling(1 / white)] if white != 1 else []),
            keras.layers.Flatten(),
            *(
                keras.layers.Dense(units, "relu", name=f"hidden{index}")
                for index, units in enumerate(backbone, 1)
            ),
            keras.layers.Dense(
                features,
                "sigmoid",
                activity_regularizer=Clarification(options.clarification),
                name="features",
            ),
            keras.layers.Dense(len(classes), "softmax", name="probabilities"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], steps_per_execution=64)
    is_validation = select_validation_mask(labels, options.seed)
    stopping = keras.callbacks.EarlyStopping(patience=EARLY_STOPPING_EPOCHS, restore_best_weights=True)
    history = model.fit(
        images[~is_validation],
        labels[~is_validation],
        validation_data=(images[is_validation], labels[is_validation]),
        batch_size=BATCH_SIZE,
        validation_batch_size=1024,
        epochs=options.epochs,
        verbose=0,
        callbacks=[stopping, report_epochs(on_epoch)],
    ).history
    config_values = {"pixels": [black, white], **options.image_config.model_dump(exclude_defaults=True)}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in config_values.items())
    version_directory = export_version(model, model_directory, classes, f"\n[image]\n{lines}")
    return version_directory, history["val_accuracy"][np.argmin(history["val_loss"])]


def _infer_float_range(images: np.ndarray) -> tuple[int, int]:
    """Return (black, white). Audits feed floats unscaled, so the model must accept this range."""
    lowest, highest = images.min(), images.max()
    for black, white in _FLOAT_RANGES:
        if black <= lowest and highest <= white:
            return black, white
    raise ValueError(
        f"Pixel values range from {lowest:.4g} to {highest:.4g}. "
        "Floats must lie within 0 to 1, -1 to 1, or 0 to 255."
    )
