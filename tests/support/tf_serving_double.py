"""A test double of `tensorflow_model_server`: the same flags, RPCs and error messages, on loopback only.

It runs real SavedModels in graph mode and shares no code with whyserve. As a process:

    python -m tests.support.tf_serving_double --port=8500 --model_config_file=models.config
"""

import argparse
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)
from tensorflow_serving.config import model_server_config_pb2

from tests.support.tf_serving_batching import Batcher, StatusError

Code = grpc.StatusCode
FLAGS = argparse.ArgumentParser(description=__doc__)
FLAGS.add_argument("--port", type=int, default=8500)
FLAGS.add_argument("--model_config_file", type=Path, required=True)
FLAGS.add_argument("--model_config_file_poll_wait_seconds", type=int, default=0)
FLAGS.add_argument("--file_system_poll_wait_seconds", type=int, default=1)
FLAGS.add_argument("--allow_version_labels_for_unavailable_models", action="store_true")
FLAGS.add_argument("--enable_serialization_as_tensor_content", action="store_true")
FLAGS.add_argument("--enable_batching", action="store_true")
FLAGS.add_argument("--batching_parameters_file", type=Path)
FLAGS.add_argument("--ssl_config_file", type=Path)


class Servable:
    def __init__(self, version_directory):
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.load(self.session, ["serve"], str(version_directory))
        self.signatures = dict(meta_graph.signature_def)

    def run_session(self, fetches, feeds):
        try:
            return self.session.run(fetches, feeds)
        except tf.errors.OpError as error:
            code = next(code for code in Code if code.value[0] == error.error_code)
            raise StatusError(code, error.message) from None
        except ValueError as error:
            raise StatusError(Code.INVALID_ARGUMENT, str(error)) from None


class Double(
    prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer
):
    """Tests in the same process may set `on_predict(request, context)` to watch or to inject a fault."""

    def __init__(self, arguments):
        self.flags = FLAGS.parse_args(arguments)
        self.on_predict = None
        self.on_metadata = None
        self._servables = {}
        self._failed = set()
        self.batcher = None
        if self.flags.enable_batching:
            file = self.flags.batching_parameters_file
            self.batcher = Batcher(file.read_text() if file else "")
        self._read_config()
        self._polling = threading.Lock()
        self.poll_models()
        if self._failed:
            raise RuntimeError(f"Failed to start server. Could not load {sorted(self._failed)}")

        self._server = grpc.server(
            ThreadPoolExecutor(32), options=[("grpc.max_receive_message_length", 2**31 - 1)]
        )
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, self._server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, self._server)
        address = f"127.0.0.1:{self.flags.port}"
        if self.flags.ssl_config_file:
            # The Python package has no SSLConfig message, so its fields are read one to a line.
            lines = (line.split(":", 1) for line in self.flags.ssl_config_file.read_text().splitlines())
            ssl = {name: json.loads(value) for name, value in lines}
            pair = (ssl["server_key"].encode(), ssl["server_cert"].encode())
            roots = ssl.get("custom_ca", "").encode() or None
            credentials = grpc.ssl_server_credentials([pair], roots, ssl.get("client_verify", False))
            self._server.add_secure_port(address, credentials)
        else:
            self._server.add_insecure_port(address)
        self._stopping = threading.Event()
        self._server.start()
        self._watcher = threading.Thread(target=self._watch_models, daemon=True)
        self._watcher.start()

    def stop_server(self):
        self._stopping.set()
        self._server.stop(0).wait()
        self._watcher.join()

    def _watch_models(self):
        while not self._stopping.wait(self.flags.file_system_poll_wait_seconds):
            self.poll_models()

    def _read_config(self):
        config = text_format.Parse(
            self.flags.model_config_file.read_text(), model_server_config_pb2.ModelServerConfig()
        )
        self._config = {model.name: model for model in config.model_config_list.config}

    def poll_models(self):
        """Loads the versions that the policies select, and only then unloads the others."""
        with self._polling:
            if self.flags.model_config_file_poll_wait_seconds:
                self._read_config()
            if not all(os.path.isdir(model.base_path) for model in self._config.values()):
                return
            for name, model in self._config.items():
                loaded, aspired = dict(self._servables.get(name, {})), _list_aspired_versions(model)
                for version, version_directory in aspired.items():
                    if version not in loaded and (name, version) not in self._failed:
                        try:
                            loaded[version] = Servable(version_directory)
                        except Exception:
                            self._failed.add((name, version))
                if aspired.keys() & loaded.keys() or not aspired:
                    loaded = {version: loaded[version] for version in aspired if version in loaded}
                self._servables[name] = loaded

    def _find_servable(self, request, context):
        spec = request.model_spec
        if not request.HasField("model_spec"):
            context.abort(Code.INVALID_ARGUMENT, "Missing ModelSpec")
        if not spec.name:
            context.abort(Code.INVALID_ARGUMENT, "ModelSpec has no name specified.")
        loaded = self._servables.get(spec.name, {})
        if spec.HasField("version_label"):
            labels = self._config[spec.name].version_labels if spec.name in self._config else {}
            if spec.version_label not in labels:
                context.abort(
                    Code.INVALID_ARGUMENT, f"Unrecognized servable version label: {spec.version_label}"
                )
            version = labels[spec.version_label]
        else:
            version = spec.version.value if spec.HasField("version") else max(loaded, default=None)
        if version not in loaded:
            servable_id = f"Latest({spec.name})" if version is None else f"Specific({spec.name}, {version})"
            context.abort(Code.NOT_FOUND, f"Servable not found for request: {servable_id}"[:1024])
        return version, loaded[version]

    def Predict(self, request, context):
        if self.on_predict:
            self.on_predict(request, context)
        version, servable = self._find_servable(request, context)
        name = request.model_spec.signature_name or "serving_default"
        if name not in servable.signatures:
            context.abort(Code.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.')
        signature = servable.signatures[name]
        feeds = _parse_feeds(request, signature, context)
        aliases = list(request.output_filter or signature.outputs)
        for alias in aliases:
            if alias not in signature.outputs:
                context.abort(Code.INVALID_ARGUMENT, f"output tensor alias not found in signature: {alias}")
            if aliases.count(alias) > 1:
                context.abort(Code.INVALID_ARGUMENT, f"duplicate output tensor alias: {alias}")
        fetches = [signature.outputs[alias].name for alias in aliases]
        try:
            if self.batcher:
                outputs = self.batcher.run_request(servable, fetches, feeds, context.time_remaining())
            else:
                outputs = servable.run_session(fetches, feeds)
        except StatusError as error:
            context.abort(error.code, error.message[:1024])

        response = predict_pb2.PredictResponse()
        response.model_spec.name = request.model_spec.name
        response.model_spec.signature_name = name
        response.model_spec.version.value = version
        for alias, output in zip(aliases, outputs, strict=True):
            self._encode_tensor(np.asarray(output), response.outputs[alias])
        return response

    def Classify(self, request, context):
        spec, outputs = self._run_examples(request, request.input, "classification", context)
        return classification_pb2.ClassificationResponse(model_spec=spec, result=_build_classes(outputs))

    def Regress(self, request, context):
        spec, outputs = self._run_examples(request, request.input, "regression", context)
        return regression_pb2.RegressionResponse(model_spec=spec, result=_build_regressions(outputs))

    def MultiInference(self, request, context):
        response = inference_pb2.MultiInferenceResponse()
        for task in request.tasks:
            if task.method_name not in TASK_TYPES:
                context.abort(Code.UNIMPLEMENTED, f"Unsupported signature method_name: {task.method_name}")
            kind, build_result = TASK_TYPES[task.method_name]
            spec, outputs = self._run_examples(task, request.input, kind, context)
            response.results.add(model_spec=spec, **{f"{kind}_result": build_result(outputs)})
        return response

    def _run_examples(self, request, request_input, kind, context):
        """Return (the resolved ModelSpec, outputs by alias)."""
        version, servable = self._find_servable(request, context)
        name = request.model_spec.signature_name or "serving_default"
        if name not in servable.signatures:
            context.abort(Code.INVALID_ARGUMENT, f"No signature was found with the name: {name}")
        signature, with_context = servable.signatures[name], request_input.example_list_with_context
        if "inputs" not in signature.inputs:
            context.abort(Code.INVALID_ARGUMENT, f"No {kind} inputs found in SignatureDef: {signature}")
        examples = [
            with_context.context.SerializeToString() + example.SerializeToString()
            for example in (*request_input.example_list.examples, *with_context.examples)
        ]
        if not examples:
            context.abort(Code.INVALID_ARGUMENT, "Input is empty.")
        fetches = {alias: info.name for alias, info in signature.outputs.items()}
        try:
            outputs = servable.run_session(fetches, {signature.inputs["inputs"].name: examples})
        except StatusError as error:
            context.abort(error.code, error.message[:1024])
        spec = {"name": request.model_spec.name, "version": {"value": version}, "signature_name": name}
        return spec, outputs

    def _encode_tensor(self, array, tensor):
        if array.dtype == object and self.flags.enable_serialization_as_tensor_content:
            tensor.ParseFromString(tf.io.serialize_tensor(array).numpy())
            return
        if array.dtype != np.float32:
            tensor.CopyFrom(tf.make_tensor_proto(array))
            return
        tensor.dtype = tf.float32.as_datatype_enum
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
        if self.flags.enable_serialization_as_tensor_content:
            tensor.tensor_content = array.tobytes()
        else:
            tensor.float_val.extend(array.ravel().tolist())

    def GetModelMetadata(self, request, context):
        if self.on_metadata:
            self.on_metadata(request, context)
        if set(request.metadata_field) != {"signature_def"}:
            context.abort(Code.INVALID_ARGUMENT, "GetModelMetadataRequest must ask for signature_def")
        version, servable = self._find_servable(request, context)
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        response.model_spec.name = request.model_spec.name
        response.model_spec.version.value = version
        response.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=servable.signatures)
        )
        return response

    def GetModelStatus(self, request, context):
        spec, State = request.model_spec, get_model_status_pb2.ModelVersionStatus
        states = {version: State.END for name, version in self._failed if name == spec.name}
        states |= dict.fromkeys(self._servables.get(spec.name, {}), State.AVAILABLE)
        if spec.HasField("version"):
            if spec.version.value not in states:
                context.abort(
                    Code.NOT_FOUND, f"Could not find version {spec.version.value} of model {spec.name}"
                )
            states = {spec.version.value: states[spec.version.value]}
        if not states:
            context.abort(Code.NOT_FOUND, f"Could not find any versions of model {spec.name}")
        return get_model_status_pb2.GetModelStatusResponse(
            model_version_status=[State(version=version, state=state) for version, state in states.items()]
        )


def _build_classes(outputs):
    columns = {
        field: outputs[alias]
        for alias, field in (("classes", "label"), ("scores", "score"))
        if alias in outputs
    }
    row_count, class_count = next(iter(columns.values())).shape
    rows = [
        [{field: array.item(row, index) for field, array in columns.items()} for index in range(class_count)]
        for row in range(row_count)
    ]
    return {"classifications": [{"classes": row} for row in rows]}


def _build_regressions(outputs):
    return {"regressions": [{"value": value} for value in outputs["outputs"].ravel().tolist()]}


TASK_TYPES = {
    "tensorflow/serving/classify": ("classification", _build_classes),
    "tensorflow/serving/regress": ("regression", _build_regressions),
}


def _list_aspired_versions(model):
    children = sorted(Path(model.base_path).iterdir())
    directories = {
        int(child.name): child for child in children if child.name.isascii() and child.name.isdigit()
    }
    policy = model.model_version_policy
    if policy.HasField("specific"):
        return {
            version: directories[version] for version in policy.specific.versions if version in directories
        }
    count = len(directories) if policy.HasField("all") else policy.latest.num_versions or 1
    return dict(sorted(directories.items(), reverse=True)[:count])


def _parse_feeds(request, signature, context):
    if len(request.inputs) != len(signature.inputs):
        context.abort(
            Code.INVALID_ARGUMENT,
            f"input size does not match signature: {len(request.inputs)}!={len(signature.inputs)}",
        )
    feeds = {}
    for index, (alias, info) in enumerate(signature.inputs.items()):
        if alias not in request.inputs:
            context.abort(
                Code.INVALID_ARGUMENT,
                f"Signature input alias: {alias}(feed name: {info.name}) not found in request",
            )
        tensor = request.inputs[alias]
        if tensor.dtype != info.dtype:  # Python's session would cast it; the real server does not.
            expected, received = tf.as_dtype(info.dtype).name, tf.as_dtype(tensor.dtype).name
            context.abort(
                Code.INVALID_ARGUMENT, f"Expects arg[{index}] to be {expected} but {received} is provided"
            )
        try:
            feeds[info.name] = tf.make_ndarray(tensor)
        except ValueError:
            context.abort(Code.INVALID_ARGUMENT, f"tensor parsing error: {alias}")
    return feeds


if __name__ == "__main__":
    double = Double(None)
    signal.pause()
