"""Text CNN explanations through gRPC, against a reference implementation of the paper."""

import contextlib
import csv
import json
import re
import shutil
import string

import grpc
import numpy as np
import pytest
import tensorflow as tf

from tests.support import text_models
from tests.support.servers import link_models
from tests.support.text_models import LENGTH, SAME_WEIGHTS, VARIANTS, WORDS
from tests.support.text_reference import PADDING, Branch, Explanation, Layer, Network
from whyserve.v1 import explainer_pb2_grpc, model_pb2, text_pb2
from whyserve_server.processes.local import run_local_server

RATIOS = {
    "absolute": text_pb2.LRP_RATIO_ABSOLUTE,
    "zero": text_pb2.LRP_RATIO_ZERO,
    "epsilon": text_pb2.LRP_RATIO_EPSILON,
}
PUBLISHED_CNNS = {"sentiment_cnn", "sentiment_cnn_3branch", "trec_cnn", "intent_cnn_zh"}
PLAIN_WORDS = [word for word in WORDS if word.isascii() and word.isalpha()]
_random = np.random.default_rng(0)
TEXTS = [" ".join(_random.choice(PLAIN_WORDS, size)) for size in _random.integers(1, LENGTH + 1, 25)]
EDGE_CASE_TEXTS = [
    "good",
    "zzz qqq",
    "?!...",
    "so so?!? so so?!?",
    "don't",
    "a<br />b",
    "the pad was pad",
    "ÉCLAIR Привет 👍🏽 İstanbul good",
    "very\u00a0good  film\tbut\nslow",
    "<script>alert(1)</script> good",
    "good " * LENGTH,
]


class Caller:
    def __init__(self, channel):
        self.stub = explainer_pb2_grpc.ExplainerServiceStub(channel)

    def explain_text(self, model, text, **options):
        request = text_pb2.ExplainTextRequest(model={"name": model}, text=text, options=options)
        return self.stub.ExplainText(request, timeout=120)

    def explain_batch(self, model, texts, **options):
        request = text_pb2.BatchExplainTextRequest(model={"name": model}, texts=texts, options=options)
        return self.stub.BatchExplainText(request, timeout=120).results

    def get_error(self, model, text, **options):
        with pytest.raises(grpc.RpcError) as caught:
            self.explain_text(model, text, **options)
        return caught.value


@contextlib.contextmanager
def start_server(root):
    with run_local_server(str(root)) as address, grpc.insecure_channel(address) as channel:
        yield Caller(channel)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("text_cnns")
    for name, variant in VARIANTS.items():
        text_models.export_model(variant, root / name)
    shutil.copytree(root / "tf1_conv2d", root / "wrong_classes")
    config = root / "wrong_classes" / "whyserve.toml"
    config.write_text(config.read_text().replace(', "class2"', ""))
    return root


@pytest.fixture(scope="module")
def caller(root):
    with start_server(root) as caller:
        yield caller


def compute_reference(name, text, **options):
    variant = VARIANTS[name]
    return Explanation(
        text_models.build_network(variant), *text_models.tokenize_text(variant, text), **options
    )


def get_span(text, ngram):
    """Return the span without outer punctuation, which tokenizers may or may not include in a word."""
    if getattr(ngram, "padding", False):
        return PADDING
    assert ngram.text == text[ngram.start : ngram.end]
    return trim_span(text, (ngram.start, ngram.end))


def trim_span(text, span):
    piece = text[slice(*span)] if span else ""
    if not piece.strip(string.punctuation):
        return span
    return span[1] - len(piece.lstrip(string.punctuation)), span[0] + len(piece.rstrip(string.punctuation))


def group_by_span(text, response, expected):
    """Return the response's n-grams by the reference's keys, and assert that both have the same n-grams."""
    keys = {trim_span(text, span): span for span in expected.filters}
    spans = [get_span(text, ngram) for ngram in response.ngrams]
    assert sorted(spans, key=str) == sorted(keys, key=str), text
    return {keys[span]: ngram for span, ngram in zip(spans, response.ngrams, strict=True)}


def get_marked_spans(ngrams, flag):
    return {span for span, ngram in ngrams.items() if getattr(ngram, flag)}


def assert_values(text, response, expected, tolerance=1e-4):
    assert response.method == text_pb2.TEXT_METHOD_LRP
    assert response.target_class == expected.target
    assert list(response.prediction.probabilities) == pytest.approx(expected.probabilities, abs=1e-4)
    ngrams = group_by_span(text, response, expected)
    for span, ngram in ngrams.items():
        close = {"rel": tolerance, "abs": tolerance}
        assert list(ngram.contributions) == pytest.approx(expected.contributions[span], **close), text
        assert ngram.relevance == pytest.approx(expected.relevance[span], **close), text
        assert ngram.contributions[ngram.top_class] == max(ngram.contributions)
    relevances = [ngram.relevance for ngram in response.ngrams]
    assert relevances == sorted(relevances, reverse=True)
    return ngrams


def assert_sets_hold(ngrams, response, expected):
    sufficient = get_marked_spans(ngrams, "sufficient")
    assert response.HasField("sufficient_set")
    assert response.sufficient_set.size == len(sufficient)
    assert sufficient <= set(expected.positive)
    assert expected.is_sufficient(sufficient)
    assert not any(expected.is_sufficient(sufficient - {span}) for span in sufficient)
    assert response.sufficient_set.minimal
    assert get_marked_spans(ngrams, "necessary") == expected.find_necessary_ngrams()
    total = sum(expected.contributions[span][expected.target] for span in sufficient)
    assert response.sufficient_set.relevance == pytest.approx(total, abs=1e-4)
    return sufficient


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_gives_the_papers_values_and_the_smallest_set(caller, name):
    for text in TEXTS:
        response, expected = caller.explain_text(name, text), compute_reference(name, text)
        assert response.prediction.class_index == expected.predicted
        assert response.prediction.label == f"class{expected.predicted}"
        assert (response.model.name, response.model.version, response.truncated) == (name, 1, False)
        ngrams = assert_values(text, response, expected)
        if expected.network.is_multi_label and not expected.decision:
            continue
        sufficient = assert_sets_hold(ngrams, response, expected)
        assert response.sufficient_set.proved_smallest
        smallest = expected.find_smallest_sets()
        assert sufficient in smallest
        # Either reading of "higher relevance", Eq. 11's or Definition 5's, may break the tie.
        by_eq11 = max(smallest, key=lambda spans: sum(expected.relevance[span] for span in spans))
        by_def5 = max(
            smallest, key=lambda spans: sum(expected.contributions[s][expected.target] for s in spans)
        )
        assert sufficient in (by_eq11, by_def5)


@pytest.mark.parametrize("name", VARIANTS)
def test_greedy_search_is_the_papers(caller, name):
    for text in TEXTS:
        response, expected = (
            caller.explain_text(name, text, greedy_search=True),
            compute_reference(name, text),
        )
        if not expected.network.is_multi_label or expected.decision:
            assert (
                get_marked_spans(group_by_span(text, response, expected), "sufficient")
                == expected.find_greedy_set()
            )


@pytest.mark.parametrize("ratio", ["zero", "epsilon"])
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_other_ratios(caller, name, ratio):
    options = {"epsilon": 0.25} if ratio == "epsilon" else {}
    for text in TEXTS[:8]:
        response = caller.explain_text(name, text, ratio=RATIOS[ratio], **options)
        assert_values(text, response, compute_reference(name, text, ratio=ratio, **options), tolerance=5e-3)


@pytest.mark.parametrize("text", EDGE_CASE_TEXTS)
@pytest.mark.parametrize("name", ["keras3", "one_sigmoid", "several_inputs", "multi_label", "norm_after"])
def test_edge_case_texts_are_tokenized_as_the_model_does(caller, name, text):
    response = caller.explain_text(name, text)
    assert_values(text, response, compute_reference(name, text))
    ids, spans = text_models.tokenize_text(VARIANTS[name], text)
    read = [(trim_span(text, span), token == 1) for token, span in zip(ids, spans, strict=True) if span]
    assert [(get_span(text, word), word.unknown) for word in response.words] == read
    assert not response.truncated


@pytest.mark.parametrize(("text", "expected"), [("zzz qqq", "out of vocabulary"), ("?!...", "only padding")])
def test_a_text_with_no_known_word_gets_a_note(caller, text, expected):
    (note,) = caller.explain_text("keras3", text).notes
    assert expected in note


def test_equal_weights_give_equal_explanations_in_every_export(caller):
    for text in TEXTS[:8]:
        first, *others = (caller.explain_text(name, text).ngrams for name in SAME_WEIGHTS)
        for ngrams in others:
            assert [(n.start, n.end, n.sufficient) for n in ngrams] == [
                (n.start, n.end, n.sufficient) for n in first
            ]
            assert [n.relevance for n in ngrams] == pytest.approx([n.relevance for n in first], abs=1e-5)


def test_one_sigmoid_explains_class_0_with_negated_scores(caller):
    text = next(text for text in TEXTS if compute_reference("one_sigmoid", text).predicted == 0)
    default, other = (
        caller.explain_text("one_sigmoid", text),
        caller.explain_text("one_sigmoid", text, target_class=1),
    )
    assert default.target_class == 0
    negated = [-ngram.relevance for ngram in reversed(other.ngrams)]
    assert [ngram.relevance for ngram in default.ngrams] == pytest.approx(negated)


def test_each_label_of_a_multi_label_model_is_explained_by_itself(caller):
    seen = set()
    for text in TEXTS[:10]:
        for label in range(4):
            response = caller.explain_text("multi_label", text, target_label=f"class{label}")
            expected = compute_reference("multi_label", text, target=label)
            ngrams = assert_values(text, response, expected)
            assert (response.prediction.class_index, response.prediction.label_is_on) == (
                label,
                expected.decision,
            )
            if expected.decision:
                assert_sets_hold(ngrams, response, expected)
            seen.add(expected.decision)
    assert seen == {True, False}


def test_another_class_has_relevance_but_no_sets(caller):
    text = TEXTS[0]
    other = (compute_reference("keras3", text).predicted + 1) % 3
    response = caller.explain_text("keras3", text, target_class=other)
    assert_values(text, response, compute_reference("keras3", text, target=other))
    assert response == caller.explain_text("keras3", text, target_label=f"class{other}")
    assert not response.HasField("sufficient_set")
    assert not any(ngram.sufficient or ngram.necessary for ngram in response.ngrams)


def test_an_even_split_shares_each_ngram_among_its_words(caller):
    for text in TEXTS[:8]:
        expected, spans = (
            compute_reference("keras3", text),
            [match.span() for match in re.finditer(r"\S+", text)],
        )
        word_scores = dict.fromkeys(spans, 0.0)
        for ngram, relevance in expected.relevance.items():
            inside = [span for span in spans if ngram and ngram[0] <= span[0] < ngram[1]]
            for span in inside:
                word_scores[span] += relevance / len(inside)
        words = caller.explain_text("keras3", text, even_word_split=True).words
        assert [word.relevance for word in words] == pytest.approx(list(word_scores.values()), abs=1e-4)


def test_padding_is_one_feature_without_a_span(caller):
    padding = [ngram for ngram in caller.explain_text("keras3", "good").ngrams if ngram.padding]
    assert [(ngram.text, ngram.end - ngram.start) for ngram in padding] == [("", 0)]


@pytest.mark.parametrize("name", ["keras3", "tf1_conv2d", "several_inputs", "multi_label"])
def test_no_span_lies_in_the_truncated_part(caller, name):
    text = " ".join(PLAIN_WORDS)
    response = caller.explain_text(name, text)
    assert response.truncated
    assert_values(text, response, compute_reference(name, text))
    read = PLAIN_WORDS[:LENGTH] if VARIANTS[name].truncates == "post" else PLAIN_WORDS[-LENGTH:]
    assert [word.text for word in response.words] == read


def test_alone_in_a_batch_repeated_and_after_a_restart(caller, root):
    alone = [caller.explain_text("keras3", text) for text in TEXTS]
    assert [result.explanation for result in caller.explain_batch("keras3", TEXTS)] == alone
    assert [caller.explain_text("keras3", text) for text in TEXTS] == alone
    with start_server(root) as restarted:
        assert [restarted.explain_text("keras3", text) for text in TEXTS] == alone


@pytest.mark.parametrize("text", ["", " \t\n", "\u00a0"])
def test_an_empty_text_fails_alone(caller, text):
    assert caller.get_error("keras3", text).code() == grpc.StatusCode.INVALID_ARGUMENT
    before, empty, after = caller.explain_batch("keras3", ["good", text, "bad"])
    assert empty.error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert before.explanation == caller.explain_text("keras3", "good")
    assert after.explanation == caller.explain_text("keras3", "bad")


@pytest.mark.parametrize("target", [-1, 999])
def test_a_target_out_of_range_names_the_range(caller, target):
    error = caller.get_error("keras3", "good", target_class=target)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert re.search(r"\b0\b.*\b2\b", error.details())


def test_classes_of_the_wrong_length_name_the_expected_count(caller):
    details = caller.get_error("wrong_classes", "good").details()
    assert "classes" in details
    assert "3" in details


def test_an_unknown_model_lists_the_known_ones(caller):
    error = caller.get_error("nope", "good")
    assert error.code() == grpc.StatusCode.NOT_FOUND
    assert "keras3" in error.details()


def test_an_eager_only_export_error_names_the_fix(tmp_path):
    variant = text_models.ModelVariant(reads="vocabulary")
    text_models.export_model(variant, tmp_path / "eager")
    shutil.rmtree(tmp_path / "eager" / "1")
    tf.saved_model.save(text_models.build_keras_model(variant), str(tmp_path / "eager" / "1"))
    with start_server(tmp_path) as caller:
        assert "model.export()" in caller.get_error("eager", "good").details()


@pytest.fixture(scope="module")
def published_caller(shared, tmp_path_factory):
    models = (shared / "models" / name for name in [*PUBLISHED_CNNS, "imdb_avgpool", "spam_tfx"])
    with start_server(link_models(tmp_path_factory.mktemp("published"), *models)) as caller:
        yield caller


def load_published_reference(directory):
    """Return a function from text to Explanation, built from a Keras 2 checkpoint and Keras's tokenizer."""
    from tf_keras.preprocessing.text import tokenizer_from_json

    checkpoint = tf.train.load_checkpoint(str(directory / "1" / "variables" / "variables"))
    stored = {}
    for key in checkpoint.get_variable_to_shape_map():
        if match := re.fullmatch(r"layer_with_weights-(\d+)/(\w+)/\.ATTRIBUTES/VARIABLE_VALUE", key):
            stored.setdefault(int(match[1]), {})[match[2]] = checkpoint.get_tensor(key).astype(np.float64)
    layers = [stored[index] for index in sorted(stored)]
    embeddings = [layer["embeddings"] for layer in layers if "embeddings" in layer]
    convolutions, dense = layers[len(embeddings) : 2 * len(embeddings)], layers[2 * len(embeddings) :]
    network = Network(
        [Branch(table, c["kernel"], c["bias"]) for table, c in zip(embeddings, convolutions, strict=True)],
        [Layer(d["kernel"], d["bias"], "linear" if d is dense[-1] else "relu") for d in dense],
    )
    signature = tf.saved_model.load(str(directory / "1")).signatures["serving_default"]
    length = signature.inputs[0].shape[1]
    tokenizer = tokenizer_from_json(json.loads((directory / "tokenizer.json").read_text()))

    def explain_text(text):
        tokens = [
            (token, match.span())
            for match in text_models.OLD_TOKENIZER_WORD.finditer(text)
            for token in tokenizer.texts_to_sequences([match[0]])[0]
        ]
        return Explanation(network, *text_models.fit_length(tokens, length, "post", "pre"))

    return explain_text


def test_the_authors_published_values_and_sets(published_caller, shared):
    for row in json.loads((shared / "reference" / "sentiment_cnn.json").read_text()):
        response = published_caller.explain_text("sentiment_cnn", row["text"], greedy_search=True)
        assert response.prediction.label == row["label"]
        actual = {ngram.text: list(ngram.contributions) for ngram in response.ngrams}
        for word in {*actual, *row["contributions"]}:
            expected = row["contributions"].get(word, [0, 0])
            assert actual.get(word, [0, 0]) == pytest.approx(expected, abs=0.002), word
        assert {ngram.text for ngram in response.ngrams if ngram.sufficient} == set(row["sufficient"])
        assert {ngram.text for ngram in response.ngrams if ngram.necessary} == set(row["necessary"])


def test_a_frozen_tf1_graph_of_chinese_characters(published_caller):
    text = "播放流行歌曲"
    response = published_caller.explain_text("intent_cnn_zh", text)
    assert (response.method, response.prediction.label) == (text_pb2.TEXT_METHOD_LRP, "MUSIC_GENERAL_PLAY")
    assert [word.text for word in response.words] == list(text)
    assert response.ngrams[0].relevance > 0
    assert all(ngram.text == text[ngram.start : ngram.end] for ngram in response.ngrams)


@pytest.mark.slow
def test_the_published_cnns_are_listed_with_lrp(published_caller):
    listed = published_caller.stub.ListModels(model_pb2.ListModelsRequest(), timeout=300).models
    with_lrp = {info.model.name for info in listed if "lrp" in info.methods}
    assert with_lrp == PUBLISHED_CNNS


@pytest.mark.parametrize("rows", [40, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "data"),
    [("trec_cnn", "trec"), ("sentiment_cnn", "sentences"), ("sentiment_cnn_3branch", "sentences")],
)
def test_every_set_on_the_test_data_holds(published_caller, shared, name, data, rows):
    with (shared / "data" / "text" / f"{data}.test.csv").open(encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][:rows]
    explain = load_published_reference(shared / "models" / name)
    for text in texts:
        response, expected = published_caller.explain_text(name, text), explain(text)
        assert_sets_hold(assert_values(text, response, expected), response, expected)
        greedy = published_caller.explain_text(name, text, greedy_search=True)
        assert expected.is_sufficient(get_marked_spans(group_by_span(text, greedy, expected), "sufficient"))
