"""Real server processes on free loopback ports."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

PROJECT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("WHYSERVE_SHARED", PROJECT.parent / "shared"))
STARTUP_TIMEOUT_SECONDS = 300


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout=60, interval=0.05):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met after {timeout} s"
        time.sleep(interval)
    return value


def link_models(root, *models):
    """Link only these model directories into `root`, so that a server on it starts sooner."""
    root.mkdir(parents=True, exist_ok=True)
    for model in models:
        (root / model.name).symlink_to(model.resolve())
    return root


def build_environment(**settings):
    """Return this process's environment, with exactly `settings` as WHYSERVE_* variables."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WHYSERVE_")}
    return inherited | {
        f"WHYSERVE_{name.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
        for name, value in settings.items()
    }


@contextmanager
def run_process(command, log, **options):
    """Yield a process, and terminate its process group on exit."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class ServerProcess:
    """`address` is for gRPC, `url` for any HTTP port, `process` is the supervisor, and `log` its output."""

    def __init__(self, process, log):
        self.process = process
        self.log = log
        ready = wait_until(self._find_ready_record, STARTUP_TIMEOUT_SECONDS)
        self.address = ready["address"]
        self.url = ready.get("http")
        self.metrics_url = ready["metrics"]

    def _find_ready_record(self):
        assert self.process.poll() is None, f"the server ended:\n{self.log.read_text()}"
        return next(iter(self.find_log_records("ready")), None)

    def find_log_records(self, message):
        lines = self.log.read_text().splitlines()
        records = [json.loads(line) for line in lines if line.startswith('{"time"') and line.endswith("}")]
        return [record for record in records if record["message"] == message]

    def get_worker_pids(self):
        dead = {record["worker"] for record in self.find_log_records("worker died")}
        return [
            record["worker"]
            for record in self.find_log_records("worker ready")
            if record["worker"] not in dead
        ]

    def fetch_metrics(self):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.metrics_url) as page:
            return page.read().decode()

    def get_metric(self, name, **labels):
        """Return the sum of the samples with this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.fetch_metrics())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextmanager
def run_server(models, *, prefix=(), **settings):
    """Runs `whyserve serve` on the root `models`, and yields once it is ready. Keywords are settings."""
    with tempfile.TemporaryDirectory(prefix="whyserve-test-") as directory:
        log = Path(directory, "server.log")
        defaults = {"port": 0, "metrics_port": 0, "state": Path(directory, "state"), "drain_seconds": 2}
        defaults["naming_model"] = os.devnull  # Ignore the developer's own.
        variables = build_environment(models=models, **(defaults | settings))
        command = [*prefix, sys.executable, "-m", "whyserve_server.commands.serve"]
        with run_process(command, log, env=variables) as process:
            yield ServerProcess(process, log)


@contextmanager
def serve_in_process(models, **settings):
    """The same server with no process to start and no /metrics. Yields its `address`, `url` and `app`."""
    from whyserve_server.api.app import App
    from whyserve_server.api.transports import Transports
    from whyserve_server.runtime.settings import Settings

    with tempfile.TemporaryDirectory(prefix="whyserve-test-") as state:
        app = App(Settings(models=str(models), **({"port": 0, "state": state} | settings)))
        server = Transports(app)
        try:
            server.start()
            yield SimpleNamespace(address=server.address, url=server.url, app=app, server=server)
        finally:
            server.stop(0)


def send_http_request(url, path, body=None, headers=None, *, method=None, tls=None):
    """Send one unmodified request: a POST if there is a body. A dict or a list is sent as JSON."""
    scheme, _, address = url.partition("://")
    secure = partial(http.client.HTTPSConnection, context=tls)
    if isinstance(body, dict | list):
        body = json.dumps(body)
    with closing(
        (secure if scheme == "https" else http.client.HTTPConnection)(address, timeout=120)
    ) as connection:
        encoded = body.encode() if isinstance(body, str) else body
        connection.request(method or ("GET" if body is None else "POST"), path, encoded, headers or {})
        response = connection.getresponse()
        content = response.read()
    return SimpleNamespace(
        status=response.status,
        headers=response.headers,
        reason=response.headers["X-Whyserve-Reason"],
        content=content,
        json=lambda: json.loads(content),
    )
