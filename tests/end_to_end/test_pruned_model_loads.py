"""A pruned model in TensorFlow's C++ loader, which is the one that TF-Serving uses."""

import tomllib

import numpy as np
import pytest

import whyserve
from benchmarks.pruning.reference import get_reported_rows
from tests.support import tiny_model
from tests.support.cpp_loader import predict_in_cpp
from tests.support.servers import serve_in_process
from whyserve_server.models.training.image import ImageNetOptions, train_image

IMAGES = tiny_model.generate_images(900)
LABELS = IMAGES[:, 0, ::7].argmax(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["keras", "session"])
def test_a_pruned_model_loads_and_has_its_reported_accuracy(tmp_path, exporter):
    directory, labels = tmp_path / "root/squares", LABELS
    if exporter == "keras":
        train_image(IMAGES, labels, list("abcd"), directory, ImageNetOptions(layers=(32,), epochs=10))
    else:
        tiny_model.publish_image_model(directory)
        labels = predict_in_cpp(directory / "1", IMAGES / 255).argmax(axis=1)
    data = IMAGES[:700], labels[:700], IMAGES[700:], labels[700:]
    with serve_in_process(directory.parent, job_nice=0) as server, whyserve.Client(server.address) as client:
        pruned = client.prune_model("squares", data, tmp_path / "out", epochs=10, max_loss_points=20)
    assert pruned.folder, pruned.result.notes
    first, *_, last = pruned.result.stages
    assert last.units < first.units
    config = tomllib.loads((pruned.folder / "assets.extra/whyserve.toml").read_text())
    low, high = config["image"]["pixels"]
    rows = get_reported_rows(data[3])
    decided = predict_in_cpp(pruned.folder, low + data[2][rows] / 255 * (high - low)).argmax(axis=1)
    assert np.mean(decided == data[3][rows]) == pytest.approx(last.holdout_accuracy)
