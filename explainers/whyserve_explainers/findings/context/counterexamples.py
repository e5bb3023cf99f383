"""Tests whether predictions follow a context rather than the label, given any per-row context score.

A counterexample is an image of one class in the usual context of another.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import hypergeom, rankdata

MIN_CLASS_IMAGES = 16
"""A class with fewer distinct labelled images is not searched."""
CLEAR_LOG_ODDS = 1.0
"""A row whose score is closer to 0 has an unclear context, and is in no group."""

_MAX_PAIRS = 20
_MIN_FOLLOWING = 4  # Counterexamples whose prediction follows their context.
_DECISIVE_AGREEMENT = 0.95  # The model's predictions then hardly depend on anything but the context.


@dataclass(frozen=True)
class Thresholds:
    """The minimum effect sizes of a shortcut.

    Significance alone will not do: any model errs more on atypical objects, and pixel statistics partly
    measure the object. Scores that do not may use lower values.
    """

    agreement: float = 0.8
    """The balanced accuracy of the context as a predictor of the model's class."""
    excess_rate: float = 0.45
    """How much more often counterexamples than usual images get a class of the other context."""
    one_class_excess_rate: float = 0.7
    """The same, if only one class's counterexamples are counted."""
    odds_ratio: float = 20.0
    """Of the same two rates."""
    significance: float = 0.001
    """The maximum p-value, before it is divided by the number of tests."""
    confidence_auc: float = 0.75
    """Of the confidence on correct usual images, against that on misclassified counterexamples."""


@dataclass(frozen=True)
class LabelledSample:
    """Distinct labelled rows. All arrays are [rows]."""

    rows: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    """Increases with the probability of `predicted`."""
    is_test: np.ndarray
    """True for the rows of the data set's test split."""


@dataclass(frozen=True)
class Group:
    """The rows with one label and one context. Both arrays are [rows], the clearest context first."""

    rows: np.ndarray
    predicted: np.ndarray
    accuracy: float | None


@dataclass(frozen=True)
class ContextFinding:
    """Fields are named and documented as in `Shortcut` and `ContextEvidence` of audit.proto."""

    class_index: int
    other_class_index: int | None
    source: str
    split: str
    usual: Group
    counterexamples: Group
    other_usual: Group
    other_counterexamples: Group
    excess_rate: float = 0.0
    """As in `Thresholds`."""

    def swap_classes(self) -> ContextFinding:
        """Return the same finding, stated for the other class."""
        assert self.other_class_index is not None
        return replace(
            self,
            class_index=self.other_class_index,
            other_class_index=self.class_index,
            usual=self.other_usual,
            counterexamples=self.other_counterexamples,
            other_usual=self.usual,
            other_counterexamples=self.counterexamples,
        )


def select_pairs(sample: LabelledSample) -> list[tuple[int, int]]:
    """Return the pairs of searchable classes that the model confuses, the most confused first."""
    classes, counts = np.unique(sample.labels, return_counts=True)
    searchable = classes[counts >= MIN_CLASS_IMAGES]
    is_confused = (
        (sample.labels != sample.predicted)
        & np.isin(sample.labels, searchable)
        & np.isin(sample.predicted, searchable)
    )
    pairs = np.sort([sample.labels[is_confused], sample.predicted[is_confused]], axis=0)
    return [pair for pair, _ in Counter(zip(*pairs.tolist(), strict=True)).most_common(_MAX_PAIRS)]


def split_by_context(scores: np.ndarray, is_class: np.ndarray, is_other: np.ndarray) -> list[np.ndarray]:
    """Return masks of the usual images and counterexamples of a class, and then of the other class."""
    has_context, lacks_context = scores >= CLEAR_LOG_ODDS, scores <= -CLEAR_LOG_ODDS
    return [
        is_class & has_context,
        is_class & lacks_context,
        is_other & lacks_context,
        is_other & has_context,
    ]


def build_groups(sample: LabelledSample, scores: np.ndarray, masks: list[np.ndarray]) -> list[Group]:
    order = np.argsort(-np.abs(scores), kind="stable")
    is_correct = sample.predicted == sample.labels
    return [
        Group(
            sample.rows[indices], sample.predicted[indices], is_correct[mask].mean() if mask.any() else None
        )
        for mask in masks
        for indices in [order[mask[order]]]
    ]


def compute_agreement(scores: np.ndarray, is_class: np.ndarray, is_other: np.ndarray) -> float:
    """Return the balanced accuracy of the sign of `scores` on two masks, or 0 if one is empty."""
    if not (is_class.any() and is_other.any()):
        return 0.0
    return float(np.mean(scores[is_class] > 0) + np.mean(scores[is_other] < 0)) / 2


def evaluate_context(
    sample: LabelledSample,
    scores: np.ndarray,
    class_index: int,
    other_index: int,
    source: str,
    test_count: int,
    thresholds: Thresholds = Thresholds(),
) -> ContextFinding | None:
    """Return a finding if the model's choice between two classes follows the context.

    Args:
        sample: The rows, of any classes.
        scores: [rows]: log-odds that a row has the usual context of `class_index`, not that of
            `other_index`. A probe's scores must be cross-validated.
        class_index: The first class.
        other_index: The second class.
        source: Names the features behind `scores`.
        test_count: The number of scores and pairs that are tested, for the Bonferroni correction.
        thresholds: The minimum effect sizes.
    """
    labels, predicted = sample.labels, sample.predicted
    in_pair = np.isin(labels, (class_index, other_index))
    agreement = compute_agreement(
        scores, in_pair & (predicted == class_index), in_pair & (predicted == other_index)
    )
    if agreement < thresholds.agreement:
        return None
    # Several classes may share a context, and a prediction of any of them follows it.
    sides = {index: np.sign(np.median(scores[labels == index])) for index in np.unique(labels).tolist()}
    sides |= {class_index: 1, other_index: -1}
    predicted_sides = np.array([sides.get(index, 0) for index in predicted.tolist()])
    crosses = predicted_sides == np.where(labels == class_index, -1, 1)
    # The model may have memorized the counterexamples of its training split.
    for split, in_split in (("", np.True_), ("test", sample.is_test)):
        masks = split_by_context(
            scores, in_split & (labels == class_index), in_split & (labels == other_index)
        )
        usual, counterexamples, other_usual, other_counterexamples = masks
        directions = (
            (usual | other_usual, counterexamples | other_counterexamples, thresholds.excess_rate),
            (usual, counterexamples, thresholds.one_class_excess_rate),
            (other_usual, other_counterexamples, thresholds.one_class_excess_rate),
        )
        max_p_value = thresholds.significance / (test_count * len(directions))
        is_usual_and_correct = (usual | other_usual) & (predicted == labels)
        for baseline, tested, min_excess_rate in directions:
            excess_rate = _measure_excess_rate(
                crosses[baseline], crosses[tested], thresholds.odds_ratio, max_p_value
            )
            if excess_rate >= min_excess_rate and (
                agreement >= _DECISIVE_AGREEMENT
                or _is_less_confident(
                    sample, tested & crosses, is_usual_and_correct, thresholds.confidence_auc
                )
            ):
                first, second, third, fourth = build_groups(sample, scores, masks)
                return ContextFinding(
                    class_index, other_index, source, split, first, second, third, fourth, excess_rate
                )
    return None


def _measure_excess_rate(
    baseline: np.ndarray, tested: np.ndarray, min_odds_ratio: float, max_p_value: float
) -> float:
    """Return the difference of two boolean arrays' means.

    It is 0 if their odds ratio is below `min_odds_ratio`, or if Fisher's exact test does not confirm it.
    """
    count = int(tested.sum())
    if count < _MIN_FOLLOWING or not len(baseline):
        return 0.0
    rate, baseline_rate = tested.mean(), baseline.mean()
    is_large = rate * (1 - baseline_rate) >= min_odds_ratio * baseline_rate * (1 - rate)
    p_value = hypergeom.sf(count - 1, len(baseline) + len(tested), count + baseline.sum(), len(tested))
    return float(rate - baseline_rate) if is_large and p_value <= max_p_value else 0.0


def _is_less_confident(
    sample: LabelledSample, errors: np.ndarray, correct: np.ndarray, min_auc: float
) -> bool:
    """Return whether the model is less confident on the mask `errors` than on `correct`.

    In a counterexample the object contradicts the context. A mislabelled image also seems to follow its
    context, but the model is as confident on it as on any other.
    """
    error_count, correct_count = errors.sum(), correct.sum()
    ranks = rankdata(np.concatenate([sample.confidence[correct], sample.confidence[errors]]))
    wins = ranks[:correct_count].sum() - correct_count * (correct_count + 1) / 2
    return bool(correct_count and wins >= min_auc * correct_count * error_count)
