"""Mean-centred image patches at keypoints, and template matching with them."""

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from whyserve_explainers.findings.artifacts.arrays import apply_max_filter
from whyserve_explainers.findings.artifacts.proposal import TOLERANCE, to_grayscale

_PIXELS_PER_KEYPOINT = 16  # Leaves room for a faint mark's keypoints beside the object's.
_MAX_KEYPOINTS = 200  # Matching time is quadratic in this number.
_MIN_PATCH_NORM = 2 * TOLERANCE  # Regularizer: a patch of lower contrast matches nothing well.


class Patches:
    """The patches at each image's strongest determinant-of-Hessian keypoints.

    `descriptors` is [images, keypoints, values], and `positions` [images, keypoints, 2] holds their centres.
    Distances are relative to the query patch's norm.
    """

    def __init__(self, images: np.ndarray, size: int, *, normalize_contrast: bool) -> None:
        padding = (size // 2, size // 2)
        self._padded = np.pad(images, ((0, 0), padding, padding, (0, 0)), "edge")
        self._windows = sliding_window_view(self._padded, (size, size), axis=(1, 2))
        self._normalize_contrast = normalize_contrast
        response = _compute_hessian_response(to_grayscale(images))
        peaks = np.where(response == apply_max_filter(response), response, 0)
        count = int(np.clip(peaks[0].size // _PIXELS_PER_KEYPOINT, 1, _MAX_KEYPOINTS))
        strongest = np.argpartition(-peaks.reshape(len(images), -1), count - 1)[:, :count]
        rows, columns = np.unravel_index(strongest, images.shape[1:3])
        chosen = self._windows[np.arange(len(images))[:, None], rows, columns]
        self.descriptors = self._normalize_patches(chosen.reshape(len(images), count, -1))
        self.positions = np.stack([rows, columns], axis=-1)

    def compute_min_distances(self, patches: np.ndarray) -> np.ndarray:
        """Return each patch's distance to its nearest descriptor in each image, as [images, patches]."""
        # Appending each descriptor's squared norm lets one matrix product rank the descriptors.
        descriptors = np.concatenate(
            [self.descriptors, _compute_squared_norms(self.descriptors)[..., None]], axis=-1
        )
        weights = np.vstack([-2 * patches.T, np.ones(len(patches), patches.dtype)])
        min_errors = np.array(
            [(image_descriptors @ weights).min(axis=0) for image_descriptors in descriptors]
        )
        return _compute_relative_distance(min_errors + _compute_squared_norms(patches), patches)

    def find_nearest_keypoints(self, patch: np.ndarray) -> np.ndarray:
        """Return the index of the descriptor nearest to `patch` in each image."""
        return ((self.descriptors - patch) ** 2).sum(axis=-1).argmin(axis=1)

    def match_template(self, patch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's minimum distance to `patch` over all positions, and that position.

        Windows are mean-centred, but their contrast is not normalized.
        """
        count, height, width, channels, size, _ = self._windows.shape
        planes = np.ascontiguousarray(np.moveaxis(self._padded, -1, 1))
        offsets = np.ravel_multi_index(tuple(np.indices((channels, size, size))), planes.shape[1:]).ravel()
        errors = np.zeros((count, height, planes.shape[-1]), np.float32)
        _add_squared_errors(
            planes.reshape(count, -1), offsets.astype(np.uint64), patch, errors.reshape(count, -1)
        )
        inside = errors[..., :width].reshape(count, -1)
        positions = np.transpose(np.unravel_index(inside.argmin(axis=1), (height, width)))
        return _compute_relative_distance(inside.min(axis=1), patch), positions

    def _normalize_patches(self, patches: np.ndarray) -> np.ndarray:
        centred = patches - patches.mean(axis=-1, keepdims=True)
        if self._normalize_contrast:
            centred /= np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), _MIN_PATCH_NORM)
        return centred


def _compute_squared_norms(patches: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", patches, patches)


def _compute_relative_distance(squared_errors: np.ndarray, patches: np.ndarray) -> np.ndarray:
    return np.sqrt(
        np.clip(
            (squared_errors + _MIN_PATCH_NORM**2) / (_compute_squared_norms(patches) + _MIN_PATCH_NORM**2),
            0,
            1,
        )
    )


@njit(cache=True, nogil=True)
def _add_squared_errors(
    images: np.ndarray, offsets: np.ndarray, patch: np.ndarray, errors: np.ndarray
) -> None:
    """Add the squared error between `patch` and each mean-centred window, whose values are at `offsets`."""
    starts = np.uint64(images.shape[1]) - offsets[-1]  # Unsigned indices let the loops vectorise.
    means = np.empty(images.shape[1], np.float32)
    for index in range(len(images)):
        image, error = images[index], errors[index]
        for start in range(starts):
            means[start] = 0
        for offset in offsets:
            for start in range(starts):
                means[start] += image[start + offset]
        for start in range(starts):
            means[start] /= np.float32(len(offsets))
        for patch_index, offset in enumerate(offsets):
            value = patch[patch_index]
            for start in range(starts):
                difference = image[start + offset] - means[start] - value
                error[start] += difference * difference


def _compute_hessian_response(grayscale: np.ndarray) -> np.ndarray:
    """Return the magnitude of the Hessian's determinant, which is 0 along a straight edge."""
    smooth = ndimage.gaussian_filter(grayscale, (0, 0.8, 0.8), truncate=2.5)
    dy, dx = np.gradient(smooth, axis=(1, 2))
    (dyy, dxy), dxx = np.gradient(dy, axis=(1, 2)), np.gradient(dx, axis=2)
    return np.abs(dyy * dxx - dxy**2)
