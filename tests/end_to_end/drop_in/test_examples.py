"""Classify, Regress, MultiInference and tf.Example models, in process and passed through to TF-Serving."""

import base64
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from tests.support.example_models import (
    CLASSIFY,
    REGRESS,
    build_example,
    build_example_request,
    build_multi_request,
    write_example_calculator,
    write_example_text_model,
)
from tests.support.servers import send_http_request, serve_in_process
from tests.support.tf_serving import start_tf_serving
from tests.support.tf_serving_callers import (
    EXPLANATIONS,
    build_request,
    capture_rpc_error,
    connect_stubs,
    get_error_reasons,
    parse_explanations,
)

TWO_EXAMPLES = [{"x": 1.0}, {"x": 2.5}]
TEXTS = ["a good film", "hi", "good"]  # The bytes of "hi" are a tf.Example with one unknown field.


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    for version in (1, 2):
        write_example_calculator(root / f"calc/{version}", offset=version)
    write_example_text_model(root / "text")
    write_example_text_model(root / "text_regression", is_regression=True)
    settings = {"http_port": 0, "poll_seconds": 3600, "max_message_bytes": 1_000_000}
    with ExitStack() as stack:

        def start_server(**backend_settings):
            server = stack.enter_context(serve_in_process(root, **settings, **backend_settings))
            return SimpleNamespace(**vars(server), stub=stack.enter_context(connect_stubs(server.address)))

        models = {"calc": "model_version_policy { all {} }", "text": "", "text_regression": ""}
        tf_serving = stack.enter_context(start_tf_serving(root, models, tensor_content=True))
        yield {"local": start_server(), "relayed": start_server(tf_serving=tf_serving.address)}


@pytest.fixture(params=["local", "relayed"])
def server(servers, request):
    return servers[request.param]


@pytest.fixture
def local(servers):
    return servers["local"]


def post_json(server, path, body):
    return send_http_request(server.url, f"/v1/models/{path}", body)


def call_calculator(server, method, *arguments, **spec):
    return getattr(server.stub, method)(build_example_request(method, "calc", *arguments, **spec))


def read_classes(result):
    return [[[entry.label, entry.score] for entry in row.classes] for row in result.classifications]


def read_values(result):
    return [entry.value for entry in result.regressions]


def read_spec(response):
    return response.model_spec.name, response.model_spec.version.value, response.model_spec.signature_name


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("", [[["low", -1], ["high", 1]], [["low", -2.5], ["high", 2.5]]]),
        ("classes_only", [[["low", 0], ["high", 0]]] * 2),
        ("scores_only", [[["", -1], ["", 1]], [["", -2.5], ["", 2.5]]]),
        ("ignored_output", [[["", -1], ["", 1]], [["", -2.5], ["", 2.5]]]),
    ],
)
def test_classify_returns_labels_and_scores(server, signature, expected):
    response = call_calculator(server, "Classify", signature, TWO_EXAMPLES)
    assert read_classes(response.result) == expected
    assert read_spec(response) == ("calc", 2, signature or "serving_default")
    body = {"signature_name": signature, "examples": TWO_EXAMPLES}
    assert post_json(server, "calc:classify", body).json() == {"results": expected}


@pytest.mark.parametrize(
    ("signature", "version", "expected"),
    [("regress", 1, [2, 3.5]), ("regress", 2, [3, 4.5]), ("regress_column", 2, [1, 2.5])],
)
def test_regress_returns_one_value_per_example(server, signature, version, expected):
    response = call_calculator(server, "Regress", signature, TWO_EXAMPLES, version={"value": version})
    assert (read_values(response.result), read_spec(response)) == (expected, ("calc", version, signature))
    body = {"signature_name": signature, "examples": TWO_EXAMPLES}
    assert post_json(server, f"calc/versions/{version}:regress", body).json() == {"results": expected}


def test_context_supplies_the_features_that_an_example_lacks(server):
    examples, context = [{}, {"x": 1.0}], {"x": 7.0}
    assert read_values(call_calculator(server, "Regress", "regress", examples, context).result) == [9, 3]
    classes = read_classes(call_calculator(server, "Classify", "", examples, context).result)
    assert [row[1] for row in classes] == [["high", 7], ["high", 1]]
    body = {"signature_name": "regress", "examples": examples, "context": context}
    assert post_json(server, "calc:regress", body).json() == {"results": [9, 3]}


def test_multi_inference_returns_a_result_per_task(server):
    tasks = [("calc", "regress", REGRESS), ("calc", "", CLASSIFY), ("calc", "other_input", REGRESS)]
    results = server.stub.MultiInference(build_multi_request(tasks, [{"x": 4.0}])).results
    assert [read_values(result.regression_result) for result in results] == [[6], [], [8]]
    assert read_classes(results[1].classification_result) == [[["low", -4], ["high", 4]]]
    expected_specs = [("calc", 2, name) for name in ("regress", "serving_default", "other_input")]
    assert list(map(read_spec, results)) == expected_specs


@pytest.mark.parametrize(
    ("method", "signature", "message"),
    [
        ("Classify", "absent", "No signature was found with the name: absent"),
        ("Classify", "two_inputs", "Expected one input Tensor."),
        ("Classify", "three_outputs", "Expected one or two output Tensors, found 3"),
        ("Classify", "misnamed_input", "No classification inputs found in SignatureDef: "),
        ("Classify", "regress", 'to contain at least one of "classes" or "scores"'),
        ("Classify", "flat_scores", "Expected Tensor shape: [batch_size num_classes] but got [2]"),
        ("Classify", "double_scores", "Expected scores Tensor of DT_FLOAT. Got: DT_DOUBLE"),
        ("Classify", "float_classes", "Expected classes Tensor of DT_STRING. Got: DT_FLOAT"),
        ("Classify", "one_score_row", "Expected scores output batch size of 2. Got: 1"),
        ("Classify", "one_class_row", "Expected classes output batch size of 2. Got: 1"),
        ("Classify", "one_class", "should match in dim_size(1). Got 1 vs. 2"),
        ("Regress", "absent", "No signature was found with the name: absent"),
        ("Regress", "two_inputs", "Expected one input Tensor."),
        ("Regress", "", "Expected one output Tensor."),
        ("Regress", "misnamed_input", "No regression inputs found in SignatureDef: "),
        ("Regress", "scores_only", "No regression outputs found in SignatureDef: "),
        ("Regress", "float_input", "Expects arg[0] to be float but string is provided"),
        ("Regress", "regress_matrix", "either [batch_size] or [batch_size, 1] but got [2,2]"),
        ("Regress", "regress_scalar", "either [batch_size] or [batch_size, 1] but got []"),
        ("Regress", "regress_one_row", "Input batch size did not match output batch size: 2 vs. 1"),
        ("Regress", "regress_double", "Expected output Tensor of DT_FLOAT.  Got: DT_DOUBLE"),
    ],
)
def test_unsuitable_signature_is_rejected(local, method, signature, message):
    code, details = capture_rpc_error(call_calculator, local, method, signature, TWO_EXAMPLES)
    assert code == "INVALID_ARGUMENT" and message in details


@pytest.mark.parametrize(("method", "signature"), [("Classify", ""), ("Regress", "regress")])
def test_missing_examples_features_and_models_are_rejected(server, method, signature):
    rpc = getattr(server.stub, method)
    requests = [build_example_request(method, "calc", signature, [], context) for context in (None, {"x": 1})]
    for request in (*requests, type(requests[0])(model_spec=requests[0].model_spec)):
        assert capture_rpc_error(rpc, request) == ("INVALID_ARGUMENT", "Input is empty.")
    assert capture_rpc_error(rpc, type(requests[0])()) == ("INVALID_ARGUMENT", "Missing ModelSpec")
    body, verb = {"signature_name": signature, "examples": [{"y": 1.0}]}, method.lower()
    response = post_json(server, f"calc:{verb}", body)
    assert response.status == 400 and "Feature: x (data type: float) is required" in response.json()["error"]
    assert post_json(server, f"absent:{verb}", body).status == 404


@pytest.mark.parametrize(
    ("tasks", "expected_code", "message"),
    [
        ([], "INVALID_ARGUMENT", "Missing ModelSpec"),
        ([("absent", "", CLASSIFY)], "NOT_FOUND", "Latest(absent)"),
        ([("calc", "", CLASSIFY)], "INVALID_ARGUMENT", "Input is empty"),
        ([("calc", "absent", CLASSIFY)], "INVALID_ARGUMENT", "signature not found in model graph: absent"),
        ([("calc", "", CLASSIFY), ("", "regress", REGRESS)], "INVALID_ARGUMENT", "an empty model name"),
        ([("calc", "", CLASSIFY), ("text", "", CLASSIFY)], "INVALID_ARGUMENT", "the same model name"),
        ([("calc", "regress", REGRESS)] * 2, "INVALID_ARGUMENT", "evaluation of signature: regress"),
        ([("calc", "", "tensorflow/serving/predict")], "UNIMPLEMENTED", "Unsupported signature method_name"),
    ],
)
def test_invalid_multi_inference_is_rejected(local, tasks, expected_code, message):
    code, details = capture_rpc_error(local.stub.MultiInference, build_multi_request(tasks, []))
    assert code == expected_code and message in details


@pytest.mark.parametrize(
    ("method", "signature", "context"),
    [("Regress", "regress_constant", {"text": "a" * 100_000}), ("Classify", "many_classes", {"x": 1.0})],
)
def test_expansion_of_the_context_and_of_the_results_is_limited(local, method, signature, context):
    call_calculator(local, method, signature, [{}] * 2, context)
    code, details = capture_rpc_error(call_calculator, local, method, signature, [{}] * 100, context)
    assert code == "RESOURCE_EXHAUSTED" and "`max_message_bytes` is 1,000,000" in details


def test_a_label_that_is_not_utf8_is_escaped(local):
    response = call_calculator(local, "Classify", "binary_label", [{"x": 1.0}])
    assert read_classes(response.result) == [[["\\xff", 0]]]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("é", {"bytes_list": {"value": ["é".encode()]}}),
        (["a", {"b64": "/wA="}], {"bytes_list": {"value": [b"a", b"\xff\0"]}}),
        (20, {"int64_list": {"value": [20]}}),
        ([-(2**63), True, False], {"int64_list": {"value": [-(2**63), 1, 0]}}),
        (0.1, {"float_list": {"value": [0.1]}}),
        ([np.nan, -np.inf, 1e39], {"float_list": {"value": [np.nan, -np.inf, np.inf]}}),
        ([], {}),
    ],
)
def test_json_value_becomes_a_feature(local, value, expected):
    for body in ({"examples": [{"name": value}]}, {"examples": [{}], "context": {"name": value}}):
        response = post_json(local, "calc:classify", body | {"signature_name": "echo"})
        (((label, _),),) = response.json()["results"]
        expected_example = tf.train.Example(features={"feature": {"name": expected}})
        assert base64.urlsafe_b64decode(label) == expected_example.SerializeToString()


@pytest.mark.parametrize("verb", ["classify", "regress"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"signature_name": ["a"], "examples": [{}]}, "'signature_name' key must be a string"),
        ({"signature_name": "\ud800", "examples": [{}]}, "surrogate"),
        ({"instances": [1]}, "'examples' is expected and was not found"),
        ({"context": [{}]}, "Example must be JSON object but got JSON Array"),
        ({"examples": {}}, "to be an list/array"),
        ({"examples": []}, "is an empty array"),
        ({"examples": [[{}]]}, "Example must be JSON object"),
        ({"examples": [{"\ud800": 1}]}, "surrogate"),
        ({"examples": [{"x": [1, None]}]}, "x has element with unexpected JSON type: Null"),
        ({"examples": [{"x": [1, {"y": 1}]}]}, "x has element with unexpected JSON type: Object"),
        ({"examples": [{"x": [[1], 1]}]}, "x has element with unexpected JSON type: Array"),
        ({"examples": [{"x": [1, 1.0]}]}, "feature: x expecting type: int64"),
        ({"examples": [{"x": [1.0, 1]}]}, "feature: x expecting type: float"),
        ({"examples": [{"x": ["a", 1]}]}, "feature: x expecting type: bytes"),
        ({"examples": [{"x": 2**63}]}, "Only int64_t is supported"),
    ],
)
def test_invalid_json_examples_are_rejected(local, verb, body, message):
    response = post_json(local, f"calc:{verb}", body)
    assert (response.status, response.reason) == (400, "BAD_JSON") and message in response.json()["error"]


def test_results_use_tf_servings_number_format(local):
    body = {"signature_name": "regress_column", "examples": [{"x": x} for x in (0.2, 9e6, np.nan, -np.inf)]}
    assert post_json(local, "calc:regress", body).content == b'{"results":[0.2,9e+06,NaN,-Infinity]}'
    response = post_json(local, "calc:classify", {"examples": [{"x": 0.2}]})
    assert response.content == b'{"results":[[["low",-0.2],["high",0.2]]]}'


def get_prediction_counts(server, name):
    server.app.predictions.drift_recorder.flush_pending()
    get_value = server.app.metrics.registry.get_sample_value
    labels = [{"model": name, "class": label} for label in ("negative", "positive")]
    return np.array([get_value("whyserve_predictions_total", series) or 0 for series in labels])


@pytest.mark.parametrize(
    ("name", "method", "method_name"),
    [("text", "Classify", CLASSIFY), ("text_regression", "Regress", REGRESS)],
)
def test_every_call_counts_in_the_drift_metrics(server, name, method, method_name):
    examples = [{"text": text} for text in TEXTS]
    server.app.registry.get_classifier(name)
    initial_counts = get_prediction_counts(server, name)
    getattr(server.stub, method)(build_example_request(method, name, "", examples))
    server.stub.MultiInference(build_multi_request([(name, "", method_name)], examples))
    assert post_json(server, f"{name}:{method.lower()}", {"examples": examples}).status == 200
    assert (get_prediction_counts(server, name) - initial_counts).tolist() == [3, 6]


def test_explain_takes_plain_text_and_serialized_examples_alike(server):
    serialized = [build_example(text=text).SerializeToString() for text in TEXTS]
    encoded = [{"b64": base64.b64encode(example).decode()} for example in serialized]
    expected = post_json(server, "text:explain", {"instances": encoded}).json()
    assert get_error_reasons(expected["explanations"]) == [None] * 3
    assert np.argmax(expected["predictions"], axis=1).tolist() == [1, 0, 1]
    for rows in (TEXTS, [example.decode() for example in serialized]):
        assert post_json(server, "text:explain", {"instances": rows}).json() == expected


def test_predict_does_not_wrap_plain_text(server):
    assert post_json(server, "text:predict", {"instances": ["a good film"]}).status == 400


def encode_tensor_content(strings):
    return TensorProto.FromString(tf.io.serialize_tensor(strings).numpy())


def test_strings_in_tensor_content_are_predicted_and_explained(local):
    request = build_request("text", {}, [EXPLANATIONS])
    examples = [build_example(text=text).SerializeToString() for text in ("good " * 40, "bad")]
    request.inputs["inputs"].CopyFrom(encode_tensor_content(examples))
    reply = local.stub.Predict(request)
    assert tf.make_ndarray(reply.outputs["scores"]).argmax(axis=1).tolist() == [1, 0]
    assert get_error_reasons(parse_explanations(reply)) == [None, None]


@pytest.mark.parametrize("strings", [b"scalar\0", [b"", b""], [[b"\xff" * 200], [b"a\0"]]])
def test_strings_in_tensor_content_keep_their_shape_and_bytes(stub, strings):
    request = build_request("calc", {}, signature_name="string")
    request.inputs["x"].CopyFrom(encode_tensor_content(strings))
    assert tf.make_ndarray(stub.Predict(request).outputs["y"]).tolist() == strings


@pytest.mark.parametrize(
    ("size", "content", "expected_code"),
    [
        (1, b"\x05ab", "INVALID_ARGUMENT"),
        (3, b"\x01a", "INVALID_ARGUMENT"),
        (2**40, b"\0", "RESOURCE_EXHAUSTED"),
    ],
)
def test_malformed_string_content_is_rejected(stub, size, content, expected_code):
    request = build_request("calc", {}, signature_name="string")
    tensor = TensorProto(dtype="DT_STRING", tensor_shape={"dim": [{"size": size}]}, tensor_content=content)
    request.inputs["x"].CopyFrom(tensor)
    assert capture_rpc_error(stub.Predict, request)[0] == expected_code


def test_string_outputs_in_tensor_content_are_relayed_over_rest(servers):
    example = base64.b64encode(build_example(x=1.0).SerializeToString()).decode()
    body = {"signature_name": "classes_only", "instances": [{"b64": example}]}
    assert post_json(servers["relayed"], "calc:predict", body).json() == {"predictions": [["low", "high"]]}
