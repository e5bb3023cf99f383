"""Represents a text or a pair of texts as one sequence of deletable words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, pairwise

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.text.preprocessing import TextInput
from whyserve_server.text.runner import TextRunner
from whyserve_server.text.tokenizers.base import EncodedText
from whyserve_server.text.tokenizers.words import estimate_word_spans
from whyserve_server.text.truncation import TruncationProbe, find_token_range, get_token_ids


class EditableText:
    """`spans` [words, 2] are the words that the model reads, and `unknown` flags those not in its vocabulary.

    A pair's spans index `join_texts(item)`, and `pair_start` is the second text's first word. `word_ids` is
    equal for equal words of one text. `read_ranges` has the characters of each text that the model reads.
    Edited texts omit the rest, so that a deletion cannot shift unread words into the model's input.
    """

    def __init__(
        self, item: TextInput, runner: TextRunner, tokens: list[Tokens] | None, predict: PredictFunction
    ) -> None:
        texts = (item,) if isinstance(item, str) else item
        self._item = item
        self._parts = parts = [
            _create_token_part(text, tokens[side], runner, side)
            if tokens
            else _create_measured_part(texts, side, runner, predict)
            for side, text in enumerate(texts)
        ]
        self.spans = np.concatenate(
            [part.spans + side * (len(texts[0]) + 1) for side, part in enumerate(parts)]
        )
        self.unknown = np.concatenate([part.unknown for part in parts])
        self.truncated = any(part.truncated for part in parts)
        self.read_ranges = [part.read_range for part in parts]
        self.pair_start = len(parts[0].spans)
        ids_by_word: dict[tuple[int, str], int] = {}
        words = ((side, word.lower()) for side, part in enumerate(parts) for word in part.pieces[1::2])
        self.word_ids = np.array([ids_by_word.setdefault(word, len(ids_by_word)) for word in words], np.intp)

    def delete_words(self, deleted: np.ndarray) -> list[TextInput]:
        """Return one edited input per row of the mask `deleted` [rows, words]."""
        first, *second = map(
            _Part.delete_words, self._parts, np.hsplit(deleted, [self.pair_start]), strict=False
        )
        items: list[TextInput] = list(zip(first, second[0], strict=True)) if second else list(first)
        if not all(part.is_exact for part in self._parts):
            # The row with no deletion gives the reported prediction, which must not depend on an estimate.
            for row in np.flatnonzero(~deleted.any(axis=1)):
                items[row] = self._item
        return items


def join_texts(item: TextInput) -> str:
    return item if isinstance(item, str) else "\n".join(item)


def read_words(text: str, runner: TextRunner) -> tuple[np.ndarray, np.ndarray, bool, int]:
    """Return `spans`, `unknown`, `truncated` and `dropped_count` as in `Tokens`, estimated if necessary."""
    if runner.tokenizer:
        tokens = runner.tokenizer.tokenize(text)
        return tokens.spans, tokens.unknown, tokens.truncated, tokens.dropped_count
    spans, truncated = estimate_word_spans(text), False
    if runner.word_limit:
        read_spans = _select_spans(spans, runner.word_limit.estimate_range(text, spans))
        spans, truncated = read_spans, len(read_spans) < len(spans)
    return spans, np.zeros(len(spans), bool), truncated, 0


@dataclass
class _Part:
    """One text. `is_exact` means that `delete_words` with an empty mask is known to give the model's input.

    With `tokens`, words are deleted from the ids, because the characters of `read_range` give other ids.
    """

    text: str
    spans: np.ndarray
    unknown: np.ndarray
    read_range: slice
    truncated: bool
    is_exact: bool
    tokens: Tokens | None = None

    def __post_init__(self) -> None:
        start, stop = self.read_range.start, self.read_range.stop
        offsets = [start, *np.minimum(self.spans, stop).ravel().tolist(), stop]
        self.pieces = [self.text[first:last] for first, last in pairwise(offsets)]

    def delete_words(self, deleted: np.ndarray) -> list[str]:
        keep_mask = np.ones((len(deleted), len(self.pieces)), bool)
        keep_mask[:, 1::2] = ~deleted
        texts = ["".join(compress(self.pieces, row.tobytes())) for row in keep_mask]
        if self.tokens is None:
            return texts
        ids, word_indices = get_token_ids(self.tokens), self.tokens.word_indices
        return [EncodedText(text, ids[~row[word_indices]]) for text, row in zip(texts, deleted, strict=True)]


def _create_token_part(text: str, tokens: Tokens, runner: TextRunner, side: int) -> _Part:
    create_part = partial(_Part, text, tokens.spans, tokens.unknown, truncated=tokens.truncated)
    if not tokens.truncated:
        return create_part(slice(0, len(text)), is_exact=True)
    read_range, is_exact = find_token_range(text, tokens, (runner.tokenizers * 2)[side])
    if is_exact or not runner.preprocessor.tokenizers:
        return create_part(read_range, is_exact=is_exact)
    return create_part(read_range, is_exact=True, tokens=tokens)


def _create_measured_part(
    texts: Sequence[str], side: int, runner: TextRunner, predict: PredictFunction
) -> _Part:
    def predict_variants(variants: Sequence[str]) -> np.ndarray:
        items: Sequence[TextInput] = variants
        if len(texts) == 2:
            items = [(texts[0], variant) if side else (variant, texts[1]) for variant in variants]
        return runner.predict_probabilities(items, predict)

    text = texts[side]
    spans, read_range = estimate_word_spans(text), slice(0, len(text))
    if runner.word_limit:
        probe = TruncationProbe(predict_variants, runner.scoring.kind == "softmax", runner.scoring.precision)
        read_range = probe.measure_range(text, spans, runner.word_limit)
    read_spans = _select_spans(spans, read_range)
    truncated = len(read_spans) < len(spans)
    is_whole = read_range == slice(0, len(text))
    return _Part(text, read_spans, np.zeros(len(read_spans), bool), read_range, truncated, is_whole)


def _select_spans(spans: np.ndarray, read_range: slice) -> np.ndarray:
    return spans[(spans[:, 0] >= read_range.start) & (spans[:, 1] <= read_range.stop)]
