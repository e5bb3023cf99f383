"""Converts image arrays and files to a model's input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image
from pydantic import ValidationError

from whyserve.v1 import dataset_pb2
from whyserve_explainers.batching import Rows
from whyserve_server.classifier.config import ImageConfig, IncompleteConfigError
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.signature import InputSpec
from whyserve_server.image.decoding import (
    GraphDecoder,
    GraphFileReader,
    create_extra_inputs_error,
    encode_jpeg,
)
from whyserve_server.image.files import FileReader
from whyserve_server.image.probes import has_rescaling
from whyserve_server.image.processor import ImageProcessor

_DEFAULT_SIZE = 224  # For files, if the model accepts any size. Most pretrained backbones use it.
_VALUES_PER_BATCH = 800_000  # Five 224 x 224 photos. Hidden layers are many times larger than the input.
_FILE_KEYS = {"resize", "antialias", "center_crop", "exif_turn", "transparency", "bit_depth"}
_COMMON_RANGES = ((0, 1), (0, 255), (-1, 1), (1, 0), (255, 0))  # The last two swap black and white.


@dataclass(frozen=True, eq=False)
class ImageClassifier(Classifier):
    """If `decoder` is set, the signature takes image files, and `graph` starts at the decoded pixels."""

    decoder: GraphDecoder | None
    processor: ImageProcessor | None = field(default=None, kw_only=True)

    @cached_property
    def has_rescaling(self) -> bool:
        return self.graph is not None and has_rescaling(self.graph)

    @property
    def has_remote_decoder(self) -> bool:
        """Whether the signature takes image files, and only TF-Serving has the graph that decodes them."""
        return self.graph is None and any(spec.dtype == object for spec in self.signature.inputs.values())


@dataclass(frozen=True)
class ImagePreprocessor:
    """Converts uploaded images to pixels [rows, height, width, channels], and pixels to model inputs.

    Pixels are RGB from 0 to 255: uint8 from arrays, or float32 from `file_reader`. Float arrays already hold
    input values. `black` and `white` are the input values of those colours, per channel in the model's order.
    """

    alias: str
    spec: InputSpec
    shape: tuple[int, int, int]
    channels_first: bool
    config: ImageConfig
    black: np.ndarray
    white: np.ndarray
    file_reader: FileReader | GraphFileReader | None = None
    decoder: GraphDecoder | None = None
    processor: ImageProcessor | None = None
    explicit_config: ImageConfig = field(default_factory=ImageConfig)
    """`config` without the keys that `processor` supplied."""
    allows_missing_predictions = False

    @property
    def fixed_batch_size(self) -> int | None:
        return (self.spec.shape or (None,))[0]

    @property
    def takes_files(self) -> bool:
        return self.decoder is not None

    def is_input_error(self, error: UnusableModel) -> bool:
        return False

    def plan_batches(
        self, examples: Rows, row_indices: np.ndarray, max_size: int | None = None
    ) -> Iterator[np.ndarray]:
        row_count = len(row_indices)
        size = self.fixed_batch_size or max_size or max(1, _VALUES_PER_BATCH // math.prod(self.shape))
        sections = math.ceil(row_count / size) if max_size else range(size, row_count, size)
        return iter(np.array_split(np.arange(row_count), sections) if row_count else ())

    def with_file_reader(self, max_pixels: int) -> Self:
        if self.decoder:
            return replace(self, file_reader=GraphFileReader(self.decoder, self.shape, max_pixels))
        geometry = (
            self.processor.select_geometry(self.explicit_config, self.shape[:2]) if self.processor else None
        )
        return replace(self, file_reader=FileReader(self.shape, self.config, max_pixels, geometry))

    def generate_alternatives(self) -> Iterator[tuple[str, Self]]:
        for pixel_range in () if self.decoder else _COMMON_RANGES:
            black, white = (np.full_like(self.black, value) for value in pixel_range)
            description = f"a wrong pixel range. With `pixels = {list(pixel_range)}` and no `mean` or `std`"
            yield description, replace(self, black=black, white=white)

    def check_shape(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        height, width, channels = self.shape
        allowed = [self.shape, self._input_shape, (math.prod(self.shape),) if channels == 1 else None]
        if channels == 1:
            allowed += [(height, width), (1, height, width)]
        if shape not in allowed:
            raise InvalidInput(
                "WRONG_SHAPE",
                f"The images have shape {list(shape)}, but the model expects {list(self.shape)} "
                "(height, width, channels). Arrays are not resized; image files are.",
            )
        if dtype.kind == "f" and self.spec.dtype.kind != "f":
            raise InvalidInput(
                "WRONG_RANGE", "The images are floats, but the model expects integers from 0 to 255."
            )

    def check_range(
        self, dtype: np.dtype, min_value: float, max_value: float, *, is_single_image: bool = False
    ) -> None:
        """Reject values that are clearly in another range. A single image may have no dark pixels."""
        received = f"The images' values range from {min_value:.4g} to {max_value:.4g}"
        if dtype.kind != "f":
            if max_value == 1:
                raise InvalidInput("WRONG_RANGE", f"{received}, but 8-bit pixels must range from 0 to 255.")
            return
        low, high = float(min(*self.black, *self.white)), float(max(*self.black, *self.white))
        span = high - low
        # A quarter of the span allows for overshoot. Values within 3 of 0 were scaled or standardised.
        too_wide = min_value < low - span / 4 or max_value > high + span / 4
        too_narrow = span > 20 and min_value < max_value and max(-min_value, max_value) <= 3
        never_dark = not is_single_image and low <= -span / 4 and min_value >= 0
        if too_wide or too_narrow or never_dark:
            raise InvalidInput(
                "WRONG_RANGE",
                f"{received}, but the model expects {low:.4g} to {high:.4g}. Floats are fed unchanged: "
                "scale them, or send 8-bit pixels.",
            )

    def to_pixels(
        self, raw: np.ndarray | list[bytes], handling: dataset_pb2.ImageHandling | None = None
    ) -> np.ndarray:
        """Return [rows, height, width, channels]. The preprocessing of files is counted in `handling`."""
        if isinstance(raw, list):
            assert self.file_reader is not None
            counts = dataset_pb2.ImageHandling() if handling is None else handling
            return np.stack([self.file_reader.read(content, counts) for content in raw])
        if self.channels_first and raw.shape[1:] == self._input_shape:
            return raw.transpose(0, 2, 3, 1)
        return raw.reshape(-1, *self.shape)

    def build_inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        values = pixels
        if self._are_levels(pixels):
            ordered = pixels[..., ::-1] if self.config.channels == "bgr" else pixels
            steps = np.float32(255) / (self.white - self.black)
            values = np.divide(ordered, steps if np.ptp(steps) else steps[0], dtype=np.float32)
            if self.black.any():
                values += self.black
        values = values.transpose(0, 3, 1, 2) if self.channels_first else values
        if self.spec.dtype.kind != "f":  # Bicubic and Lanczos overshoot, and 256 must not wrap to 0.
            values = values.clip(min(*self.black, *self.white), max(*self.black, *self.white)).round()
        return {self.alias: values.reshape(-1, *self._input_shape).astype(self.spec.dtype, copy=False)}

    def build_file_inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray] | None:
        if self.decoder is None:
            return None
        levels = (self.to_unit_range(pixels[:1])[0].clip(0, 1) * 255).astype(np.uint8)
        return self.decoder.build_inputs([encode_jpeg(Image.fromarray(levels.squeeze()))])

    def sum_channels(self, relevance: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        if self.channels_first:
            return relevance.reshape(-1, channels, height, width).sum(1)
        return relevance.reshape(-1, *self.shape).sum(3)

    def to_unit_range(self, pixels: np.ndarray) -> np.ndarray:
        """Convert pixels to float32 RGB, from 0 for black to 1 for white."""
        if self._are_levels(pixels):
            return np.divide(pixels, np.float32(255), dtype=np.float32)
        fractions = (pixels - self.black) / (self.white - self.black)
        return fractions[..., ::-1] if self.config.channels == "bgr" else fractions

    def _are_levels(self, pixels: np.ndarray) -> bool:
        return pixels.dtype.kind != "f" or self.file_reader is not None

    @property
    def _input_shape(self) -> tuple[int, ...]:
        height, width, channels = self.shape
        rank = len(self.spec.shape or ()) - 1
        if rank < 3:
            return (height * width * channels,) if rank == 1 else (height, width)
        return (channels, height, width) if self.channels_first else self.shape


def create_image_preprocessor(
    model: ImageClassifier,
    settings: dataset_pb2.ImageSettings | None = None,
    data_shape: tuple[int, ...] | None = None,
) -> ImagePreprocessor:
    """`settings` override the model's `[image]` keys. `data_shape`, of one image, sets any free size."""
    if len(model.signature.inputs) != 1:
        ranks = {alias: len(spec.shape or ()) for alias, spec in model.signature.inputs.items()}
        raise create_extra_inputs_error(model.signature, max(ranks, key=ranks.__getitem__))
    ((alias, spec),) = model.signature.inputs.items()
    config = _merge_settings(model.config.image, settings)
    if model.decoder:
        return _create_decoder_preprocessor(alias, model.decoder, config, data_shape)
    explicit_config, processor = config, model.processor
    if processor:
        config = processor.apply_defaults(
            config, graph_rescales=spec.dtype.kind != "f" or model.has_rescaling
        )
        data_shape = data_shape or (processor.geometry.output_size if processor.geometry else None)
    shape, channels_first = _infer_image_shape(spec, config.size or data_shape)
    pixel_range = config.pixels
    if pixel_range is None:
        if spec.dtype.kind == "f" and not model.has_rescaling:
            raise IncompleteConfigError(
                f"The graph of `{model.name}` does not show its input range. "
                + (
                    processor.unsupported_reason
                    if processor
                    else "For a transformers export, add its preprocessor_config.json."
                )
                + " Otherwise pass `pixels`, and any `mean` and `std` used in training, with the request "
                "(--pixels 0,1 --mean ... --std ...), or set them in the config.",
                "[image]",
                "pixels = [0, 1]  # or [0, 255], or [-1, 1]",
                "# mean = [0.485, 0.456, 0.406]  # if training normalized the pixels; these are ImageNet's",
                "# std = [0.229, 0.224, 0.225]",
            )
        pixel_range = (0, 255)
    mean, std = (np.array(values, np.float32) for values in (config.mean or [0], config.std or [1]))
    if (
        pixel_range[0] == pixel_range[1]
        or not np.isfinite([*pixel_range, *mean, *std]).all()
        or not {len(mean), len(std)} <= {1, shape[2]}
    ):
        raise InvalidInput(
            "BAD_IMAGE_SETTINGS",
            f"`pixels` must be two different numbers, and `mean` and `std` must have 1 or {shape[2]} "
            f"finite values; got pixels={list(pixel_range)}, mean={config.mean}, std={config.std}.",
        )
    black, white = ((np.full(shape[2], value, np.float32) - mean) / std for value in pixel_range)
    return ImagePreprocessor(
        alias,
        spec,
        shape,
        channels_first,
        config,
        black,
        white,
        processor=processor,
        explicit_config=explicit_config,
    )


def _create_decoder_preprocessor(
    alias: str, decoder: GraphDecoder, requested: ImageConfig, data_shape: tuple[int, ...] | None
) -> ImagePreprocessor:
    """The measured input range overrides the `[image]` keys."""
    if unused_keys := sorted(_FILE_KEYS & requested.model_dump(exclude_defaults=True).keys()):
        raise InvalidInput(
            "BAD_IMAGE_SETTINGS",
            f"The model decodes and resizes files itself, so `{unused_keys[0]}` cannot apply.",
        )
    shape, _ = _infer_image_shape(decoder.spec, requested.size or data_shape)
    config = ImageConfig(channels="bgr" if decoder.is_bgr else "rgb")
    return ImagePreprocessor(
        alias, decoder.spec, shape, False, config, decoder.black, decoder.white, decoder=decoder
    )


def _merge_settings(config: ImageConfig, settings: dataset_pb2.ImageSettings | None) -> ImageConfig:
    fields = settings.ListFields() if settings else []
    overrides = {key.name: value if np.isscalar(value) else list(value) for key, value in fields}
    try:
        return (
            ImageConfig.model_validate(config.model_dump(exclude_unset=True) | overrides)
            if overrides
            else config
        )
    except ValidationError as error:
        detail = error.errors()[0]
        raise InvalidInput("BAD_IMAGE_SETTINGS", f"`{detail['loc'][0]}`: {detail['msg']}.") from error


def _infer_image_shape(
    spec: InputSpec, data_shape: tuple[int, ...] | None
) -> tuple[tuple[int, int, int], bool]:
    """Return (height, width, channels), and whether the model's input is channels-first."""
    sizes, data_sizes = list((spec.shape or ())[1:]), list(data_shape or ())
    if len(sizes) == 1 and sizes[0]:
        if len(data_sizes) > 1 and math.prod(data_sizes) == sizes[0] and [*data_sizes, 1][2] in (1, 3, 4):
            return (data_sizes[0], data_sizes[1], [*data_sizes, 1][2]), False
        for channels in (1, 3):
            if (side := math.isqrt(sizes[0] // channels)) ** 2 * channels == sizes[0]:
                return (side, side, channels), False
        raise InvalidInput(
            "WRONG_SHAPE",
            f"The model takes {sizes[0]} flattened values. Send [height, width] arrays of that size.",
        )
    sizes = [*sizes, 1] if len(sizes) == 2 else sizes
    channels_first = len(sizes) == 3 and sizes[0] in (1, 3) and sizes[2] not in (1, 3, 4)
    if channels_first:
        sizes = [*sizes[1:], sizes[0]]
        data_sizes = data_sizes[1:] if len(data_sizes) == 3 and data_sizes[0] == sizes[2] else data_sizes
    if len(sizes) != 3 or sizes[2] not in (1, 3, 4):
        raise UnusableModel(
            "UNSUPPORTED_MODEL", f"Its input of shape {spec.shape} is not a grey or colour image."
        )
    default_sizes = data_sizes if len(data_sizes) > 1 else [_DEFAULT_SIZE, _DEFAULT_SIZE]
    return (sizes[0] or default_sizes[0], sizes[1] or default_sizes[1], sizes[2]), channels_first
