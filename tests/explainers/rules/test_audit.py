"""Whole audits and comparisons of small NumPy models."""

import tracemalloc
from dataclasses import asdict, replace
from functools import cache

import numpy as np
import pytest

from tests.support.array_models import (
    add_class_patch,
    create_data,
    create_split_model,
    fit_model,
    load_digit_data,
)
from tests.support.rule_audits import audit_model, build_version
from whyserve_explainers.audits.compare import compare_versions
from whyserve_explainers.audits.notes import generate_notes
from whyserve_explainers.audits.options import Options, RandomStreams
from whyserve_explainers.audits.searches import search_artifacts
from whyserve_explainers.batching import ignore_progress
from whyserve_explainers.features.inputs import AuditError, Data
from whyserve_explainers.features.maps import normalize_range
from whyserve_explainers.findings.reliance import measure_reliance
from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.dense import Dense, forward

METHODS = ["robust", "cred", "oas"]
RELU = Activation(ActivationType.RELU)


@cache
def get_model(function=ActivationType.RELU):
    return fit_model(load_digit_data(), function=function)


@cache
def get_audit(method, function=ActivationType.RELU):
    return audit_model(get_model(function), load_digit_data(), Options(method))


@cache
def get_planted_case():
    data = add_class_patch(load_digit_data(), 8)
    model = fit_model(data)
    return data, model, audit_model(model, data)


def find_artifacts(model, data):
    return search_artifacts(model, data, model.forward(data.inputs)[1], seed=0)


def measure_occlusion(model, data, result):
    random = RandomStreams.from_seed(0).occlusion
    return measure_reliance(model, data, result.sample, result.ruleset.units, random, ignore_progress)


def get_first_digits(count):
    return create_data(load_digit_data().inputs[:count], load_digit_data().labels[:count])


def assert_metrics_match_rules(result, model, data):
    activations, predicted = model.forward(data.inputs)
    deciding = result.ruleset.match_rules(activations)
    rule_classes, train_mask, quality = (
        result.ruleset.get_classes(deciding),
        ~data.holdout,
        result.metrics.quality,
    )
    assert quality.fidelity == (rule_classes == predicted)[train_mask].mean()
    assert quality.holdout_fidelity == (rule_classes == predicted)[~train_mask].mean()
    assert quality.accuracy == (rule_classes == data.labels)[train_mask].mean()
    assert quality.coverage + quality.default_share == pytest.approx((deciding[train_mask] >= 0).mean())
    for index, report in enumerate(result.metrics.rules):
        inside = train_mask & (deciding == index)
        assert report.share == pytest.approx(inside.sum() / train_mask.sum())
        assert report.fidelity == ((rule_classes == predicted)[inside].mean() if inside.any() else None)
        assert inside[list(report.examples)].all()
    for report in result.metrics.classes:
        inside = train_mask & (predicted == report.class_index)
        assert report.fidelity == ((rule_classes == predicted)[inside].mean() if inside.any() else None)
    assert len(set(result.ruleset.rules)) == len(result.metrics.rules)
    assert [feature.unit for feature in result.features] == result.ruleset.units


@pytest.mark.parametrize("function", [ActivationType.RELU, ActivationType.SIGMOID])
@pytest.mark.parametrize("method", METHODS)
def test_applying_the_rules_gives_the_reported_metrics(method, function):
    assert_metrics_match_rules(get_audit(method, function), get_model(function), load_digit_data())


def test_robust_is_shorter_than_cred_and_holds_better_off_the_data():
    robust, cred = get_audit("robust"), get_audit("cred")
    assert len(robust.metrics.rules) <= 19 < len(cred.metrics.rules)
    assert robust.metrics.quality.holdout_fidelity > max(0.85, cred.metrics.quality.holdout_fidelity - 0.04)
    assert robust.metrics.quality.off_data_fidelity > cred.metrics.quality.off_data_fidelity + 0.15
    assert [report.rule.is_default for report in robust.metrics.rules] == [False] * (
        len(robust.metrics.rules) - 1
    ) + [True]
    assert any(report.weak for report in cred.metrics.rules)


@pytest.mark.parametrize("method", ["robust", "cred"])
def test_off_data_fidelity_is_as_defined(method):
    result, (output,) = get_audit(method), get_model().head
    values = get_model().features(load_digit_data().inputs[~load_digit_data().holdout]).astype(np.float64)
    logits = output(values) - output(values).mean(axis=1, keepdims=True)

    def fit_regression(columns, targets):
        inputs = np.c_[values[:, columns], np.ones(len(values))]
        weights = np.linalg.lstsq(inputs, targets)[0]
        return lambda rows: np.c_[rows, np.ones(len(rows))] @ weights

    def compute_error(columns):
        return np.square(fit_regression(columns, logits)(values[:, columns]) - logits).sum()

    selected = []
    while (
        output(fit_regression(selected, values)(values[:, selected])).argmax(1) == logits.argmax(1)
    ).mean() < 0.95:
        selected.append(
            min(
                set(range(values.shape[1])) - set(selected), key=lambda unit: compute_error([*selected, unit])
            )
        )
    random = np.random.default_rng(5)
    samples = fit_regression(selected, values)(
        np.array([random.choice(values[:, unit], 200_000) for unit in selected]).T
    )
    deciding, classes = result.ruleset.match_rules(samples), output(samples).argmax(axis=1)
    rules = [
        (index, report) for index, report in enumerate(result.metrics.rules) if (deciding == index).any()
    ]
    fidelities = [(classes[deciding == index] == report.rule.class_index).mean() for index, report in rules]
    expected = np.average(fidelities, weights=[report.share for _, report in rules])
    assert result.metrics.quality.off_data_fidelity == pytest.approx(expected, abs=0.02)


def test_features_show_their_correlation_and_extreme_images():
    rows = np.flatnonzero(~load_digit_data().holdout)
    images = load_digit_data().inputs[rows]
    for feature in get_audit("cred").features:
        values = get_model().features(load_digit_data().inputs)[:, feature.unit]
        assert feature.correlation[9, 9, 0] == pytest.approx(
            np.corrcoef(values[rows], images[:, 9, 9, 0])[0, 1], abs=1e-4
        )
        assert feature.correlation[0, 0, 0] == 0
        assert values[list(feature.most_on)] == pytest.approx(np.sort(values[rows])[::-1][:6], abs=1e-5)
        assert values[list(feature.most_off)] == pytest.approx(np.sort(values[rows])[:6], abs=1e-5)
        assert feature.share_on == pytest.approx((values[rows] > feature.threshold).mean())


def test_eq_6_is_the_mean_distance_from_the_rule_map():
    data = get_first_digits(600)
    report = audit_model(get_model(), data, Options("cred")).rule_images[0]
    distance = np.abs(data.inputs[~data.holdout] / 255 - normalize_range(report.map[None])).mean()
    assert report.map_distance == pytest.approx(distance, abs=1e-5)
    assert (report.samples.dtype, report.samples.min(), report.samples.max()) == (np.uint8, 0, 255)


def test_the_holdout_does_not_affect_the_rules():
    images = load_digit_data().inputs.copy()
    images[load_digit_data().holdout] = 255 - images[load_digit_data().holdout]
    other = audit_model(get_model(), replace(load_digit_data(), inputs=images))
    np.testing.assert_equal(
        [asdict(f) for f in other.features], [asdict(f) for f in get_audit("robust").features]
    )
    assert other.ruleset == get_audit("robust").ruleset


def test_fidelity_is_against_the_deployed_predictions():
    def run_deployed(images):
        activations, classes = get_model().forward(images)
        return activations, np.where(classes == 9, 8, classes)

    model = replace(get_model(), forward=run_deployed)
    result = audit_model(model, load_digit_data(), Options("cred"))
    assert_metrics_match_rules(result, model, load_digit_data())
    assert (result.metrics.classes[9].rule_count, result.metrics.classes[9].fidelity) == (0, None)
    assert any("1 of its 10 classes" in note for note in generate_notes(model, load_digit_data(), result))


def test_images_with_no_label_are_left_out_of_accuracy():
    data = get_first_digits(300)
    partly = replace(data, labels=np.where(data.holdout, -1, data.labels))
    whole, quality = (
        audit_model(get_model(), dataset, Options("cred")).metrics.quality for dataset in (data, partly)
    )
    assert (quality.accuracy, quality.holdout_accuracy) == (whole.accuracy, None)


def test_duplicates_and_complements_are_merged():
    random = np.random.default_rng(0)
    weights = np.array([[40, 40, -40, 0], [0, 0, 0, 40]], np.float32)
    backbone = Dense(weights, -weights.sum(axis=0) / 2, Activation(ActivationType.SIGMOID))
    head = Dense(np.array([[2, -2], [2, -2], [-2, 2], [0, 0]], np.float32), np.array([-1, 1], np.float32))
    images = random.integers(0, 2, (400, 1, 2, 1)).astype(np.float32)
    result = audit_model(create_split_model([backbone], [head]), create_data(images, None), Options("oas"))
    (feature,) = result.features
    assert sorted([feature.unit, *feature.duplicates, *feature.complements]) == [0, 1, 2]
    assert feature.complements
    assert (result.merged_units, result.metrics.quality.fidelity, result.metrics.quality.accuracy) == (
        2,
        1,
        None,
    )


def test_a_rule_that_the_head_implies_is_proved():
    backbone = Dense(
        np.eye(2, dtype=np.float32) * 40, np.full(2, -20, np.float32), Activation(ActivationType.SIGMOID)
    )
    head = Dense(np.array([[10, -10], [0.1, 0]], np.float32), np.array([-4, 4], np.float32))
    images = np.random.default_rng(0).integers(0, 2, (200, 1, 2, 1)).astype(np.float32)
    result = audit_model(create_split_model([backbone], [head]), create_data(images, None), Options("cred"))
    assert {report.rule.class_index: report.proved for report in result.metrics.rules} == {0: True, 1: False}


@pytest.mark.parametrize("method", METHODS)
def test_twenty_images(method):
    data = get_first_digits(20)
    result = audit_model(get_model(), data, Options(method))
    assert_metrics_match_rules(result, get_model(), data)
    assert any("only 16 images" in note for note in generate_notes(get_model(), data, result))
    assert not find_artifacts(get_model(), data).artifacts


@pytest.mark.parametrize("method", ["robust", "cred"])
def test_constant_features_give_only_the_default_rule(method):
    def run_deployed(images):
        return np.zeros((len(images), get_model().unit_count), np.float32), get_model().forward(images)[1]

    result = audit_model(replace(get_model(), forward=run_deployed), get_first_digits(300), Options(method))
    assert [report.rule.is_default for report in result.metrics.rules] == [True]
    assert (result.features, result.metrics.quality.coverage, result.metrics.quality.default_share) == (
        (),
        0,
        1,
    )


@pytest.mark.parametrize("method", METHODS)
def test_max_rules_counts_the_default_rule(method):
    assert (
        2
        <= len(audit_model(get_model(), get_first_digits(400), Options(method, max_rules=4)).metrics.rules)
        <= 4
    )


@pytest.mark.parametrize("units", [2048, pytest.param(10_816, marks=pytest.mark.slow)])
def test_a_wide_layer_is_narrowed_to_its_useful_units(units):
    random = np.random.default_rng(0)
    images = random.random((1500, 1, units, 1), np.float32)
    weights = np.zeros((units, 3), np.float32)
    weights[[7, 1000, 2000], [0, 1, 2]] = 10
    head = [Dense(weights, np.zeros(3, np.float32))]
    model, data = create_split_model([], head), create_data(images, None)
    result = audit_model(model, data, Options("cred"))
    assert {7, 1000, 2000} <= set(result.ruleset.units)
    assert result.metrics.quality.holdout_fidelity > 0.85
    assert any(f"of the layer's {units:,} units" in note for note in generate_notes(model, data, result))


def build_deep_model():
    (output,) = get_model().head
    both_signs = Dense(np.hstack([output.weights, -output.weights]), np.r_[output.bias, -output.bias], RELU)
    head = [
        both_signs,
        Dense(np.vstack([np.eye(10), -np.eye(10)]).astype(np.float32), np.zeros(10, np.float32)),
    ]
    return replace(get_model(), head=head)


def build_low_confidence_model():
    (output,) = get_model().head
    return replace(get_model(), head=[Dense(output.weights / 1000, output.bias / 1000)])


def test_a_head_of_several_layers():
    model = build_deep_model()
    assert (
        forward(model.head, model.features(load_digit_data().inputs)).argmax(1)
        == model.forward(load_digit_data().inputs)[1]
    ).all()
    result = audit_model(model, load_digit_data(), Options("cred"))
    assert result.metrics.quality.off_data_fidelity == pytest.approx(
        get_audit("cred").metrics.quality.off_data_fidelity, abs=0.05
    )


@pytest.mark.parametrize(
    ("reason", "build_arguments"),
    [
        ("SINGLE_CLASS", lambda: (get_model(), create_data(load_digit_data().inputs[[0] * 30], None))),
        ("TOO_FEW_IMAGES", lambda: (get_model(), get_first_digits(1))),
        ("HEAD_TOO_DEEP", lambda: (build_deep_model(), load_digit_data(), Options("oas"))),
        ("NO_RULES", lambda: (build_low_confidence_model(), get_first_digits(300), Options("oas"))),
        (
            "MODEL_FAILED",
            lambda: (get_model(), create_data(np.full((9, 20, 20, 1), np.nan, np.float32), None)),
        ),
    ],
)
def test_audit_errors_have_the_expected_reason(reason, build_arguments):
    with pytest.raises(AuditError) as error_info:
        audit_model(*build_arguments())
    assert error_info.value.reason == reason


class RepeatedImages:
    """A data set of any size in constant memory."""

    def __init__(self, count):
        self.shape = (count, *load_digit_data().inputs.shape[1:])

    def __getitem__(self, rows):
        assert (np.diff(rows) > 0).all()
        return load_digit_data().inputs[rows % len(load_digit_data().inputs)]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images():
    def measure_peak_memory(count):
        tracemalloc.start()
        result = audit_model(
            get_model(), Data(RepeatedImages(count), None, np.arange(count) % 10 == 0), Options("cred")
        )
        assert result.metrics.quality.fitted_images == count * 0.9
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    get_audit("cred")  # Fits the model and loads the kernels, which is not growth.
    # Both are large enough to fill the sample and every batch, whose sizes are fixed.
    assert (measure_peak_memory(150_000) - measure_peak_memory(50_000)) / 100_000 < 40  # Bytes per row.


def test_a_planted_patch_is_flagged_with_its_class_and_region():
    data, model, result = get_planted_case()
    (shortcut,) = find_artifacts(model, data).artifacts
    assert (shortcut.class_index, shortcut.kind, shortcut.is_used) == (8, "mark", True)
    top, left, height, _ = shortcut.box
    assert top + height <= 4 and left >= 16  # With the pixels that border on it.
    reliance = measure_occlusion(model, data, result).classes[8]
    assert reliance[:3, 17:].max() == 1
    assert reliance[10:, :10].max() < 0.3


def test_a_patch_that_the_model_ignores_correlates_but_is_no_shortcut():
    data, planted_model, planted_result = get_planted_case()
    result, search = audit_model(get_model(), data), find_artifacts(get_model(), data)
    assert len(search.image_counts) == 10
    assert [(artifact.class_index, artifact.is_used) for artifact in search.artifacts] == [(8, False)]
    assert not find_artifacts(get_model(), load_digit_data()).artifacts
    assert max(abs(feature.correlation[0, 19, 0]) for feature in result.features) > 0.2
    # Not 0, as the window over the corner also covers a little of the digit.
    clean_maps = measure_occlusion(get_model(), data, result).features.values()
    planted_maps = measure_occlusion(planted_model, data, planted_result).features.values()
    assert max(occlusion_map[0, 19] for occlusion_map in clean_maps) < 0.25
    assert max(occlusion_map[0, 19] for occlusion_map in planted_maps) > 0.9


def test_a_version_compared_with_itself_has_no_change():
    for method in METHODS:
        version = build_version(get_model(), load_digit_data(), get_audit(method).ruleset)
        same = compare_versions(version, version)
        assert same.agreement == 1
        assert not any(change.changed for change in same.classes)
        assert not (same.examples or same.vanished_features or same.appeared_rules or same.vanished_rules)
        assert all(match.same_premises and match.overlap == 1 for match in same.matched_rules)


def test_features_match_by_correlation_and_not_by_index():
    (output,), model = get_model(ActivationType.SIGMOID).head, get_model(ActivationType.SIGMOID)

    def compute_mirrored_features(images):
        return 1 - model.features(images)[:, ::-1]

    head = [Dense(-output.weights[::-1], output.bias + output.weights.sum(axis=0))]
    other = replace(
        model,
        head=head,
        features=compute_mirrored_features,
        forward=lambda x: (compute_mirrored_features(x), model.forward(x)[1]),
    )
    before = get_audit("cred", ActivationType.SIGMOID).ruleset
    after = audit_model(other, load_digit_data(), Options("cred")).ruleset
    matches = compare_versions(
        build_version(model, load_digit_data(), before), build_version(other, load_digit_data(), after)
    ).matched_features
    values = model.features(load_digit_data().inputs), compute_mirrored_features(load_digit_data().inputs)
    for match in matches:
        expected = np.corrcoef(values[0][:, match.unit_before], values[1][:, match.unit_after])[0, 1]
        assert match.correlation == pytest.approx(expected, abs=1e-4)
    mirrors = [match for match in matches if match.unit_before + match.unit_after == model.unit_count - 1]
    assert len(mirrors) > len(before.units) / 2


def test_a_comparison_names_the_class_with_the_new_shortcut():
    data, model, result = get_planted_case()
    before = build_version(get_model(), data, audit_model(get_model(), data, Options("cred")).ruleset)
    after = build_version(model, data, result.ruleset, shortcut_classes=frozenset([8]))
    comparison = compare_versions(before, after)
    first = comparison.classes[0]
    assert (first.class_index, first.new_shortcut, first.changed) == (8, True, True)
    assert first.images_after - first.images_before == first.gained - first.lost
    classes = get_model().forward(data.inputs)[1], model.forward(data.inputs)[1]
    assert comparison.agreement == (classes[0] == classes[1]).mean()
    assert comparison.examples
    for example in comparison.examples:
        assert (
            classes[0][example.row] == example.class_before != example.class_after == classes[1][example.row]
        )
