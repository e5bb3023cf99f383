"""Named colour, edge and texture statistics of images, each a fraction from 0 to 1."""

import numpy as np

from whyserve_explainers.drift.attributes import Property

_MAX_SAMPLES_PER_SIDE = 128  # Bounds the cost. Neighbours are still adjacent pixels of the whole image.
_FLAT_STEP, _TEXTURE_STEP, _EDGE_STEP = 0.004, 0.03, 0.2  # Between neighbours. One 8-bit level is 0.0039.
_BLACK, _WHITE, _MIN_CHROMA = 0.08, 0.94, 0.15


def measure_images(images: np.ndarray) -> dict[str, np.ndarray]:
    """Return statistics [images] by name, for RGB or grey [images, height, width, channels] from 0 to 1."""
    images = np.nan_to_num(images[..., : 3 if images.shape[3] >= 3 else 1]).clip(0, 1)
    y, x = (np.arange(0, side, -(-side // _MAX_SAMPLES_PER_SIDE)) for side in images.shape[1:3])

    def sample_planes(y_offset: int, x_offset: int) -> np.ndarray:
        """Return [channels, images, points]."""
        rows, columns = (
            (y + y_offset).clip(0, images.shape[1] - 1),
            (x + x_offset).clip(0, images.shape[2] - 1),
        )
        points = images.take(rows, axis=1).take(columns, axis=2).reshape(len(images), -1, images.shape[3])
        return np.ascontiguousarray(np.moveaxis(points, 2, 0))

    planes = sample_planes(0, 0)
    luminance, chroma = planes.mean(axis=0), np.ptp(planes, axis=0)
    below, right = (sample_planes(*offset).mean(axis=0) - luminance for offset in ((1, 0), (0, 1)))
    steps = np.maximum(np.abs(below), np.abs(right))
    values = {
        "brightness": luminance.mean(axis=1),
        "contrast": 2 * luminance.std(axis=1),
        "flat colour area": (steps <= _FLAT_STEP).mean(axis=1),
        "fine texture or noise": ((steps > _TEXTURE_STEP) & (steps <= _EDGE_STEP)).mean(axis=1),
        "hard edge area": (steps > _EDGE_STEP).mean(axis=1),
        "sharpness": np.quantile(steps, 0.99, axis=1),
        "white area": (planes.min(axis=0) >= _WHITE).mean(axis=1),
        "black area": (planes.max(axis=0) <= _BLACK).mean(axis=1),
    }
    if len(planes) == 3:
        values["colour saturation"] = chroma.mean(axis=1)
        strongest = np.where(chroma >= _MIN_CHROMA, planes.argmax(axis=0), -1)
        for channel, name in enumerate(("red or orange area", "green area", "blue area")):
            values[name] = (strongest == channel).mean(axis=1)
    return values


def join_measurements(batches: list[dict[str, np.ndarray]]) -> list[Property]:
    """Concatenate the results of `measure_images`."""
    return [Property(name, np.concatenate([batch[name] for batch in batches])) for name in batches[0]]
