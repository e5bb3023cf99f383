"""Graphs that hide their activation, are quantized, parse records, pass a key through or have no batch."""

import base64
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support import graph_models, tiny_model
from tests.support.graph_models import TEXT_CONFIG, compute_logits, embed_ids, embed_strings
from tests.support.servers import send_http_request, serve_in_process
from whyserve_server.errors import UnusableModel
from whyserve_server.serving.loading import load_model

STRINGS = (tf.string, [None])
SIGMOID_MODULE = """
module {
  func.func public @main(%x: tensor<1x1xf32>) -> tensor<1x1xf32> {
    %y = stablehlo.logistic %x : tensor<1x1xf32>
    return %y : tensor<1x1xf32>
  }
}
"""


def load_graph(directory, function, inputs=graph_models.IDS, config=TEXT_CONFIG):
    return load_model("model", 1, graph_models.write_model(directory, function, inputs, config))


def load_xla_model(directory, operation, config=TEXT_CONFIG):
    from tensorflow.compiler.tf2xla.python import xla

    def classify_inputs(ids):
        module = SIGMOID_MODULE.replace("logistic", operation)
        inputs = [compute_logits(embed_ids(ids), 1)]
        return xla.call_module(
            inputs, version=9, module=module, Tout=[tf.float32], Sout=[(1, 1)], platforms=["CPU"]
        )[0]

    return load_graph(directory, classify_inputs, {"ids": (tf.int32, [1, tiny_model.LENGTH])}, config)


def test_opaque_sigmoid_is_measured(tmp_path):
    assert load_xla_model(tmp_path, "logistic").scoring.activation == "sigmoid"


def test_a_jax_export_is_listed_with_the_import_command(tmp_path):
    info = load_xla_model(tmp_path, "logistic").get_info()
    assert list(info.methods) == ["deletion"]
    assert info.note.endswith("\nwhyserve import model.keras --out ROOT/model")


def test_opaque_sigmoid_is_not_applied_twice(tmp_path):
    with pytest.raises(UnusableModel, match=r'twice. Replace it with:\nscores = "sigmoid"'):
        load_xla_model(tmp_path, "logistic", 'scores = "logits"\n' + TEXT_CONFIG)


@pytest.mark.parametrize(
    ("operation", "expected"), [("negate", '\nscores = "logits"'), ("tanh", '\nscores = "<')]
)
def test_advice_follows_the_measured_range(tmp_path, operation, expected):
    with pytest.raises(UnusableModel, match=expected):
        load_xla_model(tmp_path, operation)


@pytest.mark.parametrize("scores_line", ["", 'scores = "logits"\n'])
def test_sigmoid_built_from_arithmetic_is_advised_as_sigmoid(tmp_path, scores_line):
    with pytest.raises(UnusableModel, match='\nscores = "sigmoid"'):
        load_graph(
            tmp_path,
            lambda ids: 1 / (1 + tf.exp(-compute_logits(embed_ids(ids)))),
            config=scores_line + TEXT_CONFIG,
        )


def test_int8_model_falls_back_to_deletion(tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((tiny_model.LENGTH,), dtype="int32"),
            layers.Embedding(len(tiny_model.TOKENS), 4),
            layers.GlobalAveragePooling1D(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.quantize("int8")
    model.export(tmp_path / "1", verbose=False)
    tiny_model.write_config(tmp_path)
    (tmp_path / "whyserve.toml").write_text(TEXT_CONFIG)
    assert load_model("model", 1, tmp_path / "1").get_default_method().name == "deletion"


def classify_examples(examples):
    texts = tf.io.parse_example(examples, {"body": tf.io.FixedLenFeature([], tf.string)})["body"]
    return compute_logits(embed_strings(texts))


@pytest.mark.parametrize(
    ("function", "config", "cause"),
    [
        (classify_examples, '[text]\nexample_feature = "text"', "feature `body`, not `text`"),
        (classify_examples, "", 'example_feature = "body"'),
        (
            lambda examples: compute_logits(embed_strings(examples)),
            '[text]\nexample_feature = "a"',
            "parses no tf.Example",
        ),
    ],
)
def test_example_feature_must_be_parsed_by_the_graph(tmp_path, function, config, cause):
    with pytest.raises(UnusableModel, match=cause):
        load_graph(tmp_path, function, {"examples": STRINGS}, config)


def decode_image(content):
    return tf.image.resize(tf.io.decode_jpeg(content, 3), (16, 16)) / 255


def classify_pixels(images):
    features = tf.nn.relu(tf.nn.conv2d(images, graph_models.create_weights(4, 4, 3, 4), 4, "VALID"))
    return tf.nn.softmax(tf.reduce_mean(features, (1, 2)) @ graph_models.create_weights(4, 2))


def classify_files(image_bytes):
    return classify_pixels(tf.map_fn(decode_image, image_bytes, fn_output_signature=tf.float32))


def test_second_input_that_affects_scores_needs_a_constant(tmp_path):
    def classify_inputs(image_bytes, caption):
        return classify_files(image_bytes) * tf.cast(tf.strings.length(caption), tf.float32)[:, None]

    with pytest.raises(UnusableModel, match=r'\[feeds\]\ncaption = "<value>"$'):
        load_graph(tmp_path, classify_inputs, {"image_bytes": STRINGS, "caption": STRINGS}, "")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    graph_models.write_model(
        root / "unbatched",
        lambda image_bytes: classify_pixels(decode_image(image_bytes)[None])[0],
        {"image_bytes": (tf.string, [])},
        "",
    )
    graph_models.write_model(
        root / "keyed",
        lambda image_bytes, key: {"out": classify_files(image_bytes), "key": tf.identity(key)},
        {"image_bytes": STRINGS, "key": STRINGS},
        "",
    )
    with serve_in_process(root, http_port=0) as running_server:
        yield running_server


@pytest.mark.parametrize("name", ["unbatched", "keyed"])
def test_image_file_is_explained(server, name):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)).save(buffer, "JPEG")
    file = {"b64": base64.b64encode(buffer.getvalue()).decode()}
    inputs = file if name == "unbatched" else {"image_bytes": [file], "key": ["row 1"]}
    response = send_http_request(server.url, f"/v1/models/{name}:explain", {"inputs": inputs}).json()
    (explanation,) = response["explanations"]
    assert explanation.get("heat_map") or explanation.get("heatMap"), explanation
