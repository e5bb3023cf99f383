"""Adds versions of DistilBERT in turn, and measures memory and the first prediction of each."""

import resource
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2

from benchmarks.harness import PRETRAINED
from benchmarks.operations.traffic import Check
from tests.support.servers import ServerProcess, run_server, wait_until
from tests.support.tf_serving_callers import build_request, connect_stubs

NAME = "distilbert"
MAX_LATENCY_RATIO = 2
_DATA_HEADROOM_BYTES = 3 * 2**30  # For the two versions that overlap during a swap, and a load's temporaries.
_TOKEN_COUNT, _CALL_COUNT, _CALL_INTERVAL_SECONDS = 48, 9, 0.05
_SWAP_TIMEOUT_SECONDS = 180

type TimedPredict = Callable[[], tuple[int, float]]
"""Returns (the version that responded, latency in ms)."""


def run_versions(directory: Path, scale: float) -> Iterator[Check]:
    source, model_directory = (PRETRAINED / NAME).resolve(), directory / NAME
    if not source.is_dir():
        yield Check("Versions of DistilBERT", f"Skipped: WHYSERVE_PRETRAINED has no `{NAME}`")
        return
    model_directory.mkdir()
    for path in source.iterdir():
        (model_directory / path.name).symlink_to(path)
    version_bytes = sum(path.stat().st_size for path in (source / "1").rglob("*") if path.is_file())
    version_count = max(round(10 * scale), 2)
    with run_server(directory, poll_seconds=0.25) as server, connect_stubs(server.address) as stub:
        worker = psutil.Process(server.get_worker_pids()[0])
        cap = worker.memory_info().data + _DATA_HEADROOM_BYTES
        resource.prlimit(worker.pid, resource.RLIMIT_DATA, (cap, cap))
        grpc.channel_ready_future(stub.channel).result(timeout=60)
        predict = _create_timed_predict(stub)
        first_ms, median_ms = _measure_first_prediction(predict, 1)
        measured = f"{first_ms:.0f} ms; the median is {median_ms:.0f} ms"
        yield Check("The first prediction after `ready`", measured, first_ms <= MAX_LATENCY_RATIO * median_ms)

        first_bytes, swaps = worker.memory_info().rss, []
        for version in range(2, version_count + 1):
            (model_directory / str(version)).symlink_to(source / "1")
            # Calls during the load would only slow it down.
            wait_until(partial(_is_loaded, server, version), _SWAP_TIMEOUT_SECONDS, interval=0.01)
            swaps.append(_measure_first_prediction(predict, version))
        first_ms, median_ms = max(swaps, key=lambda swap: swap[0] / swap[1])
        measured = f"{first_ms:.0f} ms in the worst of {len(swaps)} swaps; the median is {median_ms:.0f} ms"
        yield Check("The first prediction after a swap", measured, first_ms <= MAX_LATENCY_RATIO * median_ms)

        time.sleep(3)  # The replaced version is unloaded 2 s after its last use.
        last_bytes = worker.memory_info().rss
        measured = (
            f"{last_bytes / 1e6:,.0f} MB, and {first_bytes / 1e6:,.0f} MB with the first; "
            f"a version's files have {version_bytes / 1e6:,.0f} MB"
        )
        yield Check(
            f"Memory after {version_count} versions", measured, last_bytes - first_bytes <= version_bytes
        )


def _is_loaded(server: ServerProcess, version: int) -> bool:
    return any(record["version"] == version for record in server.find_log_records("model loaded"))


def _create_timed_predict(stub: Any) -> TimedPredict:
    metadata_request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": NAME}, metadata_field=["signature_def"]
    )
    metadata = stub.GetModelMetadata(metadata_request).metadata["signature_def"]
    signature = get_model_metadata_pb2.SignatureDefMap.FromString(metadata.value).signature_def[
        "serving_default"
    ]
    inputs = {
        alias: np.ones((1, _TOKEN_COUNT), tf.as_dtype(info.dtype).as_numpy_dtype)
        for alias, info in signature.inputs.items()
    }
    request = build_request(NAME, inputs)

    def predict() -> tuple[int, float]:
        time.sleep(_CALL_INTERVAL_SECONDS)
        start_time = time.perf_counter()
        response = stub.Predict(request, timeout=60)
        return response.model_spec.version.value, 1000 * (time.perf_counter() - start_time)

    return predict


def _measure_first_prediction(predict: TimedPredict, expected_version: int) -> tuple[float, float]:
    """Return the latency of the first prediction by `expected_version`, and the median of the next ones."""
    deadline = time.monotonic() + _SWAP_TIMEOUT_SECONDS
    while (first := predict())[0] != expected_version:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Version {expected_version} is not served after {_SWAP_TIMEOUT_SECONDS} s.")
    return first[1], statistics.median(predict()[1] for _ in range(_CALL_COUNT))
