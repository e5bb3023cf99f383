"""Measures the memory of an explanation's passes over a large input, and runs them within the budget."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import DeadlineExceeded, UnusableModel, make_call_ended_error
from whyserve_server.graph.servable import RunLimits, control_runs
from whyserve_server.serving.predicting.capacity import SLICE_FRACTION, WorkerCapacity
from whyserve_server.serving.predicting.memory import Trace, count_halvings, measure_peak_bytes, read_trace

# (input size, peak bytes), by the kind of pass and the size's power of two.
_MEASUREMENTS = WeakKeyDictionary[Classifier, dict[Hashable, tuple[int, float]]]()


@dataclass(frozen=True)
class PassLimiter:
    """Limits the passes of one call. `deadline` is a `time.monotonic()` value."""

    capacity: WorkerCapacity
    model: Classifier
    deadline: float | None
    is_active: Callable[[], bool] = lambda: True

    def estimate_bytes(
        self, kind: Hashable, size: int, first_probe_size: int, run_probe: Callable[[float], object]
    ) -> float:
        """Return the peak memory of a pass over an input of `size`, or 0 if the model fails on every probe.

        `run_probe` runs the pass on a fraction of the input.
        """
        measurements, key = _MEASUREMENTS.setdefault(self.model, {}), (kind, size.bit_length())
        max_bytes = self.capacity.max_run_bytes
        if key in measurements:
            measured_size, byte_count = measurements[key]
            ratio = size / measured_size  # Memory grows at most quadratically.
            upper_bound, lower_bound = byte_count * max(ratio, 1) ** 2, byte_count * min(ratio, 1) ** 2
            if upper_bound <= max_bytes or lower_bound > max_bytes:
                return upper_bound if upper_bound <= max_bytes else lower_bound
        halvings, trace_probe = count_halvings(size, first_probe_size), partial(self._trace_probe, run_probe)
        estimate = measure_peak_bytes(halvings, trace_probe, max_bytes // 2, min_probe_count=2)
        if estimate:
            measurements[key] = size, estimate
        return estimate or 0

    def limit_passes(self, byte_count: float) -> AbstractContextManager[None]:
        """In this block, each of this thread's passes reserves `byte_count` and stops at the deadline."""
        return control_runs(partial(self._reserve_run, byte_count, None))

    def reserve_bytes(self, byte_count: float) -> AbstractContextManager[None]:
        return self.capacity.budget.reserve_bytes(byte_count, self._get_remaining_seconds)

    def _trace_probe(self, run_probe: Callable[[float], object], fraction: float) -> Trace | None:
        traces: list[Trace] = []
        with control_runs(partial(self._reserve_run, self.capacity.max_run_bytes * SLICE_FRACTION, traces)):
            try:
                run_probe(fraction)
            except UnusableModel:
                return None
        return max(traces, default=None)

    @contextmanager
    def _reserve_run(self, byte_count: float, traces: list[Trace] | None) -> Iterator[RunLimits]:
        metadata: Any = None if traces is None else tf.compat.v1.RunMetadata()
        with self.reserve_bytes(byte_count):
            try:
                yield RunLimits(self._get_remaining_seconds(), metadata)
            except tf.errors.DeadlineExceededError:
                raise _make_deadline_error() from None
        if traces is not None:
            traces.append(read_trace(metadata))

    def _get_remaining_seconds(self) -> float | None:
        """Raise if the call has ended."""
        seconds = None if self.deadline is None else self.deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            raise _make_deadline_error()
        if not self.is_active():
            raise make_call_ended_error()
        return seconds


def _make_deadline_error() -> DeadlineExceeded:
    return DeadlineExceeded(
        "DEADLINE_EXCEEDED",
        "The deadline expired while a large input was explained. Send less, or set a longer timeout.",
    )
