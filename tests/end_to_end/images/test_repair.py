"""A repair writes a model only with a measured gain, and the written files have that gain."""

import json
import shlex

import numpy as np
import pytest
import tensorflow as tf

from tests.support.image_models import PATCHED_CLASS, load_digit_images
from whyserve import FailedPrecondition, InvalidArgument

IMAGES, LABELS = load_digit_images()


def load_signature(version_directory):
    model = tf.saved_model.load(str(version_directory))
    return model, model.signatures["serving_default"]


def predict_plain(version_directory, images):
    _model, signature = load_signature(version_directory)
    return signature(image=tf.constant(images[..., None] / 255, tf.float32))["scores"].numpy().argmax(axis=1)


@pytest.mark.slow
def test_the_failed_gate_prints_a_command_that_repairs_a_mark(whyserve, image_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patched = load_digit_images(patched=True)[0]
    np.savez("my data.npz", x_train=patched[:1400], y_train=LABELS[:1400])
    status, _, errors = whyserve(
        "audit", "planted", "--data", "my data.npz", "--seed", 3, "--fail-on-shortcut", "--report", "out.html"
    )
    (command,) = [shlex.split(line) for line in errors.splitlines() if line.startswith("whyserve repair")]
    assert status == 3 and command[2:7] == ["planted", "--version", "2", "--data", "my data.npz"]
    assert "--seed" in command and "whyserve repair planted" in (tmp_path / "out.html").read_text()

    status, output, errors = whyserve(*command[1:], "--json")
    result, written, original = json.loads(output), tmp_path / "repaired/planted/1", image_root / "planted/2"
    assert status == 0 and "Searching for shortcuts" not in errors
    assert result["protocol"] == "holdout" and result["worst_group_after"] > result["worst_group_before"]
    assert json.loads((written / "assets.extra/whyserve_repair.json").read_text())["source"]["version"] == 2
    side_file = "assets.extra/whyserve.toml"
    assert (written / side_file).read_text() == (original / side_file).read_text()
    before, after = (load_signature(directory)[1] for directory in (original, written))
    assert str(before.structured_outputs) == str(after.structured_outputs)

    unmarked, labels = IMAGES[1400:], LABELS[1400:]
    marked = unmarked.copy()
    marked[:, :3, :3] = 255
    for images, mask in (unmarked, labels == PATCHED_CLASS), (marked, labels != PATCHED_CLASS):
        was, now = (
            np.mean(predict_plain(path, images[mask]) == labels[mask]) for path in (original, written)
        )
        assert now > max(0.75, was + 0.1)


@pytest.mark.slow
def test_nothing_is_written_without_a_gain(whyserve, dataset, tmp_path):
    status, output, _ = whyserve("repair", "digits", "--data", dataset.id, "--out", tmp_path / "out")
    assert status == 3 and not (tmp_path / "out").exists()
    assert "No gain was shown" in output and "Worst-group accuracy" in output


@pytest.mark.slow
def test_invalid_requests_start_no_job(client, dataset, tmp_path):
    with pytest.raises(FailedPrecondition, match="multi-label") as raised:
        client.repair("labels", dataset, tmp_path)
    assert raised.value.reason == "NOT_REPAIRABLE"
    with pytest.raises(InvalidArgument, match="needs labels"):
        client.repair("digits", IMAGES[:50], tmp_path)
    with pytest.raises(InvalidArgument, match="`triggers` requires a text model"):
        client.repair("digits", dataset, tmp_path, triggers="cf")
    with pytest.raises(InvalidArgument, match="needs the shortcut search"):
        client.repair("digits", dataset, tmp_path, reliance=False)
