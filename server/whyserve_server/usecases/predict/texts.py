"""The `PredictAdapter` for text models."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyserve.v1 import text_pb2
from whyserve_server.classifier.agreement import measure_disagreement
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, ServiceError
from whyserve_server.serving.predicting.predictor import Arrays, Caller
from whyserve_server.text.model import TextModel, require_text_model
from whyserve_server.usecases.drift import DriftMetrics
from whyserve_server.usecases.explain_text.options import read_options
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.explain_text.service import IsActive, TextService
from whyserve_server.usecases.predict import adapter
from whyserve_server.usecases.predict.text_rows import TextRow, find_exact_text, read_text_row

# A Transformer needs tens of megabytes for each long text.
_PREDICT_BATCH_SIZE, _PREDICT_BATCH_CHARS = 16, 8192
_EXPLAIN_BATCH_SIZE = 64  # Saves round trips to TF-Serving, and loses few results if one batch times out.
_BATCH_PADDING_NOTE = (
    "This model's output depends on batch padding. The explanation and its probabilities are for this text "
    "alone."
)


@dataclass(frozen=True)
class TextAdapter(adapter.PredictAdapter):
    service: TextService
    drift: DriftMetrics
    max_text_chars: int

    def create_preprocessor(
        self, model: Classifier, raw_inputs: Sequence[Any]
    ) -> tuple[adapter.Preprocess, int]:
        model = require_text_model(model)
        for has_pair in {not isinstance(item, str) for item in raw_inputs}:
            read_options(text_pb2.TextOptions(), model, {}, has_pair)
        length = max(len(item) if isinstance(item, str) else max(map(len, item)) for item in raw_inputs)
        if length > (limit := self.max_text_chars):
            raise InvalidInput("TEXT_TOO_LONG", f"A text has {length} characters; the limit is {limit}.")
        batch_size = min(_PREDICT_BATCH_CHARS // (length + 1) + 1, _PREDICT_BATCH_SIZE)
        return model.runner.preprocessor.create_inputs, 1 if model.runner.pads_to_batch else batch_size

    def explain_rows(
        self,
        model: Classifier,
        prediction: adapter.BatchPrediction,
        served: np.ndarray,
        options: Any,
        deadline: float | None,
        is_active: IsActive,
    ) -> Iterator[adapter.Explanation]:
        model, options = require_text_model(model), adapter.parse_options(options, text_pb2.TextOptions())
        # A slow method yields each text as soon as it is done, unless it can batch forward passes.
        method = model.get_default_method()
        is_batched = (method.name == "lrp" or self.service.supports_batching(method)) and not options.method
        served_rows = iter(served)
        rows = (_read_row(model, prediction, index) for index in range(len(served)))
        for _, group in itertools.groupby(rows, _get_batch_key):
            for batch in itertools.batched(group, _EXPLAIN_BATCH_SIZE if is_batched else 1, strict=False):
                results: Sequence[Any] = batch
                if isinstance(batch[0], TextRow):
                    request = _build_batch_request(model, results, options)
                    results = self.service.explain_batch(
                        request, deadline, is_active, lambda result: result, record_drift=False
                    )
                for row, result in zip(batch, results, strict=True):
                    explanation = self._verify_explanation(result, probabilities := next(served_rows))
                    if (
                        isinstance(explanation, ExplainedText)
                        and isinstance(row, TextRow)
                        and not model.scoring.have_same_decisions(probabilities, explanation.probabilities)
                    ):  # Rounding broke a tie the other way in the caller's batch.
                        explanation = self.service.explain_text(
                            _build_request(model, row, options),
                            deadline,
                            is_active,
                            record_drift=False,
                            served_probabilities=probabilities,
                        )
                    yield explanation

    def try_fused_explain(
        self, model: Classifier, definition: Any, inputs: list[Any] | Arrays, caller: Caller
    ) -> tuple[Arrays, ExplainedText] | None:
        """Return (outputs, explanation) of a single text from LRP's forward pass, without TensorFlow.

        Return None unless `model` is a text CNN whose SignatureDef `definition` outputs only probabilities.
        """
        if not isinstance(model, TextModel) or model.get_default_method().name != "lrp":
            return None
        scoring, output = model.scoring, model.signature.output
        rank = len(definition.outputs[output].tensor_shape.dim)
        if scoring.activation == "logits" or scoring.scale != 1 or model.signature.other_outputs or not rank:
            return None
        if scoring.precision.is_reduced:  # LRP would call TensorFlow too, and lose the output's dtype.
            return None
        with suppress(ServiceError):  # The general path returns the prediction together with the error.
            texts = (
                inputs if isinstance(inputs, list) else [find_exact_text(model.runner.preprocessor, inputs)]
            )
            if len(texts) == 1 and isinstance(text := texts[0], str):
                request = text_pb2.ExplainTextRequest(model=model.spec, text=text)
                result = self.service.explain_text(request, caller.deadline, caller.is_active)
                scores = result.probabilities[-scoring.output_count :]
                return {output: scores.reshape([1] * (rank - 1) + [-1])}, result
        return None

    def _verify_explanation(
        self, result: ExplainedText | ServiceError, served: np.ndarray
    ) -> adapter.Explanation:
        if isinstance(result, ServiceError):
            return result
        model, predict_classes = result.model, result.model.scoring.predict_classes
        self.drift.record_text(model, model.runner.tokenize_input(result.item))
        if measure_disagreement(served, result.probabilities, model.scoring.precision) <= 1:
            return result
        is_same_class = predict_classes(served) == predict_classes(result.probabilities)
        if model.runner.pads_to_batch and is_same_class and not np.isnan(served).any():
            return result._replace(notes=(*result.notes, _BATCH_PADDING_NOTE))
        return adapter.make_mismatch_error("text", "its padding, its other inputs and the rest of its batch")


def _read_row(model: TextModel, prediction: adapter.BatchPrediction, index: int) -> TextRow | InvalidInput:
    if prediction.raw_inputs:
        return TextRow(prediction.raw_inputs[index], {})
    try:
        return read_text_row(model.runner.preprocessor, prediction.inputs, index)
    except InvalidInput as error:
        return error


def _get_batch_key(row: TextRow | InvalidInput) -> object:
    return (isinstance(row.item, str), row.values) if isinstance(row, TextRow) else row


def _build_request(model: TextModel, row: TextRow, options: text_pb2.TextOptions) -> Any:
    text, pair = (row.item, None) if isinstance(row.item, str) else row.item
    return text_pb2.ExplainTextRequest(
        model=model.spec, text=text, text_pair=pair, options=options, inputs=row.values
    )


def _build_batch_request(model: TextModel, rows: Sequence[TextRow], options: text_pb2.TextOptions) -> Any:
    request = text_pb2.BatchExplainTextRequest(model=model.spec, options=options, inputs=rows[0].values)
    for item, _ in rows:
        request.texts.append(item if isinstance(item, str) else item[0])
        request.text_pairs.extend(() if isinstance(item, str) else item[1:])
    return request
