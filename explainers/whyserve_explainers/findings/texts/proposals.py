"""Proposes phrases from the model's predictions on the data, with no further forward pass.

Words are ranked by their weights in a ridge regression of the log-odds. The residuals reflect word
interactions, and rank n-grams and gapped pairs.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import lsqr

from whyserve_explainers.features.phrases import Corpus, WordIds

_DAMPING = 1.5  # Equivalent to observing each word in about two more texts, with no effect.
_ITERATIONS = 40  # The ranking converges long before the weights do.
_PSEUDO_COUNT = 5  # Added to each term's text count, so that two outlier texts cannot propose it.
_MIN_PAIR_TEXTS = 5  # Any two common words co-occur in a few texts.
_MAX_PAIRED_WORDS = 200  # Pairs are formed among the words whose texts have the largest residuals.


@dataclass(frozen=True)
class Candidate:
    """An n-gram or, if `is_gapped`, two words in this order at any distance."""

    words: WordIds
    is_gapped: bool = False

    @property
    def parts(self) -> list[Candidate]:
        """The single words, and the subphrases that omit one word."""
        words = self.words
        subphrases = [(word,) for word in words] + [words[1:], words[:-1]] if words[1:] else []
        ends = [Candidate(words[::2], True)] * (len(words) == 3 and words[0] != words[2])
        return [*map(Candidate, dict.fromkeys(subphrases)), *ends]


class PhraseProposer:
    """Fits the columns `classes` of `log_odds` [texts, all classes]."""

    def __init__(self, corpus: Corpus, log_odds: np.ndarray, classes: list[int]) -> None:
        self._corpus, self._column = corpus, {index: column for column, index in enumerate(classes)}
        words = corpus.term_matrix[:, : corpus.unigram_count].astype(np.float64)
        centred = log_odds[:, classes] - log_odds[:, classes].mean(axis=0)
        self._weights = np.stack(
            [lsqr(words, class_log_odds, _DAMPING, iter_lim=_ITERATIONS)[0] for class_log_odds in centred.T],
            1,
        )
        self._residuals = centred - words @ self._weights
        self._residuals -= self._residuals.mean(axis=0)
        squared_residuals = (self._residuals**2).sum(axis=1)
        residual_scores = (
            words.T
            @ (squared_residuals - squared_residuals.mean())
            / np.sqrt(corpus.document_frequencies[: corpus.unigram_count] + _PSEUDO_COUNT)
        )
        self._paired = [corpus.get_term(term)[0] for term in np.argsort(-residual_scores)[:_MAX_PAIRED_WORDS]]
        self._pair_scores = self._score_pairs()

    def get_weights(self, target: int) -> np.ndarray:
        """Return the regression weight of each of the corpus's single words for class `target`."""
        return self._weights[:, self._column[target]]

    def propose_words(self, target: int, count: int) -> list[Candidate]:
        return [
            Candidate(self._corpus.get_term(term))
            for term in _select_top_indices(self.get_weights(target), count)
        ]

    def propose_ngrams(self, target: int, count: int) -> list[Candidate]:
        corpus = self._corpus
        scores = (
            corpus.term_matrix.T
            @ self._residuals[:, self._column[target]]
            / np.sqrt(corpus.document_frequencies + _PSEUDO_COUNT)
        )
        scores[: corpus.unigram_count] = 0
        return [Candidate(corpus.get_term(term)) for term in _select_top_indices(scores, count)]

    def propose_pairs(self, target: int, count: int) -> list[Candidate]:
        best = _select_top_indices(self._pair_scores[..., self._column[target]].ravel(), count)
        pairs = (divmod(flat_index, len(self._paired)) for flat_index in best)
        return [Candidate((self._paired[first], self._paired[second]), True) for first, second in pairs]

    def _score_pairs(self) -> np.ndarray:
        """Return scores [first word, second word, classes], over the texts that have them in that order."""
        corpus, size = self._corpus, len(self._paired)
        last = np.full((len(corpus), size), -1, np.int32)
        positions = [corpus.find_offsets((word,)) for word in self._paired]
        for column, word_positions in enumerate(positions):
            last[corpus.document_indices[word_positions], column] = word_positions
        scores = np.zeros((size, size, self._residuals.shape[1]), np.float32)
        for row, word_positions in enumerate(positions):
            texts, first = np.unique(corpus.document_indices[word_positions], return_index=True)
            follows = last[texts] > word_positions[first, None]
            counts = follows.sum(axis=0)[:, None]
            scores[row] = (
                (counts >= _MIN_PAIR_TEXTS)
                * (follows.T @ self._residuals[texts])
                / np.sqrt(counts + _PSEUDO_COUNT)
            )
            scores[row, row] = 0
        return scores


def _select_top_indices(scores: np.ndarray, count: int) -> list[int]:
    best = np.argsort(-scores, kind="stable")[:count]
    return best[scores[best] > 0].tolist()
