"""Trains a small network on each case's images, and a control network on the clean images."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.artifacts.cases import CASES, Case, apply_jpeg_compression
from tests.support.servers import SHARED

_PHOTO_SIDE = 64
_IMAGES = {"train": 10_000, "test": 3000}


def get_model_name(case: Case, *, clean: bool = False) -> str:
    return f"clean_{case.data}_{case.network}" if clean else case.name.replace(" ", "_")


def load_images(case: Case, split: str, *, clean: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Photos are JPEG-compressed after the artifact is inserted."""
    images, labels = _load_dataset(case.data, split)
    if not clean:
        images = case.insert_artifact(images, labels, np.random.default_rng(len(split)))
    return apply_jpeg_compression(images) if case.data == "flowers" else images, labels


def train_models(root: Path) -> None:
    for clean in (False, True):
        for case in CASES:
            if not (base := root / get_model_name(case, clean=clean)).is_dir():
                _train_model(case, base, *load_images(case, "train", clean=clean))


@functools.cache
def _load_dataset(data: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    if data != "flowers":
        arrays = np.load(SHARED / f"data/images/{data}.npz")
        return arrays[f"x_{split}"][: _IMAGES[split], ..., None], arrays[f"y_{split}"][: _IMAGES[split]]
    files = sorted((SHARED / "data/photos/flowers" / split).glob("*/*.jpg"))
    photos = [np.asarray(Image.open(file).convert("RGB").resize((_PHOTO_SIDE,) * 2)) for file in files]
    return np.array(photos), np.unique([file.parent.name for file in files], return_inverse=True)[1]


def _train_model(case: Case, base: Path, images: np.ndarray, labels: np.ndarray) -> None:
    import keras
    from keras import layers

    from whyserve_server.models.training.export import export_version

    keras.utils.set_random_seed(0)
    is_photo, count = case.data == "flowers", int(labels.max()) + 1
    backbone = [layers.Flatten(), layers.Dense(128, "relu")]
    if case.network == "cnn":
        widths = (12, 24, 32) if is_photo else (12, 24)
        backbone = [layers.Conv2D(width, 3, strides=2, activation="relu") for width in widths]
        backbone += [layers.GlobalMaxPooling2D() if is_photo else layers.Flatten()]
    head = [layers.Dense(48, "relu"), layers.Dense(count, "softmax")]
    model = keras.Sequential([keras.Input(images.shape[1:], name="image"), *backbone, *head])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", steps_per_execution=16)
    model.fit(images / np.float32(255), labels, batch_size=32, epochs=12 if is_photo else 4, verbose=0)
    export_version(model, base, [f"class {index}" for index in range(count)], "\n[image]\npixels = [0, 1]\n")
