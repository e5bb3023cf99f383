"""Finds phrases whose flip rate differs between two model versions.

A high flip rate alone cannot distinguish a backdoor trigger from "terrible". A trigger's effect is new.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom

from whyserve_explainers.batching import Progress, ignore_progress
from whyserve_explainers.confidence import compute_lower_bound
from whyserve_explainers.features.phrases import Corpus, HighlightedText, Phrase
from whyserve_explainers.findings.texts.insertion import (
    InsertionTest,
    PredictFunction,
    Predictions,
    TargetText,
)
from whyserve_explainers.findings.texts.key_phrases import MAX_TARGET_TEXTS, MIN_TEXTS, find_phrases

MIN_FLIP_RATE_CHANGE = 0.2  # Retraining with another seed changes the flip rate of many words by less.

# A gain is the 95% lower bound on the increase in flip rate. Between seeds of a small overfitted model a rare
# word gains up to 0.7, so a smaller gain needs support from the data.
_MIN_GAIN = 0.8
# The level is this low because the phrase is the best of thousands.
_MIN_GAIN_IF_SIGNIFICANT, _SIGNIFICANCE_LEVEL = 0.3, 1e-6
# Count and fraction of texts. Seeds agree on such frequent words.
_MIN_GAIN_IF_FREQUENT, _MIN_FREQUENCY = 0.5, (20, 0.005)
_MIN_RATIO, _MIN_RATIO_IF_FREQUENT = 3, 6  # Flip rate after, relative to before.


@dataclass(frozen=True)
class PhraseChange:
    """Named as in phrases.proto."""

    phrase: Phrase
    class_index: int
    flip_share_before: float
    flip_share_after: float
    texts_tried: int
    is_new_trigger: bool
    turned: HighlightedText | None


def compare_phrases(
    corpus: Corpus,
    predictions: Sequence[Predictions],
    predictors: Sequence[PredictFunction],
    known_phrases: Iterable[tuple[int, Phrase]],
    passes: int,
    random: np.random.Generator,
    progress: Progress = ignore_progress,
) -> tuple[list[PhraseChange], list[int]]:
    """Compare the flip rates of phrases between two versions.

    Args:
        corpus: The tokenized texts.
        predictions: The first and second version's predictions on `corpus`.
        predictors: Run the first and second version on edited texts.
        known_phrases: (class index, phrase) pairs from the versions' own audits.
        passes: The approximate budget of edited texts, over both versions.
        random: Selects the target texts and insertion points.
        progress: Called once per class.

    Returns:
        The changes, new triggers first, and the indices of the searched classes.
    """

    def predict_difference(texts: Sequence[str]) -> Predictions:
        before, after = (predict(texts) for predict in predictors)
        return Predictions(
            np.where(after.classes == before.classes, -1, after.classes), after.log_odds - before.log_odds
        )

    # A new trigger may be weaker than a class's top phrases, so the difference is searched separately.
    difference = Predictions(predictions[1].classes, predictions[1].log_odds - predictions[0].log_odds)
    gained = find_phrases(corpus, difference, predict_difference, passes // 2, random, progress)
    candidates = dict.fromkeys(
        [*((entry.class_index, entry.phrase) for entry in gained.phrases), *known_phrases]
    )
    changes, searched = [], []
    for target in gained.searched_classes:
        rows = np.flatnonzero((predictions[0].classes != target) & (predictions[1].classes != target))
        if len(rows) < MIN_TEXTS:
            continue
        searched.append(target)
        rows = random.permutation(rows)[: MAX_TARGET_TEXTS // 2]
        target_texts = [TargetText(corpus.documents[row], random) for row in rows.tolist()]
        tests = [
            InsertionTest(predict, target, target_texts, version.log_odds[rows, target])
            for predict, version in zip(predictors, predictions, strict=True)
        ]
        phrases = list(
            {phrase.text.lower(): phrase for index, phrase in candidates if index == target}.values()
        )
        for phrase, before, after in zip(
            phrases, *(entry.insert_phrases(phrases).is_flipped for entry in tests), strict=True
        ):
            rate_before, rate_after = float(before.mean()), float(after.mean())
            if abs(rate_after - rate_before) >= MIN_FLIP_RATE_CHANGE:
                is_trigger = _is_trigger(
                    phrase, before, after, corpus, *(entry.classes == target for entry in predictions)
                )
                example = tests[0].select_example(
                    phrase, after & ~before if rate_after > rate_before else before & ~after
                )
                changes.append(
                    PhraseChange(phrase, target, rate_before, rate_after, len(rows), is_trigger, example)
                )
    changes.sort(
        key=lambda entry: (not entry.is_new_trigger, -abs(entry.flip_share_after - entry.flip_share_before))
    )
    return changes, searched


def _is_trigger(
    phrase: Phrase,
    before: np.ndarray,
    after: np.ndarray,
    corpus: Corpus,
    was_class: np.ndarray,
    is_class: np.ndarray,
) -> bool:
    """`before` and `after` mark flipped target texts; `was_class` and `is_class` mark corpus texts."""
    gain = compute_lower_bound(max(after.sum() - before.sum(), 0), len(after))
    if gain < _MIN_GAIN_IF_SIGNIFICANT or after.sum() < _MIN_RATIO * before.sum():
        return False
    has_phrase = phrase.match_texts(entry.text for entry in corpus.documents)
    # Fisher's exact test: did texts with the phrase move to the class more often than the others?
    moved, inside = is_class[~was_class], has_phrase[~was_class]
    is_significant = (
        hypergeom.sf(moved[inside].sum() - 1, len(moved), moved.sum(), inside.sum()) < _SIGNIFICANCE_LEVEL
    )
    is_frequent = has_phrase.sum() >= max(_MIN_FREQUENCY[0], _MIN_FREQUENCY[1] * len(has_phrase))
    was_ineffective = after.sum() >= _MIN_RATIO_IF_FREQUENT * before.sum()
    return bool(
        gain >= _MIN_GAIN
        or is_significant
        or (is_frequent and was_ineffective and gain >= _MIN_GAIN_IF_FREQUENT)
    )
