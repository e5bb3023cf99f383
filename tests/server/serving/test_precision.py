"""Models that compute in 16 bits, the devices that TensorFlow may use, and decisions near a tie."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from tests.support import tiny_model
from tests.support.servers import send_http_request, serve_in_process
from tests.support.tf_serving_callers import build_request, connect_stubs, encode_tiny_texts
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.graph import precision
from whyserve_server.graph.inlined import WEIGHTED, UnsupportedGraph
from whyserve_server.serving.loading import load_model
from whyserve_server.text import graph_cnn
from whyserve_server.text.methods.lrp import Lrp

DTYPES = ["float16", "bfloat16"]


def write_cnn(model_directory, dtype):
    """As under a mixed policy: float32 weights are cast, and the output has the compute dtype."""
    random = np.random.default_rng(0)

    def draw_weights(*shape):
        return tf.cast(random.normal(0, 0.6, shape).astype(np.float32), dtype)

    @tf.function(autograph=False)
    def classify_ids(ids):
        words = tf.gather(draw_weights(len(tiny_model.TOKENS), 4), ids)
        feature_map = tf.nn.tanh(tf.nn.conv1d(words, draw_weights(2, 4, 8), 1, "VALID") + draw_weights(8))
        hidden = tf.nn.relu(tf.reduce_max(feature_map, 1) @ draw_weights(8, 6) + draw_weights(6))
        return {"scores": tf.nn.softmax(hidden @ draw_weights(6, 3))}

    spec = tf.TensorSpec([None, tiny_model.LENGTH], tf.int32, "ids")
    tf.saved_model.save(tf.Module(), str(model_directory / "1"), classify_ids.get_concrete_function(spec))
    tiny_model.write_config(model_directory)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("precision")
    for dtype in DTYPES:
        write_cnn(root / dtype, dtype)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve_in_process(root, http_port=0) as server:
        yield server


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_16_bit_cnn_keeps_lrp_and_a_wrong_extraction_is_rejected(root, dtype, monkeypatch):
    model = load_model(dtype, 1, root / dtype / "1")
    assert (model.scoring.precision.name, model.get_default_method().name) == (dtype, "lrp")
    assert model.layers
    create_branch = graph_cnn.Branch
    monkeypatch.setattr(
        graph_cnn, "Branch", lambda table, kernel, *others: create_branch(table, kernel[::-1], *others)
    )
    with pytest.raises(UnsupportedGraph, match="do not reproduce"):
        Lrp(model.runner, model.graph, model.predict)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_16_bit_output_is_the_same_on_every_route(server, dtype):
    ids = encode_tiny_texts(" ".join(tiny_model.TOKENS[2:6]))
    with connect_stubs(server.address) as client:
        scores = tf.make_ndarray(client.Predict(build_request(dtype, {"ids": ids})).outputs["scores"])
    assert scores.dtype.name == dtype
    for verb in ("predict", "explain"):
        body = send_http_request(server.url, f"/v1/models/{dtype}:{verb}", {"instances": ids.tolist()}).json()
        np.testing.assert_array_equal(np.float32(body["predictions"]), scores.astype(np.float32))
    explained = body["explanations"][0]["prediction"]["probabilities"]
    np.testing.assert_allclose(explained, scores[0].astype(np.float32), atol=1e-5)


def round_to_tf32(array):
    return ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment_cnn", "sentiment_cnn_3branch", "trec_cnn", "intent_cnn_zh"])
def test_published_cnns_keep_lrp_with_tf32(shared, name, monkeypatch):
    monkeypatch.setattr(precision, "is_tf32_enabled", lambda: True)
    directory = max(path for path in (shared / "models" / name).iterdir() if path.name.isdigit())
    model = load_model(name, 1, directory, warm=False)
    graph = model.graph

    def predict_with_tf32(inputs):
        feeds = graph.build_feeds(inputs)
        for op in graph.ops:
            if op.type.startswith(WEIGHTED):
                feeds |= zip(op.inputs, map(round_to_tf32, graph.run(list(op.inputs), feeds)), strict=True)
        return graph.run(graph.output, feeds)

    Lrp(model.runner, graph, predict_with_tf32)
    model.runner.scoring = replace(model.scoring, precision=precision.FLOAT32)
    with pytest.raises(UnsupportedGraph, match="do not reproduce"):
        Lrp(model.runner, graph, predict_with_tf32)


@pytest.mark.parametrize(
    ("kind", "probabilities", "expected"),
    [
        ("softmax", [0.45, 0.4501, 0.0999], True),
        ("softmax", [0.44, 0.46, 0.1], False),
        ("binary", [0.4999, 0.5001], True),
        ("multi_label", [0.9, 0.5001, 0.1], True),
        ("multi_label", [2e-5, 1e-5, 1e-6], False),
    ],
)
def test_near_ties_are_detected(kind, probabilities, expected):
    assert Scoring(("a", "b", "c"), kind, "softmax", 0.5).is_near_tie(np.float32(probabilities)) is expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", "devices -1"), ("true", "TensorFlow finds no GPU"), ("some", "must be true or false")],
)
def test_a_gpu_is_used_only_on_request(setting, expected):
    script = (
        "import os\nfrom whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly\n"
        "with import_tensorflow_quietly(): print('devices', os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    environment = os.environ | {"WHYSERVE_GPU": setting, "CUDA_VISIBLE_DEVICES": "" if setting else "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr
    assert result.returncode == bool(setting)
