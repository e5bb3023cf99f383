"""Validation of listen addresses and TLS settings, and loading of TLS credentials."""

import ipaddress
import logging
import socket
import ssl
from collections.abc import Callable

from whyserve_server.api.access import read_callers
from whyserve_server.errors import InvalidInput
from whyserve_server.runtime.settings import Settings

log = logging.getLogger(__name__)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def format_http_url(settings: Settings, port: int) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{format_address(settings.host, port)}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(settings: Settings) -> None:
    """Raise `InvalidInput` for settings that are inconsistent or expose the server unintentionally."""
    if bool(settings.tls_cert) != bool(settings.tls_key) or (
        settings.tls_client_ca and not settings.tls_cert
    ):
        raise make_settings_error("TLS requires both --tls-cert and --tls-key.")
    if bool(settings.tf_serving_cert) != bool(settings.tf_serving_key):
        raise make_settings_error(
            "Set both WHYSERVE_TF_SERVING_CERT and WHYSERVE_TF_SERVING_KEY, or neither."
        )
    uses_tls = settings.tf_serving_tls or settings.tf_serving_ca or settings.tf_serving_cert
    if uses_tls and (settings.tf_serving or "").startswith("http://"):
        raise make_settings_error(
            f"TLS to TF-Serving requires an https:// URL or --predictor_use_ssl; got {settings.tf_serving}."
        )
    if settings.tls_cert:
        create_tls_context(settings)
    ports = [port for port in settings.ports.values() if port]
    if len(set(ports)) < len(ports):  # With SO_REUSEPORT, binding a port twice would not fail.
        raise make_settings_error(f"Port numbers must be distinct; got {settings.ports}.")
    callers = read_callers(settings.access_file) if settings.access_file else []
    if any(caller.certificate for caller in callers) and not settings.tls_client_ca:
        raise make_settings_error("The access file lists certificates, which requires --tls-client-ca.")
    if is_loopback(settings.host):
        return
    if not (settings.requires_credential or settings.allow_unauthenticated):
        raise make_settings_error(
            f"On {settings.host}, anyone who reaches the port could read, upload and delete. "
            "Pass --access-file or --tls-client-ca, or accept that with --allow-unauthenticated "
            "(WHYSERVE_ALLOW_UNAUTHENTICATED=true)."
        )
    if settings.access_file and not (settings.tls_cert or settings.allow_plaintext_tokens):
        raise make_settings_error(
            f"On {settings.host}, tokens would cross the network unencrypted. "
            "Pass --tls-cert and --tls-key, or accept that with --allow-plaintext-tokens."
        )


def open_listener(host: str, port: int, *, reuse_port: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    is_dual_stack = host == "::" and socket.has_dualstack_ipv6()  # gRPC also accepts IPv4 on `::`.
    return socket.create_server(
        (host, port), family=family, reuse_port=reuse_port, dualstack_ipv6=is_dual_stack
    )


def find_free_port(host: str, port: int) -> int:
    """Return `port`, or an ephemeral port for 0, after checking that it can be bound."""
    try:
        with open_listener(host, port) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise make_settings_error(f"Cannot listen on {format_address(host, port)}: {cause}.") from None


def create_tls_context(settings: Settings) -> ssl.SSLContext:
    """Load the current TLS files. Unlike gRPC, this reports why they are invalid."""
    assert settings.tls_cert and settings.tls_key
    for path in filter(None, (settings.tls_cert, settings.tls_key, settings.tls_client_ca)):
        path.open("rb").close()  # This error names the file.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Disable session resumption: a resumed session would survive a change of the client CA.
    context.options, context.num_tickets = context.options | ssl.OP_NO_TICKET, 0
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise make_settings_error(
            f"The TLS files must be PEM, with an unencrypted key that matches the certificate: {error}"
        ) from None
    return context


def read_tls_files(settings: Settings) -> tuple[bytes, bytes, bytes | None]:
    """Return (private key, certificate chain, client CA or None)."""
    assert settings.tls_cert and settings.tls_key
    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    return settings.tls_key.read_bytes(), settings.tls_cert.read_bytes(), authority


def make_tls_reloader[T](
    settings: Settings, create_credentials: Callable[[Settings], T]
) -> Callable[[], T | None]:
    """Return a function that returns new credentials if the TLS files have changed, and otherwise None."""
    in_use = read_tls_files(settings)

    def reload_if_changed() -> T | None:
        nonlocal in_use
        try:
            if (current := read_tls_files(settings)) != in_use:
                credentials, in_use = create_credentials(settings), current
                return credentials
        except OSError, InvalidInput:
            log.warning("TLS reload failed; keeping the previous credentials")
        return None

    return reload_if_changed


def make_settings_error(message: str) -> InvalidInput:
    return InvalidInput("BAD_SETTINGS", message)
