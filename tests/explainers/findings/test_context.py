"""The search for context shortcuts, on arrays."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from tests.support.scenes import assign_settings, create_scenes
from whyserve_explainers.features.inputs import Data
from whyserve_explainers.findings.context import probe, search
from whyserve_explainers.findings.context.counterexamples import LabelledSample, evaluate_context
from whyserve_explainers.findings.context.descriptors import compute_descriptors

LABELS = np.arange(200) % 2
SETTINGS = assign_settings(LABELS, 9)


def search_images(images, labels, predicted):
    random = np.random.default_rng(0)
    data = Data(images, labels, np.zeros(len(labels), bool))
    sample = search.draw_sample(data, predicted, np.ones(len(labels)), random)
    descriptors = compute_descriptors(images, sample.rows, lambda pixels: pixels / np.float32(255))
    shortcuts = search.find_context_shortcuts(sample, descriptors, random)
    confounded = search.find_confounded_classes(sample, descriptors, random)
    return [shortcut.finding for shortcut in shortcuts], [finding.class_index for finding in confounded]


def evaluate_scores(labels, predicted, scores, *, confidence=None, is_test=None):
    confidence = np.ones(len(labels)) if confidence is None else confidence
    is_test = np.zeros(len(labels), bool) if is_test is None else is_test
    sample = LabelledSample(np.arange(len(labels)), labels, predicted, confidence, is_test)
    return evaluate_context(sample, scores, 0, 1, "test", 1)


@pytest.mark.parametrize("counterexample_step", [9, 3])
def test_a_model_that_predicts_the_setting_has_a_shortcut(counterexample_step):
    settings = assign_settings(LABELS, counterexample_step)
    (finding,), confounded = search_images(create_scenes(LABELS, settings), LABELS, settings)
    expected = set(np.flatnonzero((LABELS == 0) & (settings == 1)))
    assert len(expected ^ set(finding.counterexamples.rows)) <= len(expected) / 4
    assert finding.usual.accuracy > 0.95 and finding.counterexamples.accuracy < 0.25 and not confounded


def test_errors_that_do_not_follow_the_setting_are_no_shortcut():
    predicted = assign_settings(LABELS, 7)
    assert search_images(create_scenes(LABELS, SETTINGS), LABELS, predicted) == ([], [])


def test_classes_without_counterexamples_are_confounded():
    assert search_images(create_scenes(LABELS, LABELS), LABELS, LABELS) == ([], [0, 1])


@pytest.mark.parametrize("colours", [LABELS, SETTINGS], ids=["always", "usually"])
def test_the_objects_own_colour_is_no_context(colours):
    images = create_scenes(colours, [None] * len(colours))
    images[colours == 0, :16, 8:24] = 200, 0, 0  # A larger object, which reaches the border.
    assert search_images(images, LABELS, colours) == ([], [])


def test_a_monochrome_style_on_a_shared_backdrop_is_a_context():
    images = create_scenes(LABELS, [None] * len(LABELS))
    images[SETTINGS == 0] = images[SETTINGS == 0].min(axis=3, keepdims=True)
    assert len(search_images(images, LABELS, SETTINGS)[0]) == 1


def test_mislabelled_images_are_told_from_counterexamples_by_confidence():
    scores = np.where(SETTINGS == 0, 4.0, -4.0) * np.where(np.arange(200) % 13 == 1, -1, 1)
    assert evaluate_scores(LABELS, SETTINGS, scores) is None
    assert evaluate_scores(LABELS, SETTINGS, scores, confidence=1.0 * (LABELS == SETTINGS))


def test_a_prediction_of_any_class_with_the_context_follows_it():
    labels = np.arange(300) % 3
    is_counterexample = (labels == 0) & (np.arange(300) < 45)
    scores = np.where((labels == 0) & ~is_counterexample, 4.0, -4.0)
    finding = evaluate_scores(labels, np.where(is_counterexample, 1 + np.arange(300) % 2, labels), scores)
    assert finding.excess_rate == 1 and finding.other_counterexamples.accuracy is None


def test_memorized_training_rows_do_not_hide_a_shortcut():
    labels = np.arange(800) % 2
    settings, is_test = assign_settings(labels, 9), np.arange(800) < 160
    scores, predicted = np.where(settings == 0, 4.0, -4.0), np.where(is_test, settings, labels)
    confidence = 1.0 * (predicted == labels)
    assert evaluate_scores(labels, predicted, scores, confidence=confidence, is_test=is_test).split == "test"


def test_the_sample_is_bounded_and_excludes_duplicates_and_small_classes():
    labels = np.repeat([0, 1, 2, -1], [5000, 40, 15, 100])
    rows = np.arange(len(labels))
    data = Data(np.empty((len(labels), 0)), labels, rows < 100, rows == 5000)
    sample = search.draw_sample(data, labels, rows, np.random.default_rng(0))
    assert np.bincount(sample.labels).tolist() == [750, 39] and sample.is_test.sum() == 100


def test_the_probe_is_a_linear_discriminant_with_cross_validated_scores(monkeypatch):
    random = np.random.default_rng(0)
    features, targets = random.normal(size=(200, 60)), LABELS == 0
    monkeypatch.setattr(probe, "_SHRINKAGE", 0)
    fitted, scores = probe.fit_probe(features, targets, random)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(features, targets).decision_function(features)
    np.testing.assert_allclose(fitted.compute_log_odds(features), expected, atol=1e-6)
    assert np.mean((scores > 0) == targets) < 0.6 < np.mean((expected > 0) == targets)


@pytest.mark.parametrize("shape", [(16, 16, 3), (16, 300, 4), (65, 70, 1), (65, 65, 2)])
def test_constant_images_of_any_shape_have_no_context(shape):
    assert search.can_describe_context(shape)
    assert search_images(np.zeros((40, *shape), np.uint8), LABELS[:40], SETTINGS[:40]) == ([], [])
