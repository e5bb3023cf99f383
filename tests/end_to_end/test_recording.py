"""Every RPC and route records its predictions, in process and through TF-Serving."""

import base64
import errno
import io
import json
import threading
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime

import grpc
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format
from PIL import Image
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tests.support import example_models, tiny_model
from tests.support.servers import send_http_request, serve_in_process, wait_until
from tests.support.tf_serving import start_tf_serving
from whyserve.v1 import audit_pb2, explainer_pb2_grpc, text_pb2
from whyserve_server.store.files import FileStore
from whyserve_server.store.records.store import RecordStore

pytestmark = pytest.mark.slow

TEXTS = ["a good film", "film good a a"]
IDS = [
    [*map(tiny_model.TOKENS.index, text.split()), *[0] * tiny_model.LENGTH][: tiny_model.LENGTH]
    for text in TEXTS
]
PIXELS = tiny_model.generate_images(2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny_model.publish_version(root / "tiny", 1)
    tiny_model.publish_image_model(root / "squares")
    example_models.write_example_text_model(root / "examples")
    example_models.write_example_calculator(root / "calculator/1", 10)
    return root


@pytest.fixture(scope="module", params=["in process", "TF-Serving"])
def server(root, request):
    with ExitStack() as stack:
        settings = {"record_rate": 1, "http_port": 0}
        if request.param == "TF-Serving":
            settings["tf_serving"] = f"127.0.0.1:{stack.enter_context(start_tf_serving(root)).port}"
        server = stack.enter_context(serve_in_process(root, **settings))
        channel = stack.enter_context(grpc.insecure_channel(server.address))
        server.explainer = explainer_pb2_grpc.ExplainerServiceStub(channel)
        server.predictor = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        yield server


def find_records(server, model, request_id):
    server.app.recorder.flush_records()
    return server.app.records.find_records(model, request_id)


def post_and_find(server, model, path, body, headers=None):
    response = send_http_request(server.url, path, body, headers)
    assert response.status == 200, response.content
    return response, find_records(server, model, response.headers["X-Request-Id"])


def call_and_find(server, model, method, request, metadata=()):
    response, call = method.with_call(request, metadata=metadata)
    return response, find_records(server, model, dict(call.trailing_metadata())["x-request-id"])


def assert_tiny_records(server, records, rpc, texts):
    model = server.app.registry.get_classifier("tiny")
    assert [record.text for record in records] == texts
    for record in records:
        expected = tiny_model.compute_probabilities(1, record.text)
        np.testing.assert_allclose(record.probabilities, expected, atol=1e-4)
        assert (record.rpc, record.version, record.model_hash) == (rpc, 1, model.fingerprint)
        assert record.predicted_label == model.scoring.classes[record.predicted_class]
        assert record.predicted_class == expected.argmax()


def get_metric(server, name, **labels):
    return server.app.metrics.registry.get_sample_value(f"whyserve_{name}_total", labels)


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("instances", [TEXTS[:1], TEXTS, IDS[:1], IDS], ids=["fused", "texts", "row", "ids"])
def test_explain_records_the_explanations_that_it_sent(server, instances):
    start_time = datetime.now(UTC)
    response, records = post_and_find(server, "tiny", "/v1/models/tiny:explain", {"instances": instances})
    assert_tiny_records(server, records, "Explain", TEXTS[: len(instances)])
    assert [json.loads(record.explanation) for record in records] == response.json()["explanations"]
    np.testing.assert_allclose(
        np.concatenate([record.outputs["scores"] for record in records]), response.json()["predictions"], 1e-5
    )
    assert start_time < records[0].time < datetime.now(UTC)


def test_predict_records_each_row_of_the_tensors_and_its_text(server):
    request = predict_pb2.PredictRequest(model_spec={"name": "tiny"})
    request.inputs["ids"].CopyFrom(tf.make_tensor_proto(IDS, tf.int32))
    _, rest_records = post_and_find(server, "tiny", "/v1/models/tiny:predict", {"instances": IDS})
    for records in (rest_records, call_and_find(server, "tiny", server.predictor.Predict, request)[1]):
        assert_tiny_records(server, records, "Predict", TEXTS)
        assert [record.inputs["ids"].tolist() for record in records] == [[row] for row in IDS]
        assert [(record.row_index, record.explanation) for record in records] == [(0, None), (1, None)]
    request.output_filter.append("whyserve/explanations")
    response, records = call_and_find(server, "tiny", server.predictor.Predict, request)
    assert [record.explanation.encode() for record in records] == response.outputs[
        "whyserve/explanations"
    ].string_val
    assert list(records[0].outputs) == ["scores"]


def test_text_rpcs_record_their_responses_and_skip_failed_texts(server):
    request = text_pb2.ExplainTextRequest(model={"name": "tiny"}, text=TEXTS[0])
    response, records = call_and_find(server, "tiny", server.explainer.ExplainText, request)
    assert_tiny_records(server, records, "ExplainText", TEXTS[:1])
    assert json_format.Parse(records[0].explanation, text_pb2.ExplainTextResponse()) == response

    request = text_pb2.BatchExplainTextRequest(model={"name": "tiny"}, texts=[TEXTS[0], " ", TEXTS[1]])
    response, records = call_and_find(server, "tiny", server.explainer.BatchExplainText, request)
    assert_tiny_records(server, records, "BatchExplainText", TEXTS)
    assert [record.row_index for record in records] == [0, 2]
    for record in records:
        explanation = json_format.Parse(record.explanation, text_pb2.ExplainTextResponse())
        assert explanation == response.results[record.row_index].explanation


def test_images_are_recorded_as_they_were_sent(server):
    layout = {"shape": [28, 28], "type": "PIXEL_TYPE_UINT8"}
    request = audit_pb2.ExplainImageRequest(
        model={"name": "squares"}, image=PIXELS[0].tobytes(), layout=layout
    )
    response, (record,) = call_and_find(server, "squares", server.explainer.ExplainImage, request)
    assert (record.image, record.image_shape, record.image_dtype) == (request.image, [28, 28], "uint8")
    assert json_format.Parse(record.explanation, audit_pb2.ExplainImageResponse()) == response

    floats = (PIXELS / 255).astype(np.float32)
    _, records = post_and_find(
        server, "squares", "/v1/models/squares:predict", {"instances": floats.tolist()}
    )
    assert [(record.image, record.image_dtype, record.inputs) for record in records] == [
        (row.tobytes(), "float32", {}) for row in floats
    ]
    assert records[0].predicted_class == record.predicted_class

    body = {"instances": [{"b64": base64.b64encode(png := encode_png(PIXELS[0])).decode()}]}
    for path, content, rpc in (":explain", body, "Explain"), ("/image", png, "PageImage"):
        prefix = "/page/models/squares" if rpc == "PageImage" else "/v1/models/squares"
        _, (record,) = post_and_find(server, "squares", prefix + path, content)
        assert (record.rpc, record.image, record.image_shape) == (rpc, png, None) and record.explanation


def test_the_page_records_its_text(server):
    _, records = post_and_find(server, "tiny", "/page/models/tiny/text", {"text": TEXTS[0]})
    assert_tiny_records(server, records, "PageText", TEXTS[:1])


def test_example_rpcs_record_one_row_per_example(server):
    examples = [{"text": "good"}, {"text": "bad"}]
    request = example_models.build_example_request("Classify", "examples", "", examples)
    for _, records in (
        call_and_find(server, "examples", server.predictor.Classify, request),
        post_and_find(server, "examples", "/v1/models/examples:classify", {"examples": examples}),
    ):
        assert [(record.rpc, record.text, record.predicted_label) for record in records] == [
            ("Classify", "good", "positive"),
            ("Classify", "bad", "negative"),
        ]

    examples = [{"x": 1.0}, {"x": 2.0}]
    request = example_models.build_example_request("Regress", "calculator", "regress", examples)
    _, records = call_and_find(server, "calculator", server.predictor.Regress, request)
    assert [record.outputs["outputs"].tolist() for record in records] == [[11], [12]]
    assert tf.train.Example.FromString(records[1].inputs["inputs"].item()) == example_models.build_example(
        x=2.0
    )
    assert (records[0].signature, records[0].text, records[0].probabilities) == ("regress", None, None)

    tasks = [("regress", "regress"), ("serving_default", "classify")]
    request = example_models.build_multi_request(
        [("calculator", signature, f"tensorflow/serving/{method}") for signature, method in tasks], examples
    )
    _, (_, record) = call_and_find(server, "calculator", server.predictor.MultiInference, request)
    assert {alias: array.tolist() for alias, array in record.outputs.items()} == {
        "outputs": [12],
        "serving_default/classes": [[b"low", b"high"]],
        "serving_default/scores": [[-2, 2]],
    }


def test_a_header_overrides_the_rate_and_failed_calls_leave_no_record(root):
    with serve_in_process(root, record_rate=1e-12, http_port=0, max_warm_models=0) as server:
        path, body = "/v1/models/tiny:explain", {"instances": TEXTS[:1]}
        assert post_and_find(server, "tiny", path, body)[1] == []
        headers = {"X-Whyserve-Record": "true", "X-Request-Id": "order-7"}
        assert send_http_request(server.url, path, {"instances": [[[1]], 2]}, headers).status == 400
        (record,) = post_and_find(server, "tiny", path, body, headers)[1]
        assert (record.request_id, record.forced) == ("order-7", True)
        assert send_http_request(server.url, path, body, {"X-Whyserve-Record": "no"}).reason == "BAD_OPTION"


def test_a_header_prevents_a_record(server):
    request = text_pb2.ExplainTextRequest(model={"name": "tiny"}, text=TEXTS[0])
    metadata = [("x-whyserve-record", "false")]
    assert call_and_find(server, "tiny", server.explainer.ExplainText, request, metadata)[1] == []


def test_nothing_is_stored_by_default_even_with_the_header(root, tmp_path):
    with serve_in_process(root, http_port=0, max_warm_models=0, state=str(tmp_path)) as server:
        path, headers = "/v1/models/tiny:explain", {"X-Whyserve-Record": "true"}
        assert post_and_find(server, "tiny", path, {"instances": TEXTS}, headers)[1] == []
    assert not (tmp_path / "records").exists()


def test_a_stalled_store_and_a_full_disk_fail_no_call_and_a_stop_writes_the_rest(root, tmp_path, monkeypatch):
    is_stalled, is_released = threading.Event(), threading.Event()

    def fail_after_stall(_):
        is_stalled.set()
        is_released.wait(120)
        raise OSError(errno.ENOSPC, "No space left on device")

    settings = {"record_rate": 1, "record_buffer_bytes": 40_000, "http_port": 0, "max_warm_models": 0}
    with serve_in_process(root, state=str(tmp_path), **settings) as server:

        def explain_text():
            body, headers = {"instances": TEXTS[:1]}, {"X-Request-Id": uuid.uuid4().hex}
            assert send_http_request(server.url, "/v1/models/tiny:explain", body, headers).status == 200

        with monkeypatch.context() as patch:
            patch.setattr("whyserve_server.store.files.os.fsync", fail_after_stall)
            explain_text()
            wait_until(is_stalled.is_set)
            for _ in range(29):
                explain_text()
            is_released.set()
            server.app.recorder.flush_records()
            assert get_metric(server, "records_written") == 0
        dropped_count = get_metric(server, "records_dropped", reason="buffer_full")
    request_ids = [record.request_id for record in RecordStore(FileStore(str(tmp_path))).scan_records("tiny")]
    assert 0 < dropped_count < 29
    assert (
        len(request_ids)
        == len(set(request_ids))
        == 30 - dropped_count
        == get_metric(server, "records_written")
    )
