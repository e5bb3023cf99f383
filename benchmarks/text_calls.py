"""Text calls over loopback through gRPC, the client and the command line, each compared with a baseline."""

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import whyserve
from benchmarks.bare_server import EMPTY, RELAY, open_bare_channel
from benchmarks.harness import Row, time_interleaved
from benchmarks.text_cases import create_model_root, get_model_directory, load_text_model, load_texts
from benchmarks.text_peers import compute_lime_scores, compute_shap_scores, create_shap_explainer
from tests.support.servers import run_server, wait_until
from tests.support.tf_serving import start_tf_serving
from whyserve.v1 import explainer_pb2_grpc, text_pb2

TREC, IMDB = "trec_3ch", "imdb_3ch"
Call = Callable[[str], object]


def _build_explain_call(channel: grpc.Channel, model: str, sample: list[str]) -> Call:
    """As for the baselines, requests are built beforehand. Serialization and parsing are timed."""
    call = explainer_pb2_grpc.ExplainerServiceStub(channel).ExplainText
    requests = {text: text_pb2.ExplainTextRequest(model={"name": model}, text=text) for text in sample}
    return lambda text: call(requests[text])


def _time_after_warm_up(candidates: dict[str, Call], sample: list[str]) -> dict[str, np.ndarray]:
    time_interleaved(candidates, sample[:100])
    return time_interleaved(candidates, sample[100:])


def _compute_median(times: np.ndarray) -> float:
    return float(np.median(times))


def _compute_p99(times: np.ndarray) -> float:
    return float(np.quantile(times, 0.99))


def _benchmark_single_calls(address: str, empty_call: Call, unseen_texts: list[str]) -> list[Row]:
    reviews = load_texts("imdb")[:600]
    with grpc.insecure_channel(address) as channel, whyserve.Client(address) as client:
        trec = _time_after_warm_up(
            {"ours": _build_explain_call(channel, TREC, unseen_texts), "empty": empty_call},
            unseen_texts[:2100],
        )
        python_client = _time_after_warm_up(
            {"ours": partial(client.explain_text, TREC), "empty": empty_call}, unseen_texts[2100:2700]
        )
        imdb = _time_after_warm_up(
            {"ours": _build_explain_call(channel, IMDB, reviews), "empty": empty_call}, reviews
        )
    (explain_ms, baseline_ms), measure = (
        map(_compute_median, trec.values()),
        "ExplainText, against an empty call",
    )
    return [
        Row(measure, "TREC, gRPC", explain_ms, baseline_ms, "ms"),
        Row(measure, "TREC, Python client", *map(_compute_median, python_client.values()), "ms"),
        Row(measure, "IMDB reviews, gRPC", *map(_compute_median, imdb.values()), "ms"),
        Row("ExplainText p99, against its median", "TREC", _compute_p99(trec["ours"]), explain_ms, "ms"),
        Row(
            "An empty call's p99, against its median",
            "Same run",
            _compute_p99(trec["empty"]),
            baseline_ms,
            "ms",
        ),
        *_benchmark_peers(explain_ms, unseen_texts[:31]),
    ]


def _benchmark_peers(explain_ms: float, sample: list[str]) -> list[Row]:
    model = load_text_model(TREC)
    classify = partial(model.runner.predict_probabilities, predict=model.predict)
    explainer = create_shap_explainer(classify)
    peers: dict[str, Call] = {
        "SHAP Partition": lambda text: compute_shap_scores(explainer, text, 0),
        "LIME": lambda text: compute_lime_scores(classify, text, 0),
    }
    return [
        Row(
            f"ExplainText over gRPC, against {peer} in process",
            "TREC",
            explain_ms,
            _compute_median(times[1:]),
            "ms",
        )
        for peer, times in time_interleaved(peers, sample).items()
    ]


def _benchmark_batches(address: str, model: str, case: str, unseen_texts: list[str]) -> list[Row]:
    chunks = [unseen_texts[start : start + 260] for start in range(0, 2080, 260)]
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        single = _build_explain_call(channel, model, unseen_texts[:2080])
        batch = explainer_pb2_grpc.ExplainerServiceStub(channel).BatchExplainText

        def explain_batch(texts_in_batch: list[str]) -> object:
            return batch(text_pb2.BatchExplainTextRequest(model={"name": model}, texts=texts_in_batch))

        candidates = {
            "200": lambda chunk: explain_batch(chunk[:200]),
            "20": lambda chunk: explain_batch(chunk[200:220]),
            "singly": lambda chunk: [single(text) for text in chunk[220:]],
        }
        large, small, singly = map(_compute_median, time_interleaved(candidates, chunks, block=1).values())
    return [
        Row("BatchExplainText per text, against single calls", case, large / 200, singly / 40, "ms"),
        Row("Ten times the batch: time", f"{case}, 200 against 20", large, small, "ms"),
    ]


def _benchmark_command_line(address: str, unseen_texts: list[str]) -> list[Row]:
    compileall.compile_dir(Path(whyserve.__file__).parent, quiet=1)  # As an install does.
    run = partial(subprocess.run, check=True, capture_output=True)
    executable = str(Path(sys.executable).with_name("whyserve"))
    commands: dict[str, Call] = {
        "whyserve text": lambda text: run([executable, "text", TREC, text, "--server", address]),
        "whyserve --help": lambda _: run([executable, "--help"]),
        "floor": lambda _: run([sys.executable, "-c", "import grpc"]),
    }
    times = {
        name: _compute_median(durations)
        for name, durations in time_interleaved(commands, unseen_texts[:11], block=1).items()
    }
    baseline_ms = times.pop("floor")
    measure = "Command line, against Python's `import grpc`"
    return [Row(measure, f"`{name}`", durations, baseline_ms, "ms") for name, durations in times.items()]


def _benchmark_tf_serving(root: Path, empty_call: Call, samples: dict[str, list[str]]) -> list[Row]:
    rows = []
    with (
        start_tf_serving(root, process=True) as serving,
        run_server(root, tf_serving=serving.address) as server,
        grpc.insecure_channel(server.address) as server_channel,
        grpc.insecure_channel(serving.address) as serving_channel,
        open_bare_channel(serving.address) as bare,
    ):
        relay = bare.unary_unary(RELAY)
        predict = prediction_service_pb2_grpc.PredictionServiceStub(serving_channel).Predict
        for model, sample in samples.items():
            requests = {
                text: predict_pb2.PredictRequest(
                    model_spec={"name": model}, inputs={"text": tf.make_tensor_proto([text.encode()])}
                )
                for text in sample
            }
            candidates = {
                "ours": _build_explain_call(server_channel, model, sample),
                "relay": lambda text, requests=requests: relay(requests[text].SerializeToString()),
                "empty": empty_call,
                "predict": lambda text, requests=requests: predict(requests[text]),
            }
            total_ms, relayed, *parts = map(_compute_median, _time_after_warm_up(candidates, sample).values())
            measure, case = "With the TF-Serving double, against", "TREC" if model == TREC else "IMDB reviews"
            rows += [
                Row(f"{measure} an empty call plus Predict", case, total_ms, sum(parts), "ms"),
                Row(f"{measure} a bare relay of Predict", case, total_ms, relayed, "ms"),
            ]
    return rows


def _benchmark_model_count(directory: Path) -> list[Row]:
    seconds, megabytes = [], []
    for count in (10, 1):
        root = directory / f"models{count}"
        root.mkdir()
        for copy in range(count):
            (root / f"copy{copy}").symlink_to(get_model_directory(TREC).resolve())
        start_time = time.perf_counter()
        with run_server(root) as server:
            seconds.append(time.perf_counter() - start_time)
            megabytes.append(wait_until(partial(server.get_metric, "whyserve_worker_memory_bytes")) / 1e6)
    return [
        Row("Ten times the models: start-up", "10 against 1", *seconds, "s"),
        Row("Ten times the models: memory", "10 against 1", *megabytes, "MB"),
    ]


def run() -> list[Row]:
    questions = load_texts("trec") + load_texts("trec", "train")
    with tempfile.TemporaryDirectory() as directory, open_bare_channel() as bare:
        call = bare.unary_unary(EMPTY)

        def call_empty(_: str) -> bytes:
            return call(b"")

        root = create_model_root(f"{directory}/models", TREC, IMDB)
        with run_server(root) as server:
            rows = _benchmark_single_calls(server.address, call_empty, questions)
            rows += _benchmark_batches(server.address, TREC, "TREC", questions[2700:])
            rows += _benchmark_batches(server.address, IMDB, "IMDB reviews", load_texts("imdb")[600:])
            rows += _benchmark_command_line(server.address, questions[5000:])
        rows += _benchmark_tf_serving(
            root, call_empty, {TREC: questions[:1100], IMDB: load_texts("imdb")[:400]}
        )
        return rows + _benchmark_model_count(Path(directory))
