"""Finds the character range of a text that a model reads, from its tokens or else from its predictions."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_server.graph.precision import FLOAT32, Precision
from whyserve_server.text.preprocessing import POLARIZED_TEXTS
from whyserve_server.text.tokenizers.base import Tokenizer

PredictTexts = Callable[[Sequence[str]], np.ndarray]
"""Maps texts to probabilities [texts, classes]."""

_MAX_PROBED_WORDS = 4096
_MAX_TRIMMED_CHARACTERS = 32
# At the limit only a probe's adjacent word is read, so each probe starts and ends with a different word.
_PROBES = tuple(" ".join(np.roll(text.split(), shift)) for shift in (0, 2, 4) for text in POLARIZED_TEXTS)
_FIRST_BATCH_SIZE = 2  # Enough to detect most texts that are below the limit.
_RELATIVE_TOLERANCE, _SIGMOID_TOLERANCE = 1e-4, 2e-7
_MIN_STEP = 10  # In tolerances. A limit is a step, whereas a recurrent model's memory decays gradually.


def get_token_ids(tokens: Tokens) -> np.ndarray:
    """The ids without special tokens and padding."""
    return tokens.ids[tokens.first_index : tokens.first_index + len(tokens.word_indices)]


def find_token_range(text: str, tokens: Tokens, tokenizer: Tokenizer) -> tuple[slice, bool]:
    """The range of a truncated `text` that `tokens` cover, and whether it alone gives the same ids."""
    if not len(tokens.spans):
        return slice(0, 0), False
    if tokenizer.padding.truncates_start:
        start = int(tokens.spans[0, 0])
        # A byte-level token includes the preceding space.
        candidates = [
            slice(index, len(text)) for index in (start, start - 1) if not text[index:start].strip()
        ]
    else:
        # The span of a word may be longer than its tokens that were read.
        start, end = tokens.spans[-1].tolist()
        candidates = [slice(0, index) for index in range(end, start, -1)[:_MAX_TRIMMED_CHARACTERS]]
    expected_ids = get_token_ids(tokens)
    for candidate in candidates:
        candidate_tokens = tokenizer.tokenize(text[candidate])
        if not candidate_tokens.truncated and np.array_equal(get_token_ids(candidate_tokens), expected_ids):
            return candidate, True
    return candidates[0], False


@dataclass(frozen=True)
class WordLimit:
    """The truncation of a model with an unknown tokenizer. It reads `word_count` words of one token each."""

    word_count: int
    truncates_start: bool

    def get_range(self, text: str, length: int) -> slice:
        """The `length` characters at the end of `text` that the model keeps."""
        return slice(len(text) - length, len(text)) if self.truncates_start else slice(0, length)

    def list_lengths(self, text: str, spans: np.ndarray) -> list[int]:
        """The ascending lengths at which `text` can be truncated: two for each word, then `len(text)`."""
        offsets = len(text) - spans.ravel()[::-1] if self.truncates_start else spans.ravel()
        return [*offsets.tolist(), len(text)]

    def estimate_range(self, text: str, spans: np.ndarray) -> slice:
        """Assumes one token for each word of `spans`."""
        if len(spans) <= self.word_count:
            return slice(0, len(text))
        return self.get_range(text, self.list_lengths(text, spans)[2 * self.word_count - 1])


@dataclass(frozen=True)
class TruncationProbe:
    """A text fills a model's input if no words added at the truncated side change the prediction."""

    predict: PredictTexts
    is_softmax: bool
    precision: Precision = FLOAT32

    def measure_limit(self) -> WordLimit | None:
        """None if the model reads `_MAX_PROBED_WORDS` words, or if its predictions show no sharp limit."""
        sides = [side for side in (False, True) if self._is_full("the " * _MAX_PROBED_WORDS, side)]
        if len(sides) != 1:
            return None
        (side,) = sides
        word_count = bisect_left(
            range(_MAX_PROBED_WORDS), True, lo=2, key=lambda count: self._is_full("the " * count, side)
        )
        step = self._measure_change(self._extend_text("the " * (word_count - 1), side, _PROBES))
        return WordLimit(word_count, side) if step > _MIN_STEP else None

    def measure_range(self, text: str, spans: np.ndarray, limit: WordLimit) -> slice:
        """The shortest range of `text` that fills the input and gives the prediction of the whole text."""
        if len(text) <= limit.word_count or not self._is_full(text, limit.truncates_start):
            return slice(0, len(text))
        probabilities = self.predict([text])[0]
        distance = (
            np.sort(probabilities)[-2]
            if self.is_softmax
            else np.minimum(probabilities, 1 - probabilities).max()
        )
        if distance <= (0 if self.is_softmax else self.precision.saturation_margin):
            return limit.estimate_range(text, spans)
        lengths = limit.list_lengths(text, spans)

        @cache
        def is_complete(index: int) -> bool:
            part = text[limit.get_range(text, lengths[index])]
            return self._is_full(part, limit.truncates_start) and self._measure_change([text, part]) <= 1

        index = 2 * limit.word_count - 1
        if index >= len(lengths) or not is_complete(index) or is_complete(index - 1):
            index = bisect_left(range(len(lengths) - 1), True, lo=min(1, len(lengths) - 1), key=is_complete)
        return limit.get_range(text, lengths[index])

    def _is_full(self, text: str, truncates_start: bool) -> bool:
        batches = _PROBES[:_FIRST_BATCH_SIZE], _PROBES[_FIRST_BATCH_SIZE:]
        return all(
            self._measure_change(self._extend_text(text, truncates_start, probes)) <= 1 for probes in batches
        )

    @staticmethod
    def _extend_text(text: str, truncates_start: bool, probes: Sequence[str]) -> list[str]:
        return [text, *(f"{probe} {text}" if truncates_start else f"{text} {probe}" for probe in probes)]

    def _measure_change(self, texts: Sequence[str]) -> float:
        """The largest difference from the prediction for `texts[0]`, in tolerances. NaN if one is missing."""
        probabilities = self.predict(texts).astype(np.float64)
        reference = probabilities[0]
        if self.is_softmax:
            tolerance = _RELATIVE_TOLERANCE * reference + 1e-30
        else:
            tolerance = _RELATIVE_TOLERANCE * np.minimum(reference, 1 - reference) + _SIGMOID_TOLERANCE
        return float((np.abs(probabilities - reference) / tolerance).max())
