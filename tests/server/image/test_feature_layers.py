"""Preprocessing and feature layer extraction for common forms of exported image models."""

import numpy as np
import pytest
from scipy.special import expit

from tests.support.image_models import (
    PIXELS,
    compute_hidden_activations,
    compute_logits,
    load_digit_images,
    write_version,
)
from whyserve.v1.dataset_pb2 import ImageSettings
from whyserve_explainers.network.dense import Dense, forward
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.errors import UnusableModel
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.audit.exclusive_classes import build_two_class_head

IMAGES = load_digit_images()[0][:10]


def run_to_default_layer(runner, pixels):
    return runner.run(pixels, Outputs(layer=runner.model.get_layer().name))


@pytest.mark.parametrize(
    "export",
    [
        {"shape": (None, 256)},
        {"shape": (None, 16, 16)},
        {"shape": (None, 1, 16, 16)},
        {"shape": (4, 16, 16, 1)},
        {"config": "", "divisor": 255},
        {"config": "", "divisor": 255, "dtype": "uint8"},
        {"config": PIXELS, "dtype": "float64"},
    ],
    ids=str,
)
def test_every_form_of_input_gives_the_same_units(tmp_path, export):
    model = load_model("digits", 1, write_version(tmp_path / "1", **export))
    preprocessor = create_image_preprocessor(model, None, IMAGES.shape[1:])
    preprocessor.check_shape(IMAGES.shape[1:], IMAGES.dtype)
    result = run_to_default_layer(ModelRunner(model, preprocessor), preprocessor.to_pixels(IMAGES))
    np.testing.assert_allclose(result.activations, compute_hidden_activations(IMAGES), atol=1e-4)
    assert np.array_equal(result.probabilities.argmax(axis=1), compute_logits(IMAGES).argmax(axis=1))


def test_another_model_behind_tf_serving_is_not_explained(tmp_path):
    model, other = (
        load_model("digits", 1, write_version(tmp_path / str(seed), seed=seed)) for seed in (0, 1)
    )
    preprocessor = create_image_preprocessor(model)
    with pytest.raises(UnusableModel, match="give different predictions"):
        runner = ModelRunner(model, preprocessor, other.predict)
        run_to_default_layer(runner, preprocessor.to_pixels(load_digit_images()[0]))


@pytest.mark.parametrize(("pooling", "units"), [("GlobalAveragePooling2D", 6), ("Flatten", 600)])
def test_a_colour_cnn_with_batch_norm_has_a_feature_layer(tmp_path, pooling, units):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    norm = layers.BatchNormalization(moving_mean_initializer="random_normal")
    backbone = keras.Sequential(
        [keras.Input((12, 12, 3)), layers.Conv2D(6, 3), norm, layers.ReLU(), getattr(layers, pooling)()]
    )
    network = keras.Sequential(
        [keras.Input((12, 12, 3)), backbone, layers.Dropout(0.5), layers.Dense(3, "softmax")]
    )
    network.export(tmp_path / "1", verbose=False)
    model = load_model("cnn", 1, tmp_path / "1")
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    preprocessor = create_image_preprocessor(
        model, ImageSettings(pixels=[0, 1], mean=mean, std=std, channels="bgr")
    )
    images = np.random.default_rng(0).integers(0, 256, (5, 12, 12, 3), np.uint8)
    inputs = ((images[..., ::-1] / 255 - mean) / std).astype(np.float32)

    result = run_to_default_layer(ModelRunner(model, preprocessor), images)
    assert [layer.unit_count for layer in model.layers] == [units]
    np.testing.assert_allclose(result.activations, backbone(inputs), atol=1e-4)
    np.testing.assert_allclose(result.probabilities, network(inputs), atol=1e-4)
    np.testing.assert_allclose(preprocessor.to_unit_range(inputs), images / 255, atol=1e-5)


def test_two_class_head_decides_at_the_threshold():
    head = [Dense(np.array([[0, 1]], np.float32), np.array([0, 0.5], np.float32))]
    values = np.linspace(-3, 3, 50, dtype=np.float32)[:, None]
    decided = forward(build_two_class_head(head, output=1, threshold=0.8), values).argmax(axis=1)
    assert (decided == (expit(values[:, 0] + 0.5) > 0.8)).all()
