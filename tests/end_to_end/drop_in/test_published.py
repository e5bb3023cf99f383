"""TF-Serving's own test models and other people's classifiers, with its stubs and with curl."""

import base64
import json

import numpy as np
import pytest
import tensorflow as tf

from tests.support.servers import link_models, send_http_request, serve_in_process
from tests.support.tf_serving_callers import (
    EXPLANATIONS,
    build_request,
    connect_stubs,
    get_error_reasons,
    parse_explanations,
)
from tests.support.tools import require_program, run_command

TEXT = "the food was great and the staff very kind"


@pytest.fixture(scope="module")
def published(shared, tmp_path_factory):
    if not (shared / "tf-serving").is_dir():
        pytest.skip(f"TF-Serving's test models are not in {shared}")
    models = [
        path for directory in ("models", "tf-serving/models") for path in (shared / directory).glob("*/")
    ]
    root = link_models(tmp_path_factory.mktemp("published"), *models)
    with serve_in_process(root, http_port=0, max_warm_models=0, poll_seconds=3600) as server:
        yield server


def run_curl(server, path, *options):
    return json.loads(
        run_command(
            require_program("curl"), "-s", "--noproxy", "*", *options, f"{server.url}/v1/models/{path}"
        )
    )


@pytest.mark.parametrize("model", ["half_plus_two", "half_plus_two/versions/123", "half_plus_two_tf2"])
def test_the_tutorials_calls(published, model):
    response = run_curl(published, f"{model}:predict", "-d", '{"instances": [1.0, 2.0, 5.0]}', "-X", "POST")
    assert response == {"predictions": [2.5, 3.0, 4.5]}
    assert run_curl(published, model)["model_version_status"][0]["state"] == "AVAILABLE"
    with connect_stubs(published.address) as client:
        reply = client.Predict(build_request(model.partition("/")[0], {"x": [2.0]}), 5.0)
    assert reply.outputs["y"].float_val == [3.0]


@pytest.mark.parametrize("model", ["half_plus_two", "half_plus_two_tf2"])
@pytest.mark.parametrize(("verb", "expected"), [("classify", [[["", 7.0]]]), ("regress", [7.0])])
def test_examples_are_classified_and_regressed(published, model, verb, expected):
    body = {"signature_name": f"{verb}_x_to_y", "examples": [{"x": 10.0}]}
    assert run_curl(published, f"{model}:{verb}", "-d", json.dumps(body)) == {"results": expected}


def test_a_tfx_model_is_explained_from_plain_text(published):
    body = {"instances": ["WINNER! Claim your free prize now", "see you at lunch"]}
    explanations = run_curl(published, "spam_tfx:explain", "-d", json.dumps(body))["explanations"]
    assert [explanation["prediction"]["label"] for explanation in explanations] == ["spam", "ham"]


def test_metadata_matches_tf_serving_test_data(published, shared):
    expected = json.loads((shared / "tf-serving/half_plus_two.metadata.json").read_text())
    assert run_curl(published, "half_plus_two/versions/123/metadata") == expected


def build_inputs(model):
    """As its publisher's own program would send them."""
    if hasattr(model, "runner"):
        return model.runner.preprocessor.create_inputs(
            ["播放流行歌曲" if model.name.endswith("_zh") else TEXT]
        )
    ((alias, spec),) = model.signature.inputs.items()
    low, high = model.config.image.pixels or (0, 255)
    return {alias: np.random.default_rng(0).uniform(low, high, (1, *spec.shape[1:])).astype(spec.dtype)}


@pytest.mark.slow
def test_every_published_classifier_predicts_as_tensorflow_does_and_is_explained(published, shared):
    for name in sorted(path.name for path in (shared / "models").glob("*/")):
        model = published.app.registry.get_classifier(name)
        inputs, signature = build_inputs(model), model.signature
        with connect_stubs(published.address) as client:
            reply = client.Predict(build_request(name, inputs, [EXPLANATIONS], signature_name=signature.name))
        scores = tf.make_ndarray(reply.outputs[signature.output])
        np.testing.assert_allclose(scores, model.predict(inputs), atol=1e-6, err_msg=name)
        columns = {alias: to_json_value(value.tolist()) for alias, value in inputs.items()}
        body = {"signature_name": signature.name, "inputs": columns}
        response = send_http_request(published.url, f"/v1/models/{name}:explain", body).json()
        assert get_error_reasons(parse_explanations(reply)) == [None], (name, parse_explanations(reply))
        assert response["explanations"] == parse_explanations(reply), name


def to_json_value(value):
    if isinstance(value, list):
        return list(map(to_json_value, value))
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value
