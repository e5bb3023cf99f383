"""A stand-in for a gRPC channel that calls TF-Serving's REST API, the only port that KServe exposes."""

import base64
import json
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import grpc
import numpy as np
import tensorflow as tf
import urllib3
from google.protobuf import json_format
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_pb2,
    predict_pb2,
    regression_pb2,
)

from whyserve_server.errors import Exhausted
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.predicting.examples import get_model_spec, run_example_request
from whyserve_server.serving.predicting.predictor import (
    DEFAULT_SIGNATURE,
    Arrays,
    ModelHandle,
    TfServingError,
    make_tf_serving_error,
)
from whyserve_server.serving.predicting.tensors import read_tensors, write_tensor

_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT,
    404: _Code.NOT_FOUND,
    413: _Code.RESOURCE_EXHAUSTED,
    429: _Code.RESOURCE_EXHAUSTED,
    500: _Code.INTERNAL,
    501: _Code.UNIMPLEMENTED,
    504: _Code.DEADLINE_EXCEEDED,
}
_REQUEST_TYPES = {
    "Predict": predict_pb2.PredictRequest,
    "Classify": classification_pb2.ClassificationRequest,
    "Regress": regression_pb2.RegressionRequest,
    "MultiInference": inference_pb2.MultiInferenceRequest,
    "GetModelMetadata": get_model_metadata_pb2.GetModelMetadataRequest,
    "GetModelStatus": get_model_status_pb2.GetModelStatusRequest,
}
_REQUIREMENT = "It must serve TF-Serving's REST API, with `/metadata` and `/versions/N:predict`."
_MAX_IDLE_SOCKETS = 4


class _RestError(grpc.RpcError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def trailing_metadata(self) -> Any:
        return ()


class _CompletedStream(list[bytes]):
    def cancel(self) -> bool:
        return False


class RestChannel:
    """Implements the part of `grpc.Channel` that `Connection` uses. `settings.tf_serving` is a URL."""

    def __init__(self, settings: Settings) -> None:
        assert settings.tf_serving
        self._settings, self._url = settings, settings.tf_serving.rstrip("/")
        self._pool = urllib3.PoolManager(
            maxsize=_MAX_IDLE_SOCKETS,
            retries=False,
            ca_certs=settings.tf_serving_ca,
            cert_file=settings.tf_serving_cert,
            key_file=settings.tf_serving_key,
        )
        self._signatures: dict[str, tuple[int, Any]] = {}

    def unary_unary(
        self, path: str, request_serializer: Any, response_deserializer: Any, **_: Any
    ) -> Callable[..., Any]:
        return lambda request, timeout: response_deserializer(
            self._call_method(path, request_serializer(request), timeout)
        )

    def unary_stream(self, path: str) -> Callable[..., Any]:
        return lambda request, timeout: _CompletedStream([self._call_method(path, request, timeout)])

    def subscribe(self, callback: Callable[[grpc.ChannelConnectivity], None], try_to_connect: bool) -> None:
        callback(grpc.ChannelConnectivity.READY)  # Sockets are opened on demand.

    def unsubscribe(self, callback: object) -> None:
        """`subscribe` retains no callback."""

    def close(self) -> None:
        self._pool.clear()

    def _call_method(self, path: str, serialized_request: bytes, timeout: float | None) -> bytes:
        method = path.rpartition("/")[2]
        request = _REQUEST_TYPES[method].FromString(serialized_request)
        handle = {
            "Predict": self._fetch_prediction,
            "GetModelMetadata": self._fetch_metadata,
            "GetModelStatus": self._fetch_status,
        }.get(method, partial(self._run_examples, method))
        timeout = self._settings.tf_serving_timeout_seconds if timeout is None else timeout
        try:
            return handle(request, time.monotonic() + timeout).SerializeToString()
        except TfServingError as error:
            raise _RestError(grpc.StatusCode[error.code], error.message) from None
        except LookupError, TypeError, ValueError, OverflowError, json_format.ParseError:
            message = f"The predictor's response to {method} is malformed. {_REQUIREMENT}"
            raise _RestError(_Code.UNAVAILABLE, message) from None

    def _fetch_status(self, request: Any, deadline: float) -> Any:
        states = self._send_request(request.model_spec, "", deadline)["model_version_status"]
        return _parse_message({"model_version_status": states}, get_model_status_pb2.GetModelStatusResponse())

    def _fetch_metadata(self, request: Any, deadline: float) -> Any:
        version, signatures = self._fetch_signatures(request.model_spec, deadline)
        response = get_model_metadata_pb2.GetModelMetadataResponse(
            model_spec={"name": request.model_spec.name, "version": {"value": version}}
        )
        response.metadata["signature_def"].Pack(signatures)
        return response

    def _fetch_signatures(self, spec: Any, deadline: float) -> tuple[int, Any]:
        document = self._send_request(spec, "/metadata", deadline)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        _parse_message(document["metadata"]["signature_def"], signatures)
        self._signatures[spec.name] = result = int(document["model_spec"]["version"]), signatures
        return result

    def _fetch_prediction(self, request: Any, deadline: float) -> Any:
        model = self._open_model(request.model_spec, deadline)
        signature = request.model_spec.signature_name or DEFAULT_SIGNATURE
        inputs = read_tensors(request.inputs, self._settings.max_message_bytes)
        response = predict_pb2.PredictResponse(
            model_spec={"name": model.name, "version": {"value": model.version}, "signature_name": signature}
        )
        for alias, array in model.run(signature, inputs, request.output_filter).items():
            write_tensor(array, response.outputs[alias])
        return response

    def _run_examples(self, method: str, request: Any, deadline: float) -> Any:
        model = self._open_model(get_model_spec(method, request), deadline)
        return run_example_request(method, request, model, self._settings.max_message_bytes)

    def _open_model(self, spec: Any, deadline: float) -> ModelHandle:
        """A REST response names no version, so resolve the version first and pin requests to it."""
        version, signatures = self._signatures.get(spec.name, (-1, None))
        if not (signatures and spec.HasField("version") and spec.version.value == version):
            version, signatures = self._fetch_signatures(spec, deadline)
        pinned_spec = model_pb2.ModelSpec(name=spec.name, version={"value": version})
        definitions = dict(signatures.signature_def)

        def run_signature(name: str, inputs: Arrays, output_filter: Sequence[str]) -> Arrays:
            if name not in definitions:
                raise _RestError(_Code.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.')
            _validate_request(definitions[name], inputs, output_filter, self._settings.max_json_values)
            body = {
                "signature_name": name,
                "inputs": {alias: array.tolist() for alias, array in inputs.items()},
            }
            outputs = self._send_request(pinned_spec, ":predict", deadline, body)["outputs"]
            if len(infos := definitions[name].outputs) == 1:
                outputs = dict.fromkeys(infos, outputs)
            return {
                alias: _decode_array(outputs[alias], infos[alias].dtype) for alias in output_filter or infos
            }

        return ModelHandle(spec.name, version, definitions, run_signature)

    def _send_request(self, spec: Any, suffix: str, deadline: float, body: Any = None) -> Any:
        url = f"{self._url}/v1/models/{_quote_segment(spec.name)}"
        if spec.HasField("version"):
            url += f"/versions/{spec.version.value}"
        elif spec.version_label:
            url += f"/labels/{_quote_segment(spec.version_label)}"
        try:
            response = self._pool.request(
                "POST" if body else "GET",
                url + suffix,
                body=json.dumps(body, default=_encode_bytes).encode() if body else None,
                headers={"Content-Type": "application/json"},
                timeout=urllib3.Timeout(total=max(deadline - time.monotonic(), 0.001)),
            )
        except urllib3.exceptions.HTTPError as error:
            if time.monotonic() >= deadline:
                raise _RestError(_Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
            cause = error if isinstance(error, urllib3.exceptions.SSLError) else type(error).__name__
            raise _RestError(_Code.UNAVAILABLE, f"Cannot reach the predictor {self._url}: {cause}.") from None
        text = response.data.decode(errors="surrogateescape")
        if response.status == 200:
            return json.loads(text)
        try:
            message = json.loads(text)["error"].encode(errors="replace").decode()
            code = _CODES.get(response.status, _Code.UNAVAILABLE)
        except AttributeError, LookupError, TypeError, ValueError:  # Not TF-Serving's error format.
            message = (
                f"The predictor returned HTTP {response.status}. {_REQUIREMENT * (response.status < 500)}"
            )
            code = _Code.UNAVAILABLE
        raise _RestError(code, message.strip())


def _validate_request(definition: Any, inputs: Arrays, output_filter: Sequence[str], max_values: int) -> None:
    """Reject what JSON would convert or drop, and tensors too large to hold as Python lists."""
    for alias, array in inputs.items():
        if alias not in definition.inputs:
            raise make_tf_serving_error(f"Input tensor alias not found in signature: {alias}.")
        if array.dtype != (dtype := tf.as_dtype(definition.inputs[alias].dtype)).as_numpy_dtype:
            raise make_tf_serving_error(f"Expects `{alias}` to be {dtype.name} but {array.dtype} is provided")
    if unknown := set(output_filter) - set(definition.outputs):
        raise make_tf_serving_error(f"output tensor alias not found in signature: {min(unknown)}")
    # An empty tensor still needs a list for each index of its leading axes.
    if (count := sum(math.prod(filter(None, array.shape)) for array in inputs.values())) > max_values:
        raise Exhausted(
            "BODY_TOO_LARGE", f"A REST predictor is sent at most {max_values} values per call; got {count}."
        )


def _quote_segment(text: str) -> str:
    if text in ("", ".", ".."):  # URL normalization would change the path, even if percent-encoded.
        raise _RestError(_Code.INVALID_ARGUMENT, f"`{text}` is not a valid model name or label.")
    return quote(text, safe="")


def _parse_message(document: Any, message: Any) -> Any:
    return json_format.ParseDict(document, message, ignore_unknown_fields=True)


def _encode_bytes(value: Any) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def _decode_bytes(value: Any) -> bytes:
    return (
        value.encode(errors="surrogateescape") if isinstance(value, str) else base64.b64decode(value["b64"])
    )


def _decode_array(value: Any, type_number: int) -> np.ndarray:
    dtype = tf.as_dtype(type_number)
    array = np.array(value, dtype.as_numpy_dtype)
    if dtype == tf.string:
        return np.array(list(map(_decode_bytes, array.flat)), object).reshape(array.shape)
    return array
