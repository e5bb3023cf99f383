"""The entry point of a worker process."""

import gc
import logging
import os
import resource
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from whyserve_server.processes.startup import compile_kernels_in_background
from whyserve_server.runtime.allocator import configure_allocator
from whyserve_server.runtime.heartbeat import HEARTBEAT_SECONDS
from whyserve_server.runtime.logs import configure_logging
from whyserve_server.runtime.settings import Settings
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

READY = b"ready"


def run_worker(settings: Settings, supervisor: Connection) -> None:
    """Serve until SIGTERM, or until the `supervisor` pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too.
    configure_logging(settings.log_level)
    configure_allocator()
    # At the usual soft limit of 1,024 open files, idle connections could keep new ones from being accepted.
    with suppress(ValueError):  # macOS rejects an unlimited value.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with compile_kernels_in_background():
        with import_tensorflow_quietly():
            from whyserve_server.api.app import App
            from whyserve_server.api.transports import Transports

        # A collection blocks all calls, and most of its time would go to TensorFlow's own objects.
        gc.collect()
        gc.freeze()
        # A call acquires the GIL several times. During a model load, each would wait the default 5 ms.
        sys.setswitchinterval(0.001)
        server = Transports(App(settings))
        server.start()

    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    try:
        with suppress(ConnectionError):
            supervisor.send_bytes(READY)
            while not stopping.is_set() and not supervisor.poll(HEARTBEAT_SECONDS / 5):
                supervisor.send_bytes(READY)  # Heartbeat.
    finally:
        logging.getLogger(__name__).info("worker draining")
        server.stop(settings.drain_seconds)
    # A call still running after the drain would block a normal interpreter exit.
    sys.stderr.flush()
    os._exit(0)
