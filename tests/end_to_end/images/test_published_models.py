"""Audits of other people's image models."""

import numpy as np
import pytest

import whyserve
from tests.support.array_models import generate_photo_crops
from tests.support.servers import serve_in_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def published(shared):
    with (
        serve_in_process(shared / "models", max_warm_models=0, job_nice=0) as server,
        whyserve.Client(server.address) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("model", "data", "units", "claimed"),
    [
        ("mnist_relu_mlp", "mnist", 512, 0.925),
        ("mnist_sigmoid_mlp", "mnist", 64, 0.925),
        ("mnist_cnn", "mnist", 10816, 0.836),
        ("fashion_cnn", "fashion-mnist", 64, 0.949),
    ],
)
def test_fidelity_is_what_the_docs_claim(published, shared, model, data, units, claimed):
    """As in docs/rules.md: rules from the training images, judged on the test images."""
    audit = published.audit(model, shared / f"data/images/{data}.npz", reliance=False)
    assert audit.layer.units == units
    assert audit.quality.holdout_fidelity > claimed - 0.01  # Another CPU's rounding can lead to other rules.
    assert audit.quality.model_holdout_accuracy > 0.85


def test_a_colour_model_on_foreign_images_is_audited_with_a_warning(published):
    """The crops show none of its classes, so the rules fit poorly, and the docs claim no figure."""
    audit = published.audit("cifar_cnn", generate_photo_crops(1500))
    assert audit.layer.units == 32
    assert "Rules and model disagree on" in audit.html()


def test_a_model_with_no_hidden_layer_says_so(published):
    with pytest.raises(whyserve.FailedPrecondition, match="no hidden layer"):
        published.audit("mnist_tf1_linear", np.zeros((30, 28, 28), np.uint8))
