"""Dynamic batching of concurrent requests' passes over short texts.

For one sentence, a Transformer's pass is bound by reading the weights, which a batch does only once.
"""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_server.errors import UnusableModel
from whyserve_server.text.preprocessing import TextPreprocessor

Inputs = Mapping[str, np.ndarray]
BatchFunction = Callable[[Inputs], Sequence[np.ndarray]]
"""Every input and result array has one row per text."""

MAX_SHORT_TEXT_TOKENS = 64
"""A longer text gains little from batching, and would delay the short ones."""
_MAX_BATCH_TOKENS = 512  # Including padding. Reading the weights then takes a fifteenth of the time.
# A second batch uses the cores that the first leaves idle, but must be this large to amortize the weights.
_MAX_RUNNING_BATCHES, _MIN_CONCURRENT_BATCH_TOKENS = 2, 64
_BYTES_PER_TOKEN = 4


@dataclass(eq=False)
class _Request:
    function: BatchFunction
    inputs: Inputs
    rows: int
    length: int
    is_done: bool = False
    results: Sequence[np.ndarray] | None = None


def get_batch_shape(inputs: Inputs, preprocessor: TextPreprocessor) -> tuple[int, int]:
    """Return the text count and the maximum token count, which is estimated for string inputs."""
    data = inputs[next(iter(preprocessor.roles))]
    length = max(map(len, data.flat)) // _BYTES_PER_TOKEN + 1 if data.dtype == object else data.shape[1]
    return len(data), length


class DynamicBatcher:
    """Batches the requests that arrive while the model is busy. A request never waits for a batch to fill.

    The model's prediction for a text must be independent of its padding and of the rest of the batch.
    """

    def __init__(self, preprocessor: TextPreprocessor) -> None:
        self._preprocessor, self._condition = preprocessor, threading.Condition()
        self._waiting: list[_Request] = []
        self._running_count = 0
        # More passes than cores would only use more memory, which TensorFlow never releases.
        self._large_pass_semaphore = threading.Semaphore(max(os.cpu_count() or 0, _MAX_RUNNING_BATCHES))

    def run_pass(self, function: BatchFunction, inputs: Inputs) -> Sequence[np.ndarray]:
        """Return `function(inputs)`, possibly with more padding in the results."""
        rows, length = get_batch_shape(inputs, self._preprocessor)
        if length > MAX_SHORT_TEXT_TOKENS or rows * length > _MAX_BATCH_TOKENS:
            with self._large_pass_semaphore:
                return function(inputs)
        request = _Request(function, inputs, rows, length)
        with self._condition:
            self._waiting.append(request)
            self._condition.notify_all()
            self._condition.wait_for(lambda: request.is_done or self._can_start_batch(request))
            batch = [] if request.is_done else self._collect_batch()
        try:
            if len(batch) == 1:
                return function(inputs)
            if batch:
                self._run_batch(batch)
        finally:
            if batch:
                self._finish_batch(batch)
        # After a failed batch each request runs alone, so that only the faulty one receives the error.
        return function(inputs) if request.results is None else request.results

    def _can_start_batch(self, request: _Request) -> bool:
        if self._waiting[:1] != [request] or self._running_count >= _MAX_RUNNING_BATCHES:
            return False
        return (
            not self._running_count
            or sum(waiting.rows * waiting.length for waiting in self._waiting) >= _MIN_CONCURRENT_BATCH_TOKENS
        )

    def _collect_batch(self) -> list[_Request]:
        """Dequeue the oldest request, and all others with the same function that fit the batch."""
        batch, rows, length = list[_Request](), 0, 0
        for request in self._waiting:
            if (
                request.function == self._waiting[0].function
                and (rows + request.rows) * max(length, request.length) <= _MAX_BATCH_TOKENS
            ):
                batch.append(request)
                rows, length = rows + request.rows, max(length, request.length)
        self._waiting = [request for request in self._waiting if request not in batch]
        self._running_count += 1
        self._condition.notify_all()
        return batch

    def _run_batch(self, batch: list[_Request]) -> None:
        length = max(request.length for request in batch)
        padded = [self._preprocessor.pad_inputs(request.inputs, length) for request in batch]
        try:
            results = batch[0].function(
                {name: np.concatenate([request[name] for request in padded]) for name in padded[0]}
            )
        except UnusableModel:
            return
        ends = np.cumsum([request.rows for request in batch])
        for request, end in zip(batch, ends, strict=True):
            request.results = [result[end - request.rows : end] for result in results]

    def _finish_batch(self, batch: list[_Request]) -> None:
        with self._condition:
            self._running_count -= 1
            for request in batch:
                request.is_done = True
            self._condition.notify_all()
