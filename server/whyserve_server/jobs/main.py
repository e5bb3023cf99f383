"""The job process: runs requests from its parent server, one at a time."""

import faulthandler
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from whyserve_server.runtime.heartbeat import HEARTBEAT_SECONDS
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

_CHECK_SECONDS = 0.25  # Only a fallback: a responsive server stops the job sooner.


def main(descriptor: int, nice: int, scratch_directory: str) -> None:
    os.nice(nice)  # Before any thread starts, since threads inherit the priority.
    threading.Thread(target=_exit_with_server, args=[scratch_directory], daemon=True).start()
    # NumPy's threads spin between calls, on the cores that TensorFlow's threads and the server need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    tempfile.tempdir = scratch_directory
    faulthandler.enable()  # Logs the traceback of a crash in native code.
    with import_tensorflow_quietly():
        from whyserve_server.jobs.context import run_job_request

    connection, send_lock = Connection(descriptor), threading.Lock()

    def send(report: dict[str, Any]) -> None:
        with send_lock:
            connection.send_bytes(json.dumps(report).encode())

    while True:
        try:
            request = json.loads(connection.recv_bytes())
            with _monitor_job(request, send, scratch_directory):
                run_job_request(request, send)
        except EOFError, ConnectionError:
            _exit_with_server(scratch_directory)


@contextmanager
def _monitor_job(
    request: dict[str, Any], send: Callable[[dict[str, Any]], None], scratch_directory: str
) -> Iterator[None]:
    """Send heartbeats, and enforce the time limit and cancellation in case the server is suspended."""
    ended, deadline = threading.Event(), time.monotonic() + request["settings"]["job_seconds"]

    def send_heartbeats() -> None:
        with suppress(ConnectionError):
            while not ended.wait(HEARTBEAT_SECONDS):
                send({})

    # A separate thread, since sending to a suspended server blocks.
    def enforce_deadline() -> None:
        while not ended.wait(_CHECK_SECONDS):
            if time.monotonic() > deadline or os.path.exists(request["cancel_file"]):
                _exit_process(scratch_directory)

    for task in (send_heartbeats, enforce_deadline):
        threading.Thread(target=task, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _exit_with_server(scratch_directory: str) -> None:
    """Nothing is written to standard input, so the read returns only when the server exits."""
    os.read(0, 1)
    _exit_process(scratch_directory)


def _exit_process(scratch_directory: str) -> NoReturn:
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
