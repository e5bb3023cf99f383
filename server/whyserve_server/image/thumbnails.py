"""Downsamples images and maps for a result message."""

import io

import numpy as np
from PIL import Image

from whyserve.v1 import audit_pb2
from whyserve_server.image.preprocessing import ImagePreprocessor

_MAX_MAP_SIZE = 64  # Maps are sent as floats, and an audit has hundreds.


def build_pixel_map(values: np.ndarray | None) -> audit_pb2.PixelMap | None:
    """Convert [height, width] or [height, width, channels] to a message, downsampled by averaging."""
    if values is None:
        return None
    values = np.atleast_3d(values).astype(np.float32)
    if max(values.shape[:2]) > _MAX_MAP_SIZE:
        planes = [Image.fromarray(plane) for plane in np.moveaxis(values, 2, 0)]
        for plane in planes:
            plane.thumbnail((_MAX_MAP_SIZE, _MAX_MAP_SIZE), Image.Resampling.BOX)
        values = np.dstack([np.asarray(plane) for plane in planes])
    height, width, channels = values.shape
    return audit_pb2.PixelMap(height=height, width=width, channels=channels, values=values.ravel().tolist())


def encode_thumbnails(
    preprocessor: ImagePreprocessor, pixels: np.ndarray, max_size: int
) -> list[audit_pb2.Picture]:
    """Encode each row of [rows, height, width, channels] as a PNG of at most `max_size` pixels a side."""
    thumbnails = []
    for levels in (preprocessor.to_unit_range(pixels).clip(0, 1) * 255).round().astype(np.uint8):
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels[..., :3])
        image.thumbnail((max_size, max_size))
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        thumbnails.append(audit_pb2.Picture(png=buffer.getvalue()))
    return thumbnails
