"""Reproduces the transformers image processor that preprocessor_config.json describes."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from whyserve.images.decoding import InvalidImageError
from whyserve_server.classifier.config import ImageConfig, IncompleteConfigError
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.image import torchvision_resize

_GEOMETRY_KEYS = {"resize", "antialias", "center_crop"}
RESIZE_METHODS = ("nearest", "lanczos3", "bilinear", "bicubic", "area")  # Indexed by Pillow's `resample`.
_CONVNEXT_MIN_UNCROPPED_SIZE = 384

_CLIP_DEFAULTS = {
    "resample": 3,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEIT_DEFAULTS = {"size": 256, "resample": 3, "do_center_crop": True}
_MOBILENET_DEFAULTS = {"size": 256, "do_center_crop": True}
# Each supported processor class, with the defaults in which it differs from `_ProcessorConfig`.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {},
    "deit": _DEIT_DEFAULTS,
    "beit": _DEIT_DEFAULTS,
    "siglip": {"resample": 3},
    "segformer": {"size": 512, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
    "convnext": {"size": 384},
    "clip": _CLIP_DEFAULTS,
    "bit": _CLIP_DEFAULTS,
    "mobilenetv1": _MOBILENET_DEFAULTS,
    "mobilenetv2": _MOBILENET_DEFAULTS,
    "mobilevit": {"do_center_crop": True, "crop_size": 256, "do_flip_channel_order": True},
    "whyserve": {"do_center_crop": True, "do_normalize": False},  # What `ResizeAndCrop.to_settings` writes.
}
# These classes read an integer `size` as the shortest edge; the others as a square.
_SHORTEST_EDGE_CLASSES = {"convnext", "clip", "bit", "mobilenetv1", "mobilenetv2", "mobilevit"}
_CLASS_BY_MODEL_TYPE = {
    **dict.fromkeys(("resnet", "regnet", "cvt", "convnextv2"), "convnext"),
    **dict.fromkeys(("swin", "swinv2", "swiftformer"), "vit"),
    "data2vec-vision": "beit",
}

type _Size = PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None]


class _ProcessorConfig(BaseModel):
    do_resize: bool = True
    size: _Size = 224
    resample: Annotated[int, Field(ge=0, lt=len(RESIZE_METHODS))] = 2
    do_center_crop: bool = False
    crop_size: _Size = 224
    crop_pct: Annotated[float, Field(gt=0, le=1)] = 224 / 256
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] = 0.5
    image_std: PositiveFloat | list[PositiveFloat] = 0.5
    do_flip_channel_order: bool = False
    rounds_crop_offset: bool = False
    resizes_as_torchvision: bool = False


@dataclass(frozen=True)
class ResizeAndCrop:
    """`resize_size` is the shortest edge or (height, width). A step whose size is None is skipped.

    With `rounds_crop_offset`, a half-pixel offset is rounded to even, as torchvision does, and not down.
    """

    resize_size: int | tuple[int, int] | None
    crop_size: tuple[int, int] | None
    resample: int
    rounds_crop_offset: bool = False
    resizes_as_torchvision: bool = False

    @property
    def output_size(self) -> tuple[int, int] | None:
        """(height, width), or None if it depends on the image."""
        return self.crop_size or (self.resize_size if isinstance(self.resize_size, tuple) else None)

    def get_resized_size(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(edge := self.resize_size, int):
            return edge or (height, width)
        return (int(edge * height / width), edge) if width <= height else (edge, int(edge * width / height))

    def get_nearest_keys(self) -> dict[str, Any]:
        """Return the `[image]` keys that approximate these steps."""
        crop_fraction = 0.0
        if self.crop_size:
            crop_fraction = min(1.0, min(self.crop_size) / int(np.min(self.resize_size or self.crop_size)))
        return {"resize": RESIZE_METHODS[self.resample], "antialias": True, "center_crop": crop_fraction}

    def to_settings(self) -> dict[str, Any]:
        """Return a preprocessor_config.json that describes these steps. Both sizes must be set."""
        size = self.resize_size
        return {
            "image_processor_type": "WhyserveImageProcessor",
            "size": {"shortest_edge": size} if isinstance(size, int) else size,
            "crop_size": self.crop_size,
            "resample": self.resample,
            "rounds_crop_offset": self.rounds_crop_offset,
            "resizes_as_torchvision": self.resizes_as_torchvision,
        }

    def transform_pixels(self, pixels: np.ndarray, max_pixels: int) -> np.ndarray:
        """Resize and crop [height, width, channels] levels, which are rounded to 8 bits."""
        height, width = self.get_resized_size(*pixels.shape[:2])
        if height * width > max_pixels:
            raise InvalidImageError(
                f"would be resized to {width} x {height}; the maximum is {max_pixels:,} pixels"
            )
        pixels = pixels if pixels.dtype == np.uint8 else pixels.round().astype(np.uint8)
        if self.resizes_as_torchvision and self.resample in torchvision_resize.FILTERS:
            pixels = torchvision_resize.resize_levels(pixels, height, width, self.resample)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image = image.resize((width, height), self.resample)
        crop_height, crop_width = self.crop_size or (height, width)
        round_offset = round if self.rounds_crop_offset else math.floor
        top, left = round_offset((height - crop_height) / 2), round_offset((width - crop_width) / 2)
        return np.atleast_3d(
            np.asarray(image.crop((left, top, left + crop_width, top + crop_height)), np.float32)
        )


@dataclass(frozen=True)
class ImageProcessor:
    """`value_keys` are `[image]` keys. It or `geometry` is None for the reason in `unsupported_reason`."""

    value_keys: dict[str, Any] | None
    geometry: ResizeAndCrop | None
    unsupported_reason: str = ""

    def apply_defaults(self, config: ImageConfig, *, graph_rescales: bool) -> ImageConfig:
        """Fill in the keys that `config` leaves unset."""
        defaults = self.geometry.get_nearest_keys() if self.geometry else {}
        if self.value_keys and not graph_rescales:
            # Its mean and std apply to its own range only, so `pixels = [-1, 1]` replaces all three.
            is_same_range = config.pixels in (None, self.value_keys["pixels"])
            defaults |= self.value_keys if is_same_range else {"channels": self.value_keys["channels"]}
        return ImageConfig.model_validate(defaults | config.model_dump(exclude_unset=True))

    def select_geometry(self, explicit_config: ImageConfig, size: tuple[int, int]) -> ResizeAndCrop | None:
        """Return the steps that produce the model's input `size`, or None if `[image]` keys replace them."""
        if explicit_config.model_fields_set & _GEOMETRY_KEYS:
            return None
        reason = self.unsupported_reason
        if self.geometry:
            if self.geometry.output_size == size:
                return self.geometry
            if explicit_config.size:
                return None
            output_size = self.geometry.output_size or "a size that depends on the image"
            reason = (
                f"preprocessor_config.json resizes images to {output_size}, but the input size is {size}."
            )
        raise IncompleteConfigError(
            f"{reason} State how image files are resized.",
            "[image]",
            'resize = "<bilinear or bicubic>"',
            "antialias = true",
            "center_crop = <crop size / resized size, or 0 for no crop>",
        )


def read_image_processor(saved: TransformersFiles) -> ImageProcessor | None:
    """Return None if the model has no preprocessor_config.json."""
    if not (settings := saved.preprocessor):
        return None
    model_type = str(saved.settings.get("model_type", ""))
    class_name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    family = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast)?$", "", str(class_name or "")).lower()
    family = family or _CLASS_BY_MODEL_TYPE.get(model_type, model_type.replace("_", ""))
    if family not in _CLASS_DEFAULTS:
        reason = (
            f"The image processor `{class_name or model_type}` of preprocessor_config.json is not supported."
            if family
            else "preprocessor_config.json has no `image_processor_type`, nor config.json a `model_type`."
        )
        return ImageProcessor(None, None, reason)
    try:
        config = _ProcessorConfig.model_validate(_CLASS_DEFAULTS[family] | settings)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = f"preprocessor_config.json has {detail['loc'][0]} = {detail['input']!r}: {detail['msg']}."
        return ImageProcessor(None, None, reason)
    value_keys = _get_value_keys(config, family)
    try:
        return ImageProcessor(value_keys, _read_geometry(config, family))
    except ValueError as error:
        return ImageProcessor(value_keys, None, f"preprocessor_config.json has {error}.")


def _get_value_keys(config: _ProcessorConfig, family: str) -> dict[str, Any]:
    """Like transformers, ignore a key that the processor class does not implement."""
    is_mobilevit = family == "mobilevit"
    keys: dict[str, Any] = {
        "pixels": (0, round(255 * config.rescale_factor, 6) if config.do_rescale else 255),
        "channels": "bgr" if is_mobilevit and config.do_flip_channel_order else "rgb",
    }
    if config.do_normalize and not is_mobilevit:
        keys |= {"mean": np.ravel(config.image_mean).tolist(), "std": np.ravel(config.image_std).tolist()}
    return keys


def _read_geometry(config: _ProcessorConfig, family: str) -> ResizeAndCrop:
    size = _parse_size(config.size, is_edge=family in _SHORTEST_EDGE_CLASSES) if config.do_resize else None
    if family == "convnext" and isinstance(size, int):
        if size >= _CONVNEXT_MIN_UNCROPPED_SIZE:
            return ResizeAndCrop((size, size), None, config.resample)
        return ResizeAndCrop(int(size / config.crop_pct), (size, size), config.resample)
    if not (config.do_center_crop and "do_center_crop" in _CLASS_DEFAULTS[family]):
        return ResizeAndCrop(size, None, config.resample)
    if isinstance(crop_size := _parse_size(config.crop_size, is_edge=False), int):
        raise ValueError(f"the unsupported crop_size {config.crop_size}")
    return ResizeAndCrop(
        size, crop_size, config.resample, config.rounds_crop_offset, config.resizes_as_torchvision
    )


def _parse_size(size: _Size, *, is_edge: bool) -> int | tuple[int, int]:
    if not isinstance(size, dict):
        return (size, size) if isinstance(size, int) and not is_edge else size
    lengths = {key: length for key, length in size.items() if length}
    if lengths.keys() == {"height", "width"}:
        return lengths["height"], lengths["width"]
    if lengths.keys() == {"shortest_edge"}:
        return lengths["shortest_edge"]
    raise ValueError(f"the unsupported size {lengths}")
