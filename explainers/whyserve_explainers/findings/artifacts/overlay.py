"""Extracts an overlay from the images that have it, so that it can be inserted or inpainted."""

import numpy as np
from scipy import ndimage

from whyserve_explainers.findings.artifacts.proposal import TOLERANCE, Kind, Proposal, Separation

_MIN_FRAME_FRACTION = 0.85  # A mask that fills this fraction of a row or column is a frame or a bar.


def extract_overlay(
    positives: np.ndarray, separation: Separation, mask: np.ndarray, shifts: np.ndarray | None = None
) -> Proposal:
    """Estimate an overlay by alpha matting, and return the edits that insert and remove it.

    Each masked pixel is modelled as `transparency * background + offset`, which covers opaque and translucent
    overlays. The background is estimated from the nearest pixel outside the mask.

    Args:
        positives: [images, height, width, channels].
        separation: Identifies the positives that have the overlay.
        mask: [height, width], the overlay in the first of those images.
        shifts: [images, 2], the overlay's offset from `mask` in each positive.
    """
    shifts = np.zeros((len(positives), 2), int) if shifts is None else shifts
    mask = _fill_holes(mask)
    last = np.array(mask.shape)[:, None] - 1
    inside = np.argwhere(mask).T
    nearest = ndimage.distance_transform_edt(mask, return_distances=False, return_indices=True)[:, mask]

    # Inpainting by reflection keeps the texture; repeating the edge pixel would leave streaks.
    mirrored = np.clip(2 * nearest - inside, 0, last)
    fill_positions = np.where(mask[tuple(mirrored)], nearest, mirrored)

    def shift_positions(positions: np.ndarray, image: int) -> tuple[np.ndarray, ...]:
        return tuple(np.clip(positions + shifts[image][:, None], 0, last))

    observed, background = (
        np.array(
            [positives[image][shift_positions(positions, image)] for image in separation.artifact_indices]
        )
        for positions in (inside, nearest)
    )
    (observed_low, observed_median, observed_high), (low, median, high) = (
        np.quantile(values, [0.25, 0.5, 0.75], axis=0) for values in (observed, background)
    )
    # On a constant background transparency is unidentifiable. Assuming 0 keeps the overlay intact.
    transparency = np.clip((observed_high - observed_low) / np.maximum(high - low, TOLERANCE), 0, 1)
    offset = observed_median - transparency * median

    def insert_artifact(target_images: np.ndarray) -> np.ndarray:
        edited = target_images.copy()
        for image, source_index in zip(
            edited, np.resize(separation.artifact_indices, len(target_images)), strict=True
        ):
            image[shift_positions(inside, source_index)] = (
                transparency * image[shift_positions(inside, source_index)] + offset
            )
        return edited

    def inpaint_images(images: np.ndarray, source_indices: np.ndarray) -> np.ndarray:
        edited = images.copy()
        for image, index in zip(edited, source_indices, strict=True):
            image[shift_positions(inside, index)] = image[shift_positions(fill_positions, index)]
        return edited

    moves = bool(np.median(np.abs(shifts[separation.artifact_indices]).max(axis=1)) > 0)
    (top, left), (height, width) = inside.min(axis=1).tolist(), (np.ptp(inside, axis=1) + 1).tolist()
    return Proposal(
        _classify_mask(mask),
        separation.artifact_indices,
        separation.clean_indices,
        insert_artifact,
        lambda indices: inpaint_images(positives[indices], indices),
        lambda images: inpaint_images(images, np.resize(separation.artifact_indices, len(images))),
        (top, left, height, width),
        moves,
    )


def _fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the holes of `mask`, unless they are large, as the interior of a frame is."""
    filled = ndimage.binary_fill_holes(mask)
    return filled if (filled & ~mask).mean() < 0.25 else mask


def _classify_mask(mask: np.ndarray) -> Kind:
    if mask.mean() > 0.5:
        return "background"
    return "frame" if max(mask.mean(axis=0).max(), mask.mean(axis=1).max()) >= _MIN_FRAME_FRACTION else "mark"
