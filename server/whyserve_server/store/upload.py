"""Validates an upload as it arrives, and collects the metadata for its manifest."""

import math

import numpy as np

from whyserve.images.decoding import InvalidImageError, open_image
from whyserve.images.identity import DTYPES
from whyserve.v1 import dataset_pb2
from whyserve_server.errors import InvalidInput

# Far above any data set that is audited. They bound the memory that a header and its names can claim.
MAX_IMAGES = 10_000_000
MAX_CLASS_NAMES = 100_000
_MAX_NAME_LENGTH = 1000
_MAX_TOTAL_NAME_LENGTH = 200_000_000


def compute_image_bytes(layout: dataset_pb2.ArrayLayout, max_image_pixels: int) -> int:
    """Validate `layout`, and return the size of one image in bytes."""
    shape = list(layout.shape[:4])
    if layout.type not in DTYPES or not 1 <= len(shape) <= 3 or min(shape) < 1:
        raise _create_data_error(
            f"`layout` needs a pixel type and 1 to 3 dimensions above 0; "
            f"got type {layout.type}, shape {shape}."
        )
    if math.prod(shape) > 3 * max_image_pixels or math.prod(sorted(shape)[-2:]) > max_image_pixels:
        raise InvalidInput(
            "IMAGE_TOO_LARGE", f"An image of shape {shape} is over {max_image_pixels:,} pixels."
        )
    return math.prod(shape) * DTYPES[layout.type].itemsize


class Upload:
    def __init__(self, header: dataset_pb2.DatasetHeader, max_image_pixels: int, max_text_chars: int) -> None:
        if not 0 < header.image_count <= MAX_IMAGES:
            raise _create_data_error(
                f"An upload starts with a header whose `image_count` is from 1 to {MAX_IMAGES:,}; "
                f"got {header.image_count:,}."
            )
        if not 0 <= header.holdout_count < header.image_count:
            raise _create_data_error(
                f"`holdout_count` must be from 0 to {header.image_count - 1}; got {header.holdout_count}."
            )
        names = header.class_names
        if (
            len(header.name) > 200
            or len(names) > MAX_CLASS_NAMES
            or any(len(n) > _MAX_NAME_LENGTH for n in names)
        ):
            raise _create_data_error(
                f"`name` may have 200 characters, and `class_names` {MAX_CLASS_NAMES:,} entries of "
                f"{_MAX_NAME_LENGTH:,} characters; got {len(header.name):,} characters, and {len(names):,} "
                f"entries of up to {max(map(len, names), default=0):,}."
            )
        if header.holds_texts and header.HasField("layout"):
            raise _create_data_error("`layout` must be unset if `holds_texts` is set.")
        self.header = header
        self._max_image_pixels, self._max_text_chars = max_image_pixels, max_text_chars
        self.image_bytes = (
            compute_image_bytes(header.layout, max_image_pixels) if header.HasField("layout") else 0
        )
        self.labels = np.full(header.image_count, -1, np.int32)
        self.file_names: list[str] = []
        self.file_sizes: list[int] = []
        self.min_value, self.max_value = math.inf, -math.inf
        self._received = self._name_characters = 0

    def accept_chunk(self, chunk: dataset_pb2.ImageChunk) -> bytes:
        """Validate `chunk`, and return the bytes to store."""
        content = chunk.pixels
        holds_texts = self.header.holds_texts
        if (content or chunk.files) if holds_texts else chunk.texts:
            raise _create_data_error("Chunks must hold `texts` if and only if the header sets `holds_texts`.")
        if holds_texts:
            count, content = len(chunk.texts), b"".join(map(self._accept_text, chunk.texts))
        elif self.image_bytes and not chunk.files:
            count = self._accept_pixels(content)
        elif not self.image_bytes and not content:
            count, content = len(chunk.files), b"".join(map(self._accept_file, chunk.files))
        else:
            raise _create_data_error(
                "Chunks must hold `pixels` if the header has a layout, and otherwise `files`."
            )
        if not count:
            raise _create_data_error(
                "After the header, every message must hold a chunk with at least one image or text."
            )
        start, self._received = self._received, self._received + count
        if self._received > self.header.image_count:
            raise _create_data_error(
                f"`image_count` is {self.header.image_count}, but got at least {self._received} rows."
            )
        if chunk.labels:
            if len(chunk.labels) != count:
                raise _create_data_error(f"A chunk has {count} images and {len(chunk.labels)} labels.")
            self.labels[start : self._received] = chunk.labels[:]
        return content

    def check_complete(self) -> None:
        if self._received < self.header.image_count:
            raise _create_data_error(
                f"`image_count` is {self.header.image_count}, but got only {self._received} rows."
            )
        if self.labels.min() < -1 or 0 < len(self.header.class_names) <= self.labels.max():
            raise _create_data_error(
                "Labels must be -1 or more, and index `class_names` "
                f"({len(self.header.class_names)} entries) if it is set; "
                f"got {self.labels.min()} to {self.labels.max()}."
            )

    def _accept_pixels(self, content: bytes) -> int:
        if len(content) % self.image_bytes:
            raise _create_data_error(
                f"A chunk of {len(content)} bytes is not a multiple of the image size, "
                f"{self.image_bytes} bytes."
            )
        values = np.frombuffer(content, DTYPES[self.header.layout.type])
        is_known = values.dtype == np.uint8 and (self.min_value, self.max_value) == (0, 255)
        if values.size and not is_known:
            min_value, max_value = float(values.min()), float(values.max())
            if not math.isfinite(min_value + max_value):
                raise _create_data_error("The images hold values that are not finite (NaN or infinity).")
            self.min_value, self.max_value = min(self.min_value, min_value), max(self.max_value, max_value)
        return len(content) // self.image_bytes

    def _accept_text(self, text: str) -> bytes:
        number = len(self.file_sizes) + 1
        if not text.strip():
            raise _create_data_error(f"Text {number:,} is empty.")
        if len(text) > self._max_text_chars:
            raise InvalidInput(
                "TEXT_TOO_LONG",
                f"Text {number:,} has {len(text):,} characters, and the limit is {self._max_text_chars:,}.",
            )
        self.file_sizes.append(len(content := text.encode()))
        return content

    def _accept_file(self, file: dataset_pb2.ImageFile) -> bytes:
        content = file.content
        self._name_characters += len(file.name)
        if len(file.name) > _MAX_NAME_LENGTH or self._name_characters > _MAX_TOTAL_NAME_LENGTH:
            raise _create_data_error(
                f"File names may have {_MAX_NAME_LENGTH:,} characters each and {_MAX_TOTAL_NAME_LENGTH:,} in "
                f"total; got {len(file.name):,} and {self._name_characters:,}."
            )
        try:
            open_image(content, self._max_image_pixels)
        except InvalidImageError as error:
            raise InvalidInput("BAD_IMAGE", f"The file `{file.name}` {error}.") from error
        self.file_names.append(file.name)
        self.file_sizes.append(len(content))
        return content


def _create_data_error(message: str) -> InvalidInput:
    return InvalidInput("BAD_DATA", message)
