"""Refines a backward pass's word scores by occlusion, and finds the sets with few forward passes.

The constants were tuned on DistilBERT, with the training splits of the sentences and IMDB data sets.
"""

from collections.abc import Iterable

import numpy as np

from whyserve_explainers.local.explanation import Explanation
from whyserve_explainers.local.perturbation import PerturbationRunner, compute_log_odds
from whyserve_explainers.local.sets import (
    add_baseline,
    build_explanation,
    create_sufficiency_test,
    find_flipping_subsets,
    rank_supporting_words,
)
from whyserve_explainers.local.subsets import Words, find_short_prefix
from whyserve_explainers.network.decision import Decision

# Top words deleted individually. In a long text each deletion costs a full pass and changes little, whereas
# a sentence's deletions fit in one batch. With 2, faithfulness on sentences drops by 2%.
_SHORT_TEXT_DELETION_COUNT, _LONG_TEXT_DELETION_COUNT, _MAX_SHORT_TEXT_WORDS = 5, 3, 64
# They are measured again with this fraction of the top words deleted, which reveals redundant words.
# Only in short texts: on reviews it cost four passes and did not improve the ranking.
_TOP_WORD_FRACTION = 0.15
_MAX_EXTRA_ROUNDS = 2  # Rounds of single deletions, while the lowest-ranked word tested is necessary.


def explain_guided(
    perturbations: PerturbationRunner | None,
    spans: np.ndarray,
    scores: np.ndarray,
    probabilities: np.ndarray,
    decision: Decision,
    target: int,
    *,
    with_sets: bool = True,
) -> Explanation:
    """Refine `scores` [words], the initial attributions for `target` in log-odds, and find the sets.

    `spans` is [words, 2], and `probabilities` [classes] is the prediction for the unedited text. If
    `perturbations` is None, `scores` are returned unchanged and without sets.
    """
    sufficient, necessary, side = None, [], decision.get_sign(target)
    mutually_exclusive = decision.threshold is None or len(probabilities) == 2
    if perturbations is not None and len(spans):
        perturbations.record_prediction(np.zeros(len(spans), bool), probabilities)
        deletion_count = (
            _SHORT_TEXT_DELETION_COUNT if len(spans) <= _MAX_SHORT_TEXT_WORDS else _LONG_TEXT_DELETION_COUNT
        )
        scores = side * _refine_scores(
            perturbations, side * scores, deletion_count, target, side, mutually_exclusive
        )
        if with_sets and decision.compute_margin(probabilities[None])[0] > 0:
            ranked = rank_supporting_words(side * scores)
            sufficient = find_short_prefix(ranked, create_sufficiency_test(perturbations, ranked, decision))
            necessary = _find_necessary_words(perturbations, ranked, deletion_count, decision)
    effects = scores[:, None] * _compute_class_coefficients(probabilities, target, mutually_exclusive)
    explanation = build_explanation(spans, effects.astype(np.float32), target, sufficient, necessary)
    return add_baseline(explanation, perturbations, ranked) if perturbations and sufficient else explanation


def compute_ranking_agreement(probes: Iterable[tuple[PerturbationRunner, np.ndarray, int, bool]]) -> float:
    """Return the rank agreement of scores with single-word occlusion: 1 if identical, 0 if uninformative.

    Each probe is (perturbations, scores [words], target class, whether classes are mutually exclusive).
    The result is sum(effect * score rank) / sum(effect * effect rank), so large effects weigh most.
    """
    achieved = optimal = 0.0
    for perturbations, scores, target, mutually_exclusive in probes:
        deleted = np.eye(len(scores) + 1, len(scores), dtype=bool)
        odds = compute_log_odds(perturbations.predict_masks(deleted), mutually_exclusive)[:, target]
        effects = np.nan_to_num(odds[-1] - odds[:-1])
        achieved += effects @ _compute_centered_ranks(scores)
        optimal += effects @ _compute_centered_ranks(effects)
    return achieved / optimal if optimal > 0 else 0.0


def _compute_centered_ranks(values: np.ndarray) -> np.ndarray:
    """Avoids SciPy's `rankdata`, whose import costs each worker 40 MB and half a second."""
    return np.sign(values[:, None] - values).sum(axis=1) / 2


def _refine_scores(
    perturbations: PerturbationRunner,
    support: np.ndarray,
    deletion_count: int,
    target: int,
    side: int,
    mutually_exclusive: bool,
) -> np.ndarray:
    """Return each word's mean over its backward-pass score and its occlusion effects."""
    order = np.argsort(-support, kind="stable")
    top_words = set(order[: int(np.ceil(_TOP_WORD_FRACTION * len(order)))].tolist())
    first_round, second_round = (
        order[:deletion_count].tolist(),
        order[: deletion_count + 1].tolist() if len(order) <= _MAX_SHORT_TEXT_WORDS else [],
    )
    # (word, a deletion that excludes it, the same deletion including it)
    pairs = [(word, set(), {word}) for word in first_round] + [
        (word, top_words - {word}, top_words | {word}) for word in second_round
    ]
    words, with_word, without_word = (list(column) for column in zip(*pairs, strict=True))
    odds = (
        side
        * compute_log_odds(
            perturbations.predict_masks(perturbations.create_masks(without_word + with_word)),
            mutually_exclusive,
        )[:, target]
    )
    effects = odds[len(words) :] - odds[: len(words)]
    measured = np.array(words)[~np.isnan(effects)]
    totals = support + np.bincount(measured, effects[~np.isnan(effects)], len(support))
    return totals / (1 + np.bincount(measured, minlength=len(support)))


def _find_necessary_words(
    perturbations: PerturbationRunner, ranked: Words, deletion_count: int, decision: Decision
) -> list[Words]:
    single_words: list[Words] = [(word,) for word in ranked[: perturbations.max_batch_size]]
    for round_index in range(_MAX_EXTRA_ROUNDS + 1):
        is_cached = perturbations.is_cached(perturbations.create_masks(single_words))
        evaluated = [words for words, was_run in zip(single_words, is_cached, strict=True) if was_run]
        necessary = find_flipping_subsets(perturbations, evaluated, decision)
        if round_index == _MAX_EXTRA_ROUNDS or not necessary or necessary[-1] != evaluated[-1]:
            break
        perturbations.predict_masks(
            perturbations.create_masks(
                [words for words in single_words if words not in evaluated][:deletion_count]
            )
        )
    return necessary


def _compute_class_coefficients(
    probabilities: np.ndarray, target: int, mutually_exclusive: bool
) -> np.ndarray:
    """Return each class's log-odds change per unit of the target's, with the others in fixed proportion."""
    values = probabilities.astype(np.float64)
    coefficients = np.zeros(len(values))
    if mutually_exclusive:
        other_total = np.delete(values, target).sum()
        coefficients = -(values[target] + 1e-30) / (
            values[target] + 1e-30 + np.maximum(other_total - values, 0)
        )
    coefficients[target] = 1
    return coefficients
