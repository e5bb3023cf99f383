"""Correlation maps (Eq. 2 of the image paper), and the rule maps and synthetic images built from them."""

from collections.abc import Mapping

import numpy as np

from whyserve_explainers.rules.ruleset import Rule


class StreamingCorrelation:
    """Pearson's correlation of every left column with every right column, accumulated over batches."""

    _row_count = 0

    def add_batch(self, left: np.ndarray, right: np.ndarray) -> None:
        if not self._row_count:
            # Centring on the first batch's mean avoids cancellation, and makes a constant column exactly 0.
            self._origins = [side.mean(axis=0, dtype=np.float64).astype(np.float32) for side in (left, right)]
            self._sums = [np.zeros(side.shape[1]) for side in (left, right)]
            self._squares = [np.zeros(side.shape[1]) for side in (left, right)]
            self._products = np.zeros((left.shape[1], right.shape[1]))
        sides = [left - self._origins[0], right - self._origins[1]]
        for side, sums, squares in zip(sides, self._sums, self._squares, strict=True):
            sums += side.sum(axis=0)
            squares += np.einsum("rc,rc->c", side, side)
        self._products += sides[0].T @ sides[1]
        self._row_count += len(left)

    def compute_matrix(self) -> np.ndarray:
        """Return float32 [left columns, right columns]. A constant column has correlation 0."""
        norms = [
            np.sqrt(np.maximum(squares - sums**2 / self._row_count, 0))
            for sums, squares in zip(self._sums, self._squares, strict=True)
        ]
        scale = np.outer(*norms)
        covariance = self._products - np.outer(*self._sums) / self._row_count
        correlation = np.divide(covariance, scale, out=np.zeros_like(scale), where=scale > 0)
        return correlation.clip(-1, 1).astype(np.float32)


def compute_rule_map(rule: Rule, maps: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the mean of the premises' maps, negated for premises that require a low value."""
    return np.mean([maps[p.unit] if p.on else -maps[p.unit] for p in rule.premises], axis=0)


def sample_images(
    rule: Rule, units: list[int], maps: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Return [count, *map shape], from 0 to 1. `maps` has one correlation map for each of `units`.

    Each image is the sum of the premises' signed maps, and of the other maps at uniform weights in [-1, 1].
    """
    weights = random.uniform(-1, 1, (count, len(units))).astype(np.float32)
    weights[:, [units.index(premise.unit) for premise in rule.premises]] = 0
    for premise in rule.premises:
        weights[:, units.index(premise.unit)] += 1 if premise.on else -1
    return normalize_range(np.tensordot(weights, maps, axes=1))


def normalize_range(images: np.ndarray) -> np.ndarray:
    """Min-max scale each image to [0, 1]. A constant image becomes 0."""
    axes = tuple(range(1, images.ndim))
    shifted = images - images.min(axis=axes, keepdims=True)
    return shifted / np.maximum(shifted.max(axis=axes, keepdims=True), np.float32(1e-30))
