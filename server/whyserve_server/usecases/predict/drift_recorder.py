"""Records served outputs in the drift metrics, with low overhead for callers."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import classification_pb2, inference_pb2, predict_pb2, regression_pb2

from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import UnusableModel
from whyserve_server.serving.backend import Backend
from whyserve_server.usecases.drift import DriftMetrics

_COUNTED_ROWS = 64  # Per call. Recording a row takes as long as a small model takes to predict it.
# Small responses are deferred: parsing one inline adds 10% to a relayed call, and in bulk a fifth of that.
_SMALL_REPLY_BYTES, _MAX_PENDING = 4096, 512
_RESPONSE_TYPES: dict[str, Any] = {
    "Predict": predict_pb2.PredictResponse,
    "Classify": classification_pb2.ClassificationResponse,
    "Regress": regression_pb2.RegressionResponse,
    "MultiInference": inference_pb2.MultiInferenceResponse,
}


class DriftRecorder:
    """Thread-safe."""

    def __init__(self, backend: Backend, drift: DriftMetrics) -> None:
        self._backend, self._drift = backend, drift
        self._pending = deque[tuple[str, str, bytes]]()

    def find_classifier(self, name: str, version: int, signature: str) -> Classifier | None:
        """Return the classifier if `version` is loaded and `signature` is the one that it explains."""
        model = self._backend.registry.cache.get_classifier(name, version)
        if model is None or (self._backend.is_remote and model.config.served_name not in (None, name)):
            return None
        return model if signature == model.signature.name else None

    def record_scores(self, model: Classifier, raw: np.ndarray) -> None:
        with suppress(UnusableModel, ValueError):  # Invalid scores must not fail the prediction.
            scores = raw.reshape(-1, model.scoring.output_count)[:_COUNTED_ROWS]
            for row in model.scoring.to_probabilities(scores):
                self._drift.record_prediction(model, row)

    def record_response(self, name: str, reply: bytes, method: str = "Predict") -> None:
        """Record the serialized response of the RPC `method`, possibly only at the next `flush_pending`."""
        registry, is_large = self._backend.registry, len(reply) > _SMALL_REPLY_BYTES
        if name in registry and (not is_large or registry.cache.has_classifier(name)):
            self._pending.append((name, method, reply))
            if is_large or len(self._pending) > _MAX_PENDING:
                self.flush_pending(is_background=False)

    def flush_pending(self, *, is_background: bool = True) -> None:
        for _ in range(len(self._pending)):
            if is_background:
                time.sleep(0)  # Releases the GIL, which a call acquires about ten times.
            try:
                name, method, reply = self._pending.popleft()
            except IndexError:  # Another thread is flushing too.
                return
            with suppress(DecodeError, TypeError, ValueError):
                for spec, result in iter_results(method, reply):
                    model = self.find_classifier(name, spec.version.value, spec.signature_name)
                    if model and (scores := _read_output(result, model.signature.output)) is not None:
                        self.record_scores(model, scores)


def iter_results(method: str, reply: bytes) -> Iterator[tuple[Any, Any]]:
    """Yield (ModelSpec, the message that holds the outputs) for each signature that ran."""
    response = _RESPONSE_TYPES[method].FromString(reply)
    if method == "MultiInference":
        for task in response.results:
            if result_field := task.WhichOneof("result"):
                yield task.model_spec, getattr(task, result_field)
    else:
        yield response.model_spec, response if method == "Predict" else response.result


def _read_output(result: Any, alias: str) -> np.ndarray | None:
    """Return the signature's output `alias`, or None if `result` does not hold it."""
    if isinstance(result, predict_pb2.PredictResponse):
        return tf.make_ndarray(result.outputs[alias]) if alias in result.outputs else None
    if isinstance(result, classification_pb2.ClassificationResult) and alias == "scores":
        rows = result.classifications[:_COUNTED_ROWS]
        return np.array([[entry.score for entry in row.classes] for row in rows], np.float32)
    if isinstance(result, regression_pb2.RegressionResult) and alias == "outputs":
        return np.array([entry.value for entry in result.regressions[:_COUNTED_ROWS]], np.float32)
    return None
