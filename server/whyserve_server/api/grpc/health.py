"""The gRPC health service, with the transfer limits. It needs no credential and bypasses admission."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from whyserve_server.api.grpc.adapter import GrpcCall, build_status
from whyserve_server.api.pipeline import CallFailure
from whyserve_server.api.transfers import MAX_GRPC_REQUESTS, TransferPools
from whyserve_server.errors import ServiceError

_METHODS = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name


class HealthService:
    def __init__(self, pools: TransferPools) -> None:
        self._pools = pools
        # A servicer holds its lock while it sends to a watcher, so `Check` has its own servicer and threads.
        self._check_servicer, self._watch_servicer = health.HealthServicer(), health.HealthServicer()
        self._watch_threads = ThreadPoolExecutor(2 * MAX_GRPC_REQUESTS)

    def set_serving(self, service_name: str) -> None:
        for servicer in (self._check_servicer, self._watch_servicer):
            servicer.set(service_name, health_pb2.HealthCheckResponse.SERVING)

    def enter_graceful_shutdown(self) -> None:
        for servicer in (self._check_servicer, self._watch_servicer):
            servicer.enter_graceful_shutdown()

    def build_handler(self) -> grpc.GenericRpcHandler:
        def handle_check(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            return self._check_servicer.Check(self._read_request("Check", messages, context)[0], context)

        def handle_watch(
            messages: Iterator[bytes], context: grpc.ServicerContext, send: Callable[[Any], None]
        ) -> None:
            request, call = self._read_request("Watch", messages, context)

            def send_with_timeout(response: Any) -> None:
                with call.stream.limit_send_time(call):
                    send(response)

            self._watch_servicer.Watch(request, context, send_with_timeout)

        vars(handle_watch).update(
            experimental_non_blocking=True, experimental_thread_pool=self._watch_threads
        )
        serialize = health_pb2.HealthCheckResponse.SerializeToString
        handlers: dict[str, grpc.RpcMethodHandler] = {
            "Check": grpc.stream_unary_rpc_method_handler(handle_check, response_serializer=serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(handle_watch, response_serializer=serialize),
        }
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers)

    def _read_request(
        self, method_name: str, messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> tuple[Any, GrpcCall]:
        call = GrpcCall(_METHODS[method_name], health_pb2.HealthCheckRequest, messages, context, self._pools)
        try:
            return call.read_request()[0], call
        except ServiceError as error:
            context.abort_with_status(build_status(CallFailure(error, call.request_id)))
