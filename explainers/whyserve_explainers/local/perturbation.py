"""Runs a model on copies of one text with words deleted, within a budget and a deadline."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

# Batches are sized to this fraction of the remaining time, since throughput may drop.
_TIME_FRACTION = 0.5
# Rows times words in one batch, which bounds the memory of its masks and edited texts.
_MAX_MASK_ELEMENTS = 1 << 22


class PerturbationRunner:
    """Caches the predictions for one request, so that each distinct deletion is run once.

    `run` maps masks [rows, words], true where a word is deleted, to probabilities [rows, classes]. A row is
    NaN if the model returns no prediction. `budget` counts rows. `deadline` is a `time.monotonic()` value.
    """

    def __init__(
        self,
        run: Callable[[np.ndarray], np.ndarray],
        word_count: int,
        *,
        budget: int,
        deadline: float | None = None,
        seconds_per_row: float = 0.0,
    ) -> None:
        self._run, self._budget, self._deadline = run, budget, deadline
        self._cache: dict[bytes, np.ndarray] = {}
        self.word_count, self.seconds_per_row = word_count, seconds_per_row
        self.batch_count = 0
        self.cut_short = self.out_of_time = False
        self.max_batch_size = max(_MAX_MASK_ELEMENTS // max(word_count, 1), 16)

    @property
    def forward_pass_count(self) -> int:
        return len(self._cache)

    def count_available_rows(self) -> int:
        """Return how many uncached rows the budget and the deadline allow in the next batch."""
        return max(int(min(self._budget - self.forward_pass_count, self._count_rows_before_deadline())), 0)

    def clip_row_count(self, target_count: int, fraction: float = 1.0, min_count: int = 0) -> int:
        """Clip `target_count` to `fraction` of the available rows, and set `cut_short` if that reduces it."""
        allowed = min(target_count, max(int(self.count_available_rows() * fraction), min_count))
        if allowed < target_count:
            self.cut_short = True
            self.out_of_time |= self._count_rows_before_deadline() < self._budget - self.forward_pass_count
        return allowed

    def _count_rows_before_deadline(self) -> float:
        if self._deadline is None or not self.seconds_per_row:
            return np.inf
        return (self._deadline - time.monotonic()) * _TIME_FRACTION / self.seconds_per_row

    def create_masks(self, deletions: Sequence[Iterable[int]]) -> np.ndarray:
        deleted = np.zeros((len(deletions), self.word_count), bool)
        for row, words in zip(deleted, deletions, strict=True):
            row[list(words)] = True
        return deleted

    def record_prediction(self, deleted: np.ndarray, probabilities: np.ndarray) -> None:
        """Cache `probabilities` [classes], computed elsewhere, for the mask `deleted` [words]."""
        self._cache[_create_cache_keys(deleted[None])[0]] = probabilities

    def is_cached(self, deleted: np.ndarray) -> np.ndarray:
        return np.array([key in self._cache for key in _create_cache_keys(deleted)], bool)

    def predict_masks(self, deleted: np.ndarray, *, ignore_budget: bool = False) -> np.ndarray:
        """Return probabilities [rows, classes] for `deleted` [rows, words], running at most one batch.

        Rows beyond the budget or the deadline are NaN, unless `ignore_budget` is set.
        """
        keys = _create_cache_keys(deleted)
        uncached = list({key: index for index, key in enumerate(keys) if key not in self._cache}.items())
        if not ignore_budget:
            uncached = uncached[: self.clip_row_count(len(uncached))]
        if uncached:
            start_time = time.monotonic()
            probabilities = self._run(deleted[[index for _, index in uncached]])
            self._cache.update(zip((key for key, _ in uncached), probabilities, strict=True))
            self.batch_count += 1
            seconds_per_row = (time.monotonic() - start_time) / len(uncached)
            # A small batch is mostly overhead, so it can only lower the estimate.
            if len(uncached) >= 16 or seconds_per_row < self.seconds_per_row:
                self.seconds_per_row = seconds_per_row
        unknown = np.full_like(next(iter(self._cache.values())), np.nan)
        return np.array([self._cache.get(key, unknown) for key in keys]).reshape(len(keys), len(unknown))


def _create_cache_keys(deleted: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.packbits(deleted, axis=1)]


def compute_log_odds(probabilities: np.ndarray, mutually_exclusive: bool) -> np.ndarray:
    """Return one-vs-rest log-odds [rows, classes], which unlike probabilities do not saturate."""
    values = probabilities.astype(np.float64)
    if not mutually_exclusive:
        return np.log(values + 1e-30) - np.log(1 - np.minimum(values, 1) + 3e-8)
    # Summed from both ends: subtracting a probability near 1 from the total would leave only rounding error.
    rest = np.zeros_like(values)
    rest[:, 1:] = values[:, :-1].cumsum(axis=1)
    rest[:, :-1] += values[:, :0:-1].cumsum(axis=1)[:, ::-1]
    return np.log(values + 1e-30) - np.log(rest + 1e-30)
