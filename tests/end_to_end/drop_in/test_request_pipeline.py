"""HTTP and TF-Serving's RPCs use the same request pipeline as every other call."""

import gzip
import http.client
import shutil
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.support.servers import (
    find_free_port,
    link_models,
    run_server,
    send_http_request,
    serve_in_process,
    wait_until,
)
from tests.support.tf_serving_callers import (
    EXPLANATIONS,
    build_request,
    capture_rpc_error,
    connect_stubs,
    encode_tiny_texts,
    get_error_reasons,
    parse_explanations,
)
from whyserve_server.api.exposure import check_exposure
from whyserve_server.api.http.origin_validator import OriginValidator
from whyserve_server.errors import InvalidInput, PermissionDenied
from whyserve_server.runtime.settings import Settings

TOKEN = "sixteen-letters-or-more"
IDS = {"ids": encode_tiny_texts("good film")}
BODY = {"instances": IDS["ids"].tolist()}
EXPLAIN, PREDICT = "/v1/models/tiny:explain", "/v1/models/tiny:predict"


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        ({"Host": "localhost:8501"}, None),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, None),
        ({"Host": "LocalHost", "Origin": "http://localhost"}, None),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Host": "evil.example"}, "FOREIGN_HOST"),
        (
            {"Host": "evil.example", "Origin": "http://evil.example", "Sec-Fetch-Site": "same-origin"},
            "FOREIGN_HOST",
        ),
        ({"Host": "127.0.0.1.evil.example"}, "FOREIGN_HOST"),
        ({"Host": "localhost:1@evil.example"}, "FOREIGN_HOST"),
        ({"Origin": "http://evil.example"}, "FOREIGN_ORIGIN"),
        ({"Origin": "null"}, "FOREIGN_ORIGIN"),
        (
            {"Host": "localhost:1", "Origin": "http://localhost:2", "Sec-Fetch-Site": "same-site"},
            "FOREIGN_ORIGIN",
        ),
    ],
)
def test_host_and_origin_are_validated(call, headers, reason):
    for response in (call(EXPLAIN, BODY, headers), call("/v1/models/tiny", None, headers)):
        assert (response.status, response.reason) == (403 if reason else 200, reason)


def test_beyond_loopback_a_foreign_host_passes_only_with_a_credential():
    def is_allowed(host, **settings):
        with suppress(PermissionDenied):
            return (
                OriginValidator(Settings(models=".", host="0.0.0.0", **settings)).validate_headers(
                    {"Host": host}
                )
                is None
            )
        return False

    assert not is_allowed("any.example") and not is_allowed("127.0.0.1.any.example") and not is_allowed("*")
    assert is_allowed("localhost:8603") and is_allowed("192.0.2.7:8603") and is_allowed("[2001:db8::1]")
    assert is_allowed("any.example", access_file="access.toml")
    assert not is_allowed("any.example", access_file="access.toml", http_hosts="whyserve")
    assert is_allowed("a.b.svc", http_hosts="*.svc") and not is_allowed("a.svc.example", http_hosts="*.svc")
    assert is_allowed("whyserve:8603", http_hosts="whyserve") and is_allowed(
        "127.0.0.1", http_hosts="whyserve"
    )


GZIP = {"Content-Encoding": "gzip"}
OVERSIZED_OR_MALFORMED = {
    "deep lists": (b'{"instances": ' + b"[" * 100_000, {}, 400, "BAD_JSON"),
    "deep objects": (b'{"a":' * 100_000, {}, 400, "BAD_JSON"),
    "many lists": (b'{"instances": [' + b"[]," * 1_000_000, {}, 413, "BODY_TOO_LARGE"),
    "long": (bytes(8_000_001), {}, 413, "BODY_TOO_LARGE"),
    "long, in chunks": ([bytes(1_000_000)] * 9, {}, 413, "BODY_TOO_LARGE"),
    "only announced": (b"", {"Content-Length": str(10**12)}, 413, "BODY_TOO_LARGE"),
    "a bomb": (gzip.compress(bytes(20_000_000), 1), GZIP, 413, "BODY_TOO_LARGE"),
    "no gzip": (b"{}", GZIP, 400, "BAD_MESSAGE"),
    "half a gzip": (gzip.compress(b"{}")[:-4], GZIP, 400, "BAD_MESSAGE"),
    "another coding": (b"{}", {"Content-Encoding": "br"}, 400, "BAD_MESSAGE"),
    "no time limit": (b"{}", {"X-Timeout-Seconds": "nan"}, 400, "BAD_OPTION"),
    "never sent": (b"", {"Content-Length": "9", "X-Timeout-Seconds": "0.1"}, 504, "DEADLINE_EXCEEDED"),
    "long, never sent": (
        b"",
        {"Content-Length": "99999", "X-Timeout-Seconds": "0.1"},
        504,
        "DEADLINE_EXCEEDED",
    ),
}


@pytest.mark.parametrize("case", OVERSIZED_OR_MALFORMED)
def test_bad_body_is_rejected_quickly_and_releases_its_slot(drop_in, call, case):
    body, headers, *expected = OVERSIZED_OR_MALFORMED[case]
    start_time = time.monotonic()
    response = call(EXPLAIN, iter(body) if isinstance(body, list) else body, headers)
    assert [response.status, response.reason] == expected and time.monotonic() - start_time < 2
    assert drop_in.app.calls.open_count == drop_in.app.transfers.count_requests() == 0


def test_both_transports_count_in_the_same_series_and_name_no_unknown_model(drop_in, call, stub):
    def get_call_count(rpc, model, code):
        labels = {"rpc": rpc, "model": model, "code": code}
        return drop_in.app.metrics.registry.get_sample_value("whyserve_calls_total", labels) or 0

    series = [("Predict", "tiny", "OK"), ("Explain", "tiny", "OK"), ("Predict", "", "NOT_FOUND")]
    before = [get_call_count(*arguments) for arguments in series]
    stub.Predict(build_request("tiny", IDS))
    capture_rpc_error(stub.Predict, build_request("private", IDS))
    for path in (PREDICT, "/v1/models/private:predict", *[EXPLAIN] * 20):
        call(path, BODY)
    assert [
        get_call_count(*arguments) - previous for arguments, previous in zip(series, before, strict=True)
    ] == [2, 20, 2]


def test_a_request_id_comes_back_and_is_logged(call, caplog):
    caplog.set_level("INFO")
    assert call(PREDICT, b"private", {"X-Request-Id": "order-17"}).headers["X-Request-Id"] == "order-17"
    assert caplog.records[-1].fields["request_id"] == "order-17" and "private" not in caplog.text
    assert len(call(PREDICT, BODY, {"X-Request-Id": "<b>"}).headers["X-Request-Id"]) == 16


def write_access_file(directory, **rights):
    lines = [
        f'[[caller]]\nname = "{name}"\nrights = {permissions}\ntoken = "{TOKEN}-{name}"'
        for name, permissions in rights.items()
    ]
    lines.append('[[caller]]\nname = "auditor"\ncertificate = "auditor"')
    (directory / "access.toml").write_text("\n".join(lines))
    return directory / "access.toml"


@pytest.fixture(scope="module")
def secured(tiny_root, tmp_path_factory):
    file = write_access_file(
        tmp_path_factory.mktemp("access"), none=[], predict=["predict"], explain=["explain"]
    )
    limits = {"max_running_calls": 1}
    with serve_in_process(
        tiny_root, http_port=0, access_file=file, http_hosts="Proxy.example, b", **limits
    ) as server:
        yield server


def make_auth_header(name):
    return {"authorization": f"Bearer {TOKEN}-{name}"} if name else {}


@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        (None, [401, 401, 401, 401]),
        ("wrong", [401, 401, 401, 401]),
        ("none", [200, 403, 403, 403]),
        ("predict", [200, 200, 200, 403]),
        ("explain", [200, 200, 200, 200]),
    ],
)
def test_permissions_are_the_same_on_both_transports(secured, name, statuses):
    calls = [("/v1/models/tiny", None), ("/v1/models/tiny/metadata", None), (PREDICT, BODY), (EXPLAIN, BODY)]
    assert [
        send_http_request(secured.url, *arguments, make_auth_header(name)).status for arguments in calls
    ] == statuses
    with connect_stubs(secured.address) as client:
        for outputs, status in zip(([], [EXPLANATIONS]), statuses[2:], strict=True):
            code = client.Predict.future(
                build_request("tiny", IDS, outputs), metadata=[*make_auth_header(name).items()]
            ).code()
            assert code.name == {200: "OK", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}[status]


def test_non_utf8_token_is_a_wrong_credential(secured):
    assert (
        send_http_request(secured.url, PREDICT, BODY, {"authorization": b"Bearer \xff"}).reason
        == "WRONG_CREDENTIAL"
    )


def test_a_listed_host_is_no_foreign_one(secured):
    assert (
        send_http_request(
            secured.url, PREDICT, BODY, make_auth_header("predict") | {"Host": "proxy.example:443"}
        ).status
        == 200
    )


def test_rejected_caller_gets_no_100_continue(secured):
    with socket.create_connection(("127.0.0.1", int(secured.url.rpartition(":")[2]))) as connection:
        connection.sendall(f"POST {PREDICT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n".encode())
        connection.sendall(b"Expect: 100-continue\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_overload_rejects_explain_and_sheds_the_explanations_of_predict(secured, monkeypatch):
    explain, release, headers = (
        secured.app.texts.explain_batch,
        threading.Event(),
        make_auth_header("explain"),
    )
    two, blocked_calls = {"instances": BODY["instances"] * 2}, []
    with ThreadPoolExecutor(2) as pool, connect_stubs(secured.address) as client:

        def call_predict():
            return client.Predict(build_request("tiny", IDS, [EXPLANATIONS]), metadata=[*headers.items()])

        def explain_after_release(*arguments, **options):
            blocked_calls.append(None)
            release.wait(30)
            return explain(*arguments, **options)

        call_predict(), send_http_request(secured.url, EXPLAIN, two, headers)
        monkeypatch.setattr(secured.app.texts, "explain_batch", explain_after_release)
        held = [pool.submit(call_predict), pool.submit(send_http_request, secured.url, EXPLAIN, two, headers)]
        try:
            wait_until(lambda: len(blocked_calls) == 2, 10)
            monkeypatch.setattr(secured.app.calls, "_available_bytes", 0)  # The queue is full.
            refused = send_http_request(secured.url, EXPLAIN, BODY, headers)
            assert (refused.status, refused.reason) == (429, "OVERLOADED")
            reply = call_predict()
            assert reply.outputs["scores"].float_val and get_error_reasons(parse_explanations(reply)) == [
                "OVERLOADED"
            ]
        finally:
            release.set()
        assert (
            get_error_reasons(parse_explanations(held[0].result())) == [None]
            and held[1].result().status == 200
        )


def create_client_tls(authority, client_files=None):
    context = ssl.create_default_context(cafile=authority)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if client_files:
        context.load_cert_chain(client_files.cert, client_files.key)
    return context


def test_mutual_tls_with_rights_and_renewed_files(pki, tmp_path):
    cert, key = (shutil.copy(file, tmp_path) for file in (pki.server.cert, pki.server.key))
    tls = {
        "tls_cert": cert,
        "tls_key": key,
        "tls_client_ca": pki.ca,
        "access_file": write_access_file(tmp_path),
    }
    with serve_in_process(tmp_path, http_port=0, **tls) as server:

        def get_status(*files):
            return send_http_request(server.url, "/v1/models/none", tls=create_client_tls(*files)).status

        assert (get_status(pki.ca, pki.auditor), get_status(pki.ca, pki.unlisted)) == (404, 401)
        shutil.copy(pki.other_server.cert, cert)
        assert get_status(pki.ca, pki.auditor) == 404  # The old certificate stays until the new key arrives.
        shutil.copy(pki.other_server.key, key)
        assert get_status(pki.other_ca, pki.auditor) == 404
        for client_files in (None, pki.stranger):
            with pytest.raises(OSError):
                get_status(pki.other_ca, client_files)
        with pytest.raises((OSError, http.client.HTTPException)):
            send_http_request(server.url.replace("https", "http"), "/v1/models/none")


def test_ports_must_be_distinct():
    with pytest.raises(InvalidInput, match="must be distinct"):
        check_exposure(Settings(models=".", port=(port := find_free_port()), http_port=port, workers=2))


def send_partial_request(url, body=b'{"instances": ["good film"]}'):
    """Return (a connection with a call in flight, the rest of its body)."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request("POST", EXPLAIN, body[:5], {"Content-Length": str(len(body))})
    time.sleep(0.2)
    return closing(connection), body[5:]


def is_closed(url):
    try:
        return not send_http_request(url, "/v1/models/tiny")
    except OSError:
        return True


def test_an_old_connection_is_closed_and_a_stop_lets_calls_finish(tiny_root):
    with serve_in_process(tiny_root, http_port=0, max_connection_seconds=0.05) as server:
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            for expected in (None, "close"):
                connection.request("GET", "/v1/models/tiny")
                with connection.getresponse() as response:
                    assert response.read() and response.headers["Connection"] == expected
                time.sleep(0.1)
        held, rest = send_partial_request(server.url)
        with held as connection, ThreadPoolExecutor(1) as pool:
            stopped = pool.submit(server.server.stop, 20)
            wait_until(lambda: is_closed(server.url), 10)
            connection.send(rest)
            assert b'"words"' in connection.getresponse().read()
            stopped.result(10)


@pytest.mark.slow
def test_workers_share_the_port_and_drain_on_sigterm(tiny_root, tmp_path):
    root = link_models(tmp_path / "root", tiny_root / "tiny")
    with run_server(root, http_port=0, workers=2, log_level="debug", drain_seconds=20) as server:
        assert {send_http_request(server.url, EXPLAIN, BODY).status for _ in range(40)} == {200}
        assert {line["pid"] for line in server.find_log_records("call")} == set(server.get_worker_pids())
        assert server.get_metric("whyserve_calls_total", rpc="Explain", code="OK") == 40
        held, rest = send_partial_request(server.url)
        with held as connection:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_closed(server.url), 10)
            connection.send(rest)
            assert connection.getresponse().status == 200
        assert server.process.wait(20) == 0
