"""Clients that stall, and a loopback proxy that limits the rate of responses."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

import grpc

PREDICT_RPC = "/tensorflow.serving.PredictionService/Predict"


def get_port(address):
    return int(address.rpartition(":")[2])


@contextmanager
def open_silent_calls(address, method, count):
    """Yield the futures of `count` gRPC calls that send no message."""
    release = threading.Event()
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            yield [channel.stream_unary(method).future(iter(release.wait, True)) for _ in range(count)]
        finally:
            release.set()


def start_http_request(url, path, content_length, first_bytes=b""):
    """Return a socket that has sent the headers of a POST, and `first_bytes` of its body."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", get_port(url)))
    headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
    connection.sendall(headers.encode())
    connection.sendall(first_bytes)
    return connection


class ThrottlingProxy:
    """Forwards one connection to `address`. Responses pause after `max_response_bytes` until `resume` is set.

    Requests are forwarded up to `max_request_bytes`. `delay_seconds` follows each 64 KiB of a response.
    """

    def __init__(self, address, *, max_request_bytes=None, max_response_bytes=None, delay_seconds=0):
        self.paused, self.resume = threading.Event(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._server = socket.socket()
        self._server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self._server.connect(("127.0.0.1", get_port(address)))
        self._sockets = [self._listener, self._server]
        arguments = (max_request_bytes, max_response_bytes, delay_seconds)
        threading.Thread(target=self._accept_client, args=arguments, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()
        self.resume.set()

    def _accept_client(self, max_request_bytes, max_response_bytes, delay_seconds):
        with suppress(OSError):
            client, _ = self._listener.accept()
            self._sockets.append(client)
            arguments = (client, self._server, max_request_bytes, 0)
            threading.Thread(target=self._forward_bytes, args=arguments, daemon=True).start()
            self._forward_bytes(self._server, client, max_response_bytes, delay_seconds)
            client.shutdown(socket.SHUT_WR)

    def _forward_bytes(self, source, destination, max_bytes, delay_seconds):
        byte_count = 0
        with suppress(OSError):
            while data := source.recv(65536):
                destination.sendall(data)
                byte_count += len(data)
                if max_bytes is not None and byte_count >= max_bytes:
                    self.paused.set()
                    self.resume.wait()
                time.sleep(delay_seconds * len(data) / 65536)
