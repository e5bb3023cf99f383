"""Concept audits and the model's errors, through a server."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.support.image_models import (
    apply_rules,
    compute_hidden_activations,
    compute_logits,
    load_digit_images,
)
from tests.support.photo_models import create_patched_image, write_photo_model
from tests.support.servers import serve_in_process
from whyserve import Client, InvalidArgument
from whyserve.results import Audit
from whyserve.v1 import audit_pb2

pytestmark = pytest.mark.slow

IMAGES, LABELS = load_digit_images()


@pytest.fixture(scope="module")
def audit(client, dataset):
    return client.audit("digits", dataset, features="concepts")


def test_rules_over_concepts_can_be_checked_from_the_response(audit):
    values = (
        compute_hidden_activations(IMAGES[1400:])
        @ np.array([feature.weights for feature in audit.features]).T
    )
    agreed = apply_rules(audit, values) == compute_logits(IMAGES[1400:]).argmax(axis=1)
    assert audit.quality.holdout_fidelity == pytest.approx(
        agreed.mean(), abs=0.006
    )  # Duplicates are excluded.
    assert [feature.name for feature in audit.features[:4]] == ["zero/1", "zero/2", "zero/3", "one/1"]
    assert audit.quality.mean_premises <= 4 and audit.quality.use.changed_without > 0.9
    assert audit.shortcuts_checked and "No shortcut detected" in audit.html()


def test_errors_match_the_models_predictions_on_the_holdout(audit):
    predicted = compute_logits(IMAGES).argmax(axis=1)
    assert audit.errors.wrong == np.sum(predicted[1400:] != LABELS[1400:])
    for mistake in audit.errors.mistakes:
        row = mistake.image.row
        assert row >= 1400 and (mistake.labelled, mistake.predicted) == (LABELS[row], predicted[row])
        assert mistake.heat_map.values
    confidences = [mistake.confidence for mistake in audit.errors.mistakes]
    assert len(confidences) == audit.errors.wrong > 1 and confidences == sorted(confidences, reverse=True)
    assert audit.html().count('class="mistake"') == len(confidences)


def test_small_images_get_units_and_a_wrong_kind_is_refused(client, dataset):
    assert client.audit("digits", dataset).feature_kind == audit_pb2.FEATURE_KIND_UNITS
    with pytest.raises(InvalidArgument, match="units, concepts"):
        client.audit("digits", dataset, features="channels")


def test_a_comparison_matches_concepts(whyserve, dataset, tmp_path):
    flags = "--data", dataset.id, "--features", "concepts", "--method", "cred"
    result = json.loads(whyserve("compare", "planted", 1, 1, *flags, "--json")[1])
    assert [(entry["unit_before"], entry["unit_after"]) for entry in result["matched_features"]] == [
        (unit, unit) for unit in range(30)
    ]
    assert whyserve("compare", "planted", 1, 1, *flags, "--report", tmp_path / "compare.html")[0] == 0
    assert "eight/1" in (tmp_path / "compare.html").read_text()


def test_of_many_classes_only_those_that_occur_are_listed(audit):
    many = audit_pb2.Audit.FromString(audit.message.SerializeToString())
    for index in range(10, 1000):
        many.classes.add(class_index=index, label=f"absent {index}")
        many.classes_not_held_out.append(f"absent {index}")
    page = Audit(many).html()
    assert "absent" not in page and "never predicts 990 of its classes" in page


def test_an_audit_without_the_newer_fields_still_opens(client, dataset):
    old = client.audit("digits", dataset).message
    for owner, field in [(old, "errors"), (old, "feature_kind"), (old.quality, "use")]:
        owner.ClearField(field)
    for owner, field in [
        *((entry, "use") for entry in old.classes),
        *((entry, "name") for entry in old.features),
    ]:
        owner.ClearField(field)
    page = Audit(old).html()
    assert f"F{old.features[0].unit}&gt;" in page or f"F{old.features[0].unit}≤" in page
    assert f"{old.quality.model_holdout_accuracy:.1%}" in page


@pytest.mark.parametrize("network", ["pooled", "class_token"])
def test_concept_crops_contain_the_class_evidence(network, tmp_path):
    write_photo_model(tmp_path / "colours", network)
    corners, labels = np.random.default_rng(0).integers(0, 25, (60, 2)), np.arange(60) % 3
    images = np.array(
        [
            create_patched_image(*corner, 255 * np.eye(3)[label])
            for corner, label in zip(corners, labels, strict=True)
        ]
    )
    with serve_in_process(tmp_path, job_nice=0) as server, Client(server.address) as client:
        audit = client.audit("colours", (images, labels), features="concepts", method="cred")
    for index in range(3):
        first = next(feature for feature in audit.features if feature.class_index == index)
        for picture in first.most_on:
            crop = np.asarray(Image.open(io.BytesIO(picture.png)))
            assert crop.shape == (16, 16, 3) and np.sum(crop[..., index] == 255) >= 48  # Of the patch's 64.
