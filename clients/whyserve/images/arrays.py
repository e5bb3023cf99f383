"""Reads images from NumPy arrays, `.npy` and `.npz`."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from whyserve.errors import InvalidArgument
from whyserve.images.data import ImageData, check_pixels, get_layout, to_pixels
from whyserve.splits import TEST, TRAIN, VALIDATION, extract_split
from whyserve.v1 import dataset_pb2

_KINDS = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data"), "x"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "y"),
}


def encode_image(image: Any) -> tuple[dataset_pb2.ArrayLayout, bytes]:
    """Return the layout and pixel bytes of one image: an array, or the path of a `.npy` file."""
    if isinstance(image, Path):
        with _open_arrays(image) as arrays:
            image = arrays.get("x", [])
    array = np.asarray(image)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if not 1 <= array.ndim <= 3 or not array.size:
        raise _build_data_error(
            f"The image has shape {array.shape}. Expected [height, width] or [height, width, channels]."
        )
    check_pixels(array, "The image")
    return get_layout(array), to_pixels(array).tobytes()


@contextmanager
def _open_arrays(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Yield the arrays by key. Those of a `.npz` file are read lazily."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            yield {"x": loaded}
        else:
            with loaded:
                yield loaded
    except InvalidArgument:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _build_data_error(
            f"{path} is truncated, or is not a .npz or .npy file. Arrays of Python objects are never "
            "read. For image files, pass their directory."
        ) from error


def read_array_file(path: Path) -> ImageData:
    """Read a `.npz` or `.npy` file. Unused arrays are listed in `skipped`."""
    with _open_arrays(path) as arrays:
        keys = _select_array_keys(list(arrays), path)
        splits = [split for split in (TRAIN, TEST, VALIDATION) if ("x", split) in keys][:2]
        if splits == [TEST, VALIDATION]:
            splits.reverse()
        used = [keys.get((kind, split)) for split in splits for kind in "xy"]
        data = from_arrays(*(arrays[key] if key else None for key in used), name=path.name)
        used_names = ", ".join(f"`{key}`" for key in used if key)
        skipped = [
            f"`{key}` in {path.name} is not used (read: {used_names})" for key in arrays if key not in used
        ]
    return replace(data, skipped=tuple(skipped))


def _select_array_keys(array_names: list[str], path: Path) -> dict[tuple[str, str], str]:
    """Map ("x" or "y", split) to the key of that split's images or labels."""
    candidates: dict[tuple[str, str], list[str]] = {}
    for key in array_names:
        split, rest = extract_split(key)
        if rest in _KINDS:
            candidates.setdefault((_KINDS[rest], split or TRAIN), []).append(key)
    # If `y` exists, an array called `labels` holds something else, such as the class names.
    selected = {
        slot: [key for key in keys if extract_split(key)[1] == slot[0]] or keys
        for slot, keys in candidates.items()
    }
    names = {key.lower() for key in array_names}
    if (
        not selected
        or any(len(keys) > 1 or ("x", split) not in selected for (_, split), keys in selected.items())
        or {"x", "y_train"} <= names
    ):
        raise _build_data_error(
            f"{path} holds the arrays {array_names}. Expected `x` or `x_train`, and optionally their labels "
            "`y` or `y_train`, and a hold-out `x_test` and `y_test`."
        )
    return {slot: keys[0] for slot, keys in selected.items()}


def from_arrays(
    x: Any, y: Any = None, x_test: Any = None, y_test: Any = None, *, name: str = "arrays"
) -> ImageData:
    """Build an image data set from arrays.

    Args:
        x: Images, [N, height, width] or [N, height, width, channels]; 8-bit integers or floats.
        y: Class indices (-1 if missing) or class names, [N]; or one-hot rows, [N, classes].
        x_test: The hold-out's images, with the image shape and type of `x`.
        y_test: The hold-out's labels, as `y`.
        name: The data set's display name.
    """
    splits = [(np.asarray(x), y, "x")]
    if x_test is None and y_test is not None:
        raise _build_data_error("`y_test` requires `x_test`.")
    if x_test is not None and len(x_test):
        splits.append((np.asarray(x_test), y_test, "x_test"))
    for images, _, key in splits:
        if not 2 <= images.ndim <= 4 or not images.size:
            raise _build_data_error(
                f"`{key}` has shape {images.shape}. Expected [N, height, width], optionally with channels."
            )
        check_pixels(images, f"`{key}`")
    first, last = splits[0][0], splits[-1][0]
    if first.shape[1:] != last.shape[1:] or (first.dtype.kind == "f") != (last.dtype.kind == "f"):
        raise _build_data_error(
            f"The images are {first.dtype} {first.shape[1:]}, but `x_test` is {last.dtype} {last.shape[1:]}."
        )

    split_labels = [_normalize_labels(labels, len(images), key) for images, labels, key in splits]
    if len({labels.dtype.kind == "U" for labels in split_labels if labels is not None}) > 1:
        raise _build_data_error("One array of labels holds names and the other holds numbers.")
    named = [labels for labels in split_labels if labels is not None and labels.dtype.kind == "U"]
    names = np.unique(np.concatenate(named)) if named else np.array([])
    indices = [
        np.full(len(images), -1) if labels is None else np.searchsorted(names, labels) if named else labels
        for (images, _, _), labels in zip(splits, split_labels, strict=True)
    ]
    return ImageData(
        name,
        np.concatenate(indices).astype(np.int32),
        arrays=tuple(images for images, _, _ in splits),
        holdout_count=len(last) if len(splits) > 1 else 0,
        class_names=tuple(names.tolist()),
    )


def _normalize_labels(raw_labels: Any, image_count: int, key: str) -> np.ndarray | None:
    if raw_labels is None:
        return None
    labels = np.asarray(raw_labels)
    if labels.shape[:1] != (image_count,) or labels.ndim > 2:
        raise _build_data_error(
            f"`{key}` has {image_count} images, but its labels have shape {labels.shape}."
        )
    if labels.size > image_count:
        if labels.dtype.kind not in "buif" or not np.allclose(labels.sum(axis=1), 1, atol=1e-3):
            raise _build_data_error(
                f"The labels of `{key}` have {labels.shape[1]} columns, but are not one-hot."
            )
        return labels.argmax(axis=1)
    labels = labels.reshape(image_count)
    if labels.dtype.kind in "USO":
        return labels.astype(str)
    if not np.isfinite(labels).all() or (labels % 1).any() or labels.min() < -1 or labels.max() >= 2**31:
        raise _build_data_error(
            f"The labels of `{key}` must be class names, or integers from 0 (-1 if missing); got "
            f"{labels.dtype} values from {labels.min()} to {labels.max()}."
        )
    return labels


def _build_data_error(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_DATA")
