"""Inputs for a signature that takes image files, if only TF-Serving has the graph that decodes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from whyserve.images.decoding import InvalidImageError, open_image
from whyserve.v1 import dataset_pb2
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.errors import InvalidInput
from whyserve_server.graph.signature import InputSpec, Signature
from whyserve_server.image.decoding import build_file_batch, encode_jpeg
from whyserve_server.image.preprocessing import ImagePreprocessor

_MAX_SIZE = 1024  # Of the longer side. Bounds the cost of encoding and sending each occluded copy.
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")


@dataclass(frozen=True, kw_only=True)
class JpegPreprocessor(ImagePreprocessor):
    """Encodes each row of pixels as a JPEG file, and leaves resizing and scaling to the model."""

    signature: Signature

    def build_inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        levels = pixels.clip(0, 255).round().astype(np.uint8)
        images = map(Image.fromarray, levels[..., 0] if self.shape[2] == 1 else levels)
        return build_file_batch(
            self.signature, [encode_jpeg(image, quality=100, subsampling=0) for image in images]
        )


def create_jpeg_preprocessor(
    signature: Signature, settings: dataset_pb2.ImageSettings, image: bytes | Sequence[int], max_pixels: int
) -> JpegPreprocessor:
    """`image` is a file, or an array's shape. Only a file is downscaled."""
    if fields := settings.ListFields():
        raise InvalidInput(
            "BAD_IMAGE_SETTINGS",
            f"The model decodes and resizes files itself, so `{fields[0][0].name}` cannot apply.",
        )
    shape = _read_file_shape(image, max_pixels) if isinstance(image, bytes) else (*image, 1)[:3]
    if len(shape) != 3 or shape[2] not in (1, 3) or max(shape) > _MAX_SIZE:
        raise InvalidInput(
            "WRONG_SHAPE",
            f"The model takes files, so an array must be [height, width] or [height, width, 1 or 3], with at "
            f"most {_MAX_SIZE} pixels a side; got {list(image)}.",
        )
    ((alias, spec),) = signature.inputs.items()
    batch_size = 1 if spec.shape == () else signature.fixed_batch_size
    return JpegPreprocessor(
        alias,
        InputSpec(np.dtype(np.uint8), (batch_size, *shape)),
        shape,
        False,
        ImageConfig(antialias=True),
        np.zeros(shape[2], np.float32),
        np.full(shape[2], 255, np.float32),
        signature=signature,
    )


def _read_file_shape(content: bytes, max_pixels: int) -> tuple[int, int, int]:
    try:
        with open_image(content, max_pixels) as image:
            scale = min(1, _MAX_SIZE / max(image.size))
            width, height = (max(1, round(size * scale)) for size in image.size)
            return height, width, 1 if image.mode in _GREY_MODES else 3
    except InvalidImageError as error:
        raise InvalidInput("BAD_IMAGE", f"The file {error}.") from error
