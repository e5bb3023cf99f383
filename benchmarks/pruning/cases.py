"""The benchmark's models, data sets and loss limits."""

import csv
import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import PRETRAINED
from benchmarks.image_paper_models import DATA_SETS, DEFAULT_ROOT, ensure_trained
from tests.support.servers import SHARED

TRAINED_ROOT = DEFAULT_ROOT.parent / "pruning"


@dataclass(frozen=True)
class Case:
    """`model` returns the model directory, and `data` the data set to upload. `limit` is in points."""

    model: Callable[[], Path]
    data: Callable[[], object]
    limit: float


def get_images_path(name: str) -> Path:
    return SHARED / "data/images" / DATA_SETS[name].file


def load_texts(name: str, suffix: str = "csv") -> tuple[list[str], ...]:
    """Return (train texts, train labels, test texts, test labels)."""
    parts: list[list[str]] = []
    for split in "train", "test":
        path = SHARED / "data/text" / f"{name}.{split}.{suffix}"
        with (gzip.open if suffix.endswith("gz") else open)(path, "rt", newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        parts += [[row["text"] for row in rows], [row["label"] for row in rows]]
    return tuple(parts)


def build_residual_cnn() -> Path:
    """Three residual blocks on notMNIST."""
    model_directory = TRAINED_ROOT / "residual_cnn"
    if model_directory.is_dir():
        return model_directory
    import keras
    from keras import layers

    from whyserve_server.models.training.export import export_version

    def apply_convolution(
        values: keras.KerasTensor, filters: int, size: int, strides: int
    ) -> keras.KerasTensor:
        values = layers.Conv2D(filters, size, strides, "same", use_bias=False)(values)
        return layers.BatchNormalization(momentum=0.9)(values)

    keras.utils.set_random_seed(0)
    image = keras.Input((28, 28, 1), name="image")
    values = layers.ReLU()(apply_convolution(image, 32, 3, 2))
    for filters, strides in (32, 1), (64, 2), (128, 2):
        branch = apply_convolution(
            layers.ReLU()(apply_convolution(values, filters, 3, strides)), filters, 3, 1
        )
        values = layers.ReLU()(
            branch + (values if strides == 1 else apply_convolution(values, filters, 1, strides))
        )
    model = keras.Model(image, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(values)))
    pixels, labels = DATA_SETS["notmnist"].load("train")
    epochs, batch_size = 6, 64
    rate = keras.optimizers.schedules.CosineDecay(2e-3, epochs * len(labels) // batch_size)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(np.divide(pixels[..., None], 255, dtype=np.float32), labels, batch_size, epochs, verbose=0)
    export_version(model, model_directory, DATA_SETS["notmnist"].classes, "\n[image]\npixels = [0, 1]\n")
    return model_directory


def build_text_cnn() -> Path:
    """Kim's text CNN on IMDb, with 100 filters each of kernel sizes 3, 4 and 5."""
    model_directory = TRAINED_ROOT / "text_cnn"
    if not model_directory.is_dir():
        from whyserve_server.models.training.labelled_texts import LabelledTexts
        from whyserve_server.models.training.text import TextCnnOptions, train_text

        reviews, names, *_ = load_texts("imdb", "csv.gz")
        classes = sorted(set(names))
        data = LabelledTexts(reviews, [classes.index(name) for name in names], classes)
        train_text(
            data,
            model_directory,
            TextCnnOptions(kernels=(3, 4, 5), filters=100, dimensions=64, length=256, epochs=2),
        )
    return model_directory


CASES = {
    "fashion_cnn": Case(lambda: SHARED / "models/fashion_cnn", partial(get_images_path, "fashion"), 0.7),
    "mnist": Case(lambda: ensure_trained("mnist").parent, partial(get_images_path, "mnist"), 0.5),
    "residual_cnn": Case(build_residual_cnn, partial(get_images_path, "notmnist"), 1),
    "text_cnn": Case(build_text_cnn, partial(load_texts, "imdb", "csv.gz"), 0.5),
    "flowers": Case(lambda: PRETRAINED / "flowers", lambda: SHARED / "data/photos/flowers", 2),
    "distilbert": Case(lambda: PRETRAINED / "distilbert", partial(load_texts, "sentences"), 1),
}
