"""Explanations of single images."""

import os
import sys
from pathlib import Path
from typing import Any, Literal, Unpack

from whyserve.calls.audit import AuditOptions, build_audit_options
from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import Data, OnProgress, ensure_dataset, run_job
from whyserve.columns import pop_column_options, reject_options
from whyserve.errors import FailedPrecondition
from whyserve.request_fields import build_message, build_model_spec, build_record_headers, parse_enum
from whyserve.v1 import audit_pb2

_AUDIT_ONLY_OPTIONS = (
    "method",
    "features",
    "max_rules",
    "layer",
    "reliance",
    "seed",
    "trust_labels",
    "neutral",
)


class ImageCalls(BaseClient):
    async def explain_image(
        self,
        model: str,
        image: Any,
        data: Data | None = None,
        *,
        target: int | str | None = None,
        with_picture: bool | None = None,
        heat_map_method: Literal["gradient", "occlusion"] | None = None,
        version: int | str | None = None,
        request_id: str | None = None,
        record: bool | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[AuditOptions],
    ) -> audit_pb2.ExplainImageResponse:
        """Return the prediction and a heat map for one image. Other arguments are those of `audit`.

        Args:
            image: A path, a file's bytes, or an array [height, width] or [height, width, channels].
            data: Adds the deciding rule of the audit on this data, which is run first if necessary. For many
                images, upload it once and pass its id.
            target: The heat map's class, by index or name. Default: the predicted class.
            with_picture: Include the preprocessed image. Default: only in a notebook.
            heat_map_method: Default: "gradient" if it gives a map, otherwise "occlusion".
            request_id, record: As in `explain_text`.
        """
        columns, headers = pop_column_options(options), build_record_headers(request_id, record)
        if data is None:
            reject_options(columns, "it applies only with --data")
            audit_options = {key: options.get(key) or None for key in _AUDIT_ONLY_OPTIONS}
            reject_options(audit_options, "it configures the audit, and applies only with --data")
        spec, options_message = build_model_spec(model, version), build_audit_options(options)
        request = await self._run_blocking(_build_image_request, image)
        fields = {
            "target_label" if isinstance(target, str) else "target_class": target,
            "with_picture": _is_in_notebook() if with_picture is None else with_picture,
            "heat_map_method": parse_enum(audit_pb2.HeatMapMethod, "HEAT_MAP_METHOD_", heat_map_method),
        }
        request.MergeFrom(
            build_message(audit_pb2.ExplainImageRequest, model=spec, options=options_message, **fields)
        )
        if data is not None:
            request.dataset_id = await ensure_dataset(self, data, on_progress, timeout, columns, model=model)
        try:
            return await self._call_rpc("ExplainImage", request, timeout, headers=headers)
        except FailedPrecondition as error:
            if error.reason != "NOT_AUDITED":
                raise
        audit_request = audit_pb2.ExplainGlobalRequest(
            model=spec, dataset_id=request.dataset_id, options=options_message
        )
        audit = await run_job(self, "ExplainGlobal", audit_request, on_progress, timeout)
        request.model.CopyFrom(audit.model)  # A newer version may have been deployed during the audit.
        return await self._call_rpc("ExplainImage", request, timeout, headers=headers)


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules


def _render_notebook_frame(response: audit_pb2.ExplainImageResponse) -> str:
    from whyserve.reports.image import render_notebook_frame  # Text callers need no NumPy.

    return render_notebook_frame(response)


# The response renders in a notebook, but stays a plain message that can be compared, copied and serialized.
audit_pb2.ExplainImageResponse._repr_html_ = _render_notebook_frame  # type: ignore[attr-defined]


def _build_image_request(image: Any) -> audit_pb2.ExplainImageRequest:
    if isinstance(image, bytes):
        return audit_pb2.ExplainImageRequest(image=image)
    is_path = isinstance(image, str | os.PathLike)
    if is_path and Path(image).suffix.lower() != ".npy":
        return audit_pb2.ExplainImageRequest(image=Path(image).read_bytes())
    from whyserve.images.arrays import encode_image  # Text callers need no NumPy.

    layout, content = encode_image(Path(image) if is_path else image)
    return audit_pb2.ExplainImageRequest(image=content, layout=layout)
