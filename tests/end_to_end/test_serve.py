"""The `serve` command as a process."""

import os
import signal
import socket
from contextlib import suppress

import grpc
import pytest
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc
from typer.testing import CliRunner

import whyserve
from tests.support.servers import build_environment, find_free_port, run_server, wait_until
from tests.support.tiny_model import is_prediction_of
from whyserve.v1 import text_pb2
from whyserve_server.commands.serve import serve

pytestmark = pytest.mark.slow

TEXT = "a good film"


def test_it_is_ready_counts_calls_and_drains(tiny_root):
    health_port = find_free_port()
    with run_server(tiny_root, health_port=health_port, drain_seconds=60) as server:
        assert server.address.startswith("127.0.0.1:")
        assert [line["model"] for line in server.find_log_records("model loaded")] == ["tiny"]
        with grpc.insecure_channel(f"127.0.0.1:{health_port}") as probe:
            reply = health_pb2_grpc.HealthStub(probe).Check(health_pb2.HealthCheckRequest())
            assert reply.status == reply.SERVING
        with whyserve.Client(server.address) as client:
            for _ in range(3):
                assert is_prediction_of(2, TEXT, client.explain_text("tiny", TEXT))
        assert server.get_metric("whyserve_calls_total", rpc="ExplainText", model="tiny", code="OK") == 3
        assert server.get_metric("whyserve_call_seconds_bucket", le="+Inf") == 3
        assert server.get_metric("whyserve_stage_seconds_count") >= 3
        assert 'le="0.0001"' in server.fetch_metrics()

        def iter_delayed_request():
            wait_until(lambda: server.get_metric("whyserve_calls_in_flight"))
            server.process.terminate()
            wait_until(lambda: server.find_log_records("worker draining"))
            yield text_pb2.ExplainTextRequest(model={"name": "tiny"}, text=TEXT).SerializeToString()

        with grpc.insecure_channel(server.address) as channel:
            response = channel.stream_unary("/whyserve.v1.ExplainerService/ExplainText")(
                iter_delayed_request()
            )
        assert is_prediction_of(2, TEXT, text_pb2.ExplainTextResponse.FromString(response))
        assert server.process.wait(60) == 0
        assert all(line.startswith('{"time"') for line in server.log.read_text().splitlines())


def test_a_dead_worker_is_replaced_and_none_outlives_the_supervisor(tiny_root):
    def explain_text():
        with whyserve.Client(server.address) as client:
            assert is_prediction_of(2, TEXT, client.explain_text("tiny", TEXT))

    def is_port_closed():
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return False
        return True

    port = find_free_port()
    with run_server(tiny_root, workers=2, port=port) as server:
        for _ in range(20):
            explain_text()
        os.kill(server.get_worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: server.find_log_records("worker died"))
        for _ in range(20):
            explain_text()
        wait_until(lambda: server.get_metric("whyserve_workers_ready") == 2, 300)
        assert server.get_metric("whyserve_calls_total") == 40
        assert server.get_metric("whyserve_worker_restarts_total") == 1
        server.process.kill()
        wait_until(is_port_closed)


def get_startup_error(*options, **settings):
    """Run the command in this process: validation fails before any worker is started."""
    (app := typer.Typer()).command()(serve)
    variables = dict.fromkeys(os.environ) | build_environment(**settings)
    result = CliRunner().invoke(app, list(map(str, options)), env=variables, catch_exceptions=False)
    assert result.exit_code == 2
    return result.stderr


def test_bad_settings_are_named(tiny_root, tmp_path):
    assert "--models or WHYSERVE_MODELS" in get_startup_error()
    assert "WHYSERVE_MAX_STREAMS" in get_startup_error("--models", tiny_root, max_streams=0)
    assert "No such file" in get_startup_error(models=tmp_path / "absent")
    assert "looks like one model" in get_startup_error("--models", tiny_root / "tiny")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "in use" in get_startup_error(
            "--models", tiny_root, "--workers", 2, "--port", taken.getsockname()[1]
        )
