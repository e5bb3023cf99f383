"""Rejects cross-site requests and DNS rebinding by validating the Host and Origin headers."""

import ipaddress
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from whyserve_server.api.exposure import is_loopback
from whyserve_server.errors import PermissionDenied
from whyserve_server.runtime.settings import Settings

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.*-]+))(?::\d*)?", re.ASCII)


class OriginValidator:
    def __init__(self, settings: Settings) -> None:
        # A container listens on all addresses, even if its port is published on loopback alone.
        self._checks_host = (
            is_loopback(settings.host) or bool(settings.http_hosts) or not settings.requires_credential
        )
        listed = settings.http_hosts.lower().replace(",", " ").split()
        self._allowed_hosts = {"localhost", "127.0.0.1", *map(_parse_host_name, listed)} - {""}

    def validate_headers(self, headers: Mapping[str, str]) -> None:
        # With DNS rebinding, a page resolves its own name to 127.0.0.1 and becomes same-origin.
        host = headers.get("Host", "localhost").lower()
        if self._checks_host and not self._is_allowed_host(name := _parse_host_name(host)):
            raise PermissionDenied(
                "FOREIGN_HOST",
                f"The Host header {name[:100]!r} is not allowed. "
                "If it names this server or its proxy, add it to WHYSERVE_HTTP_HOSTS.",
            )
        origin = headers.get("Origin")
        if origin is None or origin.lower() in (f"http://{host}", f"https://{host}"):
            return
        # A proxy may have rewritten Host. Only the browser can set Sec-Fetch-Site, so it is trusted.
        if headers.get("Sec-Fetch-Site") != "same-origin":
            raise PermissionDenied("FOREIGN_ORIGIN", "Cross-origin requests are not allowed.")

    def _is_allowed_host(self, name: str) -> bool:
        if name in self._allowed_hosts or any(fnmatchcase(name, pattern) for pattern in self._allowed_hosts):
            return True
        try:
            ipaddress.ip_address(name)  # DNS rebinding needs a name.
        except ValueError:
            return False
        return True


def _parse_host_name(authority: str) -> str:
    match = _AUTHORITY.fullmatch(authority)
    return match[1] or match[2] if match else ""
