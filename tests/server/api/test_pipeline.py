"""The request pipeline: status codes, admission, metrics and log lines."""

import errno
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from prometheus_client import generate_latest

import whyserve
from tests.support.servers import serve_in_process, wait_until
from tests.support.tiny_model import is_prediction_of
from whyserve.v1 import compare_pb2, explainer_pb2_grpc, text_pb2
from whyserve_server import errors
from whyserve_server.api.admission import AdmissionController
from whyserve_server.runtime.logs import JsonFormatter
from whyserve_server.usecases.explain_text.service import TextService

Code = grpc.StatusCode
REQUEST = text_pb2.ExplainTextRequest(model={"name": "tiny"}, text="a private film")


@pytest.fixture(scope="module")
def server(tiny_root):
    with serve_in_process(
        tiny_root, max_open_calls=4, max_running_calls=2, max_wait_seconds=30, poll_seconds=0.05
    ) as server:
        server.channel = grpc.insecure_channel(server.address)
        server.explain = explainer_pb2_grpc.ExplainerServiceStub(server.channel).ExplainText
        with server.channel:
            yield server


def get_call_count(server, code, model="tiny", rpc="ExplainText"):
    labels = {"rpc": rpc, "model": model, "code": code}
    return server.app.metrics.registry.get_sample_value("whyserve_calls_total", labels) or 0


def patch_explain_to_raise(monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(TextService, "explain_text", raise_error)


def call_expecting_error(call, request=REQUEST, **options):
    with pytest.raises(grpc.RpcError) as failed:
        call(request, **options)
    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(failed.value).details[0].Unpack(info)
    return failed.value, info


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (errors.InvalidInput, Code.INVALID_ARGUMENT),
        (errors.NotFound, Code.NOT_FOUND),
        (errors.UnusableModel, Code.FAILED_PRECONDITION),
        (errors.Unavailable, Code.UNAVAILABLE),
        (errors.Exhausted, Code.RESOURCE_EXHAUSTED),
        (errors.DeadlineExceeded, Code.DEADLINE_EXCEEDED),
        (errors.Cancelled, Code.CANCELLED),
    ],
)
def test_each_error_has_its_code_and_is_counted(server, monkeypatch, kind, code):
    patch_explain_to_raise(monkeypatch, kind("WHY", "Привет" * 5000))
    before = get_call_count(server, code.name)
    error, info = call_expecting_error(server.explain)
    assert (error.code(), info.reason, info.domain) == (code, "WHY", "whyserve")
    assert error.details().startswith("Привет")
    assert get_call_count(server, code.name) == before + 1


def test_a_full_disk_is_resource_exhausted(server, monkeypatch):
    patch_explain_to_raise(monkeypatch, OSError(errno.ENOSPC, "No space left on device"))
    assert call_expecting_error(server.explain)[0].code() == Code.RESOURCE_EXHAUSTED


def test_exception_message_reaches_neither_caller_nor_log(server, monkeypatch, caplog):
    patch_explain_to_raise(monkeypatch, KeyError(REQUEST.text))
    error, info = call_expecting_error(server.explain, metadata=[("x-request-id", "order-17")])
    line = JsonFormatter().format(caplog.records[-1])
    assert (error.code(), info.metadata["request_id"]) == (Code.INTERNAL, "order-17")
    assert info.reason == "INTERNAL" and "private" not in error.details() + line
    assert '"request_id": "order-17"' in line
    assert "KeyError" in line


def test_unknown_model_name_reaches_no_label_or_log(server, caplog):
    caplog.set_level(logging.INFO)
    error, info = call_expecting_error(
        server.explain, text_pb2.ExplainTextRequest(model={"name": "private"}, text="good")
    )
    assert (error.code(), "Known models: tiny" in error.details()) == (Code.NOT_FOUND, True)
    assert get_call_count(server, "NOT_FOUND", model="") == 1
    line = JsonFormatter().format(caplog.records[-1])
    assert info.metadata["request_id"] in line
    assert "private" not in line


def test_a_successful_call_is_counted_and_not_logged(server, caplog):
    caplog.set_level(logging.INFO)
    before = get_call_count(server, "OK")
    server.explain(REQUEST)
    assert (get_call_count(server, "OK"), caplog.records) == (before + 1, [])


def test_bytes_that_are_no_request_are_an_invalid_argument(server):
    raw = server.channel.unary_unary("/whyserve.v1.ExplainerService/ExplainText")
    assert call_expecting_error(raw, b"\x12\x02\xff\xfe")[0].code() == Code.INVALID_ARGUMENT


def patch_to_block(monkeypatch, name):
    """Block the use case `name` until the returned event is set."""
    release, use_case = threading.Event(), getattr(TextService, name)
    monkeypatch.setattr(TextService, name, lambda *arguments: release.wait(120) and use_case(*arguments))
    return release


def get_gauge(server, name):
    return server.app.metrics.registry.get_sample_value(f"whyserve_{name}")


def test_overload_is_refused_while_health_and_admitted_calls_go_on(server, monkeypatch):
    release = patch_to_block(monkeypatch, "explain_text")
    admitted = [server.explain.future(REQUEST) for _ in range(4)]
    wait_until(lambda: get_gauge(server, "calls_waiting") == 2)
    error, info = call_expecting_error(server.explain)
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    release.set()
    assert (error.code(), info.reason) == (Code.RESOURCE_EXHAUSTED, "OVERLOADED")
    assert health.status == health.SERVING
    assert all(is_prediction_of(2, REQUEST.text, call.result()) for call in admitted)


def test_slow_calls_and_silent_clients_hold_up_no_other_kind(server, monkeypatch):
    release = patch_to_block(monkeypatch, "explain_batch")
    batch = explainer_pb2_grpc.ExplainerServiceStub(server.channel).BatchExplainText
    silent = server.channel.stream_unary("/whyserve.v1.ExplainerService/ExplainText")
    request = text_pb2.BatchExplainTextRequest(model=REQUEST.model, texts=[REQUEST.text])
    stuck = [batch.future(request), batch.future(request), silent.future(iter(release.wait, True))]
    wait_until(lambda: get_gauge(server, "calls_in_flight") == 3)
    try:
        assert server.explain(REQUEST, timeout=30).explained
    finally:
        release.set()
    assert [call.code() for call in stuck] == [Code.OK, Code.OK, Code.INVALID_ARGUMENT]
    wait_until(lambda: get_gauge(server, "calls_in_flight") == 0)


def test_unknown_model_name_in_a_comparison_reaches_no_label(server):
    request = compare_pb2.CompareVersionsRequest(before={"name": "tiny"}, after={"name": "private"})
    call = explainer_pb2_grpc.ExplainerServiceStub(server.channel).CompareVersions(request)
    assert call.exception().code() == Code.NOT_FOUND
    assert b"private" not in generate_latest(server.app.metrics.registry)


def acquire_slot(admission, size=0, seconds=None):
    return admission.acquire_slot("kind", size, seconds and time.monotonic() + seconds)


def test_a_call_that_would_wait_too_long_or_hold_too_much_is_refused_at_once():
    admission = AdmissionController(10, 1, max_wait_seconds=600, max_waiting_bytes=100)
    for _ in range(50):
        admission.release_slot(acquire_slot(admission), 100)
    queue = acquire_slot(admission)
    with ThreadPoolExecutor(1) as pool:
        waiting_call = pool.submit(acquire_slot, admission, 60)
        wait_until(lambda: admission.waiting_count)
        started = time.monotonic()
        for call in ({"seconds": 250}, {"size": 60}):
            with pytest.raises(errors.Exhausted):
                acquire_slot(admission, **call)
        assert time.monotonic() - started < 30
        admission.release_slot(queue, 100)
        admission.release_slot(waiting_call.result(), 100)
    assert (admission.open_count, admission.waiting_count, queue.running_count) == (0, 0, 0)


def test_more_calls_run_at_once_only_while_they_are_small_and_quick():
    admission = AdmissionController(10, 1, short_slots=3)
    admission.release_slot(acquire_slot(admission, 100), 0.001)
    queue = acquire_slot(admission, 100)
    with pytest.raises(errors.Exhausted):
        acquire_slot(admission, 100_000)
    assert [acquire_slot(admission, 100).running_count for _ in range(2)] == [2, 3]
    with pytest.raises(errors.Exhausted):
        acquire_slot(admission, 100)
    admission.release_slot(queue, 1.0)
    with pytest.raises(errors.Exhausted):
        acquire_slot(admission, 100)


def test_waiting_call_times_out():
    admission = AdmissionController(10, 1, max_wait_seconds=600)
    queue = acquire_slot(admission)
    with pytest.raises(errors.Exhausted):
        acquire_slot(admission, seconds=0.05)
    assert (admission.open_count, admission.waiting_count, len(queue.waiters)) == (1, 0, 0)


def test_an_expired_deadline_stops_the_work(server, monkeypatch):
    from whyserve_server.classifier.model import Classifier

    passes, predict = [], Classifier.predict

    def predict_slowly(model, inputs):
        passes.append(None)
        time.sleep(0.3)
        return predict(model, inputs)

    monkeypatch.setattr(Classifier, "predict", predict_slowly)
    with whyserve.Client(server.address) as client, pytest.raises(whyserve.DeadlineExceeded):
        client.explain_texts(
            "tiny", [f"not a good film {n}" for n in range(50)], method="deletion", timeout=0.2
        )
    wait_until(lambda: get_call_count(server, "DEADLINE_EXCEEDED", rpc="BatchExplainText"))
    assert len(passes) <= 2


def test_messages_over_4_mib_work(server):
    texts = [f"{'good ' * 15}{'x' * 50_000}"] * 100
    with whyserve.Client(server.address) as client:
        results = client.explain_texts("tiny", texts)
    assert sum(result.ByteSize() for result in results) > 4 * 2**20
    assert all(result.explanation.explained for result in results)
