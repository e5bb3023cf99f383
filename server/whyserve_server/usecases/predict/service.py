"""Serves TF-Serving's inference RPCs, records them in the drift metrics, and adds explanations on request."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tensorflow_serving.apis import predict_pb2

from whyserve.v1.model_pb2 import ModelSpec
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import ServiceError, make_call_ended_error
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.predicting.capacity import get_worker_capacity
from whyserve_server.serving.predicting.predictor import (
    DEFAULT_SIGNATURE,
    Arrays,
    Caller,
    ModelHandle,
    TfServingError,
)
from whyserve_server.serving.predicting.tensors import read_tensors, write_tensor
from whyserve_server.text.batching import get_batch_shape
from whyserve_server.text.model import TextModel
from whyserve_server.usecases.drift import DriftMetrics
from whyserve_server.usecases.explain_image import ImageService
from whyserve_server.usecases.explain_text.long_texts import MAX_UNMEASURED_TOKENS
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.explain_text.service import TextService
from whyserve_server.usecases.predict.adapter import BatchPrediction, Explanation, PredictAdapter
from whyserve_server.usecases.predict.deadline_executor import make_overload_error
from whyserve_server.usecases.predict.drift_recorder import DriftRecorder
from whyserve_server.usecases.predict.explainer import PredictionExplainer, require_signature
from whyserve_server.usecases.predict.images import ImageAdapter
from whyserve_server.usecases.predict.text_rows import is_serialized_example
from whyserve_server.usecases.predict.texts import TextAdapter

EXPLANATIONS = "whyserve/explanations"
"""The `output_filter` entry that requests explanations, and the name of the output that holds them."""


class PredictService:
    def __init__(
        self,
        backend: Backend,
        texts: TextService,
        images: ImageService,
        drift: DriftMetrics,
        settings: Settings,
    ) -> None:
        self._backend, self._settings = backend, settings
        self._capacity = get_worker_capacity(settings.max_run_bytes)
        self._text_adapter = TextAdapter(texts, drift, settings.max_text_chars)
        self._image_adapter = ImageAdapter(images, settings.max_image_pixels)
        self.predictor, self.drift_recorder = backend.predictor, DriftRecorder(backend, drift)
        self.explainer = PredictionExplainer(backend, self._get_adapter, settings)

    def handle_predict(self, request: Any, serialized_request: bytes, caller: Caller) -> bytes:
        """Return the serialized PredictResponse."""
        reply = self.predictor.handle_rpc("Predict", request, serialized_request, caller)
        self.drift_recorder.record_response(request.model_spec.name, reply)
        return reply

    def handle_examples(self, method: str, request: Any, serialized_request: bytes, caller: Caller) -> bytes:
        """Return the serialized response of Classify, Regress or MultiInference."""
        reply = self.predictor.handle_rpc(method, request, serialized_request, caller)
        for task in getattr(request, "tasks", [request])[:1]:  # All tasks name the same model.
            self.drift_recorder.record_response(task.model_spec.name, reply, method)
        return reply

    def predict_and_explain(
        self,
        request: Any,
        options: Any,
        caller: Caller,
        serialize: Callable[[Explanation], bytes],
        *,
        shed: bool,
    ) -> bytes:
        """Return the serialized PredictResponse, with the extra output `EXPLANATIONS`.

        `options` is the caller's parsed JSON. With `shed`, every row of that output is an overload error.
        """

        def fetch_output(output: str) -> np.ndarray:
            request.model_spec.version.value, request.output_filter[:] = version, [output]
            reply = self.predictor.handle_rpc("Predict", request, request.SerializeToString(), caller)
            return _parse_outputs(reply)[1][output]

        request.output_filter.remove(EXPLANATIONS)
        # The reference keeps the version available for the explanations if a swap unloads it.
        _handle = None if self._backend.is_remote else self.predictor.open_model(request.model_spec, caller)
        reply = self.handle_predict(request, request.SerializeToString(), caller)
        spec, signature = request.model_spec, request.model_spec.signature_name or DEFAULT_SIGNATURE
        try:
            version, outputs = _parse_outputs(reply)
            inputs = read_tensors(request.inputs, self._settings.max_message_bytes)
        except ServiceError as error:  # TF-Serving accepts some tensors that whyserve cannot parse.
            rows = [serialize(error)]
        else:
            prediction = BatchPrediction(spec.name, version, signature, inputs, outputs, (), fetch_output)
            self.explainer.check_row_count(prediction.row_count)
            if shed:
                rows = [serialize(make_overload_error())] * prediction.row_count
            else:
                rows = self.explainer.explain_rows(prediction, options, caller, serialize)
        explanations_response = predict_pb2.PredictResponse()
        write_tensor(np.array(rows, object), explanations_response.outputs[EXPLANATIONS])
        return reply + explanations_response.SerializeToString()  # Concatenated messages merge.

    def open_model_to_explain(self, spec: Any, caller: Caller) -> ModelHandle:
        """Resolve `spec` as a served name, or else as a directory name, which whyserve's RPCs use."""
        caller.reserves_explanation_time = True
        try:
            return self.predictor.open_model(spec, caller)
        except TfServingError as error:
            served = self._backend.get_served_name(spec.name) if error.code != "UNAVAILABLE" else spec.name
            if served == spec.name:
                raise
        spec.name = served
        return self.predictor.open_model(spec, caller)

    def needs_example_encoding(
        self, handle: ModelHandle, signature: str, texts: Sequence[str], caller: Caller
    ) -> bool:
        """Return True if `signature` takes tf.Examples that hold a text, and none of `texts` is one."""
        model = self.drift_recorder.find_classifier(handle.name, handle.version, signature)
        if model is None:
            spec = ModelSpec(name=self._backend.get_directory_name(handle.name), version=handle.version)
            # If the local copy is slow to load, half of the time remains for the prediction.
            deadline = caller.deadline and (time.monotonic() + caller.deadline) / 2
            try:
                model = self._backend.resolve_model(spec, deadline)
            except ServiceError:
                return False
        if not isinstance(model, TextModel) or model.signature.name != signature:
            return False
        takes_examples = model.runner.preprocessor.config.example_feature is not None
        return takes_examples and not any(map(is_serialized_example, texts))

    def predict_tensors(self, handle: ModelHandle, signature: str, inputs: Arrays) -> BatchPrediction:
        outputs = handle.run(signature, inputs, ())
        model = self.drift_recorder.find_classifier(handle.name, handle.version, signature)
        if model and model.signature.output in outputs:
            self.drift_recorder.record_scores(model, outputs[model.signature.output])
        return BatchPrediction(handle.name, handle.version, signature, inputs, outputs)

    def predict_raw_inputs(
        self, handle: ModelHandle, signature: str, raw_inputs: Sequence[Any], caller: Caller
    ) -> BatchPrediction:
        """Predict class scores for texts, text pairs or image files that the signature does not accept."""
        self.explainer.check_row_count(len(raw_inputs))

        def predict_batches(model: Classifier, predict: PredictFunction) -> BatchPrediction:
            require_signature(model, signature)
            preprocess, batch_size = self._get_adapter(raw_inputs[0]).create_preprocessor(model, raw_inputs)
            fixed_size, output = model.signature.fixed_batch_size or 0, model.signature.output
            batch_size = fixed_size or batch_size
            batches = [np.empty(0)] * math.ceil(len(raw_inputs) / batch_size)
            for index in self._capacity.schedule_slices(len(batches), len(raw_inputs), caller):
                rows = list(raw_inputs[index * batch_size : (index + 1) * batch_size])
                inputs = preprocess(rows + rows[-1:] * (fixed_size - len(rows)))  # Pad a fixed-size batch.
                if not caller.is_active():
                    raise make_call_ended_error()
                is_bounded = (
                    isinstance(model, TextModel)
                    and not self._backend.is_remote
                    and get_batch_shape(inputs, model.runner.preprocessor)[1] > MAX_UNMEASURED_TOKENS
                )
                scores = handle.run(signature, inputs, [output])[output] if is_bounded else predict(inputs)
                batches[index] = np.atleast_1d(scores)
            scores = np.concatenate(batches)[: len(raw_inputs)]
            self.drift_recorder.record_scores(model, scores)
            outputs = {output: scores}
            return BatchPrediction(handle.name, model.version, signature, {}, outputs, raw_inputs)

        spec = ModelSpec(name=self._backend.get_directory_name(handle.name), version=handle.version)
        return self._backend.with_model(spec, caller.deadline, predict_batches)

    def try_fused_explain(
        self, handle: ModelHandle, signature: str, inputs: list[Any] | Arrays, caller: Caller
    ) -> tuple[Arrays, ExplainedText] | None:
        """Return (outputs, explanation) from one forward pass, or None if the model does not support that."""
        model = self.drift_recorder.find_classifier(handle.name, handle.version, signature)
        if model is None or self._backend.is_remote:
            return None
        return self._text_adapter.try_fused_explain(model, handle.signatures[signature], inputs, caller)

    def _get_adapter(self, model_or_raw_input: Any) -> PredictAdapter:
        is_text = isinstance(model_or_raw_input, TextModel | str | tuple)
        return self._text_adapter if is_text else self._image_adapter


def _parse_outputs(reply: bytes) -> tuple[int, Arrays]:
    parsed = predict_pb2.PredictResponse.FromString(reply)
    return parsed.model_spec.version.value, read_tensors(parsed.outputs, sys.maxsize)
