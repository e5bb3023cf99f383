"""Serves TF-Serving's RPCs in process, with the same validation order and error messages."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import tensorflow as tf
from google.rpc import code_pb2
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import NotFound, ServiceError, Unavailable, UnusableModel
from whyserve_server.graph.servable import Servable
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.predicting.bounded import BoundedRunner
from whyserve_server.serving.predicting.examples import EXAMPLE_METHODS, get_model_spec, run_example_request
from whyserve_server.serving.predicting.predictor import (
    DEFAULT_SIGNATURE,
    Arrays,
    Caller,
    ModelHandle,
    Predictor,
    make_tf_serving_error,
)
from whyserve_server.serving.predicting.tensors import read_tensors, serialize_response
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.version_cache import PredictOnlyModel

_State = get_model_status_pb2.ModelVersionStatus


class LocalPredictor(Predictor):
    def __init__(self, registry: ModelRegistry, settings: Settings) -> None:
        self._registry, self._max_bytes = registry, settings.max_message_bytes
        self._runner = BoundedRunner(settings)
        self._methods = {
            "GetModelMetadata": self._handle_metadata,
            "GetModelStatus": self._handle_status,
        }

    def handle_rpc(self, method: str, request: Any, serialized_request: bytes, caller: Caller) -> bytes:
        if method in EXAMPLE_METHODS:
            handle = self.open_model(get_model_spec(method, request), caller)
            return run_example_request(method, request, handle, self._max_bytes).SerializeToString()
        if not request.HasField("model_spec"):
            raise make_tf_serving_error("Missing ModelSpec")
        if method == "Predict":
            return self._handle_predict(request, caller)
        return self._methods[method](request, caller).SerializeToString()

    def open_model(self, spec: Any, caller: Caller) -> ModelHandle:
        if not spec.name:
            raise make_tf_serving_error("ModelSpec has no name specified.")
        choice = spec.WhichOneof("version_choice")
        version = spec.version.value if choice else None
        if choice == "version_label":
            version = self._registry.resolve_label(spec.name, spec.version_label)
            if version is None:
                raise make_tf_serving_error(f"Unrecognized servable version label: {spec.version_label}")
        try:
            model = self._registry.get_runnable_model(spec.name, version, caller.deadline)
        except (NotFound, UnusableModel) as error:
            servable_id = f"Specific({spec.name}, {version})" if choice else f"Latest({spec.name})"
            cause = f". {error.message}" * isinstance(error, UnusableModel)
            raise make_tf_serving_error(
                f"Servable not found for request: {servable_id}{cause}", "NOT_FOUND"
            ) from None
        return self.create_handle(spec.name, model, caller)

    def create_handle(
        self, name: str, model: Classifier | PredictOnlyModel, caller: Caller | None = None
    ) -> ModelHandle:
        """Without a `caller`, as in a warm-up, runs have no deadline."""
        assert model.servable
        run = partial(self._run_signature, model.servable, caller)
        return ModelHandle(name, model.version, model.servable.definitions, run, loaded_model=model)

    def _handle_predict(self, request: Any, caller: Caller) -> bytes:
        handle = self.open_model(request.model_spec, caller)
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        _check_inputs(_get_signature(handle.signatures, name), request.inputs.keys())
        outputs = handle.run(name, read_tensors(request.inputs, self._max_bytes), request.output_filter)
        reply = predict_pb2.PredictResponse(model_spec=_build_model_spec(handle) | {"signature_name": name})
        return serialize_response(reply, outputs)

    def _run_signature(
        self,
        servable: Servable,
        caller: Caller | None,
        name: str,
        inputs: Arrays,
        output_filter: Sequence[str],
    ) -> Arrays:
        definition = _get_signature(servable.definitions, name)
        defaults = {alias: tensor for alias, tensor in definition.defaults.items() if alias not in inputs}
        inputs = read_tensors(defaults, self._max_bytes) | dict(inputs)
        aliases = _check_outputs(definition, output_filter)
        feeds = {}
        for index, (alias, info) in enumerate(sorted(definition.inputs.items())):
            dtype = tf.as_dtype(info.dtype).base_dtype
            if inputs[alias].dtype != dtype.as_numpy_dtype:
                expected_type, actual_type = get_dtype_name(dtype), get_dtype_name(inputs[alias].dtype)
                raise make_tf_serving_error(
                    f"Expects arg[{index}] to be {expected_type} but {actual_type} is provided"
                )
            feeds[info.name] = inputs[alias]
        fetches = [definition.outputs[alias].name for alias in aliases]
        try:
            outputs = self._runner.run_signature(servable, name, fetches, feeds, caller)
        except tf.errors.OpError as error:
            raise make_tf_serving_error(error.message, code_pb2.Code.Name(error.error_code)) from None
        return dict(zip(aliases, outputs, strict=True))

    def _handle_metadata(self, request: Any, caller: Caller) -> Any:
        if not request.metadata_field:
            raise make_tf_serving_error("GetModelMetadataRequest must specify at least one metadata_field")
        if unknown_fields := set(request.metadata_field) - {"signature_def"}:
            raise make_tf_serving_error(f"Metadata field {min(unknown_fields)} is not supported")
        handle = self.open_model(request.model_spec, caller)
        reply = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=_build_model_spec(handle))
        reply.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=handle.signatures)
        )
        return reply

    def _handle_status(self, request: Any, caller: Caller) -> Any:
        spec = request.model_spec
        version = spec.version.value if spec.HasField("version") else None
        with suppress(NotFound, Unavailable, UnusableModel):  # The status is only known after a load attempt.
            self._registry.get_runnable_model(spec.name, version, caller.deadline)
        states = {
            number: _State(version=number, state=_State.END, status={})
            for number in self._registry.ended_versions.get(spec.name, ())
        } | {
            number: _build_version_status(number, error)
            for number, error in self._registry.get_load_errors(spec.name).items()
        }
        if version is not None:
            if version not in states:
                raise make_tf_serving_error(
                    f"Could not find version {version} of model {spec.name}", "NOT_FOUND"
                )
            states = {version: states[version]}
        if not states:
            raise make_tf_serving_error(f"Could not find any versions of model {spec.name}", "NOT_FOUND")
        ordered = [states[number] for number in sorted(states, reverse=True)]
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=ordered)


def get_dtype_name(dtype: Any) -> str:
    """Return the name that TensorFlow's error messages use for `dtype`."""
    name = tf.as_dtype(dtype).name
    return {"float16": "half", "float32": "float", "float64": "double"}.get(name, name)


def _build_model_spec(handle: ModelHandle) -> dict[str, Any]:
    return {"name": handle.name, "version": {"value": handle.version}}


def _build_version_status(version: int, failure: ServiceError | None) -> Any:
    if failure is None:
        return _State(version=version, state=_State.AVAILABLE, status={})
    status = {"error_code": failure.code, "error_message": failure.message}
    return _State(version=version, state=_State.END, status=status)


def _get_signature(signatures: Mapping[str, Any], name: str) -> Any:
    if name not in signatures:
        raise make_tf_serving_error(f'Serving signature key "{name}" not found.', "FAILED_PRECONDITION")
    return signatures[name]


def _check_inputs(definition: Any, input_names: Collection[str]) -> None:
    expected, received = set(definition.inputs), set(input_names)
    missing = expected - received - set(definition.defaults)
    if len(received) > len(expected) or (len(received) < len(expected) and not definition.defaults):
        raise make_tf_serving_error(
            f"input size does not match signature: {len(received)}!={len(expected)} "
            f"len({_format_names(received)}) != len({_format_names(expected)}). "
            f"Sent extra: {_format_names(received - expected)}. "
            f"Missing but required: {_format_names(missing)}."
        )
    if missing:
        raise make_tf_serving_error(
            f"Signature input alias: {min(missing)}(feed name: {definition.inputs[min(missing)].name}) "
            "not found in request and no default value provided."
        )
    if received - expected:
        raise make_tf_serving_error(f"Input tensor alias not found in signature: {min(received - expected)}.")


def _check_outputs(definition: Any, output_filter: Sequence[str]) -> list[str]:
    seen = set()
    for alias in output_filter:
        if alias not in definition.outputs:
            raise make_tf_serving_error(
                f"output tensor alias not found in signature: {alias} "
                f"Outputs expected to be in the set {_format_names(definition.outputs)}."
            )
        if alias in seen:
            raise make_tf_serving_error(f"duplicate output tensor alias: {alias}")
        seen.add(alias)
    aliases = sorted(seen or definition.outputs)
    used = [*definition.inputs.items(), *((alias, definition.outputs[alias]) for alias in aliases)]
    if composite := [alias for alias, info in used if not (info.name and info.dtype)]:
        raise make_tf_serving_error(f"`{composite[0]}` is a composite tensor; only dense ones are supported.")
    return aliases


def _format_names(names: Collection[str]) -> str:
    return f"{{{','.join(sorted(names))}}}"
