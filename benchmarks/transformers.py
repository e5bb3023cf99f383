"""`guided` on DistilBERT through a real server: compared with PyTorch and Captum, in passes, and under load.

`WHYSERVE_PRETRAINED` names a model root that holds `distilbert`, an export of transformers. A pass is one
forward pass of the unpadded text through the graph as exported, timed in the same run.
"""

import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import whyserve
from benchmarks.harness import PRETRAINED, Row, format_markdown_table, time_interleaved
from benchmarks.peers import start_peer
from benchmarks.text_cases import load_texts
from benchmarks.text_faithfulness import measure_faithfulness
from tests.support.servers import ServerProcess, link_models, run_server
from whyserve.v1 import explainer_pb2_grpc, text_pb2
from whyserve_server.graph.inlined import read_weight
from whyserve_server.serving.loading import load_model
from whyserve_server.text.model import TextModel, require_text_model

NAME, REVIEW_WORDS = "distilbert", 200
MODEL_DIRECTORY = PRETRAINED / NAME
PASS, DEFAULT, NO_SETS, DELETION = "One forward pass", "`guided`", "`guided`, scores alone", "`deletion`"
PYTORCH, CAPTUM = "PyTorch's forward and backward pass", "Captum's Integrated Gradients"
# The number of texts overall, and for Captum, which takes over ten seconds per review.
_COUNTS = {"sentences": (200, 10), "reviews": (20, 1)}
_CALLERS, _BATCH, _BATCHES = 8, 48, 2
_SPIN_SECONDS = 0.25  # PyTorch's threads spin for 0.2 s after their work, which would slow the next round.

Scorer = Callable[[str, int], np.ndarray]
"""Maps a text and a class to word scores."""
Peer = Callable[..., tuple[float, Any]]


def load_pretrained_model() -> TextModel | None:
    if not MODEL_DIRECTORY.is_dir():
        print(f"Skipped: no {MODEL_DIRECTORY}. Set WHYSERVE_PRETRAINED.")
        return None
    return require_text_model(load_model(NAME, 1, MODEL_DIRECTORY / "1"))


def sample_texts() -> dict[str, list[str]]:
    random = np.random.default_rng(0)
    sentences = [text for text in random.permutation(load_texts("sentences")).tolist() if text.count(" ") > 1]
    reviews = (
        text
        for text in random.permutation(np.array(load_texts("imdb"), object))
        if text.count(" ") >= REVIEW_WORDS
    )
    return {"sentences": sentences, "reviews": [" ".join(text.split()[:REVIEW_WORDS]) for text in reviews]}


def build_scorers(client: whyserve.Client) -> dict[str, Scorer]:
    def score_words(text: str, target: int, **options: Any) -> np.ndarray:
        return np.array([word.relevance for word in client.explain_text(NAME, text, **options).words])

    return {
        DEFAULT: score_words,
        NO_SETS: partial(score_words, sets=False),
        DELETION: partial(score_words, method="deletion"),
    }


def compare_methods(
    model: TextModel, case: str, sample: list[str], methods: dict[str, tuple[Scorer, int]]
) -> list[list[str]]:
    """Return table rows of passes and faithfulness. `methods` maps a name to its scorer and text count."""
    classify = partial(model.runner.predict_probabilities, predict=model.predict)
    seconds, drops = defaultdict(list), defaultdict(list)
    for index, text in enumerate(sample[: methods[DEFAULT][1]]):
        inputs, spans = (
            model.runner.preprocessor.create_inputs([text]),
            model.runner.tokenize_input(text)[0].spans,
        )
        target, start_time = int(classify([text])[0].argmax()), time.perf_counter()
        model.predict(inputs)
        seconds[PASS].append(time.perf_counter() - start_time)
        for name, (score, count) in methods.items():
            if index < count:
                start_time = time.perf_counter()
                scores = score(text, target)
                seconds[name].append(time.perf_counter() - start_time)
                drops[name].append(measure_faithfulness(classify, text, spans, scores, target))
    return [
        [
            *(f"{count} {case}", name, f"{1000 * np.mean(seconds[name]):,.0f}"),
            f"{np.sum(seconds[name]) / np.sum(seconds[PASS][:count]):.1f}",
            *(f"{np.mean(drops[other][:count]):.3f}" for other in (name, DEFAULT)),
        ]
        for name, (_, count) in methods.items()
    ]


def print_comparison(lines: list[list[str]]) -> None:
    header = ["Texts", "Method", "Mean ms", "Passes", "Faithfulness", f"{DEFAULT} on the same texts"]
    print(f"\n{format_markdown_table(header, lines)}", flush=True)


@contextmanager
def _start_pytorch_peer(model: TextModel, scratch: Path) -> Iterator[Peer]:
    assert model.graph
    variables = (op for op in model.graph.ops if op.type == "VarHandleOp")
    weights = model.graph.run({op.get_attr("shared_name").decode(): read_weight(op) for op in variables})
    np.savez(scratch / "weights.npz", **weights)
    with start_peer("texts", MODEL_DIRECTORY.resolve() / "config.json", scratch / "weights.npz") as call:
        inputs = model.runner.preprocessor.create_inputs(["Both sides have the same weights."])
        ids = inputs["input_ids"].tolist()
        np.testing.assert_allclose(call("backward", ids)[1][0], model.predict(inputs), atol=1e-4)
        call("integrated_gradients", ids, 0)
        yield call


def _benchmark_peers(
    model: TextModel, score_words: Scorer, call: Peer, case: str, sample: list[str]
) -> list[Row]:
    """Alternates in rounds of a few texts. The peers receive token ids, and are timed in their process."""
    (count, captum_count), seconds = _COUNTS[case], defaultdict(list)
    for round_texts in np.array_split(np.array(sample[:count], object), 6):
        for text in round_texts:
            start_time = time.perf_counter()
            score_words(text, 0)
            seconds[NO_SETS].append(time.perf_counter() - start_time)
        ids = [model.runner.preprocessor.create_inputs([text])["input_ids"].tolist() for text in round_texts]
        seconds[PYTORCH] += [call("backward", value)[0] for value in ids]
        seconds[CAPTUM] += [
            call("integrated_gradients", value, 0)[0] for value in ids[: captum_count - len(seconds[CAPTUM])]
        ]
        time.sleep(_SPIN_SECONDS)
    return [
        Row(
            f"Word scores, against {name}",
            f"{case.capitalize()}, {value}",
            *(1000 * np.mean(seconds[method][:value]) for method in (NO_SETS, name)),
            "ms",
        )
        for name, value in ((PYTORCH, count), (CAPTUM, captum_count))
    ]


def _benchmark_load(client: whyserve.Client, sentences: list[str], case: str, **options: Any) -> list[Row]:
    def explain_one(text: str) -> object:
        return client.explain_text(NAME, text, **options)

    def explain_batch(batch_texts: list[str]) -> None:
        assert not any(
            result.HasField("error") for result in client.explain_texts(NAME, batch_texts, **options)
        )

    with ThreadPoolExecutor(_CALLERS) as callers:
        modes = {
            "alone": lambda batch_texts: list(map(explain_one, batch_texts)),
            f"{_CALLERS} callers at once": lambda batch_texts: list(callers.map(explain_one, batch_texts)),
            f"A batch of {_BATCH}": explain_batch,
        }
        batches = [sentences[start : start + _BATCH] for start in range(0, _BATCH * _BATCHES, _BATCH)]
        times = {
            mode: milliseconds.mean() / _BATCH
            for mode, milliseconds in time_interleaved(modes, batches, block=1).items()
        }
    sequential_ms = times.pop("alone")
    return [
        Row(f"{mode}, per text, against one caller", case, milliseconds, sequential_ms, "ms")
        for mode, milliseconds in times.items()
    ]


def _benchmark_interfaces(server: ServerProcess, client: whyserve.Client, sentences: list[str]) -> list[Row]:
    command = [str(Path(sys.executable).with_name("whyserve")), "text", NAME, "--server", server.address]
    run = partial(subprocess.run, check=True, capture_output=True, text=True)

    def explain_over_http(batch_texts: list[str]) -> None:
        connection.request("POST", f"/v1/models/{NAME}:explain", json.dumps({"instances": batch_texts}))
        assert all(
            "words" in explanation for explanation in json.load(connection.getresponse())["explanations"]
        )

    with (
        grpc.insecure_channel(server.address) as channel,
        closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection,
    ):
        stub, model = explainer_pb2_grpc.ExplainerServiceStub(channel), {"name": NAME}
        single_calls = {
            "gRPC": lambda text: stub.ExplainText(text_pb2.ExplainTextRequest(model=model, text=text)),
            "The Python client": partial(client.explain_text, NAME),
            "`:explain`": lambda text: explain_over_http([text]),
            "`whyserve text`": lambda text: run([*command, "--", text]),
        }
        batch_calls = {
            "gRPC": lambda batch_texts: stub.BatchExplainText(
                text_pb2.BatchExplainTextRequest(model=model, texts=batch_texts)
            ),
            "The Python client": partial(client.explain_texts, NAME),
            "`:explain`": explain_over_http,
            "`whyserve text --file`": lambda batch_texts: run(
                [*command, "--file", "-"], input="\n".join(batch_texts)
            ),
        }
        cases = {
            "One sentence": time_interleaved(single_calls, sentences[:12], block=1),
            "32 sentences": time_interleaved(batch_calls, [sentences[:32]]),
        }
    return [
        Row(f"{mode}, against gRPC", case, durations.mean(), times["gRPC"].mean(), "ms")
        for case, times in cases.items()
        for mode, durations in times.items()
        if mode != "gRPC"
    ]


def _read_memory_megabytes(server: ServerProcess, field: str) -> float:
    status = Path(f"/proc/{server.get_worker_pids()[0]}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def run() -> list[Row]:
    if not (model := load_pretrained_model()):
        return []
    sample, weights = (
        sample_texts(),
        sum(path.stat().st_size for path in (MODEL_DIRECTORY / "1/variables").iterdir()) / 1e6,
    )
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as scratch:
        with run_server(root, http_port=0) as server:
            idle = _read_memory_megabytes(server, "VmRSS")
        with (
            run_server(link_models(Path(root), MODEL_DIRECTORY), http_port=0) as server,
            whyserve.Client(server.address, timeout=600) as client,
        ):
            loaded, scorers = _read_memory_megabytes(server, "VmRSS"), build_scorers(client)
            Path(f"/proc/{server.get_worker_pids()[0]}/clear_refs").write_text("5")
            client.explain_text(NAME, " ".join(sample["reviews"][-4:]))
            memory = [
                Row("Memory when loaded, against its weights", NAME, loaded - idle, weights, "MB"),
                Row(
                    "Memory for a text of 512 tokens",
                    NAME,
                    _read_memory_megabytes(server, "VmHWM") - loaded,
                    None,
                    "MB",
                ),
            ]
            with _start_pytorch_peer(model, Path(scratch)) as call:
                rows = [
                    row
                    for case in sample
                    for row in _benchmark_peers(model, scorers[NO_SETS], call, case, sample[case])
                ]
            others = sample["sentences"][_COUNTS["sentences"][0] :]
            rows += _benchmark_load(client, others, "Sentences")
            rows += _benchmark_load(client, others, "Sentences, scores alone", sets=False)
            rows += _benchmark_interfaces(server, client, others[_BATCH * _BATCHES :])
            memory.append(
                Row(
                    "Memory after these texts",
                    NAME,
                    _read_memory_megabytes(server, "VmRSS") - loaded,
                    None,
                    "MB",
                )
            )
            lines = []
            for case, names in ("sentences", (DEFAULT, DELETION)), ("reviews", (DEFAULT,)):
                lines += compare_methods(
                    model,
                    case,
                    sample[case],
                    {method: (scorers[method], _COUNTS[case][0]) for method in names},
                )
            print_comparison(lines)
    return rows + memory
