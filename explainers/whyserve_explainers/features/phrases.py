"""An n-gram index of a data set of texts, and the phrases that describe a feature."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, hstack

GAP = " … "
MIN_DOCUMENT_FREQUENCY = 2  # A term in only one text cannot be separated from that text.

_MAX_NGRAM_LENGTH = 3  # Longer n-grams seldom repeat, and add little to their parts.
_SURFACE_FORM_VOTES = 15  # Occurrences that decide a phrase's most common surface form.
_MAX_FEATURE_PHRASES = 5
_MIN_RELATIVE_SCORE = 0.1  # As a fraction of the feature's best phrase score.
_LETTER = r"[^\W\u0e00-\u109f\u3040-\u9fff]"  # Excludes scripts without spaces between words.


def compile_word_pattern(choices: Iterable[str]) -> re.Pattern[str]:
    """Return a case-insensitive pattern that matches any of `choices` at word boundaries."""
    alternatives = "|".join(
        r"\s+".join(map(re.escape, choice.split())) for choice in sorted(choices, key=len, reverse=True)
    )
    return re.compile(rf"(?<!{_LETTER})(?:{alternatives})(?!{_LETTER})", re.IGNORECASE)


class Phrase(NamedTuple):
    """An n-gram, or a skip-gram of two words with `gap` other words between them."""

    pieces: tuple[str, ...]
    gap: int = 0

    @property
    def text(self) -> str:
        return GAP.join(self.pieces)

    @classmethod
    def from_text(cls, text: str, gap: int) -> Phrase:
        """Invert `text`. `gap` applies only to a skip-gram."""
        return cls(tuple(text.split(GAP, 1)), gap) if gap and GAP in text else cls((text,))

    def match_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return a mask [texts] of those that contain the pieces in order, at any distance."""
        first, *rest = (compile_word_pattern([piece]) for piece in self.pieces)
        matches = map(first.search, texts)
        return np.array(
            [
                bool(match and all(pattern.search(match.string, match.end()) for pattern in rest))
                for match in matches
            ]
        )


class HighlightedText(NamedTuple):
    """A text with ascending (start, end) character spans to highlight."""

    text: str
    spans: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class TokenizedText:
    """The words that a model reads. `spans` is [words, 2], and `unknown` masks out-of-vocabulary words."""

    text: str
    spans: np.ndarray
    unknown: np.ndarray
    is_truncated: bool = False
    dropped_count: int = 0
    """The number of out-of-vocabulary words that the tokenizer dropped."""


WordIds = tuple[int, ...]
"""Indices into `Corpus.vocabulary`, which is lower case."""


class Corpus:
    """The words of all documents, concatenated in `words`. An offset is an index into that array."""

    def __init__(self, documents: Sequence[TokenizedText]) -> None:
        self.documents = documents
        self._spans = np.concatenate([document.spans for document in documents])
        self.document_indices = np.repeat(
            np.arange(len(documents)), [len(document.spans) for document in documents]
        )
        word_ids: dict[str, int] = {}
        lowercase_words = (
            document.text[start:end].lower()
            for document in documents
            for start, end in document.spans.tolist()
        )
        self.words = np.array(
            [word_ids.setdefault(word, len(word_ids)) for word in lowercase_words], np.int64
        )
        self.vocabulary = list(word_ids)
        self.is_unknown = np.concatenate([document.unknown for document in documents]).astype(bool)
        self._by_word = np.argsort(self.words, kind="stable")
        self._starts = np.searchsorted(self.words[self._by_word], np.arange(len(word_ids) + 1))

        # An n-gram's key combines the id of its (n-1)-gram prefix with its last word.
        self._first_offsets, self._lengths, parts = [], [], []
        offsets = np.flatnonzero(~self.is_unknown)
        keys = self.words[offsets]
        for length in range(1, _MAX_NGRAM_LENGTH + 1):
            _, first, ngram_ids = np.unique(keys, return_index=True, return_inverse=True)
            entries = np.ones(len(ngram_ids), bool), (self.document_indices[offsets], ngram_ids)
            occurrences = csc_array(entries, shape=(len(documents), len(first)))
            is_frequent = np.diff(occurrences.indptr) >= MIN_DOCUMENT_FREQUENCY
            parts.append(occurrences[:, np.flatnonzero(is_frequent)].astype(np.float32))
            self._first_offsets += offsets[first[is_frequent]].tolist()
            self._lengths += [length] * int(is_frequent.sum())
            can_extend = is_frequent[ngram_ids] & self._has_known_word(offsets, length)
            offsets = offsets[can_extend]
            keys = ngram_ids[can_extend] * len(word_ids) + self.words[offsets + length]
        self.term_matrix: csc_array = hstack(parts, format="csc")
        """The binary document-term matrix of in-vocabulary n-grams. Unigrams are the leading columns."""
        self.unigram_count = parts[0].shape[1]

    def __len__(self) -> int:
        return len(self.documents)

    @cached_property
    def document_frequencies(self) -> np.ndarray:
        """[terms]: the number of documents that contain each term."""
        return np.diff(self.term_matrix.indptr)

    def get_term(self, index: int) -> WordIds:
        first = self._first_offsets[index]
        return tuple(self.words[first : first + self._lengths[index]].tolist())

    def find_offsets(self, words: WordIds) -> np.ndarray:
        """Return the ascending start offsets of the n-gram `words`."""
        offsets = self._by_word[self._starts[words[0]] : self._starts[words[0] + 1]]
        for distance, word in enumerate(words[1:], start=1):
            offsets = offsets[self._has_known_word(offsets, distance)]
            offsets = offsets[self.words[offsets + distance] == word]
        return offsets

    def find_pair_offsets(self, first: int, second: int) -> np.ndarray:
        """Return [occurrences, 2]: the offsets of the nearest preceding `first`, and of each `second`."""
        firsts, seconds = self.find_offsets((first,)), self.find_offsets((second,))
        before = np.searchsorted(firsts, seconds) - 1
        pairs = np.stack([firsts[before], seconds], axis=1)[before >= 0]
        return pairs[self.document_indices[pairs[:, 0]] == self.document_indices[pairs[:, 1]]]

    def get_span(self, offset: int, length: int = 1) -> tuple[int, int]:
        return int(self._spans[offset, 0]), int(self._spans[offset + length - 1, 1])

    def get_surface_form(self, words: WordIds) -> str:
        forms = (
            self.documents[int(self.document_indices[offset])].text[slice(*self.get_span(offset, len(words)))]
            for offset in self.find_offsets(words)[:_SURFACE_FORM_VOTES]
        )
        return Counter(" ".join(form.split()) for form in forms).most_common(1)[0][0]

    def _has_known_word(self, offsets: np.ndarray, distance: int) -> np.ndarray:
        """Mask the `offsets` that have an in-vocabulary word `distance` later in the same document."""
        further = np.minimum(offsets + distance, len(self.words) - 1)
        is_inside = (further == offsets + distance) & (
            self.document_indices[further] == self.document_indices[offsets]
        )
        return is_inside & ~self.is_unknown[further]


def find_feature_phrases(
    corpus: Corpus, values: np.ndarray, class_masks: np.ndarray | None = None
) -> list[list[str]]:
    """Return, for each column of `values` [texts, features], the phrases that increase it most.

    Uses matching pursuit: each phrase is fitted to the residual of the earlier ones, so none is redundant.
    With `class_masks` [texts, features], a phrase must be over-represented in the feature's class.
    """
    names: list[list[str]] = [[] for _ in values.T]
    if not len(corpus.document_frequencies):
        return names
    residuals, best_scores = values - values.mean(axis=0), np.zeros(len(names))
    is_typical = (
        True if class_masks is None else corpus.term_matrix.T @ (class_masks - class_masks.mean(axis=0)) > 0
    )
    for _ in range(_MAX_FEATURE_PHRASES):
        # The exponent lies between mean effect (1) and explained variance (0.5), which favours stop words.
        scores = (
            is_typical
            * (corpus.term_matrix.T @ residuals)
            / (corpus.document_frequencies[:, None] + 5) ** 0.7
        )
        best_scores = np.maximum(best_scores, scores.max(axis=0))
        for feature, term in enumerate(scores.argmax(axis=0).tolist()):
            if scores[term, feature] > _MIN_RELATIVE_SCORE * best_scores[feature]:
                names[feature].append(corpus.get_surface_form(corpus.get_term(term)))
                texts = corpus.term_matrix[:, [term]].indices
                residuals[texts, feature] -= residuals[texts, feature].mean()
                residuals[:, feature] -= residuals[:, feature].mean()
    return [list(dict.fromkeys(name)) for name in names]
