"""Samples calls, queues their captures, and writes them from a background thread."""

import logging
import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from whyserve_server.errors import Exhausted, InvalidInput, ServiceError
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.store.records.buffer import RecordBuffer
from whyserve_server.store.records.maintenance import RecordMaintainer
from whyserve_server.store.records.schema import Record
from whyserve_server.store.records.store import RecordStore, RetentionPolicy
from whyserve_server.usecases.recording.captures import CallInfo, Capture
from whyserve_server.usecases.recording.tensor_captures import ROW_OVERHEAD_BYTES

log = logging.getLogger(__name__)

RECORD_HEADER = "x-whyserve-record"
RECORDED_RPCS = frozenset(
    {"Predict", "Classify", "Regress", "MultiInference", "Explain"}
    | {"ExplainText", "BatchExplainText", "ExplainImage", "PageText", "PageImage"}
)
_HEADER_VALUES = {"true": True, "1": True, "false": False, "0": False}
_WRITE_INTERVAL_SECONDS = 2.0
_MAINTENANCE_INTERVAL_SECONDS = 30.0
_FLUSH_TIMEOUT_SECONDS = 6.0  # The supervisor kills a worker 8 s after its drain.
_QUOTA_CHECKS = 16  # Maintenance also runs each time this fraction of the quota has been written.
# Arrow holds the GIL while it converts a chunk.
_CHUNK_ROWS, _CHUNK_BYTES = 128, 1 << 20
_CALLS_PER_GIL_RELEASE = 64


type _QueuedCall = tuple[Capture, str, float, str, bool, int, int]
"""(capture, request id, Unix time, rpc, is forced, rows, bytes). A plain tuple is the fastest to create."""


class Recorder:
    """Thread-safe. With recording off, it only applies the stored retention policy to earlier records."""

    def __init__(self, store: RecordStore, backend: Backend, settings: Settings, metrics: Metrics) -> None:
        self.is_enabled = settings.record_rate > 0
        self._store, self._backend, self._settings, self._metrics = store, backend, settings, metrics
        self._buffer, self._queue, self._queued_bytes = RecordBuffer(store), deque[_QueuedCall](), 0
        self._lock = threading.Lock()
        self._write_due, self._maintenance_due = threading.Event(), threading.Event()
        self._flush_requests = deque[threading.Event]()
        self._is_started = self._is_closed = self._has_stored_policy = False
        self._unmaintained_bytes = 0
        self._logged_failures: set[str] = set()

    def start(self) -> None:
        self._is_started = True
        for target in [self._run_maintenance] + [self._run_writer] * self.is_enabled:
            threading.Thread(target=target, name="recorder", daemon=True).start()

    def sample_call(self, header_value: str | None) -> tuple[bool, bool]:
        """Return (is recorded, is forced) for a call with this value of `RECORD_HEADER`."""
        if header_value is None:
            return random.random() < self._settings.record_rate, False
        if (is_forced := _HEADER_VALUES.get(header_value.lower())) is None:
            # Ignoring it could record a call that was meant to be excluded.
            raise InvalidInput(
                "BAD_OPTION", f"{RECORD_HEADER} must be true or false; got {header_value[:100]!r}."
            )
        return is_forced, is_forced

    def submit_capture(self, capture: Capture, request_id: str, rpc: str, is_forced: bool) -> None:
        """Queue `capture`, or drop it if the buffer is full. Never blocks or raises."""
        max_bytes = self._settings.record_buffer_bytes
        try:
            row_count = capture.count_rows()
            size_bytes = capture.count_bytes() + row_count * ROW_OVERHEAD_BYTES
        except Exception as error:
            self._drop_unreadable_call(error, 1)
            return
        with self._lock:
            if fits := self._queued_bytes + self._buffer.size_bytes + size_bytes <= max_bytes:
                self._queued_bytes += size_bytes
                self._queue.append((capture, request_id, time.time(), rpc, is_forced, row_count, size_bytes))
        if not fits:
            self._metrics.records_dropped.labels("buffer_full").inc(row_count)
        elif self._queued_bytes > max_bytes // 4:
            self._write_due.set()

    def flush_records(self) -> None:
        """Wait, for a few seconds at most, until the writer has tried to store what was submitted so far."""
        if self.is_enabled and self._is_started and not self._is_closed:
            self._flush_requests.append(is_flushed := threading.Event())
            self._write_due.set()
            is_flushed.wait(_FLUSH_TIMEOUT_SECONDS)

    def close(self) -> None:
        if self._is_closed:
            return
        self.flush_records()
        self._is_closed = True
        self._write_due.set()
        self._maintenance_due.set()
        if row_count := self._buffer.row_count + sum(count for *_, count, _ in self._queue.copy()):
            self._metrics.records_dropped.labels("store_failed").inc(row_count)
            log.error("records were not written before the exit", extra={"fields": {"records": row_count}})

    def _run_writer(self) -> None:
        while not self._is_closed:
            start_time = time.monotonic()
            self._write_due.clear()
            flush_requests = [self._flush_requests.popleft() for _ in range(len(self._flush_requests))]
            with self._log_failure("writing records"):
                self._convert_queue()
                self._write_buffer()
            for is_flushed in flush_requests:
                is_flushed.set()
            self._write_due.wait(start_time + _WRITE_INTERVAL_SECONDS - time.monotonic())

    def _convert_queue(self) -> None:
        """Move the queued calls into the buffer, which holds no reference to a model version."""
        chunks, chunk_bytes, row_count = defaultdict[str, list[Record]](list), 0, 0
        for remaining_count in reversed(range(len(self._queue))):
            if remaining_count % _CALLS_PER_GIL_RELEASE == 1:
                time.sleep(0)
            capture, request_id, timestamp, rpc, is_forced, call_row_count, size_bytes = self._queue.popleft()
            available_bytes = self._settings.record_buffer_bytes - self._buffer.size_bytes
            call_time = datetime.fromtimestamp(timestamp, UTC)
            try:
                info = CallInfo(request_id, call_time, rpc, is_forced, self._backend, available_bytes)
                records = list(capture.iter_records(info))
            except Exception as error:
                self._drop_unreadable_call(error, call_row_count)
                records = []
            if records:
                chunks[records[0].model] += records
            chunk_bytes, row_count = chunk_bytes + size_bytes, row_count + len(records)
            if row_count >= _CHUNK_ROWS or chunk_bytes >= _CHUNK_BYTES or not remaining_count:
                for model_records in chunks.values():
                    self._add_records(model_records)
                with self._lock:
                    self._queued_bytes -= chunk_bytes
                chunks, chunk_bytes, row_count = defaultdict(list), 0, 0

    def _add_records(self, records: list[Record], chunk_rows: int = 2 * _CHUNK_ROWS) -> None:
        for start in range(0, len(records), chunk_rows):
            try:
                self._buffer.add_records(chunk := records[start : start + chunk_rows])
            except Exception as error:
                if len(chunk) > 1:  # One bad record must not lose those of other calls.
                    self._add_records(chunk, 1)
                else:
                    self._drop_unreadable_call(error, 1)

    def _write_buffer(self) -> None:
        settings = self._settings
        if stale_count := self._buffer.drop_stale_records():
            self._metrics.records_dropped.labels("store_failed").inc(stale_count)
        if not self._has_stored_policy:
            self._store.write_policy(
                RetentionPolicy(settings.record_retention_days, settings.record_quota_bytes)
            )
            self._has_stored_policy = True
        for row_count, size_bytes in self._buffer.write_batches():
            self._metrics.records_written.inc(row_count)
            self._unmaintained_bytes += size_bytes
            if self._unmaintained_bytes > settings.record_quota_bytes // _QUOTA_CHECKS:
                self._unmaintained_bytes = 0
                self._maintenance_due.set()

    def _run_maintenance(self) -> None:
        maintainer = RecordMaintainer(self._store)
        while True:
            self._maintenance_due.wait(_MAINTENANCE_INTERVAL_SECONDS)
            self._maintenance_due.clear()
            if self._is_closed:
                return
            with self._log_failure("maintaining records"):
                self._metrics.records_evicted.inc(maintainer.maintain_store())

    def _drop_unreadable_call(self, error: Exception, row_count: int) -> None:
        reason = "buffer_full" if isinstance(error, Exhausted) else "unreadable"
        self._metrics.records_dropped.labels(reason).inc(row_count)
        error_type = type(error).__name__  # The message may quote the request.
        if not isinstance(error, ServiceError) and error_type not in self._logged_failures:
            self._logged_failures.add(error_type)
            log.error("a call could not be recorded", extra={"fields": {"error": error_type}})

    @contextmanager
    def _log_failure(self, task: str) -> Iterator[None]:
        """Suppress errors, and log only the first of consecutive ones."""
        try:
            yield
            self._logged_failures.discard(task)
        except Exception as error:
            if task not in self._logged_failures:
                self._logged_failures.add(task)
                fields = {"reason": error.reason} if isinstance(error, ServiceError) else {}
                log.error(f"{task} failed", exc_info=not fields, extra={"fields": fields})
