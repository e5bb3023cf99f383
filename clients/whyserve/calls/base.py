"""The channel of a client, and the two I/O operations that its methods are built on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from whyserve.connection import DEFAULT_ADDRESS, Connection
from whyserve.errors import from_rpc_error
from whyserve.v1 import explainer_pb2, explainer_pb2_grpc

_METHODS = explainer_pb2.DESCRIPTOR.services_by_name["ExplainerService"].methods
_STREAMING_METHODS = {
    method.name for method in _METHODS if method.client_streaming or method.server_streaming
}

OnResponse = Callable[[Any], None]
Headers = tuple[tuple[str, str], ...]


class BaseClient(ABC):
    _grpc_api: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = 30.0,
        token: str | None = None,
        tls: bool = False,
        ca_cert: str | Path | None = None,
        client_cert: str | Path | None = None,
        client_key: str | Path | None = None,
        allow_plaintext_token: bool = False,
    ) -> None:
        """Open a channel. It connects on the first call.

        Args:
            address: The server's HOST:PORT.
            timeout: The default deadline of a call in seconds, or None. Uploads and jobs have no default.
            token: A bearer token.
            tls: Use TLS. Each of the three files implies it.
            ca_cert: The PEM file of the authority that signed the server's certificate.
            client_cert, client_key: PEM files for mutual TLS.
            allow_plaintext_token: Allow sending `token` to another host without TLS.
        """
        connection = Connection(address, token, tls, ca_cert, client_cert, client_key, allow_plaintext_token)
        self.timeout = timeout
        self._address, self._metadata = address, connection.metadata
        self._channel = connection.open_channel(self._grpc_api)
        self._stub = explainer_pb2_grpc.ExplainerServiceStub(self._channel)

    async def _call_rpc(
        self,
        name: str,
        request: Any,
        timeout: float | None = None,
        on_response: OnResponse | None = None,
        headers: Headers = (),
    ) -> Any:
        """Call the RPC `name` and return its response, or the last one of a stream.

        `request` is an iterator for a client-streaming RPC. A server-streaming RPC needs `on_response`.
        """
        if timeout is None and name not in _STREAMING_METHODS:
            timeout = self.timeout
        try:
            return await self._send_request(
                getattr(self._stub, name), request, timeout, on_response, self._metadata + headers
            )
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None

    @abstractmethod
    async def _send_request(
        self,
        method: Any,
        request: Any,
        timeout: float | None,
        on_response: OnResponse | None,
        metadata: Headers,
    ) -> Any: ...

    @abstractmethod
    async def _run_blocking[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """Run slow local work without blocking an event loop."""
