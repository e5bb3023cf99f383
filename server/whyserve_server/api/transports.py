"""The gRPC and HTTP servers of one worker process."""

from collections.abc import Callable

from whyserve_server.api.app import App
from whyserve_server.api.grpc.server import GrpcServer
from whyserve_server.api.http.kserve import build_kserve_routes
from whyserve_server.api.http.route import Route
from whyserve_server.api.http.server import HttpServer
from whyserve_server.api.http.tf_serving import build_tf_serving_routes
from whyserve_server.api.page.routes import build_page_routes

ROUTES: list[Callable[[App], list[Route]]] = [build_kserve_routes, build_tf_serving_routes, build_page_routes]


class Transports:
    """After `start`, `address` is the gRPC address, and `url` the HTTP URL if that port is enabled."""

    address = url = ""

    def __init__(self, app: App) -> None:
        self._app, self._grpc, self._http = app, GrpcServer(app), None
        if app.settings.http_port is not None:
            self._http = HttpServer(app, [route for routes in ROUTES for route in routes(app)])

    def start(self) -> None:
        """Load the models, then open the ports."""
        self.address = self._grpc.start()
        if self._http:
            self.url = self._http.start()

    def stop(self, grace_seconds: float) -> None:
        """Reject new calls, and give those in flight `grace_seconds` to finish."""
        drained = self._http.drain_calls(grace_seconds) if self._http and self.url else None
        self.url = ""
        self._grpc.drain_calls(grace_seconds)
        if drained:
            drained.result()
        self._app.close()
