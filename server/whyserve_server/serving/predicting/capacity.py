"""The memory and CPU time that a worker's large predictions and explanations share."""

import functools
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator

from scipy.special import stdtrit

from whyserve_server.errors import InvalidInput
from whyserve_server.runtime.settings import MIB
from whyserve_server.serving.predicting.memory import MemoryBudget
from whyserve_server.serving.predicting.predictor import Caller

SLICE_FRACTION = 1 / 4
"""Of `max_run_bytes`: the memory of one slice of a batch."""

_MIN_TIMED_SLICES, _MIN_TIMED_SECONDS = 4, 1.0
_CONFIDENCE, _SAFETY_FACTOR = 0.999, 1.5


class WorkerCapacity:
    """Thread-safe. `count_running_calls` returns how many calls currently share the process's CPU time."""

    def __init__(self, max_run_bytes: int) -> None:
        self.max_run_bytes, self.budget = max_run_bytes, MemoryBudget(max_run_bytes)
        self.count_running_calls: Callable[[], int] = lambda: 1

    def check_memory(self, byte_count: float, subject: str, remedy: str) -> None:
        if byte_count > self.max_run_bytes:
            raise InvalidInput(
                "REQUEST_TOO_LARGE",
                f"{subject} needs an estimated {byte_count / MIB:,.0f} MiB; "
                f"`max_run_bytes` is {self.max_run_bytes / MIB:,.0f} MiB. {remedy}, or raise the setting.",
            )

    def schedule_slices(self, slice_count: int, row_count: int, caller: Caller | None) -> Iterator[int]:
        """Yield each slice's index, and raise once the remaining slices cannot finish before the deadline.

        The order is shuffled, so the finished slices are a random sample of the request. Their cost is CPU
        time, which does not include waiting for other processes, divided among the running calls.
        """
        if caller is None or (deadline := caller.deadline) is None or slice_count <= _MIN_TIMED_SLICES:
            yield from range(slice_count)
            return
        order, cpu_seconds, start_time = list(range(slice_count)), list[float](), time.monotonic()
        random.Random(0).shuffle(order)
        next_check_count, total_count = (
            _MIN_TIMED_SLICES,
            slice_count * (1 + caller.reserves_explanation_time),
        )
        for done_count, index in enumerate(order):
            if done_count >= next_check_count and (now := time.monotonic()) > start_time + _MIN_TIMED_SECONDS:
                next_check_count = done_count + done_count // 8  # Keeps the checks' total time linear.
                min_seconds = estimate_min_seconds(cpu_seconds, total_count - done_count)
                if 0 < _SAFETY_FACTOR * (deadline - now) < min_seconds:
                    total_seconds = (now - start_time) * slice_count / done_count
                    raise _make_short_deadline_error(row_count, total_seconds, deadline - start_time, caller)
            call_count, start_cpu_time = self.count_running_calls(), time.process_time()
            yield index
            call_count = max(call_count, self.count_running_calls(), 1)
            cpu_seconds.append((time.process_time() - start_cpu_time) / call_count)


@functools.cache
def get_worker_capacity(max_run_bytes: int) -> WorkerCapacity:
    """Return the instance that all services of this process share."""
    return WorkerCapacity(max_run_bytes)


def estimate_min_seconds(cpu_seconds: list[float], slice_count: int) -> float:
    """Return a lower confidence bound on the time of `slice_count` more slices, with every core to itself."""
    standard_error = statistics.stdev(cpu_seconds) / math.sqrt(len(cpu_seconds))
    min_cpu_seconds = (
        statistics.fmean(cpu_seconds) - float(stdtrit(len(cpu_seconds) - 1, _CONFIDENCE)) * standard_error
    )
    return min_cpu_seconds * slice_count / (os.process_cpu_count() or 1)


def _make_short_deadline_error(
    row_count: int, total_seconds: float, timeout_seconds: float, caller: Caller
) -> InvalidInput:
    max_row_count = max(int(row_count * timeout_seconds / total_seconds), 1)
    cost = f"Predicting {row_count:,} rows takes about {total_seconds:,.0f} s"
    if caller.reserves_explanation_time:
        cost, remedy = f"{cost}, and explaining them takes longer", f"well under {max_row_count // 2 or 1:,}"
    else:
        remedy = f"at most {max_row_count:,}"
    return InvalidInput(
        "DEADLINE_TOO_SHORT",
        f"{cost}; the deadline allows {timeout_seconds:,.1f} s. Send {remedy} rows per request, or set a "
        "longer timeout. Over HTTP, `http_timeout_seconds` limits the timeout.",
    )
