"""Bounds the time, number and memory of transfers: requests being received and responses being sent.

A full pool aborts one of its transfers instead of rejecting the new one, so stalled transfers cannot keep
a complete request out.
"""

import fcntl
import sys
import termios
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import psutil

from whyserve_server.api.call import Call
from whyserve_server.errors import DeadlineExceeded, Exhausted, ServiceError
from whyserve_server.runtime.settings import MIB, Settings

MAX_GRPC_REQUESTS = 128
"""Maximum gRPC requests being received per pool. Each blocks a thread."""
MIN_BYTES_PER_SECOND = 1000
"""The rate that a transfer must average to avoid the timeout."""
CHECK_INTERVAL_SECONDS = 0.1
POLL_SECONDS = 0.02
"""The interval at which a drain polls for unsent data."""

_MAX_HTTP_REQUESTS = 1024
_BUFFERED_MESSAGE_COUNT = 4  # A pool holds this many of the largest messages.
_MIN_BUFFER_BYTES = 64 * MIB
_RESPONSE_STALL_SECONDS = 1.0  # Responses have no size limit, so only stalled ones are evicted.
_SLOW_CHECK_COUNT = 3  # Counted in checks, not seconds: a pause of the whole process delays every request.


@dataclass(slots=True, eq=False)
class Transfer:
    """`abort` is called at most once, from any thread, after `error` is set. `size` is the buffered bytes."""

    call: Call
    abort: Callable[[], object]
    progress_time: float
    deadline: float
    size: int = 0
    check_count: int = 0
    error: ServiceError | None = None


class TransferPool:
    """Every `add_transfer` needs a `remove_transfer`."""

    def __init__(
        self, settings: Settings, *, max_count: int = sys.maxsize, min_stall_seconds: float = 0
    ) -> None:
        self.timeout_seconds = settings.transfer_timeout_seconds
        self._max_count, self._max_bytes = max_count, _get_max_buffered_bytes(settings)
        self._min_stall_seconds = min_stall_seconds
        self._transfers, self._size = set[Transfer](), 0
        self._lock, self._eviction_lock = threading.Lock(), threading.Lock()

    def __contains__(self, transfer: Transfer) -> bool:
        return transfer in self._transfers

    def list_transfers(self) -> list[Transfer]:
        with self._lock:
            return list(self._transfers)

    def add_transfer(
        self, call: Call, abort: Callable[[], object], size: int = 0, timeout_seconds: float | None = None
    ) -> Transfer:
        now = monotonic()
        deadline = now + (self.timeout_seconds if timeout_seconds is None else timeout_seconds)
        transfer = Transfer(call, abort, now, deadline, size)
        with self._lock:
            self._transfers.add(transfer)
            self._size += size
        if len(self._transfers) > self._max_count:
            with self._eviction_lock:  # Concurrent evictions would choose the same transfer.
                while len(self._transfers) > self._max_count:
                    self._evict_by_count()
        return transfer

    def remove_transfer(self, transfer: Transfer, error: ServiceError | None = None) -> None:
        """With `error`, also abort the transfer. Does nothing if it has been removed."""
        with self._lock:
            if transfer not in self._transfers:
                return
            self._transfers.remove(transfer)
            self._size -= transfer.size
            transfer.error = error
        if error:
            transfer.abort()

    def record_progress(self, transfer: Transfer, byte_count: int, *, is_buffered: bool = False) -> None:
        """Extend the deadline for `byte_count` transferred bytes. `is_buffered` adds them to the size."""
        transfer.progress_time = now = monotonic()
        transfer.deadline = min(
            now + self.timeout_seconds, transfer.deadline + byte_count / MIN_BYTES_PER_SECOND
        )
        if is_buffered:
            with self._lock:
                if transfer in self._transfers:
                    transfer.size += byte_count
                    self._size += byte_count
            self._evict_by_size()

    def enforce_limits(self) -> None:
        now = monotonic()
        for transfer in self.list_transfers():
            transfer.check_count += 1
            if now > transfer.deadline:
                self.remove_transfer(transfer, self._make_timeout_error())
        self._evict_by_size()

    def _evict_by_count(self) -> None:
        """Abort the median transfer, by age, of the clients that have the most.

        Aborting the newest would reject complete requests. Aborting the oldest would let none finish
        when large requests overload the server.
        """
        transfers_by_client = defaultdict[str, list[Transfer]](list)
        for transfer in self.list_transfers():
            transfers_by_client[transfer.call.client_id].append(transfer)
        max_count = max(map(len, transfers_by_client.values()), default=0)
        transfers = [
            item for group in transfers_by_client.values() if len(group) == max_count for item in group
        ]
        if transfers:
            transfers.sort(key=lambda transfer: transfer.progress_time)
            self.remove_transfer(transfers[(len(transfers) - 1) // 2], _make_eviction_error())

    def _evict_by_size(self) -> None:
        """While over the byte limit, abort the transfer with the largest size times stall duration."""
        while self._size > self._max_bytes and len(transfers := self.list_transfers()) > 1:
            cutoff_time = monotonic() - self._min_stall_seconds
            transfer = max(transfers, key=lambda item: item.size * (cutoff_time - item.progress_time))
            if transfer.progress_time > cutoff_time:
                return
            self.remove_transfer(transfer, _make_eviction_error())

    def _make_timeout_error(self) -> DeadlineExceeded:
        return DeadlineExceeded(
            "REQUEST_TIMEOUT",
            f"The request did not arrive within `transfer_timeout_seconds` ({self.timeout_seconds:g}). "
            f"Each gRPC message must arrive in that time, and an HTTP body or a stream must average "
            f"{MIN_BYTES_PER_SECOND:,} bytes per second.",
        )


class TransferPools:
    """The pools of one class of calls."""

    def __init__(self, settings: Settings) -> None:
        self.grpc_requests = TransferPool(settings, max_count=MAX_GRPC_REQUESTS)
        self.http_requests = TransferPool(settings, max_count=_MAX_HTTP_REQUESTS)
        self.responses = TransferPool(settings, min_stall_seconds=_RESPONSE_STALL_SECONDS)
        self.drain_deadline: float | None = None


class TransferMonitor:
    """Holds the pools of a worker. Call `enforce_limits` every `CHECK_INTERVAL_SECONDS`."""

    def __init__(self, settings: Settings) -> None:
        self.predictions, self.health, self.others = (TransferPools(settings) for _ in range(3))
        self._classes = (self.predictions, self.health, self.others)
        self.max_blocked_threads = len(self._classes) * MAX_GRPC_REQUESTS
        self._max_bytes = _get_max_buffered_bytes(settings)
        self._timeout_seconds = settings.transfer_timeout_seconds
        self._baseline_bytes, self._baseline_expiry_time = 0, 0.0

    def count_requests(self) -> int:
        """Return the number of requests being received, except health checks."""
        return sum(
            len(pool.list_transfers())
            for pools in (self.predictions, self.others)
            for pool in (pools.grpc_requests, pools.http_requests)
        )

    def start_drain(self, deadline: float) -> None:
        for pools in self._classes:
            pools.drain_deadline = deadline

    def list_responses(self) -> list[tuple[TransferPool, Transfer]]:
        return [
            (pools.responses, transfer)
            for pools in self._classes
            for transfer in pools.responses.list_transfers()
        ]

    def enforce_limits(self) -> None:
        for pools in self._classes:
            for pool in (pools.grpc_requests, pools.http_requests, pools.responses):
                pool.enforce_limits()
        self._limit_grpc_memory()

    def _limit_grpc_memory(self) -> None:
        """Abort all but the oldest slow gRPC requests if the process has grown by the byte limit beside them.

        gRPC does not report how much of a message it has buffered, so resident memory is the only measure.
        """
        requests = [
            (pools.grpc_requests, transfer)
            for pools in self._classes
            for transfer in pools.grpc_requests.list_transfers()
        ]
        if len(requests) <= _BUFFERED_MESSAGE_COUNT:
            return
        now, resident_bytes = monotonic(), psutil.Process().memory_info().rss
        if now > self._baseline_expiry_time or resident_bytes < self._baseline_bytes:
            self._baseline_bytes = resident_bytes
        slow_requests = [request for request in requests if request[1].check_count >= _SLOW_CHECK_COUNT]
        # The allocator may retain freed buffers, so the baseline outlives the requests that were aborted.
        retention_seconds = self._timeout_seconds if len(slow_requests) > _BUFFERED_MESSAGE_COUNT else 1
        self._baseline_expiry_time = max(self._baseline_expiry_time, now + retention_seconds)
        if resident_bytes - self._baseline_bytes > self._max_bytes:
            slow_requests.sort(key=lambda request: request[1].progress_time)
            for pool, transfer in slow_requests[_BUFFERED_MESSAGE_COUNT:]:
                pool.remove_transfer(transfer, _make_eviction_error())


def has_unacknowledged_data(file_descriptor: int) -> bool:
    """Whether the socket's send queue in the kernel holds data. Only Linux reports it."""
    with suppress(OSError):
        return any(fcntl.ioctl(file_descriptor, termios.TIOCOUTQ, bytes(4)))
    return False


def _get_max_buffered_bytes(settings: Settings) -> int:
    return max(_BUFFERED_MESSAGE_COUNT * settings.max_message_bytes, _MIN_BUFFER_BYTES)


def _make_eviction_error() -> Exhausted:
    return Exhausted("OVERLOADED", "Too many requests are arriving slowly. Retry with backoff.")
