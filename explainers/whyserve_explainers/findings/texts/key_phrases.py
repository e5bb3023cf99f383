"""Finds the phrases that each class relies on: proposed from the data, and verified by insertion.

Candidates are selected by successive halving. The reported flip rates are measured on texts that the
selection did not use.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.batching import Progress, ignore_progress
from whyserve_explainers.confidence import compute_lower_bound
from whyserve_explainers.features.phrases import Corpus, HighlightedText, Phrase
from whyserve_explainers.findings.texts.insertion import (
    InsertionTest,
    PredictFunction,
    Predictions,
    TargetText,
)
from whyserve_explainers.findings.texts.proposals import Candidate, PhraseProposer

MIN_TEXTS = 8
"""A class is searched if this many distinct texts are predicted as it, and as many as other classes."""
MAX_TARGET_TEXTS = 200  # Measures a flip rate to within about 6 points.

_MIN_PASSES = 600  # Per class. Fewer cannot both select five phrases and evaluate them.
_ROUNDS = ((3, 0.2), (12, 0.1), (32, 0.08))
"""(texts per candidate, fraction of the passes). Words and longer phrases each get that budget."""
# For the flip rate, and for the log-odds change, which is less noisy on few texts.
_EFFECT_WEIGHTS = (1, 0.05)
_SELECTION_TEXTS = _ROUNDS[-1][0]
_EVALUATION_FRACTION, _EVALUATION_TEXTS, _RESULT_COUNT_RANGE = 0.24, 60, (5, 15)
# A phrase must flip this fraction of the texts that its best subphrase does not.
_MIN_GAIN = 0.25
# Any two strong words add up. They count as a phrase if their joint effect is this multiple of the sum, or if
# they are a collocation: (minimum number of texts, minimum ratio to the chance frequency).
_MIN_INTERACTION_RATIO, _MIN_COLLOCATION = 1.3, (5, 5)
_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class KeyPhrase:
    """Fields are named and documented as in `Phrase` of phrases.proto."""

    phrase: Phrase
    class_index: int
    flip_share: float
    flip_share_bound: float
    texts_tried: int
    occurrences: int
    examples: tuple[HighlightedText, ...]
    turned: HighlightedText | None


@dataclass(frozen=True)
class PhraseSearchResult:
    phrases: list[KeyPhrase]
    """By decreasing flip rate."""
    searched_classes: list[int]
    candidate_count: int
    proposals: PhraseProposer | None


def find_phrases(
    corpus: Corpus,
    predictions: Predictions,
    predict: PredictFunction,
    passes: int,
    random: np.random.Generator,
    progress: Progress = ignore_progress,
) -> PhraseSearchResult:
    """Find the phrases whose insertion flips the most texts to each class.

    Args:
        corpus: The tokenized texts.
        predictions: The model's predictions on `corpus`, with none missing.
        predict: Runs the model on edited texts.
        passes: The approximate budget of edited texts. Each class gets at least _MIN_PASSES.
        random: Selects the target texts and insertion points.
        progress: Called once per class.
    """
    counts = np.bincount(predictions.classes)
    searched = np.flatnonzero(np.minimum(counts, len(corpus) - counts) >= MIN_TEXTS).tolist()
    if not searched or not corpus.unigram_count:
        return PhraseSearchResult([], [], 0, None)
    proposals = PhraseProposer(corpus, predictions.log_odds, searched)
    scored_phrases: list[tuple[float, KeyPhrase]] = []
    candidate_count = 0
    for done, target in enumerate(searched):
        progress("Testing phrase insertions", done / len(searched))
        rows = random.permutation(np.flatnonzero(predictions.classes != target))[
            : _SELECTION_TEXTS + MAX_TARGET_TEXTS
        ]
        test = InsertionTest(
            predict,
            target,
            [TargetText(corpus.documents[row], random) for row in rows],
            predictions.log_odds[rows, target],
        )
        search = _ClassSearch(
            corpus, predictions.classes == target, test, max(passes // len(searched), _MIN_PASSES)
        )
        scored_phrases += search.find_phrases(proposals)
        candidate_count += search.candidate_count
    scored_phrases.sort(key=lambda scored: (-scored[1].flip_share, -scored[0]))
    return PhraseSearchResult([phrase for _, phrase in scored_phrases], searched, candidate_count, proposals)


class _ClassSearch:
    def __init__(self, corpus: Corpus, is_class: np.ndarray, test: InsertionTest, passes: int) -> None:
        self._corpus, self._is_class, self._passes = corpus, is_class, passes
        selection_count = min(_SELECTION_TEXTS, len(test.texts) // 2)
        self._selection_test, self._evaluation_test = (
            test.slice_texts(slice(selection_count)),
            test.slice_texts(slice(selection_count, None)),
        )
        self._result_count = int(
            np.clip(passes * _EVALUATION_FRACTION // _EVALUATION_TEXTS, *_RESULT_COUNT_RANGE)
        )
        self._get_phrase = functools.cache(self._build_phrase)
        # Per candidate, on the texts measured so far: [is flipped or log-odds change, texts].
        self._effects: dict[Candidate, np.ndarray] = {}

    @property
    def candidate_count(self) -> int:
        return len(self._effects)

    def find_phrases(self, proposals: PhraseProposer) -> list[tuple[float, KeyPhrase]]:
        """Return (mean log-odds change, phrase) pairs. The change breaks ties in flip rate."""
        target, capacity = self._selection_test.target, self._compute_capacity(*_ROUNDS[0])
        # A longer phrase costs about three times as much, as its subphrases are measured too.
        longer = proposals.propose_pairs(target, capacity // 6) + proposals.propose_ngrams(
            target, capacity // 6
        )
        survivors = self._run_successive_halving(
            proposals.propose_words(target, capacity), 1
        ) + self._run_successive_halving(longer, 3)
        survivors = sorted(
            filter(self._has_joint_effect, survivors),
            key=lambda candidate: tuple(-self._compute_mean_effect(candidate)),
        )
        strongest_form = {candidate.words: candidate for candidate in reversed(survivors)}
        best = [candidate for candidate in survivors if strongest_form[candidate.words] is candidate][
            : self._result_count
        ]
        test = self._evaluation_test.slice_texts(
            slice(int(self._passes * _EVALUATION_FRACTION) // self._result_count)
        )
        effects = test.insert_phrases([self._get_phrase(candidate) for candidate in best])
        return [
            (float(log_odds_change.mean()), self._build_result(candidate, test, is_flipped))
            for candidate, is_flipped, log_odds_change in zip(best, *effects, strict=True)
            if is_flipped.any()
        ]

    def _compute_capacity(self, text_count: int, budget_fraction: float) -> int:
        return int(self._passes * budget_fraction / text_count)

    def _run_successive_halving(self, candidates: list[Candidate], cost: int) -> list[Candidate]:
        for number, (text_count, budget_fraction) in enumerate(_ROUNDS):
            if number:
                ranked = sorted(candidates, key=self._compute_gain, reverse=True)
                candidates = ranked[
                    : max(self._compute_capacity(text_count, budget_fraction), self._result_count) // cost + 1
                ]
            self._measure_effects(
                [part for candidate in candidates for part in (candidate, *candidate.parts)], text_count
            )
        return candidates

    def _measure_effects(self, candidates: list[Candidate], text_count: int) -> None:
        """Extend each candidate's measurements to `text_count` texts."""
        measured_counts = {
            candidate: self._effects.setdefault(candidate, np.zeros((2, 0))).shape[1]
            for candidate in candidates
        }
        for count in sorted(set(measured_counts.values())):
            batch = [candidate for candidate in measured_counts if measured_counts[candidate] == count]
            effects = np.stack(
                self._selection_test.slice_texts(slice(count, text_count)).insert_phrases(
                    list(map(self._get_phrase, batch))
                ),
                1,
            )
            for candidate, new_effects in zip(batch, effects, strict=True):
                self._effects[candidate] = np.hstack([self._effects[candidate], new_effects])

    def _compute_mean_effect(self, candidate: Candidate, reference: Candidate | None = None) -> np.ndarray:
        """Return the flip rate and the mean log-odds change, on the texts measured for `reference`."""
        return self._effects[candidate][:, : self._effects[reference or candidate].shape[1]].mean(axis=1)

    def _compute_gain(self, candidate: Candidate) -> float:
        effect, *parts = (
            self._compute_mean_effect(part, candidate) @ _EFFECT_WEIGHTS
            for part in (candidate, *candidate.parts)
        )
        return effect - (sum if candidate.is_gapped else max)([0, *np.maximum(parts, 0)])

    def _has_joint_effect(self, candidate: Candidate) -> bool:
        if not candidate.parts:
            return True
        flip_rate, log_odds_change = self._compute_mean_effect(candidate)
        parts = np.array([self._compute_mean_effect(part, candidate) for part in candidate.parts]).clip(min=0)
        best = parts[:, 0].max()
        is_joint = (
            log_odds_change
            >= _MIN_INTERACTION_RATIO
            * parts[[len(subphrase.words) == 1 for subphrase in candidate.parts], 1].sum()
        )
        return bool(
            flip_rate - best > _MIN_GAIN * (1 - best) and (is_joint or self._is_collocation(candidate))
        )

    def _is_collocation(self, candidate: Candidate) -> bool:
        corpus = self._corpus
        text_count = (
            0
            if self._get_phrase(candidate).gap
            else len(set(corpus.document_indices[corpus.find_offsets(candidate.words)]))
        )
        frequencies = [len(corpus.find_offsets((word,))) / len(corpus.words) for word in candidate.words]
        return text_count >= max(
            _MIN_COLLOCATION[0], _MIN_COLLOCATION[1] * math.prod(frequencies) * len(corpus.words)
        )

    def _build_phrase(self, candidate: Candidate) -> Phrase:
        corpus = self._corpus
        if candidate.is_gapped:
            positions = corpus.find_pair_offsets(*candidate.words)
            # The model may respond to the pair only at the distances that occur in the data.
            if gap := int(np.quantile(np.diff(positions), 0.5, method="lower")) - 1:
                return Phrase(tuple(corpus.get_surface_form((word,)) for word in candidate.words), gap)
        return Phrase((corpus.get_surface_form(candidate.words),))

    def _build_result(self, candidate: Candidate, test: InsertionTest, is_flipped: np.ndarray) -> KeyPhrase:
        corpus, phrase = self._corpus, self._get_phrase(candidate)
        positions = (
            corpus.find_pair_offsets(*candidate.words)
            if phrase.gap
            else corpus.find_offsets(candidate.words)[:, None]
        )
        texts, first = np.unique(corpus.document_indices[positions[:, 0]], return_index=True)
        length = 1 if phrase.gap else len(candidate.words)
        examples = tuple(
            HighlightedText(
                corpus.documents[texts[index]].text,
                tuple(corpus.get_span(position, length) for position in positions[first[index]]),
            )
            for index in np.flatnonzero(self._is_class[texts])[:_EXAMPLE_COUNT]
        )
        metrics = (
            float(is_flipped.mean()),
            compute_lower_bound(is_flipped.sum(), len(is_flipped)),
            len(is_flipped),
            len(texts),
        )
        return KeyPhrase(phrase, test.target, *metrics, examples, test.select_example(phrase, is_flipped))
