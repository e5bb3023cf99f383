"""Valid text requests must use bounded memory, and stop at cancellation or the deadline."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import whyserve
from tests.support import tiny_model
from tests.support.graph_models import compute_logits, create_weights, embed_ids, embed_strings, write_model
from tests.support.servers import run_server, serve_in_process, wait_until
from whyserve_server.errors import Cancelled

STRINGS = {"text": (tf.string, [None])}


def compute_many_class_probabilities(ids):
    windows = tf.nn.conv1d(embed_ids(ids), create_weights(2, 8, 32), 1, "VALID")
    return tf.nn.softmax(tf.reduce_max(tf.nn.relu(windows), 1) @ create_weights(32, 10_000))


def read_memory_megabytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_largest_calls_take_little_memory(tmp_path):
    write_model(tmp_path / "free", lambda text: compute_logits(embed_strings(text, size=128)), STRINGS, "")
    write_model(tmp_path / "classes", compute_many_class_probabilities)
    random = np.random.default_rng(0)
    words = [*tiny_model.TOKENS[2:], *(f"w{number}" for number in range(3000))]
    long_texts = [" ".join(random.choice(pool, 50_000))[:99_999] for pool in (words, words[:10], list("abc"))]
    calls = [("free", text, {"verify": True}) for text in long_texts]
    calls += [("classes", "not a very good film", {"method": method}) for method in ("lrp", "deletion")]
    with run_server(tmp_path, workers=1) as server, whyserve.Client(server.address, timeout=300) as client:
        (worker,) = server.get_worker_pids()
        idle = read_memory_megabytes(worker, "VmRSS")
        Path(f"/proc/{worker}/clear_refs").write_text("5")
        for name, text, options in calls:
            assert client.explain_text(name, text, **options).words
            assert read_memory_megabytes(worker, "VmHWM") < idle + 400


@pytest.fixture
def slow_server(tiny_root):
    """Each call to the model takes 30 ms, and is counted in `calls`."""
    with serve_in_process(tiny_root) as server:
        servable, server.calls = server.app.registry.get_classifier("tiny").servable, []
        predict = servable.predict
        servable.predict = lambda *call: server.calls.append(time.sleep(0.03)) or predict(*call)
        yield server


TEXTS = [f"not a {word} film and very dull plot" for word in tiny_model.TOKENS[2:]] * 3


def test_work_stops_when_the_call_is_cancelled(slow_server, monkeypatch):
    backend, error = slow_server.app.backend, Future()
    with_model = backend.with_model

    def record_cancellation(*arguments):
        try:
            return with_model(*arguments)
        except Cancelled as cancelled:
            error.set_result(cancelled)
            raise

    monkeypatch.setattr(backend, "with_model", record_cancellation)

    async def call_and_cancel():
        async with whyserve.AsyncClient(slow_server.address) as client:
            call = asyncio.create_task(client.explain_texts("tiny", TEXTS * 10, method="deletion"))
            await asyncio.to_thread(wait_until, lambda: len(slow_server.calls) > 2)
            call.cancel()

    asyncio.run(call_and_cancel())
    assert error.result(timeout=30).reason == "CALL_ENDED"
    assert len(slow_server.calls) < len(TEXTS)  # The whole batch has ten times as many texts.


def test_a_batch_returns_what_was_done_by_its_deadline(slow_server):
    with whyserve.Client(slow_server.address) as client:
        results = client.explain_texts("tiny", TEXTS * 10, method="deletion", timeout=2)
    assert len(results) == len(TEXTS) * 10
    assert results[0].explanation.sufficient_set.minimal
    assert results[-1].error.reason == "DEADLINE_EXCEEDED"


@pytest.mark.slow
def test_a_file_gets_complete_explanations_when_batches_exceed_the_deadline(slow_server):
    command = [sys.executable, "-m", "whyserve.cli", "text", "tiny", "--file", "-", "--method", "deletion"]
    process = subprocess.run(
        [*command, "--json", "--server", slow_server.address, "--timeout", "2"],
        input="\n".join(TEXTS),
        capture_output=True,
        text=True,
        check=True,
    )
    responses = [json.loads(line) for line in process.stdout.splitlines()]
    assert [" ".join(word["text"] for word in response["words"]) for response in responses] == TEXTS
    assert all(response["sufficient_set"]["minimal"] for response in responses)
