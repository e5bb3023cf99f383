"""GCS requests to a loopback server that never responds."""

import socket
import threading
from contextlib import suppress

import pytest

from whyserve_server.runtime.filesystems import open_url


@pytest.fixture
def stalled_store(monkeypatch):
    """Yields (file system, accepted connections)."""
    # Even with anonymous credentials, gcsfs's telemetry may query the metadata server.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    pytest.importorskip("gcsfs")
    connections = []

    def accept_connections():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        yield open_url("gs://bucket/models", options, timeout_seconds=1)[0], connections
        listener.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()


@pytest.mark.slow
def test_a_stalled_request_fails_after_three_attempts(stalled_store):
    filesystem, connections = stalled_store
    with pytest.raises(TimeoutError):
        filesystem.ls("bucket")
    assert len(connections) == 3
