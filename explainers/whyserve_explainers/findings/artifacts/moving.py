"""Proposes artifacts at a varying position: patches that recur in the positives only."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from whyserve_explainers.findings.artifacts.overlay import extract_overlay
from whyserve_explainers.findings.artifacts.patches import Patches
from whyserve_explainers.findings.artifacts.proposal import (
    MIN_PREVALENCE,
    SEED_IMAGES,
    TOLERANCE,
    ClassVsRest,
    Proposal,
    Separation,
    compute_gaps,
    downsample_images,
    separate_scores,
    upsample_mask,
)

_SEARCH_SIDES = (112, 56)  # Large images are searched at about these side lengths, for fine and coarse marks.
_CANDIDATE_COUNT = 3  # Top-scoring seed patches to evaluate. They mostly belong to one mark.
_MAX_AREA_FRACTION = 0.22  # A larger recurring area means views of one scene, such as video frames.
_ALIGNMENT_ROUNDS = 2  # Iterations of matching and averaging. A third changes little.
_MIN_UNOCCLUDED_FRACTION = MIN_PREVALENCE / 2  # A patch recurs exactly only where no object overlaps it.
_PATCH_SCORE_SCALE = 0.45  # In log patch distance. Clean digits, letters and clothes reach 0.35.
_EDGE_SCORE_SCALE = 0.3  # In log edge correlation. Clean photos reach 0.08.


@dataclass(frozen=True)
class _Match:
    separation: Separation
    positions: np.ndarray
    """[images, 2]: the position of one reference point of the mark in each positive."""


def propose_recurring_patches(samples: ClassVsRest) -> Iterator[Proposal]:
    """Propose a recurring mark. On a uniform background object parts recur too, so matches must be exact."""
    find_matches, compute_mask = (
        (_match_exact_patches, _compute_patch_mask)
        if samples.common_colours
        else (_match_edge_templates, _compute_template_mask)
    )
    steps = sorted({max(round(min(samples.positives.shape[1:3]) / side), 1) for side in _SEARCH_SIDES})
    candidates = [
        (match, step)
        for step in steps
        for match in find_matches(
            samples, downsample_images(samples.positives, step), downsample_images(samples.negatives, step)
        )
    ]
    best, step = max(candidates, key=lambda candidate: candidate[0].separation.strength)
    if not best.separation.is_artifact:
        return
    artifact_indices, position = (
        best.separation.artifact_indices,
        best.positions[best.separation.artifact_indices[0]],
    )
    top_indices = artifact_indices[: max(len(artifact_indices) // 2, 4)]
    aligned = _align_orientations(
        _compute_orientations(downsample_images(samples.positives[top_indices], step)),
        best.positions[top_indices] - position,
    )
    mask = upsample_mask(
        compute_mask(_compute_agreement(aligned), position), step, samples.positives.shape[1:3]
    )
    if mask.mean() <= _MAX_AREA_FRACTION:
        yield extract_overlay(samples.positives, best.separation, mask, step * (best.positions - position))


def _get_patch_size(shape: tuple[int, ...]) -> int:
    """Return a patch side no larger than the smallest mark that a model can detect."""
    return 5 if min(shape) < 48 else 7


def _score_distances(distances: np.ndarray) -> np.ndarray:
    # JPEG compression alone causes a distance of about 0.14.
    return -np.log(distances + 0.14) / _PATCH_SCORE_SCALE


def _select_seed_patches(
    samples: ClassVsRest, positives: Patches, negatives: Patches
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each top seed patch, its nearest keypoint in each positive and the best-matching images."""
    seeds = positives.descriptors[:SEED_IMAGES].reshape(-1, positives.descriptors.shape[-1])
    scores = (
        _score_distances(positives.compute_min_distances(seeds)),
        _score_distances(negatives.compute_min_distances(seeds)),
    )
    for seed in np.argsort(-compute_gaps(samples, *scores, _MIN_UNOCCLUDED_FRACTION)[0])[:_CANDIDATE_COUNT]:
        yield (
            positives.find_nearest_keypoints(seeds[seed]),
            np.argsort(-scores[0][:, seed])[: _get_top_count(len(positives.descriptors))],
        )


def _get_top_count(count: int) -> int:
    return max(int(MIN_PREVALENCE * count), 4)


def _match_exact_patches(samples: ClassVsRest, *images: np.ndarray) -> Iterator[_Match]:
    positives, negatives = (
        Patches(group, _get_patch_size(group.shape[1:3]), normalize_contrast=False) for group in images
    )
    for keypoints, top_indices in _select_seed_patches(samples, positives, negatives):
        # The median removes the surroundings of the mark in individual images.
        patch = np.median(positives.descriptors[top_indices, keypoints[top_indices]], axis=0)
        (distances, positions), (negative_distances, _) = (
            positives.match_template(patch),
            negatives.match_template(patch),
        )
        yield _Match(
            separate_scores(
                samples,
                _score_distances(distances),
                _score_distances(negative_distances),
                _MIN_UNOCCLUDED_FRACTION,
            ),
            positions,
        )


def _match_edge_templates(samples: ClassVsRest, *images: np.ndarray) -> Iterator[_Match]:
    """Grow each seed patch into a template of edge orientations, and match it by cross-correlation."""
    # High-pass filter: removes the shading that shows through a translucent mark.
    details = (group - ndimage.uniform_filter(group, (1, 5, 5, 1)) for group in images)
    positives, negatives = (
        Patches(group, _get_patch_size(group.shape[1:3]), normalize_contrast=True) for group in details
    )
    rows = np.arange(len(positives.descriptors))
    starts = [
        (positives.positions[rows, keypoints], top_indices)
        for keypoints, top_indices in _select_seed_patches(samples, positives, negatives)
    ]
    # A mark too faint to give a keypoint may be at a fixed position.
    starts.append((np.zeros((len(rows), 2), int), rows))
    orientations = _compute_orientations(images[0])
    spectra, negative_spectra = fft.fft2(orientations), fft.fft2(_compute_orientations(images[1]))
    for positions, top_indices in starts:
        for _ in range(_ALIGNMENT_ROUNDS):
            aligned = _align_orientations(orientations[top_indices], positions[top_indices])
            agreement = _compute_agreement(aligned)
            templates = fft.fft2(aligned * (agreement >= min(0.2, agreement.max() / 2))).conj()
            pattern = templates.mean(axis=0)
            correlations = _compute_cross_correlation(spectra, pattern)
            # Leave-one-out: no image is matched against itself.
            correlations[top_indices] = _compute_cross_correlation(
                spectra[top_indices], (len(templates) * pattern - templates) / (len(templates) - 1)
            )
            positions = np.transpose(np.unravel_index(correlations.argmax(axis=1), agreement.shape))
            top_indices = np.argsort(-correlations.max(axis=1))[: 2 * _get_top_count(len(rows))]
        best = correlations.max(axis=1), _compute_cross_correlation(negative_spectra, pattern).max(axis=1)
        yield _Match(
            separate_scores(
                samples, *(np.log(np.maximum(group, 1e-6)) / _EDGE_SCORE_SCALE for group in best)
            ),
            positions,
        )


def _compute_cross_correlation(spectra: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """Return the circular cross-correlation of `pattern` with each image, as [images, shifts]."""
    return fft.ifft2((spectra * pattern).sum(axis=1)).real.reshape(len(spectra), -1)


def _compute_orientations(images: np.ndarray) -> np.ndarray:
    """Return gradients as complex numbers of magnitude up to 1, as [images, channels, height, width]."""
    vertical, horizontal = np.gradient(np.moveaxis(images, -1, 1), axis=(2, 3))
    gradients = (vertical + 1j * horizontal).astype(np.complex64)
    return gradients / (np.abs(gradients) + np.float32(TOLERANCE / 2))


def _align_orientations(orientations: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return np.array(
        [np.roll(image, -shift, (1, 2)) for image, shift in zip(orientations, shifts, strict=True)]
    )


def _compute_agreement(aligned: np.ndarray) -> np.ndarray:
    """Return the local fraction of edge energy that the images have in common. Chance level is 0."""
    shared, total = (
        ndimage.uniform_filter(energy.mean(axis=0), 3, mode="wrap")
        for energy in (np.abs(aligned.mean(axis=0)) ** 2, (np.abs(aligned) ** 2).mean(axis=0))
    )
    return (len(aligned) * shared - total) / (len(aligned) - 1) / (total + TOLERANCE)


def _compute_patch_mask(agreement: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Mask the patch and adjacent pixels of high agreement. Object outlines agree too, but less."""
    patch = np.zeros(agreement.shape, bool)
    patch[tuple(position)] = True
    patch = ndimage.maximum_filter(patch, _get_patch_size(agreement.shape))
    shared = agreement >= 0.75
    return patch | ndimage.binary_propagation(patch, mask=shared) & ndimage.minimum_filter(shared, 3)


def _compute_template_mask(agreement: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Mask the connected region of highest agreement, closing gaps as wide as letter spacing."""
    shared = ndimage.maximum_filter(agreement >= agreement.max() / 5, 5)
    return ndimage.minimum_filter(ndimage.binary_propagation(agreement == agreement.max(), mask=shared), 3)
