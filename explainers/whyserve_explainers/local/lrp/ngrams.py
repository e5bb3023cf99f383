"""Groups filters that selected the same words into n-grams, and sums their contributions."""

import numpy as np
from numba import njit

from whyserve_explainers.local.explanation import NGRAM


@njit(cache=True)
def group_filters(
    pooled: np.ndarray, starts: np.ndarray, widths: np.ndarray, first_index: int, word_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each filter's n-gram index (-1 if it pooled 0) and each n-gram's word range (empty: padding)."""
    groups, ranges = np.full(len(pooled), -1), np.zeros((len(pooled), 2), np.int64)
    token_count, max_width = len(word_indices), 0
    for width in widths:
        max_width = max(max_width, width)
    group_by_range = np.full((token_count + 1, max_width + 1), -1, np.int32)
    count = 0
    for f in range(len(pooled)):
        if pooled[f] == 0:
            continue
        low, high = max(starts[f] - first_index, 0), min(starts[f] + widths[f] - first_index, token_count)
        if low >= high:
            low = high = token_count
        else:
            low, high = word_indices[low], word_indices[high - 1] + 1
        if group_by_range[low, high - low] < 0:
            group_by_range[low, high - low] = count
            ranges[count, 0], ranges[count, 1] = low, high
            count += 1
        groups[f] = group_by_range[low, high - low]
    return groups, ranges[:count]


@njit(cache=True)
def rank_ngrams(
    per_filter: np.ndarray,
    groups: np.ndarray,
    ranges: np.ndarray,
    spans: np.ndarray,
    target: int,
    mutually_exclusive: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the n-grams by descending relevance, their contributions, and an even split of it by word.

    Renumbers `groups` to that order.
    """
    unsorted, relevance = _compute_relevance(per_filter, groups, len(ranges), target, mutually_exclusive)
    ngrams, contributions = np.zeros(len(ranges), NGRAM), np.empty_like(unsorted)
    word_relevance, group_ranks = np.zeros(len(spans), np.float32), np.empty(len(ranges), np.int64)
    for rank, group in enumerate(_sort_descending(relevance)):
        ngram, low, high = ngrams[rank], ranges[group, 0], ranges[group, 1]
        group_ranks[group], ngram.relevance, ngram.padding = rank, relevance[group], low == high
        if low < high:
            ngram.start, ngram.end = spans[low, 0], spans[high - 1, 1]
        for word in range(low, high):
            word_relevance[word] += relevance[group] / (high - low)
        for c in range(unsorted.shape[1]):
            contributions[rank, c] = unsorted[group, c]
            if unsorted[group, c] > unsorted[group, ngram.top_class]:
                ngram.top_class = c
    for f, group in enumerate(groups):
        groups[f] = group_ranks[group] if group >= 0 else -1
    return ngrams, contributions, word_relevance


@njit(cache=True)
def _compute_relevance(
    per_filter: np.ndarray, groups: np.ndarray, count: int, target: int, mutually_exclusive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return contributions [n-grams, classes] (Eq. 9) and relevance (Eq. 11 if classes are exclusive)."""
    class_count = max(len(per_filter), 2)
    contributions, relevance = np.zeros((count, class_count), np.float32), np.empty(count, np.float32)
    for f, group in enumerate(groups):
        if group >= 0 and len(per_filter) == 1:
            contributions[group, 0] -= per_filter[0, f]
            contributions[group, 1] += per_filter[0, f]
        elif group >= 0:
            for c in range(class_count):
                contributions[group, c] += per_filter[c, f]
    for group in range(count):
        other_total = 0.0
        for c in range(class_count):
            other_total += contributions[group, c] if c != target and mutually_exclusive else 0.0
        relevance[group] = contributions[group, target] - other_total / (class_count - 1)
    return contributions, relevance


@njit(cache=True)
def _sort_descending(values: np.ndarray) -> np.ndarray:
    """Argsort by stable insertion sort, which for few values runs and compiles faster than NumPy's."""
    order = np.empty(len(values), np.int64)
    for index, value in enumerate(values):
        position = index
        while position > 0 and values[order[position - 1]] < value:
            order[position] = order[position - 1]
            position -= 1
        order[position] = index
    return order
