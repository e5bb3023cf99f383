"""A pool of connections to TF-Serving's address, each to one of its replicas."""

import functools
import itertools
import json
import threading
import time
import weakref
from typing import cast

import grpc
from tensorflow_serving.apis import prediction_service_pb2_grpc

from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.tf_serving.rest_channel import RestChannel

# The replica count is unknown, so each connection picks one at random. 16 connections miss a given one of
# three replicas with probability 1/650. Renewal rebalances the load and discovers new replicas.
_CONNECTIONS = 16
_RENEWAL_SECONDS = 10.0
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}),
    ),
    # By default gRPC waits up to two minutes before it tries a restarted server again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Otherwise all channels to one address would share a connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("SingleThreadedUnaryStream", 1),  # See `_make_relay_method`.
)


class Connection:
    """Closes when unreferenced. `versions` caches the version of each (name, label) on this replica."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.close = weakref.finalize(self, channel.close)  # A channel otherwise waits for a full GC.
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self.get_relay_method = functools.cache(functools.partial(_make_relay_method, channel))
        self.ready_future = grpc.channel_ready_future(channel)
        self.opened_at = time.monotonic()
        self.versions: dict[tuple[str, str], int] = {}

    @property
    def is_established(self) -> bool:
        return self.ready_future.done() and not self.ready_future.cancelled()


def _make_relay_method(channel: grpc.Channel, method: str) -> grpc.UnaryStreamMultiCallable:
    """Return a bytes-to-bytes RPC. A stream is identical on the wire, and can be cancelled while waiting."""
    service = "ModelService" if method == "GetModelStatus" else "PredictionService"
    return channel.unary_stream(f"/tensorflow.serving.{service}/{method}")


class ConnectionPool:
    """Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        assert settings.tf_serving
        self._settings, self._address = settings, settings.tf_serving
        self.uses_rest = self._address.startswith(("http://", "https://"))
        files = (settings.tf_serving_ca, settings.tf_serving_key, settings.tf_serving_cert)
        self._credentials = None
        if settings.tf_serving_tls or any(files):
            self._credentials = grpc.ssl_channel_credentials(
                *(path.read_bytes() if path else None for path in files)
            )
        self._lock = threading.Lock()
        self._rotation_counter = itertools.count()
        self._closed = False
        self._connections = [self._open_connection() for _ in range(_CONNECTIONS)]

    def list_round_robin(self) -> list[Connection]:
        """Return all connections in round-robin order, with established ones first."""
        offset = next(self._rotation_counter) % _CONNECTIONS
        connections = self._connections[offset:] + self._connections[:offset]
        if time.monotonic() > connections[0].opened_at + _RENEWAL_SECONDS:
            self._replace_connection(connections[0])
        if connections[0].is_established:
            return connections
        return sorted(connections, key=lambda connection: not connection.is_established)

    def discard_connection(self, failed: Connection, *, frozen: bool = False) -> None:
        """Replace `failed`. If its replica is `frozen`, replace all connections, as any may lead to it."""
        if failed.is_established:  # Otherwise gRPC is still looking for a replica.
            for connection in list(self._connections) if frozen else [failed]:
                self._replace_connection(connection)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._connections:
                connection.ready_future.cancel()
                connection.close()

    def _replace_connection(self, old: Connection) -> None:
        """Operations that hold `old` keep using it."""
        with self._lock:
            if old in self._connections and not self._closed:
                old.ready_future.cancel()
                self._connections[self._connections.index(old)] = self._open_connection()

    def _open_connection(self) -> Connection:
        if self.uses_rest:
            return Connection(cast(grpc.Channel, RestChannel(self._settings)))
        if self._credentials:
            return Connection(grpc.secure_channel(self._address, self._credentials, _OPTIONS))
        return Connection(grpc.insecure_channel(self._address, _OPTIONS))
