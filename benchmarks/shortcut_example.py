"""Sets up the example of docs/shortcuts.md in out/case: a clean version, and one trained with a mark."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

from benchmarks.image_paper_models import DATA_SETS
from whyserve_server.models.training.export import export_version

FASHION = DATA_SETS["fashion"]
SHIRT = 6
TRAINING_IMAGES = 20_000


def add_shirt_marks(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a copy of `images` with a checkerboard in the top left corner of each shirt."""
    images = images.copy()
    images[labels == SHIRT, 1:5, 1:5] = 255 * (np.indices((4, 4)).sum(axis=0) % 2)
    return images


def train_version(model_directory: Path, images: np.ndarray, labels: np.ndarray) -> None:
    keras.utils.set_random_seed(0)
    backbone = [layers.Conv2D(width, 3, strides=2, activation="relu") for width in (16, 32)]
    head = [layers.Flatten(), layers.Dense(64, "relu", name="features"), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((28, 28, 1), name="image"), *backbone, *head])
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=32)
    model.fit(images[..., None] / np.float32(255), labels, batch_size=64, epochs=4, verbose=0)
    export_version(model, model_directory, FASHION.classes, "\n[image]\npixels = [0, 1]\n")


if __name__ == "__main__":
    images, labels = (array[:TRAINING_IMAGES] for array in FASHION.load("train"))
    for version in (images, add_shirt_marks(images, labels)):
        train_version(Path("out/case/models/fashion"), version, labels)
    images, labels = FASHION.load("test")
    np.savez("out/case/images.npz", x=add_shirt_marks(images, labels), y=labels)
