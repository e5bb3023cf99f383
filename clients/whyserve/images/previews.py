"""Encodes recorded images as files that a person can view."""

import io
import math

import numpy as np
from PIL import Image

from whyserve.images.decoding import InvalidImageError, open_image
from whyserve.images.identity import DTYPES
from whyserve.v1 import records_pb2

_CHANNEL_COUNTS = (1, 3, 4)


def encode_record_image(record: records_pb2.Record) -> tuple[str, bytes]:
    """Return a file suffix and the content: the recorded file itself, or a PNG of the recorded array."""
    if record.HasField("layout"):
        array = np.frombuffer(record.image, DTYPES[record.layout.type])
        return ".png", encode_png(array.reshape(record.layout.shape))
    try:
        image_format = (open_image(record.image).format or "").lower()
    except InvalidImageError:
        return ".bin", record.image
    return ".jpg" if image_format in ("jpeg", "mpo") else f".{image_format}", record.image


def encode_png(array: np.ndarray) -> bytes:
    """Lossless for uint8. Floats have the model's own range, so they are scaled from minimum to maximum."""
    if array.dtype != np.uint8:
        array = np.nan_to_num(array, posinf=0, neginf=0).astype(np.float64)
        array = ((array - array.min()) * (255 / (np.ptp(array) or 1))).round().astype(np.uint8)
    if array.ndim == 1:
        side = math.isqrt(array.size)
        array = array.reshape(side if side**2 == array.size else 1, -1)
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and array.shape[0] in _CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] not in (3, 4):
        array = array[:, :, 0]
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
