"""Chooses terms on some images, and confirms them on others.

Similarities are [images, terms], from `centre_similarities`. Names are indices of terms, the best first.
"""

import numpy as np
import scipy  # `scipy.stats` is slow to import; this defers it to its first use.

MIN_IMAGES = 10
"""With fewer images on either side, half of them can confirm nothing."""

_MAX_TERMS = 2  # Per name.
_MIN_AUC = 0.75  # The probability that a named image matches the term better than another image does.
_SIGNIFICANCE = 0.01  # Per name.
_MIN_MATCH_QUANTILE = 0.9  # Of all terms. A term that is merely less wrong for some images is no name.
_MIN_CONTRAST = 1.0  # In logits.


def centre_similarities(logits: np.ndarray) -> np.ndarray:
    """Subtract each image's mean over the terms, as some images are closer to all texts."""
    return logits - logits.mean(axis=1, keepdims=True)


def choose_terms(inside: np.ndarray, outside: np.ndarray, candidates: np.ndarray | None = None) -> list[int]:
    """Return the `candidates` (default: all terms) that match `inside`, and most exceed `outside`."""
    means = inside.mean(axis=0)
    contrasts = means - outside.mean(axis=0)
    is_eligible = (means >= np.quantile(means, _MIN_MATCH_QUANTILE)) & (contrasts >= _MIN_CONTRAST)
    indices = np.flatnonzero(is_eligible) if candidates is None else candidates[is_eligible[candidates]]
    return indices[np.argsort(-contrasts[indices], kind="stable")[:_MAX_TERMS]].tolist()


def confirm_terms(terms: list[int], inside: np.ndarray, outside: np.ndarray) -> list[int]:
    """Return the `terms` that pass a one-sided Mann-Whitney test, on images that did not choose them."""
    if not (terms and len(inside) and len(outside)):
        return []
    test = scipy.stats.mannwhitneyu(inside[:, terms], outside[:, terms], alternative="greater")
    is_confirmed = (test.statistic >= _MIN_AUC * len(inside) * len(outside)) & (
        test.pvalue <= _SIGNIFICANCE / len(terms)
    )
    return np.array(terms)[is_confirmed].tolist()


def name_difference(
    inside: np.ndarray, outside: np.ndarray, random: np.random.Generator, candidates: np.ndarray | None = None
) -> list[int]:
    """Name what `inside` has and `outside` lacks: choose on half of each, and confirm on the rest."""
    if min(len(inside), len(outside)) < MIN_IMAGES:
        return []
    inside, outside = random.permutation(inside), random.permutation(outside)
    return confirm_terms(choose_terms(inside[::2], outside[::2], candidates), inside[1::2], outside[1::2])


def name_concept(crops: np.ndarray, others: np.ndarray, values: np.ndarray) -> list[int]:
    """Choose terms on a concept's `crops`, and confirm them where its `values` [others] are highest.

    `others` are whole images, without those that the crops are from.
    """
    if len(others) < 2 * MIN_IMAGES:
        return []
    order = np.argsort(-values, kind="stable")
    highest, lowest = order[: max(len(order) // 10, MIN_IMAGES)], order[len(order) // 2 :]
    return confirm_terms(choose_terms(crops, others), others[highest], others[lowest])
