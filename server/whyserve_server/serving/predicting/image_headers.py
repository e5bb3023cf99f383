"""Counts the pixels that a graph's image decoder would allocate, from file headers alone.

Pillow is not used, as it rejects damaged files that TensorFlow decodes.
"""

import base64
import re
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress

import tensorflow as tf
from google.protobuf.message import DecodeError

from whyserve_server.image.decoding import DECODER_OP_TYPES

_MAX_BLOCK_COUNT = 500_000  # Twice that of a 64 MiB GIF. A file with more blocks counts as infinitely large.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # Those without a length field are skipped.
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JXL_ASPECT_RATIOS = (None, 1, 12 / 10, 4 / 3, 3 / 2, 16 / 9, 5 / 4, 2)
_EXAMPLE_PARSERS = ("ParseExample", "ParseSingleExample", "ParseSequenceExample", "ParseSingleSequence")


def count_decoded_pixels(content: bytes, op_types: Collection[str]) -> int:
    """Return the pixels of the image files in `content` that a graph with `op_types` can decode."""
    if DECODER_OP_TYPES.isdisjoint(op_types):
        return 0
    strings = [content]
    if any(op_type.startswith(_EXAMPLE_PARSERS) for op_type in op_types):
        strings += _iter_example_strings(content)
    if "DecodeBase64" in op_types:
        for string in strings.copy():
            with suppress(ValueError):
                strings.append(base64.urlsafe_b64decode(string + b"=="))
    return sum(map(count_file_pixels, strings))


def count_file_pixels(content: bytes) -> int:
    """Return width times height times frames, or 0 if `content` has no image header."""
    with suppress(struct.error, IndexError, ValueError):
        if content.startswith(b"\x89PNG"):
            width, height = struct.unpack_from(">II", content, content.index(b"IHDR") + 4)
            return width * height
        if content.startswith(b"\xff\xd8\xff"):
            return _count_jpeg_pixels(content)
        if content.startswith(b"GIF8"):
            return _count_gif_pixels(content)
        if content.startswith(b"BM") and content[15:18] == bytes(3):  # A header size, which text never has.
            width, height = struct.unpack_from("<ii", content, 18)
            return abs(width * height)
        if content.startswith(b"RIFF") and content[8:12] == b"WEBP":
            return _count_webp_pixels(content)
        if content.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL ")):
            return _count_jxl_pixels(content)
    return 0


def _iter_example_strings(content: bytes) -> Iterator[bytes]:
    with suppress(DecodeError):
        example = tf.train.SequenceExample.FromString(content)  # An Example is parsed as its `context`.
        lists = example.feature_lists.feature_list.values()
        for feature in (*example.context.feature.values(), *(item for row in lists for item in row.feature)):
            yield from feature.bytes_list.value


def _count_jpeg_pixels(content: bytes) -> int:
    offset = 2
    for _ in range(_MAX_BLOCK_COUNT):
        if not (marker := _JPEG_MARKER.search(content, offset)):
            return 0
        if marker[0][1] in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", content, marker.end() + 3)
            return width * height
        offset = marker.end() + struct.unpack_from(">H", content, marker.end())[0]
    return sys.maxsize


def _count_gif_pixels(content: bytes) -> int:
    def get_palette_bytes(flags: int) -> int:
        return 3 << ((flags & 7) + 1) if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<HHB", content, 6)
    offset, frame_count, is_in_data = 13 + get_palette_bytes(flags), 0, False
    with suppress(struct.error, IndexError):  # TensorFlow decodes the frames of a truncated file.
        for _ in range(_MAX_BLOCK_COUNT):
            if is_in_data:
                offset, is_in_data = offset + 1 + content[offset], content[offset] > 0
            elif content[offset] == 0x21:  # An extension.
                offset, is_in_data = offset + 2, True
            elif content[offset] == 0x2C:  # A frame, which may be larger than the canvas.
                frame_width, frame_height, flags = struct.unpack_from("<HHB", content, offset + 5)
                width, height = max(width, frame_width), max(height, frame_height)
                offset, is_in_data, frame_count = (
                    offset + 11 + get_palette_bytes(flags),
                    True,
                    frame_count + 1,
                )
            else:
                break
        else:
            return sys.maxsize
    return width * height * max(frame_count, 1)


def _count_webp_pixels(content: bytes) -> int:
    if content[12:16] == b"VP8X":
        width, height = (int.from_bytes(content[start : start + 3], "little") + 1 for start in (24, 27))
        return width * height * max(content.count(b"ANMF"), 1)
    if content[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", content, 21)
        return ((bits & 0x3FFF) + 1) * ((bits >> 14 & 0x3FFF) + 1)
    width, height = struct.unpack_from("<HH", content, 26)
    return (width & 0x3FFF) * (height & 0x3FFF)


def _count_jxl_pixels(content: bytes) -> int:
    """Read the SizeHeader. TensorFlow decodes only one frame of a JPEG XL file."""
    offset = 0
    if not content.startswith(b"\xff\x0a"):
        for _ in range(_MAX_BLOCK_COUNT):
            box_bytes, box_type = struct.unpack_from(">I4s", content, offset)
            header_bytes = 16 if box_bytes == 1 else 8
            if box_type in (b"jxlc", b"jxlp"):
                offset += header_bytes + 4 * (box_type == b"jxlp")
                break
            offset += struct.unpack_from(">Q", content, offset + 8)[0] if box_bytes == 1 else box_bytes
        else:
            return sys.maxsize
    bits = int.from_bytes(content[offset + 2 : offset + 12], "little")

    def read_bits(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def read_dimension() -> int:
        return 8 * (read_bits(5) + 1) if is_small else read_bits((9, 13, 18, 30)[read_bits(2)]) + 1

    is_small = read_bits(1)
    height, ratio = read_dimension(), _JXL_ASPECT_RATIOS[read_bits(3)]
    return height * (int(height * ratio) if ratio else read_dimension())
