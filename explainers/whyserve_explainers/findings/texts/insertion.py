"""Measures a phrase's effect by inserting it in texts that are predicted as another class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whyserve_explainers.features.phrases import HighlightedText, Phrase, TokenizedText

_TRUNCATION_MARGIN = 3  # In words. A phrase closer to the truncation point could itself be truncated.


class Predictions(NamedTuple):
    """Predicted class indices [texts], -1 where there is no prediction, and log-odds [texts, classes]."""

    classes: np.ndarray
    log_odds: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Predictions:
        return Predictions(self.classes[rows], self.log_odds[rows])


PredictFunction = Callable[[Sequence[str]], Predictions]


class TargetText:
    """A text with one random insertion point, which is the same for every phrase."""

    def __init__(self, tokenized: TokenizedText, random: np.random.Generator) -> None:
        self._text = text = tokenized.text
        starts = tokenized.spans[:, 0].tolist()
        spaced = [start for start in starts if not start or text[start - 1].isspace()]
        offsets = spaced if 4 * len(spaced) > len(starts) else starts  # Some scripts have no spaces.
        if tokenized.is_truncated and offsets:
            margin = min(_TRUNCATION_MARGIN, len(offsets) // 3)
            self._offsets = offsets[margin : len(offsets) - margin]
        else:
            self._offsets = [*offsets, len(text)]
        self._relative_position = random.random()

    def insert_phrase(self, phrase: Phrase) -> HighlightedText:
        gap = min(phrase.gap, len(self._offsets) - 1)
        first = int(self._relative_position * (len(self._offsets) - gap))
        text, spans, copied_length = "", [], 0
        for piece, offset in zip(
            phrase.pieces, (self._offsets[first], self._offsets[first + gap]), strict=False
        ):
            text += self._text[copied_length:offset]
            text += " " * bool(text and not text[-1].isspace())
            spans.append((len(text), len(text) + len(piece)))
            text, copied_length = f"{text}{piece} ", offset
        return HighlightedText((text + self._text[copied_length:]).rstrip(), tuple(spans))


class InsertionEffects(NamedTuple):
    """Both are [phrases, texts]: whether the text flipped to the target class, and its log-odds change."""

    is_flipped: np.ndarray
    log_odds_change: np.ndarray


@dataclass(frozen=True)
class InsertionTest:
    """Texts predicted as a class other than `target`, and their log-odds for `target`."""

    predict: PredictFunction
    target: int
    texts: Sequence[TargetText]
    log_odds: np.ndarray

    def slice_texts(self, indices: slice) -> InsertionTest:
        return InsertionTest(self.predict, self.target, self.texts[indices], self.log_odds[indices])

    def insert_phrases(self, phrases: Sequence[Phrase]) -> InsertionEffects:
        shape = len(phrases), len(self.texts)
        if not all(shape):
            return InsertionEffects(np.zeros(shape, bool), np.zeros(shape))
        predictions = self.predict(
            [target_text.insert_phrase(phrase).text for phrase in phrases for target_text in self.texts]
        )
        log_odds_change = predictions.log_odds[:, self.target].reshape(shape) - self.log_odds
        return InsertionEffects(
            (predictions.classes == self.target).reshape(shape), np.nan_to_num(log_odds_change)
        )

    def select_example(self, phrase: Phrase, is_flipped: np.ndarray) -> HighlightedText | None:
        """Return the shortest of the first three flipped texts, with `phrase` inserted."""
        examples = (self.texts[index].insert_phrase(phrase) for index in np.flatnonzero(is_flipped)[:3])
        return min(examples, key=lambda example: len(example.text), default=None)
