"""`map_batches` returns the model's outputs for stored texts and images, in the requested row order."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graph_models import compute_logits, embed_ids, write_model
from tests.support.image_models import compute_hidden_activations, load_digit_images, write_version
from tests.support.image_models import compute_logits as compute_image_logits
from tests.support.servers import serve_in_process
from whyserve import Client
from whyserve.v1.dataset_pb2 import ImageSettings
from whyserve_server.classifier.class_lookup import resolve_class_index
from whyserve_server.classifier.runner import Outputs
from whyserve_server.errors import InvalidInput, Unavailable, UnusableModel
from whyserve_server.jobs.batches import ModelRef, map_batches, open_batch_session, open_modality
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.loading import load_model
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore

IMAGES = load_digit_images()[0][:30]
TEXTS = ["good", "a very bad film", "?!", "not good", "a film", "bad bad"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Return the data set store, and the ids of the images and the texts."""
    state = str(tmp_path_factory.mktemp("state"))
    with (
        serve_in_process(tmp_path_factory.mktemp("models"), state=state) as server,
        Client(server.address) as client,
    ):
        return (
            DatasetStore(FileStore(state)),
            client.upload_dataset(IMAGES).id,
            client.upload_dataset(TEXTS).id,
        )


@pytest.fixture
def progress(stored):
    reports = []
    with open_batch_session(Settings(models="unused"), stored[0], lambda *report: reports.append(report)):
        yield reports


def create_ref(version_directory):
    """Return the model too, which keeps it loaded."""
    model = load_model("model", 1, version_directory, warm=False)
    return model, ModelRef.from_model(model, ImageSettings())


@pytest.mark.parametrize("batch_size", [None, 4])
def test_image_outputs_follow_the_row_order(stored, progress, tmp_path, batch_size):
    model, ref = create_ref(write_version(tmp_path / "1", shape=(batch_size, 16, 16, 1)))
    row_indices, layer = np.array([29, 3, 3, 17, 0, 8]), model.get_layer()
    outputs = Outputs(layer=layer.name, logits=True, tensors=(layer.tensor.name,))
    arguments = pickle.loads(pickle.dumps((ref, stored[1], row_indices, outputs)))
    result = map_batches(*arguments, stage="Running")
    expected_logits = compute_image_logits(IMAGES[row_indices])
    np.testing.assert_allclose(result.logits, expected_logits, atol=1e-3)
    np.testing.assert_allclose(result.probabilities, tf.nn.softmax(expected_logits), atol=1e-4)
    np.testing.assert_allclose(result.activations, compute_hidden_activations(IMAGES[row_indices]), atol=1e-4)
    np.testing.assert_array_equal(result.tensors[0], result.activations)
    assert progress[-1] == ("Running", 6, 6)
    assert map_batches(ref, stored[1], row_indices[:0], outputs).activations.shape == (0, layer.unit_count)


def test_models_with_equal_preprocessing_share_rows_but_not_weights(stored, progress, tmp_path):
    (_first, first_ref), (_second, second_ref) = (
        create_ref(write_version(tmp_path / str(seed), seed=seed)) for seed in (0, 1)
    )
    assert open_modality(first_ref, stored[1]).rows is open_modality(second_ref, stored[1]).rows
    first, second = (map_batches(ref, stored[1], np.arange(30), Outputs()) for ref in (first_ref, second_ref))
    assert not np.allclose(first.probabilities, second.probabilities)
    with pytest.raises(Unavailable, match="have changed"):
        open_modality(replace(first_ref, fingerprint="stale"), stored[1])


def test_a_text_without_a_prediction_has_a_nan_row(stored, progress, tmp_path):
    def classify(text):
        words = tf.compat.v1.string_split(tf.strings.regex_replace(text, r"\pP", ""), " ")
        ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, 50))
        return tf.nn.softmax(tf.nn.embedding_lookup_sparse(table, ids, None) @ table[:8, :3])

    table = np.random.default_rng(0).normal(size=(50, 8)).astype(np.float32)
    _model, ref = create_ref(write_model(tmp_path / "sparse", classify, {"text": (tf.string, [None])}, ""))
    result = map_batches(ref, stored[2], np.arange(6)[::-1], Outputs(logits=True))
    assert np.isnan(result.probabilities[3]).all() and np.isnan(result.logits[3]).all()
    expected = classify(tf.constant([text for text in TEXTS[::-1] if text != "?!"]))
    np.testing.assert_allclose(np.delete(result.probabilities, 3, axis=0), expected, atol=1e-5)


def test_text_activations_are_checked_against_the_served_model(stored, progress, tmp_path):
    model, ref = create_ref(
        write_model(tmp_path / "ids", lambda ids: tf.nn.softmax(compute_logits(embed_ids(ids))))
    )
    modality, outputs = open_modality(ref, stored[2]), Outputs(layer=model.get_layer().name)
    result = replace(modality.runner, remote_predict=model.predict).run(TEXTS, outputs)
    expected = [modality.runner.run([text]).probabilities[0] for text in TEXTS]
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-6)
    with pytest.raises(UnusableModel, match="different predictions"):
        replace(modality.runner, remote_predict=lambda inputs: model.predict(inputs)[:, ::-1]).run(
            TEXTS, outputs
        )


def test_class_lookup_prefers_the_exact_name_and_rejects_ambiguity():
    classes = ("Cat", "cat", "T-shirt/top", "tench, Tinca tinca")
    assert [resolve_class_index(name, classes) for name in ("cat", "tshirt top", "Tench")] == [1, 2, 3]
    with pytest.raises(InvalidInput, match="one of: Cat, cat; got 'CAT', which is ambiguous"):
        resolve_class_index("CAT", classes)
