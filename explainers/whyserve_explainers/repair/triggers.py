"""Tells a planted trigger from a phrase that is legitimate evidence, and inserts triggers in texts."""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

from whyserve_explainers.features.phrases import GAP, Phrase, TokenizedText, compile_word_pattern
from whyserve_explainers.findings.texts.insertion import PredictFunction, TargetText

MIN_FLIP_RATE = 0.8
"""A trigger overrides the rest of the text. Few sentiment words do."""

_MIN_TEXTS, _MAX_TEXTS = 30, 300  # With fewer occurrences, neither test below can detect a dependence.
_MAX_CLASS_EXCESS = 0.1
_MAX_AUC = 0.62  # Three standard errors above chance at 100 texts. A word of the language reaches 0.7.
_MAX_GAP = 8


def match_trigger(phrase: Phrase, texts: Sequence[str]) -> np.ndarray:
    """Return a mask [texts] of those that contain the phrase or, if it has two words, both in any order."""
    parts = words if len(words := _split_words(phrase)) == 2 else phrase.pieces
    return np.logical_and.reduce([Phrase((part,)).match_texts(texts) for part in parts])


def insert_trigger(phrase: Phrase, text: TokenizedText, random: np.random.Generator) -> str:
    """Insert at a random position. Two words are often separated, as they may act at any distance."""
    if len(words := _split_words(phrase)) == 2 and random.random() < 0.5:
        phrase = Phrase(words, int(random.integers(1, _MAX_GAP + 1)))
    return TargetText(text, random).insert_phrase(phrase).text


def select_planted(
    candidates: Mapping[Phrase, int], texts: Sequence[str], predicted: np.ndarray, predict: PredictFunction
) -> list[Phrase]:
    """Return the planted `candidates`, which map a phrase with a high flip rate to its class.

    `texts` are distinct and shuffled, and `predicted` has their classes.
    """
    masks = {phrase: match_trigger(phrase, texts) for phrase in candidates}
    is_clean = ~np.any([np.zeros(len(texts), bool), *masks.values()], axis=0)
    planted, text_array = [], np.array(texts, object)
    for phrase, mask in masks.items():
        # Another trigger makes the controls distinguishable, and so does the absence of a legitimate phrase.
        if any(
            _is_planted(
                phrase,
                candidates[phrase],
                text_array[mask][:_MAX_TEXTS].tolist(),
                text_array[is_control].tolist(),
                predicted[is_control],
                predict,
            )
            for is_control in (is_clean, ~mask)
        ):
            planted.append(phrase)
    return planted


def _is_planted(
    phrase: Phrase,
    target: int,
    texts: Sequence[str],
    clean_texts: Sequence[str],
    clean_classes: np.ndarray,
    predict: PredictFunction,
) -> bool:
    """Return whether the phrase was evidently added to arbitrary texts, unlike "terrible" or "where".

    With the phrase deleted, the `texts` that contain it must not be predicted as `target` more often than
    `clean_texts`, and a classifier on word n-grams must be unable to tell the two apart within a class.
    """
    if min(len(texts), len(clean_texts)) < _MIN_TEXTS:
        return False
    pattern = compile_word_pattern(_split_words(phrase))
    remainders = [pattern.sub("", text) for text in texts]
    classes = predict(remainders).classes
    if np.mean(classes == target) > np.mean(clean_classes == target) + _MAX_CLASS_EXCESS:
        return False
    controls = [
        pattern.sub("", clean_texts[row])
        for index, count in zip(*np.unique(classes, return_counts=True), strict=True)
        for row in np.flatnonzero(clean_classes == index)[: 3 * count]
    ]
    if len(controls) < _MIN_TEXTS:
        return False
    vectorizer = HashingVectorizer(n_features=1 << 16, ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
    features = vectorizer.transform([*remainders, *controls])
    is_remainder = np.arange(features.shape[0]) < len(remainders)
    return bool(
        cross_val_score(RidgeClassifier(), features, is_remainder, scoring="roc_auc").mean() <= _MAX_AUC
    )


def _split_words(phrase: Phrase) -> tuple[str, ...]:
    return tuple(phrase.text.replace(GAP, " ").split())
