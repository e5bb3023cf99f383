"""Latency baseline: a threaded Python gRPC server that returns empty responses."""

import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

EMPTY, STREAM, RELAY = "/Bare/Empty", "/Bare/Stream", "/Bare/Relay"


@contextmanager
def open_bare_channel(*tf_serving: str) -> Iterator[grpc.Channel]:
    """Start the server in a subprocess. With a `tf_serving` address, it also relays Predict unparsed."""
    from tests.support.servers import PROJECT, find_free_port, run_process

    address = f"127.0.0.1:{find_free_port()}"
    command = [sys.executable, "-m", "benchmarks.bare_server", address, *tf_serving]
    with (
        tempfile.TemporaryDirectory() as directory,
        run_process(command, Path(directory, "log"), cwd=PROJECT),
        grpc.insecure_channel(address) as channel,
    ):
        channel.unary_unary(EMPTY)(b"", wait_for_ready=True, timeout=60)
        yield channel


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(8))
    handlers = {
        "Empty": grpc.unary_unary_rpc_method_handler(lambda request, _: b""),
        "Stream": grpc.stream_unary_rpc_method_handler(lambda chunks, _: b"".join(b"" for chunk in chunks)),
    }
    if sys.argv[2:]:
        predict = grpc.insecure_channel(sys.argv[2]).unary_unary(
            "/tensorflow.serving.PredictionService/Predict"
        )
        handlers["Relay"] = grpc.unary_unary_rpc_method_handler(lambda request, _: predict(request))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(sys.argv[1])
    server.start()
    server.wait_for_termination()
