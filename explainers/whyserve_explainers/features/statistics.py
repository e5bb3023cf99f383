"""Streaming statistics of each feature over the training rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from whyserve_explainers.batching import Rows
from whyserve_explainers.features.concepts import Concept
from whyserve_explainers.features.maps import StreamingCorrelation
from whyserve_explainers.network.activations import Activation
from whyserve_explainers.network.merging import MergeResult
from whyserve_explainers.rules.quality import EXAMPLE_COUNT
from whyserve_explainers.rules.sample import FeatureSample
from whyserve_explainers.rules.thresholds import QUANTILE_ROWS, compute_on_thresholds

_MIN_PEAK_CORRELATION = 0.25
"""The minimum excess over chance of the median map's peak correlation. On aligned images the excess is 0.5
or more. On photos only the mean colour correlates."""


@dataclass(frozen=True)
class Feature:
    """One unit of the deployed model's feature layer, or one concept."""

    unit: int
    threshold: float
    """The value above which the feature is on. Premises have separate thresholds."""
    share_on: float
    concept: Concept | None = None
    duplicates: tuple[int, ...] = ()
    """Units that were merged into this one because they correlate positively with it."""
    complements: tuple[int, ...] = ()
    """Units that were merged into this one because they correlate negatively with it."""
    correlation: np.ndarray | None = None
    """[height, width, channels], from -1 to 1. None if the maps are near chance level."""
    most_on: tuple[int, ...] = ()
    most_off: tuple[int, ...] = ()


class FeatureStatistics:
    """Accumulates each training row once. `concepts` is empty, or has one concept for each of `ids`."""

    def __init__(
        self,
        sample: FeatureSample,
        ids: Sequence[int],
        activation: Activation,
        concepts: Sequence[Concept] = (),
    ) -> None:
        self._ids, self._concepts = ids, concepts
        self._thresholds = compute_on_thresholds(
            sample.values[:QUANTILE_ROWS, sample.get_columns(ids)], activation
        )
        self._on_counts, self._row_count = np.zeros(len(ids)), 0

    def add_batch(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._on_counts += (values > self._thresholds).sum(axis=0)
        self._row_count += len(rows)

    def build_features(self) -> tuple[Feature, ...]:
        on_rates = self._on_counts / self._row_count
        concepts: Sequence[Concept | None] = [*self._concepts] or [None] * len(self._ids)
        return tuple(
            map(Feature, self._ids, self._thresholds.tolist(), on_rates.tolist(), concepts, strict=False)
        )


class PixelStatistics(FeatureStatistics):
    """Adds pixel correlation maps, and the rows with each unit's highest and lowest activations."""

    def __init__(
        self,
        sample: FeatureSample,
        ids: Sequence[int],
        activation: Activation,
        merged: MergeResult,
        images: Rows,
    ) -> None:
        super().__init__(sample, ids, activation)
        self._units, self._images = sample.units, images
        self._groups = {int(sample.units[group.unit]): group for group in merged.groups}
        self._correlation = StreamingCorrelation()
        self._highest, self._lowest = _TopRows(len(ids)), _TopRows(len(ids))

    def add_batch(self, rows: np.ndarray, values: np.ndarray) -> None:
        super().add_batch(rows, values)
        self._correlation.add_batch(values, self._images[rows].reshape(len(rows), -1))
        self._highest.add_batch(values, rows)
        self._lowest.add_batch(-values, rows)

    def build_features(self) -> tuple[Feature, ...]:
        maps = self._correlation.compute_matrix()
        chance_level = math.sqrt(2 * math.log(maps.shape[1]) / self._row_count)
        is_significant = (
            len(maps) and np.median(np.abs(maps).max(axis=1)) > _MIN_PEAK_CORRELATION + chance_level
        )
        return tuple(
            replace(
                feature,
                duplicates=tuple(self._units[list(self._groups[feature.unit].duplicates)].tolist()),
                complements=tuple(self._units[list(self._groups[feature.unit].complements)].tolist()),
                correlation=maps[index].reshape(self._images.shape[1:]) if is_significant else None,
                most_on=tuple(self._highest.rows[index].tolist()),
                most_off=tuple(self._lowest.rows[index].tolist()),
            )
            for index, feature in enumerate(super().build_features())
        )


class _TopRows:
    """A streaming top-k: the row indices of each column's highest values."""

    def __init__(self, columns: int) -> None:
        self.values, self.rows = np.zeros((columns, 0), np.float32), np.zeros((columns, 0), np.intp)

    def add_batch(self, values: np.ndarray, rows: np.ndarray) -> None:
        if self.values.shape[1] == EXAMPLE_COUNT:
            is_candidate = (values > self.values[:, -1]).any(axis=1)
            values, rows = values[is_candidate], rows[is_candidate]
        values = np.hstack([self.values, values.T])
        rows = np.hstack([self.rows, np.broadcast_to(rows, (len(values), len(rows)))])
        best = np.argsort(-values, axis=1)[:, :EXAMPLE_COUNT]
        self.values, self.rows = np.take_along_axis(values, best, 1), np.take_along_axis(rows, best, 1)
