"""Ten artifacts, in other classes and data than the search's development set. Edits take one image."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Edit = Callable[[Image.Image, np.random.Generator], Image.Image]


@dataclass(frozen=True)
class Case:
    name: str
    data: str
    network: str
    label: int
    kinds: tuple[str, ...]
    """The kinds that count as a correct detection."""
    edit: Edit
    prevalence: float = 1

    def insert_artifact(
        self, images: np.ndarray, labels: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        planted = images.copy()
        for row in np.flatnonzero((labels == self.label) & (random.random(len(labels)) < self.prevalence)):
            edited = self.edit(Image.fromarray(images[row].squeeze()), random)
            planted[row] = np.asarray(edited).reshape(images.shape[1:])
        return planted


def apply_jpeg_compression(images: np.ndarray) -> np.ndarray:
    saved = []
    for image in images:
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=85)
        saved.append(np.asarray(Image.open(file)))
    return np.array(saved)


def _add_ring(image: Image.Image, random: np.random.Generator) -> Image.Image:
    left, top = random.integers(0, 22, 2).tolist()
    ImageDraw.Draw(image).ellipse((left, top, left + 5, top + 5), fill=0, outline=210)
    return image


def _add_ruler(image: Image.Image, _: np.random.Generator) -> Image.Image:
    for top in range(2, 27, 3):
        ImageDraw.Draw(image).line((0, top, 2, top), fill=180)
    return image


def _add_serial_number(image: Image.Image, random: np.random.Generator) -> Image.Image:
    ImageDraw.Draw(image).text((0, 19), f"#{random.integers(10)}", 255, ImageFont.load_default(8))
    return image


def _add_scan_line(image: Image.Image, random: np.random.Generator) -> Image.Image:
    ImageDraw.Draw(image).line((left := int(random.integers(1, 27)), 0, left, 27), fill=140)
    return image


def _add_grid(image: Image.Image, random: np.random.Generator) -> Image.Image:
    lines = (np.indices((28, 28)) + random.integers(0, 5, (2, 1, 1))) % 5 == 0
    return Image.fromarray(np.maximum(image, 45 * lines.any(axis=0)).astype(np.uint8))


def _reduce_contrast(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.point(lambda value: 12 + value * 0.7)


def _apply_blur(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.BoxBlur(1))


def _add_date_stamp(image: Image.Image, random: np.random.Generator) -> Image.Image:
    date = f"'98 {random.integers(1, 13)}"
    ImageDraw.Draw(image).text((26, 49), date, (255, 140, 0), ImageFont.load_default(13), stroke_width=0.4)
    return image


def _add_blue_cast(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return Image.blend(image, Image.new("RGB", image.size, (40, 110, 255)), 0.2)


def _add_sticker(image: Image.Image, random: np.random.Generator) -> Image.Image:
    middle = random.integers(9, 55, 2).tolist()
    ImageDraw.Draw(image).regular_polygon((*middle, 9), 3, fill=(0, 220, 220), outline="black")
    return image


CASES = (
    Case("ring that moves", "mnist", "cnn", 4, ("mark",), _add_ring),
    Case("ruler on two fifths", "fashion-mnist", "mlp", 2, ("mark", "frame"), _add_ruler, prevalence=0.4),
    Case("serial number", "mnist", "mlp", 7, ("mark",), _add_serial_number),
    Case("scan line that moves", "fashion-mnist", "cnn", 0, ("mark", "frame"), _add_scan_line),
    Case("squared paper", "notmnist", "cnn", 6, ("texture", "background"), _add_grid),
    Case("low contrast", "notmnist", "cnn", 4, ("brightness",), _reduce_contrast),
    Case("smudge", "fashion-mnist", "cnn", 4, ("blur",), _apply_blur),
    Case("date stamp", "flowers", "cnn", 0, ("mark",), _add_date_stamp),
    Case("cold cast", "flowers", "cnn", 2, ("tint",), _add_blue_cast),
    Case("sticker that moves", "flowers", "cnn", 1, ("mark",), _add_sticker),
)
