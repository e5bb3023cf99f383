"""TF-Serving's batching, for the double: queued requests are merged, and succeed or fail together."""

import re
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from types import SimpleNamespace

import grpc
import numpy as np

Code = grpc.StatusCode
QUEUE_FULL = (
    "The batch scheduling queue to which this task was submitted is full; it has a maximum of 10 batches"
)


class StatusError(Exception):
    def __init__(self, code, message):
        self.code, self.message = code, message


class Batcher:
    """Has one batch thread, and neither splits requests nor fills batches up to `allowed_batch_sizes`.

    Tests may set `neighbour(feeds)`, which gives the feeds of another caller's request, to have one in
    every batch. `neighbour_outcomes` holds those callers' outputs or StatusErrors.
    """

    def __init__(self, parameters):
        def parse_parameter(name, default):
            stated = re.search(name + r"\s*{\s*value:\s*(\d+)", parameters)
            return int(stated[1]) if stated else default

        self._max_rows = parse_parameter("max_batch_size", 1000)
        self._max_batches = parse_parameter("max_enqueued_batches", 10)
        self._wait_seconds = parse_parameter("batch_timeout_micros", 0) / 1e6
        self._pads = bool(re.search(r"pad_variable_length_inputs:\s*true", parameters))
        self._queues = defaultdict(list)
        self._queueing, self._batch_thread = threading.Lock(), threading.Lock()
        self.neighbour, self.neighbour_outcomes = None, []

    def run_request(self, servable, fetches, feeds, seconds_left):
        task = self._create_task(feeds, seconds_left)
        with self._queueing:
            queue = self._queues[id(servable), tuple(fetches), frozenset(feeds)]
            is_new_batch = (
                not queue or sum(other.rows for other in queue[-1].tasks) + task.rows > self._max_rows
            )
            if is_new_batch:
                if len(queue) >= self._max_batches:
                    raise StatusError(Code.UNAVAILABLE, QUEUE_FULL)
                if queue:
                    queue[-1].closed.set()
                queue.append(SimpleNamespace(tasks=[], closed=threading.Event()))
            batch = queue[-1]
            batch.tasks.append(task)
            if sum(other.rows for other in batch.tasks) == self._max_rows:
                batch.closed.set()
        if is_new_batch:
            batch.closed.wait(self._wait_seconds)
            with self._batch_thread:
                with self._queueing:
                    queue[:] = [other for other in queue if other is not batch]
                self._finish_batch(servable, fetches, batch.tasks)
        return task.outcome.result()

    def _create_task(self, feeds, seconds_left):
        if any(array.ndim == 0 for array in feeds.values()):
            raise StatusError(
                Code.INVALID_ARGUMENT, "Batching Run() input tensors must have at least one dimension"
            )
        rows, *others = set(map(len, feeds.values()))
        if others:
            raise StatusError(
                Code.INVALID_ARGUMENT, "Batching Run() input tensors must have equal 0th-dimension size"
            )
        if rows > self._max_rows:
            raise StatusError(
                Code.INVALID_ARGUMENT,
                f"Task size {rows} is larger than maximum input batch size {self._max_rows}",
            )
        expires = time.monotonic() + (np.inf if seconds_left is None else seconds_left)
        return SimpleNamespace(feeds=feeds, rows=rows, expires=expires, outcome=Future())

    def _finish_batch(self, servable, fetches, tasks):
        neighbours = [self._create_task(self.neighbour(tasks[0].feeds), None)] if self.neighbour else []
        all_tasks = neighbours + tasks
        try:
            outcomes = self._run_merged_tasks(servable, fetches, all_tasks)
        except Exception as error:
            outcomes = [error] * len(all_tasks)
        self.neighbour_outcomes += outcomes[: len(neighbours)]
        for task, outcome in zip(all_tasks, outcomes, strict=True):
            (task.outcome.set_exception if isinstance(outcome, Exception) else task.outcome.set_result)(
                outcome
            )

    def _run_merged_tasks(self, servable, fetches, tasks):
        if all(task.expires < time.monotonic() for task in tasks):
            raise StatusError(
                Code.RESOURCE_EXHAUSTED, "Run() timeout exceeded while waiting in batching queue"
            )
        feeds = {
            name: self._merge_arrays(name, [task.feeds[name] for task in tasks]) for name in tasks[0].feeds
        }
        outputs = [np.asarray(output) for output in servable.run_session(fetches, feeds)]
        ends = np.cumsum([task.rows for task in tasks])
        if any(output.ndim == 0 for output in outputs):
            raise StatusError(Code.FAILED_PRECONDITION, "Batched output tensor has 0 dimensions")
        if any(len(output) != ends[-1] for output in outputs):
            raise StatusError(
                Code.FAILED_PRECONDITION,
                "Batched output tensor's 0th dimension does not equal the sum of the 0th dimension sizes "
                "of the input tensors",
            )
        return list(zip(*(np.split(output, ends[:-1]) for output in outputs), strict=True))

    def _merge_arrays(self, name, arrays):
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) == 1:
            return np.concatenate(arrays)
        if not self._pads or len(set(map(len, shapes))) > 1:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"Tensors with name '{name}' from different tasks have different shapes and padding is "
                "turned off.",
            )
        largest = np.max(list(shapes), axis=0)
        padded = [np.full((len(array), *largest), array.flat[0], array.dtype) for array in arrays]
        for padded_array, array in zip(padded, arrays, strict=True):
            padded_array[tuple(map(slice, array.shape))] = array
        return np.concatenate(padded)
