"""Concurrent load scenarios with no injected fault. `scale` shortens them."""

import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import whyserve
from benchmarks.operations.steady_rate import send_at_rate
from benchmarks.operations.traffic import Check, generate_text, is_correct, run_steady_callers
from tests.support import tiny_model
from tests.support.servers import PROJECT, link_models, run_server, wait_until
from whyserve.v1 import text_pb2

SENTIMENT = PROJECT / "server/whyserve_server/demo_models/sentiment"
SENTENCE = "the acting is not very good, but the story kept me watching until the end"
MIX = {"text": 80, "pinned": 8, "batch": 4, "deletion": 1, "image": 1, "list": 2, "empty": 2, "unknown": 2}


def run_mixed(directory: Path, scale: float) -> Iterator[Check]:
    for version in (1, 2):
        tiny_model.publish_version(directory / "tiny", version)
    tiny_model.publish_image_model(directory / "squares")
    callers, each, images = 8, round(12_500 * scale), tiny_model.generate_images(20)

    def check_response(client: whyserve.Client, kind: str, generator: random.Random) -> bool:
        text = generate_text(generator)
        if kind == "batch":
            texts = [generate_text(generator) for _ in range(5)]
            results = zip(texts, client.explain_texts("tiny", texts), strict=True)
            return all(is_correct(text, result.explanation, 2) for text, result in results)
        if kind == "image":
            row = generator.randrange(len(images))
            return client.explain_image("squares", images[row], data) == image_responses[row]
        if kind == "list":
            return [info.model.name for info in client.list_models()] == ["squares", "tiny"]
        if kind in ("empty", "unknown"):
            try:
                client.explain_text(*(("tiny", " ") if kind == "empty" else ("huge", text)))
            except (whyserve.InvalidArgument, whyserve.NotFound) as error:
                return error.reason == {"empty": "EMPTY_TEXT", "unknown": "UNKNOWN_MODEL"}[kind]
            return False
        options = {"text": {}, "pinned": {"version": 1}, "deletion": {"method": "deletion"}}[kind]
        return is_correct(text, client.explain_text("tiny", text, **options), 1 if kind == "pinned" else 2)

    def call_many(caller: int) -> Counter:
        generator, outcomes = random.Random(caller), Counter()
        with whyserve.Client(server.address) as client:
            for kind in generator.choices(list(MIX), list(MIX.values()), k=each):
                try:
                    outcomes["correct" if check_response(client, kind, generator) else f"wrong {kind}"] += 1
                except whyserve.WhyserveError as error:
                    outcomes[f"{kind} {error.code.name}"] += 1
        return outcomes

    with (
        run_server(directory, workers=2, max_wait_seconds=20, job_nice=0) as server,
        whyserve.Client(server.address) as first,
    ):
        data = first.upload_dataset(tiny_model.generate_images(500)).id
        image_responses = [first.explain_image("squares", image, data) for image in images]
        before = server.get_metric("whyserve_calls_total")
        with ThreadPoolExecutor(callers) as pool:
            outcomes = sum(pool.map(call_many, range(callers)), Counter())
        counted = server.get_metric("whyserve_calls_total") - before
    total = callers * each
    yield Check(
        f"{total:,} mixed calls: none wrong or lost", str(dict(outcomes)), outcomes["correct"] == total
    )
    yield Check("The metrics of two workers count them all", f"{counted:,.0f}", counted == total)


def run_swaps(directory: Path, scale: float) -> Iterator[Check]:
    count, model = max(20, round(100 * scale)), directory / "root/tiny"
    for seed in range(3):
        tiny_model.write_version(directory / str(seed), seed, unused_row_count=400_000)
    tiny_model.write_config(model)

    def publish_version(version: int) -> None:
        shutil.copytree(directory / str(version % 3), model / "draft").rename(model / str(version))
        shutil.rmtree(model / str(version - 20), ignore_errors=True)

    publish_version(0)
    memory = {}
    with (
        run_server(directory / "root", poll_seconds=0.05) as server,
        run_steady_callers(server.address, 2, deadline=10, get_seed=lambda version: version % 3) as records,
    ):
        for version in range(1, count + 1):
            publish_version(version)
            wait_until(lambda version=version: records and records[-1].version == version)
            if version in (10, count):
                time.sleep(1)
                memory[version] = psutil.Process(server.get_worker_pids()[0]).memory_info().rss / 2**20
    outcomes = Counter(record.outcome for record in records)
    yield Check(
        f"{count} version swaps under load: no failed call", str(dict(outcomes)), set(outcomes) == {"correct"}
    )
    growth = memory[count] / memory[10] - 1
    measured = f"{memory[10]:.0f} MiB, then {memory[count]:.0f} MiB ({growth:+.1%})"
    # A version that is never freed would add its 13 MB at each swap: nearly double over the whole run.
    yield Check("Memory after ten swaps and after all: no leak", measured, growth <= 0.15)


def run_overload(directory: Path, scale: float) -> Iterator[Check]:
    model, seconds = {"name": "sentiment"}, 6 * scale
    loads = {
        "single sentences": text_pb2.ExplainTextRequest(model=model, text=SENTENCE),
        "batches of 100": text_pb2.BatchExplainTextRequest(model=model, texts=[SENTENCE] * 100),
        "deletion": text_pb2.ExplainTextRequest(
            model=model, text=SENTENCE, options={"method": text_pb2.TEXT_METHOD_DELETION}
        ),
    }
    with run_server(link_models(directory, SENTIMENT)) as server:
        port = int(server.address.rpartition(":")[2])
        for name, request in loads.items():
            call = (port, request.DESCRIPTOR.name.removesuffix("Request"), request.SerializeToString())
            send_at_rate(np.inf, *call, seconds=0.5, deadline=30, max_open_calls=4)
            capacities, ratios, refusals = [], [], []
            for _ in range(5):  # Interleaved, as a shared machine's speed drifts.
                capacity = send_at_rate(
                    np.inf, *call, seconds=seconds / 2, deadline=2, max_open_calls=8
                ).per_second
                flood = send_at_rate(3 * capacity, *call, seconds=seconds, deadline=2)
                assert flood.sent >= 2.9 * capacity * seconds, "the load could not be sent"
                capacities.append(capacity)
                ratios.append(flood.per_second / capacity)
                refusals += flood.refused
            throughput_ratio = statistics.median(ratios)
            measured = (
                f"{throughput_ratio:.0%} of {statistics.median(capacities):,.0f}/s "
                f"({min(ratios):.0%} to {max(ratios):.0%}); "
                f"median refusal after {1000 * statistics.median(refusals or [np.nan]):.0f} ms"
            )
            yield Check(f"Throughput kept at three times its capacity: {name}", measured)


def run_audit(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_image_model(directory / "squares")
    with (
        run_server(link_models(directory, SENTIMENT)) as server,
        whyserve.Client(server.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):

        def time_call() -> float:
            time.sleep(0.001)
            start_time = time.perf_counter()
            client.explain_text("sentiment", SENTENCE)
            return 1000 * (time.perf_counter() - start_time)

        data = client.upload_dataset(tiny_model.generate_images(round(60_000 * scale))).id
        idle, busy = [], []
        for seed in range(3):  # The first also starts the job's process.
            idle += [time_call() for _ in range(round(2000 * scale))]
            job = pool.submit(client.audit, "squares", data, seed=seed)
            while not job.done():
                busy.append(time_call())
            job.result()
    idle_p99, busy_p99 = np.percentile(idle, 99), np.percentile(busy, 99)
    measured = f"{idle_p99:.2f} ms idle, {busy_p99:.2f} ms over {len(busy):,} calls during audits"
    yield Check("ExplainText's p99", measured)
