"""Proposes artifacts at a fixed position: logos, watermarks, frames and bars."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from whyserve_explainers.findings.artifacts.arrays import compute_quantiles
from whyserve_explainers.findings.artifacts.overlay import extract_overlay
from whyserve_explainers.findings.artifacts.proposal import (
    HIGH_PREVALENCE,
    MIN_PREVALENCE,
    SEED_IMAGES,
    TOLERANCE,
    ClassVsRest,
    Proposal,
    Separation,
    downsample_images,
    is_near,
    separate_scores,
    to_grayscale,
    upsample_mask,
)

_SEARCH_SIDE = 64  # Images are downsampled to about this side length for `propose_solid_areas`.
_MIN_FREQUENCY_RATIO = 6  # Frequency of a pixel's value in the class, relative to the other classes.
_MIN_CONSISTENCY_RATIO = 2.5  # Relative to the most consistent edges in the other classes.
_MAX_CLEAN_MATCH = 0.25  # Of a mask's pixels. Planted marks stay below 0.1; digit strokes reach 0.33.
_MIN_NATURAL_PIXELS = 4  # In 8 by 8 digits, 2 or 3 pixels of a stroke often have the same values.


def propose_solid_areas(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose pixels that have the same value in many positives, and rarely in the negatives."""
    step = max(min(samples.positives.shape[1:3]) // _SEARCH_SIDE, 1)
    positives, negatives = (
        np.moveaxis(downsample_images(group, step), -1, 0).copy()
        for group in (samples.positives, samples.negatives)
    )
    best, replication = None, _estimate_pixel_replication(negatives)
    for seed in range(min(SEED_IMAGES, positives.shape[1])):
        is_equal, is_equal_in_negatives = (
            np.abs(group - positives[:, seed, None]).max(axis=0) <= TOLERANCE
            for group in (positives, negatives)
        )
        frequency = (is_equal.sum(axis=0) - 1) / len(is_equal)
        negative_frequency = samples.compute_baseline(
            is_equal_in_negatives, lambda subset: subset.mean(axis=0)
        )
        mask = (frequency >= 0.75 * MIN_PREVALENCE) & (frequency >= _MIN_FREQUENCY_RATIO * negative_frequency)
        # The layout of background and foreground is the object's shape, not an artifact.
        for colour in samples.common_colours:
            mask &= ~is_near(np.moveaxis(positives[:, seed], 0, -1), colour)
        # A few pixels can agree by chance. Where the value occurs naturally, replicated pixels count once.
        is_natural = is_equal_in_negatives.any(axis=0)[mask]
        pixel_count = np.where(is_natural, 1 / replication, 1).sum()
        if pixel_count < max(min(mask.shape) / 4, _MIN_NATURAL_PIXELS if is_natural.any() else 0):
            continue
        scores = (-np.log(1.05 - group[:, mask].mean(axis=1)) for group in (is_equal, is_equal_in_negatives))
        separation = separate_scores(samples, *(score / 0.8 for score in scores))
        if samples.common_colours and _is_object_part(is_equal[:, mask], separation):
            continue
        if best is None or separation.strength > best[0].strength:
            best = separation, mask
    if best and best[0].is_artifact:
        yield extract_overlay(
            samples.positives,
            best[0],
            upsample_mask(best[1], step, samples.positives.shape[1:3], dilate=step > 1),
        )


def propose_consistent_edges(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose pixel differences that are constant across the positives, however faint.

    An object's outline varies in position and contrast; an overlay does not.
    """
    positives, negatives = _compute_differences(samples.positives), _compute_differences(samples.negatives)
    median, consistency = _compute_consistency(positives)
    baseline = samples.compute_baseline(
        negatives, lambda subset: _compute_robust_max(_compute_consistency(subset)[1])
    )
    # Smaller samples agree more by chance.
    threshold = (
        _MIN_CONSISTENCY_RATIO * samples.gap_factor * max(float(baseline), 3 / np.sqrt(len(positives)))
    )
    if _compute_robust_max(consistency) < threshold:
        return
    edges = ndimage.binary_propagation(
        consistency >= threshold, np.ones((3, 3, 3)), consistency >= threshold / 2
    )
    scores = (
        np.clip(group[:, edges] / median[edges], -1, 1).mean(axis=1) for group in (positives, negatives)
    )
    separation = separate_scores(samples, *(score / 0.15 for score in scores))
    if separation.is_artifact:
        yield extract_overlay(samples.positives, separation, _mask_edges(edges))


def _is_object_part(is_equal: np.ndarray, separation: Separation) -> bool:
    """Whether the class's other images partly match too, as with a stroke. An overlay is all or nothing."""
    match_fractions = np.delete(is_equal, separation.artifact_indices, axis=0).mean(axis=1)
    is_partial = len(separation.artifact_indices) < HIGH_PREVALENCE * len(is_equal)
    return is_partial and bool(np.median(match_fractions) >= _MAX_CLEAN_MATCH)


def _estimate_pixel_replication(images: np.ndarray) -> float:
    """Return how many copies of a typical pixel [channels, images, height, width] has: 1 unless upsampled."""
    checksums = np.einsum("cihw,i->hw", images, np.sqrt(np.arange(1, images.shape[1] + 1)))
    return float(np.median(np.unique(checksums, return_counts=True)[1]))


def _mask_edges(edges: np.ndarray) -> np.ndarray:
    """Mask the pixels on both sides of `edges` [2, height, width], and close narrow gaps between them."""
    vertical, horizontal = edges
    mask = vertical | horizontal | np.roll(vertical, 1, axis=0) | np.roll(horizontal, 1, axis=1)
    size = 2 * (min(mask.shape) // 32) + 1
    return ndimage.minimum_filter(ndimage.maximum_filter(mask, size), size)


def _compute_differences(images: np.ndarray) -> np.ndarray:
    """Return the vertical and horizontal forward differences, as [images, 2, height, width]."""
    grayscale = to_grayscale(images)
    differences = np.zeros((len(grayscale), 2, *grayscale.shape[1:]), np.float32)
    differences[:, 0, :-1], differences[:, 1, :, :-1] = np.diff(grayscale, axis=1), np.diff(grayscale, axis=2)
    return differences


def _compute_consistency(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each difference's median, and its magnitude relative to its interquartile range."""
    ordered = np.sort(differences, axis=0)
    low, median, high = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
    return median, np.abs(median) / (high - low + TOLERANCE / 3)


def _compute_robust_max(consistency: np.ndarray) -> np.ndarray:
    """Return about the fourth highest value of [..., 2, height, width]; the maximum may be an outlier."""
    differences = consistency.reshape(*consistency.shape[:-3], -1).T
    return compute_quantiles(differences, [1 - min(3 / len(differences), 1)])[0]
