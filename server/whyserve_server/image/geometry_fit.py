"""Fits rows and columns to the measured receptive fields of a tensor, and checks them on other inputs."""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.image.geometry import AxisGeometry, Geometry
from whyserve_server.image.preprocessing import ImagePreprocessor
from whyserve_server.image.sensitivity import Sensitivity, SensitivityProbe

_LARGE_VALUE_COUNT = 150_000  # One probe image suffices for such a tensor. Smaller ones get more.
_MAX_IMAGE_COUNT = 5
_MAX_EXTRA_TOKENS = 16  # Class, distillation and register tokens. With more, a lower layer is used.
_MIN_LINE_WEIGHT = 0.1  # Relative to the most sensitive row or column. Below it, one reads only padding.
_MIN_CONCENTRATION = 0.2  # 1 for a single pixel, and 0 for a uniform dependence on the whole axis.
_MAX_RESIDUAL = 0.5  # In cells, from equally spaced centers.
_CHECK_POSITIONS = ((0.15, 0.38), (0.38, 0.85), (0.62, 0.15), (0.85, 0.62))  # No flip or turn fixes any.
_MAX_OUTSIDE_RESPONSE = 0.5  # To the pixels that no cell covers, relative to the other pixels.
_MIN_LOCAL_RESPONSE = 0.5  # Of the strongest cell's, for the cells around a perturbed position.


def measure_geometry(
    graph: InlinedGraph, preprocessor: ImagePreprocessor, tensor: tf.Tensor, value_count: int
) -> Geometry | None:
    """Return None unless the cells read rows and columns of the image. `value_count` is per image."""
    height, width, _ = preprocessor.shape
    image_count = min(math.ceil(math.sqrt(_LARGE_VALUE_COUNT / value_count)), _MAX_IMAGE_COUNT)
    probe = SensitivityProbe(graph, preprocessor, tensor)
    geometry = fit_geometry(probe.measure_sensitivity(image_count))
    checks = (check_cell_positions, check_coverage)
    if geometry and all(
        check(geometry, probe, (height, width), max(image_count // 2, 1)) for check in checks
    ):
        return geometry
    return None


def fit_geometry(sensitivities: dict[bool, Sensitivity]) -> Geometry | None:
    """`sensitivities` has an entry for each value of `channels_first`."""
    if not all(np.isfinite(entry.moments).all() and entry.energy.any() for entry in sensitivities.values()):
        return None
    normalized = {key: _normalize_moments(entry) for key, entry in sensitivities.items()}
    deviations = {key: _center_moments(*entry) for key, entry in normalized.items()}
    # With the wrong channel axis, the cells differ along at most one axis of the image.
    channels_first = max(deviations, key=lambda key: (np.abs(deviations[key]) ** 2).mean(axis=1).min())
    weights, moments = normalized[channels_first]
    indices = max(
        _generate_layouts(sensitivities[channels_first].energy.shape),
        key=lambda layout: _compute_explained_variance(deviations[channels_first], layout),
        default=None,
    )
    if indices is None:
        return None
    vertical = _fit_axis(weights[indices], moments[0, indices])
    horizontal = _fit_axis(weights[indices.T], moments[1, indices.T])
    if vertical is None or horizontal is None:
        return None
    return Geometry(channels_first, indices[np.ix_(vertical[0], horizontal[0])], vertical[1], horizontal[1])


def check_cell_positions(
    geometry: Geometry, probe: SensitivityProbe, image_size: tuple[int, int], image_count: int
) -> bool:
    """Perturb the pixels of single cells, and return whether those cells or their neighbors respond most."""
    masks, neighborhoods = [], []
    for position in _CHECK_POSITIONS:
        pixels, lines = [], []
        axes = zip((geometry.vertical, geometry.horizontal), position, image_size, strict=True)
        for axis, fraction, size in axes:
            center = axis.centers[int(fraction * len(axis.centers))]
            pixels.append(np.abs(np.arange(size) + 0.5 - center * size) <= max(axis.spacing * size / 2, 0.5))
            lines.append(np.abs(axis.centers - center) <= max(1.5 * axis.spacing, 1 / size))
        masks.append(np.outer(*pixels))
        neighborhoods.append(geometry.cell_indices[np.ix_(*lines)])
    energy = probe.measure_energy(masks, image_count, geometry.channels_first)
    local = np.array([response[cells].max() for response, cells in zip(energy, neighborhoods, strict=True)])
    strongest = energy[:, geometry.cell_indices].max(axis=(1, 2))
    # A ReLU may be inactive at one position, but a check without responses has verified nothing.
    return bool(
        2 * np.count_nonzero(local) >= len(local) and (local >= _MIN_LOCAL_RESPONSE * strongest).all()
    )


def check_coverage(
    geometry: Geometry, probe: SensitivityProbe, image_size: tuple[int, int], image_count: int
) -> bool:
    """Return whether the cells respond little to the pixels that their maps leave at 0."""
    is_covered = np.outer(
        *(
            np.abs(np.arange(size)[:, None] + 0.5 - axis.centers * size).min(axis=1)
            <= 1.5 * axis.spacing * size + 1
            for axis, size in zip((geometry.vertical, geometry.horizontal), image_size, strict=True)
        )
    )
    if is_covered.all():
        return True
    energy = probe.measure_energy([is_covered, ~is_covered], image_count, geometry.channels_first)
    inside, outside = energy[:, geometry.cell_indices].sum(axis=(1, 2))
    return bool(outside <= _MAX_OUTSIDE_RESPONSE * inside)


def _normalize_moments(sensitivity: Sensitivity) -> tuple[np.ndarray, np.ndarray]:
    """Return weights [cells] and weighted moments [2, cells]. Weights stop at 1, so no outlier dominates."""
    energy = sensitivity.energy.ravel()
    scale = np.maximum(energy, np.quantile(energy[energy > 0], 0.9) / 4)
    return energy / scale, sensitivity.moments.reshape(2, -1) / scale


def _center_moments(weights: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return moments - weights * moments.sum(axis=1, keepdims=True) / weights.sum()


def _generate_layouts(cell_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield each [height, width] arrangement of cell indices. Extra tokens may precede or follow patches."""
    indices = np.arange(math.prod(cell_shape))
    if len(cell_shape) == 2:
        yield from (indices.reshape(cell_shape), indices.reshape(cell_shape).T)
        return
    for patch_count in range(len(indices), max(len(indices) - _MAX_EXTRA_TOKENS, 4) - 1, -1):
        widths = np.arange(2, patch_count // 2 + 1)
        for width in widths[patch_count % widths == 0]:
            for offset in range(len(indices) - patch_count + 1):
                layout = indices[offset : offset + patch_count].reshape(-1, width)
                yield from (layout, layout.T)


def _compute_explained_variance(deviations: np.ndarray, layout: np.ndarray) -> float:
    """Return the sum of squares that one y per row and one x per column explain."""
    row_sums, column_sums = deviations[0, layout].sum(axis=1), deviations[1, layout].sum(axis=0)
    height, width = layout.shape
    return float(np.vdot(row_sums, row_sums).real / width + np.vdot(column_sums, column_sums).real / height)


def _fit_axis(weights: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, AxisGeometry] | None:
    """From [lines, cells per line], return the lines that read the image, sorted, and their geometry."""
    weights, moments = weights.sum(axis=1), moments.sum(axis=1)
    is_sensitive = weights > _MIN_LINE_WEIGHT * weights.max()
    lines = np.flatnonzero(is_sensitive & (np.abs(moments) > _MIN_CONCENTRATION * weights))
    if len(lines) < 2 or 2 * len(lines) <= is_sensitive.sum():
        return None
    centers = np.unwrap(np.angle(moments[lines])) / (2 * np.pi)
    slope, intercept = np.polyfit(lines, centers, 1, w=np.sqrt(weights[lines]))
    if np.abs(intercept + slope * lines - centers).max() <= _MAX_RESIDUAL * abs(slope):
        centers, spacing = intercept + slope * lines, abs(slope)
    else:  # Such as after reflection padding, or where cells in wide padding read the image's edge.
        steps, step_weights = (
            np.abs(np.diff(centers) / np.diff(lines)),
            weights[lines[1:]] * weights[lines[:-1]],
        )
        spacing = np.quantile(steps, 0.5, weights=step_weights, method="inverted_cdf")
    if spacing * len(lines) < 0.01:  # All lines read the same position.
        return None
    centers -= np.floor(centers.mean())
    # A center just outside the image is an edge cell. One further out was rolled to the opposite edge.
    is_rolled = np.abs(centers - 0.5) > 0.5 + min(spacing / 2, 0.05)
    centers = np.where(is_rolled, centers % 1, centers.clip(0, 1))
    order = np.argsort(centers, kind="stable")
    return lines[order], AxisGeometry(centers[order], float(spacing))
