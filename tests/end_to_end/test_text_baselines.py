"""Truncated texts and empty sufficient sets, through a real server."""

from contextlib import ExitStack

import numpy as np
import pytest
import tensorflow as tf

import whyserve
from tests.support import text_models, tiny_model
from tests.support.servers import serve_in_process
from tests.support.tf_serving import start_tf_serving
from whyserve.cli.text_file import ClassSummary
from whyserve.reports.probabilities import format_probability
from whyserve.reports.text import TextView

LENGTH = 6
WEIGHTS = {"good": 2.0, "superb": 3.0, "bad": -1.5, "awful": -2.0, "the": 0.01}


def export_word_sum(model_directory, truncating):
    """A string model whose logit is -0.5 plus the weights of the `LENGTH` words that it reads."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(text):
        words = tf.strings.split(text)
        words = words[:, -LENGTH:] if truncating == "pre" else words[:, :LENGTH]
        matches = tf.cast(words.to_tensor()[..., None] == list(WEIGHTS), tf.float32)
        logits = tf.reduce_sum(matches * list(WEIGHTS.values()), [1, 2]) - 0.5
        return {"scores": tf.nn.softmax(tf.stack([0 * logits, logits], 1))}

    tf.saved_model.save(tf.Module(), str(model_directory / "1"), signatures=serve)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("baselines")
    for truncating in ("pre", "post"):
        export_word_sum(root / truncating, truncating)
    tiny_model.publish_version(root / "tiny", 1)
    text_models.export_model(text_models.VARIANTS["multi_label"], root / "multi_label")
    return root


@pytest.fixture(scope="module")
def client(root):
    with serve_in_process(root) as server, whyserve.Client(server.address, timeout=120) as client:
        yield client


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_unread_word_does_not_replace_the_deciding_word(client, root, tmp_path, is_remote):
    words = ["good", *["the"] * (LENGTH - 1), "superb", "superb"]
    with ExitStack() as stack:
        if is_remote:
            address = stack.enter_context(start_tf_serving(root)).address
            server = stack.enter_context(serve_in_process(tmp_path, tf_serving=address))
            client = stack.enter_context(whyserve.Client(server.address, timeout=120))
        for name, text in ("post", " ".join(words)), ("pre", " ".join(words[::-1])):
            response = client.explain_text(name, text, verify=True)
            assert (response.truncated, len(response.words)) == (True, LENGTH)
            assert [ngram.text for ngram in response.ngrams if ngram.sufficient] == ["good"]
            assert response.ngrams[0].relevance == pytest.approx(WEIGHTS["good"], abs=1e-3)
            assert response.verification.deleted.text.split() == ["the"] * (LENGTH - 1)
            for trial in TextView(text, response).list_trials():
                assert "superb" not in str(trial.segments)


@pytest.mark.parametrize("method", ["lrp", "guided", "deletion"])
@pytest.mark.parametrize("name", ["tiny", "multi_label"])
def test_the_unread_part_changes_nothing(client, name, method):
    length = tiny_model.LENGTH if name == "tiny" else text_models.LENGTH
    read_part = " ".join(np.random.default_rng(0).choice(["good", "bad", "film", "not", "a"], length))
    text = f"{read_part} very fun plot" if name == "tiny" else f"very fun plot {read_part}"
    response, expected = (client.explain_text(name, t, method=method, verify=True) for t in (text, read_part))
    assert (response.truncated, expected.truncated) == (True, False)
    assert [word.relevance for word in response.words] == [word.relevance for word in expected.words]
    assert response.sufficient_set == expected.sufficient_set
    assert response.verification == expected.verification


def test_an_empty_set_is_reported_with_the_prediction_without_its_words(client):
    response = client.explain_text("post", text := "bad awful the")
    assert response.sufficient_set.size == 0
    assert response.sufficient_set.baseline_probabilities == pytest.approx([0.6201, 0.3799], abs=1e-4)
    assert response.notes[-1] == (
        "The sufficient set is empty: with all 2 supporting n-grams deleted, the model still predicts 0. "
        "They move the probability of 0 from 62.0% to 98.2%."
    )
    assert dict(TextView(text, response).list_findings())["Sufficient"] == (
        "the empty set. With “awful”, “bad” deleted from the text, the prediction is still 0 (62.0%)"
    )
    summary = ClassSummary()
    summary.add_explanation(response)
    assert "from 62.0% to 98.2%" in summary.description


@pytest.mark.parametrize("method", ["guided", "deletion"])
def test_the_baseline_is_the_prediction_without_the_supporting_words(client, method):
    random, empty_set_count = np.random.default_rng(0), 0
    for _ in range(20):
        response = client.explain_text(
            "tiny", " ".join(random.choice(tiny_model.TOKENS[2:], 3)), method=method
        )
        baseline = response.sufficient_set.baseline_probabilities
        assert bool(baseline) == (response.sufficient_set.size == 0)
        if baseline and any(word.relevance > 0 for word in response.words):
            empty_set_count += 1
            remainder = " ".join(word.text for word in response.words if word.relevance <= 0)
            assert baseline == pytest.approx(tiny_model.compute_probabilities(1, remainder), abs=1e-5)
            assert format_probability(baseline[response.prediction.class_index]) in response.notes[-1]
    assert empty_set_count
