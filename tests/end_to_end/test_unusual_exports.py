"""Exports that could be misread. Each gives its graph's predictions, or is rejected with the cause."""

import json

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from tokenizers import Tokenizer, models, pre_tokenizers

import whyserve
from tests.support import tiny_model
from tests.support.graph_models import (
    IDS,
    TEXT_CONFIG,
    compute_logits,
    create_weights,
    embed_ids,
    embed_strings,
    write_model,
)
from tests.support.servers import serve_in_process
from tests.support.tf_serving import start_tf_serving
from whyserve_server.graph.servable import Servable

TEXT = "not a very good film"
TOKEN_IDS = np.array([[6, 2, 7, 3, 5] + [0] * 11])
NAMES = ["x", "y", "z"]
SEQUENCE = IDS["ids"]
STRINGS = {"text": (tf.string, [None])}
PIXELS = {"image": (tf.float32, [None, 8, 8, 3])}


def compute_probabilities(ids, classes=3):
    return tf.nn.softmax(compute_logits(embed_ids(ids), classes))


def compute_sigmoid(ids):
    return tf.sigmoid(compute_logits(embed_ids(ids), 1))


def rank_scores(scores):
    top = tf.math.top_k(scores, 3)
    return {"out": top.values, "classes": tf.gather(NAMES, top.indices)}


def select_top_score(ids):
    scores = compute_probabilities(ids)
    return {"out": tf.reduce_max(scores, 1), "label": tf.argmax(scores, 1)}


def attach_class_names(ids):
    return {"out": compute_probabilities(ids), "classes": tf.tile([NAMES], [tf.shape(ids)[0], 1])}


def classify_masked(ids, keep):
    return tf.nn.softmax(compute_logits(embed_ids(ids) * tf.cast(keep, tf.float32)[..., None]))


def with_numbers(ids, numbers):
    return tf.nn.softmax(compute_logits(embed_ids(ids)) + numbers @ create_weights(numbers.shape[1], 3))


def classify_pair(a, b):
    return tf.nn.softmax(compute_logits(embed_ids(a) - 2 * embed_ids(b, seed=1)))


def classify_image(image):
    hidden = tf.nn.relu(tf.reshape(image, [-1, 192]) @ create_weights(192, 8, std=0.1))
    return tf.nn.softmax(hidden @ create_weights(8, 3))


def classify_sparse(text):
    words = tf.compat.v1.string_split(tf.strings.regex_replace(text, r"\pP", ""), " ")
    ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, 50))
    return tf.nn.softmax(
        tf.nn.embedding_lookup_sparse(create_weights(50, 8), ids, None) @ create_weights(8, 3)
    )


def with_nan(ids):
    table = np.ones((12, 8), np.float32)
    table[-1] = np.nan
    return tf.nn.softmax(compute_logits(tf.gather(tf.Variable(table, name="words"), ids)))


def build_pair_specs(first, second):
    return {first: SEQUENCE, second: SEQUENCE}


REJECTED = {
    "sorted": ("TopKV2", lambda ids: rank_scores(compute_probabilities(ids))),
    "sorted_then_softmax": (
        "TopKV2",
        lambda ids: tf.nn.softmax(rank_scores(compute_logits(embed_ids(ids)))["out"]),
    ),
    "sorted_and_declared": (
        "TopKV2",
        lambda ids: rank_scores(compute_probabilities(ids)),
        IDS,
        'scores = "softmax"\n' + TEXT_CONFIG,
    ),
    "best_score": ("ranked by Max", select_top_score),
    "one_hot": ("ArgMax", lambda ids: tf.one_hot(tf.argmax(compute_probabilities(ids), 1), 3)),
    "percent": ("scale = 100", lambda ids: 100 * compute_sigmoid(ids)),
    "percent_as_logits": (
        "scale = 100",
        lambda ids: 100 * compute_sigmoid(ids),
        IDS,
        'scores = "logits"\n' + TEXT_CONFIG,
    ),
    "rating": ("scores = ", lambda ids: 1 + 4 * compute_sigmoid(ids)),
    "regression": ('scores = "logits"', lambda ids: compute_logits(embed_ids(ids), 1) + 3),
    "tanh": ("scores = ", lambda ids: tf.tanh(compute_logits(embed_ids(ids), 1))),
    "first_of_two": ("scores = ", lambda ids: compute_probabilities(ids, 2)[:, 0]),
    "softmax_of_one": ("always 1", lambda ids: compute_probabilities(ids, 1)),
    "per_token": ("output of shape", lambda ids: tf.nn.softmax(embed_ids(ids))),
    "names_in_another_order": (
        "another order",
        attach_class_names,
        IDS,
        'classes = ["y", "x", "z"]\n' + TEXT_CONFIG,
    ),
    "pair": (r'(?s)\[inputs\].*a = "ids"', classify_pair, build_pair_specs("a", "b")),
    "numbers": (r"\[feeds\]\nnumbers", with_numbers, IDS | {"numbers": (tf.float32, [None, 3])}),
    "as_many_numbers": (r"\[inputs\]\nnumbers", with_numbers, IDS | {"numbers": (tf.float32, [None, 16])}),
    "positions": (
        r"\[inputs\]\nat",
        lambda ids, at: compute_logits(embed_ids(ids) + embed_ids(at, rows=8)),
        build_pair_specs("ids", "at"),
    ),
    "feed_of_wrong_size": (
        r"shape \(2,\)",
        with_numbers,
        IDS | {"numbers": (tf.float32, [None, 3])},
        TEXT_CONFIG + "[feeds]\nnumbers = [1, 2]",
    ),
    "word_counts": (
        "not into an embedding",
        lambda x: x @ create_weights(12, 3),
        {"x": (tf.float32, [None, 12])},
    ),
    "word_vectors": ("word vectors", compute_logits, {"vectors": (tf.float32, [None, 16, 8])}, ""),
    "square_word_vectors": ("word vectors", compute_logits, {"vectors": (tf.float32, [None, 8, 8])}, ""),
    "ragged": (
        "Ragged",
        lambda values, splits: tf.math.segment_mean(embed_ids(values), splits) @ create_weights(8, 3),
        {"values": (tf.int32, [None]), "splits": (tf.int32, [None])},
    ),
    "split_words": (
        "whole texts",
        lambda text: compute_logits(embed_ids(tf.strings.to_hash_bucket_fast(text, 12))),
        {"text": (tf.string, [None, 16])},
        "",
    ),
    "nan": ("`words` hold NaN", with_nan),
    "dropout": ("RandomUniform", lambda ids: compute_logits(tf.nn.dropout(embed_ids(ids), 0.01))),
    "flips": (
        "RandomUniform",
        lambda image: classify_image(tf.image.random_flip_left_right(image)),
        PIXELS,
        "",
    ),
    "flips_in_a_loop": (
        "RandomUniform",
        lambda image: classify_image(tf.map_fn(tf.image.random_flip_up_down, image)),
        PIXELS,
        "",
    ),
    "batch_statistics": (
        "its batch",
        lambda image: classify_image(image - tf.reduce_mean(image, 0)),
        PIXELS,
        "",
    ),
}

ONE_MASK = {"keep": TOKEN_IDS > 0}
SUPPORTED = {
    "class_names": ({}, attach_class_names),
    "ranked_names_beside": (
        {},
        lambda ids: rank_scores(compute_probabilities(ids)) | {"out": compute_probabilities(ids)},
    ),
    "squeezed_sigmoid": ({}, lambda ids: tf.squeeze(compute_sigmoid(ids))),
    "squeezed_softmax": ({}, lambda ids: tf.squeeze(compute_probabilities(ids))),
    "second_of_two": ({}, lambda ids: compute_probabilities(ids, 2)[:, 1]),
    "ensemble": (
        {},
        lambda ids: (compute_sigmoid(ids) + tf.sigmoid(compute_logits(embed_ids(ids, seed=3), 1))) / 2,
    ),
    "both_sides": ({}, lambda ids: tf.concat([1 - compute_sigmoid(ids), compute_sigmoid(ids)], 1)),
    "percent_declared": ({}, lambda ids: 100 * compute_sigmoid(ids), IDS, "scale = 100\n" + TEXT_CONFIG),
    "logit": (
        {},
        lambda ids: compute_logits(embed_ids(ids), 1),
        IDS,
        'classes = ["no", "yes"]\n' + TEXT_CONFIG,
    ),
    "ids_called_mask": ({"mask": TOKEN_IDS}, lambda mask: compute_probabilities(mask), {"mask": SEQUENCE}),
    "unnamed_mask": (ONE_MASK, classify_masked, build_pair_specs("ids", "keep")),
    "inverted_mask": (
        {"mask": TOKEN_IDS == 0},
        lambda ids, mask: classify_masked(ids, 1 - mask),
        build_pair_specs("ids", "mask"),
    ),
    "unnamed_segments": (
        {"part": 0 * TOKEN_IDS},
        lambda ids, part: tf.nn.softmax(compute_logits(embed_ids(ids) + embed_ids(part, rows=2))),
        build_pair_specs("ids", "part"),
    ),
    "same_text_twice": (
        {"a": TOKEN_IDS, "b": TOKEN_IDS},
        classify_pair,
        build_pair_specs("a", "b"),
        TEXT_CONFIG + '[inputs]\na = "ids"\nb = "IDs"',
    ),
    "numbers_fed": (
        {"numbers": [[1, 2, 3]]},
        with_numbers,
        IDS | {"numbers": (tf.float32, [None, 3])},
        TEXT_CONFIG + "[feeds]\nnumbers = [1, 2, 3]",
    ),
    "second_text_fed": (
        {"a": TOKEN_IDS, "b": 0 * TOKEN_IDS},
        classify_pair,
        build_pair_specs("a", "b"),
        TEXT_CONFIG + "[feeds]\nb = 0",
    ),
    "title_fed": (
        {"text": [TEXT], "title": [["a plot"]]},
        lambda text, title: tf.nn.softmax(
            compute_logits(embed_strings(text)) + compute_logits(embed_strings(title[:, 0]))
        ),
        STRINGS | {"title": (tf.string, [None, 1])},
        '[feeds]\ntitle = "a plot"',
    ),
    "sparse_lookup": ({"text": [TEXT]}, classify_sparse, STRINGS, ""),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    for name, (_, *recipe) in (REJECTED | SUPPORTED).items():
        write_model(root / name, *recipe)
    return root


@pytest.fixture(scope="module")
def client(root):
    with serve_in_process(root, max_warm_models=0) as server, whyserve.Client(server.address) as client:
        yield client


@pytest.mark.parametrize("name", REJECTED)
def test_an_unsupported_export_is_rejected_with_the_cause(client, name):
    with pytest.raises(whyserve.FailedPrecondition, match=REJECTED[name][0]):
        client.explain_text(name, TEXT)


def test_no_refused_model_is_listed_as_usable(client):
    usable = {info.model.name for info in client.list_models() if info.kind and not info.problem}
    assert usable == set(SUPPORTED)


@pytest.mark.parametrize("name", SUPPORTED)
def test_the_prediction_equals_the_graph_output(client, root, name):
    model = Servable(root / name / "1")
    inputs = {"ids": TOKEN_IDS} | SUPPORTED[name][0]
    aliases = model.signatures["serving_default"].inputs
    raw = model.predict("serving_default", "out", {alias: inputs[alias] for alias in aliases}).ravel()
    raw = {"percent_declared": raw / 100, "logit": expit(raw)}.get(name, raw)
    response = client.explain_text(name, TEXT)
    assert response.prediction.probabilities[-len(raw) :] == pytest.approx(raw, abs=1e-5)
    assert any(word.relevance for word in response.words)
    assert (list(response.classes) == NAMES) == (name == "class_names")


def test_a_text_in_which_the_model_finds_no_word_fails_alone(client):
    first, blank, last = client.explain_texts("sparse_lookup", ["good", "?!", "good"])
    assert blank.error.reason == "NO_ANSWER"
    assert first == last
    assert [ngram.text for ngram in first.explanation.ngrams if ngram.sufficient] == ["good"]


def test_without_the_graph_only_plain_scores_and_customary_names_are_taken(tmp_path):
    served, local = tmp_path / "served", tmp_path / "local"
    refused = ["sorted", "best_score", "percent", "regression", "pair", "unnamed_mask"]
    for name in [*refused, "squeezed_sigmoid", "class_names"]:
        write_model(served / name, *(REJECTED | SUPPORTED)[name][1:])
        tiny_model.write_config(local / name)
        (local / name / "whyserve.toml").write_text(TEXT_CONFIG)
    with (
        start_tf_serving(served) as double,
        serve_in_process(local, tf_serving=double.address) as server,
        whyserve.Client(server.address) as client,
    ):
        for name in refused:
            with pytest.raises(whyserve.FailedPrecondition, match=r"Add to whyserve\.toml"):
                client.explain_text(name, TEXT)
        assert client.explain_text("squeezed_sigmoid", TEXT).words
        assert client.explain_text("class_names", TEXT).words


@pytest.mark.parametrize("pad_token_source", ["nothing", "config.json", "whyserve.toml", "a mask"])
def test_a_tokenizer_with_no_padding_token(tmp_path, pad_token_source):
    tokens = ["!", "good", "film", "<|endoftext|>"]
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "<|endoftext|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    config = '[text]\ntokenizer = "tokenizer.json"\n' + 'pad_token = "<|endoftext|>"' * (
        pad_token_source == "whyserve.toml"
    )
    recipe = (
        (classify_masked, build_pair_specs("ids", "keep"))
        if pad_token_source == "a mask"
        else (lambda ids: compute_logits(embed_ids(ids)), IDS)
    )
    version_directory = write_model(tmp_path / "gpt", *recipe, config)
    tokenizer.save(str(version_directory.parent / "tokenizer.json"))
    if pad_token_source == "config.json":
        (version_directory.parent / pad_token_source).write_text(json.dumps({"pad_token_id": 3}))
    with serve_in_process(tmp_path) as server, whyserve.Client(server.address) as client:
        if pad_token_source == "nothing":
            with pytest.raises(whyserve.FailedPrecondition, match="pad_token = "):
                client.explain_text("gpt", "good film")
            return
        response = client.explain_text("gpt", "good film")
    ids = np.array([[1, 2] + [3] * 14])
    inputs = {"ids": ids} | ({"keep": ids < 3} if pad_token_source == "a mask" else {})
    (raw,) = Servable(version_directory).predict("serving_default", "out", inputs)
    assert response.prediction.probabilities == pytest.approx(
        raw if pad_token_source == "a mask" else softmax(raw), abs=1e-5
    )


@pytest.mark.parametrize("method", ["lrp", "deletion"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_tie_is_no_decision(tmp_path, method, outputs):
    def serve(ids):
        table = np.zeros((12, 2), np.float32)
        table[4, 0], table[3, 1] = 0.7, 1.3  # `bad` and `good`; nothing else has any effect.
        windows = tf.nn.conv1d(tf.gather(tf.Variable(table), ids), np.eye(2, dtype="f4")[None], 1, "VALID")
        scores = tf.reduce_max(tf.nn.relu(windows), 1) @ np.float32([[3, -3], [-3, 3]])[:, -outputs:]
        return tf.nn.softmax(scores) if outputs == 2 else tf.sigmoid(scores)

    write_model(tmp_path / "unbiased", serve)
    with serve_in_process(tmp_path) as server, whyserve.Client(server.address) as client:
        for word in ("bad", "good"):
            response = client.explain_text("unbiased", f"a {word} film", method=method)
            assert [(ngram.text, ngram.necessary) for ngram in response.ngrams if ngram.sufficient] == [
                (word, True)
            ]
        tie = client.explain_text("unbiased", "a film", method=method)
    assert not tie.HasField("sufficient_set")
    assert not any(ngram.necessary for ngram in tie.ngrams)
    assert "tie" in tie.notes[0]
