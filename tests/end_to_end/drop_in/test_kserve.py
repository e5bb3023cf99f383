"""whyserve as KServe's explainer. The REST predictor is a second whyserve."""

import json
import shutil
import socket
import sys
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
import yaml

import whyserve
from tests.support import tiny_model
from tests.support.example_models import write_example_calculator
from tests.support.servers import (
    PROJECT,
    ServerProcess,
    build_environment,
    find_free_port,
    link_models,
    run_process,
    send_http_request,
    serve_in_process,
)
from tests.support.tf_serving_callers import build_request, connect_stubs
from tests.support.tools import run_command
from whyserve_server.commands.compatibility_flags import FLAGS

TEXT = "a very good film"
EXAMPLE = PROJECT / "deploy/kserve/inference-service.yaml"
KSERVE_CLIENT = """
import asyncio, json, sys
import kserve
from kserve import InferenceRESTClient, RESTConfig
from kserve.model_server import parser

async def call_server(url, text):
    v1, v2 = (InferenceRESTClient(RESTConfig(protocol=protocol)) for protocol in ("v1", "v2"))
    probes = [v1.is_server_live(url), v1.is_model_ready(url, "sentiment"), v2.is_server_live(url)]
    probes += [v2.is_server_ready(url), v2.is_model_ready(url, "sentiment")]
    return {
        "probes": await asyncio.gather(*probes),
        "explain": await v1.explain(url, "sentiment", {"instances": [text]}),
        "infer": await v1.infer(url, {"instances": [[0] * 16]}, "sentiment"),
        "flags": [flag for action in parser._actions for flag in action.option_strings],
        "explainer_fields": list(kserve.V1beta1ExplainerSpec.attribute_map.values()),
    }

print(json.dumps(asyncio.run(call_server(*sys.argv[1:]))))
"""


@pytest.fixture(scope="module")
def explainer(drop_in, drop_in_root, tmp_path_factory):
    """`tiny` has a version that the predictor lacks, and `two_outputs` has other weights in version 2."""
    root = link_models(
        tmp_path_factory.mktemp("explainer"), drop_in_root / "sentiment", drop_in_root / "image"
    )
    shutil.copytree(drop_in_root / "tiny", root / "tiny")
    shutil.copytree(root / "tiny/1", root / "tiny/3")
    tiny_model.write_config(root / "two_outputs")
    shutil.copytree(root / "tiny/1", root / "two_outputs/2")
    options = {"http_port": 0, "poll_seconds": 3600, "kserve_routes": True, "max_warm_models": 0}
    with serve_in_process(root, tf_serving=drop_in.url, **options) as server:
        yield server


@pytest.fixture
def send(explainer):
    return partial(send_http_request, explainer.url)


def test_the_version_that_the_predictor_serves_is_explained(send, explainer):
    response = send("/v1/models/tiny:explain", {"instances": [TEXT]}).json()
    assert np.allclose(response["predictions"], [tiny_model.compute_probabilities(2, TEXT)], atol=1e-5)
    assert int(response["explanations"][0]["model"]["version"]) == 2
    assert send("/v1/models/tiny/versions/3:explain", {"instances": [TEXT]}).status == 404
    with whyserve.Client(explainer.address) as client:
        assert tiny_model.is_prediction_of(2, TEXT, client.explain_text("tiny", TEXT))


def test_other_weights_under_the_same_version_are_not_explained(send):
    response = send("/v1/models/two_outputs:explain", {"instances": [TEXT]}).json()
    scores = response["predictions"][0]["scores"]
    assert np.allclose(scores, tiny_model.compute_probabilities(2, TEXT), atol=1e-5)
    assert response["explanations"][0]["error"]["reason"] in ("MODEL_MISMATCH", "OTHER_PREDICTION")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("sentiment:predict", {"instances": ["très bon", {"b64": "Z29vZA=="}]}),
        ("a%20b:predict", {"inputs": [[0.1], [float("inf")]]}),
        ("calc/versions/1:predict", {"instances": [[1 / 3]]}),
        ("two_outputs:predict", {"instances": [[3] * 16]}),
        ("image:explain", {"instances": (tiny_model.generate_images(1) / 255).tolist()}),
        ("calc/versions/1/metadata", None),
        ("calc/versions/1", None),
    ],
)
def test_responses_equal_the_predictors(send, rest, path, body):
    expected, response = rest(path, body), send(f"/v1/models/{path}", body)
    assert (expected.status, response.status) == (200, 200)
    actual, expected = response.json(), expected.json()
    assert not any(
        "error" in row for row in actual.pop("explanations", []) + expected.pop("explanations", [])
    )
    assert actual == expected


def test_grpc_calls_are_translated(explainer, stub):
    request = build_request("calc", {"x": [[2.0]]})
    with connect_stubs(explainer.address) as client:
        assert client.Predict(request, 30) == stub.Predict(request, 30)
        request.inputs["x"].CopyFrom(tf.make_tensor_proto([[2]]))
        with pytest.raises(grpc.RpcError, match="to be float32"):
            client.Predict(request, 30)
        request.inputs["x"].CopyFrom(tf.make_tensor_proto(1.0, shape=[9_000_000, 1]))
        with pytest.raises(grpc.RpcError, match="at most 8000000 values"):
            client.Predict(request, 30)
        with pytest.raises(grpc.RpcError, match="not a valid model name"):
            client.Predict(build_request("..", {"x": [[2.0]]}), 30)


def test_example_rpcs_are_translated(tmp_path):
    write_example_calculator(tmp_path / "calc/1", offset=1)
    body = {"signature_name": "regress", "examples": [{"x": 1.0}, {"x": 2.5}]}
    with (
        serve_in_process(tmp_path, http_port=0) as predictor,
        serve_in_process(tmp_path, http_port=0, tf_serving=predictor.url, max_warm_models=0) as server,
    ):
        expected, response = (
            send_http_request(url, "/v1/models/calc:regress", body) for url in (predictor.url, server.url)
        )
    assert (response.status, response.json()) == (200, expected.json())


def test_liveness_and_readiness_routes(send):
    assert send("/").json() == {"status": "alive"}
    assert send("/", headers={"Accept": "text/html,*/*"}).headers["Content-Type"].startswith("text/html")
    assert send("/v1/models").json() == {"models": ["image", "sentiment", "tiny", "two_outputs"]}
    for path in ("/v1/models/tiny", "/v2/models/tiny/ready"):
        status = send(path).json()
        assert (status["name"], status["ready"]) == ("tiny", True)
        assert status["model_version_status"][0]["state"] == "AVAILABLE"
    assert send("/v1/models/absent").status == 404


def test_tf_servings_routes_are_unchanged_by_default(call):
    assert list(call("/v1/models/tiny").json()) == ["model_version_status"]
    assert (call("/v2/health/live").json(), call("/v2/health/ready").json()) == (
        {"live": True},
        {"ready": True},
    )


def test_a_model_that_fails_to_load_is_not_ready(tmp_path):
    (tmp_path / "broken/1").mkdir(parents=True)
    (tmp_path / "broken/1/saved_model.pb").write_bytes(b"not a model")
    with serve_in_process(tmp_path, http_port=0, kserve_routes=True) as server:
        response = send_http_request(server.url, "/v1/models/broken")
    assert (response.status, response.reason) == (503, "MODEL_NOT_READY")


def test_without_its_predictor_the_explainer_is_live_but_explains_nothing(tiny_root):
    with socket.socket() as predictor:
        predictor.bind(("127.0.0.1", 0))  # Refuses connections until `listen`.
        url = f"http://127.0.0.1:{predictor.getsockname()[1]}"
        with serve_in_process(tiny_root, tf_serving=url, http_port=0, kserve_routes=True) as server:
            send = partial(send_http_request, server.url)
            response = send("/v1/models/tiny:explain", {"instances": [TEXT]})
            assert (response.status, send("/v1/models/tiny").status, send("/").status) == (503, 503, 200)
            assert "Cannot reach the predictor" in response.json()["error"]
            predictor.listen()  # Accepts connections, and never responds.
            assert send("/v1/models/tiny", headers={"X-Timeout-Seconds": "0.2"}).status == 504


def test_https_verifies_the_predictors_certificate(tiny_root, pki, tmp_path):
    tls = {"tls_cert": tmp_path / "server.pem", "tls_key": tmp_path / "server.key"}
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=predictor -addext subjectAltName=IP:127.0.0.1"
    run_command("openssl", *request.split(), "-out", tls["tls_cert"], "-keyout", tls["tls_key"])
    with serve_in_process(tiny_root, http_port=0, **tls) as predictor:
        for authority, expected_status in ((tls["tls_cert"], 200), (pki.other_ca, 503)):
            options = {"tf_serving": predictor.url, "tf_serving_ca": authority, "max_warm_models": 0}
            with serve_in_process(tiny_root, http_port=0, **options) as server:
                assert send_http_request(server.url, "/v1/models/tiny").status == expected_status


def install_kserve(directory):
    """KServe 0.21 declares Python < 3.14, but its client runs on 3.14."""
    run_command(sys.executable, "-m", "venv", "--without-pip", directory)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    options = ["--no-deps", "--no-compile", "--ignore-installed", "--ignore-requires-python"]
    run_command(*pip, "install", *options, "-r", Path(__file__).with_name("kserve-requirements.txt"))


@pytest.mark.slow
def test_kserves_client_calls_a_server_started_with_kserves_arguments(tiny_root, tmp_path):
    service = yaml.safe_load(EXAMPLE.read_text())
    name, spec = service["metadata"]["name"], service["spec"]["explainer"]
    variables = build_environment(port=0, metrics_port=0, state=tmp_path / "state")
    variables |= {variable["name"]: variable["value"] for variable in spec["containers"][0]["env"]}
    shutil.copytree(tiny_root / "tiny", tmp_path / "root" / name)
    python = tmp_path / "venv/bin/python"
    with serve_in_process(tmp_path / "root", http_port=0) as predictor:
        command = [sys.executable, "-c", "from whyserve.cli import main; main()"]
        command += [f"--model_base_path={tmp_path / 'root' / name}", "--model_name", name]
        command += ["--predictor_host", predictor.url.removeprefix("http://")]
        command += ["--http_port", find_free_port(), "--workers", spec["containerConcurrency"]]
        with run_process(command, tmp_path / "log", env=variables) as process:
            install_kserve(tmp_path / "venv")
            server = ServerProcess(process, tmp_path / "log")
            result = json.loads(run_command(python, "-I", "-c", KSERVE_CLIENT, server.url, TEXT))
            assert len(server.get_worker_pids()) == 1
            host = {"Host": f"{name}-explainer.default.svc.cluster.local"}
            assert send_http_request(server.url, "/v1/models", headers=host).json() == {"models": [name]}
    shutil.rmtree(tmp_path / "venv")
    assert result["probes"] == [True] * 5
    for response, text in ((result["explain"], TEXT), (result["infer"], "")):
        assert np.allclose(response["predictions"], [tiny_model.compute_probabilities(2, text)], atol=1e-5)
    assert int(result["explain"]["explanations"][0]["model"]["version"]) == 2
    assert {flag.removeprefix("--") for flag in result["flags"]} - FLAGS.keys() == {"workers"}
    assert spec.keys() <= set(result["explainer_fields"])
