"""Measures the memory that one row needs, and limits what concurrent model runs use together."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from whyserve_server.serving.predicting.rows import Rows

FIRST_PROBE_SIZE = 512
_MAX_TRACED_OPS = 20_000  # A loop adds a trace entry per op and iteration.
_POLL_SECONDS = 0.05


class Trace(NamedTuple):
    peak_bytes: int
    op_count: int


def read_trace(metadata: Any) -> Trace:
    """Replay the allocations and deallocations in a RunMetadata."""
    nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
    records = sorted(
        (record.alloc_micros, -record.alloc_bytes)
        for node in nodes
        for memory in node.memory
        for record in memory.allocation_records
    )
    return Trace(max(itertools.accumulate(-size for _, size in records), default=0), len(nodes))


def measure_row_bytes(
    rows: Rows, index: int, trace_run: Callable[[Mapping[str, np.ndarray]], Trace | None], max_bytes: int
) -> float | None:
    """Return the peak memory of the row `index`, or None if `trace_run` returns None for every probe."""
    is_divisible = not (rows.has_declared_shapes() or rows.get_pixel_count(index))
    halvings = count_halvings(rows.get_size(index), FIRST_PROBE_SIZE) if is_divisible else 0
    return measure_peak_bytes(
        halvings, lambda fraction: trace_run(rows.truncate_row(index, fraction)), max_bytes
    )


def count_halvings(size: int, max_size: int) -> int:
    return max(math.ceil(math.log2(size / max_size)), 0)


def measure_peak_bytes(
    halvings: int, trace_probe: Callable[[float], Trace | None], max_bytes: int, min_probe_count: int = 1
) -> float | None:
    """Return the peak memory of a whole input. `trace_probe` runs a fraction of it, or returns None.

    The fractions double from `0.5**halvings`, and are extrapolated before one could exceed `max_bytes`.
    """
    estimate, previous_bytes = None, 0
    for probe_count, remaining in enumerate(range(halvings, -1, -1), 1):
        trace = trace_probe(0.5**remaining)
        if trace is None:
            if estimate is not None:  # The row is probably too long for the model, which may fail late.
                return estimate
            continue
        # Doubling a size multiplies the memory by 2 in most layers, and by 4 in attention.
        growth = min(max(trace.peak_bytes / previous_bytes, 1), 4) if previous_bytes else 4
        estimate, previous_bytes = trace.peak_bytes * growth**remaining, trace.peak_bytes
        if trace.op_count > _MAX_TRACED_OPS:
            return min(estimate, trace.peak_bytes * 2.0**remaining)
        if trace.peak_bytes * growth > max_bytes and probe_count >= min_probe_count:
            break
    return estimate


class MemoryBudget:
    """A weighted FIFO semaphore."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = self._free_bytes = total_bytes
        self._condition, self._waiting = threading.Condition(), deque[object]()

    @contextmanager
    def reserve_bytes(self, byte_count: float, require_active: Callable[[], object]) -> Iterator[None]:
        """Wait for `byte_count` bytes. `require_active` raises to stop waiting."""
        byte_count, ticket = int(min(byte_count, self._total_bytes)), object()
        with self._condition:
            self._waiting.append(ticket)
            try:
                while self._waiting[0] is not ticket or self._free_bytes < byte_count:
                    self._condition.wait(_POLL_SECONDS)
                    require_active()
            finally:
                self._waiting.remove(ticket)
                self._condition.notify_all()
            self._free_bytes -= byte_count
        try:
            yield
        finally:
            with self._condition:
                self._free_bytes += byte_count
                self._condition.notify_all()
