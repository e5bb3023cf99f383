"""Routes HTTP requests into the request pipeline, and maps its errors to HTTP statuses."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import orjson
from aiohttp import web

from whyserve_server.api.app import App
from whyserve_server.api.http.bodies import decode_body
from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.http.origin_validator import OriginValidator
from whyserve_server.api.http.responses import CHUNK_BYTES, stream_response
from whyserve_server.api.http.route import JSON, Route
from whyserve_server.api.pipeline import CallFailure, Endpoint
from whyserve_server.errors import InvalidInput, NotFound, ServiceError

# TF-Serving's mapping. Any other code is 500.
_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_STATUS_BY_REASON = {"REQUEST_TIMEOUT": 408, "BODY_TOO_LARGE": 413}


class Router:
    def __init__(self, app: App, routes: Sequence[Route], threads: Executor) -> None:
        self._settings, self._routes, self._threads = app.settings, routes, threads
        self._origin_validator = OriginValidator(app.settings)
        self._fallback_endpoint = Endpoint(app, "Http", [])

    async def handle_request(
        self, request: web.BaseRequest, should_close: Callable[[web.BaseRequest], bool]
    ) -> web.StreamResponse:
        """`should_close` tells, once the response is ready, whether it is the connection's last."""
        route, parts = self._find_route(request)
        call = HttpCall(request, parts, self._settings)
        response: web.StreamResponse
        try:
            body = await self._dispatch_request(request, route, call)
        except CallFailure as failure:
            response = _build_error_response(failure.error, call)
        else:
            is_small = len(body) <= CHUNK_BYTES or request.method == "HEAD"
            headers = _build_headers(call, route)
            response = (
                web.Response(body=body, headers=headers) if is_small else web.StreamResponse(headers=headers)
            )
        if should_close(request):
            response.force_close()
        if type(response) is web.StreamResponse:
            call.discard_body()
            pools = ((route and route.endpoint) or self._fallback_endpoint).transfer_pools
            await stream_response(request, response, body, call, pools.responses)
        return response

    def _find_route(self, request: web.BaseRequest) -> tuple[Route | None, dict[str, str | None]]:
        method = "GET" if request.method == "HEAD" else request.method
        url = request.rel_url
        for route in self._routes:
            path = url.raw_path_qs if route.path_has_query else url.raw_path
            if route.method == method and (match := route.pattern.fullmatch(path)):
                if route.excludes_browsers and "text/html" in request.headers.get("Accept", ""):
                    continue
                return route, match.groupdict()
        return None, {}

    async def _dispatch_request(self, request: web.BaseRequest, route: Route | None, call: HttpCall) -> bytes:
        try:
            self._origin_validator.validate_headers(request.headers)
            if route is None:
                raise _make_no_route_error(request)
            if route.endpoint is None:
                return route.handle(b"", call)
            await call.prepare_request(route.endpoint)
        except Exception as error:
            endpoint = (route and route.endpoint) or self._fallback_endpoint
            raise endpoint.record_failure(call, error) from None

        # For a short call, the handoff to a thread would take as long as the handler.
        if route.handle_inline and call.has_plain_body:
            response = route.endpoint.try_handle_inline(call, route.handle_inline)  # type: ignore[arg-type]
            if response is not None:
                return response

        def handle_body(body: bytes, _: object) -> bytes:
            limit = self._settings.max_message_bytes
            return route.handle(decode_body(body, call.get_header("content-encoding"), limit), call)

        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, route.endpoint.handle_request, call, handle_body)


def _make_no_route_error(request: web.BaseRequest) -> ServiceError:
    request_line = f"{request.method} {request.raw_path[:200]}"
    if request.path.lower().startswith("/v1/"):
        return InvalidInput("BAD_PATH", f"Malformed request: {request_line}")
    return NotFound("UNKNOWN_PATH", f"No route matches {request_line}. Models are under /v1/models/NAME.")


def _build_headers(call: HttpCall, route: Route | None = None) -> dict[str, str]:
    headers = {
        "Content-Type": route.content_type if route else JSON,
        "X-Content-Type-Options": "nosniff",
        "X-Request-Id": call.request_id,
    }
    return {**headers, **route.headers} if route else headers


def _build_error_response(error: ServiceError, call: HttpCall) -> web.Response:
    status = _STATUS_BY_REASON.get(error.reason) or _STATUS.get(error.code, 500)
    body = orjson.dumps({"error": error.message.encode(errors="replace").decode()})
    response = web.Response(status=status, body=body, headers=_build_headers(call))
    response.headers["X-Whyserve-Reason"] = error.reason
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    # The body may never arrive; do not parse the next request as that body.
    if status == 408 or call.get_header("expect"):
        response.force_close()
    return response
