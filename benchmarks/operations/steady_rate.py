"""Sends calls to a loopback server at a fixed rate, whether or not it keeps up.

A Python gRPC client spends as much on a call as the server does, so it cannot overload one. This writes
the HTTP/2 frames itself. It decodes no headers: a call counts as successful if a message came back in time.
"""

import select
import socket
import struct
import time
from dataclasses import dataclass, field

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
LARGE_WINDOW = 2**31 - 2**17


@dataclass
class Outcome:
    """`per_second` counts the responses that arrived while calls were being sent. `refused` is in seconds."""

    sent: int = 0
    per_second: float = 0
    refused: list[float] = field(default_factory=list)


def encode_frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def encode_headers(path: str, timeout_seconds: float) -> bytes:
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": path,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "grpc-timeout": f"{timeout_seconds * 1000:.0f}m",
    }
    return "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items()).encode()


def send_at_rate(
    rate: float,
    port: int,
    rpc: str,
    request: bytes,
    *,
    seconds: float,
    deadline: float,
    max_open_calls: int = 10**6,
) -> Outcome:
    """`request` must fit one frame of 16 KiB. `max_open_calls` makes the load closed-loop."""
    headers = encode_headers(f"/whyserve.v1.ExplainerService/{rpc}", deadline)
    message = struct.pack(">BI", 0, len(request)) + request
    outgoing = bytearray(PREFACE + encode_frame(SETTINGS, 0, 0, struct.pack(">HI", 4, LARGE_WINDOW)))
    outgoing += encode_frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", LARGE_WINDOW))
    incoming, outcome, window = bytearray(), Outcome(), 65_535
    open_since: dict[int, float] = {}
    with_message: set[int] = set()

    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        start_time = time.monotonic()
        while (now := time.monotonic()) < start_time + seconds + (deadline if open_since else 0):
            due = rate * (now - start_time) if now < start_time + seconds else 0
            while outcome.sent < due and len(open_since) < max_open_calls and window >= len(message):
                stream = 2 * outcome.sent + 1
                outgoing += encode_frame(HEADERS, END_HEADERS, stream, headers) + encode_frame(
                    DATA, END_STREAM, stream, message
                )
                open_since[stream], outcome.sent, window = now, outcome.sent + 1, window - len(message)
            readable, writable, _ = select.select([connection], [connection] if outgoing else [], [], 0.002)
            if writable:
                del outgoing[: connection.send(outgoing)]
            if readable:
                incoming += connection.recv(1 << 20)
            while len(incoming) >= 9 and len(incoming) >= (end := 9 + int.from_bytes(incoming[:3])):
                kind, flags, stream = struct.unpack_from(">BBI", incoming, 3)
                if kind == DATA and end > 9:
                    with_message.add(stream)
                elif kind == WINDOW_UPDATE and not stream:
                    window += int.from_bytes(incoming[9:end])
                elif kind in (SETTINGS, PING) and not flags & ACK:
                    outgoing += encode_frame(kind, ACK, 0, incoming[9:end] if kind == PING else b"")
                elif stream in open_since and (kind == RESET or (kind == HEADERS and flags & END_STREAM)):
                    elapsed_seconds = (now := time.monotonic()) - open_since.pop(stream)
                    if stream not in with_message:
                        outcome.refused.append(elapsed_seconds)
                    elif elapsed_seconds < deadline and now < start_time + seconds:
                        outcome.per_second += 1 / seconds
                del incoming[:end]
    return outcome
