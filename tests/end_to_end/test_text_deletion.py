"""The deletion method and `verify`, checked by running the edited texts independently."""

import csv
import gzip
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from tokenizers import Tokenizer

import whyserve
from tests.support import text_models, tiny_model
from tests.support.servers import link_models, serve_in_process
from tests.support.tf_serving import start_tf_serving
from whyserve.v1 import text_pb2
from whyserve_server.graph.servable import Servable

PLAIN_WORDS = [word for word in text_models.WORDS if word.isascii() and word.isalpha()]
_random = np.random.default_rng(1)
TEXTS = [
    *(" ".join(_random.choice(PLAIN_WORDS, size)) for size in (1, 2, 3, 5, 7, 9, 11, 12, 18, 60)),
    "Goodly films, but SO slow?!? don't",
    "ÉCLAIR Привет 👍🏽 İstanbul good",
]


def export_unpadded(directory):
    """Averages over however many tokens the batch has, so a prediction depends on its batch."""
    import keras

    keras.utils.set_random_seed(2)
    text = keras.Input((), dtype="string", name="text")
    ids = keras.layers.TextVectorization(vocabulary=text_models.WORDS)(text)
    vectors = keras.layers.Embedding(len(text_models.TOKENS), 4, embeddings_initializer="he_normal")(ids)
    head = keras.layers.Dense(3, activation="softmax", kernel_initializer=keras.initializers.Orthogonal(9))
    keras.Model(text, head(keras.layers.GlobalAveragePooling1D()(vectors))).export(
        directory / "1", verbose=False
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("not_cnns")
    text_models.export_stacked_cnn(root / "stacked")
    text_models.export_transformer(root / "transformer")
    export_unpadded(root / "unpadded")
    tiny_model.publish_version(root / "tiny", 1)
    return root


def connect_client(stack, root, through_tf_serving, local_root=None):
    settings = (
        {"tf_serving": stack.enter_context(start_tf_serving(root)).address} if through_tf_serving else {}
    )
    server = stack.enter_context(serve_in_process(local_root or root, **settings))
    return stack.enter_context(whyserve.Client(server.address, timeout=120))


@pytest.fixture(scope="module")
def local_server(root):
    with serve_in_process(root) as server:
        yield server


@pytest.fixture(scope="module", params=["in process", "TF-Serving"])
def client(request, root, local_server):
    with ExitStack() as stack:
        if request.param == "TF-Serving":
            yield connect_client(stack, root, through_tf_serving=True)
        else:
            yield stack.enter_context(whyserve.Client(local_server.address, timeout=120))


def create_reference_classifier(directory, threshold=0.5):
    """Text to class, one text a call, with none of whyserve's tokenizing or batching."""
    if directory.name == "tiny":
        return lambda text: tiny_model.compute_probabilities(1, text).argmax()
    model = Servable(directory / "1")
    signature = model.signatures["serving_default"]
    (output,) = signature.outputs

    def create_inputs(text):
        if directory.name == "transformer":
            tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
            tokenizer.enable_truncation(text_models.LENGTH)
            ids = tokenizer.encode(text).ids
            return {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
        ((alias, info),) = signature.inputs.items()
        if alias == "examples":
            feature = {"mail": {"bytes_list": {"value": [text.encode()]}}}
            text = tf.train.Example(features={"feature": feature}).SerializeToString()
        return {alias: [[text]] if len(info.tensor_shape.dim) == 2 else [text]}

    def classify_text(text):
        (scores,) = model.predict("serving_default", output, create_inputs(text))
        if np.isnan(scores).any():
            return None
        return int(scores[0] > threshold) if len(scores) == 1 else softmax(scores).argmax()

    return classify_text


def delete_spans(text, spans):
    deleted = {index for span in spans for index in range(span.start, span.end)}
    return "".join(letter for index, letter in enumerate(text) if index not in deleted)


def get_read_part(text, response):
    return text[: response.words[-1].end] if response.truncated else text


def assert_sets_hold(text, response, classify_text):
    decided = response.prediction.class_index
    assert response.method == text_pb2.TEXT_METHOD_DELETION
    assert classify_text(text) == decided
    assert all(span.text == text[span.start : span.end] for span in [*response.words, *response.ngrams])
    text = get_read_part(text, response)
    members = [ngram for ngram in response.ngrams if ngram.sufficient]
    starts = {member.start for member in members}
    others = [word for word in response.words if word.relevance > 0 and word.start not in starts]
    assert response.sufficient_set.size == len(members)
    assert classify_text(delete_spans(text, others)) == decided
    assert response.sufficient_set.minimal
    assert all(classify_text(delete_spans(text, [*others, member])) != decided for member in members)
    for ngram in response.ngrams:
        if ngram.necessary:
            inside = [word for word in response.words if ngram.start <= word.start < ngram.end]
            assert classify_text(delete_spans(text, inside)) not in (decided, None)


@pytest.mark.parametrize("name", ["stacked", "transformer", "unpadded", "tiny"])
def test_every_set_holds_on_the_edited_text(client, root, name):
    classify_text = create_reference_classifier(root / name)
    for text in TEXTS:
        response = client.explain_text(name, text, method="deletion")
        assert_sets_hold(text, response, classify_text)
        text = get_read_part(text, response)
        marked = {ngram.start for ngram in response.ngrams if ngram.necessary and " " not in ngram.text}
        decided = response.prediction.class_index
        alone = {
            w.start
            for w in response.words
            if w.relevance > 0 and classify_text(delete_spans(text, [w])) not in (decided, None)
        }
        assert alone <= marked
        assert 0 < response.spent.batches <= 9


@pytest.mark.parametrize("name", ["tiny", "stacked", "transformer"])
def test_verify_reports_what_the_model_does(client, root, name):
    classify_text, flips = create_reference_classifier(root / name), 0
    for text in TEXTS:
        response = client.explain_text(name, text, verify=True)
        trials, text = response.verification, get_read_part(text, response)
        for field, trial in trials.ListFields():
            assert trial.text == delete_spans(text, [response.words[index] for index in trial.deleted_words])
            assert trial.prediction.class_index == classify_text(trial.text)
            assert trial.same_decision == (classify_text(trial.text) == response.prediction.class_index)
            if field.name == "smallest_flip":
                assert not trial.same_decision
                flips += 1
        assert trials.HasField("deleted")
        assert trials.kept.same_decision or response.method == text_pb2.TEXT_METHOD_LRP
    assert flips


def test_responses_are_deterministic_and_equal_in_a_batch(client):
    alone = [client.explain_text("stacked", text) for text in TEXTS]
    assert [result.explanation for result in client.explain_texts("stacked", TEXTS)] == alone


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("budget", [8, 9, 20])
def test_a_small_budget_is_enforced_and_reported(client, root, budget, verify):
    text = TEXTS[6]
    response = client.explain_text("stacked", text, max_forward_passes=budget, verify=verify)
    assert response.spent.forward_passes <= budget
    assert response.spent.cut_short
    assert response.prediction.class_index == create_reference_classifier(root / "stacked")(text)


def test_a_text_far_past_the_models_length_sends_only_the_part_that_is_read(local_server, monkeypatch):
    servable, sent = local_server.app.registry.get_classifier("stacked").servable, []
    predict = servable.predict
    monkeypatch.setattr(
        servable, "predict", lambda *call: sent.extend(call[2]["text"].flat) or predict(*call)
    )
    with whyserve.Client(local_server.address, timeout=120) as client:
        response = client.explain_text("stacked", "good bad film " * 5000)
    assert response.truncated
    assert len(response.words) == text_models.LENGTH
    assert max(map(len, sent)) < 15 * text_models.LENGTH


@pytest.mark.parametrize("name", ["tiny", "stacked"])
def test_filters_explain_some_predictions_and_return_all(client, name):
    full = [result.explanation for result in client.explain_texts(name, TEXTS)]
    confidences = [max(response.prediction.probabilities) for response in full]
    limit, label = float(np.mean(sorted(confidences)[5:7])), full[0].prediction.label
    for options, expected in [
        ({"below_confidence": limit}, [confidence < limit for confidence in confidences]),
        ({"only_classes": [label]}, [response.prediction.label == label for response in full]),
    ]:
        responses = [result.explanation for result in client.explain_texts(name, TEXTS, **options)]
        assert [response.explained for response in responses] == expected
        assert [bool(response.words) for response in responses] == [
            w and bool(a.words) for w, a in zip(expected, full, strict=True)
        ]
        assert [response.prediction.label for response in responses] == [
            response.prediction.label for response in full
        ]


def test_lrp_on_an_unsupported_architecture_gives_the_reason(client):
    with pytest.raises(whyserve.WhyserveError, match="not an embedding") as raised:
        client.explain_text("stacked", "good", method="lrp")
    assert raised.value.reason == "NOT_A_CNN"


def test_a_string_model_that_only_tf_serving_has(root, tmp_path):
    shutil.copytree(root / "stacked", tmp_path / "served" / "stacked")
    (tmp_path / "empty").mkdir()
    with ExitStack() as stack:
        client = connect_client(stack, tmp_path / "served", True, tmp_path / "empty")
        for text in TEXTS:
            assert_sets_hold(
                text, client.explain_text("stacked", text), create_reference_classifier(root / "stacked")
            )


def test_a_stated_length_bounds_the_words_of_a_model_that_only_tf_serving_has(root, tmp_path):
    (tmp_path / "stacked").mkdir()
    (tmp_path / "stacked" / "whyserve.toml").write_text(f"[text]\nlength = {text_models.LENGTH}\n")
    with ExitStack() as stack:
        response = connect_client(stack, root, True, tmp_path).explain_text("stacked", TEXTS[9])
    assert (response.truncated, len(response.words)) == (True, text_models.LENGTH)
    assert_sets_hold(TEXTS[9], response, create_reference_classifier(root / "stacked"))


@pytest.mark.parametrize("through_tf_serving", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_published_models(shared, tmp_path, through_tf_serving):
    with (shared / "data/text/sentences.test.csv").open() as file:
        texts = [row["text"] for row in csv.DictReader(file)][:4]
    with gzip.open(shared / "data/text/imdb.test.csv.gz", "rt") as file:
        texts += [row["text"] for row, _ in zip(csv.DictReader(file), range(2), strict=False)]
    thresholds = {"imdb_bilstm": 0.65, "imdb_avgpool": 0.5, "spam_tfx": 0.5}
    root = link_models(tmp_path, *(shared / "models" / name for name in thresholds))
    with ExitStack() as stack:
        client = connect_client(stack, root, through_tf_serving)
        for name, threshold in thresholds.items():
            classify_text = create_reference_classifier(root / name, threshold)
            for text in [*texts, "WINNER!! Claim your free prize<br />now: call 0800 today"]:
                assert_sets_hold(text, client.explain_text(name, text), classify_text)
