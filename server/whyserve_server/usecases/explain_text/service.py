"""ExplainText and BatchExplainText."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from whyserve.v1 import text_pb2
from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import DeadlineExceeded, InvalidInput, make_call_ended_error
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.predicting.capacity import get_worker_capacity
from whyserve_server.text.context import Options, TextContext
from whyserve_server.text.methods.base import TextMethod
from whyserve_server.text.model import TextModel, require_text_model
from whyserve_server.text.preprocessing import TextInput
from whyserve_server.text.runner import TextRunner
from whyserve_server.usecases.drift import DriftMetrics
from whyserve_server.usecases.explain_text.concurrency import map_concurrently
from whyserve_server.usecases.explain_text.long_texts import is_long_text, limit_long_text
from whyserve_server.usecases.explain_text.options import read_options
from whyserve_server.usecases.explain_text.result import ExplainedText, explain_text
from whyserve_server.usecases.pass_limiter import PassLimiter

IsActive = Callable[[], bool]
"""Returns False once the call is cancelled or has timed out."""
TextResult = ExplainedText | InvalidInput | DeadlineExceeded

# The fraction of a batch's timeout that is reserved for sending the finished results.
_RESPONSE_TIME_FRACTION = 0.1
# Texts tokenized and predicted together: enough to fill a batch, and few enough to meet the deadline.
_CHUNK_SIZE = 256
_MAX_CHUNK_CHARS = 1 << 19  # A context holds its words and cached deletions until its chunk ends.


class TextService:
    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        observe_stage: Callable[[str, float], None],
        drift: DriftMetrics | None = None,
    ) -> None:
        self._backend, self._observe_stage, self._drift = backend, observe_stage, drift
        self._max_text_chars, self._max_batch_texts = settings.max_text_chars, settings.max_batch_texts
        self._capacity = get_worker_capacity(settings.max_run_bytes)
        self.batched_models: set[str] = set()
        """The models that use dynamic batching, for which admission allows more concurrent calls."""

    def explain_text(
        self,
        request: text_pb2.ExplainTextRequest,
        deadline: float | None,
        is_active: IsActive,
        *,
        record_drift: bool = True,
        served_probabilities: np.ndarray | None = None,
    ) -> ExplainedText:
        """Explain one text. `deadline` is a `time.monotonic()` value.

        Set `record_drift` to False for synthetic requests, and for predictions that are already recorded.
        `served_probabilities` [classes] is a prediction already made for this text, whose class is explained.
        """
        item = self._validate_texts(
            request.text, request.text_pair if request.HasField("text_pair") else None
        )

        def run_with_model(classifier: Classifier, predict: PredictFunction) -> ExplainedText:
            start_time, model = time.perf_counter(), require_text_model(classifier)
            method, options = read_options(request.options, model, request.inputs, not isinstance(item, str))
            runner, predict = self._select_runner(model, predict)
            predict = _bind_request(predict, options, is_active)
            method.validate_input(context := TextContext(runner, item, options, predict, deadline))
            if is_long_text(method, context):
                limiter = PassLimiter(self._capacity, model, deadline, is_active)
                result = self._explain_long_text(
                    model, method, context, predict, limiter, served_probabilities
                )
                self._observe_stage("explain", time.perf_counter() - start_time)
                return self._record_drift(result, context) if record_drift else result
            if (served := served_probabilities) is None:
                (served,) = self._predict_served(method, [context], predict, start_time)
            start_time = time.perf_counter()
            result = explain_text(model, method, context, served)
            self._observe_stage("explain", time.perf_counter() - start_time)
            return self._record_drift(result, context) if record_drift else result

        return self._backend.with_model(request.model, deadline, run_with_model)

    def explain_batch[T](
        self,
        request: text_pb2.BatchExplainTextRequest,
        deadline: float | None,
        is_active: IsActive,
        convert_result: Callable[[TextResult], T],
        *,
        record_drift: bool = True,
    ) -> list[T]:
        """Return `convert_result` of each text's result, in order.

        It is called as each result is ready, so that its time counts against `deadline`.
        """
        texts, pairs = request.texts, request.text_pairs
        if not 0 < len(texts) <= self._max_batch_texts:
            message = f"A batch takes 1 to {self._max_batch_texts} texts, not {len(texts)}."
            raise InvalidInput("BATCH_SIZE", message)
        if pairs and len(pairs) != len(texts):
            raise InvalidInput(
                "PAIR_MISMATCH", f"There are {len(texts)} texts, but {len(pairs)} in `text_pairs`."
            )
        stop_time = deadline and deadline - (deadline - time.monotonic()) * _RESPONSE_TIME_FRACTION

        def iter_results(classifier: Classifier, predict: PredictFunction) -> Iterator[TextResult]:
            model = require_text_model(classifier)
            method, options = read_options(request.options, model, request.inputs, bool(pairs))
            runner, predict = self._select_runner(model, predict)
            predict = _bind_request(predict, options, is_active)
            # A long text's pass is interrupted, early enough to send the results before it.
            limiter = PassLimiter(
                self._capacity, model, deadline and stop_time and (stop_time + deadline) / 2, is_active
            )

            def try_explain_long_text(context: TextContext) -> TextResult:
                try:
                    return self._explain_long_text(model, method, context, predict, limiter)
                except (InvalidInput, DeadlineExceeded) as error:
                    return error

            for chunk in _iter_chunks(texts, pairs):
                start_time, contexts = time.perf_counter(), list[TextContext | InvalidInput]()
                for index in chunk:
                    try:
                        item = self._validate_texts(texts[index], pairs[index] if pairs else None)
                        method.validate_input(
                            context := TextContext(runner, item, options, predict, stop_time)
                        )
                        contexts.append(context)
                    except InvalidInput as error:
                        contexts.append(error)
                valid_contexts = [context for context in contexts if isinstance(context, TextContext)]
                long_contexts = {context for context in valid_contexts if is_long_text(method, context)}
                valid_contexts = [context for context in valid_contexts if context not in long_contexts]
                served, start_time = (
                    self._predict_served(method, valid_contexts, predict, start_time),
                    time.perf_counter(),
                )
                map_function = (
                    partial(map_concurrently, stop_time=stop_time) if self.supports_batching(method) else map
                )
                results = map_function(partial(_try_explain_text, model, method), valid_contexts, served)
                for entry in contexts:
                    if not isinstance(entry, TextContext):
                        yield entry
                        continue
                    result = try_explain_long_text(entry) if entry in long_contexts else next(results)
                    yield (
                        self._record_drift(result, entry)
                        if record_drift and isinstance(result, ExplainedText)
                        else result
                    )
                self._observe_stage("explain_batch", time.perf_counter() - start_time)

        def run_with_model(classifier: Classifier, predict: PredictFunction) -> list[T]:
            converted = []
            for result in iter_results(classifier, predict):
                converted.append(convert_result(result))
                _require_active(is_active)
                if stop_time is not None and time.monotonic() > stop_time:
                    deadline_error = DeadlineExceeded(
                        "DEADLINE_EXCEEDED", "The deadline expired before this text was processed."
                    )
                    return converted + [convert_result(deadline_error)] * (len(texts) - len(converted))
            return converted

        return self._backend.with_model(request.model, deadline, run_with_model)

    def supports_batching(self, method: TextMethod) -> bool:
        return method.packed is not None and method.packed.supports_batching and not self._backend.is_remote

    def _explain_long_text(
        self,
        model: TextModel,
        method: TextMethod,
        context: TextContext,
        predict: PredictFunction,
        limiter: PassLimiter,
        served: np.ndarray | None = None,
    ) -> ExplainedText:
        with limit_long_text(context, method, None if self._backend.is_remote else predict, limiter):
            if served is None:
                (served,) = self._predict_served(method, [context], predict, time.perf_counter())
            return explain_text(model, method, context, served)

    def _select_runner(
        self, model: TextModel, predict: PredictFunction
    ) -> tuple[TextRunner, PredictFunction]:
        """Prefer the default method's packed model, which also speeds up `deletion`."""
        method = model.get_default_method()
        (self.batched_models.add if self.supports_batching(method) else self.batched_models.discard)(
            model.name
        )
        if method.packed is None or self._backend.is_remote:
            return model.runner, predict
        return method.packed.runner, method.packed.predict

    def _record_drift(self, result: ExplainedText, context: TextContext) -> ExplainedText:
        if self._drift:
            self._drift.record_prediction(result.model, result.probabilities, result.verdict.class_index)
            self._drift.record_text(result.model, context.tokens)
        return result

    def _validate_texts(self, text: str, pair: str | None) -> TextInput:
        for name, value in ("The text", text), ("Its pair", pair):
            if value is not None and len(value) > self._max_text_chars:
                message = f"{name} has {len(value)} characters; the limit is {self._max_text_chars}."
                raise InvalidInput("TEXT_TOO_LONG", message)
            if value is not None and (not value or value.isspace()):
                raise InvalidInput("EMPTY_TEXT", f"{name} is empty or only white space.")
        return text if pair is None else (text, pair)

    def _predict_served(
        self, method: TextMethod, contexts: Sequence[TextContext], predict: PredictFunction, start_time: float
    ) -> Sequence[np.ndarray | None]:
        """Return the served model's predictions, or None for each if `method` computes them itself."""
        tokenized = time.perf_counter()
        self._observe_stage("tokenize", tokenized - start_time)
        if not contexts or not (
            self._backend.is_remote if method.predicts_locally else contexts[0].options.has_filters
        ):
            return [None] * len(contexts)
        probabilities = method.runner.predict_probabilities([context.item for context in contexts], predict)
        self._observe_stage("predict", time.perf_counter() - tokenized)
        return list(probabilities)


def _iter_chunks(texts: Sequence[str], pairs: Sequence[str]) -> Iterator[range]:
    start = char_count = 0
    for index, text in enumerate(texts):
        char_count += len(text) + (len(pairs[index]) if pairs else 0)
        if index + 1 in (start + _CHUNK_SIZE, len(texts)) or char_count >= _MAX_CHUNK_CHARS:
            yield range(start, index + 1)
            start, char_count = index + 1, 0


def _try_explain_text(
    model: TextModel, method: TextMethod, context: TextContext, served: np.ndarray | None
) -> ExplainedText | InvalidInput:
    try:
        return explain_text(model, method, context, served)
    except InvalidInput as error:
        return error


def _require_active(is_active: IsActive) -> None:
    if not is_active():
        raise make_call_ended_error()


def _bind_request(predict: PredictFunction, options: Options, is_active: IsActive) -> PredictFunction:
    def predict_if_active(inputs: dict[str, np.ndarray]) -> np.ndarray:
        _require_active(is_active)
        return predict(options.add_extra_inputs(inputs))

    return predict_if_active
