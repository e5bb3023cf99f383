"""Finds a small subset of words that passes a test, in a few large batches."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

Words = tuple[int, ...]
# Returns a margin per subset: above 0 if it passes, and NaN if it was not evaluated.
SubsetTest = Callable[[Sequence[Words]], np.ndarray]

_MAX_ROUNDS = 12
_SINGLE_WORD_COUNT, _PAIRED_WORD_COUNT = 12, 4
# For large models: the prefixes evaluated in each round, and the largest set that is reduced to be minimal.
_PREFIXES_PER_ROUND, _MAX_PRUNED_SET_SIZE = (4, 3), 4


class Subset(NamedTuple):
    words: Words
    is_minimal: bool
    is_smallest: bool


def list_initial_subsets(ranked: Words) -> list[Words]:
    """List the first batch by ascending size: top words, top pairs, and geometrically growing prefixes."""
    sizes = {0, len(ranked)} | {round(1.2**step) for step in range(60)}
    prefixes = [ranked[:size] for size in sorted(sizes) if size <= len(ranked)]
    small = [*combinations(ranked[:_SINGLE_WORD_COUNT], 1), *combinations(ranked[:_PAIRED_WORD_COUNT], 2)]
    return sorted(dict.fromkeys(prefixes + small), key=len)


def find_small_subset(ranked: Words, test: SubsetTest, max_batch_size: int) -> Subset | None:
    """Return a small subset of `ranked` that passes `test`, or None if no evaluated subset does.

    `ranked` is sorted by descending attribution. A round has little more than `max_batch_size` subsets.
    """
    subsets = list_initial_subsets(ranked)
    margins = test(subsets)
    if not (margins > 0).any():
        return None
    best = subsets[int(np.argmax(margins > 0))]
    failed = {words for words, margin in zip(subsets, margins, strict=True) if margin <= 0}
    removable = best[::-1]  # Sorted by descending likelihood of being redundant.
    for _ in range(_MAX_ROUNDS):
        removal_candidates = best[-max_batch_size:]
        without_one = [_remove_words(best, [word]) for word in removal_candidates]
        without_many = [
            _remove_words(best, removable[:count]) for count in range(min(len(removable), 8), 1, -1)
        ]
        subsets = without_many + without_one
        margins = test(subsets) if subsets else np.zeros(0)
        if not (margins > 0).any():
            is_minimal = removal_candidates == best and bool((margins[len(without_many) :] <= 0).all())
            smaller = (words for size in range(len(best)) for words in combinations(ranked, size))
            return Subset(best, is_minimal, is_minimal and all(words in failed for words in smaller))
        single_margins = margins[len(without_many) :]
        droppable = [
            removal_candidates[index]
            for index in np.argsort(-single_margins, kind="stable")
            if single_margins[index] > 0
        ]
        passing = [
            (len(words), -margin, words) for words, margin in zip(subsets, margins, strict=True) if margin > 0
        ]
        best = min(passing)[2]
        removable = tuple(word for word in droppable if word in best)
    return Subset(best, False, False)


def find_short_prefix(ranked: Words, test: SubsetTest) -> Subset:
    """Like `find_small_subset`, with about a tenth of the evaluations. `ranked` itself must pass `test`."""
    failing, passing = -1, len(ranked)
    for count in _PREFIXES_PER_ROUND:
        if passing - failing <= 1 or (failing >= 0 and passing <= _MAX_PRUNED_SET_SIZE):
            break
        # Geometric spacing, because small sets are the most likely and the most useful.
        points = np.geomspace(failing + 2, passing + 1, count + 2 - (failing < 0))[(failing >= 0) : -1]
        sizes = sorted(set(range(failing + 1, passing)) & set((points.round().astype(int) - 1).tolist()))
        margins = dict(zip(sizes, test([ranked[:size] for size in sizes]), strict=True))
        passing = min((size for size in sizes if margins[size] > 0), default=passing)
        failing = max((size for size in sizes if size < passing), default=failing)
    best = ranked[:passing]
    while 0 < len(best) <= _MAX_PRUNED_SET_SIZE:
        smaller = [_remove_words(best, [word]) for word in best]
        smaller_margins = test(smaller)
        if not (smaller_margins > 0).any():
            is_minimal = bool((smaller_margins <= 0).all())
            return Subset(best, is_minimal, is_minimal and len(best) == 1)
        best = smaller[int(np.nanargmax(smaller_margins))]
    return Subset(best, not best, not best)


def _remove_words(words: Words, dropped: Sequence[int]) -> Words:
    return tuple(word for word in words if word not in dropped)
