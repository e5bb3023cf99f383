"""Admission control: bounds concurrent and queued calls, and rejects the excess."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from whyserve_server.errors import Exhausted

SHORT_CALL_SECONDS, SHORT_CALL_BYTES = 0.005, 4096
"""Calls below both limits get more slots: queueing would cost more than the call."""

_RESERVED_CALL_BYTES, _RESERVED_QUEUE_LENGTH = 65536, 16


@dataclass(slots=True)
class RequestQueue:
    """The FIFO queue of one RPC and model, so that slow calls do not block other kinds."""

    slots: int
    running_count: int = 0
    mean_seconds: float = 0.0
    waiters: deque[threading.Lock] = field(default_factory=deque)

    def is_short_call(self, size: int) -> bool:
        return 0 < self.mean_seconds < SHORT_CALL_SECONDS and 0 < size < SHORT_CALL_BYTES


class AdmissionController:
    """Admits calls whose request has been received. Every acquired slot needs a `release_slot`.

    Each queue has few slots: running calls share the GIL with the thread that accepts calls, and many would
    starve it, which delays rejections.

    Once `capacity` or `max_waiting_bytes` is used up, `reserved_count` more calls are admitted if they can
    start at once, or are small and have a short queue. One model's backlog then rejects no other's calls.
    """

    def __init__(
        self,
        capacity: int,
        slots: int,
        max_wait_seconds: float = 0,
        max_waiting_bytes: int = 0,
        short_slots: int = 0,
        reserved_count: int = 0,
    ) -> None:
        self._capacity, self.max_open_count = capacity, capacity + reserved_count
        self.open_count = self.waiting_count = 0
        self._short_slots = max(slots, short_slots)
        self._max_wait_seconds = max_wait_seconds
        self._available_bytes = max_waiting_bytes
        self._queues: dict[Hashable, RequestQueue] = defaultdict(lambda: RequestQueue(slots))
        self._lock = threading.Lock()

    def check_capacity(self) -> None:
        """Raise `Exhausted` if no call can be admitted now, so that its request need not be received."""
        if self.open_count >= self.max_open_count:
            raise _make_overload_error()

    def acquire_slot(
        self, queue_key: Hashable, size: int, deadline: float | None, slots: int = 0
    ) -> RequestQueue:
        """Wait for a slot in the queue `queue_key`, or raise `Exhausted` if the expected wait is too long.

        `size` is the request's size in bytes. A nonzero `slots` overrides the queue's slot count.
        """
        with self._lock:
            self.check_capacity()
            queue = self._queues[queue_key]
            queue.slots = slots or queue.slots
            if queue.running_count < (self._short_slots if queue.is_short_call(size) else queue.slots):
                self.open_count += 1
                queue.running_count += 1
                return queue
            now = time.monotonic()
            # A call that starts just before its deadline would use a slot and still time out.
            slack = threading.TIMEOUT_MAX if deadline is None else deadline - now - queue.mean_seconds
            expected_wait = len(queue.waiters) * queue.mean_seconds / queue.slots
            has_capacity = (self.open_count < self._capacity and size <= self._available_bytes) or (
                self.max_open_count > self._capacity
                and size < _RESERVED_CALL_BYTES
                and len(queue.waiters) < _RESERVED_QUEUE_LENGTH
            )
            if expected_wait > min(self._max_wait_seconds, slack / 2) or not has_capacity:
                raise _make_overload_error()
            self.open_count += 1
            waiter = threading.Lock()
            waiter.acquire()
            queue.waiters.append(waiter)
            self.waiting_count += 1
            self._available_bytes -= size
        # The estimate is rough, so a queued call may wait longer than the admission threshold.
        acquired = waiter.acquire(timeout=0.75 * slack)
        with self._lock:
            self.waiting_count -= 1
            self._available_bytes += size
            if not acquired and waiter in queue.waiters:
                queue.waiters.remove(waiter)
                self.open_count -= 1
                raise _make_overload_error()
        return queue

    def try_acquire_slot(self, queue_key: Hashable, size: int) -> RequestQueue | None:
        """Register a short call and acquire its slot without blocking. Return None on failure."""
        with self._lock:
            queue = self._queues[queue_key]
            if (
                not queue.is_short_call(size)
                or queue.running_count >= self._short_slots
                or self.open_count >= self.max_open_count
            ):
                return None
            self.open_count += 1
            queue.running_count += 1
            return queue

    def release_slot(self, queue: RequestQueue, held_seconds: float) -> None:
        with self._lock:
            self.open_count -= 1
            queue.mean_seconds += (held_seconds - queue.mean_seconds) / 8  # The EWMA weight of TCP's RTT.
            if queue.waiters and queue.running_count <= queue.slots:
                queue.waiters.popleft().release()
            else:
                queue.running_count -= 1


def _make_overload_error() -> Exhausted:
    return Exhausted("OVERLOADED", "The server is overloaded. Retry with backoff.")
