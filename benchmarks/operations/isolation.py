"""Measures how a load on one model affects plain predictions on another, under a memory cap."""

import multiprocessing
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil

from benchmarks.harness import PRETRAINED
from benchmarks.operations.traffic import Check
from tests.support import tiny_model
from tests.support.servers import ServerProcess, link_models, run_server

PREDICT = "/tensorflow.serving.PredictionService/Predict"
MAX_P99_RATIO = 3
MAX_MEMORY_GROWTH_BYTES = 10**9
# Limits the address space, which thread stacks and allocator arenas reserve without using.
_DATA_HEADROOM_BYTES = 8 * 2**30
_MAX_RESIDENT_GROWTH_BYTES = 3 * MAX_MEMORY_GROWTH_BYTES  # Beyond this, the worker is killed.
_CALL_INTERVAL_SECONDS, _CALL_TIMEOUT_SECONDS = 0.005, 2
_IDLE_SECONDS = 3


@contextmanager
def run_isolation_server(directory: Path, *pretrained_names: str, **settings: Any) -> Iterator[ServerProcess]:
    """Serve the model `tiny` and the named models of `PRETRAINED`, with an HTTP port and a memory cap."""
    tiny_model.publish_version(directory / "tiny", 1)
    link_models(directory, *(PRETRAINED / name for name in pretrained_names))
    with run_server(directory, http_port=0, **settings) as server:
        (worker_pid,) = server.get_worker_pids()
        cap = psutil.Process(worker_pid).memory_info().data + _DATA_HEADROOM_BYTES
        resource.prlimit(worker_pid, resource.RLIMIT_DATA, (cap, cap))
        yield server


def build_predict_request() -> bytes:
    """Return a serialized PredictRequest with one row for `tiny`."""
    # Imported here, so that the measuring process does not load TensorFlow.
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2

    inputs = {"ids": tf.make_tensor_proto(np.full((1, tiny_model.LENGTH), 2, np.int32))}
    return predict_pb2.PredictRequest(model_spec={"name": "tiny"}, inputs=inputs).SerializeToString()


def measure_isolation(server: ServerProcess, subject: str, run_load: Callable[[], str]) -> Check:
    """Send steady Predict calls to `tiny`, first on the idle `server` and then during `run_load`.

    `run_load` blocks while it applies the load, for some seconds, and returns a summary of its own outcome.
    The check passes if no prediction fails and p99 latency and peak memory stay within the limits.
    """
    (worker_pid,) = server.get_worker_pids()
    context = multiprocessing.get_context("spawn")  # A thread would share the GIL with `run_load`.
    connection, child_connection = context.Pipe()
    arguments = (server.address, build_predict_request(), worker_pid, child_connection)
    process = context.Process(target=_measure_phases, args=arguments, daemon=True)
    process.start()
    child_connection.close()
    try:
        connection.recv()
        time.sleep(_IDLE_SECONDS)
        connection.send(None)
        idle_p99, idle_outcomes, idle_bytes = connection.recv()
        summary = run_load()
        connection.send(None)
        loaded_p99, outcomes, peak_bytes = connection.recv()
    finally:
        process.kill()
        process.join()
    failures = {code: count for code, count in (idle_outcomes + outcomes).items() if code != "OK"}
    failure_codes = f" {failures}" if failures else ""
    measured = (
        f"{sum(failures.values())} of {outcomes.total():,} predictions failed{failure_codes}; "
        f"p99 {loaded_p99:.1f} ms, idle {idle_p99:.1f} ms; "
        f"memory {(peak_bytes - idle_bytes) / 1e6:+,.0f} MB; {summary}"
    )
    is_within_limits = (
        loaded_p99 <= MAX_P99_RATIO * idle_p99 and peak_bytes - idle_bytes <= MAX_MEMORY_GROWTH_BYTES
    )
    return Check(f"Predictions during {subject}", measured, is_within_limits and not failures)


def _measure_phases(address: str, request: bytes, worker_pid: int, connection: Connection) -> None:
    """For each phase, which a message ends, send (p99 in ms, counts by status code, peak resident bytes)."""
    worker = psutil.Process(worker_pid)
    max_bytes = worker.memory_info().rss + _MAX_RESIDENT_GROWTH_BYTES
    with grpc.insecure_channel(address) as channel:
        predict: Any = channel.unary_unary(PREDICT)
        for _ in range(50):
            predict(request, timeout=60)
        connection.send(None)
        while True:
            latencies, outcomes, peak_bytes = [], Counter[str](), 0
            Path(f"/proc/{worker_pid}/clear_refs").write_text("5")  # Resets the peak, VmHWM.
            while not (connection.poll(_CALL_INTERVAL_SECONDS) and latencies):
                start_time = time.perf_counter()
                try:
                    predict(request, timeout=_CALL_TIMEOUT_SECONDS)
                    outcomes["OK"] += 1
                except grpc.RpcError as error:
                    outcomes[error.code().name] += 1
                latencies.append(1000 * (time.perf_counter() - start_time))
                if peak_bytes <= max_bytes < (peak_bytes := max(peak_bytes, _read_peak_bytes(worker_pid))):
                    worker.kill()
            connection.recv()
            connection.send((float(np.percentile(latencies, 99)), outcomes, peak_bytes))


def _read_peak_bytes(pid: int) -> int:
    """Return the peak resident size of the process, or 0 if it has exited."""
    try:
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    except OSError, IndexError:
        return 0
