"""Adapts gRPC calls to the request pipeline, and its errors to gRPC statuses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from whyserve_server.api.call import Call
from whyserve_server.api.grpc.messages import SMALL_RESPONSE_BYTES, MessageStream
from whyserve_server.api.pipeline import CallFailure, Endpoint, make_abandoned_error
from whyserve_server.api.transfers import TransferPools
from whyserve_server.errors import InvalidInput, ServiceError
from whyserve_server.serving.predicting.predictor import TfServingError
from whyserve_server.usecases.predict.service import EXPLANATIONS

# Clients accept 8 KiB of trailers, which hold the message twice: percent-encoded, and in the details.
_MAX_STATUS_BYTES = 1500
_NO_DEADLINE_SECONDS = 1e8  # gRPC reports "no deadline" as one that is centuries away.


class GrpcCall(Call):
    serialized_request = b""
    """The serialized form of the latest request message."""

    def __init__(
        self,
        method: MethodDescriptor,
        request_type: Any,
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
        pools: TransferPools,
    ) -> None:
        seconds_left = context.time_remaining()
        super().__init__(seconds_left if seconds_left < _NO_DEADLINE_SECONDS else None)
        self._method, self._request_type = method, request_type
        self._context, self.stream = context, MessageStream(messages, context, pools)

    def get_peer_host(self) -> str:
        return self._context.peer().rpartition(":")[0]

    def get_header(self, name: str) -> str | None:
        return next((str(value) for key, value in self._context.invocation_metadata() if key == name), None)

    def get_certificate_names(self) -> Iterable[bytes]:
        return self._context.peer_identities() or ()

    def is_active(self) -> bool:
        return self._context.is_active()

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        if not self._context.add_callback(callback):  # type: ignore[arg-type]
            callback()

    def read_request(self) -> tuple[Any, int, list[str]]:
        if self._method.client_streaming:
            return self._iter_requests(), 0, []
        request, size = self._read_next_message()
        if request is None:
            raise InvalidInput("BAD_MESSAGE", "The call has no request message.")
        if (model_fields := _list_model_fields(self._method)) is None:
            self.uses_served_names = True
            self.adds_explanations = EXPLANATIONS in getattr(request, "output_filter", ())
            return request, size, [task.model_spec.name for task in getattr(request, "tasks", [request])]
        return request, size, [getattr(request, field).name for field in model_fields]

    def _iter_requests(self) -> Iterator[Any]:
        while (request := self._read_next_message()[0]) is not None:
            yield request
        # gRPC can end a cancelled call's stream as if it were complete. A second read raises in that case.
        self._read_next_message()
        if not self.is_active():
            raise make_abandoned_error(self)

    def _read_next_message(self) -> tuple[Any, int]:
        try:
            if (message := self.stream.receive_message(self, self._method.client_streaming)) is None:
                return None, 0
            self.serialized_request = message
            return self._request_type.FromString(message), len(message)
        except grpc.RpcError:
            raise make_abandoned_error(self) from None
        except DecodeError:
            raise InvalidInput(
                "BAD_MESSAGE", f"The request is not a valid message for {self._method.name}."
            ) from None


@cache
def _list_model_fields(method: MethodDescriptor) -> list[str] | None:
    """Return the request's ModelSpec fields, or None for a method of TF-Serving."""
    if method.full_name.startswith("tensorflow.serving."):
        return None
    # A comparison is labelled with its `after` model.
    return [field for field in ("model", "after", "before") if field in method.input_type.fields_by_name]


def make_rpc_handler(
    method: MethodDescriptor, endpoint: Endpoint, handle: Callable[[Any, Call], Any]
) -> grpc.RpcMethodHandler:
    """Wrap `handle`, which returns a message or its bytes, and uses iterators for streaming RPCs.

    Every request is registered as a stream, which is identical on the wire. gRPC then dispatches the call
    before reading a message, so a rejected caller uses no memory and cannot block a thread.
    """
    request_type, pools = GetMessageClass(method.input_type), endpoint.transfer_pools

    def handle_unary(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        call = GrpcCall(method, request_type, messages, context, pools)
        try:
            response = _serialize_response(endpoint.handle_request(call, handle))
        except CallFailure as failure:
            if isinstance(error := failure.error, TfServingError):
                context.set_trailing_metadata(error.trailers)
                context.abort(grpc.StatusCode[error.code], error.message)
            context.abort_with_status(build_status(failure))
        if endpoint.is_recordable:
            context.set_trailing_metadata((("x-request-id", call.request_id),))
        call.serialized_request = b""  # Frees the request while a slow client reads the response.
        call.stream.track_response(call, len(response))
        if pools.drain_deadline and len(response) > SMALL_RESPONSE_BYTES:
            call.stream.send_and_finish(call, response, pools.drain_deadline)
        return response

    def handle_stream(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
        call = GrpcCall(method, request_type, messages, context, pools)
        try:
            with closing(endpoint.handle_stream(call, handle)) as responses:
                for response in responses:
                    with call.stream.limit_send_time(call):
                        yield response
            if pools.drain_deadline:
                call.stream.wait_for_delivery(call, pools.drain_deadline)
        except CallFailure as failure:
            context.abort_with_status(build_status(failure))

    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle_stream, response_serializer=_serialize_response)
    return grpc.stream_unary_rpc_method_handler(handle_unary)


def get_status_code(error: ServiceError) -> int:
    return grpc.StatusCode[error.code].value[0]


def _serialize_response(response: Any) -> bytes:
    return response if type(response) is bytes else response.SerializeToString()


def build_status(failure: CallFailure) -> grpc.Status:
    error, metadata = failure.error, {"request_id": failure.request_id}
    encoded = error.message.encode(errors="replace")
    message = encoded[:_MAX_STATUS_BYTES].decode(errors="ignore") + "..." * (len(encoded) > _MAX_STATUS_BYTES)
    status = status_pb2.Status(code=get_status_code(error), message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason, domain="whyserve", metadata=metadata)
    )
    return rpc_status.to_status(status)
