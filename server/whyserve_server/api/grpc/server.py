"""The gRPC server of one process, with health and reflection."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from whyserve.v1 import explainer_pb2
from whyserve_server.api.app import App
from whyserve_server.api.exposure import create_tls_context, format_address, make_tls_reloader, read_tls_files
from whyserve_server.api.grpc.adapter import GrpcCall, make_rpc_handler
from whyserve_server.api.grpc.health import HealthService
from whyserve_server.api.grpc.servicer import Rpcs, build_explainer_rpcs
from whyserve_server.api.grpc.tf_serving import build_tf_serving_rpcs
from whyserve_server.api.pipeline import Endpoint
from whyserve_server.api.transfers import POLL_SECONDS
from whyserve_server.runtime.settings import Settings

SERVICE = explainer_pb2.DESCRIPTOR.services_by_name["ExplainerService"]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class GrpcServer:
    def __init__(self, app: App) -> None:
        self._app = app
        self._health = HealthService(app.transfers.health)
        self._server = self._create_server()
        self._servers = [self._server]
        services = {SERVICE: build_explainer_rpcs(app)} | build_tf_serving_rpcs(app)
        for service, rpcs in services.items():
            self._add_service(service, rpcs)
            self._health.set_serving(service.full_name)
        names = [*(service.full_name for service in services), health.SERVICE_NAME, REFLECTION.full_name]
        self._add_service(
            REFLECTION,
            {"ServerReflectionInfo": ([], reflection.ReflectionServicer(names).ServerReflectionInfo)},
        )

    def start(self, address: str | None = None) -> str:
        """Load the models, then open the port. Return the bound address."""
        settings = self._app.settings
        self._app.start()
        bind_address = address or format_address(settings.host, settings.port)
        if settings.tls_cert:
            port = self._server.add_secure_port(bind_address, _create_credentials(settings))
        else:
            port = self._server.add_insecure_port(bind_address)
        if settings.health_port is not None:
            self._servers.append(self._create_server())
            self._servers[-1].add_insecure_port(format_address(settings.host, settings.health_port))
        for server in self._servers:
            server.start()
        return address or format_address(settings.host, port)

    def stop(self, grace_seconds: float) -> None:
        self.drain_calls(grace_seconds)
        self._app.close()

    def drain_calls(self, grace_seconds: float) -> None:
        """Reject new calls, and give those in flight `grace_seconds` to finish."""
        deadline = time.monotonic() + grace_seconds
        self._health.enter_graceful_shutdown()
        self._app.transfers.start_drain(deadline)
        self._wait_for_responses(deadline - grace_seconds / 2)
        self._server.stop(max(0, deadline - time.monotonic())).wait()
        for server in self._servers[1:]:
            server.stop(0).wait()

    def _wait_for_responses(self, deadline: float) -> None:
        """Wait until the responses now being sent have been written to their sockets.

        A stopping server closes a connection after its last write, which discards what the client has not
        received. It first waits for a ping's round trip, so data written before the stop does arrive.
        """
        for pool, transfer in self._app.transfers.list_responses():
            while isinstance(transfer.call, GrpcCall) and transfer in pool and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def _create_server(self) -> grpc.Server:
        settings = self._app.settings
        options = {
            # With SO_REUSEPORT, a second server on the same port would silently take half the connections.
            "grpc.so_reuseport": int(settings.workers > 1),
            "grpc.max_receive_message_length": settings.max_message_bytes,
            # Rejecting a short call in Python costs as much as serving it, so gRPC's core sheds load.
            "grpc.server.max_pending_requests": 1000,
            "grpc.server.max_pending_requests_hard_limit": 1200,
            "grpc.max_connection_age_ms": int(settings.max_connection_seconds * 1000),
            "grpc.keepalive_time_ms": 60_000,  # Detects dead clients and releases their calls.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 5_000,  # The client pings every 10 s.
        }
        # Every state in which a call blocks is bounded, so a thread is always free. They start on demand.
        thread_count = self._app.max_call_threads + self._app.transfers.max_blocked_threads
        server = grpc.server(ThreadPoolExecutor(thread_count), options=list(options.items()))
        server.add_generic_rpc_handlers([self._health.build_handler()])
        return server

    def _add_service(self, service: ServiceDescriptor, rpcs: Rpcs) -> None:
        handlers = {}
        for name, (permissions, handle) in rpcs.items():
            method = service.methods_by_name[name]
            streams = method.client_streaming or method.server_streaming
            handlers[name] = make_rpc_handler(
                method, Endpoint(self._app, name, permissions, streams=streams), handle
            )
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )


def _create_credentials(settings: Settings) -> grpc.ServerCredentials:
    """Create credentials that reload for each new connection, so certificate renewal needs no restart."""
    # The reloader returns None to keep the current certificates, which the type stubs do not allow.
    reloader: Any = make_tls_reloader(settings, _load_certificates)
    certificates = _load_certificates(settings)
    return grpc.dynamic_ssl_server_credentials(certificates, reloader, bool(settings.tls_client_ca))


def _load_certificates(settings: Settings) -> grpc.ServerCertificateConfiguration:
    key, chain, authority = read_tls_files(settings)
    create_tls_context(settings)
    return grpc.ssl_server_certificate_configuration([(key, chain)], authority)
