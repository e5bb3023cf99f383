"""A TF-Serving that merges whyserve's requests with production's."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import whyserve
from tests.support import tiny_model
from tests.support.servers import serve_in_process
from tests.support.tf_serving import REAL_COMMAND, connect_client, start_tf_serving
from tests.support.tf_serving_batching import StatusError
from tests.support.tiny_model import TOKENS

requires_double = pytest.mark.skipif(bool(REAL_COMMAND), reason="puts a neighbour in every batch")
TEXT = "not a very good film and a dull plot"
PADS = "pad_variable_length_inputs: true"


def export_model(directory, kind, seed=0):
    """Each takes any size, and averages over it with no mask. `picky` fails on a text of one word."""
    generator = np.random.default_rng(seed)

    def make_weights(*shape):
        return tf.Variable(generator.normal(0, 1, shape).astype(np.float32))

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        if kind == "images":
            placeholder = tf.compat.v1.placeholder(tf.float32, [None, None, None, 1])
            light_and_dark = np.ones((3, 3, 1, 1), np.float32) * np.float32([1, -1] * 4)
            vectors = tf.nn.relu(tf.nn.conv2d(placeholder - 0.5, light_and_dark, 1, "SAME"))
            vectors = tf.nn.relu(tf.reduce_mean(vectors, [1, 2]) @ np.eye(8, dtype=np.float32))
        else:
            placeholder = ids = tf.compat.v1.placeholder(tf.int32, [None, None])
            if kind != "ids":
                placeholder = tf.compat.v1.placeholder(tf.string, [None])
                words = tf.strings.split(placeholder)
                ids = (tf.strings.to_hash_bucket_fast(words, len(TOKENS) - 1) + 1).to_tensor()
                if kind == "picky":
                    ids -= 999 * tf.cast(tf.equal(words.row_lengths(), 1), tf.int64)[:, None]
            vectors = tf.reduce_mean(tf.gather(make_weights(len(TOKENS), 8), ids), axis=1)
        head = np.eye(8, 3, dtype=np.float32) if kind == "images" else make_weights(8, 3)
        scores = tf.nn.softmax(tf.nn.bias_add(vectors @ head, make_weights(3) / 10))
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(
            session, str(directory / "1"), {"x": placeholder}, {"scores": scores}
        )
    if kind == "ids":
        tiny_model.write_config(directory)
        (directory / "whyserve.toml").write_text(tiny_model.CONFIG + "length = 12\n")
    if kind == "images":
        (directory / "whyserve.toml").write_text("[image]\npixels = [0, 1]\n")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for kind in ("strings", "picky", "ids", "images"):
        export_model(root / kind, kind)
    return root


@pytest.fixture(scope="module")
def local_client(root):
    with serve_in_process(root) as server, whyserve.Client(server.address) as client:
        yield client


@contextmanager
def serve_with_neighbour(neighbour, root, name, model_root=None, batching="", **settings):
    """Yield (client, production outcomes). The production request `neighbour()` joins every batch."""
    with (
        start_tf_serving(root, {name: ""}, batching=batching) as serving,
        connect_client(model_root or root, serving.address, max_warm_models=0, **settings) as client,
    ):
        serving.double.batcher.neighbour = lambda feeds: dict.fromkeys(feeds, neighbour())
        yield client, serving.double.batcher.neighbour_outcomes


def make_text_source(*word_counts):
    """Return a generator function of production requests that cycles through `word_counts`."""
    counts = itertools.cycle(word_counts)
    return lambda: np.array([b"fun " * next(counts)], object)


def list_errors(outcomes):
    return [outcome.message for outcome in outcomes if isinstance(outcome, StatusError)]


def assert_same(response, expected):
    assert response.prediction.probabilities == pytest.approx(expected.prediction.probabilities, abs=1e-5)
    relevances = [word.relevance for word in expected.words]
    assert [word.relevance for word in response.words] == pytest.approx(relevances, abs=1e-4)
    assert response.sufficient_set == expected.sufficient_set
    assert [n.sufficient for n in response.ngrams] == [n.sufficient for n in expected.ngrams]


def test_requests_that_wait_together_share_their_padding_and_their_failure(root):
    parameters = "max_batch_size { value: 2 } batch_timeout_micros { value: 5000000 }"
    with (
        start_tf_serving(root, {"strings": "", "ids": ""}, batching=parameters) as serving,
        grpc.insecure_channel(serving.address) as channel,
        ThreadPoolExecutor(2) as pool,
    ):

        def predict_scores(name, values):
            request = predict_pb2.PredictRequest(inputs={"x": tf.make_tensor_proto(values)})
            request.model_spec.name = name
            reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request)
            return tf.make_ndarray(reply.outputs["scores"])

        merged = np.concatenate(list(pool.map(predict_scores, ["strings"] * 2, [["good"], [TEXT]])))
        assert merged == pytest.approx(predict_scores("strings", ["good", TEXT]), abs=1e-6)
        assert merged[0] != pytest.approx(predict_scores("strings", ["good", "bad"])[0], abs=0.01)
        for call in [pool.submit(predict_scores, "ids", np.ones((1, length), np.int32)) for length in (3, 4)]:
            assert call.exception().code() == grpc.StatusCode.FAILED_PRECONDITION
            assert "different shapes" in call.exception().details()


@requires_double
def test_a_neighbours_padding_changes_no_explanation(root, local_client):
    lengths = [1, 10, 11, *np.random.default_rng(0).integers(2, 400, 12), 3000]
    with serve_with_neighbour(make_text_source(*lengths), root, "strings") as (client, production):
        expected = local_client.explain_text("strings", TEXT)
        for _ in lengths:
            assert_same(client.explain_text("strings", TEXT), expected)
    assert len(production) == len(lengths)  # One request for each, as an ordinary caller makes.
    assert not list_errors(production)


@requires_double
def test_ids_that_tf_serving_pads_change_no_explanation(root, local_client):
    with serve_with_neighbour(lambda: np.ones((1, 37), np.int32), root, "ids", batching=PADS) as (
        client,
        production,
    ):
        assert_same(client.explain_text("ids", TEXT), local_client.explain_text("ids", TEXT))
    assert not list_errors(production)


@requires_double
@pytest.mark.parametrize("words", [2, 40, 900])
def test_another_model_is_still_caught(root, tmp_path, words):
    export_model(tmp_path / "strings", "strings", seed=words)
    with (
        serve_with_neighbour(make_text_source(words), root, "strings", tmp_path) as (client, _),
        pytest.raises(whyserve.FailedPrecondition, match="different predictions"),
    ):
        client.explain_text("strings", TEXT)


@requires_double
def test_a_text_that_fails_the_model_is_never_sent(root):
    with serve_with_neighbour(make_text_source(5), root, "picky") as (client, production):
        assert client.explain_text("picky", "good film").words
        with pytest.raises(whyserve.InvalidArgument, match="no prediction"):
            client.explain_text("picky", "good")
    assert production
    assert not list_errors(production)


@requires_double
def test_a_neighbour_that_fails_the_batch_changes_no_explanation(root, local_client):
    with serve_with_neighbour(make_text_source(1, 5), root, "picky") as (client, production):
        assert_same(client.explain_text("picky", TEXT), local_client.explain_text("picky", TEXT))
    assert len(list_errors(production)) == 1


@requires_double
def test_strings_are_not_sent_blind_to_a_model_that_only_tf_serving_has(root, tmp_path):
    with (
        serve_with_neighbour(make_text_source(5), root, "picky", tmp_path) as (client, production),
        pytest.raises(whyserve.FailedPrecondition, match="model root"),
    ):
        client.explain_text("picky", TEXT)
    assert not production


@requires_double
def test_inputs_made_for_other_files_are_never_sent(root, tiny_root, tmp_path):
    shutil.copytree(root / "ids", tmp_path / "tiny")
    (tmp_path / "tiny/1").rename(tmp_path / "tiny/2")
    with (
        serve_with_neighbour(lambda: np.ones((1, 16), np.int32), tiny_root, "tiny", tmp_path) as (
            client,
            production,
        ),
        pytest.raises(whyserve.FailedPrecondition, match="TF-Serving"),
    ):
        client.explain_text("tiny", TEXT)
    assert not production


@requires_double
def test_images_of_a_guessed_size_are_never_sent(root):
    with (
        serve_with_neighbour(lambda: np.ones((1, 28, 28, 1), np.float32), root, "images") as (
            client,
            production,
        ),
        pytest.raises(whyserve.FailedPrecondition, match=r"size = \[<height>"),
    ):
        client.audit("images", tiny_model.generate_images(100))
    assert not production


@requires_double
@pytest.mark.slow
def test_images_of_the_stated_size_are_sent_and_no_others(root, tmp_path):
    directory = shutil.copytree(root / "images", tmp_path / "images")
    (directory / "whyserve.toml").write_text("[image]\npixels = [0, 1]\nsize = [28, 28]\n")
    image = np.ones((1, 28, 28, 1), np.float32)
    with serve_with_neighbour(lambda: image, tmp_path, "images", job_nice=0) as (client, production):
        # From dark to light, as the model averages spatially and would otherwise give equal outputs.
        client.audit(
            "images", np.uint8(tiny_model.generate_images(300) // 4 + np.linspace(0, 190, 300)[:, None, None])
        )
        with pytest.raises((whyserve.FailedPrecondition, whyserve.InvalidArgument)):
            client.audit("images", tiny_model.generate_images(300)[:, :20, :20])
    assert len(production) > 1
    assert not list_errors(production)
