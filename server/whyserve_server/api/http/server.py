"""The HTTP server of one process. Its event loop runs in a dedicated thread."""

import asyncio
import logging
import ssl
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic

from aiohttp import web

from whyserve_server.api.app import App
from whyserve_server.api.exposure import create_tls_context, format_http_url, make_tls_reloader, open_listener
from whyserve_server.api.http.adapter import Router
from whyserve_server.api.http.responses import has_unsent_data
from whyserve_server.api.http.route import Route
from whyserve_server.api.transfers import POLL_SECONDS
from whyserve_server.runtime.settings import Settings

# Longer than the 60 s idle timeout of load balancers, so that they close the connection first.
_IDLE_SECONDS = 75
_BACKLOG = 1024  # Matches gRPC's limit on pending calls.

# aiohttp logs a traceback for each malformed request. Handler errors are logged by the pipeline.
logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)


class HttpServer:
    def __init__(self, app: App, routes: Sequence[Route]) -> None:
        self._settings = app.settings
        self._threads = ThreadPoolExecutor(app.max_call_threads)
        self._router = Router(app, routes, self._threads)
        self._loop = asyncio.new_event_loop()
        self._first_used = weakref.WeakKeyDictionary[asyncio.Transport, float]()
        self._open_calls, self._draining = 0, False

    def start(self) -> str:
        """Open the port and return its URL."""
        threading.Thread(target=self._run_event_loop, name="http", daemon=True).start()
        return format_http_url(
            self._settings, asyncio.run_coroutine_threadsafe(self._start_listening(), self._loop).result()
        )

    def drain_calls(self, grace_seconds: float) -> Future[None]:
        """Reject new connections, and give calls in flight `grace_seconds` to finish."""
        drained = asyncio.run_coroutine_threadsafe(
            self._drain_connections(monotonic() + grace_seconds), self._loop
        )
        drained.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        return drained

    def _run_event_loop(self) -> None:
        self._loop.run_forever()
        self._threads.shutdown(wait=False)
        self._loop.close()

    async def _start_listening(self) -> int:
        settings = self._settings
        server = web.Server(
            self._handle_request, access_log=None, auto_decompress=False, keepalive_timeout=_IDLE_SECONDS
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        assert settings.http_port is not None
        self._listener = open_listener(settings.host, settings.http_port, reuse_port=settings.workers > 1)
        tls = _create_reloading_tls_context(settings) if settings.tls_cert else None
        self._site = web.SockSite(self._runner, self._listener, ssl_context=tls, backlog=_BACKLOG)
        await self._site.start()
        return self._listener.getsockname()[1]

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self._open_calls += 1
        try:
            return await self._router.handle_request(request, self._should_close)
        finally:
            self._open_calls -= 1

    def _should_close(self, request: web.BaseRequest) -> bool:
        if (transport := request.transport) is None:
            return False
        now = monotonic()
        age = now - self._first_used.setdefault(transport, now)
        return self._draining or age > self._settings.max_connection_seconds

    async def _drain_connections(self, deadline: float) -> None:
        self._draining = True
        # asyncio leaks a connection that it accepted just before the server closed.
        self._loop.remove_reader(self._listener)
        await asyncio.sleep(POLL_SECONDS)
        await self._site.stop()
        # aiohttp's shutdown would truncate a body that is still being received or sent. The second idle poll
        # covers data between the TLS layer and the kernel, which neither reports.
        idle_poll_count = 0
        while idle_poll_count < 2 and monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            is_busy = self._open_calls or any(map(has_unsent_data, self._first_used))
            idle_poll_count = 0 if is_busy else idle_poll_count + 1
        await self._runner.cleanup()


def _create_reloading_tls_context(settings: Settings) -> ssl.SSLContext:
    """Create a context that reloads the TLS files for each new connection."""
    reload_context, first = make_tls_reloader(settings, create_tls_context), create_tls_context(settings)
    current = first

    def select_context(connection: ssl.SSLObject, *_: object) -> None:
        nonlocal current
        connection.context = current = reload_context() or current

    first.sni_callback = select_context
    return first
