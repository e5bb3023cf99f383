"""Imports of .keras files."""

import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import whyserve
from tests.support.cpp_loader import predict_in_cpp
from tests.support.file_imports import assert_refused, import_file, load_version
from whyserve_server.importing.keras_graph.convolutions import use_plain_convolutions
from whyserve_server.models.training.clarification import Clarification


class Doubling(layers.Layer):
    def call(self, inputs):
        return 2 * inputs


def double_values(values):
    return 2 * values


def save_model(directory, *model_layers):
    keras.utils.set_random_seed(0)
    (model := keras.Sequential(model_layers)).save(directory / "model.keras")
    return model, directory / "model.keras"


@pytest.mark.slow
def test_a_text_model_is_imported_under_another_backend_and_runs_in_the_cpp_loader(tmp_path, monkeypatch):
    source, path = save_model(
        tmp_path,
        keras.Input((), dtype="string", batch_size=4),
        layers.TextVectorization(vocabulary=["good", "bad", "film"], output_sequence_length=8),
        layers.Embedding(5, 4),
        layers.Conv1D(4, 2, activation="relu"),
        layers.GlobalMaxPooling1D(),
        layers.Dense(4, "relu", activity_regularizer=Clarification(0.1)),
        layers.Dense(2, "softmax"),
    )
    (tmp_path / "whyserve.toml").write_text('classes = ["no", "yes"]')
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    result = whyserve.import_model(path, tmp_path / "root/model")
    model, texts = load_version(result), ["Good film!", "bad", "a bad film, and a long one", ""]
    assert model.scoring.classes == ("no", "yes") and model.get_default_method().name == "lrp"
    expected = source(tf.constant(texts))
    np.testing.assert_allclose(predict_in_cpp(result.path, texts[:3]), expected[:3], atol=1e-6)


@pytest.mark.slow
def test_an_image_model_keeps_its_resize_and_loses_its_augmentation_and_xla(tmp_path):
    source, path = save_model(
        tmp_path,
        keras.Input((None, None, 3)),
        layers.RandomFlip(),
        layers.Resizing(12, 16, "bicubic", crop_to_aspect_ratio=True),
        layers.Rescaling(1 / 255),
        layers.Conv2D(6, 3, groups=3, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(3, dtype="mixed_float16"),
    )
    (tmp_path / "root/model").mkdir(parents=True)
    (tmp_path / "root/model/whyserve.toml").write_text('classes = ["a", "b", "c"]')
    result = import_file(path, tmp_path / "root/model")
    model = load_version(result)
    image_config = model.config.image
    assert (image_config.size, image_config.resize, image_config.center_crop) == ((12, 16), "bicubic", 1)
    assert model.scoring.classes == ("a", "b", "c") and model.layers and "float32" in result.notes[0]
    assert b"_XlaMustCompile" not in (result.path / "saved_model.pb").read_bytes()
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 20, 20, 3)).astype(np.float32)
    expected = source(pixels, training=False)
    np.testing.assert_allclose(predict_in_cpp(result.path, pixels), expected, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer_class", "options", "shape"),
    [
        (layers.Conv1D, {"padding": "causal", "dilation_rate": 2, "groups": 4}, (2, 9, 4)),
        (layers.Conv2D, {"padding": "same", "strides": 2, "data_format": "channels_first"}, (2, 4, 6, 7)),
        (
            layers.Conv2D,
            {"groups": 2, "data_format": "channels_first", "activation": "softmax"},
            (2, 4, 6, 7),
        ),
    ],
)
def test_plain_convolutions_equal_those_of_keras(layer_class, options, shape):
    layer = layer_class(8, 3, bias_initializer="random_normal", **options)
    expected = layer(inputs := np.random.default_rng(0).normal(size=shape).astype(np.float32))
    with use_plain_convolutions([layer]):
        function = tf.function(lambda values: layer(values)).get_concrete_function(inputs)
    assert "_XlaMustCompile" not in str(function.graph.as_graph_def())
    np.testing.assert_allclose(function(inputs), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_every_object_that_needs_code_is_named(tmp_path):
    code_layers = layers.Lambda(lambda values: values + 1, name="shift"), layers.Lambda(double_values)
    _, path = save_model(tmp_path, keras.Input((4,)), Doubling(), *code_layers)
    message = (
        "class `Doubling`, a Python lambda in the Lambda layer `shift`, the custom function `double_values`"
    )
    assert_refused(path, "UNSUPPORTED_SOURCE", message)


@pytest.mark.parametrize(
    ("version", "layer", "message"),
    [
        (
            "3.16.0",
            {"class_name": "TorchModuleWrapper", "config": {"name": "net"}},
            "TorchModuleWrapper `net`",
        ),
        ("3.16.0", {"class_name": "TFSMLayer", "config": {"name": "saved"}}, "TFSMLayer `saved`"),
        ("3.99.0", {"class_name": "FutureLayer", "config": {}}, "cannot load.*FutureLayer"),
        ("2.15.0", {}, "saved by Keras 2.15.0"),
    ],
)
def test_unsupported_archives_are_refused(tmp_path, version, layer, message):
    config = {"name": "model", "layers": [{"module": "keras.layers"} | layer]}
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": version}))
        archive.writestr(
            "config.json", json.dumps({"module": "keras", "class_name": "Sequential", "config": config})
        )
    assert_refused(path, "UNSUPPORTED_SOURCE", message)


def test_a_keras_hub_model_names_the_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.16.0"}')
        archive.writestr("config.json", '{"module": "keras_hub.models", "class_name": "BertTextClassifier"}')
    assert_refused(path, "MISSING_EXTRA", "Install the keras-hub")


def test_a_file_that_is_not_an_archive_is_refused(tmp_path):
    (path := tmp_path / "model.keras").write_bytes(b"\x89HDF")
    assert_refused(path, "UNSUPPORTED_SOURCE", "not a model that Keras 3 saved")


def test_a_model_without_scores_is_refused(tmp_path):
    _, path = save_model(tmp_path, keras.Input((8, 8, 3)), layers.Conv2D(2, 3))
    assert_refused(path, "NOT_A_CLASSIFIER", r"no float output of shape \(rows, classes\).*\(3, 6, 6, 2\)")
