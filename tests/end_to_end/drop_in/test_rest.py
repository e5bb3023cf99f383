"""TF-Serving's REST API, rule by rule."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.support.servers import send_http_request

ONE = {"instances": [1.0]}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/models/calc:predict", 3),
        ("/v1/models/calc/versions/1:predict", 2),
        ("/v1/models/calc/versions/0001:predict", 2),
        ("/V1/MODELS/calc/Versions/1:predict", 2),
        ("/v1/models/a%20b:predict", 2),
        ("/v1/models/%63alc:predict", 3),
    ],
)
def test_a_path_names_a_model_and_its_version(call, path, expected):
    response = call(path, ONE)
    assert (response.json(), response.headers["Content-Type"]) == (
        {"predictions": [expected]},
        "application/json",
    )


@pytest.mark.parametrize(
    ("method", "path", "status", "message"),
    [
        ("POST", "/v1/models/Calc:predict", 404, "Servable not found for request: Latest(Calc)"),
        (
            "POST",
            "/v1/models/calc/versions/3:predict",
            404,
            "Servable not found for request: Specific(calc, 3)",
        ),
        ("POST", "/v1/models/..%2Fcalc:predict", 404, "Latest(../calc)"),
        ("POST", "/v1/models/calc/labels/a%20b:predict", 400, "Unrecognized servable version label: a b"),
        ("POST", f"/v1/models/calc/versions/{2**63}:predict", 400, "Failed to convert version"),
        ("POST", "/v1/models/calc/versions/-1:predict", 400, "Malformed request"),
        ("POST", "/v1/models/calc/versions/1/labels/a:predict", 400, "Malformed request"),
        ("POST", "/v1/models/a/b:predict", 400, "Malformed request"),
        ("POST", "/v1/models/a:b:predict", 400, "Malformed request"),
        ("POST", "/v1/models/calc:PREDICT", 400, "Malformed request"),
        ("POST", "/v1/models/calc:predict?x=1", 400, "Malformed request"),
        ("POST", "/v1/models/calc", 400, "Malformed request"),
        ("POST", "/v1/models/calc:classify", 400, "'examples' is expected"),
        ("POST", "/v1/models/calc:regress", 400, "'examples' is expected"),
        ("POST", "/v1/models/none:explain", 404, "Latest(none)"),
        ("OPTIONS", "/v1/models/calc:predict", 400, "Malformed request"),
        ("GET", "/v1/models/calc:predict", 400, "Malformed request: GET /v1/models/calc:predict"),
        ("GET", "/v1/models", 400, "Malformed request"),
        ("GET", "/v1/other", 400, "Malformed request"),
        ("GET", "/v1/models/calc/METADATA", 400, "Malformed request"),
        ("GET", "/v1/models/calc?x=1", 404, "Could not find any versions of model calc?x=1"),
        ("GET", "/v1/models/calc/versions/3", 404, "Could not find version 3 of model calc"),
        ("GET", "/v1/models/none/metadata", 404, "Latest(none)"),
        ("GET", "/v1/models/calc/labels/stable/metadata", 400, "version label: stable"),
        ("GET", "/monitoring/prometheus/metrics", 404, "No route matches"),
    ],
)
def test_an_error_is_one_string_with_tf_servings_status(call, method, path, status, message):
    response = call(path, ONE if method == "POST" else None, method=method)
    assert (response.status, list(response.json())) == (status, ["error"])
    assert message in response.json()["error"]
    assert "Access-Control-Allow-Origin" not in response.headers


def test_the_reason_is_in_a_header(call):
    paths = ("/v1/x", "/x", "/v1/models/none")
    assert [call(path).reason for path in paths] == ["BAD_PATH", "UNKNOWN_PATH", "TF_SERVING_ERROR"]


def test_status(rest):
    ok = {"error_code": "OK", "error_message": ""}
    first, second = ({"version": version, "state": "AVAILABLE", "status": ok} for version in "12")
    assert rest("calc/versions/1").json() == {"model_version_status": [first]}
    assert rest("calc").json() == rest("calc/labels/any").json() == {"model_version_status": [second, first]}


def test_metadata_has_proto_names_and_default_values(rest):
    metadata = rest("calc/versions/1/metadata").json()
    assert metadata["model_spec"] == {"name": "calc", "signature_name": "", "version": "1"}
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert (signature["method_name"], signature["defaults"]) == ("tensorflow/serving/predict", {})
    assert signature["inputs"]["x"]["tensor_shape"] == {
        "dim": [{"size": "-1", "name": ""}, {"size": "1", "name": ""}],
        "unknown_rank": False,
    }


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (gzip.compress(json.dumps(ONE).encode()), {"Content-Encoding": "gzip"}),
        (ONE, {"Content-Type": "text/plain"}),
        (ONE, {"Expect": "100-continue"}),
        ([b'{"instances"', b": [1.0]}"], {}),
        ('\n {"instances": [1], "other": {"keys": null}, "signature_name": ""} and then more', {}),
        ('\ufeff{"instances": [1]}', {}),
    ],
)
def test_a_body_as_clients_send_it(rest, body, headers):
    chunked = iter(body) if isinstance(body, list) else body
    assert rest("calc:predict", chunked, headers).json() == {"predictions": [3]}


# (signature, body content, exact response content).
VALID_BODIES = [
    ("", '"instances": [[1], [2]]', '"predictions":[[3.0],[4.0]]'),
    ("", '"instances": [[[1, 2]]]', '"predictions":[[[3.0,4.0]]]'),
    ("", '"instances": [{"x": [1]}, {"x": [2]}]', '"predictions":[[3.0],[4.0]]'),
    ("", '"instances": [[], []]', '"predictions":[[],[]]'),
    ("two", '"instances": [{"a": 1, "b": [2, 3]}]', '"predictions":[{"a2":2.0,"b2":[4.0,6.0]}]'),
    ("", '"inputs": [[1], [2]]', '"outputs":[[3.0],[4.0]]'),
    ("", '"inputs": 1', '"outputs":3.0'),
    ("", '"inputs": []', '"outputs":[]'),
    ("", '"inputs": {"x": [1], "extra": "ignored"}', '"outputs":[3.0]'),
    ("two", '"inputs": {"a": [1], "b": [2, 3]}', '"outputs":{"a2":[2.0],"b2":[4.0,6.0]}'),
    ("total", '"inputs": [1, 2]', '"outputs":3.0'),
    ("int8", '"inputs": [-128, 127]', '"outputs":[-128,127]'),
    ("int16", '"inputs": [-32768]', '"outputs":[-32768]'),
    ("int32", '"inputs": [2147483647]', '"outputs":[2147483647]'),
    ("int64", '"inputs": [-9223372036854775807]', '"outputs":[-9223372036854775807]'),
    ("uint8", '"inputs": [255]', '"outputs":[255]'),
    ("uint32", '"inputs": [4294967295]', '"outputs":[4294967295]'),
    ("uint64", '"inputs": [18446744073709551615, 1]', '"outputs":[18446744073709551615,1]'),
    ("bool", '"inputs": [true, false]', '"outputs":[true,false]'),
    ("string", r'"instances": ["é\"\n\u0000", {"b64": "YWI="}]', r'"predictions":["é\"\n\u0000","ab"]'),
    ("string", '"inputs": {"b64": "YW\\nI"}', '"outputs":"ab"'),
    ("bytes", '"inputs": {"b64": "YQA="}', '"outputs":{"b64":"YQA="}'),
    ("bytes", '"instances": [{"b64": "/wA="}, "ab"]', '"predictions":[{"b64":"/wA="},{"b64":"YWI="}]'),
    ("float32", '"inputs": [NaN, Infinity, -Infinity]', '"outputs":[NaN,Infinity,-Infinity]'),
    ("float32", '"inputs": [0.2, 5, 9e6, 3e-5, -0.0]', '"outputs":[0.2,5.0,9e+06,3e-05,-0.0]'),
    ("float32", '"inputs": [0.1234567, 1234567]', '"outputs":[0.123456702,1234567.0]'),
    ("float64", '"inputs": [0.2, 0.1234567]', '"outputs":[0.2,0.1234567]'),
    ("float64", '"inputs": [0.7000001]', '"outputs":[0.70000010000000001]'),
]
INVALID_BODIES = [
    ("", '"other": 1', "Missing 'inputs' or 'instances' key"),
    ("", '"instances": [1], "inputs": [1]', "only one of"),
    ("", '"instances": []', "at least one value"),
    ("", '"instances": 1', "to be a list"),
    ("", '"instances": [[1], [1, 2]]', "ragged"),
    ("", '"instances": [[1], 1]', "ragged"),
    ("", '"instances": [{"x": [1]}, {"x": [1, 2]}]', "ragged"),
    ("", '"instances": [{"x": 1}, 1]', "Expecting object but got list at item 1"),
    ("", '"instances": [1, {"x": 1}]', "Expecting value/list but got object at item 1"),
    ("", '"instances": [{"x": 1, "extra": 1}]', "keys ['x']"),
    ("", '"instances": [null]', "not of expected type: float"),
    ("", '"instances": [true]', "not of expected type: float"),
    ("", '"inputs": ["1"]', "not of expected type: float"),
    ("", f'"inputs": [{10**400}]', "out of range"),
    ("", f'"inputs": {"[" * 40}1{"]" * 40}', "nested more than"),
    ("two", '"instances": [1]', "name the inputs ['a', 'b']"),
    ("two", '"instances": [{"a": 1}]', "keys ['a', 'b']"),
    ("two", '"inputs": [1]', "name the inputs"),
    ("two", '"inputs": {"a": 1}', "Missing named input: b"),
    ("total", '"instances": [1, 2]', "is a scalar"),
    ("sizes", '"instances": [1, 2]', "first dimension"),
    ("square", '"instances": [[1, 2]]', "Matrix size-incompatible"),
    ("none", '"instances": [1]', 'Serving signature name: "none" not found'),
    (1, '"instances": [1]', "must be a string"),
    ("int32", '"inputs": [1.0]', "not of expected type: int32"),
    ("int32", '"inputs": [2147483648]', "out of range"),
    ("uint8", '"inputs": [-1]', "out of range"),
    ("bool", '"inputs": [1]', "not of expected type: bool"),
    ("float16", '"inputs": [1]', "is half"),
    ("uint16", '"inputs": [1]', "is uint16"),
    ("string", '"inputs": [1]', "not of expected type: string"),
    ("string", '"inputs": [{"b64": "YQ==", "more": 1}]', "not formatted correctly for base64"),
    ("string", '"inputs": [{"b64": "a-b_"}]', "Unable to base64 decode"),
    ("string", r'"inputs": ["\ud800"]', "surrogate"),
]


def build_body(signature, content):
    return f'{{"signature_name": {json.dumps(signature)}, {content}}}'


@pytest.mark.parametrize(("signature", "content", "expected"), VALID_BODIES)
def test_valid_body_returns_exact_bytes(rest, signature, content, expected):
    assert rest("calc:predict", build_body(signature, content)).content.decode() == f"{{{expected}}}"


@pytest.mark.parametrize(("signature", "content", "message"), INVALID_BODIES)
def test_invalid_body_is_rejected(rest, signature, content, message):
    response = rest("calc:predict", build_body(signature, content))
    assert response.status == 400 and message in response.json()["error"]


@pytest.mark.parametrize(
    "text", [b"", b"{", b"[1]", b'{"instances": ["\xff"]}', b'{"a": ' + b"9" * 5000 + b"}"]
)
@pytest.mark.parametrize("verb", ["predict", "explain"])
def test_what_is_no_json_object(rest, verb, text):
    response = rest(f"calc:{verb}", text)
    assert (response.status, response.reason) == (400, "BAD_JSON")


@settings(max_examples=60)
@given(arrays(st.sampled_from(["float32", "float64", "int64", "bool"]), array_shapes(min_dims=0, max_dims=4)))
def test_any_tensor_comes_back_as_it_was(drop_in, array):
    sent = {"signature_name": array.dtype.name, "inputs": array.tolist()}
    outputs = send_http_request(drop_in.url, "/v1/models/calc:predict", sent).json()["outputs"]
    np.testing.assert_array_equal(np.array(outputs, array.dtype), array, strict=True)
