"""Estimates each word's effect on each class by occlusion, from forward passes alone.

Single deletions miss redundant words. The top words are therefore measured again with the highest-ranked
ones deleted, and a word's effect is the mean of its measurements.
"""

import numpy as np

from whyserve_explainers.local.perturbation import PerturbationRunner, compute_log_odds

# The fraction of top-ranked words that is deleted in each later round.
_TOP_WORD_FRACTIONS = (0.15, 0.35)
_REMEASURED_WORD_COUNT = 40
# With more distinct words than this, half of these rows delete blocks, which select the words for the rest.
_MAX_FIRST_ROUND_ROWS = 300
# A model whose log-odds no single deletion moves by this much is saturated.
_SATURATION_THRESHOLD = 0.01


class WordEffects:
    """The constructor runs the first round, which needs no target class, and sets `probabilities` [classes].

    `word_ids` [words] numbers the distinct words from 0 in order of appearance. Equal words are deleted
    together, and their effect is split evenly.
    """

    def __init__(
        self, perturbations: PerturbationRunner, word_ids: np.ndarray, mutually_exclusive: bool
    ) -> None:
        self._perturbations, self._word_ids, self._mutually_exclusive = (
            perturbations,
            word_ids,
            mutually_exclusive,
        )
        self._occurrence_counts = np.bincount(word_ids)
        count = len(self._occurrence_counts)
        self._max_rows = min(_MAX_FIRST_ROUND_ROWS, perturbations.max_batch_size)
        target_count = count if count <= self._max_rows else self._max_rows // 2
        blocks = perturbations.clip_row_count(target_count, fraction=0.5, min_count=min(count, 1))
        block_indices = np.arange(count) * blocks // max(count, 1)
        changes = self._measure_toggles(
            np.zeros(count, bool), block_indices == np.arange(blocks)[:, None], ignore_budget=True
        )
        sizes = np.bincount(block_indices)
        # Block effects only select the words to measure individually, and are never reported.
        self._block_effects = (changes / sizes[:, None])[block_indices]
        self._measurement_counts = (sizes[block_indices] == 1).astype(np.float64)
        self._totals = self._block_effects * self._measurement_counts[:, None]
        self.probabilities = perturbations.predict_masks(perturbations.create_masks([()]))[0]

    def estimate_effects(self, target: int, sign: int = 1) -> np.ndarray:
        """Return effects [words, classes] in log-odds, prioritizing words that move `target` by `sign`.

        A word that was never deleted or kept individually is NaN.
        """
        count, clip_row_count = len(self._occurrence_counts), self._perturbations.clip_row_count
        if not self._measurement_counts.all():
            weight = sign * self._block_effects[:, target]
            order = np.argsort(-np.maximum(weight, -weight / 2), kind="stable")
            order = order[self._measurement_counts[order] == 0][: self._max_rows // 2]
            self._measure_words(order[: clip_row_count(len(order), fraction=0.3)], np.zeros(count, bool))
        if count > 1 and np.abs(self._get_estimates()[:, target]).max() < _SATURATION_THRESHOLD:
            # The model is saturated, so deletions give no ranking. Score each word in isolation.
            self._measure_words(
                np.arange(clip_row_count(min(count, self._max_rows), fraction=0.4)), np.ones(count, bool)
            )
        for fraction in _TOP_WORD_FRACTIONS if count > 1 else ():
            order = np.argsort(
                -sign * self._get_estimates()[:, target] / self._occurrence_counts, kind="stable"
            )
            base_mask = np.zeros(count, bool)
            base_mask[order[: int(np.ceil(count * fraction))]] = True
            self._measure_words(
                order[: clip_row_count(min(count, _REMEASURED_WORD_COUNT), fraction=0.25)], base_mask
            )
        effects = np.where(self._measurement_counts[:, None] > 0, self._get_estimates(), np.nan)
        return (effects / self._occurrence_counts[:, None]).astype(np.float32)[self._word_ids]

    def _get_estimates(self) -> np.ndarray:
        counts = self._measurement_counts[:, None]
        return np.where(counts > 0, self._totals / np.maximum(counts, 1), self._block_effects)

    def _measure_words(self, word_ids: np.ndarray, base_mask: np.ndarray) -> None:
        if len(word_ids):
            changes = self._measure_toggles(base_mask, word_ids[:, None] == np.arange(len(base_mask)))
            changes *= np.where(base_mask[word_ids], -1, 1)[:, None]
            is_measured = ~np.isnan(changes[:, 0])
            self._totals[word_ids[is_measured]] += changes[is_measured]
            self._measurement_counts[word_ids[is_measured]] += 1

    def _measure_toggles(
        self, base_mask: np.ndarray, toggles: np.ndarray, ignore_budget: bool = False
    ) -> np.ndarray:
        """Return the decrease in log-odds [toggles, classes] when each row of `toggles` flips `base_mask`."""
        deleted = np.concatenate([base_mask[None], toggles ^ base_mask])[:, self._word_ids]
        probabilities = self._perturbations.predict_masks(deleted, ignore_budget=ignore_budget)
        odds = compute_log_odds(probabilities, self._mutually_exclusive)
        # A text without a prediction counts as the uniform distribution.
        even_odds = -np.log(odds.shape[1] - 1) if self._mutually_exclusive else 0
        if (unknown := np.isnan(odds[:, 0])).any():
            odds[unknown & self._perturbations.is_cached(deleted)] = even_odds
        return odds[0] - odds[1:]
