"""What a caller with the default right, or with no credential, can reach behind an access file."""

import shutil

import grpc
import pytest
from prometheus_client import generate_latest
from tensorflow_serving.apis import get_model_status_pb2, inference_pb2

import whyserve
from tests.support.servers import link_models, send_http_request, serve_in_process
from tests.support.tf_serving import start_tf_serving
from tests.support.tf_serving_callers import build_request, connect_stubs, encode_tiny_texts

DEFAULT_TOKEN, PREDICT_TOKEN = "d" * 16, "p" * 16
ACCESS_FILE = f"""
[[caller]]
name = "default"
token = "{DEFAULT_TOKEN}"
[[caller]]
name = "predictor"
token = "{PREDICT_TOKEN}"
rights = ["explain", "predict"]
"""
INPUTS = {"ids": encode_tiny_texts("good film")}


@pytest.fixture(scope="module")
def server(tiny_root, tmp_path_factory):
    """TF-Serving has `tiny`, `private` and `renamed`. The root's `renamed` is TF-Serving's `live`."""
    directory = tmp_path_factory.mktemp("exposure")
    served_root = link_models(directory / "served", tiny_root / "tiny")
    for name in ("private", "renamed", "live"):
        (served_root / name).symlink_to(tiny_root / "tiny")
    model_root = link_models(directory / "root", tiny_root / "tiny")
    config = shutil.copytree(tiny_root / "tiny", model_root / "renamed") / "whyserve.toml"
    config.write_text(f'served_name = "live"\n{config.read_text()}')
    (directory / "access.toml").write_text(ACCESS_FILE)
    with (
        start_tf_serving(served_root) as upstream,
        serve_in_process(
            model_root, tf_serving=upstream.address, access_file=directory / "access.toml", http_port=0
        ) as server,
    ):
        yield server


def call_grpc(server, method, message, token):
    with connect_stubs(server.address) as stub:
        rpc = stub.channel.unary_unary(f"/tensorflow.serving.{method}")
        try:
            rpc(message.SerializeToString(), metadata=[("authorization", f"Bearer {token}")])
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def call_http(server, path, token):
    body = {"instances": INPUTS["ids"].tolist()} if ":" in path else None
    return send_http_request(server.url, f"/v1/models/{path}", body, {"Authorization": f"Bearer {token}"})


@pytest.mark.parametrize(
    ("name", "expected"),
    [("tiny", "OK"), ("live", "OK"), ("private", "PERMISSION_DENIED"), ("renamed", "PERMISSION_DENIED")],
)
def test_predict_outside_the_model_root_requires_the_predict_right(server, name, expected):
    assert call_grpc(server, "PredictionService/Predict", build_request(name, INPUTS), PREDICT_TOKEN) == "OK"
    assert (
        call_grpc(server, "PredictionService/Predict", build_request(name, INPUTS), DEFAULT_TOKEN) == expected
    )


def test_every_other_call_outside_the_model_root_is_denied(server):
    tasks = [{"model_spec": {"name": name}} for name in ("tiny", "private")]
    for method, message in {
        "PredictionService/MultiInference": inference_pb2.MultiInferenceRequest(tasks=tasks),
        "ModelService/GetModelStatus": get_model_status_pb2.GetModelStatusRequest(**tasks[1]),
    }.items():
        assert call_grpc(server, method, message, DEFAULT_TOKEN) == "PERMISSION_DENIED"
    verbs = ("predict", "explain", "classify", "regress")
    for path in ("private", "private/metadata", *(f"private:{verb}" for verb in verbs)):
        assert call_http(server, path, DEFAULT_TOKEN).reason == "MISSING_RIGHT"
    with (
        whyserve.Client(server.address, token=DEFAULT_TOKEN) as client,
        pytest.raises(whyserve.PermissionDenied, match="`predict`"),
    ):
        client.explain_text("private", "good film")


def test_a_directory_name_reaches_only_the_model_in_that_directory(server):
    assert call_http(server, "renamed/metadata", DEFAULT_TOKEN).json()["model_spec"]["name"] == "live"


def test_the_model_list_hides_models_outside_the_root(server):
    def list_model_names(token):
        with whyserve.Client(server.address, token=token) as client:
            return {info.model.name for info in client.list_models()}

    with (
        whyserve.Client(server.address, token=PREDICT_TOKEN) as client,
        pytest.raises(whyserve.WhyserveError),
    ):
        client.explain_text("private", "good film")  # Makes the model known. It lacks a tokenizer.
    assert "private" in list_model_names(PREDICT_TOKEN)
    assert list_model_names(DEFAULT_TOKEN) == {"tiny", "renamed"}


def test_metrics_hold_no_class_name_where_callers_need_a_credential(server):
    with whyserve.Client(server.address, token=DEFAULT_TOKEN) as client:
        prediction = client.explain_text("tiny", "good film").prediction
    metrics = generate_latest(server.app.metrics.registry).decode()
    assert f'whyserve_predictions_total{{class="#{prediction.class_index}",model="tiny"}}' in metrics
    assert f'"{prediction.label}"' not in metrics
