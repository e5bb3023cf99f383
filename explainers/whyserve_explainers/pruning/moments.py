"""Second moments of a consumer's inputs and of the output gradient with respect to them."""

import numpy as np

from whyserve_explainers.pruning.dependency_graph import Axis

# Above this, a flattened feature map is handled per spatial position, as the cost is cubic.
_MAX_FEATURES = 2048
_MAX_ROWS_PER_BATCH = 4096  # Neighbouring positions of a large image are highly correlated.
# Relative to the diagonal. The second applies in full when features equal rows, where any fit is exact.
_MIN_DAMPING, _SMALL_SAMPLE_DAMPING = 1e-5, 0.05


class Moments:
    """`positions` [spatial positions, columns] has each column's index among the consumer's features.

    Rows are weighted by their gradient norm, which excludes padding and positions without influence.
    """

    def __init__(self, units: Axis) -> None:
        self.positions = np.arange(len(units))[None]
        counts = np.unique(units, return_counts=True)[1]
        if len(units) > _MAX_FEATURES and counts.min() == counts.max() > 1:
            self.positions = np.argsort(units, kind="stable").reshape(len(counts), -1).T
        self.units = units[self.positions[0]]
        self._values, self._gradients = (np.zeros((len(self.units),) * 2, np.float32) for _ in range(2))
        self._weight = self._squared_weight = self._row_count = self._sampled_row_count = 0.0

    def add_batch(self, values: np.ndarray, gradients: np.ndarray, rng: np.random.Generator) -> None:
        """Accumulate `values` and `gradients`, both [rows, features]."""
        if len(self.positions) > 1:
            values, gradients = (
                array[:, self.positions].reshape(-1, len(self.units)) for array in (values, gradients)
            )
        norms = np.sqrt(np.einsum("ij,ij->i", gradients, gradients))
        rows = np.flatnonzero(norms > 0)
        self._row_count += len(rows)
        if len(rows) > _MAX_ROWS_PER_BATCH:
            rows = rng.choice(rows, _MAX_ROWS_PER_BATCH, replace=False)
        roots = np.sqrt(norms[rows, None])
        values, gradients = values[rows] * roots, gradients[rows] / roots
        self._values += values.T @ values
        self._gradients += gradients.T @ gradients
        self._sampled_row_count += len(rows)
        self._weight += float(norms[rows].sum())
        self._squared_weight += float(np.square(norms[rows], dtype=np.float64).sum())

    @property
    def values(self) -> np.ndarray:
        """The input moments, damped to stay invertible with dead units or few rows."""
        matrix = self._values.astype(np.float64)
        damping = _MIN_DAMPING + _SMALL_SAMPLE_DAMPING * len(matrix) / self._effective_rows
        diagonal = matrix.diagonal()
        np.fill_diagonal(matrix, diagonal + damping * (diagonal + 1e-3 * diagonal.mean()) + 1e-30)
        return matrix

    @property
    def gradients(self) -> np.ndarray:
        """The gradient moments, scaled so that trace(gradients @ input error moments) is the saliency."""
        return self._gradients * np.float64(
            self._row_count / (self._sampled_row_count or 1) / self._effective_rows
        )

    def release_gradients(self) -> None:
        """Call after ranking. For a Transformer, these matrices take hundreds of megabytes."""
        del self._gradients

    @property
    def _effective_rows(self) -> float:
        return self._weight**2 / self._squared_weight if self._squared_weight else 1.0
