"""Renders maps and thumbnails as data URLs, so that a report is a single file."""

import base64
import io

import numpy as np
from PIL import Image

from whyserve.v1 import audit_pb2

# Red is positive and blue is negative, as in the paper.
_SIGNED_COLORMAP = np.array([(5, 48, 97), (67, 147, 195), (250, 250, 245), (214, 96, 77), (103, 0, 31)])
_HEAT_COLORMAP = np.array([(12, 8, 38), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])
_MIN_BRIGHTNESS = 0.12  # Keeps masked regions recognizable.


def encode_thumbnail(thumbnail: audit_pb2.Picture) -> str:
    return _to_data_url(thumbnail.png)


def render_signed_map(pixel_map: audit_pb2.PixelMap) -> str:
    """Scale the map by its largest magnitude. Each pixel shows its channel of largest magnitude."""
    values = _to_array(pixel_map)
    strongest = np.take_along_axis(values, np.abs(values).argmax(axis=2)[..., None], axis=2)[..., 0]
    return _apply_colormap(0.5 + strongest / (2 * (np.abs(strongest).max() or 1)), _SIGNED_COLORMAP)


def render_heat_map(pixel_map: audit_pb2.PixelMap) -> str:
    values = _to_array(pixel_map).mean(axis=2)
    return _apply_colormap(values / (values.max() or 1), _HEAT_COLORMAP)


def render_masked_thumbnail(thumbnail: audit_pb2.Picture, heat_map: audit_pb2.PixelMap) -> str:
    """Darken `thumbnail` wherever `heat_map` is not positive."""
    image = Image.open(io.BytesIO(thumbnail.png)).convert("RGB")
    heat = Image.fromarray(_to_array(heat_map).mean(axis=2).astype(np.float32))
    mask = np.asarray(heat.resize(image.size, Image.Resampling.BICUBIC)).clip(min=0)[..., None]
    return _encode_pixels(
        np.asarray(image) * (_MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * mask / (mask.max() or 1))
    )


def _to_array(pixel_map: audit_pb2.PixelMap) -> np.ndarray:
    return np.array(pixel_map.values[:]).reshape(pixel_map.height, pixel_map.width, pixel_map.channels)


def _apply_colormap(values: np.ndarray, colormap: np.ndarray) -> str:
    stops = np.linspace(0, 1, len(colormap))
    return _encode_pixels(np.dstack([np.interp(values, stops, channel) for channel in colormap.T]))


def _encode_pixels(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels.round().astype(np.uint8)).save(buffer, "PNG")
    return _to_data_url(buffer.getvalue())


def _to_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
