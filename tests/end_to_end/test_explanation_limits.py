"""An explanation whose passes exceed `max_run_bytes` fails before they run."""

import time

import numpy as np
import pytest
import tensorflow as tf

import whyserve
from tests.support.graph_models import compute_logits, create_weights, embed_strings, write_model
from tests.support.servers import serve_in_process
from whyserve_server.errors import DeadlineExceeded
from whyserve_server.runtime.settings import MIB
from whyserve_server.serving.predicting.capacity import WorkerCapacity
from whyserve_server.usecases.pass_limiter import PassLimiter

pytestmark = pytest.mark.slow
WORDS = ["good", "film", "not", "very", "dull", "plot"]


def compute_attention_logits(text):
    """Never truncates, and stores 4 bytes per pair of words."""
    vectors = embed_strings(text)
    return compute_logits(vectors + tf.nn.softmax(tf.matmul(vectors, vectors, transpose_b=True)) @ vectors)


def compute_image_logits(image):
    features = tf.nn.relu(tf.nn.conv2d(image, create_weights(3, 3, 1, 64), 2, "SAME"))
    features = tf.nn.relu(tf.nn.conv2d(features, create_weights(3, 3, 64, 4, std=0.05), 4, "SAME"))
    return tf.nn.softmax(tf.reduce_mean(features, [1, 2]) @ create_weights(4, 3))


def create_text(word_count):
    return " ".join(np.resize(WORDS, word_count))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root / "attention", compute_attention_logits, {"text": (tf.string, [None])}, "")
    image_inputs = {"image": (tf.float32, [None, None, None, 1])}
    write_model(root / "free_size", compute_image_logits, image_inputs, "[image]\npixels = [0, 1]")
    with serve_in_process(root, max_run_bytes=64 * MIB) as server:
        server.client = whyserve.Client(server.address, timeout=300)
        with server.client:
            yield server


@pytest.mark.parametrize("method", ["deletion", "guided"])
def test_only_the_text_above_the_memory_limit_fails(server, method):
    texts = [create_text(count) for count in (20, 16_000, 600, 20)]
    results = server.client.explain_texts("attention", texts, method=method, max_forward_passes=16)
    assert [result.error.reason for result in results] == ["", "REQUEST_TOO_LARGE", "", ""]
    assert "16,000 tokens" in results[1].error.message
    assert [len(result.explanation.words) for result in results] == [20, 0, 600, 20]


def test_backward_pass_above_the_limit_suggests_deletion(server):
    text = create_text(2800)
    with pytest.raises(whyserve.WhyserveError, match=r"backward pass.*`deletion`"):
        server.client.explain_text("attention", text, method="guided")
    assert server.client.explain_text("attention", text, method="deletion", max_forward_passes=8).words


def test_batches_of_a_long_text_fit_a_slice(server, monkeypatch):
    servable, row_counts = server.app.registry.get_classifier("attention").servable, []
    predict = servable.predict
    monkeypatch.setattr(
        servable, "predict", lambda *call: row_counts.append(len(call[2]["text"])) or predict(*call)
    )
    server.client.explain_text(
        "attention", "a " * 1300 + create_text(6), max_forward_passes=16, method="deletion"
    )
    assert max(row_counts) == 2  # A row takes 6.5 MiB, and a slice 16 MiB.


def test_pass_stops_at_the_deadline(server):
    model = server.app.registry.get_classifier("attention")
    limiter = PassLimiter(WorkerCapacity(MIB), model, time.monotonic())
    with limiter.limit_passes(1), pytest.raises(DeadlineExceeded, match="longer timeout"):
        model.predict({"text": np.array([b"good film"], object)})


def test_image_above_the_memory_limit_is_rejected(server):
    random = np.random.default_rng(0)
    response = server.client.explain_image("free_size", random.integers(0, 256, (520, 520), np.uint8))
    assert response.HasField("heat_map")
    for side in 900, 4000:  # The passes exceed the limit; the arrays alone do.
        with pytest.raises(whyserve.WhyserveError, match=f"{side:,} x {side:,} pixels") as error:
            server.client.explain_image("free_size", np.zeros((side, side), np.uint8))
        assert error.value.reason == "REQUEST_TOO_LARGE"
