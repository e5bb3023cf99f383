"""The parent process of `serve`: restarts failed workers and serves their aggregated metrics.

It does not import TensorFlow or handle calls, so a scrape never delays a call.
"""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait

from prometheus_client import CollectorRegistry, multiprocess, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from whyserve_server.api.exposure import check_exposure, find_free_port, format_address, format_http_url
from whyserve_server.processes.startup import check_model_root
from whyserve_server.processes.worker import run_worker
from whyserve_server.runtime.heartbeat import HeartbeatMonitor
from whyserve_server.runtime.logs import configure_logging
from whyserve_server.runtime.settings import Settings

log = logging.getLogger(__name__)

MAX_RESTART_DELAY_SECONDS = 30  # Cap on the exponential backoff for a worker that fails to start.
_WATCH_SECONDS = 0.2  # Maximum delay in noticing a signal or a dead worker.


class _Worker:
    def __init__(self, settings: Settings, failed_starts: int = 0) -> None:
        context = multiprocessing.get_context("spawn")  # Neither gRPC nor TensorFlow survives a fork.
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=run_worker, args=(settings, child_pipe))
        self.process.start()
        child_pipe.close()
        self.ready = False
        self.heartbeat_count, self.heartbeat_monitor = 0, HeartbeatMonitor()
        self.failed_starts = failed_starts
        self.restart_time: float | None = None


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers = [_Worker(settings) for _ in range(settings.workers)]
        self._restarts = 0

    @property
    def ready_count(self) -> int:
        return sum(worker.ready for worker in self._workers)

    def poll_workers(self, seconds: float) -> bool:
        """Read heartbeats and restart dead or frozen workers. Return False if one died during start-up."""
        healthy = True
        alive = [worker for worker in self._workers if worker.restart_time is None]
        signalled = wait([worker.pipe for worker in alive], seconds)
        for worker in alive:
            if not worker.process.is_alive():
                healthy &= worker.ready
                self._handle_worker_exit(worker)
            elif worker.pipe in signalled:
                with suppress(EOFError, ConnectionError):  # The worker is exiting.
                    worker.pipe.recv_bytes()
                    if not worker.ready:
                        log.info("worker ready", extra={"fields": {"worker": worker.process.pid}})
                    worker.ready, worker.heartbeat_count = True, worker.heartbeat_count + 1
            if worker.ready and worker.heartbeat_monitor.has_timed_out(worker.heartbeat_count):
                # A frozen worker still receives new connections and holds its jobs' locks.
                log.error("worker frozen", extra={"fields": {"worker": worker.process.pid}})
                worker.process.kill()
                worker.heartbeat_monitor = HeartbeatMonitor()
        for index, worker in enumerate(self._workers):
            if worker.restart_time is not None and time.monotonic() >= worker.restart_time:
                self._workers[index] = _Worker(self._settings, worker.failed_starts)
                self._restarts += 1
        return healthy

    def stop(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
        # The default total is within Kubernetes' 30 s grace period.
        deadline = time.monotonic() + self._settings.drain_seconds + 8
        for worker in self._workers:
            worker.process.join(max(0.0, deadline - time.monotonic()))
            worker.process.kill()

    def collect(self) -> list[Metric]:
        return [
            GaugeMetricFamily("whyserve_workers_ready", "Workers that are ready.", self.ready_count),
            GaugeMetricFamily("whyserve_workers_wanted", "The `workers` setting.", len(self._workers)),
            CounterMetricFamily("whyserve_worker_restarts", "Dead workers replaced.", self._restarts),
        ]

    def _handle_worker_exit(self, worker: _Worker) -> None:
        fields = {"worker": worker.process.pid, "exit_code": worker.process.exitcode}
        log.error("worker died", extra={"fields": fields})
        multiprocess.mark_process_dead(worker.process.pid)
        worker.pipe.close()
        worker.failed_starts = 0 if worker.ready else worker.failed_starts + 1
        worker.restart_time = time.monotonic() + min(2**worker.failed_starts - 1, MAX_RESTART_DELAY_SECONDS)
        worker.ready = False


def run_server(settings: Settings) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit code."""
    check_exposure(settings)
    check_model_root(settings)
    settings = settings.model_copy(
        update={name: find_free_port(settings.host, port) for name, port in settings.ports.items()}
    )
    configure_logging(settings.log_level)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())

    with tempfile.TemporaryDirectory(prefix="whyserve-run-") as directory:
        # Workers' temporary files go here too, so that those of a killed worker are cleaned up.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ["TMPDIR"] = directory
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        start_http_server(settings.metrics_port, settings.host, registry)
        supervisor = Supervisor(settings)
        registry.register(supervisor)
        try:
            return _monitor_workers(supervisor, settings, stopping)
        finally:
            log.info("draining")
            supervisor.stop()


def _monitor_workers(supervisor: Supervisor, settings: Settings, stopping: threading.Event) -> int:
    log.info("loading models", extra={"fields": {"workers": settings.workers}})
    while supervisor.ready_count < settings.workers:
        if stopping.is_set():
            return 0
        if not supervisor.poll_workers(_WATCH_SECONDS):
            return 1
    addresses = {
        "address": format_address(settings.host, settings.port),
        "metrics": f"http://{format_address(settings.host, settings.metrics_port)}/metrics",
    }
    if settings.http_port:
        addresses["http"] = format_http_url(settings, settings.http_port)
    log.info("ready", extra={"fields": addresses})
    while not stopping.is_set():
        supervisor.poll_workers(_WATCH_SECONDS)
    return 0
