"""preprocessor_config.json determines the pixels, unless `[image]` keys override it."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support import graph_models
from whyserve.v1.dataset_pb2 import ImageSettings
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.image.processor import read_image_processor
from whyserve_server.serving.loading import load_model

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CONVNEXT = {
    "feature_extractor_type": "ConvNextFeatureExtractor",
    "size": 28,
    "resample": 3,
    "image_mean": MEAN,
    "image_std": STD,
}


def encode_jpeg(height, width):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).save(
        buffer, "JPEG"
    )
    return buffer.getvalue()


JPEG = encode_jpeg(50, 75)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def classify(pixels):
        return tf.nn.softmax(tf.reduce_mean(pixels, (2, 3)) @ graph_models.create_weights(3, 2))

    directory = tmp_path_factory.mktemp("processor")
    version_directory = graph_models.write_model(
        directory, classify, {"pixels": (tf.float32, [None, 3, 28, 28])}, ""
    )
    (directory / "preprocessor_config.json").write_text(json.dumps(CONVNEXT))
    return load_model("model", 1, version_directory)


def replace_processor(model, settings):
    return replace(model, processor=read_image_processor(TransformersFiles({}, None, preprocessor=settings)))


def preprocess_file(model, content=JPEG, **keys):
    preprocessor = create_image_preprocessor(model, ImageSettings(**keys)).with_file_reader(100_000)
    return preprocessor.build_inputs(preprocessor.to_pixels([content]))["pixels"][0].transpose(1, 2, 0)


def compute_reference(size, resample, top=0, left=0):
    pixels = np.asarray(Image.open(io.BytesIO(JPEG)).resize(size, resample))
    return pixels[top : top + 28, left : left + 28] / 255


def test_shortest_edge_resize_crop_and_normalization(model):
    expected = (compute_reference((48, 32), Image.BICUBIC, 2, 10) - MEAN) / STD
    np.testing.assert_allclose(preprocess_file(model), expected, atol=1e-5)
    np.testing.assert_allclose(preprocess_file(model, pixels=[0, 1]), expected, atol=1e-5)


def test_class_defaults_fill_omitted_keys(model):
    model = replace_processor(model, {"image_processor_type": "ViTImageProcessor", "size": 28})
    expected = 2 * compute_reference((28, 28), Image.BILINEAR) - 1
    np.testing.assert_allclose(preprocess_file(model), expected, atol=1e-5)


def test_explicit_range_is_not_normalized_again(model):
    expected = 2 * compute_reference((48, 32), Image.BICUBIC, 2, 10) - 1
    np.testing.assert_allclose(preprocess_file(model, pixels=[-1, 1]), expected, atol=1e-5)


def test_explicit_resize_keys_override_the_processor(model):
    keys = {"pixels": [0, 255], "resize": "bilinear", "antialias": False, "center_crop": 0}
    expected = tf.image.resize(tf.io.decode_jpeg(JPEG), (28, 28))
    np.testing.assert_allclose(preprocess_file(model, **keys), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, r"(?s)mean = .*std = "),
        ({"image_processor_type": "LevitImageProcessor"}, "`LevitImageProcessor` .* not supported"),
        (CONVNEXT | {"size": 56}, r"to \(56, 56\), but the input size is \(28, 28\)"),
        (CONVNEXT | {"size": {"longest_edge": 28}}, "unsupported size"),
        (CONVNEXT | {"resample": 5}, "resample = 5"),
    ],
)
def test_unreproducible_processor_is_refused_until_keys_are_set(model, settings, cause):
    model = replace_processor(model, settings)
    with pytest.raises(UnusableModel, match=cause):
        preprocess_file(model)
    assert preprocess_file(model, pixels=[0, 1], resize="bicubic").shape == (28, 28, 3)


def test_extreme_aspect_ratio_respects_the_pixel_limit(model):
    with pytest.raises(InvalidInput, match="maximum is 100,000"):
        preprocess_file(model, encode_jpeg(1, 500))
