"""Latency of whyserve as a TF-Serving replacement: a relayed Predict, and `:explain`.

Run as a module with a port, it is the HTTP baseline: an aiohttp server that returns empty responses.
"""

import asyncio
import http.client
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from aiohttp import web

from benchmarks.bare_server import RELAY, open_bare_channel
from benchmarks.harness import Row, time_interleaved
from tests.support.servers import PROJECT, find_free_port, run_process, run_server, wait_until

STRINGS, IDS, PIXELS = "trec_3ch", "trec_cnn", "cifar_cnn"
PREDICT = "/tensorflow.serving.PredictionService/Predict"
_WARM_UP = 100


def _measure_medians(contenders: Mapping[str, Callable[[Any], object]], inputs: Sequence[Any]) -> list[float]:
    time_interleaved(contenders, inputs[:_WARM_UP])
    return [float(np.median(times)) for times in time_interleaved(contenders, inputs[_WARM_UP:]).values()]


def _benchmark_relay(root: Path, questions: list[str]) -> list[Row]:
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2

    from tests.support.tf_serving import start_tf_serving

    def serialize_request(model: str, alias: str, value: Any) -> bytes:
        inputs = {alias: tf.make_tensor_proto(value)}
        return predict_pb2.PredictRequest(model_spec={"name": model}, inputs=inputs).SerializeToString()

    pixels = np.random.default_rng(0).random((400, 8, 32, 32, 3), np.float32)
    cases = {
        "A question to a text CNN": [
            serialize_request(STRINGS, "text", [text.encode()]) for text in questions
        ],
        "8 images of 32 × 32": [serialize_request(PIXELS, "conv2d_input", batch) for batch in pixels],
    }
    with (
        start_tf_serving(root, process=True) as serving,
        run_server(root, tf_serving=serving.address) as server,
        grpc.insecure_channel(server.address) as server_connection,
        open_bare_channel(serving.address) as bare,
    ):
        contenders = {"ours": server_connection.unary_unary(PREDICT), "bare": bare.unary_unary(RELAY)}
        measure = "Predict passed through, against a bare relay"
        return [
            Row(measure, case, *_measure_medians(contenders, requests), "ms")
            for case, requests in cases.items()
        ]


def _make_http_caller(
    connection: http.client.HTTPConnection, path: str, method: str = "POST"
) -> Callable[[bytes], bytes]:
    def send_request(body: bytes) -> bytes:
        connection.request(method, path, body if method == "POST" else None)
        response = connection.getresponse()
        content = response.read()
        assert response.status == 200 and b'{"error":' not in content, content
        return content

    return send_request


@contextmanager
def _open_bare_http(directory: str) -> Iterator[http.client.HTTPConnection]:
    def is_connected() -> bool:
        with suppress(OSError):
            connection.connect()
        return connection.sock is not None

    connection = http.client.HTTPConnection("127.0.0.1", port := find_free_port())
    command = [sys.executable, "-m", "benchmarks.drop_in", port]
    with run_process(command, Path(directory, "log"), cwd=PROJECT), closing(connection):
        wait_until(is_connected)
        yield connection


def _benchmark_explain(root: Path, directory: str, questions: list[str]) -> list[Row]:
    from benchmarks.text_cases import load_text_model

    preprocessor, rows = load_text_model(IDS).runner.preprocessor, []
    ids = next(iter(preprocessor.create_inputs(questions).values())).astype(int).tolist()
    cases = {"strings": (STRINGS, questions), "plain text": (IDS, questions), "ids": (IDS, ids)}
    with (
        run_server(root, http_port=0) as server,
        closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as server_connection,
        _open_bare_http(directory) as bare,
    ):
        for case, (model, instances) in cases.items():
            contenders = {
                "ours": _make_http_caller(server_connection, f"/v1/models/{model}:explain"),
                "status": _make_http_caller(server_connection, f"/v1/models/{model}", "GET"),
                "thread": _make_http_caller(bare, "/thread"),
                "loop": _make_http_caller(bare, "/loop"),
            }
            bodies = [json.dumps({"instances": [instance]}).encode() for instance in instances]
            explain_time, status, in_thread, on_loop = _measure_medians(contenders, bodies)
            measure = "`:explain`, against an empty HTTP call"
            rows += [
                Row("`:explain`, against the model's status", f"TREC, {case}", explain_time, status, "ms"),
                Row(f"{measure} in a thread", f"TREC, {case}", explain_time, in_thread, "ms"),
                Row(f"{measure} on the event loop", f"TREC, {case}", explain_time, on_loop, "ms"),
            ]
    return rows


def run() -> list[Row]:
    from benchmarks.text_cases import create_model_root, load_text_model, load_texts

    tokenizer = load_text_model(IDS).runner.tokenizer
    assert tokenizer
    questions = [text for text in load_texts("trec", "train") if len(tokenizer.encode(text))][:1600]
    with tempfile.TemporaryDirectory() as directory:
        root = create_model_root(f"{directory}/models", STRINGS, IDS, PIXELS)
        return _benchmark_relay(root, questions) + _benchmark_explain(root, directory, questions)


async def _serve_empty_responses(port: int) -> None:
    async def handle_request(request: web.BaseRequest) -> web.Response:
        await request.read()
        if request.path == "/thread":  # The cost of any handler that may block.
            await asyncio.get_running_loop().run_in_executor(None, bytes)
        return web.Response(body=b"{}")

    runner = web.ServerRunner(web.Server(handle_request, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve_empty_responses(int(sys.argv[1])))
