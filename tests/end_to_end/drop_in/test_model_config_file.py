"""A server that is configured by TF-Serving's model config file."""

import pytest

import whyserve
from tests.support import tiny_model
from tests.support.example_models import build_example_request, write_example_calculator
from tests.support.servers import send_http_request, serve_in_process
from tests.support.tf_serving_callers import (
    build_request,
    capture_rpc_error,
    connect_stubs,
    encode_tiny_texts,
)

TEXT = "good fun"
CONFIG = """model_config_list {
  config {
    name: "reviews" base_path: "%s" model_platform: "tensorflow"
    model_version_policy { all {} } version_labels { key: "stable" value: 1 }
  }
  config { name: "newest" base_path: "%s" model_platform: "tensorflow" }
  config { name: "examples" base_path: "%s" version_labels { key: "stable" value: 5 } }
  config { name: "squares" base_path: "%s" version_labels { key: "stable" value: 1 } }
}"""


@pytest.fixture(scope="module")
def server(drop_in_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("configured")
    write_example_calculator(directory / "calculator/5", 1)
    base_paths = (
        drop_in_root / "tiny",
        drop_in_root / "tiny",
        directory / "calculator",
        drop_in_root / "image",
    )
    (file := directory / "models.config").write_text(CONFIG % base_paths)
    with serve_in_process(
        "", model_config_file=str(file), http_port=0, poll_seconds=3600, job_nice=0
    ) as server:
        yield server


def test_labels_resolve_in_tf_serving_rpcs(server):
    inputs = {"ids": encode_tiny_texts(TEXT)}
    with connect_stubs(server.address) as stub:
        assert (
            stub.Predict(build_request("reviews", inputs, version_label="stable")).model_spec.version.value
            == 1
        )
        assert stub.Predict(build_request("reviews", inputs)).model_spec.version.value == 2
        request = build_example_request(
            "Regress", "examples", "regress", [{"x": 1.0}], version_label="stable"
        )
        assert stub.Regress(request).model_spec.version.value == 5
        assert capture_rpc_error(stub.Predict, build_request("reviews", inputs, version_label="other")) == (
            "INVALID_ARGUMENT",
            "Unrecognized servable version label: other",
        )
        assert capture_rpc_error(stub.Predict, build_request("newest", inputs, version=1)) == (
            "NOT_FOUND",
            "Servable not found for request: Specific(newest, 1)",
        )


@pytest.mark.parametrize(
    ("verb", "instance"), [("predict", encode_tiny_texts(TEXT)[0].tolist()), ("explain", TEXT)]
)
def test_labels_resolve_in_rest_routes(server, verb, instance):
    path = f"/v1/models/reviews/labels/stable:{verb}"
    (scores,) = send_http_request(server.url, path, {"instances": [instance]}).json()["predictions"]
    assert scores == pytest.approx(tiny_model.compute_probabilities(1, TEXT), abs=1e-4)


def test_the_status_lists_the_versions_of_the_policy(server):
    for name, expected in (("reviews", ["2", "1"]), ("newest", ["2"])):
        statuses = send_http_request(server.url, f"/v1/models/{name}").json()["model_version_status"]
        assert [status["version"] for status in statuses if status["state"] == "AVAILABLE"] == expected


def test_labels_resolve_in_explanations(server):
    with whyserve.Client(server.address) as client:
        assert tiny_model.is_prediction_of(1, TEXT, client.explain_text("reviews", TEXT, version="stable"))
        with pytest.raises(whyserve.InvalidArgument, match="Its labels: stable"):
            client.explain_text("reviews", TEXT, version="other")


@pytest.mark.slow
def test_a_job_finds_a_configured_model_by_label(server):
    with whyserve.Client(server.address) as client:
        audit = client.audit("squares", tiny_model.generate_images(200), version="stable")
    assert (audit.model.name, audit.model.version) == ("squares", 1)
