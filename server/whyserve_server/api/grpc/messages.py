"""Receives and sends gRPC messages under the limits of a `TransferPool`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
import psutil
from grpc._server import _send_response

from whyserve_server.api.call import Call
from whyserve_server.api.transfers import POLL_SECONDS, TransferPools, has_unacknowledged_data

SMALL_RESPONSE_BYTES = 16384  # Not tracked: comparable to the state that gRPC keeps for any open call.
_MIN_UNARY_BYTES_PER_SECOND = 100_000  # gRPC does not report how much of a message it has sent.


class MessageStream:
    """The messages of one call.

    gRPC's public API can neither interrupt a read with a status, nor delay a unary call's status. This class
    is the only user of its private API. tests/server/api/test_transfers.py covers both uses.
    """

    __slots__ = ("_context", "_messages", "_pools", "_state", "_timeout_seconds")

    def __init__(
        self, messages: Iterator[bytes], context: grpc.ServicerContext, pools: TransferPools
    ) -> None:
        self._messages, self._context, self._pools = messages, context, pools
        self._state: Any = context._state  # type: ignore[attr-defined]
        self._timeout_seconds: float | None = None

    def receive_message(self, call: Call, is_streaming: bool) -> bytes | None:
        """Return the next message, or None at the end of the stream. Raises if the pool aborts the read."""
        pool, message = self._pools.grpc_requests, None
        transfer = pool.add_transfer(call, self._interrupt_read, 0, self._timeout_seconds)
        try:
            with self._state.condition:  # Released while the read waits, so no interrupt is missed.
                if not transfer.error:
                    message = next(self._messages, None)
        finally:
            pool.remove_transfer(transfer)
        if transfer.error:
            raise transfer.error
        if is_streaming:  # The remaining time carries over, so that a stream of tiny messages also times out.
            pool.record_progress(transfer, len(message or b""))
            self._timeout_seconds = transfer.deadline - transfer.progress_time
        return message

    def track_response(self, call: Call, size: int) -> None:
        """Cancel the call if the client does not read its only response, which has `size` bytes."""
        if size > SMALL_RESPONSE_BYTES:
            pool = self._pools.responses
            timeout_seconds = pool.timeout_seconds + size / _MIN_UNARY_BYTES_PER_SECOND
            # Until the call ends, gRPC holds both the `bytes` object and its own copy.
            transfer = pool.add_transfer(call, self._context.cancel, 2 * size, timeout_seconds)
            call.add_done_callback(lambda: pool.remove_transfer(transfer))

    @contextmanager
    def limit_send_time(self, call: Call) -> Iterator[None]:
        """Cancel the call if sending one streamed message, in this block, times out."""
        pool = self._pools.responses
        transfer = pool.add_transfer(call, self._context.cancel)
        try:
            yield
        finally:
            pool.remove_transfer(transfer)

    def wait_for_delivery(self, call: Call, deadline: float) -> None:
        """Wait until the client has acknowledged the messages sent so far, at most until `deadline`.

        A stopping server closes the connection after the last call's status, and the kernel then discards
        unsent data.
        """
        peer_port = self._context.peer().rpartition(":")[2]
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and str(connection.raddr.port) == peer_port:
                while (
                    has_unacknowledged_data(connection.fd)
                    and call.is_active()
                    and time.monotonic() < deadline
                ):
                    time.sleep(POLL_SECONDS)

    def send_and_finish(self, call: Call, response: bytes, deadline: float) -> NoReturn:
        """Send a unary response, and its status only after `wait_for_delivery`. gRPC sends both at once."""
        _send_response(self._context._rpc_event, self._state, response)  # type: ignore[attr-defined]
        self.wait_for_delivery(call, deadline)
        try:
            self._context.abort(grpc.StatusCode.UNKNOWN, "")  # The only way to end without another message.
        finally:
            self._context.set_code(grpc.StatusCode.OK)

    def _interrupt_read(self) -> None:
        with self._state.condition:
            self._state.request = b""
            self._state.condition.notify_all()
