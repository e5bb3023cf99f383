"""Concept extraction and feature ablation."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.special import logit, softmax

from tests.support.array_models import create_data, create_split_model
from tests.support.rule_audits import audit_model, build_version
from whyserve_explainers.audits.compare import compare_versions
from whyserve_explainers.audits.notes import generate_notes
from whyserve_explainers.audits.options import Options
from whyserve_explainers.features.concepts import compute_class_gradients
from whyserve_explainers.features.inputs import SplitModel
from whyserve_explainers.findings.ablation import FeatureAblation
from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense, forward

CLASSES, OBJECT_COUNT, WIDTH = 3, 9, 8  # Each class has three objects, each with eight units.
UNITS = OBJECT_COUNT * WIDTH


@cache
def generate_scenes():
    """Return data whose images are 4x4 feature maps, and the cell index [images, 3] of each object."""
    random = np.random.default_rng(0)
    labels = np.arange(600) % CLASSES
    feature_maps = random.exponential(0.05, (600, 16, OBJECT_COUNT, WIDTH)).astype(np.float32)
    positions = random.permuted(np.tile(np.arange(16), (600, 1)), axis=1)[:, :3]
    for object_index in range(3):
        feature_maps[np.arange(600), positions[:, object_index], 3 * labels + object_index] += (
            random.exponential(3 - object_index, (600, 1))
        )
    return create_data(feature_maps.reshape(600, 4, 4, UNITS), labels), positions


def build_pooled_model(weights=None, *, has_feature_maps=True):
    if weights is None:
        weights = np.eye(CLASSES, dtype=np.float32).repeat(3 * WIDTH, axis=0)
    head = [Dense(weights, np.zeros(CLASSES, np.float32))]

    def run_model(feature_maps):
        units = feature_maps.mean(axis=(1, 2))
        return units, forward(head, units).argmax(axis=1), feature_maps

    return SplitModel(
        head,
        Activation(),
        lambda x: run_model(x)[0],
        lambda x: run_model(x)[:2],
        run_model if has_feature_maps else None,
    )


def get_audit(seed=0, has_feature_maps=True, method="robust"):
    return run_cached_audit(seed, has_feature_maps, method)  # `cache` tells keywords from defaults.


@cache
def run_cached_audit(seed, has_feature_maps, method):
    options = Options(method, seed=seed, features="concepts")
    return audit_model(build_pooled_model(has_feature_maps=has_feature_maps), generate_scenes()[0], options)


def get_concept_weights(result):
    return np.array([feature.concept.weights for feature in result.features])


@pytest.mark.parametrize("has_feature_maps", [True, False])
def test_each_object_becomes_a_concept_with_its_evidence_fraction(has_feature_maps):
    result = get_audit(has_feature_maps=has_feature_maps, method="cred")
    assert get_concept_weights(result).reshape(9, OBJECT_COUNT, WIDTH).sum(axis=2).argmax(
        axis=1
    ).tolist() == list(range(9))
    fractions = np.reshape([feature.concept.evidence_share for feature in result.features], (CLASSES, 3))
    assert fractions.sum(axis=1) == pytest.approx(1)
    assert (np.diff(fractions, axis=1) < 0).all()


def test_concept_positions_match_the_objects():
    data, positions = generate_scenes()
    for feature in get_audit().features:
        rows = list(feature.concept.rows)
        assert (data.labels[rows] == feature.concept.class_index).all() and not data.holdout[rows].any()
        expected = (np.c_[np.divmod(positions[rows, feature.unit % 3], 4)] + 0.5) / 4
        assert feature.concept.positions == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("method", ["robust", "cred"])
def test_the_rules_can_be_checked_from_the_weights(method):
    result, data = get_audit(method=method), generate_scenes()[0]
    units, classes = build_pooled_model().forward(data.inputs)
    rule_classes = result.ruleset.get_classes(
        result.ruleset.match_rules(units @ get_concept_weights(result).T)
    )
    assert result.metrics.quality.holdout_fidelity == (rule_classes == classes)[data.holdout].mean() > 0.9
    assert not result.rule_images


def test_the_model_uses_the_concepts_that_the_rules_name():
    assert (
        get_audit().metrics.ablation.changed_without > 0.9 and get_audit().metrics.ablation.kept_alone > 0.9
    )


def test_the_seed_does_not_change_the_concepts():
    assert get_concept_weights(get_audit(seed=1, method="cred")) == pytest.approx(
        get_concept_weights(get_audit()), abs=1e-4
    )


def test_each_image_goes_through_the_model_once():
    batch_sizes, model = [], build_pooled_model()

    def count_calls(run):
        return lambda images: (batch_sizes.append(len(images)), run(images))[1]

    runs = {
        name: count_calls(getattr(model, name))
        for name in ("features", "forward", "forward_with_feature_maps")
    }
    audit_model(replace(model, **runs), generate_scenes()[0], Options("cred", features="concepts"))
    assert sum(batch_sizes) == 600


@pytest.mark.parametrize("count", [3, 8, 20])
def test_a_few_images_are_enough(count):
    data = create_data(generate_scenes()[0].inputs[:count], generate_scenes()[0].labels[:count])
    result = audit_model(build_pooled_model(), data, Options(features="concepts"))
    assert result.features and any(
        "imprecise" in note for note in generate_notes(build_pooled_model(), data, result)
    )


def test_a_comparison_names_the_concept_that_was_dropped():
    def build_concept_version(model, result):
        classes = tuple(feature.concept.class_index for feature in result.features)
        return build_version(
            model,
            data,
            result.ruleset,
            concept_weights=get_concept_weights(result),
            concept_classes=classes,
        )

    data, weights = generate_scenes()[0], build_pooled_model().head[0].weights.copy()
    weights[WIDTH : 2 * WIDTH] = 0
    ablated_model = build_pooled_model(weights)
    after = build_concept_version(
        ablated_model, audit_model(ablated_model, data, Options("cred", features="concepts"))
    )
    result = compare_versions(build_concept_version(build_pooled_model(), get_audit()), after)
    assert result.vanished_features == (1,)
    assert all(match.unit_before == match.unit_after for match in result.matched_features[2:])


@pytest.mark.parametrize("seed", range(3))
def test_class_gradients_match_finite_differences(seed):
    random = np.random.default_rng(seed)
    head = [
        Dense(random.normal(size=(5, 7)), random.normal(size=7), Activation(ActivationType.TANH)),
        Dense(random.normal(size=(7, 3)), np.zeros(3)),
    ]
    units = random.normal(size=(1, 5))

    def compute_log_odds(rows):
        return logit(softmax(forward(head, rows), axis=1)[:, 1])

    expected = (
        compute_log_odds(units + 1e-4 * np.eye(5)) - compute_log_odds(units - 1e-4 * np.eye(5))
    ) / 2e-4
    assert compute_class_gradients(head, units, np.array([1]))[0] == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_ablation_sets_units_to_their_mean_in_other_classes(seed):
    random = np.random.default_rng(seed)
    units, is_ablated = random.normal(size=(200, 6)).astype(np.float32), np.arange(6) < 2
    head = Dense(random.normal(size=(6, 3)).astype(np.float32), np.zeros(3, np.float32))
    predicted = head(units).argmax(axis=1)
    baselines = np.array([units[predicted != index].mean(axis=0) for index in predicted])
    without, alone = (
        head(np.where(mask, baselines, units)).argmax(axis=1) for mask in (is_ablated, ~is_ablated)
    )
    # Ablation depends only on the span of the directions.
    for directions in (np.eye(6)[:2], random.normal(size=(3, 6)) * is_ablated):
        use = FeatureAblation([head], units).ablate_features(directions, predicted[0])
        class_mask = predicted == predicted[0]
        assert use.changed_without == (without != predicted)[class_mask].mean()
        assert use.kept_alone == (alone == predicted)[class_mask].mean()


def test_off_data_fidelity_is_absent_for_units_that_only_correlate_with_the_evidence():
    random = np.random.default_rng(0)
    labels = np.arange(500) % 2
    images = (labels[:, None] + random.normal(0, 0.3, (500, 200))).astype(np.float32)
    images[:, 0] = labels + random.normal(0, 0.01, 500)
    weights = np.outer(np.arange(200) > 0, [-1, 1]).astype(np.float32)
    model = create_split_model([], [Dense(weights, np.float32([99.5, -99.5]))])
    result = audit_model(model, create_data(images.reshape(500, 1, 200, 1), None), Options())
    assert result.metrics.quality.holdout_fidelity > 0.95 and result.metrics.ablation.changed_without == 0
    assert (result.metrics.quality.off_data_fidelity, result.metrics.quality.off_data_fidelity_bound) == (
        None,
        0,
    )


def test_correlation_maps_of_images_that_are_not_aligned_are_left_out():
    model = replace(build_pooled_model(), forward_with_feature_maps=None)
    random, data = np.random.default_rng(0), generate_scenes()[0]
    spread = np.zeros((600, 16, 16, UNITS), np.float32)
    for image, feature_map, (top, left) in zip(
        spread, data.inputs, random.integers(13, size=(600, 2)), strict=True
    ):
        image[top : top + 4, left : left + 4] = np.minimum(feature_map, 1)
    result = audit_model(model, replace(data, inputs=spread), Options("cred"))
    assert all(feature.correlation is None and feature.most_on for feature in result.features)
    assert not result.rule_images
