"""Opens image files within limits on size and memory."""

import io
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageMode

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
JPEG_FORMATS = ("JPEG", "MPO")  # Phones write MPO: a JPEG with further frames appended.
MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # JPEG's limit. Large images are processed row by row, so a row must be bounded.
DAMAGED = "is damaged or truncated"

# The memory budget: four bytes of RGBA, and one for the decoder's buffers.
_BYTES_PER_PIXEL = 5
# Pillow holds four copies of a WebP image.
_PILLOW_WEBP_BYTES_PER_PIXEL = 16
# Smaller images take a few tens of MB, so several threads may decode them at once.
_LARGE_PIXELS = 4_000_000
_LARGE_IMAGE_LOCK = threading.Lock()
# glibc returns a freed block of over 32 MiB to the system, but may retain Pillow's default of 16 MiB.
Image.core.set_block_size(64 << 20)


class InvalidImageError(ValueError):
    """The message completes the sentence "The file ..."."""


def open_image(content: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Parse only the header of the file `content`, so that an oversized image is rejected before decoding."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise InvalidImageError(f"has more than {max_pixels:,} pixels") from error
    except (OSError, ValueError) as error:
        if content.startswith((b"II*\0", b"MM\0*")):
            raise InvalidImageError(
                "is a TIFF that is damaged, or holds floats or more than 4 channels; save the values as .npy"
            ) from error
        raise InvalidImageError(f"is not an image in one of the formats {', '.join(FORMATS)}") from error
    if image.width * image.height > max_pixels:
        raise InvalidImageError(f"has {image.width} x {image.height} pixels; the limit is {max_pixels:,}")
    if max(image.size) > MAX_SIDE:
        raise InvalidImageError(
            f"has {image.width} x {image.height} pixels; the limit for a side is {MAX_SIDE:,}"
        )
    if image.mode == "F":
        raise InvalidImageError("holds floats, whose range the file does not state; save them as .npy")
    check_memory(image, *_estimate_decode_memory(image, content), max_pixels)
    return image


def check_memory(image: Image.Image, kind: str, bytes_per_pixel: float, max_pixels: int) -> None:
    """Scale down `max_pixels` for an encoding, described by `kind`, that needs more memory than RGBA."""
    if image.width * image.height > (limit := int(max_pixels * _BYTES_PER_PIXEL / bytes_per_pixel)):
        raise InvalidImageError(
            f"has {image.width} x {image.height} pixels; the limit for {kind} is {limit:,}, as it takes more "
            "memory to decode. Shrink it, or save it as an 8-bit PNG"
        )


def get_decode_lock(image: Image.Image) -> AbstractContextManager[Any]:
    """Return the lock to hold while `image` is decoded, so that a process has one large image at a time."""
    return _LARGE_IMAGE_LOCK if image.width * image.height > _LARGE_PIXELS else nullcontext()


def load_pixels(image: Image.Image) -> None:
    try:
        image.load()
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InvalidImageError(DAMAGED) from error


def check_decodable(content: bytes) -> None:
    """Raise `InvalidImageError` unless the file `content` can be decoded completely."""
    image = open_image(content)
    pixels = image.width * image.height
    if image.format == "WEBP" and pixels * _PILLOW_WEBP_BYTES_PER_PIXEL > MAX_PIXELS * _BYTES_PER_PIXEL:
        return  # Opening the file has verified that no chunk is truncated.
    with get_decode_lock(image):
        image.draft(None, (1, 1))  # A JPEG is read to its end, but at an eighth of its size.
        try:
            load_pixels(image)
        finally:
            image.close()


def _estimate_decode_memory(image: Any, content: bytes) -> tuple[str, float]:
    """Return a description of the encoding, and the bytes per pixel that its decoder allocates."""
    if image.format in JPEG_FORMATS and image.info.get("progressive"):
        # All DCT coefficients are held, at two bytes each. Chroma is often subsampled.
        blocks = [max(1, horizontal * vertical) for _, horizontal, vertical, _ in image.layer] or [1]
        return "this progressive JPEG", 3 + 2 * sum(blocks) / max(blocks)
    if image.format == "WEBP" and image.is_animated:
        return "an animated WebP", _PILLOW_WEBP_BYTES_PER_PIXEL
    if image.format == "WEBP" and content[12:16] != b"VP8 ":
        return "a lossless or extended WebP", 8
    if image.format == "TIFF":
        tags, mode = image.tag_v2, ImageMode.getmode(image.mode)
        decoded_bytes = 4 if len(mode.bands) > 1 else np.dtype(mode.typestr).itemsize
        copies = 1 if tags.get(ExifTags.Base.Orientation, 1) == 1 else 2
        rows = tags.get(ExifTags.Base.TileLength) or tags.get(ExifTags.Base.RowsPerStrip) or image.height
        strip_bytes = max(tags.get(ExifTags.Base.BitsPerSample, (1,))) / 8 * len(mode.bands)
        strip_bytes *= image.info["compression"] != "raw"  # Only libtiff buffers a full strip.
        return "a TIFF with this layout", decoded_bytes * copies + strip_bytes * min(1, rows / image.height)
    return "an image", 4
