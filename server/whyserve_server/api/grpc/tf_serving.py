"""TF-Serving's gRPC services: the required permissions and the handler of each RPC.

`HandleReloadConfigRequest` is omitted: it would let any caller replace the production models.
"""

import json
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from tensorflow_serving.apis import model_service_pb2, prediction_service_pb2

from whyserve_server.api.access import Permission
from whyserve_server.api.app import App
from whyserve_server.api.captures import capture_rpc
from whyserve_server.api.explanation_json import serialize_explanation
from whyserve_server.api.grpc.adapter import GrpcCall
from whyserve_server.api.grpc.servicer import Rpcs
from whyserve_server.serving.predicting.examples import EXAMPLE_METHODS
from whyserve_server.usecases.predict.service import EXPLANATIONS

OPTIONS_HEADER = "whyserve-options"
_PREDICTION = prediction_service_pb2.DESCRIPTOR.services_by_name["PredictionService"]
_MODELS = model_service_pb2.DESCRIPTOR.services_by_name["ModelService"]


def build_tf_serving_rpcs(app: App) -> dict[ServiceDescriptor, Rpcs]:
    def handle_predict(request: Any, call: GrpcCall) -> bytes:
        if EXPLANATIONS not in request.output_filter:
            reply = app.predictions.handle_predict(request, call.serialized_request, call)
        else:
            reply = app.predictions.predict_and_explain(
                request, _parse_options(call), call, serialize_explanation, shed=not call.adds_explanations
            )
        if call.is_recorded:
            capture_rpc(app, call, "Predict", request, len(call.serialized_request), reply)
        return reply

    def make_passthrough_handler(method: str) -> Callable[[Any, GrpcCall], bytes]:
        return lambda request, call: app.backend.predictor.handle_rpc(
            method, request, call.serialized_request, call
        )

    def make_example_handler(method: str) -> Callable[[Any, GrpcCall], bytes]:
        def handle_examples(request: Any, call: GrpcCall) -> bytes:
            reply = app.predictions.handle_examples(method, request, call.serialized_request, call)
            if call.is_recorded:
                capture_rpc(app, call, method, request, len(call.serialized_request), reply)
            return reply

        return handle_examples

    handlers = {method: make_example_handler(method) for method in EXAMPLE_METHODS}
    handlers |= {"Predict": handle_predict, "GetModelMetadata": make_passthrough_handler("GetModelMetadata")}
    return {
        _PREDICTION: {method: ([Permission.PREDICT], handler) for method, handler in handlers.items()},
        _MODELS: {"GetModelStatus": ([], make_passthrough_handler("GetModelStatus"))},
    }


def _parse_options(call: GrpcCall) -> Any:
    """Parse the options header. Invalid JSON is returned unparsed, so that only the explanations fail."""
    header_value = call.get_header(OPTIONS_HEADER)
    try:
        return header_value and json.loads(header_value)
    except ValueError, RecursionError:
        return header_value
