"""Stalled requests, unread responses and backlogs, each beside plain predictions on another model."""

import json
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import tensorflow as tf

import whyserve
from benchmarks.harness import PRETRAINED
from benchmarks.operations import steady_rate as http2
from benchmarks.operations.isolation import measure_isolation, run_isolation_server
from benchmarks.operations.load import SENTENCE
from benchmarks.operations.traffic import Check
from tests.support import tiny_model
from tests.support.servers import ServerProcess
from tests.support.slow_clients import PREDICT_RPC, get_port, open_silent_calls, start_http_request
from tests.support.tf_serving_callers import build_request
from whyserve.v1 import audit_pb2, explainer_pb2_grpc, text_pb2

_UPLOAD_RPC = "/whyserve.v1.ExplainerService/UploadDataset"
_PREDICT_PATH = "/v1/models/large_output:predict"
_DECLARED_BYTES, _SENT_BYTES, _RESPONSE_BYTES = 60 * 2**20, 32 * 2**20, 8 * 2**20
_FRAME_BYTES = 16384


def run_stalls(directory: Path, scale: float) -> Iterator[Check]:
    _write_large_output_model(directory / "large_output/1")
    loads: dict[str, Callable[[ServerProcess, float], str]] = {
        "300 Predict calls that send no message": partial(_hold_silent_calls, PREDICT_RPC, 300),
        "64 stalled data set uploads": partial(_hold_silent_calls, _UPLOAD_RPC, 64),
        "300 trickling HTTP bodies": _trickle_http_bodies,
        "64 HTTP bodies that stall after 32 MiB": partial(_open_connections, _stall_http_body, 64),
        "64 gRPC messages that stall after 32 MiB": partial(_open_connections, _stall_grpc_message, 64),
    }
    with run_isolation_server(directory) as server:
        for subject, run_load in loads.items():
            yield measure_isolation(server, subject, partial(run_load, server, 4 * scale))
        for transport, connect in {"HTTP": _request_http_response, "gRPC": _request_grpc_response}.items():
            # Serializing a large output holds the GIL, whether or not the client reads it.
            subject = f"160 unread {transport} responses of 8 MiB"
            run_load = partial(_open_connections, connect, 160, server, 10 * scale)
            yield measure_isolation(server, subject, run_load)


def run_backlog(directory: Path, scale: float) -> Iterator[Check]:
    if not (PRETRAINED / "distilbert").exists():
        return
    tiny_model.publish_image_model(directory / "squares")
    with (
        run_isolation_server(directory, "distilbert") as server,
        whyserve.Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = explainer_pb2_grpc.ExplainerServiceStub(channel)
        request = text_pb2.ExplainTextRequest(model={"name": "distilbert"}, text=" ".join([SENTENCE] * 8))
        dataset_id = client.upload_dataset(tiny_model.generate_images(20_000)).id

        def queue_explanations() -> str:
            return _wait_and_cancel([stub.ExplainText.future(request) for _ in range(400)], 15 * scale)

        def queue_jobs() -> str:
            fields = {"model": {"name": "squares"}, "dataset_id": dataset_id}
            calls = [
                stub.ExplainGlobal(audit_pb2.ExplainGlobalRequest(**fields, options={"seed": seed}))
                for seed in range(64)
            ]
            return _wait_and_cancel(calls, 10 * scale)

        yield measure_isolation(server, "64 job streams", queue_jobs)
        for job in client.list_jobs():
            with suppress(whyserve.WhyserveError):
                client.cancel_job(job.id)
        yield measure_isolation(server, "400 explanations on `distilbert`", queue_explanations)


def _wait_and_cancel(calls: list[Any], seconds: float) -> str:
    """Return a summary of the calls' status codes after `seconds`."""
    time.sleep(seconds)
    outcomes = Counter(call.code().name if call.done() else "open" for call in calls)
    for call in calls:
        call.cancel()
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())


def _hold_silent_calls(method: str, count: int, server: ServerProcess, seconds: float) -> str:
    with open_silent_calls(server.address, method, count) as calls:
        return _wait_and_cancel(calls, seconds)


def _trickle_http_bodies(server: ServerProcess, seconds: float) -> str:
    with ExitStack() as stack:
        connections = [
            stack.enter_context(start_http_request(server.url, _PREDICT_PATH, 10**6)) for _ in range(300)
        ]
        for connection in connections * max(1, round(seconds)):
            connection.send(b" ")
            time.sleep(1 / len(connections))
    return "one byte per second each"


def _open_connections(
    connect: Callable[[ServerProcess], socket.socket], count: int, server: ServerProcess, seconds: float
) -> str:
    """Open `count` connections, evenly spread over `seconds`, and close none until the end."""
    start_time = time.monotonic()
    with ExitStack() as stack:
        for index in range(1, count + 1):
            with suppress(OSError):  # The server may abort the request.
                stack.enter_context(connect(server))
            time.sleep(max(0, start_time + seconds * index / count - time.monotonic()))
    return f"opened in {time.monotonic() - start_time:.1f} s"


def _stall_http_body(server: ServerProcess) -> socket.socket:
    return start_http_request(server.url, _PREDICT_PATH, _DECLARED_BYTES, bytes(_SENT_BYTES))


def _request_http_response(server: ServerProcess) -> socket.socket:
    body = json.dumps({"instances": [0]}).encode()
    return start_http_request(server.url, _PREDICT_PATH, len(body), body)


def _start_grpc_call(server: ServerProcess, data: bytes, flags: int) -> socket.socket:
    """Return a connection that has sent a Predict call's headers and `data`. It grants no further window."""
    connection = socket.create_connection(("127.0.0.1", get_port(server.address)), timeout=10)
    connection.sendall(
        http2.PREFACE
        + http2.encode_frame(http2.SETTINGS, 0, 0)
        + http2.encode_frame(http2.HEADERS, http2.END_HEADERS, 1, http2.encode_headers(PREDICT_RPC, 600))
        + http2.encode_frame(http2.DATA, flags, 1, data)
    )
    return connection


def _request_grpc_response(server: ServerProcess) -> socket.socket:
    message = build_request("large_output", {"index": [0]}).SerializeToString()
    return _start_grpc_call(server, struct.pack(">BI", 0, len(message)) + message, http2.END_STREAM)


def _stall_grpc_message(server: ServerProcess) -> socket.socket:
    connection = _start_grpc_call(server, struct.pack(">BI", 0, _DECLARED_BYTES), 0)
    frame = http2.encode_frame(http2.DATA, 0, 1, bytes(_FRAME_BYTES))
    windows, sent_bytes = {0: 65_530, 1: 65_530}, 0  # By stream id; 0 is the connection.
    with connection.makefile("rb") as reader:
        while sent_bytes < _SENT_BYTES:
            if min(windows.values()) >= sent_bytes + _FRAME_BYTES:
                connection.sendall(frame)
                sent_bytes += _FRAME_BYTES
                continue
            length_and_kind, flags, stream = struct.unpack(">IBI", reader.read(9))
            kind, payload = length_and_kind & 255, reader.read(length_and_kind >> 8)
            if kind == http2.WINDOW_UPDATE:
                windows[stream] += int.from_bytes(payload)
            elif kind in (http2.HEADERS, http2.RESET):
                break
            elif kind == http2.SETTINGS and not flags & http2.ACK:
                settings = dict(struct.iter_unpack(">HI", payload))
                windows[1] += settings.get(4, 65_535) - 65_535  # SETTINGS_INITIAL_WINDOW_SIZE
                connection.sendall(http2.encode_frame(http2.SETTINGS, http2.ACK, 0))
    return connection


def _write_large_output_model(version_directory: Path) -> None:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        index = tf.compat.v1.placeholder(tf.int32, [None])
        outputs = {"text": tf.gather(tf.constant([b"a" * _RESPONSE_BYTES]), index)}
        tf.compat.v1.saved_model.simple_save(session, str(version_directory), {"index": index}, outputs)
