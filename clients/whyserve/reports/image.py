"""Renders image explanations for the terminal, `--html` and notebooks."""

import base64
import html
import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from whyserve.reports import wording
from whyserve.reports.html import render_template
from whyserve.reports.text import describe_prediction, select_top_classes
from whyserve.v1 import audit_pb2

_POSITIVE_RGB, _NEGATIVE_RGB = (230, 30, 40), (30, 110, 230)
_MIN_RENDER_SIZE = 256  # Pixels. Upscaling keeps a coarse map smooth over a small image.
_METHOD_NAMES: dict[int, str] = {
    audit_pb2.HEAT_MAP_METHOD_UNSPECIFIED: "gradient × activation",  # From a server that has no other method.
    audit_pb2.HEAT_MAP_METHOD_GRADIENT: "gradient × activation",
    audit_pb2.HEAT_MAP_METHOD_OCCLUSION: "occlusion",
}
_GRID_LOCATIONS = (
    *("at the top left", "at the top", "at the top right"),
    *("on the left", "in the centre", "on the right"),
    *("at the bottom left", "at the bottom", "at the bottom right"),
)


@dataclass(frozen=True)
class ImageView:
    name: str
    response: audit_pb2.ExplainImageResponse

    @property
    def headline(self) -> str:
        return describe_prediction(self.response.prediction)

    @property
    def source(self) -> str:
        return f"{self.response.model.name} version {self.response.model.version}"

    @property
    def target(self) -> str:
        return self.response.classes[self.response.target_class]

    @property
    def method_name(self) -> str:
        return _METHOD_NAMES[self.response.heat_map_method]

    @property
    def has_audit(self) -> bool:
        return bool(self.response.method)

    def select_top_classes(self) -> list[int]:
        return select_top_classes(self.response.prediction, self.response.target_class)

    def describe_attribution(self) -> str:
        """Return "" if there is no heat map."""
        if not self.response.HasField("heat_map"):
            return ""
        if location := describe_peak_location(self.response.heat_map):
            return f"Attribution for {self.target} is highest {location}, by {self.method_name}."
        return f"No region has positive attribution for {self.target}, by {self.method_name}."

    def describe_rule(self) -> str:
        response = self.response
        marks = "".join(f", {mark}" for mark in wording.list_rule_tags(response.rule))
        condition = wording.format_condition(response.rule, response.features)
        return f"Rule {response.rule_index + 1}{marks}: {condition} THEN {response.rule_label}"

    def describe_rule_agreement(self) -> str:
        if not self.response.HasField("rule"):
            return "No rule matches this image."
        if self.response.agrees:
            return "The rule and the model agree."
        return "The rule and the model disagree, so the rule does not explain this image."

    def list_premises(self) -> list[tuple[str, bool, audit_pb2.FeatureValue]]:
        """Return (text, whether it holds, feature) for each premise of the matched rule."""
        features = {feature.unit: feature for feature in self.response.features}
        return [
            (wording.format_premise(premise, self.response.features), held, features[premise.unit])
            for premise, held in zip(self.response.rule.premises, self.response.premises_held, strict=True)
        ]

    def list_notes(self) -> list[str]:
        return [*self.response.notes, *wording.describe_image_handling(self.response.image_handling)]

    @cached_property
    def thumbnail(self) -> Image.Image | None:
        if not self.response.picture.png:
            return None
        image = Image.open(io.BytesIO(self.response.picture.png), formats=["PNG"]).convert("RGB")
        zoom = max(1, _MIN_RENDER_SIZE // max(image.size))
        return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)

    def render_overlay(self, pixel_map: audit_pb2.PixelMap, max_value: float = 0) -> Image.Image:
        """Blend `pixel_map` over the thumbnail. Colours saturate at `max_value` (default: the map's)."""
        values = _to_array(pixel_map)
        size = (
            self.thumbnail.size
            if self.thumbnail
            else (_MIN_RENDER_SIZE, _MIN_RENDER_SIZE * len(values) // values.shape[1])
        )
        grey = np.asarray(self.thumbnail.convert("L")) if self.thumbnail else np.full(size[::-1], 255)
        normalized = np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BICUBIC)) / (
            max_value or np.abs(values).max() or 1
        )
        opacity = 0.75 * np.abs(normalized).clip(0, 1)[..., None]
        colours = np.where(normalized[..., None] > 0, _POSITIVE_RGB, _NEGATIVE_RGB)
        faded = 70 + grey[..., None] * (185 / 255)
        return Image.fromarray((faded * (1 - opacity) + colours * opacity).round().astype(np.uint8))

    @staticmethod
    def to_data_url(image: Image.Image) -> str:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90)
        return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

    @cached_property
    def max_concept_value(self) -> float:
        """Concepts share one colour scale, so that an absent concept appears faint."""
        return max(
            (abs(value) for feature in self.response.features for value in feature.map.values), default=0
        )


def describe_peak_location(pixel_map: audit_pb2.PixelMap) -> str:
    """Name the cell of a 3 x 3 grid where the smoothed map peaks. Return "" if nothing is positive."""
    coarse = np.asarray(
        Image.fromarray(_to_array(pixel_map).clip(0)).resize((9, 9), Image.Resampling.BILINEAR)
    )
    row, column = divmod(int(coarse.argmax()), 9)
    return _GRID_LOCATIONS[row // 3 * 3 + column // 3] if coarse.any() else ""


def page(responses: Mapping[str, audit_pb2.ExplainImageResponse]) -> str:
    """Return a self-contained HTML page. `responses` maps image names to their explanations."""
    return render_template("image.html", views=[ImageView(*item) for item in responses.items()])


def render_notebook_frame(response: audit_pb2.ExplainImageResponse) -> str:
    height = 520 + 380 * bool(response.method)
    source = html.escape(page({"": response}))
    return f'<iframe sandbox style="width: 100%; height: {height}px; border: 0" srcdoc="{source}"></iframe>'


def _to_array(pixel_map: audit_pb2.PixelMap) -> np.ndarray:
    return np.array(pixel_map.values, np.float32).reshape(pixel_map.height, pixel_map.width)
