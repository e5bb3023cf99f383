"""Sends large responses under the limits of a `TransferPool`, and detects unsent data."""

import asyncio
from contextlib import suppress

from aiohttp import web

from whyserve_server.api.call import Call
from whyserve_server.api.transfers import POLL_SECONDS, TransferPool, has_unacknowledged_data

CHUNK_BYTES = 65536
"""aiohttp buffers this much for any connection, so a response up to this size is sent in one write."""


async def stream_response(
    request: web.BaseRequest, response: web.StreamResponse, body: bytes, call: Call, pool: TransferPool
) -> None:
    """Send `response` with `body`. The connection is reset if the client stops reading."""
    loop = asyncio.get_running_loop()
    response.content_length = len(body)
    if (transport := request.transport) is None:
        return
    transfer = pool.add_transfer(call, lambda: loop.call_soon_threadsafe(transport.abort), len(body))
    try:
        with suppress(ConnectionError):
            await response.prepare(request)
            for offset in range(0, len(body), CHUNK_BYTES):
                await response.write(body[offset : offset + CHUNK_BYTES])
                pool.record_progress(transfer, CHUNK_BYTES)
            # Once the connection is closed, a drain could no longer wait for the buffered data.
            while not response.keep_alive and has_unsent_data(transport):
                await asyncio.sleep(POLL_SECONDS)
    finally:
        pool.remove_transfer(transfer)


def has_unsent_data(transport: asyncio.Transport) -> bool:
    """Whether the client has yet to acknowledge data. The kernel's buffer is lost when a container stops."""
    if transport.is_closing():
        return False
    file_descriptor = transport.get_extra_info("socket").fileno()
    return transport.get_write_buffer_size() > 0 or has_unacknowledged_data(file_descriptor)
