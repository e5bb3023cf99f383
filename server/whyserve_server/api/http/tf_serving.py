"""TF-Serving's REST routes, and KServe's verb `:explain`."""

from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_pb2,
    regression_pb2,
)

from whyserve_server.api.access import Permission
from whyserve_server.api.app import App
from whyserve_server.api.captures import capture_rpc
from whyserve_server.api.explanation_json import serialize_explanation
from whyserve_server.api.http.bodies import read_json
from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.http.example_json import read_examples, write_classifications, write_regressions
from whyserve_server.api.http.json_messages import serialize_message
from whyserve_server.api.http.route import Route
from whyserve_server.api.http.tensor_json import (
    is_b64,
    read_bytes,
    read_input_format,
    read_inputs,
    write_outputs,
)
from whyserve_server.api.pipeline import Endpoint
from whyserve_server.errors import InvalidInput
from whyserve_server.serving.predicting.predictor import (
    DEFAULT_SIGNATURE,
    Arrays,
    ModelHandle,
    make_tf_serving_error,
)
from whyserve_server.usecases.recording.captures import FusedCapture
from whyserve_server.usecases.recording.tensor_captures import TensorCapture

_MODEL = r"(?i:/v1/models/(?P<model>[^/:]+)(?:/versions/(?P<version>\d+)|/labels/(?P<label>[^/:]+))?)"
_STRING = tf.string.as_datatype_enum


class _PredictBody(NamedTuple):
    signature: str
    definition: Any
    is_row_format: bool
    content: Any
    options: Any

    def parse_inputs(self) -> Arrays:
        return read_inputs(self.is_row_format, self.content, self.definition.inputs)

    def serialize_outputs(self, outputs: Arrays) -> bytes:
        return write_outputs(self.is_row_format, outputs, named=len(self.definition.outputs) > 1)


def build_tf_serving_routes(app: App) -> list[Route]:
    def make_route(method: str, suffix: str, handle: Any, name: str, *permissions: Permission) -> Route:
        return Route(method, _MODEL + suffix, handle, Endpoint(app, name, permissions), path_has_query=True)

    handlers = _Handlers(app)
    explain_route = make_route("POST", ":explain", handlers.handle_explain, "Explain", Permission.EXPLAIN)
    return [
        replace(explain_route, handle_inline=handlers.try_explain_inline),
        make_route("POST", ":predict", handlers.handle_predict, "Predict", Permission.PREDICT),
        make_route("GET", "", handlers.handle_status, "GetModelStatus"),
        make_route("GET", "/metadata", handlers.handle_metadata, "GetModelMetadata", Permission.PREDICT),
        make_route("POST", ":classify", handlers.handle_classify, "Classify", Permission.PREDICT),
        make_route("POST", ":regress", handlers.handle_regress, "Regress", Permission.PREDICT),
    ]


class _Handlers:
    def __init__(self, app: App) -> None:
        self._app, self._predictions, self._predictor = app, app.predictions, app.backend.predictor

    def handle_predict(self, raw_body: bytes, call: HttpCall) -> bytes:
        document = read_json(raw_body, self._app.settings)
        body = _parse_body(document, handle := self._predictor.open_model(self._parse_spec(call), call))
        prediction = self._predictions.predict_tensors(handle, body.signature, body.parse_inputs())
        if call.is_recorded:
            call.capture = TensorCapture(prediction, (), handle.loaded_model)
        return b"".join((b"{", body.serialize_outputs(prediction.outputs), b"}"))

    def handle_classify(self, raw_body: bytes, call: HttpCall) -> bytes:
        reply = self._run_examples("Classify", classification_pb2.ClassificationRequest(), raw_body, call)
        return write_classifications(classification_pb2.ClassificationResponse.FromString(reply).result)

    def handle_regress(self, raw_body: bytes, call: HttpCall) -> bytes:
        reply = self._run_examples("Regress", regression_pb2.RegressionRequest(), raw_body, call)
        return write_regressions(regression_pb2.RegressionResponse.FromString(reply).result)

    def handle_explain(self, raw_body: bytes, call: HttpCall) -> bytes:
        document, predictions = read_json(raw_body, self._app.settings), self._predictions
        handle = predictions.open_model_to_explain(self._parse_spec(call), call)
        body = _parse_body(document, handle)
        inputs = _extract_raw_inputs(body) or body.parse_inputs()
        if response := self._try_fused_explain(handle, body, inputs, call):
            return response
        is_string_tensor = not isinstance(inputs, list) and _is_text_list(body.content)
        if is_string_tensor and predictions.needs_example_encoding(
            handle, body.signature, body.content, call
        ):
            inputs = body.content
        if isinstance(inputs, list):
            prediction = predictions.predict_raw_inputs(handle, body.signature, inputs, call)
        else:
            prediction = predictions.predict_tensors(handle, body.signature, inputs)
        outputs = body.serialize_outputs(prediction.outputs)
        rows = predictions.explainer.explain_rows(prediction, body.options, call, serialize_explanation)
        if call.is_recorded:
            call.capture = TensorCapture(prediction, rows, handle.loaded_model)
        return _build_explain_response(outputs, rows)

    def try_explain_inline(self, raw_body: bytes, call: HttpCall) -> bytes | None:
        spec, app = self._parse_spec(call), self._app
        version = spec.version.value if spec.HasField("version") else None
        if app.backend.is_remote or not app.registry.is_loaded(spec.name, version):
            return None
        body = _parse_body(
            read_json(raw_body, app.settings), handle := self._predictor.open_model(spec, call)
        )
        return self._try_fused_explain(handle, body, _extract_raw_inputs(body) or body.parse_inputs(), call)

    def handle_status(self, _: bytes, call: HttpCall) -> bytes:
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=self._parse_spec(call))
        reply = self._predictor.handle_rpc("GetModelStatus", request, request.SerializeToString(), call)
        return serialize_message(get_model_status_pb2.GetModelStatusResponse.FromString(reply))

    def handle_metadata(self, _: bytes, call: HttpCall) -> bytes:
        handle = self._predictor.open_model(self._parse_spec(call), call)
        spec = model_pb2.ModelSpec(name=handle.name, version={"value": handle.version})
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=handle.signatures)
        parts = serialize_message(spec), serialize_message(signatures)
        return b'{"model_spec":%s,"metadata":{"signature_def":%s}}' % parts

    def _run_examples(self, method: str, request: Any, raw_body: bytes, call: HttpCall) -> bytes:
        """Fill the empty `request` from the call, and return the serialized response of `method`."""
        request.model_spec.CopyFrom(self._parse_spec(call))
        document = read_json(raw_body, self._app.settings)
        request.model_spec.signature_name = read_bytes(_read_signature_name(document))
        read_examples(document, request.input)
        reply = self._predictions.handle_examples(method, request, request.SerializeToString(), call)
        if call.is_recorded:
            capture_rpc(self._app, call, method, request, request.ByteSize(), reply)
        return reply

    def _parse_spec(self, call: HttpCall) -> Any:
        spec = _parse_model_spec(call)
        if call.is_limited_to_model_root:  # TF-Serving may have another model under the directory's name.
            spec.name = self._app.backend.get_served_name(spec.name)
        return spec

    def _try_fused_explain(
        self, handle: ModelHandle, body: _PredictBody, inputs: list[Any] | Arrays, call: HttpCall
    ) -> bytes | None:
        if body.options:
            return None
        if fused_result := self._predictions.try_fused_explain(handle, body.signature, inputs, call):
            outputs, result = fused_result
            explanation = serialize_explanation(result)
            if call.is_recorded:
                call.capture = FusedCapture(
                    result, {} if isinstance(inputs, list) else inputs, outputs, explanation
                )
            return _build_explain_response(body.serialize_outputs(outputs), [explanation])
        return None


def _build_explain_response(outputs: bytes, explanations: list[bytes]) -> bytes:
    return b"".join((b"{", outputs, b',"explanations":[', b",".join(explanations), b"]}"))


def _parse_model_spec(call: HttpCall) -> Any:
    spec = model_pb2.ModelSpec(name=call.path_parameters["model"])
    if "label" in call.path_parameters:
        spec.version_label = call.path_parameters["label"]
    elif "version" in call.path_parameters:
        try:
            spec.version.value = int(call.path_parameters["version"])
        except ValueError:
            raise make_tf_serving_error(
                f"Failed to convert version: {call.path_parameters['version']} to numeric."
            ) from None
    return spec


def _read_signature_name(document: dict[str, Any]) -> str:
    name = document.get("signature_name", "")
    if not isinstance(name, str):
        raise InvalidInput("BAD_JSON", "'signature_name' key must be a string value.")
    return name or DEFAULT_SIGNATURE


def _parse_body(document: dict[str, Any], handle: ModelHandle) -> _PredictBody:
    if (name := _read_signature_name(document)) not in handle.signatures:
        raise make_tf_serving_error(f'Serving signature name: "{name}" not found in signature def')
    return _PredictBody(name, handle.signatures[name], *read_input_format(document), document.get("options"))


def _extract_raw_inputs(body: _PredictBody) -> list[Any]:
    """Return the texts, text pairs or image files sent to a signature without string inputs, or []."""
    rows = body.content
    if not (isinstance(rows, list) and rows and isinstance(rows[0], str | dict)):
        return []
    if any(info.dtype == _STRING for info in body.definition.inputs.values()):
        return []
    if all(map(is_b64, rows)):
        return list(map(read_bytes, rows))
    items = [(row["text"], row["text_pair"]) if _is_pair(row) else row for row in rows]
    texts = [text for item in items for text in (item if isinstance(item, tuple) else [item])]
    if not all(isinstance(text, str) for text in texts):
        return []
    read_bytes("".join(texts))  # Rejects unpaired surrogates.
    return items


def _is_text_list(rows: Any) -> bool:
    return isinstance(rows, list) and bool(rows) and all(isinstance(row, str) for row in rows)


def _is_pair(row: Any) -> bool:
    return isinstance(row, dict) and row.keys() == {"text", "text_pair"}
