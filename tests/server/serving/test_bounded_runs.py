"""A large request runs in slices or is rejected, depending on its measured memory."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from whyserve_server.errors import ServiceError
from whyserve_server.graph.servable import Servable
from whyserve_server.runtime.settings import MIB, Settings
from whyserve_server.serving.predicting.bounded import BoundedRunner
from whyserve_server.serving.predicting.image_headers import count_file_pixels

VALUES = np.random.default_rng(0).random((300, 256), np.float32)


def compute_attention(values):
    return tf.reduce_mean(tf.nn.softmax(values[:, :, None] * values[:, None, :]) * values[:, None, :], [1, 2])


def decode_example(examples):
    files = tf.io.parse_example(examples, {"file": tf.io.FixedLenFeature([], tf.string)})["file"]
    return tf.map_fn(lambda file: tf.size(tf.io.decode_image(file)), files, fn_output_signature=tf.int32)


def encode_image(image_format, size, **options):
    Image.new("RGB", size).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def servable(tmp_path_factory):
    matrix, strings = tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.string)
    functions = {
        "independent": (compute_attention, matrix),
        "dependent": (lambda values: tf.nn.softmax(compute_attention(values)), matrix),
        "examples": (decode_example, strings),
    }
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(spec)
        for name, (function, spec) in functions.items()
    }
    tf.saved_model.save(tf.Module(), str(directory := tmp_path_factory.mktemp("model")), signatures)
    return Servable(directory)


def run_signature(servable, name, value, is_active=lambda: True):
    definition = servable.definitions[name]
    (input_info,), (output_info,) = definition.inputs.values(), definition.outputs.values()
    runner = BoundedRunner(Settings(models=".", max_run_bytes=32 * MIB))
    caller = SimpleNamespace(deadline=None, is_active=is_active)
    return runner.run_signature(servable, name, [output_info.name], {input_info.name: value}, caller)[0]


def test_sliced_outputs_equal_unsliced_outputs(servable):
    np.testing.assert_allclose(
        run_signature(servable, "independent", VALUES), compute_attention(VALUES), 1e-5
    )


def test_dependent_rows_run_whole_or_are_rejected(servable):
    assert run_signature(servable, "dependent", VALUES[:36]).sum() == pytest.approx(1)
    with pytest.raises(ServiceError, match=r"depend on the whole batch.*32 MiB") as error:
        run_signature(servable, "dependent", VALUES)
    assert error.value.reason == "REQUEST_TOO_LARGE"


def test_long_row_is_rejected(servable):
    with pytest.raises(ServiceError, match="largest row"):
        run_signature(servable, "independent", np.ones((1, 8192), np.float32))


def test_cancellation_stops_between_slices(servable):
    states = iter([True] * 6)
    with pytest.raises(ServiceError, match="cancelled"):
        run_signature(servable, "independent", VALUES, lambda: next(states, False))


def test_image_in_an_example_is_limited(servable):
    def build_examples(side):
        feature = {"file": {"bytes_list": {"value": [encode_image("PNG", (side, side))]}}}
        return np.array([tf.train.Example(features={"feature": feature}).SerializeToString()], object)

    assert run_signature(servable, "examples", build_examples(1000)) == 3_000_000
    with pytest.raises(ServiceError, match="4,000,000 pixels") as error:
        run_signature(servable, "examples", build_examples(2000))
    assert error.value.reason == "IMAGE_TOO_LARGE"


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "BMP", "WEBP"])
def test_pixels_are_counted_from_headers(image_format):
    assert count_file_pixels(encode_image(image_format, (301, 70))) == 301 * 70


def test_gif_frames_are_counted():
    frames = [Image.new("RGB", (30, 20), colour) for colour in ("red", "blue")]
    assert count_file_pixels(encode_image("GIF", (30, 20), save_all=True, append_images=frames)) == 1800
