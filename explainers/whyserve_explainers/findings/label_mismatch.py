"""Detects labels that do not correspond to a model's classes, from the model's predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.confidence import compute_lower_bound, compute_upper_bound

MIN_KAPPA = 0.2
"""Cohen's kappa is 0 at chance. Landis and Koch call agreement up to this value slight."""
FAIR_KAPPA = 0.5
"""A low kappa is significant only if its upper confidence bound is below this value."""

_CONFIDENCE = 0.999  # Many permutations and classes are tested, and a false positive stops a job.
# Real errors scatter. A partial label shift puts nearly all errors on the adjacent class.
_MIN_SHIFTED_FRACTION, _MIN_SHIFTED_ERROR_FRACTION, _MIN_SHIFTED_CLASSES = 0.1, 0.6, 4
_MAX_LISTED_PAIRS = 5  # Enough to show the pattern.


@dataclass(frozen=True)
class LabelMismatch:
    """`cause` is empty if no pattern was identified. `is_significant` is false with too few rows."""

    accuracy: float
    chance: float
    cause: str
    is_significant: bool = True


def detect_label_mismatch(
    labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> LabelMismatch | None:
    """Return the evidence that `labels` are permuted, shifted or unrelated to the predictions, or None.

    Args:
        labels: [rows] class indices, with no unlabelled row.
        predicted: [rows] class indices.
        classes: The model's class names.
    """
    if not len(labels):
        return None
    accuracy, chance = _compute_agreement(labels, predicted, len(classes), np.ones(len(labels)))
    cause = (
        _detect_common_permutation(labels, predicted, classes)
        or _detect_other_permutation(labels, predicted, classes)
        or _detect_partial_shift(labels, predicted, len(classes))
    )
    if cause:
        return LabelMismatch(accuracy, chance, cause)
    # Unweighted kappa penalizes one dominant class, and balanced kappa many rare ones, so both must be low.
    weights = _compute_balanced_weights(labels)
    balanced_accuracy, balanced_chance = _compute_agreement(labels, predicted, len(classes), weights)
    if max(_compute_kappa(accuracy, chance), _compute_kappa(balanced_accuracy, balanced_chance)) >= MIN_KAPPA:
        return None
    effective_size = weights.sum() ** 2 / (weights**2).sum()  # Kish's effective sample size.
    max_kappa = _compute_kappa(
        compute_upper_bound(balanced_accuracy * effective_size, effective_size), balanced_chance
    )
    return LabelMismatch(accuracy, chance, "", is_significant=max_kappa < FAIR_KAPPA)


def has_fair_agreement(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> bool:
    """Whether Cohen's kappa between two [rows] arrays of class indices reaches FAIR_KAPPA."""
    return (
        _compute_kappa(*_compute_agreement(labels, predicted, class_count, np.ones(len(labels))))
        >= FAIR_KAPPA
    )


def _compute_agreement(
    labels: np.ndarray, predicted: np.ndarray, class_count: int, weights: np.ndarray
) -> tuple[float, float]:
    """Return the accuracy, and the expected accuracy of the same predictions shuffled."""
    label_rates, prediction_rates = (
        np.bincount(indices, weights, class_count) / weights.sum() for indices in (labels, predicted)
    )
    # With a single label, shuffling changes nothing, so chance is a uniform guess.
    chance = label_rates @ prediction_rates if np.count_nonzero(label_rates) > 1 else 1 / class_count
    return float(np.average(labels == predicted, weights=weights)), float(chance)


def _compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(labels)[labels]


def _compute_kappa(accuracy: float, chance: float) -> float:
    """Cohen's kappa."""
    return (accuracy - chance) / (1 - chance)


def _iter_common_permutations(classes: Sequence[str]) -> Iterator[tuple[np.ndarray, str]]:
    """Yield (class index for each label, description) for common labelling mistakes."""
    indices = np.arange(len(classes))
    if len(classes) == 2:
        yield indices[::-1], "the two classes are swapped"
        return
    yield np.roll(indices, 1), "the labels are one too high, as when they start at 1: subtract 1"
    yield np.roll(indices, -1), "the labels are one too low, as when the model's class 0 is background"
    for names, cause in (
        (indices.astype(str), "the class indices were sorted as text (0, 1, 10, 11, 2, ...)"),
        (np.array(classes), "the classes were sorted alphabetically, as Keras does with directories"),
    ):
        order = np.argsort(names)
        yield order, cause
        yield np.argsort(order), cause


def _detect_common_permutation(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> str:
    """Describe the best-fitting common permutation. It pools all classes, so needs few rows of each."""
    candidates, weights = [], _compute_balanced_weights(labels)
    for order, cause in _iter_common_permutations(classes):
        remapped = order[labels]
        change = (predicted == remapped).astype(int) - (predicted == labels)
        gained, lost = np.sum(change > 0), np.sum(change < 0)
        # Confusing one large class with another also fits some permutation, so check class-balanced too.
        is_better = gained > 2 * lost and weights[change > 0].sum() > 2 * weights[change < 0].sum()
        is_significant = compute_lower_bound(gained, gained + lost, _CONFIDENCE) > 0.5
        if is_better and is_significant and has_fair_agreement(remapped, predicted, len(classes)):
            candidates.append(
                (gained - lost, f"{cause}. Accuracy after remapping: {np.mean(remapped == predicted):.0%}")
            )
    return max(candidates)[1] if candidates else ""


def _detect_other_permutation(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> str:
    """Describe labels that are mostly predicted as another class, which no other label maps to.

    A model that only confuses two classes maps both labels to the same class.
    """
    pairs, counts = np.unique([labels, predicted], axis=1, return_counts=True)
    modal_predictions = {
        int(pairs[0, index]): (int(pairs[1, index]), counts[index])
        for index in np.argsort(counts, kind="stable")
    }
    label_counts, sizes = (
        np.bincount([prediction for prediction, _ in modal_predictions.values()]),
        np.bincount(labels),
    )
    moved = {
        label: prediction
        for label, (prediction, count) in sorted(modal_predictions.items())
        if prediction != label
        and label_counts[prediction] == 1
        and compute_lower_bound(count, sizes[label], _CONFIDENCE) > 0.5
    }
    if not moved:
        return ""
    steps = {label - prediction for label, prediction in moved.items()}
    kind = "some labels are shifted by one" if steps in ({1}, {-1}) else "the classes are in another order"
    swaps = [f"`{classes[label]}` as `{classes[prediction]}`" for label, prediction in moved.items()]
    suffix = ", ..." if len(swaps) > _MAX_LISTED_PAIRS else ""
    return f"{kind}. The model predicts {', '.join(swaps[:_MAX_LISTED_PAIRS])}{suffix}"


def _detect_partial_shift(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> str:
    """Describe an off-by-one shift in part of the labels, as after merging a 1-based source."""
    errors = np.sum(labels != predicted)
    for step, direction in (1, "high"), (-1, "low"):
        shifted = (predicted + step) % class_count == labels
        if (
            len(np.unique(labels[shifted])) >= max(_MIN_SHIFTED_CLASSES, len(np.unique(labels)) / 2)
            and compute_lower_bound(shifted.sum(), len(labels), _CONFIDENCE) > _MIN_SHIFTED_FRACTION
            and compute_lower_bound(shifted.sum(), errors, _CONFIDENCE) > _MIN_SHIFTED_ERROR_FRACTION
        ):
            return f"part of the labels are shifted: {shifted.mean():.0%} of them are one too {direction}"
    return ""
