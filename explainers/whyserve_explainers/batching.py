"""Batched reading of a data set, so that memory use is independent of its size."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

Progress = Callable[[str, float], None]
"""Callback that receives the stage name and its completed fraction. It may raise to cancel the work."""

_MAX_BATCH_VALUES = 1 << 22  # 16 MB of float32.
_MAX_BATCH_ROWS = 4096  # Keeps progress reports frequent when rows are small.


class Rows(Protocol):
    """A data set's inputs, such as [images, height, width, channels]. Indices must be ascending."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def read_rows(source: Rows, rows: np.ndarray) -> np.ndarray:
    """Return `source[rows]` for indices in any order, with repeats allowed."""
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    return source[unique_rows][inverse]


def iter_batches(rows: np.ndarray, values_per_row: int, *, copies_per_row: int = 1) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `rows` whose inputs take bounded memory.

    Args:
        rows: Row indices.
        values_per_row: Number of values in one row's input.
        copies_per_row: Number of inputs that the caller derives from each row.
    """
    batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // values_per_row) // copies_per_row)
    for start in range(0, len(rows), batch_size):
        yield rows[start : start + batch_size]


def ignore_progress(stage: str, fraction: float) -> None:
    """The default `Progress` callback, which does nothing."""
