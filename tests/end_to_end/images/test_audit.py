"""ExplainGlobal, ExplainImage and CompareVersions through a real server."""

import asyncio
import io

import numpy as np
import pytest
from PIL import Image

import whyserve
from tests.support.image_models import (
    NAMES,
    PATCHED_CLASS,
    apply_rules,
    compute_hidden_activations,
    compute_logits,
    load_digit_images,
)
from tests.support.servers import serve_in_process
from tests.support.tf_serving import start_tf_serving

IMAGES, LABELS = load_digit_images()


@pytest.mark.parametrize("method", ["robust", "cred", "oas"])
def test_applying_the_returned_rules_gives_the_reported_metrics(client, dataset, method):
    audit = client.audit("digits", dataset, method=method)
    by_rules, by_model = (
        apply_rules(audit, compute_hidden_activations(IMAGES)),
        compute_logits(IMAGES).argmax(axis=1),
    )
    assert audit.quality.fidelity == (by_rules == by_model)[:1400].mean()
    assert audit.quality.holdout_fidelity == (by_rules == by_model)[1400:].mean()
    assert audit.quality.accuracy == (by_rules == LABELS)[:1400].mean()
    assert audit.quality.model_holdout_accuracy == (by_model == LABELS)[1400:].mean()
    assert [class_audit.label for class_audit in audit.classes] == NAMES
    assert {premise.unit for rule in audit.rules for premise in rule.premises} == {
        f.unit for f in audit.features
    }


def test_the_default_is_robust_and_features_have_maps_and_examples(client, dataset):
    audit = client.audit("digits", dataset)
    assert audit.shortcuts_checked and not audit.shortcuts
    assert audit.rules == client.audit("digits", dataset, method="robust", layer="hidden").rules
    feature = audit.features[0]
    values = compute_hidden_activations(IMAGES[:1400])[:, feature.unit]
    assert feature.correlation.values[8 * 16 + 8] == pytest.approx(
        np.corrcoef(values, IMAGES[:1400, 8, 8])[0, 1], abs=1e-3
    )
    strongest = feature.most_on[0]
    assert strongest.row == values.argmax()
    assert np.array_equal(Image.open(io.BytesIO(strongest.png)), IMAGES[strongest.row])
    assert len(feature.reliance.values) == 256


def test_floats_and_request_settings_give_the_rules_of_8_bit_pixels(client, dataset):
    def get_conditions(audit):
        return [([(p.unit, p.on) for p in rule.premises], rule.class_index) for rule in audit.rules]

    expected = get_conditions(client.audit("digits", dataset, method="cred"))
    floats = (IMAGES[:1400] / 255, LABELS[:1400], IMAGES[1400:] / 255, LABELS[1400:])
    assert get_conditions(client.audit("digits", floats, method="cred")) == expected
    assert get_conditions(client.audit("undescribed", dataset, method="cred", pixels=(0, 1))) == expected


def test_one_sigmoid_is_two_classes_split_at_the_threshold(client):
    audit = client.audit("binary", (IMAGES[:1400], None, IMAGES[1400:]), method="cred")
    by_model = compute_logits(IMAGES[:1400])[:, 8] > np.log(0.2 / 0.8)
    assert [class_audit.images for class_audit in audit.classes] == [(~by_model).sum(), by_model.sum()]
    assert not audit.quality.HasField("accuracy")


def test_a_multi_label_model_is_audited_one_label_at_a_time(client, dataset):
    audit = client.audit("labels", dataset, method="cred", target_label="three")
    assert [class_audit.label for class_audit in audit.classes] == ["not three", "three"]
    assert audit.classes[1].images == (compute_logits(IMAGES[:1400])[:, 3] > 0).sum()
    response = client.explain_image("labels", IMAGES[3], dataset, method="cred", target_label="three")
    assert (response.prediction.label, response.prediction.label_is_on) == (
        "three",
        compute_logits(IMAGES[3:4])[0, 3] > 0,
    )


def test_class_directories_are_matched_by_name_and_files_are_resized(client, tmp_path):
    for row in range(300):
        directory = tmp_path / NAMES[LABELS[row]].title()
        directory.mkdir(exist_ok=True)
        side = 16 * (1 + row % 3)
        image = Image.fromarray(IMAGES[row]).resize((side, side), Image.Resampling.NEAREST)
        image.convert(["L", "RGB", "RGBA", "L"][row % 4]).save(directory / f"{row}.PNG")
    audit = client.audit("digits", tmp_path, method="cred")
    assert audit.quality.model_accuracy > 0.95
    assert audit.features[0].most_on[0].name.endswith(".PNG")

    (tmp_path / "Nine").rename(tmp_path / "ten")
    with pytest.raises(whyserve.InvalidArgument, match=r"class `ten`.*zero, one"):
        client.audit("digits", tmp_path, method="cred")


def test_twenty_images_give_valid_rules(client):
    audit = client.audit("digits", (IMAGES[:20], LABELS[:20]))
    conditions = [
        (rule.at_least, [(p.unit, p.on, p.threshold) for p in rule.premises]) for rule in audit.rules
    ]
    assert audit.quality.fitted_images == 16
    assert all(conditions.count(condition) == 1 for condition in conditions)


@pytest.mark.parametrize(
    ("model", "data", "options", "error", "message"),
    [
        ("digits", IMAGES[:50, :8], {}, whyserve.InvalidArgument, r"\[8, 16\].*expects \[16, 16, 1\]"),
        ("digits", IMAGES[:50] * 1.0, {}, whyserve.InvalidArgument, "expects 0 to 1"),
        ("digits", IMAGES[:50] / 255, {"pixels": (0, 255)}, whyserve.InvalidArgument, "expects 0 to 255"),
        ("digits", IMAGES[:50] // 200, {}, whyserve.InvalidArgument, "from 0 to 255"),
        ("digits", np.full((9, 16, 16), np.nan), {}, whyserve.InvalidArgument, "not finite"),
        ("digits", (IMAGES[:50], LABELS[:50] + 5), {}, whyserve.InvalidArgument, "up to 14"),
        ("digits", IMAGES[LABELS == 0], {}, whyserve.InvalidArgument, "class"),
        ("digits", IMAGES[:50], {"layer": "top"}, whyserve.InvalidArgument, "It has: hidden"),
        ("digits", IMAGES[:50], {"max_rules": 0}, whyserve.InvalidArgument, "from 2 to"),
        ("digits", IMAGES[:50], {"method": "tree"}, whyserve.InvalidArgument, "robust, cred, oas"),
        ("digits", IMAGES[:50], {"channels": "cmyk"}, whyserve.InvalidArgument, "rgb"),
        ("digits", "0" * 32, {}, whyserve.NotFound, "no data set"),
        ("labels", IMAGES[:50], {}, whyserve.InvalidArgument, "target_label"),
        ("undescribed", IMAGES[:50], {}, whyserve.FailedPrecondition, r"pixels = \[0, 1\]"),
        ("direct", IMAGES[:50], {}, whyserve.FailedPrecondition, "no hidden layer"),
        ("nobody", IMAGES[:50], {}, whyserve.NotFound, "digits"),
    ],
)
def test_a_wrong_request_names_its_cause(client, model, data, options, error, message):
    with pytest.raises(error, match=message) as raised:
        client.audit(model, data, **options)
    assert raised.value.reason.isupper()


def test_an_image_gets_the_rule_that_decides_it(client, dataset):
    audit = client.audit("digits", dataset)
    rows = slice(1400, 1460)
    for image, by_rules, by_model in zip(
        IMAGES[rows],
        apply_rules(audit, compute_hidden_activations(IMAGES[rows])),
        compute_logits(IMAGES[rows]).argmax(axis=1),
        strict=True,
    ):
        response = client.explain_image("digits", image, dataset)
        assert (response.prediction.class_index, response.rule.class_index) == (by_model, by_rules)
        assert response.agrees == (by_rules == by_model)
        assert response.rule.premises == audit.rules[response.rule_index].premises
        assert sum(response.premises_held) >= response.rule.at_least
        values = compute_hidden_activations(image[None])[0]
        assert [f.on for f in response.features] == [values[f.unit] > f.threshold for f in audit.features]


@pytest.mark.parametrize(
    ("image", "message"), [(b"text", "not an image"), (IMAGES[0, :4], "expects"), (IMAGES[0] * 9.0, "0 to 1")]
)
def test_a_wrong_image_names_its_cause(client, dataset, image, message):
    with pytest.raises(whyserve.InvalidArgument, match=message):
        client.explain_image("digits", image, dataset)


def test_the_async_client_uploads_audits_and_explains(server):
    async def run_requests():
        stages = []
        async with whyserve.AsyncClient(server.address) as client:
            data = (IMAGES[:500], LABELS[:500])
            response = await client.explain_image(
                "digits", IMAGES[7], data, method="cred", on_progress=lambda job: stages.append(job.stage)
            )
            with pytest.raises(whyserve.NotFound):
                await client.audit("nobody", data)
            return response, stages, await client.audit("digits", data, method="cred")

    response, stages, audit = asyncio.run(run_requests())
    assert response.prediction.label == "seven"
    assert stages[0] == "Uploading the images" and len(set(stages)) > 1
    assert audit.cached


def test_a_comparison_names_the_class_with_the_planted_patch(client):
    images, labels = load_digit_images(patched=True)
    comparison = client.compare_versions("planted", 1, 2, (images, labels))
    before, after = compute_logits(images).argmax(axis=1), compute_logits(images, patched=True).argmax(axis=1)
    assert comparison.agreement == pytest.approx((before == after).mean())
    assert (comparison.classes[0].class_index, comparison.classes[0].new_shortcut) == (PATCHED_CLASS, True)
    assert comparison.examples
    for example in comparison.examples:
        assert (example.class_before, example.class_after) == (
            before[example.image.row],
            after[example.image.row],
        )
    assert client.audit("planted", (images, labels), version=2).cached


@pytest.mark.slow
def test_predictions_come_from_tf_serving_in_chunks(image_root):
    with (
        start_tf_serving(image_root, process=False) as served,
        serve_in_process(image_root, tf_serving=served.address, job_nice=0) as server,
        whyserve.Client(server.address) as client,
    ):
        calls = []
        served.double.on_predict = lambda *call: calls.append(call)
        data = client.upload_dataset(np.concatenate([IMAGES] * 4))
        audit = client.audit("digits", data, method="cred")
        assert len(calls) > 2
        assert audit.quality.fidelity > 0.8
        calls.clear()
        assert client.explain_image("digits", IMAGES[5], data, method="cred").prediction.probabilities
        assert calls
