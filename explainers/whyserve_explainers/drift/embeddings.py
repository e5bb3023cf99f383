"""Low-dimensional embeddings of pooled rows, for the permutation test and for clustering."""

from collections.abc import Sequence

import numpy as np

from whyserve_explainers.drift.attributes import Property

_MAX_UNITS = 512  # A wider layer is projected at random, since the eigendecomposition is cubic.
_COMPONENT_COUNT = 48
_MIN_RELATIVE_VARIANCE = 1e-9  # Of the sum of squares. Less is rounding error, which depends on the batch.


def embed_activations(activations: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the leading principal components of `activations` [rows, units]. NaN is read as 0."""
    activations = np.nan_to_num(activations, posinf=0, neginf=0)
    if (unit_count := activations.shape[1]) > _MAX_UNITS:
        activations = activations @ random.standard_normal((unit_count, _MAX_UNITS), np.float32)
    return _compute_components(activations)


def embed_properties(properties: Sequence[Property]) -> np.ndarray:
    """Return the principal components of the properties' ranks, which no outlier can dominate."""
    columns = []
    for measure in properties:
        _, inverse, counts = np.unique(measure.values, return_inverse=True, return_counts=True)
        columns.append((np.cumsum(counts) - counts / 2)[inverse] / len(inverse))
    return _compute_components(np.stack(columns, axis=1))


def whiten_components(components: np.ndarray) -> np.ndarray:
    """Scale `components` so that a mean shift's squared norm is a ridge-regularized Hotelling statistic."""
    variances = components.var(axis=0)
    return components / np.sqrt(variances + np.median(variances)) if components.size else components


def _compute_components(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=0, dtype=np.float64)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    directions = directions[:, variances > _MIN_RELATIVE_VARIANCE * np.square(values, dtype=np.float64).sum()]
    return (centred @ directions[:, -_COMPONENT_COUNT:]).astype(np.float32)
