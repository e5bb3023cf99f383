"""Decodes image files to the pixels of Keras's loader, or as the `[image]` keys specify."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from PIL import Image

from whyserve.images.decoding import JPEG_FORMATS, MAX_PIXELS, InvalidImageError, get_decode_lock, open_image
from whyserve.v1.dataset_pb2 import ImageHandling, ImageSettings
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.errors import InvalidInput
from whyserve_server.image.processor import ResizeAndCrop
from whyserve_server.image.rasters import (
    STRIP_PIXELS,
    Raster,
    decode_raster,
    decode_with_pillow,
    has_high_bit_depth,
    read_exif_orientation,
    wrap_array,
)

# libpng's weights of red, green and blue, as TensorFlow sets them. They add up to 1 exactly.
_GREY_WEIGHTS = np.array([[9797], [19234], [3737]], np.float32) / 32768
_BACKGROUNDS = {"black": 0, "white": 255}
# A range of at most this many levels is one colour, up to rounding and compression.
_BLANK_LEVELS = 4
# Cameras and scanners give up to 14 bits. Read as 16 bits, such data is at most this 8-bit level.
_MAX_DARK_LEVEL = 63
_BLURRING_METHODS = ("gaussian", "mitchellcubic")


@dataclass(frozen=True)
class FileReader:
    shape: tuple[int, int, int]
    config: ImageConfig
    max_pixels: int = MAX_PIXELS
    processor_geometry: ResizeAndCrop | None = None
    """If set, replaces `resize`, `antialias` and `center_crop`, and JPEG is decoded with Pillow."""

    def read(self, content: bytes, handling: ImageHandling) -> np.ndarray:
        """Return float32 RGB of `shape`, from 0 to 255, and count the steps applied in `handling`."""
        try:
            image = open_image(content, self.max_pixels)
            with get_decode_lock(image):
                try:
                    levels = self._read(image, content, handling)
                finally:
                    image.close()
        except InvalidImageError as error:
            raise InvalidInput("BAD_IMAGE", f"The file {error}.") from error
        if not handling.files:
            handling.settings.CopyFrom(ImageSettings(transparency="drop", bit_depth=16))
            handling.settings.MergeFrom(ImageSettings(**self.config.model_dump(exclude={"size"})))
        handling.files += 1
        return levels

    def _read(self, image: Image.Image, content: bytes, handling: ImageHandling) -> np.ndarray:
        orientation = read_exif_orientation(image)
        raster = self._decode(image, content, handling)
        handling.exif_oriented += orientation > 1
        if self.config.exif_turn:
            raster = raster.apply_orientation(orientation)
        if geometry := self.processor_geometry:
            height, width = geometry.get_resized_size(raster.height, raster.width)
            handling.cropped += (height, width) != self.shape[:2]
            handling.resized += (height, width) != (raster.height, raster.width)
            handling.shrunk += raster.height > height or raster.width > width
            return self._expand_channels(geometry.transform_pixels(raster.to_array(), self.max_pixels))
        if (window := self._get_crop_size(raster)) != (raster.height, raster.width):
            handling.cropped += 1
            raster = raster.crop_center(*window)
        height, width, _ = self.shape
        handling.resized += window != (height, width)
        handling.shrunk += raster.height > height or raster.width > width
        return self._expand_channels(self._resize_raster(raster))

    def _decode(self, image: Image.Image, content: bytes, handling: ImageHandling) -> Raster:
        """Decode at the file's size, as grey for a grey model, and with alpha only for a 4-channel model."""
        is_high_depth, channels = has_high_bit_depth(image, content), self.shape[2]
        # A PPM header gives its maximum value, and Pillow scales to it.
        bits = 16 if image.format == "PPM" else self.config.bit_depth

        def decode(channels: int) -> Raster:
            if self.processor_geometry and image.format in JPEG_FORMATS:
                return decode_with_pillow(image)
            low_bits = is_high_depth and (bits or 16) < 16
            raster = decode_raster(image, content, channels, low_bits=low_bits, max_pixels=self.max_pixels)
            return _convert_to_8_bit(raster, bits) if is_high_depth else raster

        handling.deep += is_high_depth
        raster = decode(4 if image.has_transparency_data else channels)
        if image.has_transparency_data and (channels < 4 or self.config.transparency in _BACKGROUNDS):
            self._check_transparency(raster, handling)
            if (channels, image.format) == (1, "PNG") and self.config.transparency not in _BACKGROUNDS:
                # Only libpng reproduces its grey conversion, which applies the file's gamma.
                del raster
                image.close()
                return decode(1)
            raster = raster.map(self._remove_alpha)
        return raster.map(_convert_to_grey) if channels == 1 else raster

    def _remove_alpha(self, values: np.ndarray) -> np.ndarray:
        if values.shape[2] < 4 or self.config.transparency not in _BACKGROUNDS:
            return values[..., :3]
        opacity = values[..., 3:] / np.float32(255)
        return values[..., :3] * opacity + _BACKGROUNDS[self.config.transparency] * (1 - opacity)

    def _check_transparency(self, raster: Raster, handling: ImageHandling) -> None:
        min_alpha, max_alpha = _compute_channel_ranges(raster.map(lambda values: values[..., 3:]))
        if min_alpha[0] == 255:
            return
        handling.transparent += 1
        if max_alpha[0] - min_alpha[0] <= _BLANK_LEVELS:
            return
        darkest, lightest = _compute_channel_ranges(raster.map(self._remove_alpha))
        if (lightest - darkest).max() > _BLANK_LEVELS:
            return
        if self.config.transparency is None:
            raise InvalidImageError(
                "is one colour on a transparent background, and goes blank when alpha is dropped, as in "
                "Keras's loader. Set the production behaviour: `[image] transparency = "
                f'"{"black" if lightest.mean() > 127 else "white"}"` (--transparency) keeps the content, and '
                '"drop" accepts the blank image'
            )
        handling.blank += 1

    def _get_crop_size(self, raster: Raster) -> tuple[int, int]:
        """Return the height and width that `center_crop` keeps."""
        if not (fraction := self.config.center_crop):
            return raster.height, raster.width
        height, width, _ = self.shape
        crop_height = min(raster.height, raster.width * height // width)
        crop_width = min(raster.width, raster.height * width // height)
        return max(1, round(crop_height * fraction)), max(1, round(crop_width * fraction))

    def _resize_raster(self, raster: Raster) -> np.ndarray:
        height, width, _ = self.shape
        if (raster.height, raster.width) == (height, width) and self.config.resize not in _BLURRING_METHODS:
            return raster.to_array().astype(np.float32)
        if raster.height * raster.width <= STRIP_PIXELS:
            return self._resize(raster.to_array(), height, width)
        # Every method is separable. Rows are much faster to read, so they are resized first, unless the
        # image is so tall that the intermediate array would be large.
        if raster.height > max(raster.width, 8 * STRIP_PIXELS // width):
            return self._resize_rows(
                self._resize_rows(raster.transpose(), height).transpose(), width
            ).to_array()
        return self._resize_rows(self._resize_rows(raster, width).transpose(), height).transpose().to_array()

    def _resize_rows(self, raster: Raster, width: int) -> Raster:
        """Resize each row as a separate image."""
        rows = [self._resize(strip[:, None], 1, width)[:, 0] for strip in raster.iter_strips()]
        return wrap_array(np.concatenate(rows))

    def _resize(self, values: np.ndarray, height: int, width: int) -> np.ndarray:
        method = "lanczos3" if self.config.resize == "lanczos" else self.config.resize
        values = np.ascontiguousarray(values)
        resized = tf.image.resize(values, (height, width), method, antialias=self.config.antialias)
        return np.asarray(resized, np.float32)

    def _expand_channels(self, levels: np.ndarray) -> np.ndarray:
        """Repeat grey for a colour model, and add opaque alpha if it is missing."""
        if levels.shape == self.shape:
            return levels
        full = np.full(self.shape, 255, np.float32)
        full[..., :3] = levels
        return full


def _convert_to_8_bit(raster: Raster, bits: int | None) -> Raster:
    """Convert 16-bit values or their high bytes. `bits` is the configured `bit_depth`, if any."""
    white = 2 ** (bits or 16) - 1

    def convert_values(values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8:
            return values
        colour, alpha = values[..., :3], values[..., 3:]
        if colour.min() < 0 or colour.max() > white:
            raise InvalidImageError(
                f"holds values outside 0 to {white:,}, the range of {bits or 16} bits. Correct `[image] "
                "bit_depth`, or save the values as .npy, scaled as the model takes them"
            )
        if white == 65535:  # As Keras's loader does.
            return (values >> 8).astype(np.uint8)
        return np.dstack([colour * np.float32(255) / white, alpha / np.float32(257)])

    raster = raster.map(convert_values)
    if bits is None and (lightest := int(_compute_channel_ranges(raster)[1][:3].max())) <= _MAX_DARK_LEVEL:
        used_bits = 8 + lightest.bit_length()
        raise InvalidImageError(
            f"has 16 bits per value but uses at most {used_bits} of them, so it becomes nearly black, as in "
            "Keras's loader. Set the significant bits, such as `[image] bit_depth = 12` (--bit-depth); 16 "
            "accepts the dark image"
        )
    return raster


def _convert_to_grey(values: np.ndarray) -> np.ndarray:
    if values.shape[2] == 1:
        return values
    return (values @ _GREY_WEIGHTS).astype(values.dtype)  # Whole levels are rounded down, as libpng does.


def _compute_channel_ranges(raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each channel."""
    # NumPy reduces one axis at a time much faster than two at once.
    ranges = np.array(
        [(strip.min(axis=0).min(axis=0), strip.max(axis=0).max(axis=0)) for strip in raster.iter_strips()]
    )
    return ranges[:, 0].min(axis=0), ranges[:, 1].max(axis=0)
