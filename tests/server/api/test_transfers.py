"""Stalled requests, slow readers and backlogs leave predictions and health checks unaffected."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import tiny_model
from tests.support.servers import send_http_request, serve_in_process, wait_until
from tests.support.slow_clients import PREDICT_RPC, ThrottlingProxy, open_silent_calls, start_http_request
from tests.support.tf_serving_callers import build_request
from whyserve.errors import from_rpc_error
from whyserve.v1 import explainer_pb2_grpc, text_pb2
from whyserve_server.api import transfers
from whyserve_server.api.admission import AdmissionController
from whyserve_server.api.http.tf_serving import _Handlers
from whyserve_server.errors import Exhausted
from whyserve_server.runtime.settings import MIB, Settings
from whyserve_server.usecases.explain_text.service import TextService
from whyserve_server.usecases.predict.service import PredictService

IDS = [[2] * tiny_model.LENGTH]
PREDICT_PATH, BODY = "/v1/models/tiny:predict", json.dumps({"instances": IDS}).encode()
REQUEST = build_request("tiny", {"ids": IDS}).SerializeToString()
EXPLAINER = "/whyserve.v1.ExplainerService"
HEALTH_CHECK, HEALTH_WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
LARGE_RESPONSE = bytes(12 * MIB)


@pytest.fixture(scope="module")
def server(tiny_root):
    limits = {"max_open_calls": 8, "max_wait_seconds": 600, "transfer_timeout_seconds": 600}
    with serve_in_process(tiny_root, http_port=0, **limits) as server:
        yield server


def assert_serving(server):
    with grpc.insecure_channel(server.address) as channel:
        assert channel.unary_unary(PREDICT_RPC)(REQUEST, timeout=30)
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert response.status == response.SERVING
    assert send_http_request(server.url, PREDICT_PATH, BODY + b" " * 100_000).status == 200
    assert send_http_request(server.url, "/v1/models/tiny").status == 200


def list_pools(server):
    monitor = server.app.transfers
    return [
        pool
        for pools in (monitor.predictions, monitor.health, monitor.others)
        for pool in (pools.grpc_requests, pools.http_requests, pools.responses)
    ]


def set_transfer_timeout(server, monkeypatch, seconds):
    for pool in list_pools(server):
        monkeypatch.setattr(pool, "timeout_seconds", seconds)


def count_transfers(server):
    return sum(len(pool.list_transfers()) for pool in list_pools(server))


def get_reason(call):
    return from_rpc_error(call.exception(60), "").reason


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@pytest.mark.parametrize("method", [PREDICT_RPC, f"{EXPLAINER}/ExplainText", HEALTH_CHECK, HEALTH_WATCH])
def test_silent_grpc_calls_are_evicted_and_block_nothing(server, method):
    with open_silent_calls(server.address, method, transfers.MAX_GRPC_REQUESTS + 20) as calls:
        wait_until(lambda: sum(call.done() for call in calls) >= 20)
        assert_serving(server)
        assert {get_reason(call) for call in calls if call.done()} == {"OVERLOADED"}
    wait_until(lambda: not count_transfers(server))


def test_stalled_http_bodies_block_nothing(server):
    with ExitStack() as connections:
        for _ in range(150):
            connections.enter_context(start_http_request(server.url, PREDICT_PATH, 10**6, b"{"))
        wait_until(lambda: count_transfers(server) == 150)
        assert_serving(server)
    wait_until(lambda: not count_transfers(server))


@pytest.mark.parametrize(
    "method", [PREDICT_RPC, f"{EXPLAINER}/UploadDataset", f"{EXPLAINER}/PruneModel", HEALTH_CHECK]
)
def test_a_silent_grpc_call_times_out(server, monkeypatch, method):
    set_transfer_timeout(server, monkeypatch, 0.05)
    with open_silent_calls(server.address, method, 1) as (call,):
        assert (get_reason(call), call.code()) == ("REQUEST_TIMEOUT", grpc.StatusCode.DEADLINE_EXCEEDED)
        assert "`transfer_timeout_seconds` (0.05)" in call.details()
    assert server.app.streams.open_count == 0


def test_a_trickling_http_body_times_out(server, monkeypatch):
    set_transfer_timeout(server, monkeypatch, 0.3)
    with start_http_request(server.url, PREDICT_PATH, 10**6) as connection:
        wait_until(lambda: count_transfers(server), interval=0.001)
        wait_until(lambda: connection.send(b" ") and not count_transfers(server))
        response = read_response(connection)
        assert (response.status, response.headers["X-Whyserve-Reason"]) == (408, "REQUEST_TIMEOUT")


def test_a_slow_http_upload_outlasts_the_call_deadline(server, monkeypatch):
    now = time.monotonic
    with start_http_request(server.url, PREDICT_PATH, len(BODY), BODY[:5]) as connection:
        wait_until(lambda: count_transfers(server))
        monkeypatch.setattr("whyserve_server.api.http.call.monotonic", lambda: now() + 100)
        monkeypatch.setattr("whyserve_server.api.pipeline.monotonic", lambda: now() + 100)
        connection.sendall(BODY[5:])
        assert read_response(connection).status == 200


def test_queued_explanations_use_no_capacity_of_predictions(server, monkeypatch):
    release, explain = threading.Event(), TextService.explain_text
    monkeypatch.setattr(
        TextService, "explain_text", lambda *arguments: release.wait(60) and explain(*arguments)
    )
    request = text_pb2.ExplainTextRequest(model={"name": "tiny"}, text="good")
    with grpc.insecure_channel(server.address) as channel:
        calls = [
            explainer_pb2_grpc.ExplainerServiceStub(channel).ExplainText.future(request) for _ in range(9)
        ]
        try:
            assert get_reason(wait_until(lambda: [call for call in calls if call.done()])[0]) == "OVERLOADED"
            assert_serving(server)
        finally:
            release.set()
        assert sum(call.code() == grpc.StatusCode.OK for call in calls) == 8


def test_one_models_backlog_leaves_capacity_for_another():
    admission = AdmissionController(2, 1, max_wait_seconds=600, max_waiting_bytes=10**6, reserved_count=4)
    queues = [admission.acquire_slot("busy", 10**6, None)]
    with ThreadPoolExecutor() as pool:
        waiting_calls = [pool.submit(admission.acquire_slot, "busy", 10**6, None)]
        wait_until(lambda: admission.waiting_count)
        with pytest.raises(Exhausted):
            admission.acquire_slot("busy", 10**6, None)
        queues.append(admission.acquire_slot("other", 100, None))
        waiting_calls.append(pool.submit(admission.acquire_slot, "other", 100, None))
        wait_until(lambda: admission.waiting_count == 2)
        for queue, call in zip(queues, waiting_calls, strict=True):
            admission.release_slot(queue, 0)
            admission.release_slot(call.result(), 0)
    assert admission.open_count == 0


@pytest.fixture
def large_responses(monkeypatch):
    """Request this before starting a server, whose routes bind their handlers."""
    monkeypatch.setattr(PredictService, "handle_predict", lambda *_: LARGE_RESPONSE)
    monkeypatch.setattr(_Handlers, "handle_predict", lambda *_: LARGE_RESPONSE)


def open_unlimited_channel(address):
    return grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])


def test_unread_responses_are_aborted(tiny_root, large_responses, monkeypatch):
    monkeypatch.setattr("whyserve_server.api.grpc.messages._MIN_UNARY_BYTES_PER_SECOND", float("inf"))
    with (
        serve_in_process(tiny_root, http_port=0) as server,
        ThrottlingProxy(server.address, max_response_bytes=10_000) as proxy,
        open_unlimited_channel(proxy.address) as channel,
        start_http_request(server.url, PREDICT_PATH, len(BODY), BODY) as connection,
    ):
        call = channel.unary_unary(PREDICT_RPC).future(REQUEST)
        wait_until(lambda: len(server.app.transfers.predictions.responses.list_transfers()) == 2)
        monkeypatch.setattr(transfers, "monotonic", lambda: time.monotonic() + 1000)
        wait_until(lambda: not count_transfers(server))
        proxy.resume.set()
        assert call.code() == grpc.StatusCode.CANCELLED
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            read_response(connection).read()


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_response_being_sent_completes_during_the_drain(tiny_root, large_responses, transport):
    with ExitStack() as stack:
        server = stack.enter_context(serve_in_process(tiny_root, http_port=0))
        pool = stack.enter_context(ThreadPoolExecutor())
        address = server.url if transport == "http" else server.address
        proxy = stack.enter_context(ThrottlingProxy(address, max_response_bytes=10_000, delay_seconds=0.008))
        if transport == "http":
            call = pool.submit(
                lambda: send_http_request(f"http://{proxy.address}", PREDICT_PATH, BODY).content
            )
        else:
            channel = stack.enter_context(closing(open_unlimited_channel(proxy.address)))
            call = channel.unary_unary(PREDICT_RPC).future(REQUEST)
        assert proxy.paused.wait(60)
        stopped = pool.submit(server.server.stop, 120)
        time.sleep(1.2)  # Longer than aiohttp's own shutdown timeout.
        proxy.resume.set()
        assert len(call.result(60)) == len(LARGE_RESPONSE)
        stopped.result(60)


def test_a_grpc_response_produced_during_the_drain_completes(tiny_root, monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        PredictService, "handle_predict", lambda *_: started.set() or (release.wait(60) and LARGE_RESPONSE)
    )
    with (
        serve_in_process(tiny_root) as server,
        ThreadPoolExecutor() as pool,
        ThrottlingProxy(server.address, delay_seconds=0.008) as proxy,
        open_unlimited_channel(proxy.address) as channel,
    ):
        call = channel.unary_unary(PREDICT_RPC).future(REQUEST)
        assert started.wait(60)
        stopped = pool.submit(server.server.stop, 120)
        wait_until(lambda: server.app.transfers.predictions.drain_deadline)
        time.sleep(0.3)  # The server's final GOAWAY follows a ping's round trip.
        release.set()
        assert len(call.result(60)) == len(LARGE_RESPONSE)
        stopped.result(60)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(transfers, "monotonic", lambda: clock.now)
    return clock


def add_transfer(pool, client_id="a"):
    return pool.add_transfer(SimpleNamespace(client_id=client_id), lambda: None)


def test_only_a_transfer_at_the_minimum_rate_outlasts_the_timeout(clock):
    pool = transfers.TransferPool(Settings(models="unused"))
    steady, trickling = add_transfer(pool), add_transfer(pool)
    for clock.now in range(1, 300):
        pool.record_progress(steady, transfers.MIN_BYTES_PER_SECOND)
        pool.record_progress(trickling, 10)
        pool.enforce_limits()
    assert (steady.error, trickling.error.reason) == (None, "REQUEST_TIMEOUT")


def test_eviction_spares_other_clients_and_the_oldest_and_newest_transfer(clock):
    pool = transfers.TransferPool(Settings(models="unused"), max_count=8)
    flood = []
    for clock.now in range(100):
        flood.append(add_transfer(pool))
        if clock.now == 50:
            other = add_transfer(pool, "b")
    assert (other.error, flood[0].error, flood[-1].error, len(pool.list_transfers())) == (None, None, None, 8)


def test_buffered_bytes_are_bounded_by_aborting_stalled_bodies(clock):
    pool = transfers.TransferPool(Settings(models="unused"))
    steady, stalled = add_transfer(pool), []
    for clock.now in range(1, 11):
        pool.record_progress(steady, MIB, is_buffered=True)
        stalled.append(add_transfer(pool))
        pool.record_progress(stalled[-1], 60 * MIB, is_buffered=True)
    assert [bool(transfer.error) for transfer in (steady, *stalled)] == [False] + [True] * 6 + [False] * 4


def test_slow_grpc_requests_are_aborted_only_if_memory_grows(clock, monkeypatch):
    monitor, memory = transfers.TransferMonitor(Settings(models="unused")), SimpleNamespace(rss=0)
    monkeypatch.setattr(
        transfers, "psutil", SimpleNamespace(Process=lambda: SimpleNamespace(memory_info=lambda: memory))
    )
    pool = monitor.predictions.grpc_requests
    slow_requests = [add_transfer(pool) for _ in range(10)]
    for _ in range(5):
        monitor.enforce_limits()
    assert len(pool.list_transfers()) == 10
    memory.rss, new_request = 300 * MIB, add_transfer(pool)
    monitor.enforce_limits()
    assert (sum(not request.error for request in slow_requests), new_request.error) == (4, None)
