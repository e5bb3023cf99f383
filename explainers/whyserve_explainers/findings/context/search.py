"""Searches pixel descriptors for context shortcuts, and for classes that are confounded with a context."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.features.inputs import Data
from whyserve_explainers.findings.context.counterexamples import (
    MIN_CLASS_IMAGES,
    ContextFinding,
    LabelledSample,
    build_groups,
    compute_agreement,
    evaluate_context,
    select_pairs,
    split_by_context,
)
from whyserve_explainers.findings.context.descriptors import Descriptors
from whyserve_explainers.findings.context.probe import Probe, fit_probe

SOURCE = "pixels"

_SAMPLE_SIZE, _MIN_CLASS_QUOTA = 1500, 100  # Describing a photo costs about 1 ms.
_MIN_SIDE, _MIN_GREY_SIDE = 16, 65  # In a smaller image, the statistics measure the object's shape.
_MIN_PROBE_ROWS = 8  # On each side.
_MIN_BORDER_AGREEMENT = 0.75  # A context shows outside the object too.
_MAX_REST_ROWS = 400
_MIN_CONFOUNDED_AGREEMENT, _MIN_CONFOUNDED_BORDER_AGREEMENT = 0.95, 0.9
_BACKDROP_TOLERANCE = 0.04  # Covers JPEG noise.
_MIN_BACKDROP_POINTS, _MIN_BACKDROP_IMAGES = 0.25, 0.75  # Fractions of an outline, and of a class.


@dataclass(frozen=True)
class ContextShortcut:
    finding: ContextFinding
    scores: np.ndarray
    """[sample rows]: the log-odds that the finding was tested on."""
    probe: Probe
    """Scores other rows from their `Descriptors.features`."""


def can_describe_context(image_shape: tuple[int, ...]) -> bool:
    """Return whether images of [height, width, channels] can show a setting or style besides the object."""
    return min(image_shape[:2]) >= (_MIN_SIDE if image_shape[2] >= 3 else _MIN_GREY_SIDE)


def draw_sample(
    data: Data, predicted: np.ndarray, confidence: np.ndarray, random: np.random.Generator
) -> LabelledSample:
    """Sample distinct rows of each class that has enough labels. It is empty unless two classes do."""
    labels = data.filled_labels
    rows = random.permutation(np.flatnonzero(data.exclude_duplicates(labels >= 0)))
    classes, counts = np.unique(labels[rows], return_counts=True)
    classes = classes[counts >= MIN_CLASS_IMAGES]
    is_test = data.holdout & data.has_test_split
    is_sampled = np.zeros(len(labels), bool)
    if len(classes) > 1:
        quota = max(_SAMPLE_SIZE // len(classes), _MIN_CLASS_QUOTA)
        for index in classes:
            class_rows = rows[labels[rows] == index]
            # The splits alternate, so that a small test split is sampled whole.
            in_test = is_test[class_rows]
            ranks = np.where(in_test, in_test.cumsum(), (~in_test).cumsum())
            is_sampled[class_rows[np.argsort(ranks, kind="stable")[:quota]]] = True
    rows = np.flatnonzero(is_sampled)
    return LabelledSample(rows, labels[rows], predicted[rows], confidence[rows], is_test[rows])


def find_context_shortcuts(
    sample: LabelledSample, descriptors: Descriptors, random: np.random.Generator
) -> list[ContextShortcut]:
    """Test the most confused pairs of classes. A pair is dropped if stronger ones cover both its classes.

    The probe learns the predictions, not the labels, so it also finds the context in balanced data.
    """
    pairs, features, shortcuts = select_pairs(sample), descriptors.features, []
    for pair in pairs:
        is_class, is_other = (np.isin(sample.labels, pair) & (sample.predicted == index) for index in pair)
        if min(is_class.sum(), is_other.sum()) < _MIN_PROBE_ROWS:
            continue
        probe, scores = _score_rows(features, is_class, is_other, random)
        finding = evaluate_context(sample, scores, *pair, SOURCE, len(pairs))
        if finding and _differ_outside_object(descriptors, is_class, is_other, _MIN_BORDER_AGREEMENT, random):
            shortcuts.append(ContextShortcut(finding, scores, probe))
    strongest: list[ContextShortcut] = []
    covered: set[int | None] = set()
    for shortcut in sorted(shortcuts, key=lambda shortcut: -shortcut.finding.excess_rate):
        if (classes := {shortcut.finding.class_index, shortcut.finding.other_class_index}) - covered:
            strongest.append(shortcut)
            covered |= classes
    return strongest


def find_confounded_classes(
    sample: LabelledSample, descriptors: Descriptors, random: np.random.Generator
) -> Iterator[ContextFinding]:
    """Yield each class whose context alone separates it from the rest, which leaves nothing to test."""
    features, classes = descriptors.features, np.unique(sample.labels).tolist()
    for index in classes:
        is_class, is_rest = sample.labels == index, np.zeros(len(features), bool)
        is_rest[random.permutation(np.flatnonzero(~is_class))[:_MAX_REST_ROWS]] = True
        _, scores = _score_rows(features, is_class, is_rest, random)
        if compute_agreement(scores, is_class, ~is_class) >= _MIN_CONFOUNDED_AGREEMENT and (
            _differ_outside_object(descriptors, is_class, is_rest, _MIN_CONFOUNDED_BORDER_AGREEMENT, random)
        ):
            first, second, third, fourth = build_groups(
                sample, scores, split_by_context(scores, is_class, ~is_class)
            )
            other_index = sum(classes) - index if len(classes) == 2 else None
            yield ContextFinding(index, other_index, SOURCE, "", first, second, third, fourth)


def _score_rows(
    features: np.ndarray, is_class: np.ndarray, is_other: np.ndarray, random: np.random.Generator
) -> tuple[Probe, np.ndarray]:
    """Fit a probe to two masks. No row's score comes from a probe that was fitted to it."""
    is_fitted = is_class | is_other
    probe, cross_validated = fit_probe(features[is_fitted], is_class[is_fitted], random)
    scores = probe.compute_log_odds(features)
    scores[is_fitted] = cross_validated
    return probe, scores


def _differ_outside_object(
    descriptors: Descriptors,
    is_class: np.ndarray,
    is_other: np.ndarray,
    min_agreement: float,
    random: np.random.Generator,
) -> bool:
    """Return whether two masks differ in more than the colour and shape of their objects."""
    masks = is_class, is_other
    if _share_backdrop(*(descriptors.outline[mask] for mask in masks)):
        # All else is the object, unless one side is in another medium, as line drawings are.
        monochrome_rates = [descriptors.is_monochrome[mask].mean() for mask in masks]
        return bool(np.ptp(monochrome_rates) >= 2 * min_agreement - 1)
    _, scores = _score_rows(descriptors.setting, is_class, is_other, random)
    return compute_agreement(scores, is_class, is_other) >= min_agreement


def _share_backdrop(*outlines: np.ndarray) -> bool:
    """Return whether most images of each of `outlines` [images, points, 3] lie on one plain colour."""
    points = np.concatenate(outlines).reshape(-1, 3)
    codes = np.round(points.clip(0, 1) / _BACKDROP_TOLERANCE).astype(int) @ [1, 32, 1024]
    backdrop = np.median(points[codes == np.bincount(codes).argmax()], axis=0)
    return all(
        np.mean(is_backdrop.mean(axis=1) >= _MIN_BACKDROP_POINTS) >= _MIN_BACKDROP_IMAGES
        for outline in outlines
        for is_backdrop in [np.abs(outline - backdrop).max(axis=2) <= _BACKDROP_TOLERANCE]
    )
