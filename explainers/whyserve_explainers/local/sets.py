"""Sufficient and necessary sets of words, defined by deletion."""

from collections.abc import Sequence

import numpy as np

from whyserve_explainers.local.explanation import NGRAM, Explanation
from whyserve_explainers.local.perturbation import PerturbationRunner
from whyserve_explainers.local.subsets import Subset, SubsetTest, Words
from whyserve_explainers.network.decision import Decision


def build_explanation(
    spans: np.ndarray, effects: np.ndarray, target: int, sufficient: Subset | None, necessary: list[Words]
) -> Explanation:
    """Assemble the n-grams. `effects` is [words, classes], and NaN for a word that was not measured."""
    relevance, is_measured = effects[:, target].astype(np.float32), ~np.isnan(effects[:, target])
    effects = np.nan_to_num(effects)
    if sufficient and not sufficient.words and not is_measured.all():
        sufficient = None  # The evidence may lie in the words that were not measured.
    phrases = [words for words in necessary if len(words) > 1]
    ngrams = np.zeros(len(spans) + len(phrases), NGRAM)
    contributions = np.concatenate([effects, *(effects[None, list(words)].sum(axis=1) for words in phrases)])
    ngrams["start"] = [*spans[:, 0], *(spans[words[0], 0] for words in phrases)]
    ngrams["end"] = [*spans[:, 1], *(spans[words[-1], 1] for words in phrases)]
    ngrams["relevance"], ngrams["top_class"] = contributions[:, target], contributions.argmax(axis=1)
    ngrams["necessary"][[words[0] for words in necessary if len(words) == 1]] = True
    ngrams["necessary"][len(spans) :] = True
    members = list(sufficient.words) if sufficient else []
    ngrams["sufficient"][members] = True
    order = np.argsort(-ngrams["relevance"], kind="stable")
    order = order[np.append(is_measured, [True] * len(phrases)).astype(bool)[order]]
    return Explanation(
        ngrams[order],
        contributions[order].astype(np.float32),
        relevance,
        len(members) if sufficient else -1,
        float(effects[members, target].sum()),
        bool(sufficient and sufficient.is_minimal),
        bool(sufficient and sufficient.is_smallest),
    )


def add_baseline(explanation: Explanation, perturbations: PerturbationRunner, ranked: Words) -> Explanation:
    """If the sufficient set is empty, add the prediction without `ranked`, which the search has cached."""
    if explanation.sufficient_size:
        return explanation
    (probabilities,) = perturbations.predict_masks(perturbations.create_masks([ranked]))
    return explanation._replace(
        baseline_probabilities=probabilities.astype(np.float32), supporting_count=len(ranked)
    )


def rank_supporting_words(support: np.ndarray) -> Words:
    return tuple(
        np.argsort(-support, kind="stable")[: np.count_nonzero(support.astype(np.float32) > 0)].tolist()
    )


def compute_margins(
    perturbations: PerturbationRunner, deleted: np.ndarray, decision: Decision, sign: int
) -> np.ndarray:
    """Return a `SubsetTest` result: the decision is preserved (`sign` 1) or flipped (-1).

    A row for which the model returns no prediction fails both tests.
    """
    margins = sign * decision.compute_margin(perturbations.predict_masks(deleted))
    return np.where(np.isnan(margins) & perturbations.is_cached(deleted), -1, margins)


def create_keep_only_masks(
    perturbations: PerturbationRunner, ranked: Words, subsets: Sequence[Words]
) -> np.ndarray:
    """Return one mask per subset, which deletes all `ranked` words outside it."""
    return ~perturbations.create_masks(subsets) & perturbations.create_masks([ranked])


def create_sufficiency_test(
    perturbations: PerturbationRunner, ranked: Words, decision: Decision
) -> SubsetTest:
    return lambda subsets: compute_margins(
        perturbations, create_keep_only_masks(perturbations, ranked, subsets), decision, 1
    )


def find_flipping_subsets(
    perturbations: PerturbationRunner, candidates: Sequence[Words], decision: Decision
) -> list[Words]:
    """Return the candidates whose deletion flips the decision."""
    margins = compute_margins(perturbations, perturbations.create_masks(candidates), decision, -1)
    return [words for words, margin in zip(candidates, margins, strict=True) if margin > 0]
