"""Wrong labels stop every job, and a gate passes only on what was measured."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.image_models import NAMES, load_digit_images
from whyserve import InvalidArgument

pytestmark = pytest.mark.slow

IMAGES, LABELS = load_digit_images()
SHIFTED = (LABELS + 1) % 10


@pytest.fixture
def audit(whyserve, tmp_path):
    """Audit `train_rows`, with `test_rows` as the test split."""

    def run_audit(train_rows, test_rows, *arguments):
        parts = {"train": train_rows, "test": test_rows}
        arrays = {f"x_{name}": IMAGES[rows] for name, rows in parts.items()}
        np.savez(
            tmp_path / "data.npz", **arrays, **{f"y_{name}": LABELS[rows] for name, rows in parts.items()}
        )
        status, *texts = whyserve(
            "audit", "digits", "--data", tmp_path / "data.npz", "--method", "cred", *arguments
        )
        return status, *(" ".join(text.split()) for text in texts)

    return run_audit


def test_shifted_labels_stop_every_job(client, tmp_path):
    data = client.upload_dataset((IMAGES[LABELS < 9], LABELS[LABELS < 9] + 1))
    for job in (
        lambda: client.audit("digits", data),
        lambda: client.compare_versions("planted", 1, 2, data),
        lambda: client.prune_model("digits", data, tmp_path / "out"),
    ):
        with pytest.raises(InvalidArgument, match="start at 1") as raised:
            job()
        assert raised.value.reason == "LABELS_DO_NOT_FIT"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((IMAGES, LABELS + 1), {}, "start at 1"),
        ((IMAGES[:900], LABELS[:900], IMAGES[900:], SHIFTED[900:]), {}, "in the hold-out.*one too high"),
        ((255 - IMAGES, LABELS), {}, r"pixel range. With `pixels = \[(1|255), 0\]`"),
        ((IMAGES, LABELS), {"pixels": (0, 0.001)}, r"pixel range. With `pixels = \[0, (1|255)\]`"),
        ((IMAGES, np.sort(LABELS)), {}, "another order than the images"),
    ],
)
def test_labels_that_do_not_fit_name_the_likely_cause(client, tmp_path, data, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        client.audit("digits", data, method="cred", **options)
    with pytest.raises(InvalidArgument, match=cause):
        client.prune_model("digits", data, tmp_path, **options)


def test_a_weak_model_is_audited_if_the_labels_are_trusted(client):
    audit = client.audit("digits", (IMAGES, np.sort(LABELS)), method="cred", trust_labels=True)
    assert audit.quality.model_holdout_accuracy < 0.2 and "trusted" in audit.notes[0]


@pytest.mark.parametrize(
    ("names", "is_ambiguous"),
    [(range(12), True), (range(1, 13), True), (range(10), True), ([f"{n:02}" for n in range(10)], False)],
)
def test_numbered_directories_with_two_orders_are_ambiguous(client, tmp_path, names, is_ambiguous):
    for label, name in enumerate(names):
        (tmp_path / str(name)).mkdir()
        for row in np.flatnonzero(label % 10 == LABELS)[:4]:
            Image.fromarray(IMAGES[row]).save(tmp_path / f"{name}/{row}.png")
    if is_ambiguous:
        with pytest.raises(InvalidArgument, match=r'classes = \[.*"1", "10", "11", .*\n.*"1", "2", "3"'):
            client.audit("twelve", tmp_path, method="cred")
    else:
        assert client.audit("twelve", tmp_path, method="cred").quality.model_accuracy > 0.9


def test_a_small_hold_out_passes_no_fidelity_gate(audit):
    status, _, err = audit(np.arange(1, 900), [0], "--min-fidelity", 0.5)
    assert status == 3 and "100.00% on 1 image, with a 95% lower bound of 5.00%" in err


def test_few_images_pass_no_off_data_gate(audit):
    rows = np.flatnonzero(LABELS < 2)
    _, out, _ = audit(rows[:6], rows[6:], "--features", "concepts", "--json")
    fidelity = json.loads(out)["quality"]["off_data_fidelity"]
    status, _, err = audit(
        rows[:6], rows[6:], "--features", "concepts", "--min-off-data-fidelity", fidelity - 0.1
    )
    assert status == 3 and "on 6 images" in err


def test_rules_on_a_unit_that_the_model_hardly_uses_pass_no_off_data_gate(audit):
    rows = np.flatnonzero(LABELS < 2)
    status, _, err = audit(rows[:6], rows[6:], "--min-off-data-fidelity", 0)
    assert status == 3 and "hardly uses" in err


def test_duplicates_are_excluded_from_the_holdout(audit):
    status, out, err = audit(np.arange(900), np.arange(500), "--min-fidelity", 0.1)
    assert status == 3 and "is a duplicate" in err and "duplicates of other images: 500" in out
    clean, padded = (
        json.loads(audit(np.arange(900), rows, "--json")[1])["quality"]
        for rows in (np.r_[900:1000], np.r_[:1000, 900:1000])
    )
    assert padded == clean | {"holdout_copies": 1000}


def test_a_random_holdout_keeps_duplicates_together(client):
    quality = client.audit("digits", np.concatenate([IMAGES[:500]] * 3), method="cred").quality
    assert 70 < quality.holdout_images == quality.holdout_copies / 2 == 500 - quality.fitted_images / 3


def test_each_unchecked_class_is_named_and_fails_the_gates(audit, tmp_path):
    common = np.flatnonzero(LABELS != 0)
    zeros = np.flatnonzero(LABELS == 0)[:3].repeat(5)  # Duplicates do not make a class large enough.
    parts, gates = (
        (np.r_[common[:600], zeros], common[600:900]),
        ("--min-fidelity", 0.5, "--fail-on-shortcut"),
    )
    status, out, err = audit(*parts, *gates, "--report", tmp_path / "report.html")
    assert status == 3 and "shortcuts in zero." in err and "measure fidelity in zero." in err
    for text in out, (tmp_path / "report.html").read_text():
        assert "search for shortcuts in zero." in text and "not measured for zero:" in text
    status, out, _ = audit(*parts, *gates, "--exempt-class", "zero", "--json")
    result = json.loads(out)
    assert (status, result["shortcuts_checked"]) == (0, False)
    assert result["classes_not_searched"] == result["classes_not_held_out"] == ["zero"]


def test_classes_of_under_eight_images_pass_no_shortcut_gate(audit):
    status, out, err = audit(np.arange(40), np.arange(40, 50), "--fail-on-shortcut")
    assert status == 3 and all(name in err for name in NAMES) and "No shortcut detected" not in out


def test_the_holdout_accuracy_is_reported(audit, client, dataset):
    _, out, _ = audit(np.arange(1400), np.arange(1400, len(IMAGES)))
    quality = client.audit("digits", dataset, method="cred").quality
    assert f"Model accuracy is {quality.model_holdout_accuracy:.1%}" in out


def test_every_job_reports_image_preprocessing(whyserve, tmp_path):
    (directory := tmp_path / "files").mkdir()
    for row in range(150):
        Image.fromarray(IMAGES[row]).resize((32, 32 + 2 * (row < 7))).save(directory / f"{row}.png")
    flags, report = ("--data", directory, "--center-crop", 1, "--antialias"), tmp_path / "report.html"
    texts = [
        whyserve("audit", "digits", *flags, "--report", report)[1],
        report.read_text(),
        whyserve("compare", "planted", 1, 2, *flags)[1],
        whyserve("prune", "digits", *flags, "--out", tmp_path / "out", "--epochs", 0)[1],
    ]
    for text in texts:
        assert "Cropped to the centre: 7 of 150" in text and "with antialiasing: 150 of 150" in text
