"""With --tf-serving, its calls pass through."""

import queue
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from tensorflow_serving.apis import get_model_status_pb2

from tests.support import tiny_model
from tests.support.servers import find_free_port, link_models, send_http_request, serve_in_process
from tests.support.tf_serving import start_tf_serving
from tests.support.tf_serving_callers import (
    EXPLANATIONS,
    build_request,
    capture_rpc_error,
    connect_stubs,
    encode_tiny_texts,
    get_error_reasons,
    parse_explanations,
)

PREDICT = "/tensorflow.serving.PredictionService/Predict"
METHODS = [
    *(f"PredictionService/{name}" for name in ("Predict", "Classify", "Regress", "MultiInference")),
    *("PredictionService/GetModelMetadata", "ModelService/GetModelStatus"),
]
IDS = {"ids": encode_tiny_texts("good film")}
# An unknown field before the spec: reserializing would reorder them.
ODD_BYTES = b"\xf8\x07\x01" + b"\x0a\x00"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Relays to a server that handles every method with `handler(method, bytes, context)`."""
    script = SimpleNamespace()

    class Any(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda *call: script.handler(details.method, *call))

    upstream = grpc.server(ThreadPoolExecutor(4), [Any()])
    address = f"127.0.0.1:{upstream.add_insecure_port('127.0.0.1:0')}"
    upstream.start()
    settings = {"tf_serving": address, "tf_serving_timeout_seconds": 0.05, "http_port": 0}
    with (
        serve_in_process(tmp_path_factory.mktemp("empty"), **settings) as server,
        connect_stubs(server.address) as client,
    ):
        script.url, script.method = server.url, client.channel.unary_unary
        yield script
    upstream.stop(0)


@pytest.mark.parametrize("method", METHODS)
def test_bytes_pass_unchanged_both_ways_and_the_token_does_not(scripted, method):
    def handle_rpc(name, sent, context):
        assert "authorization" not in dict(context.invocation_metadata())
        return name.encode() + sent

    scripted.handler, name = handle_rpc, f"/tensorflow.serving.{method}"
    assert scripted.method(name)(ODD_BYTES, metadata=[("authorization", "x")]) == name.encode() + ODD_BYTES


def test_an_empty_and_a_large_reply_pass(scripted):
    for reply in (b"", bytes(5 << 20)):
        scripted.handler = lambda *_, reply=reply: reply
        assert scripted.method(PREDICT)(b"") == reply


@pytest.mark.parametrize(
    ("code", "status"),
    [
        *[("INVALID_ARGUMENT", 400), ("FAILED_PRECONDITION", 400), ("OUT_OF_RANGE", 400)],
        *[("UNAUTHENTICATED", 401), ("PERMISSION_DENIED", 403), ("NOT_FOUND", 404)],
        *[("ALREADY_EXISTS", 409), ("ABORTED", 409), ("RESOURCE_EXHAUSTED", 429), ("CANCELLED", 499)],
        *[("UNIMPLEMENTED", 501), ("UNAVAILABLE", 503), ("DEADLINE_EXCEEDED", 504)],
        *[("INTERNAL", 500), ("UNKNOWN", 500), ("DATA_LOSS", 500)],
    ],
)
def test_an_error_passes_unchanged_and_is_not_tried_again(scripted, code, status):
    calls, message = [], "é\n100% " * 200

    def handle_rpc(name, sent, context):
        calls.append(name)
        context.set_trailing_metadata([("hint-bin", b"\xff")])
        context.abort(grpc.StatusCode[code], message)

    scripted.handler = handle_rpc
    with pytest.raises(grpc.RpcError) as caught:
        scripted.method(PREDICT)(ODD_BYTES)
    error = caught.value
    assert (error.code().name, error.details(), calls) == (code, message, [PREDICT])
    assert list(error.trailing_metadata()) == [("hint-bin", b"\xff")]
    response = send_http_request(scripted.url, "/v1/models/m:predict", {"instances": [1]})
    assert (response.status, response.json()) == (status, {"error": message})


def test_a_new_config_never_reaches_tf_serving(scripted):
    scripted.handler = lambda *_: b""
    reload = scripted.method("/tensorflow.serving.ModelService/HandleReloadConfigRequest")
    assert capture_rpc_error(reload, b"")[0] == "UNIMPLEMENTED"


def test_tf_serving_gets_as_long_as_the_caller_gives(scripted):
    scripted.handler = lambda _, __, context: time.sleep(0.1) or b"%d" % min(context.time_remaining(), 1e6)
    assert int(scripted.method(PREDICT)(b"")) == 1e6
    assert 90 < int(scripted.method(PREDICT)(b"", timeout=100)) <= 101


def test_a_caller_who_leaves_ends_the_call_to_tf_serving(scripted):
    arrived, ended = queue.Queue(), threading.Event()

    def handle_rpc(name, sent, context):
        arrived.put(context.add_callback(ended.set))
        ended.wait(20)
        return b""

    scripted.handler = handle_rpc
    future = scripted.method(PREDICT).future(b"")
    arrived.get(timeout=10)
    future.cancel()
    assert ended.wait(10)


def test_a_tf_serving_that_is_down_is_unavailable(tmp_path):
    with (
        serve_in_process(tmp_path, tf_serving=f"127.0.0.1:{find_free_port()}") as server,
        connect_stubs(server.address) as client,
    ):
        assert capture_rpc_error(client.Predict, build_request("m", {}))[0] == "UNAVAILABLE"


@pytest.fixture(scope="module")
def servers(drop_in_root, tmp_path_factory):
    """Local `reviews` is served as `live`. Local `stale` has different weights, and `broken` a bad config."""
    served_root, model_root = (
        link_models(tmp_path_factory.mktemp(n), drop_in_root / "tiny") for n in ("theirs", "ours")
    )
    for name in ("live", "stale", "broken"):
        shutil.copytree(drop_in_root / "tiny/1", served_root / name / "1")
    link_models(served_root, drop_in_root / "a b")
    for name, seed in ("reviews", 1), ("stale", 2), ("broken", 1):
        tiny_model.write_config(model_root / name)
        shutil.copytree(drop_in_root / f"tiny/{seed}", model_root / name / "1")
    (model_root / "reviews/whyserve.toml").write_text('served_name = "live"\n' + tiny_model.CONFIG)
    (model_root / "broken/whyserve.toml").write_text("[")
    labelled = 'model_version_policy { all {} } version_labels { key: "stable" value: 1 }'
    models = dict.fromkeys(["live", "stale", "broken", "a b"], "") | {"tiny": labelled}
    with (
        start_tf_serving(served_root, models, tensor_content=True) as serving,
        serve_in_process(model_root, tf_serving=serving.address, http_port=0, max_warm_models=0) as server,
        connect_stubs(server.address) as through,
        connect_stubs(serving.address) as direct,
    ):
        yield SimpleNamespace(url=server.url, through=through, direct=direct)


@pytest.mark.parametrize(
    ("name", "spec", "directory", "reason"),
    [
        ("tiny", {"version_label": "stable"}, "tiny", None),
        ("tiny", {"version": 1}, "tiny", None),
        ("live", {}, "reviews", None),
        ("stale", {}, None, "MODEL_MISMATCH"),
        ("broken", {}, None, "BAD_CONFIG"),
    ],
)
def test_the_prediction_is_tf_servings_and_its_version_is_explained(servers, name, spec, directory, reason):
    expected = servers.direct.Predict(build_request(name, IDS, **spec))
    assert servers.through.Predict(build_request(name, IDS, **spec)) == expected
    reply = servers.through.Predict(build_request(name, IDS, [EXPLANATIONS], **spec))
    (explanation,) = parse_explanations(reply)
    assert (get_error_reasons([explanation]), explanation.get("model")) == (
        [reason],
        directory and {"name": directory, "version": "1"},
    )
    del reply.outputs[EXPLANATIONS]
    assert reply == expected


def test_errors_and_states_are_tf_servings(servers):
    for sent in (
        build_request("reviews", IDS),
        build_request("tiny", IDS, version_label="none"),
        build_request("tiny", {}),
    ):
        assert capture_rpc_error(servers.through.Predict, sent) == capture_rpc_error(
            servers.direct.Predict, sent
        )
    status = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "tiny"})
    assert servers.through.GetModelStatus(status) == servers.direct.GetModelStatus(status)


def test_the_rest_routes_go_to_tf_serving_too(servers):
    def call_rest(path, body=None):
        return send_http_request(servers.url, f"/v1/models/{path}", body).json()

    assert call_rest("a%20b:predict", {"instances": [[1]]}) == {"predictions": [[2]]}
    assert call_rest("a%20b")["model_version_status"][0]["state"] == "AVAILABLE"
    assert call_rest("tiny/labels/stable/metadata")["model_spec"]["version"] == "1"
    for model in ("tiny/labels/stable", "live", "reviews"):
        for instances in (IDS["ids"].tolist(), ["good film"]):
            response = call_rest(f"{model}:explain", {"instances": instances})
            assert response["predictions"][0] == pytest.approx(
                tiny_model.compute_probabilities(1, "good film"), abs=1e-5
            )
            assert [word["text"] for word in response["explanations"][0]["words"]] == ["good", "film"]
