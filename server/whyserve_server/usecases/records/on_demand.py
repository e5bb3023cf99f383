"""Explains a recorded prediction afterwards, by the version that made it or not at all."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf import json_format

from whyserve.v1 import audit_pb2, model_pb2, records_pb2, text_pb2
from whyserve_server.classifier.agreement import measure_disagreement
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, NotFound, UnusableModel
from whyserve_server.serving.backend import Backend
from whyserve_server.store.records.schema import Record
from whyserve_server.usecases.explain_image import ImageService
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.explain_text.service import IsActive, TextService
from whyserve_server.usecases.records.messages import build_layout

type Explanation = text_pb2.ExplainTextResponse | audit_pb2.ExplainImageResponse


class _UnexplainableError(Exception):
    """The message says why the record has no explanation."""


@dataclass(frozen=True)
class RecordExplainer:
    backend: Backend
    texts: TextService
    images: ImageService
    serialize_text: Callable[[ExplainedText], bytes]
    """Returns an ExplainTextResponse as JSON."""

    def add_explanation(
        self, message: records_pb2.Record, record: Record, deadline: float | None, is_active: IsActive
    ) -> None:
        """Set the explanation of `message`, or add a note that says why there is none."""
        try:
            explanation = self._explain_record(record, deadline, is_active)
        except (InvalidInput, NotFound, UnusableModel) as error:
            message.notes.append(f"Not explained: {error.message}")
        except _UnexplainableError as error:
            message.notes.append(f"Not explained: {error}")
        else:
            field: Any = message.image_explanation if record.text is None else message.text_explanation
            field.CopyFrom(explanation)
            message.explained_on_demand = True
            if explanation.prediction.HasField("label_is_on"):
                message.prediction.label_is_on = explanation.prediction.label_is_on

    def add_picture(self, message: records_pb2.Record, record: Record, deadline: float | None) -> None:
        """Add the model's input to a recorded heat map, if the version's preprocessing is still available."""
        if not message.HasField("image_explanation") or message.image_explanation.HasField("picture"):
            return
        spec = model_pb2.ModelSpec(name=record.model, version=record.version)
        with suppress(InvalidInput, NotFound, UnusableModel, _UnexplainableError):
            _check_hash(model := self.backend.resolve_model(spec, deadline), record)
            picture = self.images.render_input(_build_image_request(record, spec), model)
            message.image_explanation.picture.CopyFrom(picture)

    def _explain_record(self, record: Record, deadline: float | None, is_active: IsActive) -> Explanation:
        if not record.model_hash or record.probabilities is None:
            raise _UnexplainableError("The call did not use the explained signature of a loaded classifier.")
        if record.text is None and record.image is None:
            raise _UnexplainableError("No text or image could be recovered from the call's tensors.")
        spec = model_pb2.ModelSpec(name=record.model, version=record.version)
        _check_hash(self.backend.resolve_model(spec, deadline), record)
        explain = self._explain_image if record.text is None else self._explain_text
        explanation, model = explain(record, spec, deadline, is_active)
        _check_hash(model, record)  # The version may have been replaced meanwhile.
        prediction, served = explanation.prediction, np.array(record.probabilities, np.float32)
        disagreement = measure_disagreement(
            served, np.array(prediction.probabilities, np.float32), model.scoring.precision
        )
        if not disagreement <= 1:
            raise _UnexplainableError(
                f"Version {record.version} does not reproduce the recorded probabilities from the recorded "
                "text or image. The call may have had other padding or preprocessing."
            )
        return explanation

    def _explain_text(
        self, record: Record, spec: model_pb2.ModelSpec, deadline: float | None, is_active: IsActive
    ) -> tuple[Explanation, Classifier]:
        request = text_pb2.ExplainTextRequest(
            model=spec,
            text=record.text,
            text_pair=record.text_pair,
            inputs=record.extra_inputs,
            options={"target_class": record.predicted_class},
        )
        result = self.texts.explain_text(request, deadline, is_active, record_drift=False)
        return json_format.Parse(self.serialize_text(result), text_pb2.ExplainTextResponse()), result.model

    def _explain_image(
        self, record: Record, spec: model_pb2.ModelSpec, deadline: float | None, is_active: IsActive
    ) -> tuple[Explanation, Classifier]:
        request = _build_image_request(record, spec)
        models: list[Classifier] = []
        response = self.images.explain(
            request,
            deadline,
            is_active,
            record_drift=False,
            on_response=lambda _, model: models.append(model),
        )
        return response, models[-1]


def _build_image_request(record: Record, spec: model_pb2.ModelSpec) -> audit_pb2.ExplainImageRequest:
    request = audit_pb2.ExplainImageRequest(
        model=spec,
        image=record.image,
        layout=build_layout(record),
        target_class=record.predicted_class,
        with_picture=True,
    )
    if record.image_options:
        json_format.Parse(record.image_options, request.options.image)
    return request


def _check_hash(model: Classifier, record: Record) -> None:
    if model.fingerprint != record.model_hash:
        raise _UnexplainableError(
            f"The files of version {record.version} have changed since this prediction: their hash is "
            f"{model.fingerprint[:12]}, and was {record.model_hash[:12]}."
        )
