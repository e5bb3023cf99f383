"""Transformers, pairs and other inputs, checked by running the edited texts independently."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

import whyserve
from tests.support import graph_models, transformer_models
from tests.support.servers import serve_in_process
from tests.support.tf_serving import start_tf_serving
from tests.support.transformer_models import BAD, GOOD, LENGTH, build_wordpiece_tokenizer
from whyserve.v1 import text_pb2
from whyserve_server.graph.servable import Servable

pytestmark = pytest.mark.slow

TEXTS = ["the film was Great!", "a dull, awful plot and very fun films", "good", "the plot is bad " * 9]
PAIRS = [("the film was bad", "a good, great plot"), ("fun " + "the " * 30, "awful and dull " + "a " * 30)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("transformers")
    transformer_models.export_all(root)
    return root


@pytest.fixture(scope="module")
def local_server(root):
    with serve_in_process(root) as server:
        yield server


@pytest.fixture(scope="module", params=["in process", "TF-Serving"])
def client(request, root, local_server):
    with ExitStack() as stack:
        server = local_server
        if request.param == "TF-Serving":
            address = stack.enter_context(start_tf_serving(root)).address
            server = stack.enter_context(serve_in_process(root, tf_serving=address))
        yield stack.enter_context(whyserve.Client(server.address, timeout=120))


def create_reference_predictor(directory):
    """Predicts one text or a pair, with the tokenizers library's truncation instead of whyserve's."""
    model, tokenizer = Servable(directory / "1"), build_wordpiece_tokenizer()
    tokenizer.enable_truncation(LENGTH)

    def predict_texts(*texts):
        if directory.name.startswith("string"):
            inputs = {alias: [text] for alias, text in zip(["one", "other"], texts, strict=False)}
        elif directory.name == "towers":
            sequences = [
                getattr(tokenizer.encode(text), part) for text in texts for part in ("ids", "attention_mask")
            ]
            inputs = {alias: [values] for alias, values in zip("abcd", sequences, strict=True)}
            return model.predict("serving_default", "p", inputs)[0]
        else:
            both = tokenizer.encode(*texts)
            inputs = {"x": [both.ids], "y": [both.attention_mask], "z": [both.type_ids]}
        return softmax(model.predict("serving_default", "logits", inputs)[0])

    return predict_texts


def delete_spans(texts, spans):
    deleted = {(span.in_pair, index) for span in spans for index in range(span.start, span.end)}
    return [
        "".join(c for index, c in enumerate(text) if (side, index) not in deleted)
        for side, text in enumerate(texts)
    ]


def get_read_parts(texts, response):
    ends = {word.in_pair: word.end for word in response.words}
    return [text[: ends[side]] for side, text in enumerate(texts)]


def assert_sets_hold(texts, response, run):
    decided = response.prediction.class_index
    assert response.prediction.probabilities == pytest.approx(run(*texts), abs=1e-4)
    assert all(
        span.text == texts[span.in_pair][span.start : span.end]
        for span in [*response.words, *response.ngrams]
    )
    texts = get_read_parts(texts, response)
    assert response.prediction.probabilities == pytest.approx(run(*texts), abs=1e-4)
    members = [ngram for ngram in response.ngrams if ngram.sufficient]
    others = [
        ngram
        for ngram in response.ngrams
        if ngram.relevance > 0 and not ngram.sufficient and " " not in ngram.text
    ]
    assert response.HasField("sufficient_set")
    assert run(*delete_spans(texts, others)).argmax() == decided
    if response.sufficient_set.minimal:
        assert all(run(*delete_spans(texts, [*others, member])).argmax() != decided for member in members)
    for ngram in (ngram for ngram in response.ngrams if ngram.necessary):
        inside = [
            w for w in response.words if w.in_pair == ngram.in_pair and ngram.start <= w.start < ngram.end
        ]
        assert run(*delete_spans(texts, inside)).argmax() != decided


@pytest.mark.parametrize("name", ["keras3", "keras2", "strings"])
def test_a_transformer_is_explained_by_guided_and_its_sets_hold(client, root, name):
    run = create_reference_predictor(root / name)
    for text in TEXTS:
        response = client.explain_text(name, text)
        assert response.method == text_pb2.TEXT_METHOD_GUIDED
        assert_sets_hold([text], response, run)
        assert response.truncated == (len(text) > 100)
        assert response.spent.forward_passes < 45
        assert response.ngrams[0].text.lower() in (GOOD if response.prediction.class_index else BAD)
    words = client.explain_text(name, "Goodly films, isn't it").words
    assert [(word.text, word.unknown) for word in words][:4] == [
        *(("Goodly", False), ("films", False), (",", False), ("isn't", True))
    ]


@pytest.mark.parametrize("name", ["keras3", "keras2", "strings"])
@pytest.mark.parametrize("target", [0, 1])
def test_scores_without_sets_run_no_edited_text_and_have_the_correct_sign(client, name, target):
    response = client.explain_text(name, "a great film and the dull plot", sets=False, target=target)
    ranked = [ngram.text for ngram in response.ngrams][:: 1 if target else -1]
    assert (ranked[0], ranked[-1]) == ("great", "dull")
    assert not (response.HasField("spent") or response.HasField("sufficient_set") or response.notes)


@pytest.mark.parametrize("name", ["keras3", "keras2", "strings"])
def test_concurrent_and_batch_calls_match_single_calls(client, name):
    random = np.random.default_rng(0)
    words = [*GOOD, *BAD, *transformer_models.FILLERS]
    texts = [" ".join(random.choice(words, count, replace=False)) for count in random.integers(1, 14, 12)]
    alone = [client.explain_text(name, text) for text in texts]
    with ThreadPoolExecutor(8) as callers:
        concurrent = list(callers.map(lambda text: client.explain_text(name, text), texts))
    empty, *batch = client.explain_texts(name, [" ", *texts])
    assert empty.error.reason == "EMPTY_TEXT"
    for expected, other in zip(alone * 2, concurrent + [result.explanation for result in batch], strict=True):
        assert other.prediction.probabilities == pytest.approx(expected.prediction.probabilities, abs=1e-5)
        assert [w.relevance for w in other.words] == pytest.approx(
            [w.relevance for w in expected.words], abs=1e-3
        )
        marks = [
            {(n.start, n.sufficient, n.necessary) for n in response.ngrams} for response in (expected, other)
        ]
        assert marks[0] == marks[1]


@pytest.mark.parametrize("method", ["guided", "deletion"])
@pytest.mark.parametrize("name", ["keras3", "towers", "string_pair"])
def test_pairs(client, root, name, method):
    run = create_reference_predictor(root / name)
    for text, pair in PAIRS:
        response = client.explain_text(name, text, text_pair=pair, method=method, verify=True)
        assert_sets_hold([text, pair], response, run)
        assert response.truncated == (len(text) > 100)
        trial = response.verification.deleted
        assert [trial.text, trial.text_pair] == delete_spans(
            get_read_parts([text, pair], response), [response.words[i] for i in trial.deleted_words]
        )
    (result,) = client.explain_texts(name, PAIRS[0][:1], text_pairs=PAIRS[0][1:], method=method, target=1)
    scores = {(word.text, word.in_pair): word.relevance for word in result.explanation.words}
    assert scores["bad", False] < 0 < min(scores["good", True], scores["great", True])


def test_a_pair_goes_only_to_a_model_that_takes_one(client):
    for name, pair in ("towers", None), ("strings", "good"):
        with pytest.raises(whyserve.InvalidArgument) as raised:
            client.explain_text(name, "good", text_pair=pair)
        assert raised.value.reason == "PAIR_MISMATCH"


def test_an_export_needs_no_config_and_is_not_padded(local_server, monkeypatch):
    servable, lengths = local_server.app.registry.get_classifier("keras3").servable, set()
    run = servable.run

    def record_lengths(fetches, feeds):
        lengths.update(value.shape[1] for value in feeds.values())
        return run(fetches, feeds)

    monkeypatch.setattr(servable, "run", record_lengths)
    with whyserve.Client(local_server.address) as client:
        response = client.explain_text("keras3", "a good film", method="deletion")
    assert (list(response.classes), max(lengths)) == (["NO", "YES"], 5)


def test_a_dynamically_batched_call_returns_finished_results_at_its_deadline(local_server, monkeypatch):
    packed = local_server.app.registry.get_classifier("keras3").get_default_method().packed
    run = packed.graph.servable.run
    monkeypatch.setattr(packed.runner, "seconds_per_text", 0.005)
    monkeypatch.setattr(packed.graph.servable, "run", lambda *call: time.sleep(0.02) or run(*call))
    with whyserve.Client(local_server.address) as client:
        results = client.explain_texts("keras3", TEXTS[:2] * 500, timeout=2)
    reasons = [result.error.reason for result in results]
    assert reasons == sorted(reasons) and set(reasons) == {"", "DEADLINE_EXCEEDED"}


def test_a_model_that_only_tf_serving_has_falls_back_to_deletion_with_a_reason(root, tmp_path):
    shutil.copytree(root / "keras3", tmp_path / "keras3", ignore=shutil.ignore_patterns("1"))
    (tmp_path / "keras3" / "whyserve.toml").write_text(
        'scores = "logits"\n[inputs]\ny = "mask"\nz = "segments"'
    )
    with (
        start_tf_serving(root) as double,
        serve_in_process(tmp_path, tf_serving=double.address) as server,
        whyserve.Client(server.address) as client,
    ):
        assert client.explain_text("keras3", "a good film").method == text_pb2.TEXT_METHOD_DELETION
        with pytest.raises(whyserve.FailedPrecondition, match="not in the model root") as raised:
            client.explain_text("keras3", "a good film", method="guided")
    assert raised.value.reason == "NO_BACKWARD_PASS"


def _compute_misleading_attention(ids):
    """Its gradient is the opposite of its effect."""
    vectors = graph_models.embed_ids(ids)
    vectors = tf.stop_gradient(2 * vectors) - vectors
    return graph_models.compute_logits(vectors + 0 * tf.matmul(vectors, vectors, transpose_b=True)[..., :1])


def _add_numeric_input(ids, numbers):
    return graph_models.compute_logits(graph_models.embed_ids(ids)) + numbers


def _compute_unmasked_logits(ids):
    return graph_models.compute_logits(graph_models.embed_ids(ids))


@pytest.fixture(scope="module")
def unusual_root(tmp_path_factory):
    root, dynamic_ids = tmp_path_factory.mktemp("unusual"), {"ids": (tf.int32, [None, None])}
    graph_models.write_model(root / "misleading", _compute_misleading_attention)
    graph_models.write_model(
        root / "numbers", _add_numeric_input, graph_models.IDS | {"numbers": (tf.float32, [None, 3])}
    )
    graph_models.write_model(
        root / "reads_padding",
        _compute_unmasked_logits,
        dynamic_ids,
        graph_models.TEXT_CONFIG + "length = 16",
    )
    graph_models.write_model(root / "fixed", _compute_unmasked_logits)
    outputs = lambda ids: {"a": _compute_unmasked_logits(ids), "b": _compute_unmasked_logits(ids)}  # noqa: E731
    graph_models.write_model(root / "undescribed", outputs, dynamic_ids, '[text]\nvocabulary = "vocab.txt"')
    return root


@pytest.fixture(scope="module", params=["in process", "TF-Serving"])
def unusual_client(request, unusual_root):
    with ExitStack() as stack:
        remote = request.param == "TF-Serving"
        settings = (
            {"tf_serving": stack.enter_context(start_tf_serving(unusual_root)).address} if remote else {}
        )
        server = stack.enter_context(serve_in_process(unusual_root, **settings))
        yield stack.enter_context(whyserve.Client(server.address))


def test_a_backward_pass_that_misleads_is_not_used(unusual_client):
    assert unusual_client.explain_text("misleading", "a good film").method == text_pb2.TEXT_METHOD_DELETION
    (info,) = (info for info in unusual_client.list_models() if info.model.name == "misleading")
    assert "rank agreement with deletion" in info.note


def test_a_model_that_reads_its_padding_gets_all_of_it(unusual_client):
    actual, expected = (
        unusual_client.explain_text(name, "a good film") for name in ("reads_padding", "fixed")
    )
    assert actual.prediction == expected.prediction


def test_one_error_lists_every_missing_key(unusual_client):
    with pytest.raises(whyserve.FailedPrecondition) as raised:
        unusual_client.explain_text("undescribed", "good")
    keys = [line.split()[0] for line in str(raised.value).splitlines()[1:]]
    assert keys == ["output", "[text]", "padding", "truncating", "length", "split", "unknown"]
    assert raised.value.reason == "INCOMPLETE_CONFIG"


@pytest.mark.parametrize("method", ["guided", "deletion"])
def test_other_inputs_are_given_with_the_request(unusual_client, method):
    plain = np.log(unusual_client.explain_text("fixed", "a good film").prediction.probabilities)
    for value in [9, 0, 0], "0, 9,0", np.array([0, 0, 9.0]):
        numbers = json.loads(f"[{value}]") if isinstance(value, str) else value
        response = unusual_client.explain_text(
            "numbers", "a good film", inputs={"numbers": value}, method=method, verify=True
        )
        assert response.prediction.probabilities == pytest.approx(softmax(plain + numbers), abs=1e-4)
        assert response.verification.kept.prediction.class_index == np.argmax(numbers)
    for inputs in {"numbers": [1, 2]}, {"numbers": "many"}, {"numbers": "[" * 9999}, {"ids": 1}:
        with pytest.raises(whyserve.InvalidArgument) as raised:
            unusual_client.explain_text("numbers", "good", inputs=inputs)
        assert raised.value.reason == "BAD_INPUT"


def test_the_command_line_and_a_missing_extra(root, tmp_path):
    command = [sys.executable, "-m", "whyserve.cli", "text", "--models", root]
    output = subprocess.check_output(
        [*command, "keras3", "bad film", "--pair", "great fun", "--no-sets"], text=True
    )
    assert "bad film  ‖  great fun" in output and "great ²" in output and "Sufficient" not in output
    (tmp_path / "tensorflow_text.py").write_text("raise ImportError")
    script = "import sys, whyserve\nfrom whyserve_server.processes.local import run_local_server\n" + (
        "with run_local_server(sys.argv[1]) as address:\n"
        "    try: whyserve.Client(address).explain_text('strings', 'good')\n"
        "    except whyserve.FailedPrecondition as error: print(error.reason, error)"
    )
    stdout = subprocess.check_output(
        [sys.executable, "-c", script, root], env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True
    )
    assert stdout.split()[0] == "MISSING_OPS" and '".[text]"' in stdout
