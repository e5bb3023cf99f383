"""Confidence bounds, duplicate detection and label mismatch detection."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binom

from tests.support.array_models import load_digit_data
from whyserve_explainers.confidence import compute_lower_bound, compute_max_accuracy_loss
from whyserve_explainers.findings.duplicates import group_duplicate_images
from whyserve_explainers.findings.label_mismatch import detect_label_mismatch

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
LEXICOGRAPHIC_ORDER = np.argsort(np.arange(12).astype(str))


@pytest.mark.parametrize(("hits", "count"), [(1, 1), (29, 29), (90, 100), (1, 5000)])
def test_lower_bound_has_a_binomial_tail_of_five_percent(hits, count):
    assert binom.sf(hits - 1, count, compute_lower_bound(hits, count)) == pytest.approx(0.05)


def test_bounds_are_conservative_without_observations():
    assert compute_lower_bound(0, 0) == compute_lower_bound(0, 9) == 0
    assert compute_max_accuracy_loss(np.ones(10, bool), np.ones(10, bool)) > 0.1


def test_the_bound_on_a_loss_seldom_lies_below_the_true_one():
    outcomes = np.random.default_rng(0).choice(3, (1000, 300), p=[0.03, 0.01, 0.96])
    assert (
        np.mean([compute_max_accuracy_loss(outcome != 1, outcome != 0) < 0.02 for outcome in outcomes]) < 0.07
    )


def reencode_as_jpeg(image):
    file = io.BytesIO()
    Image.fromarray(image[..., 0]).save(file, "JPEG", quality=95)
    return np.asarray(Image.open(file))[..., None]


@pytest.mark.parametrize("change", [np.copy, reencode_as_jpeg, lambda image: image + 1])
def test_duplicates_map_to_their_first_row(change):
    images, labels = load_digit_data().inputs, load_digit_data().labels
    sources = np.random.default_rng(0).integers(40, size=300)
    both = np.concatenate([images, [change(image) for image in images[sources]]])
    assert group_duplicate_images(both, np.r_[labels, labels[sources]]).tolist() == [
        *range(len(images)),
        *sources,
    ]


def test_near_duplicate_with_another_label_is_distinct():
    images = load_digit_data().inputs[[*range(50), 0, 0]]
    images[-1, 0, 0] = 9
    assert group_duplicate_images(images, np.r_[np.zeros(51, int), 1])[-2:].tolist() == [0, 51]


def simulate_predictions(truth, accuracy, random, classes=12):
    wrong = (truth + random.integers(1, classes, len(truth))) % classes
    return np.where(random.random(len(truth)) < accuracy, truth, wrong)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("mistake", "images", "cause"),
    [
        (lambda y: (y + 1) % 12, 24, "start at 1"),
        (lambda y: (y - 1) % 12, 24, "one too low"),
        (lambda y: LEXICOGRAPHIC_ORDER[y], 40, "as text"),
        (lambda y: np.argsort(LEXICOGRAPHIC_ORDER)[y], 40, "as text"),
        (lambda y: np.argsort(np.argsort(NAMES))[y], 40, "alphabetical"),
        (lambda y: 11 - y, 600, "another order"),
        (lambda y: np.array([0, 1, 2, 7, 4, 5, 6, 3, 8, 9, 10, 11])[y], 600, "predicts `three` as `seven`"),
        (lambda y: np.minimum(y + (y >= 7), 11), 600, "shifted by one"),
        (lambda y: (y + (np.arange(len(y)) % 3 == 0)) % 12, 600, "part of the labels"),
        (np.sort, 600, ""),
    ],
)
def test_wrong_labels_get_their_cause(mistake, images, cause, seed):
    random = np.random.default_rng(seed)
    truth = random.integers(12, size=images)
    mismatch = detect_label_mismatch(mistake(truth), simulate_predictions(truth, 0.93, random), NAMES)
    assert mismatch.is_significant and cause in mismatch.cause and bool(cause) == bool(mismatch.cause)


def test_correct_labels_are_accepted_at_any_size_and_imbalance():
    random = np.random.default_rng(0)
    for _ in range(400):
        classes = random.integers(2, 13)
        class_frequencies = random.dirichlet(np.full(classes, random.choice([0.1, 1, 10])))
        truth = random.choice(classes, int(10 ** random.uniform(0, 3.5)), p=class_frequencies)
        mismatch = detect_label_mismatch(
            truth, simulate_predictions(truth, random.uniform(0.8, 1), random, classes), NAMES[:classes]
        )
        assert mismatch is None or not mismatch.is_significant


def test_confusing_two_classes_is_not_a_label_mismatch():
    truth = np.repeat([0, 1, 2, 3], [900, 50, 50, 50])
    assert detect_label_mismatch(truth, np.maximum(truth, 1), NAMES[:4]) is None


def test_majority_class_predictor_has_chance_accuracy():
    mismatch = detect_label_mismatch(np.repeat([0, 1], [950, 50]), np.zeros(1000, int), NAMES[:2])
    assert mismatch.is_significant and mismatch.accuracy == pytest.approx(mismatch.chance)


def test_two_classes_swapped():
    truth = np.repeat([0, 1], [180, 20])
    assert "swapped" in detect_label_mismatch(1 - truth, truth, NAMES[:2]).cause
