"""Signatures that take image files, and decode and resize them in the graph."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from whyserve.images.decoding import MAX_PIXELS, InvalidImageError, get_decode_lock, open_image
from whyserve.v1.dataset_pb2 import ImageHandling
from whyserve_server.classifier.config import IncompleteConfigError
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.feature_maps import find_bottlenecks
from whyserve_server.graph.inlined import InlinedGraph, collect_op_types, find_ancestors
from whyserve_server.graph.signature import InputSpec, Signature

DECODER_OP_TYPES = {
    "DecodeJpeg",
    "DecodeAndCropJpeg",
    "DecodePng",
    "DecodeImage",
    "DecodeBmp",
    "DecodeGif",
    "DecodeWebP",
    "DecodeJxl",
}
_PROBE_SIZES = ((300, 260), (270, 310))  # Larger than common crop sizes.


@dataclass(frozen=True)
class GraphDecoder:
    """`pixels` is the first tensor that holds a batch of decoded images of one size. `spec` describes it.

    `black` and `white` are the values of those colours in it, per channel in the model's order.
    """

    graph: InlinedGraph
    signature: Signature
    pixels: tf.Tensor
    spec: InputSpec
    black: np.ndarray
    white: np.ndarray
    is_bgr: bool

    def build_inputs(self, files: Sequence[bytes]) -> dict[str, np.ndarray]:
        """Return the signature's inputs for `files`."""
        return build_file_batch(self.signature, files)

    def generate_probe_files(self) -> list[bytes]:
        """Return one batch of JPEG files of asymmetric noise."""
        batch_size, height, width, _ = self.spec.shape or ()
        return generate_noise_files(batch_size or 4, height, width)

    def build_pixel_graph(self) -> InlinedGraph:
        """Return the model's graph with `pixels` as its input."""
        (alias,) = self.signature.inputs
        example = self.graph.run(
            self.pixels, self.graph.build_feeds(self.build_inputs(self.generate_probe_files()[:1]))
        )
        return self.graph.replace_input(alias, self.pixels, np.zeros_like(example))


@dataclass(frozen=True)
class GraphFileReader:
    """Decodes files with the model's graph, into the same form as `FileReader`."""

    decoder: GraphDecoder
    shape: tuple[int, int, int]
    max_pixels: int = MAX_PIXELS

    def read(self, content: bytes, handling: ImageHandling) -> np.ndarray:
        decoder = self.decoder
        try:
            with open_image(content, self.max_pixels) as image, get_decode_lock(image):
                if image.format == "GIF" and image.n_frames * image.width * image.height > self.max_pixels:  # type: ignore[attr-defined]
                    raise InvalidImageError(f"has more than {self.max_pixels:,} pixels in all its frames")
                try:
                    values = decoder.graph.run(
                        decoder.pixels, decoder.graph.build_feeds(decoder.build_inputs([content]))
                    )[0]
                except UnusableModel as error:
                    raise InvalidImageError(
                        f"is a {image.format} that the model's own decoder rejects"
                    ) from error
        except InvalidImageError as error:
            raise InvalidInput("BAD_IMAGE", f"The file {error}.") from error
        if values.shape != self.shape:
            raise InvalidInput(
                "WRONG_SHAPE",
                f"The file decodes to {list(values.shape)}, and the model does not resize it to "
                f"{list(self.shape)}. `[image] size` in whyserve.toml sets the size of its files.",
            )
        levels = (values - decoder.black) * (np.float32(255) / (decoder.white - decoder.black))
        return np.asarray(levels[..., ::-1] if decoder.is_bgr else levels, np.float32)


def generate_noise_files(count: int, height: int | None = None, width: int | None = None) -> list[bytes]:
    shape = (count, height or _PROBE_SIZES[0][1], width or _PROBE_SIZES[0][0], 3)
    noise = np.random.default_rng(0).random(shape) * np.linspace(50, 255, shape[2])[:, None]
    return [encode_jpeg(Image.fromarray(image.astype(np.uint8))) for image in noise]


def encode_jpeg(image: Image.Image, quality: int = 95, subsampling: int = -1) -> bytes:
    """Encode as JPEG, which every TensorFlow image decoder op accepts. The options are Pillow's."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=subsampling)
    return buffer.getvalue()


def find_graph_decoder(graph: InlinedGraph, signature: Signature) -> GraphDecoder | None:
    """Return None if the graph has no image decoder op."""
    if not collect_op_types(graph.ops) & DECODER_OP_TYPES:
        return None
    if len(signature.inputs) != 1:
        raise create_extra_inputs_error(signature, _find_file_input(graph))
    pixels, spec = _find_pixel_tensor(graph, signature)
    _, height, width, _ = spec.shape or ()

    def measure_colour(name: str) -> np.ndarray:
        file = encode_jpeg(Image.new("RGB", (width, height) if width and height else _PROBE_SIZES[0], name))
        values = graph.run(pixels, graph.build_feeds(build_file_batch(signature, [file])))[0]
        return values[len(values) // 2, values.shape[1] // 2].astype(np.float32)

    black, grey, white, red = map(measure_colour, ("black", "#808080", "white", "red"))
    if (black == white).any() or not np.allclose((grey - black) / (white - black), 0.5, atol=0.02):
        raise _create_unsupported_error(
            "it transforms each image's pixel values in a way that cannot be inverted for display"
        )
    redness = (red - black) / (white - black)
    return GraphDecoder(graph, signature, pixels, spec, black, white, bool(redness[-1] > redness[0] + 0.5))


def create_extra_inputs_error(signature: Signature, image_alias: str) -> IncompleteConfigError:
    return IncompleteConfigError(
        f"The model has the inputs {list(signature.inputs)}. All except the image need constant values.",
        "[feeds]",
        *(
            f'{alias} = "<value>"' if spec.dtype == object else f"{alias} = <value>"
            for alias, spec in signature.inputs.items()
            if alias != image_alias
        ),
    )


def _find_file_input(graph: InlinedGraph) -> str:
    """Return the alias of a string input that reaches the first image decoder, or "" if there is none."""
    decoder_ancestors = set(
        find_ancestors([next(op for op in graph.ops if collect_op_types([op]) & DECODER_OP_TYPES)])
    )
    aliases = (alias for alias, tensor in graph.inputs.items() if tensor.op in decoder_ancestors)
    return next((alias for alias in aliases if graph.inputs[alias].dtype == tf.string), "")


def _find_pixel_tensor(graph: InlinedGraph, signature: Signature) -> tuple[tf.Tensor, InputSpec]:
    """Return the first image batch whose size is independent of the file's, or else the first image batch."""
    candidates = []
    for tensor in find_bottlenecks(graph, graph.output):
        if graph.is_learned(tensor) or not (tensor.dtype.is_floating or tensor.dtype == tf.uint8):
            continue
        declared = tensor.shape[2:0:-1].as_list() if tensor.shape.rank == 4 else [None]
        with suppress(UnusableModel):
            sizes: Sequence[Any] = [tuple(declared)] * 2 if all(declared) else _PROBE_SIZES
            batches = (
                build_file_batch(signature, [encode_jpeg(Image.new("RGB", size))] * 2) for size in sizes
            )
            first_shape, second_shape = (
                graph.run(tensor, graph.build_feeds(batch)).shape for batch in batches
            )
            if len(first_shape) == 4 and first_shape[3] in (1, 3):
                batch_size = signature.fixed_batch_size or (None if first_shape[0] == 2 else 1)
                shape = (
                    (batch_size, *first_shape[1:])
                    if first_shape == second_shape
                    else (batch_size, None, None, first_shape[3])
                )
                candidates.append((tensor, InputSpec(np.dtype(tensor.dtype.as_numpy_dtype), shape)))
                if first_shape == second_shape:
                    return candidates[-1]
    if not candidates:
        raise _create_unsupported_error(
            "a plain JPEG file does not become a batch of [height, width, 1 or 3 channels]"
        )
    return candidates[0]


def build_file_batch(signature: Signature, files: Sequence[bytes]) -> dict[str, np.ndarray]:
    ((alias, spec),) = signature.inputs.items()
    if spec.shape == ():
        return {alias: np.array(files[0], object)}
    batch = np.resize(np.array(files, object), signature.fixed_batch_size or len(files))
    return {alias: batch.reshape(-1, *[1] * (len(spec.shape or (None,)) - 1))}


def _create_unsupported_error(cause: str) -> UnusableModel:
    return UnusableModel(
        "UNKNOWN_INPUT", f"The graph decodes image files, but {cause}. Name a signature that takes pixels."
    )
