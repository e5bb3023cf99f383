"""Searches for context shortcuts with the similarities of images to terms for styles, settings and lighting.

Unlike a probe on whole embeddings, a contrast of a few such terms cannot learn the object.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass

import numpy as np
from scipy.special import expit, ndtr

from whyserve_explainers.findings.context.counterexamples import (
    ContextFinding,
    LabelledSample,
    Thresholds,
    evaluate_context,
    select_pairs,
)
from whyserve_explainers.findings.names.selection import MIN_IMAGES, choose_terms, confirm_terms
from whyserve_explainers.findings.names.vocabulary import CUSTOM_FAMILY

SOURCE = "names"

_MAX_CLASSES = 6  # More would leave each too few counterexamples in a bounded sample.
_TERMS_PER_SIDE = 3
_FOLD_COUNT = 5
_MIXTURE_STEPS = 20
_MODERATE_EFFECT = Thresholds(
    excess_rate=0.15, one_class_excess_rate=0.35, odds_ratio=5, significance=0.05, confidence_auc=0
)
_MIN_MEDIAN_LOG_ODDS = 8  # Modes 4 deviations apart. Terms that only hint at the object split less clearly.
_MIN_COUNTEREXAMPLES = 3  # In each class.
_MIN_CONFIDENCE_AUC, _MIN_CLASS_CONFIDENCE_AUC = 0.7, 0.6


@dataclass(frozen=True)
class AttributeShortcut:
    finding: ContextFinding
    scores: np.ndarray
    """[sample rows]: the log-odds that the finding was tested on."""
    family: np.ndarray
    """The indices of the terms that the context was chosen from."""


def limit_sample(sample: LabelledSample, size: int, random: np.random.Generator) -> LabelledSample:
    """Return at most `size` rows, of the most confused classes, in equal numbers if possible."""
    confused = [index for pair in select_pairs(sample) for index in pair]
    classes = list(dict.fromkeys([*confused, *sample.labels.tolist()]))
    if len(sample.rows) > size:
        classes = classes[:_MAX_CLASSES]
    indices = random.permutation(np.flatnonzero(np.isin(sample.labels, classes)))
    strata, ranks = 2 * sample.labels[indices] + sample.is_test[indices], np.empty(len(indices), int)
    for stratum in np.unique(strata):
        ranks[strata == stratum] = np.arange(np.count_nonzero(strata == stratum))
    indices = np.sort(indices[np.argsort(ranks, kind="stable")[:size]])
    return LabelledSample(*(array[indices] for array in astuple(sample)))


def find_attribute_shortcuts(
    sample: LabelledSample,
    similarities: np.ndarray,
    families: Mapping[str, np.ndarray],
    random: np.random.Generator,
) -> Iterator[AttributeShortcut]:
    """Yield a shortcut for each confused pair whose predictions follow a family of terms.

    `similarities` is [sample rows, terms]. Only the user's family and the one with the largest contrast are
    tested: a weaker one often splits the rows alike, and would give the finding a wrong name.
    """
    pairs, custom = select_pairs(sample), families.get(CUSTOM_FAMILY)
    for pair in pairs:
        is_class, is_other = (np.isin(sample.labels, pair) & (sample.predicted == index) for index in pair)
        if min(is_class.sum(), is_other.sum()) < MIN_IMAGES:
            continue
        best = select_family(similarities[is_class], similarities[is_other], families.values())
        tested = [best] if custom is None or custom is best else [best, custom]
        for family in tested:
            scores = score_context(similarities[:, family], is_class, is_other, random)
            if finding := _evaluate_scores(sample, scores, pair, len(pairs) * len(tested)):
                yield AttributeShortcut(finding, scores, family)
                break


def _evaluate_scores(
    sample: LabelledSample, scores: np.ndarray, pair: tuple[int, int], test_count: int
) -> ContextFinding | None:
    """Accept a large effect on errors, or a moderate one if the split is clear and confidence confirms it."""
    if finding := evaluate_context(sample, scores, *pair, SOURCE, test_count):
        return finding
    if np.median(np.abs(scores[np.isin(sample.labels, pair)])) < _MIN_MEDIAN_LOG_ODDS:
        return None
    finding = evaluate_context(sample, scores, *pair, SOURCE, 1, _MODERATE_EFFECT)
    return finding if finding and _lowers_confidence(sample, finding, test_count) else None


def _lowers_confidence(sample: LabelledSample, finding: ContextFinding, test_count: int) -> bool:
    """Return whether the counterexamples of both classes get lower confidence than their usual images.

    A few counterexamples hold too few errors for a test, but each has a confidence. A context that is merely
    harder lowers it in one class only, and wrong labels in none. This is a stratified Mann-Whitney test.
    """
    aucs, weights = [], []
    for side in (finding, finding.swap_classes()):
        usual, counterexamples = (
            sample.confidence[np.isin(sample.rows, group.rows)]
            for group in (side.usual, side.counterexamples)
        )
        if min(len(usual), len(counterexamples)) < _MIN_COUNTEREXAMPLES:
            return False
        aucs.append((np.sign(usual[:, None] - counterexamples).mean() + 1) / 2)
        weights.append(12 * len(usual) * len(counterexamples) / (len(usual) + len(counterexamples) + 1))
    auc = np.average(aucs, weights=weights)  # Each weight is the inverse of a variance under the null.
    p_value = ndtr((0.5 - auc) * np.sqrt(sum(weights)))
    return bool(
        min(aucs) >= _MIN_CLASS_CONFIDENCE_AUC
        and auc >= _MIN_CONFIDENCE_AUC
        and p_value <= Thresholds.significance / test_count
    )


def name_context(
    inside: np.ndarray, outside: np.ndarray, families: Iterable[np.ndarray], random: np.random.Generator
) -> list[int]:
    """As `name_difference`, with the terms of the family that best separates the choosing half."""
    if min(len(inside), len(outside)) < MIN_IMAGES:
        return []
    inside, outside = random.permutation(inside), random.permutation(outside)
    family = select_family(inside[::2], outside[::2], families)
    return confirm_terms(choose_terms(inside[::2], outside[::2], family), inside[1::2], outside[1::2])


def select_family(inside: np.ndarray, outside: np.ndarray, families: Iterable[np.ndarray]) -> np.ndarray:
    """Return the family whose terms differ most between two sets of images, in either direction."""
    differences = np.abs(inside.mean(axis=0) - outside.mean(axis=0))
    return max(families, key=lambda family: np.sort(differences[family])[-_TERMS_PER_SIDE:].mean())


def score_context(
    similarities: np.ndarray, is_class: np.ndarray, is_other: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Return each row's log-odds of having the context of `is_class`, from terms chosen without that row."""
    folds, scores = np.empty(len(similarities), int), np.empty(len(similarities))
    order = random.permutation(len(folds))
    folds[order[np.argsort((is_class + 2 * is_other)[order], kind="stable")]] = (
        np.arange(len(folds)) % _FOLD_COUNT
    )
    for fold in range(_FOLD_COUNT):
        is_fitted = (folds != fold) & (is_class | is_other)
        values = similarities @ _fit_contrast(
            similarities[is_fitted & is_class], similarities[is_fitted & is_other]
        )
        slope, midpoint = _fit_mixture(values[is_fitted], is_class[is_fitted])
        scores[folds == fold] = slope * (values[folds == fold] - midpoint)
    return scores


def _fit_contrast(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Return weights [terms]: 1 for the terms that most favour `inside`, and -1 for those of `outside`."""
    differences = inside.mean(axis=0) - outside.mean(axis=0)
    order, weights = np.argsort(differences), np.zeros(len(differences))
    extremes = np.concatenate([order[:_TERMS_PER_SIDE], order[-_TERMS_PER_SIDE:]])
    weights[extremes] = np.sign(differences[extremes])
    return weights


def _fit_mixture(values: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Return the slope and the zero of the log-odds of two Gaussians with equal variances and priors.

    EM starts from `is_positive`, but then follows the values. If they have one mode, few rows are clear.
    """
    weights = is_positive.astype(float)
    for _ in range(_MIXTURE_STEPS):
        high, low = np.average(values, weights=weights), np.average(values, weights=1 - weights)
        variance = np.mean(weights * (values - high) ** 2 + (1 - weights) * (values - low) ** 2)
        slope, midpoint = (high - low) / (variance + 1e-12), (high + low) / 2
        weights = expit(slope * (values - midpoint))
    return slope, midpoint
