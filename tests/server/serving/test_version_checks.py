"""What a version must pass before it replaces a working one: the probe and its warm-up file."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow_serving.apis import get_model_status_pb2, prediction_log_pb2

from tests.support import tiny_model
from tests.support.example_models import build_example_request, build_multi_request, write_example_calculator
from tests.support.servers import serve_in_process
from tests.support.tf_serving_callers import build_request, connect_stubs, encode_tiny_texts
from whyserve_server.graph import servable
from whyserve_server.serving.warm_up import WARM_UP_FILE

v1 = tf.compat.v1
State = get_model_status_pb2.ModelVersionStatus
MODULE = """module { func.func public @main(%x: tensor<1x1xf32>) -> tensor<1x1xf32> {
  return %x : tensor<1x1xf32> } }"""
REGRESS = "tensorflow/serving/regress"


def write_version(directory, function):
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [1, 1])
        y = function(x)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(directory), {"x": x}, {"y": y, "x": tf.identity(x)})


def add_variable(x):
    return x + tf.Variable(1.0)


def require_large_input(x):
    with tf.control_dependencies([tf.debugging.assert_greater(x, 5.0)]):
        return tf.identity(x) + tf.Variable(1.0)


def call_cuda_module(x):
    options = {"version": 9, "module": MODULE, "Tout": [tf.float32], "Sout": [(1, 1)]}
    return xla.call_module([x], platforms=["CUDA"], **options)[0]


def add_unsaved_variable(x):
    return x + v1.Variable(1.0, collections=[])


@tf.function(autograph=False)
def call_gpu_kernel(x):
    return tf.raw_ops.NcclAllReduce(input=x, reduction="sum", num_devices=1, shared_name="sum")


def write_warm_up_file(directory, *records):
    (directory / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(directory / WARM_UP_FILE)) as writer:
        for record in records:
            writer.write(record)


def build_log(log_type, request):
    return prediction_log_pb2.PredictionLog(**{log_type: {"request": request}}).SerializeToString()


def build_predict_log(value):
    return build_log("predict_log", build_request("another name", {"x": np.float32([[value]])}, version=99))


class ServedModel:
    def __init__(self, root, app, stub):
        self.directory, self.app, self.stub = root / "m", app, stub

    def poll_twice(self):
        self.app.poll_models()
        self.app.poll_models()

    def predict(self, value=10):
        return self.stub.Predict(build_request("m", {"x": np.float32([[value]])}))

    def get_state(self, version):
        spec = {"name": "m", "version": {"value": version}}
        response = self.stub.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec=spec))
        return response.model_version_status[0].state

    def assert_rejected(self, reason, cause=""):
        self.poll_twice()
        assert (self.predict().model_spec.version.value, self.get_state(2)) == (1, State.END)
        failure = self.app.registry.loader.failures["m", 2]
        assert (failure.reason, cause in failure.message) == (reason, True), failure.message


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Version 1 is served."""
    monkeypatch.setattr(gc, "collect", lambda: None)  # With TensorFlow imported, each would take long.
    write_version(tmp_path / "m/1", add_variable)
    with serve_in_process(tmp_path, poll_seconds=3600) as server, connect_stubs(server.address) as stub:
        yield ServedModel(tmp_path, server.app, stub)


@pytest.mark.parametrize(
    ("function", "reason", "cause"),
    [
        (call_cuda_module, "NOT_SERVABLE", "exported for CUDA"),
        (lambda x: call_cuda_module(require_large_input(x)), "NOT_SERVABLE", "exported for CUDA"),
        (call_gpu_kernel, "NOT_SERVABLE", "OpKernel"),
        (add_unsaved_variable, "NOT_SERVABLE", "variable"),
        (
            lambda x: add_unsaved_variable(tf.debugging.check_numerics(x * np.inf, "")),
            "NOT_SERVABLE",
            "variable",
        ),
        (lambda x: x * np.nan, "PROBE_FAILED", "NaN"),
        (require_large_input, "PROBE_FAILED", "assertion failed"),
    ],
)
def test_a_version_that_fails_its_probe_does_not_replace_a_working_one(model, function, reason, cause):
    write_version(model.directory / "2", function)
    model.assert_rejected(reason, cause)


def test_a_version_is_not_served_until_its_weights_arrive(model, tmp_path_factory):
    write_version(directory := model.directory / "2", require_large_input)
    write_warm_up_file(directory, build_predict_log(10))
    weights = (directory / "variables").rename(tmp_path_factory.mktemp("weights") / "variables")
    model.assert_rejected("UNREADABLE_MODEL")
    weights.rename(directory / "variables")
    model.poll_twice()
    assert model.predict().model_spec.version.value == 2


def test_a_model_that_rejects_synthetic_inputs_is_served_and_updated(model):
    shutil.rmtree(model.directory)
    model.poll_twice()
    for version in (2, 3):
        write_version(model.directory / str(version), require_large_input)
        model.poll_twice()
        assert model.predict().model_spec.version.value == version


def test_a_signature_with_side_effects_is_not_run(model):
    write_version(model.directory / "2", lambda x: x + tf.Variable(0.0).assign_add(1.0))
    model.poll_twice()
    assert model.predict(0).outputs["y"].float_val == [1]


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([build_predict_log(1), build_log("predict_log", build_request("m", {"z": 1.0}))], "Record 2"),
        ([b"\xff"], "PredictionLog"),
        ([b""], "log type"),
        ([build_predict_log(1)] * 1001, "maximum is 1000"),
        (None, "TFRecord"),
    ],
)
def test_a_version_that_fails_its_warm_up_file_is_not_served(model, records, cause):
    directory = shutil.copytree(model.directory / "1", model.directory / "2")
    write_warm_up_file(directory, *records or ())
    if records is None:
        (directory / WARM_UP_FILE).write_text("This is plain text, with no record framing.")
    model.assert_rejected("WARM_UP_FAILED", cause)


def test_example_logs_are_replayed(model):
    def build_logs(signature):
        examples = [{"x": 1.0}]
        return [
            build_log("classify_log", build_example_request("Classify", "", signature, examples)),
            build_log("regress_log", build_example_request("Regress", "", signature or "regress", examples)),
            build_log(
                "multi_inference_log", build_multi_request([("", signature or "regress", REGRESS)], examples)
            ),
        ]

    write_example_calculator(directory := model.directory / "2", 1)
    for record in build_logs("missing"):
        write_warm_up_file(directory, record)
        model.assert_rejected("WARM_UP_FAILED", "missing")
    write_warm_up_file(directory, *build_logs(""))
    model.poll_twice()
    assert model.get_state(2) == State.AVAILABLE


def test_chmod_does_not_reload_a_model_that_cannot_be_explained(model):
    loaded = model.app.registry.get_runnable_model("m", None, None)
    for path in model.directory.rglob("*"):
        path.chmod(0o750)
    model.poll_twice()
    assert model.app.registry.get_runnable_model("m", None, None) is loaded


def test_predict_needs_no_graph_optimization_and_a_replaced_version_is_freed(tmp_path, monkeypatch):
    callables, make_callable = [], servable.make_callable
    monkeypatch.setattr(servable, "make_callable", lambda *call: callables.append(1) or make_callable(*call))
    tiny_model.publish_version(tmp_path / "m", 1)
    settings = {"model_name": "m", "model_base_path": str(tmp_path / "m"), "poll_seconds": 3600}
    with serve_in_process("", **settings) as server, connect_stubs(server.address) as stub:
        first = weakref.ref(server.app.registry.get_classifier("m").servable.session)
        for version in (1, 2):
            callables.clear()
            response = stub.Predict(build_request("m", {"ids": encode_tiny_texts("good fun")}))
            assert (response.model_spec.version.value, callables) == (version, [])
            if version == 1:
                tiny_model.publish_version(tmp_path / "m", 2)
            server.app.poll_models()
            server.app.poll_models()
        assert first() is None
