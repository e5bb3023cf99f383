"""The page's routes. Each data route requires the permission of the equivalent RPC."""

from collections.abc import Callable

from whyserve_server.api.access import Permission
from whyserve_server.api.app import App
from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.http.json_messages import serialize_message
from whyserve_server.api.http.route import JSON, Route
from whyserve_server.api.page.record_views import render_records
from whyserve_server.api.page.views import PageViews, render_page_template
from whyserve_server.api.pipeline import Endpoint

_HTML = "text/html; charset=utf-8"
_BASE_POLICY = (
    "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_FILE_HEADERS = {
    # Word shading uses style attributes, which cannot run code or, under this policy, load anything.
    "Content-Security-Policy": f"{_BASE_POLICY}; script-src 'self'; connect-src 'self'; style-src 'self'; "
    "style-src-attr 'unsafe-inline'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_DATA_HEADERS = {
    "Content-Security-Policy": f"{_BASE_POLICY}; style-src 'unsafe-inline'; sandbox",
    "Cache-Control": "no-store",
}
_SCRIPTS = ("main", "api", "explain", "words", "audits", "records")


def build_page_routes(app: App) -> list[Route]:
    views = PageViews(app)

    def list_models(_: bytes, call: HttpCall) -> bytes:
        return serialize_message(app.list_models(call))

    def build_data_route(
        method: str,
        path: str,
        handle: Callable[[bytes, HttpCall], bytes],
        name: str,
        *permissions: Permission,
    ) -> Route:
        content_type = JSON if handle is list_models else _HTML
        return Route(
            method, f"/page/{path}", handle, Endpoint(app, name, permissions), content_type, _DATA_HEADERS
        )

    return [
        _build_file_route("/", "index.html", _HTML, is_recording=app.recorder.is_enabled),
        _build_file_route(r"/page/style\.css", "style.css", "text/css; charset=utf-8"),
        *(
            _build_file_route(rf"/page/{name}\.js", f"{name}.js", "text/javascript; charset=utf-8")
            for name in _SCRIPTS
        ),
        build_data_route("GET", "models", list_models, "PageModels"),
        build_data_route(
            "POST", "models/(?P<model>[^/]+)/text", views.render_text, "PageText", Permission.EXPLAIN
        ),
        build_data_route(
            "POST", "models/(?P<model>[^/]+)/image", views.render_image, "PageImage", Permission.EXPLAIN
        ),
        build_data_route(
            "GET",
            "models/(?P<model>[^/]+)/records",
            lambda _, call: render_records(app, call),
            "PageRecords",
            Permission.RECORDS,
        ),
        build_data_route("GET", "audits", views.render_audit_list, "PageAudits", Permission.JOBS),
        build_data_route(
            "GET",
            "audits/(?P<dataset>[0-9a-f]{32})/(?P<job>[0-9a-f]{24})",
            views.render_audit,
            "PageAudit",
            Permission.JOBS,
        ),
    ]


def _build_file_route(path: str, template: str, content_type: str, **values: object) -> Route:
    content = render_page_template(template, **values)
    return Route("GET", path, lambda *_: content, None, content_type, _FILE_HEADERS)
