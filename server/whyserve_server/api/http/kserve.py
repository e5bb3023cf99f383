"""KServe's liveness and readiness routes."""

from dataclasses import replace
from typing import Any

import orjson

from whyserve_server.api.app import App
from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.http.route import Route
from whyserve_server.api.http.tf_serving import build_tf_serving_routes
from whyserve_server.api.pipeline import Endpoint
from whyserve_server.errors import Unavailable

_MODEL = r"/models/(?P<model>[^/:]+)"


def build_kserve_routes(app: App) -> list[Route]:
    """The V1 routes shadow TF-Serving's and the page's, so they require the setting `kserve_routes`."""
    status_route = next(
        route
        for route in build_tf_serving_routes(app)
        if route.method == "GET" and route.pattern.fullmatch("/v1/models/NAME")
    )

    def get_readiness(body: bytes, call: HttpCall) -> bytes:
        name, status = call.path_parameters["model"], orjson.loads(status_route.handle(body, call))
        states = status["model_version_status"]
        if not any(state["state"] == "AVAILABLE" for state in states):
            causes = "".join(f" {state['status']['error_message']}" for state in states[:1])
            raise Unavailable("MODEL_NOT_READY", f"No version of `{name}` is available.{causes}")
        return orjson.dumps({"name": name, "ready": True, **status})

    def list_names(_: bytes, call: HttpCall) -> bytes:
        return orjson.dumps({"models": list(map(app.backend.get_served_name, app.registry.list_names()))})

    # The port opens after the models load and closes when draining starts, so these are constant.
    routes = [
        _build_constant_route("/v2/health/live", {"live": True}),
        _build_constant_route("/v2/health/ready", {"ready": True}),
        replace(status_route, path=f"/v2{_MODEL}/ready", handle=get_readiness),
    ]
    if app.settings.kserve_routes:
        routes += [
            replace(_build_constant_route("/", {"status": "alive"}), excludes_browsers=True),
            Route("GET", "/v1/models", list_names, Endpoint(app, "ListModels", [])),
            replace(status_route, path=f"/v1{_MODEL}", handle=get_readiness),
        ]
    return routes


def _build_constant_route(path: str, document: Any) -> Route:
    content = orjson.dumps(document)
    return Route("GET", path, lambda *_: content, None)
