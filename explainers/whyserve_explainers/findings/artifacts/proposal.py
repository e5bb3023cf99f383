"""The input and output types of the artifact proposers, and their shared separation test."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import ndimage

from whyserve_explainers.findings.artifacts.arrays import compute_quantiles

Kind = Literal["mark", "frame", "background", "texture", "tint", "brightness", "noise", "blur"]
Box = tuple[int, int, int, int]
"""Top, left, height and width."""

TOLERANCE = 0.03
"""Relative to the value range. JPEG compression or resizing can change a pixel by this much."""
MIN_PREVALENCE = 0.2
"""Fraction of a class's images. A rarer artifact is indistinguishable from a repeated scene."""
MIN_ARTIFACT_IMAGES = 6  # The equivalent of MIN_PREVALENCE for small classes.
HIGH_PREVALENCE = 1 - MIN_PREVALENCE
SEED_IMAGES = 12  # Templates come from these. At MIN_PREVALENCE, one has the artifact with probability 0.9.

# Classes may share an artifact, but this fraction of the others must be clean.
_MIN_CLEAN_CLASS_FRACTION = 0.7
_MIN_UNIFORM_FRACTION = 0.15  # Of a typical image. In most photos no single colour covers that much.
_UNLABELLED_GAP_FACTOR = 1.2  # Images grouped by prediction are more similar than images grouped by label.
_PHOTO_GAP_FACTOR = 0.65  # Clean photos reach under half the gap of clean objects on a uniform background.


@dataclass(frozen=True)
class ClassVsRest:
    """Images of one class and of the others: float32 [images, height, width, channels] in [0, 1]."""

    positives: np.ndarray
    negatives: np.ndarray
    negative_classes: np.ndarray
    is_labelled: bool = True
    """False if the classes are the model's predictions."""

    @cached_property
    def common_colours(self) -> list[np.ndarray]:
        """Colours that cover much of the negatives, by area: a uniform background, and maybe a foreground."""
        pixels = self.negatives.reshape(len(self.negatives), -1, self.negatives.shape[-1])
        pixels = pixels[:, :: max(pixels.shape[1] // 500, 1)]
        colours = np.unique(compute_quantiles(pixels.reshape(-1, pixels.shape[-1]), [0.1, 0.5, 0.9]), axis=0)
        area_fractions = [np.median(is_near(pixels, colour).mean(axis=1)) for colour in colours]
        return [
            colours[index]
            for index in np.argsort(area_fractions)[::-1]
            if area_fractions[index] >= _MIN_UNIFORM_FRACTION
        ]

    @cached_property
    def gap_factor(self) -> float:
        """Multiplier on the score gap that an artifact must show.

        Objects on a uniform background are usually centred and scaled alike, so they recur far more exactly
        than scenes do, and few negative classes underestimate their variation. Small samples leave gaps by
        chance.
        """
        class_count = len(set(self.negative_classes))
        base_factor = 1 + 1 / class_count**2 if self.common_colours else _PHOTO_GAP_FACTOR
        return (
            base_factor * (1 + 6 / len(self.positives)) * (1 if self.is_labelled else _UNLABELLED_GAP_FACTOR)
        )

    def compute_baseline(
        self, values: np.ndarray, summarize: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Summarize `values` per negative class, and return a quantile over the classes.

        The highest classes are skipped, as they may share the artifact. `summarize` maps [images, classes,
        ...] to [classes, ...].
        """
        per_class = np.sort(np.concatenate([summarize(values[rows]) for rows in self._negative_rows]), axis=0)
        return per_class[int(_MIN_CLEAN_CLASS_FRACTION * (len(per_class) - 1))]

    @cached_property
    def _negative_rows(self) -> list[np.ndarray]:
        """Row indices of the negatives: one [images, classes] array per class size, usually just one."""
        rows = [np.flatnonzero(self.negative_classes == entry) for entry in np.unique(self.negative_classes)]
        sizes = set(map(len, rows))
        return [np.stack([entry for entry in rows if len(entry) == size], axis=1) for size in sizes]


@dataclass(frozen=True)
class Proposal:
    """An artifact detected in the data, not yet tested on the model."""

    kind: Kind
    artifact_indices: np.ndarray
    """Indices of the positives that have it."""
    clean_indices: np.ndarray
    """Indices of the negatives that do not."""
    insert_artifact: Callable[[np.ndarray], np.ndarray]
    """Returns the given images with the artifact inserted."""
    remove_artifact: Callable[[np.ndarray], np.ndarray]
    """Returns the positives at the given indices with the artifact removed."""
    apply_removal: Callable[[np.ndarray], np.ndarray]
    """Returns the given clean images after the edit that removes the artifact. This is a control edit."""
    box: Box | None = None
    """Its bounding box in the first of `artifact_indices`. None if it covers the whole image."""
    moves: bool = False


@dataclass(frozen=True)
class Separation:
    """How well a score separates a class. A `strength` of 1 or more exceeds natural class differences."""

    strength: float
    artifact_indices: np.ndarray
    """By decreasing score."""
    clean_indices: np.ndarray

    @property
    def is_artifact(self) -> bool:
        return (
            self.strength >= 1
            and len(self.artifact_indices) >= MIN_ARTIFACT_IMAGES
            and len(self.clean_indices) > 0
        )


def compute_gaps(
    samples: ClassVsRest,
    positive_scores: np.ndarray,
    negative_scores: np.ndarray,
    prevalence: float = MIN_PREVALENCE,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the separation strength and the separating threshold for scores [images, ...].

    Natural appearance varies continuously, so classes overlap in it. An artifact leaves a gap: of 1 between
    most positives and most negatives, or of more between a `prevalence` fraction of the positives and nearly
    all negatives.
    """
    prevalence = min(max(prevalence, 1.5 * MIN_ARTIFACT_IMAGES / len(positive_scores)), HIGH_PREVALENCE)
    positive_low, positive_high = compute_quantiles(positive_scores, [1 - HIGH_PREVALENCE, 1 - prevalence])
    negative_high, negative_extreme = samples.compute_baseline(
        negative_scores, lambda scores: compute_quantiles(scores, [HIGH_PREVALENCE, 0.95]).swapaxes(0, 1)
    )
    # A more extreme quantile deviates further by chance.
    required_gap = 2 * (MIN_PREVALENCE / min(prevalence, MIN_PREVALENCE)) ** 0.4
    majority_gap, minority_gap = (
        (positive_low - negative_high) / samples.gap_factor,
        (positive_high - negative_extreme) / samples.gap_factor / required_gap,
    )
    return np.maximum(majority_gap, minority_gap), np.where(
        majority_gap >= np.minimum(minority_gap, 1),
        positive_low + negative_high,
        positive_high + negative_extreme,
    ) / 2


def separate_scores(
    samples: ClassVsRest,
    positive_scores: np.ndarray,
    negative_scores: np.ndarray,
    prevalence: float = MIN_PREVALENCE,
) -> Separation:
    """Threshold one score per image. Scores rise with the artifact, and are scaled so that 1 is a gap."""
    strength, threshold = compute_gaps(samples, positive_scores, negative_scores, prevalence)
    order = np.argsort(-positive_scores, kind="stable")
    return Separation(
        float(strength),
        order[positive_scores[order] > threshold],
        np.flatnonzero(negative_scores < threshold),
    )


def downsample_images(images: np.ndarray, step: int) -> np.ndarray:
    """Average over blocks of `step` by `step` pixels."""
    if step == 1:
        return images
    height, width = (side // step * step for side in images.shape[1:3])
    rows = np.add.reduce([images[:, index:height:step] for index in range(step)])
    return np.add.reduce([rows[:, :, index:width:step] for index in range(step)]) / np.float32(step**2)


def upsample_mask(mask: np.ndarray, step: int, shape: tuple[int, ...], *, dilate: bool = False) -> np.ndarray:
    """Resize a downsampled mask to `shape`. `dilate` adds the border that downsampling blended."""
    mask = ndimage.maximum_filter(mask, 3) if dilate else mask
    sides = zip(shape, mask.shape, strict=True)
    return mask[np.ix_(*(np.minimum(np.arange(full) // step, small - 1) for full, small in sides))]


def is_near(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    return np.abs(pixels - colour).max(axis=-1) <= TOLERANCE


def to_grayscale(images: np.ndarray) -> np.ndarray:
    if images.shape[-1] == 1:
        return images[..., 0]
    return images @ np.full(images.shape[-1], 1 / images.shape[-1], np.float32)
