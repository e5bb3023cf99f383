"""Renders the page's results as HTML. Its requests are not production traffic, so drift ignores them."""

import functools
from typing import Annotated, Any

import jinja2
from pydantic import BaseModel, Field, ValidationError

from whyserve.reports import html
from whyserve.reports.image import ImageView
from whyserve.reports.text import TextView, select_top_classes
from whyserve.results import Audit, Comparison
from whyserve.v1 import audit_pb2, model_pb2, text_pb2
from whyserve_server.api.app import App
from whyserve_server.api.captures import capture_texts, make_image_callback
from whyserve_server.api.grpc import wire
from whyserve_server.api.http.bodies import read_json
from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.page.edited_text import EditedText, Span
from whyserve_server.api.traffic_access import can_read_records, check_traffic_access
from whyserve_server.errors import InvalidInput
from whyserve_server.store.files import FileStore
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.stored_audits import StoredAudits

_MAX_DELETED = 10_000  # Far more than anyone clicks.


class _Query(BaseModel):
    """The query. `target` names the class to explain, by default the predicted one.

    It is a name, not an index, because versions may order their classes differently.
    """

    version: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    target: str | None = None
    start: Annotated[int, Field(ge=0)] = 0


class _TextForm(BaseModel, str_min_length=0):  # Any bound makes pydantic reject lone surrogates.
    text: str
    pair: str | None = None
    inputs: dict[str, str] = {}
    deleted: Annotated[list[Span], Field(max_length=_MAX_DELETED)] = []


class PageViews:
    def __init__(self, app: App) -> None:
        self._app = app
        self._stored = StoredAudits(FileStore(app.settings.state, app.settings.storage_options))

    def render_text(self, body: bytes, call: HttpCall) -> bytes:
        form, query = (
            validate_form(_TextForm, read_json(body, self._app.settings)),
            validate_form(_Query, dict(call.query)),
        )
        request = text_pb2.ExplainTextRequest(
            model=_build_model_spec(call, query), inputs=form.inputs, options={"target_label": query.target}
        )

        def explain_text(text: str, pair: str | None, **options: Any) -> ExplainedText:
            text_request = text_pb2.ExplainTextRequest(text=text, text_pair=pair, options=options)
            text_request.MergeFrom(request)
            return self._app.texts.explain_text(
                text_request, call.deadline, call.is_active, record_drift=False
            )

        # The full text runs first, which validates its length. If it is only the baseline for an edited
        # text, `below_confidence=0` skips its explanation and costs one forward pass.
        result = explain_text(form.text, form.pair, below_confidence=0 if form.deleted else None)
        response, before = _create_response(result), None
        read_ranges = result.get_read_ranges() if result.truncated and result.get_read_ranges else []
        edited = EditedText(form.text, form.pair, form.deleted, read_ranges)
        if form.deleted:
            request.model.CopyFrom(response.model)
            result = explain_text(edited.text, edited.pair)
            response, before = _create_response(result), response
            if before.truncated:
                response.notes.append("The words that the model did not read in the whole text are omitted.")
        if call.is_recorded:
            capture_texts(call, [result], form.inputs, len(body) + response.ByteSize())
        view = TextView.from_response(edited.text, edited.pair, response)
        others = [view.response.target_class, *([before.prediction.class_index] if before else [])]
        return render_page_template(
            "text_result.html",
            view=view,
            segments=edited.iter_segments(view.iter_segments()),
            before=before and TextView(form.text, before),
            classes=select_top_classes(view.response.prediction, *others),
        )

    def render_image(self, body: bytes, call: HttpCall) -> bytes:
        query = validate_form(_Query, dict(call.query))
        request = audit_pb2.ExplainImageRequest(
            model=_build_model_spec(call, query), image=body, target_label=query.target, with_picture=True
        )
        response = self._app.images.explain(
            request,
            call.deadline,
            call.is_active,
            record_drift=False,
            on_response=make_image_callback(call, request),
        )
        return render_page_template("image_result.html", view=ImageView("", response))

    def render_audit_list(self, _: bytes, call: HttpCall) -> bytes:
        start = validate_form(_Query, dict(call.query)).start
        headings, older = self._stored.list_summaries(start, can_read_records(self._app.access, call))
        return render_page_template("audit_list.html", headings=headings, older=older, start=start)

    def render_audit(self, _: bytes, call: HttpCall) -> bytes:
        """Return the same HTML that `--report` writes."""
        check_traffic_access(self._app.access, call, call.path_parameters["dataset"])
        message = self._stored.get_result(call.path_parameters["dataset"], call.path_parameters["job"])
        return (
            (Audit(message) if isinstance(message, audit_pb2.Audit) else Comparison(message)).html().encode()
        )


def render_page_template(template: str, **values: Any) -> bytes:
    return _get_environment().get_template(template).render(**values).encode()


@functools.cache
def _get_environment() -> jinja2.Environment:
    reports = html.get_environment()
    return reports.overlay(loader=jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), reports.loader]))


def _build_model_spec(call: HttpCall, query: _Query) -> model_pb2.ModelSpec:
    return model_pb2.ModelSpec(name=call.path_parameters["model"], version=query.version)


def _create_response(result: ExplainedText) -> text_pb2.ExplainTextResponse:
    return text_pb2.ExplainTextResponse.FromString(wire.encode_response(result))


def validate_form[Form: BaseModel](form: type[Form], values: dict[str, Any]) -> Form:
    try:
        return form.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InvalidInput(
            "BAD_OPTION", f"`{(first_error['loc'] or ['text'])[0]}`: {first_error['msg']}."
        ) from None
