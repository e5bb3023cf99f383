"""Explains any text classifier by occlusion (deleting words), and plans the verification of explanations."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from whyserve_explainers.local.explanation import Explanation
from whyserve_explainers.local.perturbation import PerturbationRunner
from whyserve_explainers.local.sets import (
    add_baseline,
    build_explanation,
    compute_margins,
    create_keep_only_masks,
    create_sufficiency_test,
    find_flipping_subsets,
    rank_supporting_words,
)
from whyserve_explainers.local.subsets import Subset, Words, find_small_subset, list_initial_subsets
from whyserve_explainers.network.decision import Decision

_MAX_PHRASE_LENGTH = 3
_SINGLE_WORD_CANDIDATE_COUNT = 16
# Only phrases around the top-ranked words have enough attribution to flip the decision.
_PHRASES_PER_LENGTH = 6


class VerificationPlan(NamedTuple):
    """The words to delete for each `Verification` field. `smallest_flip` is None if no flip was found."""

    kept: Words
    deleted: Words
    smallest_flip: Words | None


def explain_by_deletion(
    perturbations: PerturbationRunner,
    spans: np.ndarray,
    effects: np.ndarray,
    decision: Decision,
    target: int,
    *,
    with_sets: bool = True,
    pair_start: int = 0,
) -> Explanation:
    """Build the explanation of class `target` and, if `with_sets`, search its sufficient and necessary sets.

    `spans` [words, 2] are character offsets, and `effects` [words, classes] come from `WordEffects`.
    `pair_start` is the index of the second text's first word. No phrase crosses it.
    """
    support = decision.get_sign(target) * np.nan_to_num(effects[:, target])
    with_sets = (
        with_sets
        and decision.compute_margin(perturbations.predict_masks(perturbations.create_masks([()])))[0] > 0
    )
    sufficient, necessary = (
        _find_sets(perturbations, support, decision, pair_start) if with_sets else (None, [])
    )
    explanation = build_explanation(spans, effects, target, sufficient, necessary)
    return add_baseline(explanation, perturbations, rank_supporting_words(support))


def _find_sets(
    perturbations: PerturbationRunner, support: np.ndarray, decision: Decision, pair_start: int
) -> tuple[Subset | None, list[Words]]:
    ranked = rank_supporting_words(support)

    single_words: list[Words] = [(word,) for word in ranked[: perturbations.max_batch_size]]
    candidates = [
        words
        for words in _list_necessary_candidates(support, ranked)
        if not words[0] < pair_start <= words[-1]
    ]
    # One batch starts both searches.
    perturbations.predict_masks(
        np.concatenate(
            [
                create_keep_only_masks(perturbations, ranked, list_initial_subsets(ranked)),
                perturbations.create_masks(candidates),
            ]
        )
    )
    flips = find_flipping_subsets(
        perturbations,
        [
            *compress(single_words, perturbations.is_cached(perturbations.create_masks(single_words))),
            *candidates,
        ],
        decision,
    )
    if flips and len(flips[0]) == 1:  # The margin is so small that any word may be necessary.
        flips = find_flipping_subsets(perturbations, single_words, decision) + flips
        perturbations.cut_short |= len(single_words) < len(ranked)
    necessary: list[Words] = []
    for words in flips:
        if not any(set(subset) <= set(words) for subset in necessary):
            necessary.append(words)
    sufficient = find_small_subset(
        ranked, create_sufficiency_test(perturbations, ranked, decision), perturbations.max_batch_size
    )
    perturbations.cut_short |= not (sufficient and sufficient.is_minimal)
    return sufficient, necessary


def _list_necessary_candidates(support: np.ndarray, ranked: Words) -> list[Words]:
    """List words and phrases that may be necessary, shortest first, including each phrase's subphrases."""
    candidates: set[Words] = {(word,) for word in ranked[:_SINGLE_WORD_CANDIDATE_COUNT]}
    for length in range(2, min(_MAX_PHRASE_LENGTH, len(support) - 1) + 1):
        phrase_scores = np.convolve(support, np.ones(length), "valid")
        for start in rank_supporting_words(
            phrase_scores * (support[: len(phrase_scores)] > 0) * (support[length - 1 :] > 0)
        )[:_PHRASES_PER_LENGTH]:
            candidates |= {
                tuple(range(a, b + 1)) for a, b in _list_subranges(start, length) if min(support[[a, b]]) > 0
            }
    return sorted(candidates, key=lambda words: (len(words), -support[list(words)].sum(), words))


def _list_subranges(start: int, length: int) -> list[tuple[int, int]]:
    return [(a, b) for a in range(start, start + length) for b in range(a, start + length)]


def plan_verification(
    perturbations: PerturbationRunner,
    spans: np.ndarray,
    word_relevance: np.ndarray,
    ngrams: np.ndarray,
    decision: Decision,
    target: int,
) -> VerificationPlan:
    """Convert the sets to word deletions, and search for the smallest deletion that flips the decision.

    `spans` is [words, 2], `word_relevance` is [words], and `ngrams` has dtype NGRAM.
    """

    def find_covered_words(selected_ngrams: np.ndarray) -> set[int]:
        first_words = np.searchsorted(spans[:, 1], selected_ngrams["start"], side="right")
        return set(
            chain.from_iterable(
                map(range, first_words, np.searchsorted(spans[:, 0], selected_ngrams["end"]), strict=False)
            )
        )

    def compute_flip_margins(subsets: Sequence[Words]) -> np.ndarray:
        return compute_margins(perturbations, perturbations.create_masks(subsets), decision, -1)

    ranked = rank_supporting_words(decision.get_sign(target) * np.nan_to_num(word_relevance))
    sufficient, necessary = (
        find_covered_words(ngrams[ngrams["sufficient"]]),
        find_covered_words(ngrams[ngrams["necessary"]]),
    )
    non_sufficient_words, marked_words = (
        tuple(sorted(set(ranked) - sufficient)),
        tuple(sorted(sufficient | necessary)),
    )
    perturbations.predict_masks(
        perturbations.create_masks([non_sufficient_words, marked_words]), ignore_budget=True
    )
    flipping_subset = find_small_subset(ranked, compute_flip_margins, perturbations.max_batch_size)
    necessary_indices = np.flatnonzero(ngrams["necessary"])[: perturbations.max_batch_size]
    known_deletions = [
        marked_words,
        *(tuple(find_covered_words(ngrams[[index]])) for index in necessary_indices),
    ]
    smallest = min(
        ([flipping_subset.words] if flipping_subset else [])
        + find_flipping_subsets(perturbations, known_deletions, decision),
        key=len,
        default=None,
    )
    return VerificationPlan(
        non_sufficient_words, marked_words, None if smallest is None else tuple(sorted(smallest))
    )
