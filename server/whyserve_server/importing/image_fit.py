"""Recovers an image processor's steps from its outputs, so that no processor class needs its own code."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from whyserve.images.decoding import MAX_PIXELS
from whyserve_server.errors import UnusableModel
from whyserve_server.image.processor import RESIZE_METHODS, ResizeAndCrop

PIXEL_TOLERANCE = 0.6
"""The largest mean difference of an image, in 8-bit levels. Decoders and resamplers may round differently."""
_COLOURS = ("black", "white", "red")
# At nearly any size, the resized widths take every value modulo 4, which reveals how a crop is rounded.
TEXTURE_HEIGHT = 211
TEXTURE_WIDTHS = (518, 486, 438, 423, 390, 374, 358, 323, 320, 294, 282, 254, 245, 230)
_DECIMALS = 6
# The range of the resized size, relative to the size after cropping. Below 1, the crop pads.
_MIN_RESIZE_RATIO, _MAX_RESIZE_RATIO = 0.8, 1.6
_SHORTLIST_SIZE = 8


def write_calibration_files(directory: Path) -> list[Path]:
    """Write solid colours, then textures of several aspect ratios."""
    random = np.random.default_rng(0)
    images = [Image.new("RGB", (TEXTURE_HEIGHT, TEXTURE_HEIGHT), colour) for colour in _COLOURS]
    for width in TEXTURE_WIDTHS:
        coarse, fine = (
            Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).resize(
                (width, TEXTURE_HEIGHT)
            )
            for side in (8, 64)
        )
        images.append(Image.blend(coarse, fine, 0.5))
    paths = [directory / f"calibration_{index}.bmp" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths


def fit_processor(paths: Sequence[Path], values: np.ndarray) -> tuple[dict[str, Any], ResizeAndCrop]:
    """Return the `[image]` keys and the geometry that turn the calibration files into `values`.

    `values` is [files, channels, height, width].
    """
    colour_count = len(_COLOURS)
    value_keys = _fit_value_keys(values[:colour_count])
    return value_keys, _fit_geometry(paths[colour_count:], values[colour_count:], value_keys)


def _fit_value_keys(colour_values: np.ndarray) -> dict[str, Any]:
    height, width = colour_values.shape[2:]
    black, white, red = colour_values[..., height // 2, width // 2].astype(np.float64)
    if not (white > black).all():
        raise _create_unsupported_error("it does not map white to a larger value than black")
    std = 1 / (white - black)
    redness = (red - black) * std
    return {
        "pixels": [0, 1],
        "mean": (np.round(-black * std, _DECIMALS) + 0).tolist(),  # Adding 0 turns -0.0 into 0.0.
        "std": [float(f"{value:.{_DECIMALS}g}") for value in std],
        "channels": "bgr" if redness[-1] > redness[0] + 0.5 else "rgb",
    }


def _fit_geometry(paths: Sequence[Path], values: np.ndarray, value_keys: dict[str, Any]) -> ResizeAndCrop:
    levels = (values.transpose(0, 2, 3, 1) * value_keys["std"] + value_keys["mean"]) * 255
    levels = (levels[..., ::-1] if value_keys["channels"] == "bgr" else levels).astype(np.float32)
    height, width, channels = levels.shape[1:]
    images = [np.atleast_3d(Image.open(path).convert("L" if channels == 1 else "RGB")) for path in paths]

    def measure_error(geometry: ResizeAndCrop, image_count: int | None = None) -> float:
        return max(
            float(np.abs(geometry.transform_pixels(image, MAX_PIXELS) - expected).mean())
            for image, expected in zip(images[:image_count], levels, strict=False)
        )

    # Search the sizes with one filter, then the filters, and then the roundings on all images.
    resized_heights = range(int(height * _MIN_RESIZE_RATIO), int(height * _MAX_RESIZE_RATIO) + 1)
    candidates = [
        ResizeAndCrop(size, (height, width), Image.Resampling.BILINEAR, rounds_crop_offset)
        for edge in resized_heights
        for size in (edge, (edge, edge * width // height))
        for rounds_crop_offset in (False, True)
    ]
    measure_first_error = partial(measure_error, image_count=1)
    shortlist = sorted(candidates, key=measure_first_error)[:_SHORTLIST_SIZE]
    best = min(
        (replace(geometry, resample=index) for geometry in shortlist for index in range(len(RESIZE_METHODS))),
        key=measure_first_error,
    )
    best = min((replace(best, rounds_crop_offset=value) for value in (False, True)), key=measure_error)
    best = min((best, replace(best, resizes_as_torchvision=True)), key=measure_error)
    if (error := measure_error(best)) > PIXEL_TOLERANCE:
        raise _create_unsupported_error(
            f"no resize and centre crop reproduces it (the closest differs by {error:.2g} of 255 on average)"
        )
    return best


def _create_unsupported_error(cause: str) -> UnusableModel:
    return UnusableModel("UNSUPPORTED_SOURCE", f"The checkpoint's image processor is not supported: {cause}.")
