"""Explanations of predictions: by `:explain`, and by an extra name in `output_filter`."""

import base64
import io
import json
import threading
import time

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support import tiny_model
from tests.support.servers import wait_until
from tests.support.tf_serving_callers import (
    EXPLANATIONS,
    build_request,
    encode_tiny_texts,
    get_error_reasons,
    parse_explanations,
)
from whyserve.json_encoding import to_dict
from whyserve.v1 import audit_pb2, explainer_pb2_grpc, text_pb2
from whyserve_server.text.tokenizers.base import PaddingConfig, SubwordTokenizer
from whyserve_server.text.tokenizers.detokenization import detokenize_ids, detokenize_pair

TEXTS = ["a very good film", "not fun and dull", "bad plot"]
PIXELS = tiny_model.generate_images(2)


@pytest.fixture
def explainer(stub):
    return explainer_pb2_grpc.ExplainerServiceStub(stub.channel)


def explain_text_as_dict(explainer, model, text, options=None):
    return to_dict(
        explainer.ExplainText(text_pb2.ExplainTextRequest(model={"name": model}, text=text, options=options))
    )


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("model", "sent", "predicted"),
    [
        ("tiny", encode_tiny_texts(*TEXTS).tolist(), encode_tiny_texts(*TEXTS).tolist()),
        (
            "tiny",
            [{"ids": row} for row in encode_tiny_texts(*TEXTS).tolist()],
            encode_tiny_texts(*TEXTS).tolist(),
        ),
        ("tiny", TEXTS, encode_tiny_texts(*TEXTS).tolist()),
        ("sentiment", TEXTS, TEXTS),
        ("sentiment", [{"b64": base64.b64encode(text.encode()).decode()} for text in TEXTS], TEXTS),
    ],
)
def test_explain_matches_predict_and_explain_text(rest, explainer, model, sent, predicted, count):
    expected = rest(f"{model}:predict", {"instances": predicted[:count]}).json()["predictions"]
    for _ in range(3):  # Once measured as short, calls take the inline path.
        response = rest(f"{model}:explain", {"instances": sent[:count]}).json()
        assert list(response) == ["predictions", "explanations"]
        np.testing.assert_allclose(response["predictions"], expected, atol=1e-5, strict=True)
        assert response["explanations"] == [
            explain_text_as_dict(explainer, model, text) for text in TEXTS[:count]
        ]


@pytest.mark.parametrize(
    "options",
    [
        {"target_label": "negative"},
        {"method": "TEXT_METHOD_DELETION", "verify": True},
        {"sets": False},
        {"below_confidence": 0.0},
    ],
)
def test_options_are_those_of_explain_text(rest, stub, explainer, options):
    text = "Not a 👍🏽 film: <b>dull</b>, and zzzqx"
    expected = [explain_text_as_dict(explainer, "sentiment", text, options)]
    assert (
        rest("sentiment:explain", {"inputs": [text], "options": options}).json()["explanations"] == expected
    )
    sent = build_request("sentiment", {"text": [text]}, [EXPLANATIONS])
    assert (
        parse_explanations(stub.Predict(sent, metadata=[("whyserve-options", json.dumps(options))]))
        == expected
    )


@pytest.mark.parametrize("outputs", [[EXPLANATIONS], ["scores", EXPLANATIONS]])
@pytest.mark.parametrize("timeout", [None, 60])
def test_one_more_name_adds_one_output_and_changes_no_other(stub, explainer, outputs, timeout):
    inputs = {"ids": encode_tiny_texts(*TEXTS)}
    reply = stub.Predict(build_request("tiny", inputs, outputs), timeout=timeout)
    assert parse_explanations(reply) == [explain_text_as_dict(explainer, "tiny", text) for text in TEXTS]
    assert [item.size for item in reply.outputs[EXPLANATIONS].tensor_shape.dim] == [3]
    del reply.outputs[EXPLANATIONS]
    assert reply == stub.Predict(build_request("tiny", inputs))


def test_a_model_with_more_outputs_than_its_scores(stub, rest):
    ids = encode_tiny_texts(TEXTS[0])
    reply = stub.Predict(build_request("two_outputs", {"ids": ids}, ["hidden", EXPLANATIONS]))
    assert set(reply.outputs) == {"hidden", EXPLANATIONS} and get_error_reasons(
        parse_explanations(reply)
    ) == [None]
    for instances, keys in (ids.tolist(), ["hidden", "scores"]), (TEXTS[:1], ["scores"]):
        response = rest("two_outputs:explain", {"instances": instances}).json()
        assert list(response["predictions"][0]) == keys and response["explanations"] == parse_explanations(
            reply
        )


def test_an_unknown_id_is_shown_as_the_unknown_token(rest):
    (item,) = rest("tiny/versions/1:explain", {"instances": encode_tiny_texts("good zzz").tolist()}).json()[
        "explanations"
    ]
    assert [(word["text"], word["unknown"]) for word in item["words"]] == [("good", False), ("<unk>", True)]
    assert item["model"] == {"name": "tiny", "version": "1"}


def test_pixels_and_files_get_the_heat_map_of_explain_image(rest, explainer):
    files = [io.BytesIO() for _ in PIXELS]
    for pixels, file in zip(PIXELS, files, strict=True):
        Image.fromarray(pixels).save(file, "PNG")
    image_request = (
        audit_pb2.ExplainImageRequest(model={"name": "image"}, image=file.getvalue()) for file in files
    )
    expected = [to_dict(explainer.ExplainImage(item)) for item in image_request]
    encoded = [{"b64": base64.b64encode(file.getvalue()).decode()} for file in files]
    assert rest("image:explain", {"instances": encoded}).json()["explanations"] == expected
    for model, rows in (
        ("image", encoded),
        ("image", (PIXELS / 255).tolist()),
        ("bare_image", (PIXELS / 255).tolist()),
    ):
        response = rest(f"{model}:explain", {"instances": rows}).json()
        for scores, item, other in zip(
            response["predictions"], response["explanations"], expected, strict=True
        ):
            assert scores == pytest.approx(other["prediction"]["probabilities"], abs=1e-5)
            assert item["heat_map"]["values"] == pytest.approx(other["heat_map"]["values"], abs=1e-4)
    targeted = rest("image:explain", {"instances": encoded, "options": {"target_class": 3}}).json()
    assert [item["target_class"] for item in targeted["explanations"]] == [3, 3]


GOOD = encode_tiny_texts("good film")[0].tolist()


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        ("calc", {"instances": [1, 2]}, ["INCOMPLETE_CONFIG"] * 2),
        ("no_toml", {"instances": [GOOD]}, ["INCOMPLETE_CONFIG"]),
        ("bad_toml", {"instances": [GOOD]}, ["BAD_CONFIG"]),
        ("tiny", {"instances": [GOOD, [0] * 16, GOOD]}, [None, "EMPTY_TEXT", None]),
        ("tiny", {"instances": [GOOD[::-1]]}, ["OTHER_PREDICTION"]),
        ("tiny", {"instances": [GOOD[:2]]}, ["OTHER_PREDICTION"]),
        ("tiny", {"instances": [GOOD], "options": {"colour": 1}}, ["BAD_OPTION"]),
        ("tiny", {"instances": [GOOD], "options": [1]}, ["BAD_OPTION"]),
        ("tiny", {"instances": [GOOD], "options": {"target_label": "none"}}, ["BAD_CLASS"]),
        ("sentiment", {"instances": [" "]}, ["EMPTY_TEXT"]),
        ("sentiment", {"instances": [{"b64": "/w=="}, "good"]}, ["UNREADABLE_ROW", None]),
        ("sentiment", {"instances": ["good"], "signature_name": "serve"}, ["OTHER_SIGNATURE"]),
        ("image", {"instances": PIXELS.tolist()}, ["WRONG_RANGE"] * 2),
        ("image", {"instances": (PIXELS / 255).tolist(), "options": {"model": {}}}, ["BAD_OPTION"] * 2),
    ],
)
def test_the_prediction_comes_back_with_the_reason(rest, model, body, expected):
    response = rest(f"{model}:explain", body).json()
    assert response["predictions"] == rest(f"{model}:predict", body).json()["predictions"]
    assert get_error_reasons(response["explanations"]) == expected


@pytest.mark.parametrize(
    ("path", "instances", "reason"),
    [
        ("no_toml:explain", ["good"], "INCOMPLETE_CONFIG"),
        ("image:explain", ["good"], "NOT_A_TEXT_MODEL"),
        ("image:explain", [{"b64": "YQ=="}], "BAD_IMAGE"),
        ("tiny:explain", [{"text": "good", "text_pair": "bad"}], "PAIR_MISMATCH"),
        ("tiny:explain", ["good " * 30_000], "TEXT_TOO_LONG"),
        ("tiny:explain", ["\ud800"], "BAD_JSON"),
        ("tiny:explain", [GOOD] * 101, "BATCH_SIZE"),
        ("tiny:explain", "good", "BAD_JSON"),
        ("tiny:predict", ["good"], "BAD_JSON"),
    ],
)
def test_where_no_prediction_can_be_made_the_call_fails(rest, path, instances, reason):
    response = rest(path, {"instances": instances})
    assert (response.status, response.reason) == (400, reason)


def test_a_bug_in_explaining_costs_no_prediction_and_quotes_nothing(drop_in, rest, monkeypatch, caplog):
    monkeypatch.setattr(drop_in.app.images, "explain", lambda *_, **__: {}["secret"])
    response = rest("image:explain", {"instances": (PIXELS / 255).tolist()}, {"X-Request-Id": "order-17"})
    assert len(response.json()["predictions"]) == 2
    assert get_error_reasons(response.json()["explanations"]) == ["INTERNAL"] * 2
    assert b"order-17" in response.content and b"secret" not in response.content


def test_slow_explanations_leave_the_prediction_in_time_and_do_not_pile_up(drop_in, rest, stub, monkeypatch):
    explain, release, pixels = drop_in.app.images.explain, threading.Event(), (PIXELS / 255).astype("f4")

    def block_on_second_image(image_request, *more, **options):
        if image_request.image == pixels[1].tobytes():
            release.wait(30)
        return explain(image_request, *more, **options)

    def explain_over_http():
        response = rest("image:explain", {"instances": pixels.tolist()}, {"X-Timeout-Seconds": "0.7"}).json()
        assert len(response["predictions"]) == 2
        return get_error_reasons(response["explanations"])

    rest("image:explain", {"instances": pixels.tolist()})
    monkeypatch.setattr(drop_in.app.images, "explain", block_on_second_image)
    try:
        start_time = time.monotonic()
        assert explain_over_http() == [None, "DEADLINE_EXCEEDED"] and time.monotonic() - start_time < 2
        reply = stub.Predict(build_request("image", {"x": pixels}, [EXPLANATIONS]), timeout=1)
        assert len(reply.outputs["scores"].float_val) == 8
        assert get_error_reasons(parse_explanations(reply)) == [None, "DEADLINE_EXCEEDED"]
        assert explain_over_http() == ["OVERLOADED"] * 2
    finally:
        release.set()
    wait_until(lambda: explain_over_http() == [None, None], 10)


@pytest.fixture(scope="module")
def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "'", ".", "t", "a", "do", "un", "##n", "##do", "##a", "##t"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece({item: n for n, item in enumerate(pieces)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return SubwordTokenizer(inner, 1, PaddingConfig(12))


PHRASES = st.lists(st.sampled_from(["don't", "undo", "a.", "undoat", "zzz"]), min_size=1).map(" ".join)


@given(PHRASES, PHRASES)
def test_word_piece_detokenization_round_trips(word_pieces, text, pair):
    word_pieces._inner.add_special_tokens(["[UNK]"])
    ids = word_pieces.encode(text).tolist()
    detokenized = detokenize_ids(word_pieces, ids)
    assert word_pieces.encode(detokenized).tolist() == ids and "##" not in detokenized
    both = word_pieces.encode_pair(text, pair)[0].tolist()
    assert word_pieces.encode_pair(*detokenize_pair(word_pieces, both))[0].tolist() == both
    assert (
        detokenize_ids(word_pieces, ids[1:])
        is detokenize_ids(word_pieces, [2, 99, 3])
        is detokenize_pair(word_pieces, ids)
        is None
    )
