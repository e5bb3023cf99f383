"""The server's handle on a job process."""

import json
import logging
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from whyserve_server.errors import ERROR_CLASSES, ServiceError, Unavailable
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.runtime.heartbeat import HeartbeatMonitor
from whyserve_server.runtime.logs import RemoteError
from whyserve_server.runtime.settings import Settings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.05  # The maximum latency of cancellation.


class JobProcess:
    """Runs one job at a time, and is reused until `job_idle_seconds` pass. It exits when the server does."""

    def __init__(self, settings: Settings) -> None:
        parent_socket, child_socket = socket.socketpair()
        # The parent owns the temporary directory, so that it can delete it after killing the process.
        self._scratch_directory = tempfile.mkdtemp(prefix="whyserve-job-")
        arguments = [str(child_socket.fileno()), str(settings.job_nice), self._scratch_directory]
        with child_socket:
            # -P keeps the working directory off the import path. A new process group does not receive Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "whyserve_server.jobs.main", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                process_group=0,
            )
        self._connection = Connection(parent_socket.detach())
        self._settings = settings
        self._idle_timer: threading.Timer | None = None

    def start_idle_timer(self) -> None:
        """Stop the process unless `try_reuse` is called in time. TensorFlow frees memory only on exit."""
        seconds = min(self._settings.job_idle_seconds, threading.TIMEOUT_MAX)
        self._idle_timer = threading.Timer(seconds, self.stop)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def try_reuse(self) -> bool:
        """Cancel the idle timer, wait for a stop in progress, and return whether the process is running."""
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer.join()
        return self._process.poll() is None

    def run(
        self, spec: JobSpec, cancel_file: Path, on_progress: Callable[..., None], check: Callable[[], None]
    ) -> None:
        """Return once the result is stored. `check` is polled, and stops the job by raising."""
        try:
            request = self._build_request(spec) | {"cancel_file": str(cancel_file)}
            self._connection.send_bytes(json.dumps(request).encode())
            report = self._wait_for_final_report(on_progress, check)
        except (EOFError, ConnectionError, psutil.NoSuchProcess) as error:
            self.stop()
            check()  # The process exits by itself if it detects the cancellation or the time limit first.
            fields = {"job": spec.id, "exit_code": self._process.returncode}
            log.error("job process died", extra={"fields": fields})
            raise Unavailable(
                "JOB_CRASHED", "The job's process died. It may have run out of memory."
            ) from error
        except BaseException:
            self.stop()
            raise
        if "fault" in report:
            raise RemoteError(report["fault"])
        if "error" in report:
            raise ERROR_CLASSES.get(report["error"], ServiceError)(report["reason"], report["message"])

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        self._connection.close()

    def _wait_for_final_report(
        self, on_progress: Callable[..., None], check: Callable[[], None]
    ) -> dict[str, Any]:
        monitor, report_count, get_cpu_times = (
            HeartbeatMonitor(),
            0,
            psutil.Process(self._process.pid).cpu_times,
        )
        while True:
            check()
            if self._connection.poll(_CHECK_SECONDS):
                report, report_count = json.loads(self._connection.recv_bytes()), report_count + 1
                if "progress" in report:
                    on_progress(*report["progress"])
                elif report:  # An empty report is a heartbeat.
                    return report
            # A kernel that holds the GIL sends no heartbeat, but uses CPU time.
            if monitor.has_timed_out((report_count, get_cpu_times())):
                raise Unavailable(
                    "JOB_STALLED", "The job's process was frozen, and has been stopped. Try again."
                )

    def _build_request(self, spec: JobSpec) -> dict[str, Any]:
        return {
            "settings": self._settings.model_dump(mode="json"),
            "id": spec.id,
            "target": spec.target,
            "dataset_id": spec.dataset_id,
            "reference_id": spec.reference_id,
            "options": spec.options.SerializeToString().hex(),
            "models": [
                [model.name, model.version, str(model.servable.directory), model.fingerprint]
                for model in spec.models
                if model.servable
            ],
        }
