"""Captures of TF-Serving's RPCs and routes, whose tensors are split into one record per example."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow_serving.apis import classification_pb2, predict_pb2

from whyserve.v1.audit_pb2 import ExplainImageRequest
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import Exhausted, ServiceError
from whyserve_server.image.model import ImageModel
from whyserve_server.serving.predicting.examples import EXAMPLES_INPUT, get_example_list, serialize_examples
from whyserve_server.serving.predicting.predictor import DEFAULT_SIGNATURE, Arrays
from whyserve_server.serving.predicting.tensors import read_tensors
from whyserve_server.store.records.schema import Record
from whyserve_server.text.model import TextModel
from whyserve_server.usecases.predict.adapter import BatchPrediction
from whyserve_server.usecases.predict.drift_recorder import iter_results
from whyserve_server.usecases.predict.explainer import get_served_probabilities
from whyserve_server.usecases.predict.images import set_request_image
from whyserve_server.usecases.predict.service import EXPLANATIONS
from whyserve_server.usecases.predict.text_rows import read_text_row
from whyserve_server.usecases.recording.captures import CallInfo, Capture, get_image_fields, get_text_fields

ROW_OVERHEAD_BYTES = 1024
_UNKNOWN_VERSION = -1


@dataclass(slots=True)
class TensorCapture(Capture):
    """`explanations` has each row's JSON, or is empty.

    `loaded_model` is the version that was loaded during the call. A swap may unload it soon after.
    """

    prediction: BatchPrediction
    explanations: Sequence[bytes]
    loaded_model: object

    def count_rows(self) -> int:
        return self.prediction.row_count

    def count_bytes(self) -> int:
        prediction = self.prediction
        values = (
            part for item in prediction.raw_inputs for part in (item if type(item) is tuple else [item])
        )
        tensors = (*prediction.inputs.values(), *prediction.outputs.values())
        return sum(map(len, (*values, *self.explanations))) + sum(map(_count_array_bytes, tensors))

    def iter_records(self, call: CallInfo) -> Iterator[Record]:
        prediction, row_count = self.prediction, self.prediction.row_count
        tensors = (*prediction.inputs.values(), *prediction.outputs.values())
        shared_bytes = sum(_count_array_bytes(array) for array in tensors if not _has_rows(array, row_count))
        if self.count_bytes() + row_count * (shared_bytes + ROW_OVERHEAD_BYTES) > call.max_bytes:
            raise Exhausted("BODY_TOO_LARGE", f"The records of this call exceed {call.max_bytes} bytes.")
        name, model = _find_model(call, prediction.name, prediction.version, self.loaded_model)
        classifier = model if model and model.signature.name == prediction.signature else None
        probabilities = None
        if classifier:
            with suppress(ServiceError):  # The scores were filtered out, or are invalid.
                probabilities = get_served_probabilities(classifier, prediction)
        for index in range(row_count):
            fields = self._read_input_fields(classifier, index, row_count)
            if classifier and probabilities is not None and not np.isnan(probabilities.item(index, 0)):
                class_index = int(classifier.scoring.predict_classes(probabilities[index]))
                fields["predicted_class"], fields["probabilities"] = (
                    class_index,
                    probabilities[index].tolist(),
                )
                fields["predicted_label"] = classifier.scoring.classes[class_index]
            if index < len(self.explanations) and _is_explanation(self.explanations[index]):
                fields["explanation"] = self.explanations[index]
            yield Record(
                *(call.request_id, call.time, name, prediction.version, model.fingerprint if model else ""),
                *(index, call.rpc, prediction.signature, call.forced),
                outputs=_select_row(prediction.outputs, index, row_count),
                **fields,
            )

    def _read_input_fields(self, model: Classifier | None, index: int, row_count: int) -> dict[str, Any]:
        if self.prediction.raw_inputs:
            item = self.prediction.raw_inputs[index]
            return {"image": item} if isinstance(item, bytes) else get_text_fields(item)
        inputs = _select_row(self.prediction.inputs, index, row_count)
        fields: dict[str, Any] = {"inputs": inputs}
        data_inputs = map(self.prediction.inputs.get, model.signature.inputs if model else ())
        if all(array is not None and len(np.atleast_1d(array)) == row_count for array in data_inputs):
            with suppress(ServiceError):  # The tensors alone are stored.
                if isinstance(model, TextModel):
                    item, values = read_text_row(model.runner.preprocessor, self.prediction.inputs, index)
                    fields |= get_text_fields(item) | {"extra_inputs": values}
                elif isinstance(model, ImageModel):
                    set_request_image(request := ExplainImageRequest(), model, inputs, 0)
                    fields |= get_image_fields(request)
                    row = inputs[alias := next(iter(model.signature.inputs))]
                    if row.dtype == object or row.tobytes() == fields["image"]:
                        del inputs[alias]
        return fields


@dataclass(slots=True)
class RpcCapture(Capture):
    """A Predict, Classify, Regress or MultiInference call. `loaded_model` is as in `TensorCapture`."""

    method: str
    model_name: str
    request: Any
    request_bytes: int
    reply: bytes
    loaded_model: object

    def count_rows(self) -> int:
        if self.method != "Predict":
            return len(get_example_list(self.request.input).examples)
        shapes = (tensor.tensor_shape.dim for tensor in self.request.inputs.values())
        return min((shape[0].size for shape in shapes if shape), default=1)

    def count_bytes(self) -> int:
        return self.request_bytes + len(self.reply)

    def iter_records(self, call: CallInfo) -> Iterator[Record]:
        results = {
            spec.signature_name or DEFAULT_SIGNATURE: (spec, result)
            for spec, result in iter_results(self.method, self.reply)
        }
        spec, result = results[signature := next(iter(results))]
        version = spec.version.value if spec.HasField("version") else _UNKNOWN_VERSION
        explanations: Sequence[bytes] = ()
        if isinstance(result, predict_pb2.PredictResponse):
            inputs = read_tensors(self.request.inputs, call.max_bytes)
            outputs = read_tensors(result.outputs, sys.maxsize)
            explanations = outputs.pop(EXPLANATIONS, np.empty(0)).tolist()
        else:
            _, model = _find_model(call, self.model_name, version, self.loaded_model)
            signature = model.signature.name if model and model.signature.name in results else signature
            inputs = {EXAMPLES_INPUT: serialize_examples(self.request.input, call.max_bytes)}
            outputs = {
                alias if name == signature else f"{name}/{alias}": array
                for name, (_, task_result) in results.items()
                for alias, array in _read_example_outputs(task_result).items()
            }
        prediction = BatchPrediction(self.model_name, version, signature, inputs, outputs)
        return TensorCapture(prediction, explanations, self.loaded_model).iter_records(call)


def _find_model(
    call: CallInfo, served_name: str, version: int, loaded_model: object
) -> tuple[str, Classifier | None]:
    """Return (directory name, classifier). Nothing is loaded for a record."""
    try:
        name = call.backend.get_directory_name(served_name)
    except ServiceError:  # The directory of that name holds another model.
        return served_name, None
    if isinstance(loaded_model, Classifier) and (loaded_model.name, loaded_model.version) == (name, version):
        return name, loaded_model
    return name, call.backend.registry.cache.get_classifier(name, version)


def _read_example_outputs(result: Any) -> dict[str, np.ndarray]:
    if not isinstance(result, classification_pb2.ClassificationResult):
        return {"outputs": np.array([entry.value for entry in result.regressions], np.float32)}
    rows = [row.classes for row in result.classifications]
    return {
        "classes": np.array([[entry.label.encode() for entry in row] for row in rows], object),
        "scores": np.array([[entry.score for entry in row] for row in rows], np.float32),
    }


def _is_explanation(document: bytes) -> bool:
    """Return False for an error, or a text that a filter excluded. Quotes in a JSON string are escaped."""
    return not document.startswith(b'{"error":') and b',"explained":false,' not in document


def _has_rows(array: np.ndarray, row_count: int) -> bool:
    return array.shape[:1] == (row_count,)


def _select_row(tensors: Arrays, index: int, row_count: int) -> dict[str, np.ndarray]:
    """A tensor without a batch axis belongs to every row."""
    return {
        alias: array[index : index + 1] if _has_rows(array, row_count) else array
        for alias, array in tensors.items()
    }


def _count_array_bytes(array: np.ndarray) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
