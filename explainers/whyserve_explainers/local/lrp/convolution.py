"""The convolution and max-pooling of a text CNN.

The product of embedding and kernel is precomputed per token id, so a convolution is a sum of table rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numba import njit

from whyserve_explainers.network.activations import Activation, activate, activate_scalar

# Ids beyond this table size are projected per text. Vocabularies are sorted by frequency, so those are rare.
MAX_TABLE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Branch:
    """One convolution: `activation(window . kernel + bias) * scale + shift`, then the maximum over windows.

    `embedding` is [ids, dimensions] and `kernel` is [width, dimensions, filters]. `left` and `right` count
    the zero vectors that the convolution adds at each end.
    """

    embedding: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    activation: Activation = field(default_factory=Activation)
    scale: np.ndarray | float = 1.0
    shift: np.ndarray | float = 0.0
    left: int = 0
    right: int = 0


_LAYOUT = np.dtype(
    [
        *((name, np.int64) for name in ("width", "left", "right", "filters", "first_filter", "first_column")),
        ("function", np.int64),
        ("alpha", np.float64),
        ("pool_first", np.int64),
    ]
)
BIAS, SCALE, SHIFT = range(3)
_MIN_FLOAT = np.float32(-3e38)


class Convolution:
    def __init__(self, branches: Sequence[Branch]) -> None:
        self.layout = np.zeros(len(branches), _LAYOUT)
        self._projections, terms = [], []
        first_filter = first_column = 0
        for index, branch in enumerate(branches):
            width, dimensions, filters = branch.kernel.shape
            # A strictly increasing activation preserves the order, so it can be applied after pooling.
            pool_first = branch.activation.is_strictly_increasing and np.all(np.greater(branch.scale, 0))
            self.layout[index] = (
                *(width, branch.left, branch.right, filters, first_filter, first_column),
                *(branch.activation.function, branch.activation.alpha, pool_first),
            )
            self._projections.append(
                (branch.embedding, branch.kernel.transpose(1, 0, 2).reshape(dimensions, -1))
            )
            terms.append(np.broadcast_arrays(branch.bias, branch.scale, branch.shift))
            first_filter, first_column = first_filter + filters, first_column + width * filters
        self.terms = np.concatenate(terms, axis=1, dtype=np.float32)
        self.id_count = min(len(branch.embedding) for branch in branches)
        self.min_input_length = int((self.layout["width"] - self.layout["left"] - self.layout["right"]).max())
        self.table = self._project_ids(np.arange(min(self.id_count, MAX_TABLE_BYTES // (4 * first_column))))
        self._no_rows = self.table[:0].copy()
        if len(self.table) == self.id_count:
            self._projections.clear()

    def _project_ids(self, ids: np.ndarray) -> np.ndarray:
        parts = [embedding[ids] @ kernel for embedding, kernel in self._projections]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def look_up_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each id's row index, and the rows for ids beyond the table, which are indexed after it."""
        if not self._projections:
            return ids, self._no_rows
        is_rare = ids >= len(self.table)
        rare, rare_indices = np.unique(ids[is_rare], return_inverse=True)
        rows = ids.copy()
        rows[is_rare] = len(self.table) + rare_indices
        return rows, self._project_ids(rare)


@njit(cache=True, fastmath=True)
def convolve_and_pool(
    rows: np.ndarray, table: np.ndarray, extra_rows: np.ndarray, layout: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and starts [2, filters] of each filter's top two windows. The first wins ties."""
    pooled = np.full((2, terms.shape[1]), _MIN_FLOAT)
    starts = np.zeros((2, terms.shape[1]), np.int32)
    window = np.empty(terms.shape[1], np.float32)
    for branch in layout:
        filters, first = np.uint64(branch.filters), np.uint64(branch.first_filter)
        repeats = 0
        for start in range(-branch.left, len(rows) + branch.right - branch.width + 1):
            last = start + branch.width - 1
            repeats = repeats + 1 if 0 < last < len(rows) and rows[last] == rows[last - 1] else 0
            if repeats > branch.width:  # The same window for a third time, as in a run of padding.
                continue
            for f in range(filters):
                window[f] = terms[BIAS, first + f]
            for position in range(max(start, 0), min(last + 1, len(rows))):
                row, column = rows[position], branch.first_column + (position - start) * branch.filters
                if row < len(table):
                    _add_row(window, table, row, column, filters)
                else:
                    _add_row(window, extra_rows, row - len(table), column, filters)
            if not branch.pool_first:
                activate(branch.function, branch.alpha, window, branch.filters)
                for f in range(filters):
                    window[f] = window[f] * terms[SCALE, first + f] + terms[SHIFT, first + f]
            window_start = np.int32(start)
            for f in range(filters):
                value, best, second = window[f], pooled[0, first + f], pooled[1, first + f]
                best_start, second_start = starts[0, first + f], starts[1, first + f]
                starts[1, first + f] = (
                    best_start if value > best else (window_start if value > second else second_start)
                )
                starts[0, first + f] = window_start if value > best else best_start
                pooled[1, first + f] = max(second, min(value, best))
                pooled[0, first + f] = max(value, best)
        for f in range(first, first + filters):
            if pooled[1, f] == _MIN_FLOAT:  # There was only one window.
                pooled[1, f], starts[1, f] = pooled[0, f], starts[0, f]
            for rank in range(2 * branch.pool_first):
                activated = activate_scalar(branch.function, branch.alpha, np.float64(pooled[rank, f]))
                pooled[rank, f] = activated * terms[SCALE, f] + terms[SHIFT, f]
    return pooled, starts


@njit(cache=True, fastmath=True, inline="always")
def _add_row(window: np.ndarray, table: np.ndarray, row: int, column: int, count: int) -> None:
    # Unsigned indices avoid Numba's negative-index check, which prevents vectorization.
    for f in range(np.uint64(count)):
        window[f] += table[np.uint64(row), np.uint64(column) + f]
