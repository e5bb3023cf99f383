"""Starts a job or joins an identical one, and streams its progress and result."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from filelock import FileLock

from whyserve.v1 import job_pb2, model_pb2
from whyserve_server.errors import (
    ERROR_CLASSES,
    Cancelled,
    DeadlineExceeded,
    Exhausted,
    NotFound,
    ServiceError,
    Unavailable,
)
from whyserve_server.jobs.process import JobProcess
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.jobs.status_store import ACTIVE_STATES, JobStatusStore
from whyserve_server.runtime.heartbeat import HeartbeatMonitor
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore, StoredResult

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05  # Each poll reads a few small files.
_MAX_POLL_SECONDS = 1.0
_CANCEL_WAIT_SECONDS = 5  # A responsive lock holder stops its job well within this time.


@dataclass(frozen=True)
class JobResult:
    """`cached` means that the result was stored before the request arrived."""

    result: StoredResult
    cached: bool


class JobRunner:
    """Each job whose lock this process holds has a thread, which acquires a job process and monitors it."""

    def __init__(self, settings: Settings, files: FileStore, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._results, self._statuses = ResultStore(files), JobStatusStore(files)
        self._lock = threading.Lock()
        self._supervisors: dict[str, threading.Thread] = {}
        self._idle_processes: queue.LifoQueue[JobProcess | None] = queue.LifoQueue()
        for _ in range(settings.max_jobs):
            self._idle_processes.put(None)
        self._closing = threading.Event()
        self._ended = threading.Condition()
        self._waiting_stream_count = 0

    def stream_job(self, spec: JobSpec, is_active: Callable[[], bool]) -> Iterator[job_pb2.Job | JobResult]:
        """Yield the job's progress, then its result. If `is_active` returns False, only the stream ends."""
        if result := self._results.read_result(spec.dataset_id, spec.id):
            self._metrics.jobs.labels(spec.kind, "cached").inc()
            yield JobResult(result, cached=True)
            return
        request_time, last_job, monitor = time.time(), None, HeartbeatMonitor()
        while is_active():
            self._check_open()
            lock = self._statuses.try_lock(spec.id)
            try:
                job, error_kind = self._statuses.read_status(spec.id) or (job_pb2.Job(), "")
                # A failure before this request belongs to another attempt. An interrupted job is restarted.
                if job.error_reason not in ("", "JOB_INTERRUPTED") and job.ended_at >= request_time:
                    raise ERROR_CLASSES.get(error_kind, ServiceError)(job.error_reason, job.error_message)
                result = self._results.read_result(spec.dataset_id, spec.id) if lock else None
                if lock and not result:
                    job, lock = self._start(spec, lock), None
            finally:
                if lock:
                    lock.release()
            if result := result or self._check_stalled_holder(spec, monitor):
                yield JobResult(result, cached=False)
                return
            if job != last_job and job.state in ACTIVE_STATES:
                yield (last_job := job)
            with self._ended:
                self._waiting_stream_count += 1
                self._ended.wait(_get_poll_interval(self._waiting_stream_count))
                self._waiting_stream_count -= 1

    def list_jobs(self) -> list[job_pb2.Job]:
        return self._statuses.list_jobs()

    def cancel(self, job_id: str) -> job_pb2.Job:
        """Return once the job has stopped, whichever process of this host runs it."""
        deadline = time.monotonic() + _CANCEL_WAIT_SECONDS
        while (
            (job := self._statuses.find_job(job_id))
            and job.state in ACTIVE_STATES
            and time.monotonic() < deadline
        ):
            self._statuses.get_cancel_path(job_id).touch()
            time.sleep(_POLL_SECONDS)
        if job is None:
            raise NotFound("UNKNOWN_JOB", f"There is no job `{job_id[:40]}` on this host.")
        return job

    def close(self) -> None:
        self._closing.set()
        for thread in list(self._supervisors.values()):
            thread.join()
        while not self._idle_processes.empty():
            if process := self._idle_processes.get():
                process.try_reuse()
                process.stop()

    def _check_stalled_holder(self, spec: JobSpec, monitor: HeartbeatMonitor) -> StoredResult | None:
        """Return None while the lock holder sends heartbeats. Else return the stored result, or raise."""
        is_frozen = monitor.has_timed_out(self._statuses.get_last_heartbeat(spec.id))
        if monitor.stalled_seconds > _CANCEL_WAIT_SECONDS:
            self._check_cancel(spec.id)
        if not is_frozen:
            return None
        if result := self._results.read_result(spec.dataset_id, spec.id):
            return result
        raise Unavailable(
            "JOB_STALLED",
            f"Job {spec.id} belongs to a worker or a command that is frozen or suspended. "
            "Resume or end that process, and try again.",
        )

    def _start(self, spec: JobSpec, lock: FileLock) -> job_pb2.Job:
        """Start the monitoring thread, which releases `lock`."""
        models = [model_pb2.ModelSpec(name=model.name, version=model.version) for model in spec.models]
        job = job_pb2.Job(
            id=spec.id,
            kind=spec.kind,
            models=models,
            dataset_id=spec.dataset_id,
            reference_id=spec.reference_id,
            state=job_pb2.JOB_STATE_QUEUED,
            stage="Queued",
            created_at=time.time(),
        )
        with self._lock:
            if len(self._supervisors) >= self._settings.max_jobs + self._settings.max_waiting_jobs:
                raise Exhausted(
                    "TOO_MANY_JOBS",
                    f"The job queue is full (max_waiting_jobs = {self._settings.max_waiting_jobs}). "
                    "Try again later.",
                )
            self._statuses.get_cancel_path(spec.id).unlink(missing_ok=True)
            self._statuses.write_status(job)
            supervised_job = job_pb2.Job.FromString(job.SerializeToString())
            thread = threading.Thread(
                target=self._monitor_job, args=[spec, supervised_job, lock], daemon=True
            )
            self._supervisors[spec.id] = thread
            thread.start()
        return job

    def _monitor_job(self, spec: JobSpec, job: job_pb2.Job, lock: FileLock) -> None:
        self._metrics.jobs_active.inc()
        error_kind, job_state = "", job_pb2.JOB_STATE_DONE
        try:
            self._run(spec, job)
        except ServiceError as error:
            is_cancelled = isinstance(error, Cancelled)
            job_state = job_pb2.JOB_STATE_CANCELLED if is_cancelled else job_pb2.JOB_STATE_FAILED
            error_kind, job.error_reason, job.error_message = error.class_name, error.reason, error.message
        except Exception:
            log.exception("job failed", extra={"fields": {"job": job.id}})
            job_state, job.error_reason = job_pb2.JOB_STATE_FAILED, "INTERNAL"
            job.error_message = f"Job {job.id} failed with an internal server error; see its log."
        job.state, job.ended_at = job_state, time.time()
        self._metrics.jobs_active.dec()
        self._metrics.jobs.labels(spec.kind, job_pb2.JobState.Name(job_state).split("_")[-1].lower()).inc()
        try:
            self._statuses.write_status(job, error_kind)
            self._statuses.delete_old_jobs()
        except OSError, ServiceError:
            log.exception("recording a job's final status failed")
        finally:
            with self._lock:
                del self._supervisors[spec.id]
            lock.release()
            with self._ended:
                self._ended.notify_all()

    def _run(self, spec: JobSpec, job: job_pb2.Job) -> None:
        def record_progress(stage: str, done: int = 0, total: int = 0) -> None:
            job.state, job.stage, job.done, job.total = job_pb2.JOB_STATE_RUNNING, stage, done, total
            self._statuses.write_status(job)

        process = self._acquire_process(job.id)
        start_time = time.monotonic()
        try:
            if process and not process.try_reuse():
                process.stop()
                process = None
            record_progress("Starting")
            process = process or JobProcess(self._settings)
            cancel_file = self._statuses.get_cancel_path(job.id)
            process.run(spec, cancel_file, record_progress, lambda: self._check_job(job.id, start_time))
        finally:
            if process:
                process.start_idle_timer()
            self._idle_processes.put(process)
        self._metrics.job_seconds.labels(spec.kind).observe(time.monotonic() - start_time)

    def _acquire_process(self, job_id: str) -> JobProcess | None:
        while True:
            self._check_job(job_id, time.monotonic())
            with suppress(queue.Empty):
                return self._idle_processes.get(timeout=_get_poll_interval(len(self._supervisors)))

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise Unavailable("JOB_INTERRUPTED", "The server stopped during the job.")

    def _check_cancel(self, job_id: str) -> None:
        if self._statuses.get_cancel_path(job_id).exists():
            raise Cancelled("JOB_CANCELLED", "The job was cancelled.")

    def _check_job(self, job_id: str, start_time: float) -> None:
        """Record a heartbeat, and raise on shutdown, cancellation or the time limit."""
        self._statuses.record_heartbeat(job_id)
        self._check_open()
        self._check_cancel(job_id)
        if time.monotonic() - start_time > (limit := self._settings.job_seconds):
            raise DeadlineExceeded(
                "JOB_TIME_LIMIT", f"The job was stopped at the limit of {limit:g} seconds."
            )


def _get_poll_interval(poller_count: int) -> float:
    """Keep the total poll rate about constant: each poll competes with predictions for the GIL."""
    return min(_POLL_SECONDS * poller_count, _MAX_POLL_SECONDS)
