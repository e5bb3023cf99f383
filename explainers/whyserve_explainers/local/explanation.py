"""The input and output types of all text methods."""

from typing import NamedTuple

import numpy as np

NGRAM = np.dtype(
    [
        ("start", np.int32),
        ("end", np.int32),
        ("relevance", np.float32),
        ("top_class", np.int32),
        ("sufficient", np.bool_),
        ("necessary", np.bool_),
        ("padding", np.bool_),
    ],
    align=True,
)


class Tokens(NamedTuple):
    """A tokenized text.

    `ids` [length] is the padded sequence, in which the text's tokens start at `first_index`. `word_indices`
    [tokens] maps each token to its word. `spans` [words, 2] are offsets in code points, and `unknown` [words]
    flags out-of-vocabulary words. `dropped_count` counts those that the tokenizer omitted.
    """

    ids: np.ndarray
    first_index: int
    word_indices: np.ndarray
    spans: np.ndarray
    unknown: np.ndarray
    truncated: bool
    dropped_count: int


class Explanation(NamedTuple):
    """`ngrams` (dtype NGRAM) are sorted by descending relevance. `contributions` is [ngrams, classes].

    `word_relevance` [words] is NaN for a word that was not measured individually. `sufficient_size` is -1 if
    there is no sufficient set. If it is 0, `baseline_probabilities` is the prediction with all
    `supporting_count` n-grams that support the decision removed.
    """

    ngrams: np.ndarray
    contributions: np.ndarray
    word_relevance: np.ndarray
    sufficient_size: int
    sufficient_relevance: float
    is_minimal: bool
    is_smallest: bool
    baseline_probabilities: np.ndarray = np.zeros(0, np.float32)
    supporting_count: int = 0
