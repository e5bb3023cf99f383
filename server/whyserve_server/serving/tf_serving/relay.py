"""Relays calls to TF-Serving, and returns its responses and errors unchanged."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2

from whyserve_server.serving.predicting.predictor import (
    Arrays,
    Caller,
    ModelHandle,
    Predictor,
    TfServingError,
)
from whyserve_server.serving.predicting.tensors import read_tensors
from whyserve_server.serving.tf_serving.connections import Connection, ConnectionPool

# Calls within this interval reuse a connection. Switching for every call would add 60 µs.
_CONNECTION_REUSE_SECONDS = 0.02


class Relay(Predictor):
    """Never retries, so a caller's own retry policy and deadline apply as without the relay.

    `on_response` receives the model name of each successful call.
    """

    def __init__(self, connections: ConnectionPool, on_response: Callable[[str], None]) -> None:
        self._connections, self._on_response = connections, on_response
        self._current_connection: tuple[float, Connection] | None = None

    def handle_rpc(self, method: str, request: Any, serialized_request: bytes, caller: Caller) -> bytes:
        reply = _send_request(self._select_connection(), method, serialized_request, caller)
        if method != "MultiInference":  # Each of its tasks names a model.
            self._on_response(request.model_spec.name)
        return reply

    def open_model(self, spec: Any, caller: Caller) -> ModelHandle:
        connection = self._select_connection()  # Another replica may have another version.
        metadata_request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=spec, metadata_field=["signature_def"]
        )
        metadata = get_model_metadata_pb2.GetModelMetadataResponse.FromString(
            _send_request(connection, "GetModelMetadata", metadata_request.SerializeToString(), caller)
        )
        self._on_response(spec.name)
        definitions, version = get_model_metadata_pb2.SignatureDefMap(), metadata.model_spec.version.value
        metadata.metadata["signature_def"].Unpack(definitions)

        def run_signature(signature: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
            request = predict_pb2.PredictRequest(
                model_spec={"name": spec.name, "version": {"value": version}, "signature_name": signature},
                inputs={alias: tf.make_tensor_proto(value) for alias, value in inputs.items()},
                output_filter=outputs,
            )
            reply = predict_pb2.PredictResponse.FromString(
                _send_request(connection, "Predict", request.SerializeToString(), caller)
            )
            return read_tensors(reply.outputs, sys.maxsize)

        return ModelHandle(spec.name, version, dict(definitions.signature_def), run_signature)

    def _select_connection(self) -> Connection:
        now, current = time.monotonic(), self._current_connection
        if current is None or now > current[0]:
            connection = self._connections.list_round_robin()[0]
            current = self._current_connection = now + _CONNECTION_REUSE_SECONDS, connection
        return current[1]


def _send_request(connection: Connection, method: str, request: bytes, caller: Caller) -> bytes:
    """Send `request` with the caller's deadline, and cancel it if the caller cancels."""
    timeout = None if caller.deadline is None else caller.deadline - time.monotonic()
    try:
        replies = connection.get_relay_method(method)(request, timeout=timeout)
        caller.add_done_callback(replies.cancel)
        (reply,) = replies
    except grpc.RpcError as failure:
        trailers = tuple(failure.trailing_metadata() or ())
        raise TfServingError(failure.code().name, failure.details() or "", trailers) from None  # type: ignore[arg-type]
    return reply
