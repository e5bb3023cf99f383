"""Lazy views of a decoded image, read in strips so that it is never copied whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image

from whyserve.images.decoding import DAMAGED, JPEG_FORMATS, InvalidImageError, check_memory, load_pixels

# The float copies of one strip then take about 20 MB.
STRIP_PIXELS = 1 << 18
# TensorFlow's allocator never releases memory, so a large JPEG is decoded in bands of this size.
_BAND_PIXELS = 4_000_000


@dataclass(frozen=True)
class Raster:
    """`read(rows, columns)` returns [rows, columns, channels]: grey, RGB or RGBA."""

    height: int
    width: int
    read: Callable[[range, range], np.ndarray]

    def to_array(self) -> np.ndarray:
        return self.read(range(self.height), range(self.width))

    def iter_strips(self) -> Iterator[np.ndarray]:
        step = max(1, STRIP_PIXELS // self.width)
        for top in range(0, self.height, step):
            yield self.read(range(self.height)[top : top + step], range(self.width))

    def map(self, transform: Callable[[np.ndarray], np.ndarray]) -> Raster:
        return replace(self, read=lambda rows, columns: transform(self.read(rows, columns)))

    def transpose(self) -> Raster:
        return Raster(self.width, self.height, lambda rows, columns: self.read(columns, rows).swapaxes(0, 1))

    def flip_vertically(self) -> Raster:
        def read(rows: range, columns: range) -> np.ndarray:
            return self.read(range(self.height - rows.stop, self.height - rows.start), columns)[::-1]

        return replace(self, read=read)

    def apply_orientation(self, orientation: int) -> Raster:
        """Apply an EXIF orientation, from 1 to 8."""
        raster = self.flip_vertically() if orientation in (3, 4, 6, 7) else self
        if orientation in (2, 3, 7, 8):
            raster = raster.transpose().flip_vertically().transpose()
        return raster.transpose() if orientation > 4 else raster

    def crop_center(self, height: int, width: int) -> Raster:
        top, left = (self.height - height) // 2, (self.width - width) // 2

        def read(rows: range, columns: range) -> np.ndarray:
            return self.read(
                range(top + rows.start, top + rows.stop), range(left + columns.start, left + columns.stop)
            )

        return Raster(height, width, read)


def wrap_array(values: np.ndarray) -> Raster:
    def read(rows: range, columns: range) -> np.ndarray:
        return values[rows.start : rows.stop, columns.start : columns.stop]

    return Raster(values.shape[0], values.shape[1], read)


def decode_raster(image: Any, content: bytes, channels: int, *, low_bits: bool, max_pixels: int) -> Raster:
    """Decode with TensorFlow where Pillow would give other values or use much more memory.

    A decoder that supports 1 or 4 `channels` converts to them; otherwise the file's channels are kept.
    Without `low_bits`, 16-bit values may be reduced to their high byte.
    """
    try:
        if image.format in JPEG_FORMATS:
            is_grey = image.mode == "L" or (channels == 1 and image.mode == "RGB")
            return _decode_jpeg(image, content, 1 if is_grey else 3)
        if image.format == "WEBP" and not image.is_animated:
            return _decode_with_tensorflow(content, 0)
        if image.format == "PNG" and low_bits:
            channels = 1 if channels == 3 and image.mode.startswith("I") else channels
            check_memory(image, "this 16-bit PNG", 2 * channels, max_pixels)
            return _decode_with_tensorflow(content, channels, tf.uint16)
        needs_alpha = channels == 4 and (
            has_high_bit_depth(image, content) or not image.has_transparency_data
        )
        if image.format == "PNG" and (channels == 1 or (needs_alpha and image.mode != "RGBA")):
            return _decode_with_tensorflow(content, channels)
    except tf.errors.OpError as error:
        raise InvalidImageError(DAMAGED) from error
    if low_bits and not image.mode.startswith("I"):
        raise InvalidImageError(
            "is a 16-bit colour TIFF, of which only the high 8 bits can be read; save it as PNG"
        )
    return decode_with_pillow(image)


def has_high_bit_depth(image: Any, content: bytes) -> bool:
    """Return whether the file has more than 8 bits per value, which Pillow's mode shows only for grey."""
    if image.format == "PNG":
        return content[24] == 16
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) > 8)
    return bool(image.mode.startswith("I"))


def read_exif_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow already applies a TIFF's orientation.
        return 1
    try:
        # The PNG override would decode the whole image to look for a tag after the pixel data.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except OSError, ValueError, SyntaxError:  # Viewers show such a file as it is stored.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _decode_with_tensorflow(content: bytes, channels: int, dtype: Any = tf.uint8) -> Raster:
    values = tf.io.decode_image(content, channels, dtype, expand_animations=False)
    return wrap_array(np.asarray(memoryview(values)))  # `.numpy()` would copy.


def _decode_jpeg(image: Image.Image, content: bytes, channels: int) -> Raster:
    if (rows := _BAND_PIXELS // image.width) >= image.height:
        return _decode_with_tensorflow(content, channels)
    values, file = np.empty((image.height, image.width, channels), np.uint8), tf.constant(content)
    for top in range(0, image.height, rows):
        window = [top, 0, min(rows, image.height - top), image.width]
        values[top : top + rows] = memoryview(tf.io.decode_and_crop_jpeg(file, window, channels))
    return wrap_array(values)


def decode_with_pillow(image: Image.Image) -> Raster:
    load_pixels(image)
    is_grey = image.mode == "L" or image.mode.startswith("I")
    mode = "RGBA" if image.has_transparency_data else image.mode if is_grey else "RGB"

    def read(rows: range, columns: range) -> np.ndarray:
        part = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        values = np.atleast_3d(np.asarray(part.convert(mode)))
        # TensorFlow leaves a GIF black where it is transparent.
        return values * (values[..., 3:] > 0) if (image.format, mode) == ("GIF", "RGBA") else values

    return Raster(image.height, image.width, read)
