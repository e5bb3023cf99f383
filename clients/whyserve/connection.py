"""Opens gRPC channels to a server."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from whyserve.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:8600"

_CHANNEL_OPTIONS = (
    # The server enforces size limits; gRPC's default of 4 MiB would reject a large batch or audit first.
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Balances calls over a name's addresses, such as those of a headless Kubernetes service.
    ("grpc.lb_policy_name", "round_robin"),
    # A connection reaches one worker, so clients in one process must not share subchannels.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Jobs and uploads have no deadline, so only keepalive pings detect a frozen or unreachable server.
    # The server allows one every 5 s. The ping timeout has two option names, depending on gRPC's version.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Connection:
    """A server's address and credentials. `whyserve.Client` documents the fields."""

    address: str = DEFAULT_ADDRESS
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_cert: str | Path | None = None
    client_cert: str | Path | None = None
    client_key: str | Path | None = None
    allow_plaintext_token: bool = False

    def __post_init__(self) -> None:
        if bool(self.client_cert) != bool(self.client_key):
            raise InvalidArgument("Mutual TLS needs both client_cert and client_key; got only one.")
        if not self.token:
            return
        if not (self.token.isascii() and self.token.strip().isprintable()):
            raise InvalidArgument("The token must be one line of printable ASCII.")
        if not (self._uses_tls or self.allow_plaintext_token or _is_local_address(self.address)):
            raise InvalidArgument(
                f"The token would be sent to {self.address} unencrypted. "
                "Use TLS, or accept that with allow_plaintext_token (--allow-plaintext-token)."
            )

    @property
    def _uses_tls(self) -> bool:
        return bool(self.tls or self.ca_cert or self.client_cert)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata of every call."""
        return (("authorization", f"Bearer {self.token.strip()}"),) if self.token else ()

    def open_channel(self, api: Any) -> Any:
        """Open a channel with `api`, which is the module `grpc` or `grpc.aio`."""
        if not self._uses_tls:
            return api.insecure_channel(self.address, options=_CHANNEL_OPTIONS)
        files = (self.ca_cert, self.client_key, self.client_cert)
        credentials = grpc.ssl_channel_credentials(
            *(Path(path).read_bytes() if path else None for path in files)
        )
        return api.secure_channel(self.address, credentials, options=_CHANNEL_OPTIONS)


def _is_local_address(address: str) -> bool:
    return bool(re.fullmatch(r"unix:.*|(localhost|127(\.\d{1,3}){3}|\[::1\]):\d+", address))
