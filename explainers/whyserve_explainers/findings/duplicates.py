"""Detects exact and re-encoded duplicate images with a random projection and a k-d tree."""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from whyserve_explainers.batching import Rows, iter_batches, read_rows

MAX_RELATIVE_DISTANCE = 0.08
"""Relative to the RMS distance between images. JPEG at quality 75 is below it; MNIST pairs are above."""

_SKETCH_SIZE = 12  # Few enough dimensions for an efficient k-d tree search.
_SKETCH_SLACK = 1.7  # A projection of that size stretches a distance by more with probability 1 in 2,000.
_LEAF_SIZE = 32  # In 12 dimensions, brute force on a leaf is faster than splitting it further.
_NEIGHBOUR_COUNT = 4  # Enough to connect many duplicates of one image transitively.


def group_duplicate_images(
    images: Rows, labels: np.ndarray, on_progress: Callable[[int], None] = lambda done: None
) -> np.ndarray:
    """Return, for each image, the first row of its duplicate group (its own row if it is unique).

    Images with different labels are duplicates only if identical, as a small defect may define the class.

    Args:
        images: [images, height, width, channels].
        labels: [images] class indices, -1 if unlabelled.
        on_progress: Receives the number of images read so far.
    """
    count, size = images.shape[0], math.prod(images.shape[1:])
    sketches = _compute_sketches(images, on_progress)
    radius = MAX_RELATIVE_DISTANCE * math.sqrt(2 * sketches.var(axis=0, dtype=np.float64).sum())
    # Equal points would make the k-d tree search quadratic.
    distinct, first_rows, inverse = np.unique(sketches, axis=0, return_index=True, return_inverse=True)
    query_rows, neighbour_rows = first_rows[_find_close_pairs(distinct, radius)]
    pairs = np.hstack([[query_rows, neighbour_rows], [np.arange(count), first_rows[inverse.ravel()]]])
    pairs = np.unique(np.sort(pairs[:, pairs[0] != pairs[1]], axis=0), axis=1)

    is_duplicate = np.zeros(pairs.shape[1], bool)
    for batch in iter_batches(np.arange(pairs.shape[1]), size):
        first, second = pairs[:, batch]
        distances = np.linalg.norm(_read_flattened(images, first) - _read_flattened(images, second), axis=1)
        may_differ = (labels[first] == labels[second]) | (labels[first] < 0) | (labels[second] < 0)
        is_duplicate[batch] = distances <= radius * may_differ
    links = coo_array((np.ones(is_duplicate.sum()), tuple(pairs[:, is_duplicate])), shape=(count, count))
    _, groups = connected_components(links, directed=False)
    return np.unique(groups, return_index=True)[1][groups]


def _find_close_pairs(sketches: np.ndarray, radius: float) -> np.ndarray:
    """Return [2, pairs] of row indices whose images may be within `radius` of each other."""
    tree = KDTree(sketches, _LEAF_SIZE)
    # Querying in tree order with `eps` takes 7 s instead of 2 minutes for 600,000 images. It raises the miss
    # rate for duplicates at exactly `radius` from 1 in 700 to 1 in 500.
    _, neighbours = tree.query(
        sketches[tree.indices],
        1 + _NEIGHBOUR_COUNT,
        eps=_SKETCH_SLACK - 1,
        distance_upper_bound=_SKETCH_SLACK * radius,
        workers=-1,
    )
    query_indices, rank = np.nonzero(neighbours < len(sketches))
    return np.array([tree.indices[query_indices], neighbours[query_indices, rank]])


def _compute_sketches(images: Rows, on_progress: Callable[[int], None]) -> np.ndarray:
    """Apply a Gaussian random projection, which approximately preserves distances."""
    count, size = images.shape[0], math.prod(images.shape[1:])
    projection = np.random.default_rng(0).standard_normal((size, _SKETCH_SIZE), np.float32) / math.sqrt(
        _SKETCH_SIZE
    )
    sketches = np.empty((count, _SKETCH_SIZE), np.float32)
    for rows in iter_batches(np.arange(count), size):
        on_progress(int(rows[0]))
        sketches[rows] = _read_flattened(images, rows) @ projection
    return sketches


def _read_flattened(images: Rows, rows: np.ndarray) -> np.ndarray:
    return read_rows(images, rows).reshape(len(rows), -1).astype(np.float32)
