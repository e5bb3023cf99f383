"""TF-Serving's own stubs against a whyserve that has no TF-Serving behind it."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    predict_pb2,
)

import whyserve
from tests.support import tiny_model
from tests.support.servers import serve_in_process
from tests.support.tf_serving_callers import (
    ECHOED,
    build_request,
    capture_rpc_error,
    connect_stubs,
    encode_tiny_texts,
)

Metadata, Status = get_model_metadata_pb2.GetModelMetadataRequest, get_model_status_pb2.GetModelStatusRequest
State = get_model_status_pb2.ModelVersionStatus
X = {"x": [1.0]}


def make_float_tensor(shape, *values):
    return TensorProto(dtype="DT_FLOAT", tensor_shape={"dim": [{"size": n} for n in shape]}, float_val=values)


@pytest.mark.parametrize(
    ("sent", "version", "outputs"),
    [
        (build_request("calc", {"x": [1.0, 2.0]}), 2, {"y": [3, 4]}),
        (build_request("calc", X, version=1), 1, {"y": [2]}),
        (build_request("calc", {"x": make_float_tensor([3], 1, 2)}), 2, {"y": [3, 4, 4]}),
        (build_request("calc", {"a": 1.0, "b": 2.0}, signature_name="two"), 2, {"a2": [2], "b2": [4]}),
        (build_request("calc", {"a": 1.0, "b": 2.0}, ["b2"], signature_name="two"), 2, {"b2": [4]}),
        (build_request("calc", {"a": 1.0}, signature_name="defaults"), 2, {"sum": [11]}),
        (build_request("calc", {"a": 1.0, "b": 2.0}, signature_name="defaults"), 2, {"sum": [3]}),
    ],
)
def test_predict_gives_typed_lists_and_the_resolved_version(stub, sent, version, outputs):
    reply = stub.Predict(sent)
    assert {alias: list(tensor.float_val) for alias, tensor in reply.outputs.items()} == outputs
    spec, signature = reply.model_spec, sent.model_spec.signature_name or "serving_default"
    assert (spec.name, spec.version.value, spec.signature_name) == ("calc", version, signature)


@pytest.mark.parametrize("dtype", ECHOED)
def test_every_type_comes_back(stub, dtype):
    array = np.array([[b"\xff\0", b""]], object) if dtype == "string" else np.array([[0, 3]]).astype(dtype)
    tensor = stub.Predict(build_request("calc", {"x": array}, signature_name=dtype)).outputs["y"]
    assert not tensor.tensor_content
    np.testing.assert_array_equal(tf.make_ndarray(tensor), array, strict=True)


def test_messages_may_be_larger_than_grpcs_default(stub):
    reply = stub.Predict(build_request("calc", {"x": np.zeros(1_200_000, np.float32)}))
    assert reply.ByteSize() > 4 << 20
    assert (
        capture_rpc_error(stub.Predict, build_request("calc", {"x": np.zeros(2_100_000, "f4")}))[0]
        == "RESOURCE_EXHAUSTED"
    )


@pytest.mark.parametrize(
    ("sent", "code", "message"),
    [
        (predict_pb2.PredictRequest(), "INVALID_ARGUMENT", "Missing ModelSpec"),
        (build_request("", X), "INVALID_ARGUMENT", "ModelSpec has no name specified."),
        (
            build_request("none", X, version_label="L"),
            "INVALID_ARGUMENT",
            "Unrecognized servable version label: L",
        ),
        (build_request("none", X), "NOT_FOUND", "Servable not found for request: Latest(none)"),
        (
            build_request("calc", X, version=0),
            "NOT_FOUND",
            "Servable not found for request: Specific(calc, 0)",
        ),
        (
            build_request("calc", X, signature_name="S"),
            "FAILED_PRECONDITION",
            'Serving signature key "S" not found.',
        ),
        (
            build_request("calc", X | {"b": 1.0}),
            "INVALID_ARGUMENT",
            "input size does not match signature: 2!=1 len({b,x}) != len({x}). Sent extra: {b}. "
            "Missing but required: {}.",
        ),
        (build_request("calc", {}), "INVALID_ARGUMENT", "input size does not match signature: 0!=1"),
        (build_request("calc", {"z": 1.0}), "INVALID_ARGUMENT", "Signature input alias: x(feed name: "),
        (
            build_request("calc", {"b": 1.0}, signature_name="defaults"),
            "INVALID_ARGUMENT",
            "Signature input alias: a(",
        ),
        (
            build_request("calc", {"a": 1.0, "z": 1.0}, signature_name="defaults"),
            "INVALID_ARGUMENT",
            "Input tensor",
        ),
        (build_request("calc", {"x": TensorProto()}), "INVALID_ARGUMENT", "tensor parsing error: x"),
        (
            build_request("calc", {"x": make_float_tensor([-1], 1)}),
            "INVALID_ARGUMENT",
            "tensor parsing error: x",
        ),
        (
            build_request("calc", {"x": make_float_tensor([10**6] * 2, 1)}),
            "RESOURCE_EXHAUSTED",
            "Expanded to its shape",
        ),
        (
            build_request("calc", X, ["z"]),
            "INVALID_ARGUMENT",
            "output tensor alias not found in signature: z Outputs",
        ),
        (build_request("calc", X, ["y", "y"]), "INVALID_ARGUMENT", "duplicate output tensor alias: y"),
        (
            build_request("calc", {"x": np.ones(1)}),
            "INVALID_ARGUMENT",
            "Expects arg[0] to be float but double is",
        ),
        (
            build_request("calc", {"a": [[1.0, 2.0]]}, signature_name="square"),
            "INVALID_ARGUMENT",
            "Matrix size-inc",
        ),
    ],
)
def test_predict_errors_match_tf_serving(stub, sent, code, message):
    actual_code, details = capture_rpc_error(stub.Predict, sent)
    assert (actual_code, details[: len(message)]) == (code, message)


def test_an_error_is_truncated_at_1024_bytes(stub):
    _, details = capture_rpc_error(stub.Predict, build_request("x" * 50_000, X))
    assert details[1023:] == "x...TRUNCATED"


def test_metadata(stub):
    reply = stub.GetModelMetadata(
        Metadata(model_spec={"name": "sentiment"}, metadata_field=["signature_def"])
    )
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures) and reply.model_spec.version.value == 1
    assert {"serving_default", "__saved_model_init_op"} <= set(signatures.signature_def)
    for name, fields, code in [
        ("calc", [], "INVALID_ARGUMENT"),
        ("calc", ["signature_def", "other"], "INVALID_ARGUMENT"),
        ("none", ["signature_def"], "NOT_FOUND"),
    ]:
        assert (
            capture_rpc_error(
                stub.GetModelMetadata, Metadata(model_spec={"name": name}, metadata_field=fields)
            )[0]
            == code
        )


def test_config_reload_is_not_served(stub):
    request = model_management_pb2.ReloadConfigRequest()
    assert capture_rpc_error(stub.HandleReloadConfigRequest, request)[0] == "UNIMPLEMENTED"


@pytest.mark.parametrize(("name", "version"), [("no_toml", 1), ("bad_toml", 2)])
def test_config_errors_do_not_affect_predictions(stub, name, version):
    reply = stub.Predict(build_request(name, {"ids": encode_tiny_texts("good film")}))
    assert reply.model_spec.version.value == version
    expected = tiny_model.compute_probabilities(version, "good film")
    assert list(reply.outputs["scores"].float_val) == pytest.approx(expected, abs=1e-5)


def test_explain_text_uses_the_newest_explainable_version(drop_in):
    with whyserve.Client(drop_in.address) as client:
        assert client.explain_text("bad_toml", "good film").model.version == 1


def test_predictions_are_counted_for_drift_once(drop_in, stub, rest):
    def get_prediction_count():
        drop_in.app.predictions.drift_recorder.flush_pending()  # As at each poll.
        return (
            drop_in.app.metrics.registry.get_sample_value("whyserve_confidence_count", {"model": "tiny"}) or 0
        )

    before, ids = get_prediction_count(), encode_tiny_texts("good film", "bad plot")
    stub.Predict(build_request("tiny", {"ids": ids}))
    stub.Predict(build_request("tiny", {"ids": ids}, ["whyserve/explanations"]))
    for verb, rows in ("predict", ids), ("explain", ids), ("explain", ids[:1]):
        rest(f"tiny:{verb}", {"instances": rows.tolist()})
    assert get_prediction_count() == before + 9


def test_predict_only_versions_are_loaded_and_unloaded(drop_in_root, tmp_path):
    def get_states():
        listed = client.GetModelStatus(Status(model_spec={"name": "m"})).model_version_status
        return [(status.version, status.state, bool(status.status.error_message)) for status in listed]

    def predict_value(**spec):
        return client.Predict(build_request("m", X, **spec)).outputs["y"].float_val[0]

    def poll_twice():
        for _ in range(2):
            server.app.poller.poll_root()

    shutil.copytree(drop_in_root / "calc/1", tmp_path / "m/1")
    with serve_in_process(tmp_path, poll_seconds=3600) as server, connect_stubs(server.address) as client:
        shutil.copytree(drop_in_root / "calc/2", tmp_path / "m/2")
        (tmp_path / "m/3").mkdir()
        poll_twice()
        assert (predict_value(), predict_value(version=1)) == (3, 2)
        assert get_states() == [
            (3, State.END, True),
            (2, State.AVAILABLE, False),
            (1, State.AVAILABLE, False),
        ]
        assert capture_rpc_error(predict_value, version=3)[0] == "NOT_FOUND"
        shutil.rmtree(tmp_path / "m/2")
        poll_twice()
        assert predict_value() == 2
        shutil.rmtree(tmp_path / "m")
        poll_twice()
        assert capture_rpc_error(predict_value)[0] == capture_rpc_error(get_states)[0] == "NOT_FOUND"
