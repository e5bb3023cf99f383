"""Starts TF-Serving for a test or a benchmark.

That is the double, unless WHYSERVE_TEST_TF_SERVING holds the command of a real `tensorflow_model_server`.
"""

import itertools
import json
import os
import shlex
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import whyserve
from tests.support.servers import (
    PROJECT,
    STARTUP_TIMEOUT_SECONDS,
    find_free_port,
    run_process,
    serve_in_process,
    wait_until,
)

REAL_COMMAND = shlex.split(os.environ.get("WHYSERVE_TEST_TF_SERVING", ""))


class TfServing:
    """`double` is set when it runs in this process, and `process` when it does not."""

    def __init__(self, root, directory, port):
        self.root, self.port, self.address = Path(root), port, f"127.0.0.1:{port}"
        self.config_file = directory / "models.config"
        self.double = self.process = None

    def write_config(self, **models):
        """Each value is more text for that model's `config {}`. Default: every model's newest version."""
        models = models or {path.name: "" for path in self.root.iterdir() if path.is_dir()}
        entries = [
            f'config {{ name: "{name}" base_path: "{self.root.resolve() / name}" '
            f'model_platform: "tensorflow" {config_text} }}'
            for name, config_text in models.items()
        ]
        temporary_file = self.config_file.with_suffix(".draft")
        temporary_file.write_text(f"model_config_list {{ {' '.join(entries)} }}")
        temporary_file.replace(self.config_file)
        if self.double:
            self.double.poll_models()

    def is_listening(self):
        assert self.process.poll() is None, self.config_file.with_name("log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


@contextmanager
def start_tf_serving(
    root, models=None, *, process=False, port=None, batching=None, tensor_content=False, tls=None
):
    """Serves the model root. `batching` is the text of a batching parameters file, and `tls` an SSLConfig."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tf-serving-")))
        serving = TfServing(root, directory, port or find_free_port())
        serving.write_config(**models or {})
        flags = [
            f"--port={serving.port}",
            f"--model_config_file={serving.config_file}",
            "--model_config_file_poll_wait_seconds=1",
            "--allow_version_labels_for_unavailable_models",
        ]
        if batching is not None:
            (directory / "batching").write_text(batching)
            flags += ["--enable_batching", f"--batching_parameters_file={directory / 'batching'}"]
        if tensor_content:
            flags.append("--enable_serialization_as_tensor_content")
        if tls:
            (directory / "ssl").write_text(
                "\n".join(f"{key}: {json.dumps(value)}" for key, value in tls.items())
            )
            flags.append(f"--ssl_config_file={directory / 'ssl'}")
        if REAL_COMMAND or process:
            command = REAL_COMMAND or [sys.executable, "-m", "tests.support.tf_serving_double"]
            serving.process = stack.enter_context(
                run_process([*command, *flags], directory / "log", cwd=PROJECT)
            )
            wait_until(serving.is_listening, STARTUP_TIMEOUT_SECONDS)
        else:
            from tests.support.tf_serving_double import Double

            serving.double = Double(flags)
            stack.callback(serving.double.stop_server)
        yield serving


@contextmanager
def start_load_balancer(*ports):
    """Yields an address that hands each connection to the next of these ports, like a Kubernetes Service."""
    listener = socket.create_server(("127.0.0.1", 0))

    def forward_bytes(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def proxy_connection(caller, port):
        with caller, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as replica:
            for end in (caller, replica):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=forward_bytes, args=(replica, caller), daemon=True).start()
            forward_bytes(caller, replica)

    def accept_connections():
        with suppress(OSError):
            for port in itertools.cycle(ports):
                threading.Thread(
                    target=proxy_connection, args=(listener.accept()[0], port), daemon=True
                ).start()

    threading.Thread(target=accept_connections, daemon=True).start()
    with listener:
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def connect_client(root, address, **settings):
    """A client of a whyserve that uses the TF-Serving at `address`."""
    with (
        serve_in_process(root, tf_serving=address, poll_seconds=0.05, **settings) as server,
        whyserve.Client(server.address) as client,
    ):
        yield client
