"""The clients' text calls, errors and deadlines, and the `text` command."""

import asyncio
import inspect
import json
import socket
import subprocess
import sys

import pytest

import whyserve
from tests.support.servers import serve_in_process
from tests.support.tiny_model import is_prediction_of
from whyserve.cli import main
from whyserve.reports.text import TextView, render_text_page

HOSTILE = "a good <script>alert(1)</script> [red]film\x1b[2J 👍🏽 fun"


@pytest.fixture(scope="module")
def address(tiny_root):
    with serve_in_process(tiny_root) as server:
        yield server.address


@pytest.fixture(scope="module")
def client(address):
    with whyserve.Client(address) as connected:
        yield connected


def test_both_clients_give_the_same_response(client, address):
    async def explain_async():
        async with whyserve.AsyncClient(address) as other:
            return await other.explain_text("tiny", "a good film", version=1, target="maybe", ratio="zero")

    response = client.explain_text("tiny", "a good film", version=1, target=2, ratio="zero")
    assert is_prediction_of(1, "a good film", response) and response.target_class == 2
    assert asyncio.run(explain_async()) == response


def test_both_clients_show_the_same_real_signatures():
    def list_methods(client_type):
        members = inspect.getmembers(client_type, inspect.isfunction)
        return {name: method for name, method in members if not name.startswith("_")}

    blocking, coroutines = list_methods(whyserve.Client), list_methods(whyserve.AsyncClient)
    assert blocking.keys() == coroutines.keys()
    for name, method in blocking.items():
        assert inspect.signature(method) == inspect.signature(coroutines[name])
        assert inspect.iscoroutinefunction(coroutines[name]) and not inspect.iscoroutinefunction(method)
    assert inspect.signature(whyserve.Client.audit).return_annotation is whyserve.Audit
    assert "token" in inspect.signature(whyserve.Client).parameters


def test_blocking_client_works_inside_an_event_loop(client):
    async def list_models():
        return client.list_models()

    assert asyncio.run(list_models()) == client.list_models() != []


def test_async_client_uploads_once_and_raises_typed_errors(address):
    async def upload_twice():
        async with whyserve.AsyncClient(address) as client:
            first_updates, second_updates = [], []
            dataset = await client.upload_dataset(["good", "bad"], on_progress=first_updates.append)
            assert await client.upload_dataset(["good", "bad"], on_progress=second_updates.append) == dataset
            assert (first_updates[-1].done, second_updates) == (2, [])
            with pytest.raises(whyserve.NotFound):
                await client.audit("absent", dataset)

    asyncio.run(upload_twice())


def test_failures_are_typed_and_carry_their_reason(client):
    with pytest.raises(whyserve.NotFound, match="tiny") as raised:
        client.explain_text("huge", "a film")
    assert raised.value.reason == "UNKNOWN_MODEL"
    for text, options in (
        (" ", {}),
        ("\udc80", {}),
        ("a film", {"method": "shap"}),
        ("a film", {"colour": 1}),
    ):
        with pytest.raises(whyserve.InvalidArgument):
            client.explain_text("tiny", text, **options)


def test_unresponsive_server_times_out_and_unreachable_server_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with whyserve.Client(address, timeout=0.1) as client, pytest.raises(whyserve.DeadlineExceeded):
            client.list_models()
    with whyserve.Client(address) as client, pytest.raises(whyserve.Unavailable, match=address):
        client.list_models()


def test_requests_and_replies_over_4_mib(client):
    results = client.explain_texts("tiny", ["good " + "x" * 90_000] * 60)
    assert sum(result.ByteSize() for result in results) > 4 << 20


def test_the_text_stays_text_in_the_terminal_and_on_the_page(client, address, capsys):
    response = client.explain_text("tiny", HOSTILE)
    assert "".join(segment.text for segment in TextView(HOSTILE, response).iter_segments()) == HOSTILE
    page = render_text_page([TextView(HOSTILE, response)])
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    with pytest.raises(SystemExit):
        main(["text", "tiny", HOSTILE, "--verify", "--server", address])
    out = capsys.readouterr().out
    assert "\x1b" not in out and "[red]film" in out and "Words kept" in out


def test_the_command_prints_json_and_loads_nothing_heavy(address):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "whyserve.cli",
        "text",
        "tiny",
        "a good film",
        "not fun",
    ]
    completed = subprocess.run(
        [*command, "--json", "--server", address], capture_output=True, text=True, check=True
    )
    assert [json.loads(line)["truncated"] for line in completed.stdout.splitlines()] == [False, False]
    loaded = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert "grpc" in loaded and not loaded & {"tensorflow", "numpy", "jinja2", "PIL", "whyserve_server"}
