"""The `Call` implementation for HTTP requests."""

import asyncio
import math
from collections.abc import Iterable, Mapping
from time import monotonic
from urllib.parse import unquote

from aiohttp import web
from aiohttp.http import HttpProcessingError

from whyserve_server.api.call import Call
from whyserve_server.api.http.bodies import make_body_size_error
from whyserve_server.api.pipeline import Endpoint, make_abandoned_error
from whyserve_server.api.transfers import TransferPool
from whyserve_server.errors import InvalidInput
from whyserve_server.runtime.settings import MIB, Settings

TIMEOUT_HEADER = "X-Timeout-Seconds"
_SMALL_BODY_BYTES = 65536  # aiohttp buffers this much for every connection anyway.
_MIN_CHUNK_BYTES = 4096  # Smaller chunks are merged, which bounds their per-object overhead.


class HttpCall(Call):
    """Created on the event loop, then used by one thread. `path_parameters` are percent-decoded."""

    def __init__(
        self, request: web.BaseRequest, path_parameters: Mapping[str, str | None], settings: Settings
    ) -> None:
        super().__init__(settings.http_timeout_seconds)
        self.path_parameters = {
            name: unquote(part) for name, part in path_parameters.items() if part is not None
        }
        self._request, self._max_bytes = request, settings.max_message_bytes
        self._timeout_seconds = settings.http_timeout_seconds
        self._body = None if request.body_exists else b""

    @property
    def query(self) -> Mapping[str, str]:
        return self._request.query

    @property
    def has_plain_body(self) -> bool:
        """Whether the body has been received and is not compressed."""
        return self._body is not None and not self.get_header("content-encoding")

    def get_peer_host(self) -> str:
        return self._request.remote or ""

    def get_header(self, name: str) -> str | None:
        return self._request.headers.get(name)

    def get_certificate_names(self) -> Iterable[bytes]:
        """Return the subject alternative names or, if there are none, the common name, as gRPC does."""
        certificate = self._request.get_extra_info("peercert") or {}
        names = [name for _, name in certificate.get("subjectAltName", ()) if isinstance(name, str)]
        subject = (pair for group in certificate.get("subject", ()) for pair in group)
        return map(str.encode, names or [name for key, name in subject if key == "commonName"])

    def is_active(self) -> bool:
        assert self.deadline
        return self._request.protocol.transport is not None and monotonic() < self.deadline

    async def prepare_request(self, endpoint: Endpoint) -> None:
        """Receive the body on the event loop, so that no thread blocks on it, and set the deadline."""
        request, caller_deadline = self._request, None
        if timeout_header := self.get_header(TIMEOUT_HEADER):
            self.deadline = caller_deadline = self.start_time + _parse_timeout(timeout_header)
        if self._body is None:
            length = request.content_length
            if length and length <= min(_SMALL_BODY_BYTES, self._max_bytes) and request.content.is_eof():
                self._body = request.content.read_nowait()
            else:
                endpoint.check_admissible(self)
                self._body = await self._receive_body(endpoint.transfer_pools.http_requests, caller_deadline)
        self.deadline = min(monotonic() + self._timeout_seconds, caller_deadline or math.inf)

    def read_request(self) -> tuple[bytes, int, list[str]]:
        assert self._body is not None
        model = self.path_parameters.get("model")
        return self._body, len(self._body), [] if model is None else [model]

    def discard_body(self) -> None:
        """Free the request's memory while a slow client reads the response."""
        self._body = b""

    async def _receive_body(self, pool: TransferPool, deadline: float | None) -> bytes:
        request, chunks, loop = self._request, list[bytes](), asyncio.get_running_loop()
        if (request.content_length or 0) > self._max_bytes:
            raise make_body_size_error(self._max_bytes)
        timeout, is_receiving, size = asyncio.timeout_at(deadline), True, 0

        def expire_timeout() -> None:
            if is_receiving and not timeout.expired():
                timeout.reschedule(0)

        transfer = pool.add_transfer(self, lambda: loop.call_soon_threadsafe(expire_timeout))
        try:
            async with timeout:
                if (self.get_header("expect") or "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0
                while chunk := await request.content.readany():
                    if (size := size + len(chunk)) > self._max_bytes:
                        raise make_body_size_error(self._max_bytes)
                    if chunks and len(chunks[-1]) < _MIN_CHUNK_BYTES:
                        chunks[-1] += chunk
                    else:
                        chunks.append(chunk)
                    pool.record_progress(transfer, len(chunk), is_buffered=True)
            is_receiving = False
            # From 1 MiB, `bytes.join` releases the GIL, unlike writes to a growing buffer.
            return b"".join(chunks) if size < MIB else await asyncio.to_thread(b"".join, chunks)
        except OSError:  # Timeout or disconnect.
            raise transfer.error or make_abandoned_error(self) from None
        except web.RequestPayloadError, HttpProcessingError:
            raise InvalidInput("BAD_MESSAGE", "The body's framing does not match its headers.") from None
        finally:
            is_receiving = False
            pool.remove_transfer(transfer)
            chunks.clear()  # An error's traceback keeps this frame alive.


def _parse_timeout(header_value: str) -> float:
    try:
        if 0 < (seconds := float(header_value)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InvalidInput(
        "BAD_OPTION", f"{TIMEOUT_HEADER} must be a positive number; got {header_value[:100]!r}."
    )
