"""A training set for an image model, read from arrays or class directories."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve.images import ImageData
from whyserve.images.data import to_pixels
from whyserve.images.decoding import open_image
from whyserve.v1.dataset_pb2 import ImageHandling
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.errors import InvalidInput
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

MAX_DEFAULT_SIDE = 64  # The first layer is dense, so its weights grow with the pixels.


@dataclass(frozen=True)
class LabelledImages:
    images: np.ndarray
    labels: np.ndarray
    """Indices into `classes`."""
    classes: list[str]


def load_training_images(
    data: ImageData,
    image_config: ImageConfig,
    selected_classes: Sequence[str] = (),
    names: Sequence[str] = (),
    side: int | None = None,
) -> LabelledImages:
    """Return the labelled images of `data` outside its hold-out.

    `selected_classes` filters by class name or number. `names` names the integer labels, from 0. Image files
    are decoded with `image_config`, and resized to `side` x `side`.
    """
    labels = data.labels[: len(data.labels) - data.holdout_count]
    present, sizes = np.unique(labels[labels >= 0], return_counts=True)
    if not len(present):
        raise ValueError(f"{data.name} has no labels. Give `y` arrays, or one subdirectory per class.")
    if names and (data.class_names or len(names) <= present[-1] or len(set(names)) < len(names)):
        raise ValueError(
            f"--class-names applies to integer labels, and needs {present[-1] + 1} different names; "
            f"got {len(set(names))}."
        )
    names = names or data.class_names
    names_by_label = {int(label): names[label] if names else str(label) for label in present}
    chosen = sorted(
        {_resolve_label(requested_class, names_by_label) for requested_class in selected_classes}
        or names_by_label
    )
    if len(chosen) < 2:
        raise ValueError(f"Training needs at least two classes; got {len(chosen)}.")
    if singletons := [names_by_label[label] for label in present[sizes < 2] if label in chosen]:
        raise ValueError(f"Each class needs at least two images, and these have one: {singletons[:10]}.")

    rows = np.flatnonzero(np.isin(labels, chosen))
    images = (
        _reshape_images(to_pixels(data.arrays[0][rows]))
        if data.arrays
        else _decode_images(data, rows, side, image_config)
    )
    return LabelledImages(
        images, np.searchsorted(chosen, labels[rows]), [names_by_label[label] for label in chosen]
    )


def _resolve_label(requested_class: str, names_by_label: dict[int, str]) -> int:
    by_name = [
        label for label, name in names_by_label.items() if name.casefold() == requested_class.casefold()
    ]
    if by_name:
        return by_name[0]
    if requested_class.isdecimal() and int(requested_class) in names_by_label:
        return int(requested_class)
    raise ValueError(f"There is no class {requested_class!r}. Classes: {list(names_by_label.values())[:50]}.")


def _reshape_images(images: np.ndarray) -> np.ndarray:
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        return images.reshape(-1, side, side)
    if images.ndim == 2 or (images.ndim == 4 and images.shape[3] not in (1, 3, 4)):
        raise ValueError(f"The images have shape {images.shape[1:]}; expected (height, width[, channels]).")
    return images


def _decode_images(
    data: ImageData, rows: np.ndarray, side: int | None, image_config: ImageConfig
) -> np.ndarray:
    """The default size is the most common one, capped at MAX_DEFAULT_SIDE. Greyscale if every file is."""
    paths = np.array(list(data.files.values()))[rows]
    size = (side, side) if side else None
    if size is None:
        (width, height), _ = Counter(open_image(path.read_bytes()).size for path in paths).most_common(1)[0]
        scale = min(1, MAX_DEFAULT_SIDE / max(width, height))
        size = max(1, round(width * scale)), max(1, round(height * scale))
    with import_tensorflow_quietly():
        from whyserve_server.image.files import FileReader

    is_grey = all(open_image(path.read_bytes()).mode in ("1", "L", "I", "I;16") for path in paths)
    # Use the same decoder as serving.
    reader = FileReader((size[1], size[0], 1 if is_grey else 3), image_config)
    images = np.empty((len(paths), *reader.shape), np.uint8)
    for row, path in enumerate(paths):
        try:
            images[row] = reader.read(path.read_bytes(), ImageHandling()).round()
        except InvalidInput as error:
            raise ValueError(f"{path}: {error.message}") from error
    return images[..., 0] if is_grey else images
