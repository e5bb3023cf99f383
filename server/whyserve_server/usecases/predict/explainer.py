"""Explains each row of a completed prediction, with the model version that made it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from whyserve.v1.model_pb2 import ModelSpec
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, UnusableModel, make_call_ended_error
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.predicting.predictor import Caller
from whyserve_server.usecases.explain_text.service import IsActive
from whyserve_server.usecases.predict.adapter import BatchPrediction, Explanation, PredictAdapter
from whyserve_server.usecases.predict.deadline_executor import DeadlineExecutor, make_timeout_error


class PredictionExplainer:
    def __init__(self, backend: Backend, get_adapter: Callable[[Any], PredictAdapter], settings: Settings):
        self._backend, self._get_adapter, self._max_rows = backend, get_adapter, settings.max_batch_texts
        self._executor = DeadlineExecutor(2 * settings.max_open_calls)

    def check_row_count(self, row_count: int) -> None:
        if row_count > (limit := self._max_rows):
            raise InvalidInput("BATCH_SIZE", f"One call explains at most {limit} rows; got {row_count}.")

    def explain_rows[T](
        self, prediction: BatchPrediction, options: Any, caller: Caller, serialize: Callable[[Explanation], T]
    ) -> list[T]:
        """Return `serialize` of each row's explanation or error. `options` is the caller's parsed JSON."""

        def iter_explanations(deadline: float | None, is_active: IsActive) -> Iterator[T]:
            name = self._backend.get_directory_name(prediction.name)
            spec = ModelSpec(name=name, version=prediction.version)
            model = self._backend.with_model(spec, deadline, lambda model, _: model)
            served, adapter = get_served_probabilities(model, prediction), self._get_adapter(model)
            for explanation in adapter.explain_rows(model, prediction, served, options, deadline, is_active):
                yield serialize(explanation)
                if not is_active():
                    raise make_call_ended_error()

        self.check_row_count(row_count := prediction.row_count)
        rows, error = self._executor.collect_results(prediction.name, iter_explanations, caller)
        if len(rows) < row_count:
            rows += [serialize(error or make_timeout_error())] * (row_count - len(rows))
        return rows


def require_signature(model: Classifier, name: str) -> None:
    if name != model.signature.name:
        raise UnusableModel(
            "OTHER_SIGNATURE",
            f"Only the signature `{model.signature.name}` of `{model.name}` is explained; "
            f"got `{name[:100]}`. `signature` in whyserve.toml selects it.",
        )


def get_served_probabilities(model: Classifier, prediction: BatchPrediction) -> np.ndarray:
    """Return the predicted probabilities, shape (rows, classes). Rows with non-finite scores are NaN."""
    signature, scoring, row_count = model.signature, model.scoring, prediction.row_count
    require_signature(model, prediction.signature)
    scores = prediction.outputs.get(signature.output)
    if scores is None and prediction.fetch_output:
        scores = prediction.fetch_output(signature.output)
    tensors = () if prediction.raw_inputs else map(prediction.inputs.get, signature.inputs)
    has_rows = all(tensor is not None and len(np.atleast_1d(tensor)) == row_count for tensor in tensors)
    if scores is None or scores.size != row_count * scoring.output_count or not has_rows:
        raise InvalidInput("UNREADABLE_ROW", f"Every input and the scores must have {row_count} rows.")
    scores = scores.reshape(row_count, scoring.output_count).astype(np.float32)
    probabilities = np.full((row_count, len(scoring.classes)), np.nan, np.float32)
    if (is_finite := np.isfinite(scores).all(axis=1)).any():
        probabilities[is_finite] = scoring.to_probabilities(scores[is_finite])
    return probabilities
