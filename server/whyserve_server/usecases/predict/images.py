"""The `PredictAdapter` for image models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyserve.v1 import audit_pb2, dataset_pb2
from whyserve_server.classifier.agreement import measure_disagreement
from whyserve_server.classifier.config import ImageConfig
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.image.model import ImageModel, require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.predicting.predictor import Arrays
from whyserve_server.usecases.explain_image import ImageService
from whyserve_server.usecases.explain_text.service import IsActive
from whyserve_server.usecases.predict import adapter

_OPTION_KEYS = ("target_class", "target_label", "with_picture", "heat_map_method", "dataset_id", "options")


@dataclass(frozen=True)
class ImageAdapter(adapter.PredictAdapter):
    service: ImageService
    max_image_pixels: int

    def create_preprocessor(
        self, model: Classifier, raw_inputs: Sequence[Any]
    ) -> tuple[adapter.Preprocess, int]:
        preprocessor = create_image_preprocessor(require_image_model(model))
        preprocessor = preprocessor.with_file_reader(self.max_image_pixels)
        return lambda files: preprocessor.build_inputs(preprocessor.to_pixels(files)), 1

    def explain_rows(
        self,
        model: Classifier,
        prediction: adapter.BatchPrediction,
        served: np.ndarray,
        options: Any,
        deadline: float | None,
        is_active: IsActive,
    ) -> Iterator[adapter.Explanation]:
        model = require_image_model(model)
        if isinstance(options, dict) and (unknown_keys := options.keys() - _OPTION_KEYS):
            message = f"Options must be among {', '.join(_OPTION_KEYS)}; got {min(unknown_keys)[:100]!r}."
            raise InvalidInput("BAD_OPTION", message)
        for index, probabilities in enumerate(served):
            request = adapter.parse_options(options, audit_pb2.ExplainImageRequest(model=model.spec))
            try:
                if prediction.raw_inputs:
                    request.image = prediction.raw_inputs[index]
                else:
                    set_request_image(request, model, prediction.inputs, index)
                response = self.service.explain(
                    request, deadline, is_active, record_drift=False, served_probabilities=probabilities
                )
            except InvalidInput as error:
                yield error
                continue
            explained = np.array(response.prediction.probabilities)
            agrees = measure_disagreement(probabilities, explained, model.scoring.precision) <= 1
            yield response if agrees else adapter.make_mismatch_error("image", "its other inputs")


def set_request_image(
    request: audit_pb2.ExplainImageRequest, model: ImageModel, inputs: Arrays, index: int
) -> None:
    if model.input_warning:
        raise UnusableModel("NOT_AN_IMAGE_MODEL", f"`{model.name}`: {model.input_warning}")
    row = np.atleast_1d(inputs[next(iter(model.signature.inputs))])[index : index + 1]
    if row.dtype == object:
        if row.size != 1:
            raise InvalidInput("UNREADABLE_ROW", f"A row must hold exactly one image file; got {row.size}.")
        request.image = row.item()
        return
    if row.dtype.kind == "f":
        row, request.layout.type = row.astype("<f4"), dataset_pb2.PIXEL_TYPE_FLOAT32
        if _is_range_optional(request, model) and np.isfinite(row).all():
            request.options.image.pixels.extend([row.min(initial=0), row.max(initial=1)])
    else:  # Convert to 8-bit intensities, as the service applies the configured pixel range to integers.
        preprocessor = create_image_preprocessor(model, request.options.image, row.shape[1:])
        preprocessor.check_shape(row.shape[1:], row.dtype)
        levels = preprocessor.to_unit_range(preprocessor.to_pixels(row.astype(np.float32))) * 255
        row, request.layout.type = levels.round().clip(0, 255).astype(np.uint8), dataset_pb2.PIXEL_TYPE_UINT8
    request.layout.shape.extend(row.shape[1:])
    request.image = row.tobytes()


def _is_range_optional(request: audit_pb2.ExplainImageRequest, model: ImageModel) -> bool:
    """Floats are fed unchanged, so a heat map alone needs no pixel range if none is configured."""
    is_stated = (
        model.config.image != ImageConfig() or request.options.image.ListFields() or model.has_rescaling
    )
    return not (is_stated or model.processor or request.with_picture or request.dataset_id)
