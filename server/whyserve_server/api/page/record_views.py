"""Renders recorded predictions for the page."""

import base64
from typing import Annotated

from pydantic import BaseModel, Field

from whyserve.images.previews import encode_record_image
from whyserve.reports import records as wording
from whyserve.reports.image import ImageView
from whyserve.reports.text import select_top_classes
from whyserve.v1 import records_pb2
from whyserve_server.api.app import App
from whyserve_server.api.http.call import HttpCall
from whyserve_server.api.page.views import render_page_template, validate_form

_MAX_LISTED_RECORDS, _MAX_EXPLAINED_RECORDS = 100, 10
_BROWSER_IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".gif": "gif", ".webp": "webp", ".bmp": "bmp"}


class _Query(BaseModel):
    request_id: Annotated[str, Field(max_length=1000)] = ""
    row: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    period: Annotated[str, Field(max_length=1000)] = ""


def render_records(app: App, call: HttpCall) -> bytes:
    """List a period's records or, for a request id, explain that call's."""
    query, model = validate_form(_Query, dict(call.query)), call.path_parameters["model"]
    request_id = query.request_id.strip() or None
    request = records_pb2.FindRecordsRequest(
        model_name=model,
        request_id=request_id,
        row_index=query.row,
        period=query.period,
        limit=_MAX_EXPLAINED_RECORDS if request_id else _MAX_LISTED_RECORDS,
        explain=bool(request_id),
    )
    responses = list(app.record_service.find_records(request, call.deadline, call.is_active))
    return render_page_template(
        "record_result.html" if request_id else "record_list.html",
        records=[response.record for response in responses if response.HasField("record")],
        notes=[response.note for response in responses if response.note],
        wording=wording,
        build_image_view=ImageView,
        build_image_url=_build_image_url,
        select_top_classes=select_top_classes,
    )


def _build_image_url(record: records_pb2.Record) -> str | None:
    suffix, content = encode_record_image(record)
    if image_type := _BROWSER_IMAGE_TYPES.get(suffix):
        return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
    return None
