"""The first answer after installing, beside `import tensorflow`, and the memory of a job process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import whyserve
from benchmarks.harness import Row, measure_seconds
from tests.support.servers import SHARED, link_models, run_process, run_server, wait_until
from whyserve_server.commands.demo import DEMO_MODELS, SENTENCES

WHYSERVE = [sys.executable, "-m", "whyserve.cli"]
IDLE_SECONDS = 2


def run() -> list[Row]:
    imports, seconds = [], {}
    for case, start in (
        ("`whyserve text --models`", _time_text_command),
        ("`whyserve serve`", _time_serve_command),
        ("`whyserve demo`", _time_demo_command),
    ):
        imports.append(measure_seconds(lambda: _run_command(sys.executable, "-c", "import tensorflow")))
        with _clear_kernel_cache():
            seconds["First answer after installing", case] = start()
            if start is _time_text_command:
                seconds["First answer of later starts", case] = start()
    baseline = float(np.median(imports))
    rows = [
        Row(f"{what}, against `import tensorflow`", case, value, baseline, "s")
        for (what, case), value in seconds.items()
    ]
    return [*sorted(rows, key=lambda row: row.measure), *_measure_idle_job_process()]


@contextmanager
def _clear_kernel_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=directory):
        yield


def _run_command(*command: object) -> bytes:
    return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout


def _time_text_command() -> float:
    return measure_seconds(
        lambda: _run_command(*WHYSERVE, "text", "sentiment", SENTENCES[0], "--models", DEMO_MODELS)
    )


def _time_serve_command() -> float:
    start_time = time.perf_counter()
    with run_server(DEMO_MODELS) as server, whyserve.Client(server.address) as client:
        client.explain_text("sentiment", SENTENCES[0])
        return time.perf_counter() - start_time


def _time_demo_command() -> float:
    """Until it prints its first explanation."""
    with tempfile.TemporaryDirectory() as directory:
        log, variables = Path(directory, "log"), os.environ | {"PYTHONUNBUFFERED": "1", "TMPDIR": directory}
        with run_process([*WHYSERVE, "demo"], log, cwd=directory, env=variables):
            return measure_seconds(lambda: wait_until(lambda: b"explained by" in log.read_bytes(), 300))


def _measure_idle_job_process() -> Iterator[Row]:
    images = np.load(SHARED / "data/images/fashion-mnist.npz")["x_test"][:1000]
    with tempfile.TemporaryDirectory() as root:
        link_models(Path(root), SHARED / "models/fashion_cnn")
        with (
            run_server(root, job_nice=0, job_idle_seconds=IDLE_SECONDS) as server,
            whyserve.Client(server.address) as client,
        ):
            worker = psutil.Process(*server.get_worker_pids())

            def get_memory_megabytes() -> float:
                return sum(process.memory_info().rss for process in [worker, *worker.children()]) / 1e6

            def time_audit(seed: int) -> float:
                return measure_seconds(lambda: client.audit("fashion_cnn", images, seed=seed))

            time_audit(0)
            warm_seconds, busy = time_audit(1), get_memory_megabytes()
            wait_until(lambda: not worker.children(), 10 * IDLE_SECONDS)
            case = "CNN, 1,000 images"
            yield Row(
                "Memory of a worker once idle, against just after a job",
                case,
                get_memory_megabytes(),
                busy,
                "MB",
            )
            yield Row(
                "An audit once idle, against one just after another", case, time_audit(2), warm_seconds, "s"
            )
