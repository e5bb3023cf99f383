"""Which images an audit evaluates and searches, with and without a test split."""

import numpy as np
import pytest

from tests.support.image_models import PATCHED_CLASS, load_digit_images

IMAGES, LABELS = load_digit_images()
MARKED_IMAGES = load_digit_images(patched=True)[0]


def test_without_a_split_every_image_is_evaluated(client):
    labels = np.where(np.arange(300) < 30, (LABELS[:300] + np.arange(300) % 9 + 1) % 10, LABELS[:300])
    audit = client.audit("digits", (IMAGES[:300], labels), method="cred")
    assert (audit.errors.images, audit.errors.on_all_rows, audit.quality.holdout_images) == (300, True, 60)
    assert audit.quality.model_holdout_accuracy == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_shortcut_in_one_split_is_found(client, split):
    marked, clean = (MARKED_IMAGES[:250], LABELS[:250]), (IMAGES[250:], LABELS[250:])
    data = (*marked, *clean) if split == "train" else (*clean, *marked)
    audit = client.audit("planted", data, version=2, method="cred", reliance=True)
    shortcuts = [(shortcut.class_index, shortcut.kind, shortcut.split) for shortcut in audit.shortcuts]
    assert shortcuts == [(PATCHED_CLASS, "mark", split)]


def test_chance_accuracy_on_the_test_split_is_reported(whyserve, tmp_path):
    test_split = {"x_test": IMAGES[600:900], "y_test": np.sort(LABELS[600:900])}
    np.savez(tmp_path / "data.npz", x_train=IMAGES[:600], y_train=LABELS[:600], **test_split)
    arguments = "--data", tmp_path / "data.npz", "--method", "cred", "--report", tmp_path / "report.html"
    status, stdout, stderr = whyserve("audit", "digits", *arguments, "--min-accuracy", 0.9)
    page = (tmp_path / "report.html").read_text()
    assert status == 3 and "a gap of" in page and "pixel range" not in stdout + stderr + page
