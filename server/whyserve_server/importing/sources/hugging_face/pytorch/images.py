"""A transformers or timm image classifier with its processor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageOps

from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.importing.sources.hugging_face.pytorch.export import Pipeline
from whyserve_server.importing.sources.hugging_face.pytorch.loading import LOAD_OPTIONS, load_classifier


@dataclass
class ImagePipeline(Pipeline):
    """`transform` maps an image to [channels, height, width]."""

    transform: Callable[[Image.Image], torch.Tensor]
    channel_count: int
    calibration_paths: list[str]
    applies_exif = True  # As `transformers.image_utils.load_image` and `datasets` do.

    def preprocess(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        return self._transform_images([self._load_image(path) for path in rows])

    def create_example(self) -> tuple[dict[str, torch.Tensor], tuple[int, ...]]:
        return self._transform_images([Image.new("RGB", (320, 320))] * 2), (0,)

    def export_preprocessing(self, output_directory: Path) -> dict[str, Any]:
        path = output_directory / "calibration.npy"
        np.save(path, self.preprocess(self.calibration_paths)["pixel_values"].numpy())
        return {"calibration_path": str(path), "applies_exif": self.applies_exif}

    def _load_image(self, path: str) -> Image.Image:
        try:
            with Image.open(path) as image:
                return (ImageOps.exif_transpose(image) if self.applies_exif else image).convert("RGB")
        except OSError as error:
            raise InvalidInput("BAD_IMAGE", f"{path} cannot be read: {error}.") from error

    def _transform_images(self, images: list[Image.Image]) -> dict[str, torch.Tensor]:
        if self.channel_count not in (1, 3):
            raise UnusableModel(
                "UNSUPPORTED_SOURCE", f"The model must take 1 or 3 channels; it takes {self.channel_count}."
            )
        values = [
            self.transform(image.convert("L") if self.channel_count == 1 else image) for image in images
        ]
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise UnusableModel(
                "UNSUPPORTED_SOURCE",
                f"The image processor must give one size for all images; got {sorted(shapes)[:2]}.",
            )
        return {"pixel_values": torch.stack(values).float()}


class TimmPipeline(ImagePipeline):
    applies_exif = False

    def compute_logits(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(inputs["pixel_values"])


def load_image_pipeline(directory: Path, calibration_paths: list[str]) -> ImagePipeline:
    timm.layers.set_fused_attn(False)
    model, classes, is_multi_label, notes = load_classifier(directory)
    timm_config = getattr(model.config, "pretrained_cfg", None)  # Of a timm model inside transformers.
    if not (timm_config or any(directory.glob("*processor_config.json"))):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            "The checkpoint has no preprocessor_config.json. Add the processor used in training, with "
            "`image_processor.save_pretrained(DIRECTORY)`.",
        )
    processor = transformers.AutoImageProcessor.from_pretrained(directory, **LOAD_OPTIONS)
    return ImagePipeline(
        model,
        classes,
        is_multi_label,
        notes,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        timm_config.get("input_size", [3])[0] if timm_config else getattr(model.config, "num_channels", 3),
        calibration_paths,
    )


def load_timm_pipeline(directory: Path, calibration_paths: list[str]) -> TimmPipeline:
    timm.layers.set_fused_attn(False)
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    if not model.num_classes:
        raise UnusableModel(
            "NOT_A_CLASSIFIER", "The checkpoint is a backbone with no classification head: num_classes is 0."
        )
    data_config = timm.data.resolve_model_data_config(model)
    classes, notes = _read_timm_classes(model)
    transform = timm.data.create_transform(**data_config)
    return TimmPipeline(
        model, classes, False, notes, transform, data_config["input_size"][0], calibration_paths
    )


def _read_timm_classes(model: Any) -> tuple[list[str], list[str]]:
    """Return the class names, and a note if the checkpoint does not state them."""
    config, indices = model.pretrained_cfg, range(model.num_classes)
    if names := config.get("label_names"):
        descriptions = config.get("label_descriptions") or {}
        return [str(descriptions.get(name, name)) for name in names], []
    if subset := timm.data.infer_imagenet_subset(model):
        describe_class = timm.data.ImageNetInfo(subset).index_to_description
        return list(map(describe_class, indices)), [
            f"The checkpoint has no `label_names`, so its {len(indices)} classes are named as in {subset}."
        ]
    return list(map(str, indices)), ["The checkpoint has no `label_names`, so its classes are numbered."]
