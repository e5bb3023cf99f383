"""Recording: its overhead, what stops and store faults lose, and lookups among a million records."""

import http.client
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd

from benchmarks.operations.traffic import Check, generate_text
from tests.support import tiny_model
from tests.support.servers import SHARED, ServerProcess, link_models, run_server, wait_until
from tests.support.tools import start_s3_server
from whyserve_server.store.files import FileStore
from whyserve_server.store.records.maintenance import RecordMaintainer
from whyserve_server.store.records.schema import Record
from whyserve_server.store.records.store import RecordStore, RetentionPolicy

_LOOKUP_PROGRAM = """
import json, sys, time
from whyserve_server.store.files import FileStore
from whyserve_server.store.records.store import RecordStore
store, results = RecordStore(FileStore(sys.argv[1])), {}
store.find_records("warm-up", "a")
for request_id in sys.argv[2:]:
    start_time, start_cpu = time.perf_counter(), time.process_time()
    row_count = len(store.find_records("m", request_id))
    results[request_id] = row_count, time.perf_counter() - start_time, time.process_time() - start_cpu
row_count = sum(1 for _ in store.scan_records("m", omit=["inputs", "outputs", "extra_inputs"]))
peak_kib = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([results, row_count, peak_kib / 1024]))
"""


def run_record_overhead(directory: Path, scale: float) -> Iterator[Check]:
    pretrained = Path(os.environ.get("WHYSERVE_PRETRAINED", "/nonexistent"))
    yield _check_overhead(directory, SHARED / "models/trec_cnn", "trec", (round(200 * scale), 50), 0.10)
    yield _check_overhead(directory, pretrained / "distilbert", "sentences", (round(100 * scale), 1), 0.03)


def _check_overhead(directory: Path, model: Path, data: str, blocks: tuple[int, int], limit: float) -> Check:
    """Send short blocks of texts twice, recorded and excluded by the header. `blocks` is (count, size).

    The overhead is the median difference in the request path, plus all CPU time of the recorder's threads.
    """
    subject = f"Recording adds at most {limit:.0%} to `:explain` on `{model.name}`"
    if not model.exists() or not (table := SHARED / f"data/text/{data}.test.csv").exists():
        return Check(subject, "skipped: it needs WHYSERVE_SHARED and WHYSERVE_PRETRAINED")
    (block_count, block_size), all_texts = blocks, itertools.cycle(pd.read_csv(table)["text"])
    with (
        run_server(link_models(directory / model.name, model), http_port=0, record_rate=1) as server,
        closing(http.client.HTTPConnection(server.url.partition("://")[2], timeout=120)) as connection,
    ):
        pid = server.get_worker_pids()[0]
        threads = [path for path in Path(f"/proc/{pid}/task").iterdir() if _is_recorder_thread(path)]
        assert threads

        def get_recorder_seconds() -> float:
            return sum(int((path / "schedstat").read_text().split()[0]) for path in threads) / 1e9

        def get_request_seconds() -> float:
            return time.clock_gettime(~pid << 3 | 2) - get_recorder_seconds()  # Linux's process CPU clock.

        def measure_block(texts: list[str], header_value: str) -> float:
            start_seconds, headers = get_request_seconds(), {"X-Whyserve-Record": header_value}
            for text in texts:
                assert _explain_text(connection, model.name, text, headers).status == 200
            return get_request_seconds() - start_seconds

        def wait_for_records(count: int) -> None:
            wait_until(lambda: server.get_metric("whyserve_records_written_total") >= count, interval=0.5)

        measure_block(list(itertools.islice(all_texts, block_size)), "true")
        wait_for_records(block_size)
        ratios, baseline_seconds, recorder_seconds = [], 0.0, -get_recorder_seconds()
        for index in range(block_count):
            texts = list(itertools.islice(all_texts, block_size))
            order = ("true", "false") if index % 2 else ("false", "true")
            seconds = {header_value: measure_block(texts, header_value) for header_value in order}
            ratios.append(seconds["true"] / seconds["false"] - 1)
            baseline_seconds += seconds["false"]
        wait_for_records((block_count + 1) * block_size)
        recorder_seconds += get_recorder_seconds()
    request_overhead, writer_overhead = statistics.median(ratios), recorder_seconds / baseline_seconds
    measured = (
        f"{request_overhead + writer_overhead:+.1%} CPU time on "
        f"{baseline_seconds / (block_count * block_size) * 1e3:.2f} ms: "
        f"{request_overhead:+.1%} in the call, {writer_overhead:+.1%} in the background"
    )
    return Check(subject, measured, request_overhead + writer_overhead <= limit)


def _is_recorder_thread(task_directory: Path) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return (task_directory / "comm").read_text().strip() == "recorder"
    return False


def run_record_stops(directory: Path, scale: float) -> Iterator[Check]:
    """Two replicas of two workers share an S3 bucket. One is stopped, and the other is killed."""
    tiny_model.publish_version(directory / "root/tiny", 1)
    with ExitStack() as stack:
        s3 = stack.enter_context(start_s3_server(directory / "s3"))
        settings = {"state": "s3://whyserve/store", "storage_options": s3.options, "workers": 2}
        stopped, killed = (
            stack.enter_context(run_server(directory / "root", http_port=0, record_rate=1, **settings))
            for _ in range(2)
        )
        store = RecordStore(FileStore(settings["state"], s3.options))
        with _run_callers(stopped) as stopped_calls, _run_callers(killed) as killed_calls:
            # Long enough for each worker to merge, while requests are deleted from buffers and files.
            deleted_ids, end_time = set(), time.monotonic() + max(35, 70 * scale)
            while time.monotonic() < end_time:
                time.sleep(3)
                calls = [*stopped_calls[-1:], *killed_calls[-1:], *random.sample(stopped_calls, 1)]
                store.delete_records("tiny", request_ids := {request_id for request_id, *_ in calls})
                deleted_ids |= request_ids
            stopped.process.terminate()
            os.killpg(killed.process.pid, signal.SIGKILL)
            kill_time = time.monotonic()
            stopped.process.wait(60)
        RecordMaintainer(store).maintain_store()
        counts = Counter(record.request_id for record in store.scan_records("tiny"))
        frame = pd.read_parquet("whyserve/store/records/v1/predictions/tiny", filesystem=s3.filesystem)
        parts = store.get_writable_tables("tiny").predictions.list_parts()
        unreadable_files = store.list_unreadable_files("tiny")

    def list_lost_times(calls: list[tuple[str, float, int]]) -> list[float]:
        return [
            end for id, end, status in calls if status == 200 and id not in counts and id not in deleted_ids
        ]

    lost_count = len(list_lost_times(stopped_calls))
    yield Check(
        "A graceful stop loses no record", f"{lost_count} of {len(stopped_calls):,} lost", not lost_count
    )
    lost_seconds = kill_time - min(list_lost_times(killed_calls), default=kill_time)
    yield Check(
        "SIGKILL loses at most 5 s, and corrupts nothing",
        f"the last {lost_seconds:.1f} s; {len(unreadable_files)} unreadable files",
        lost_seconds <= 5 and not unreadable_files,
    )
    merged_count = sum(part.first_batch < part.last_batch for part in parts)
    yield Check(
        "Four workers share a store with no duplicate or undeleted record",
        f"{len(frame):,} rows in pandas from {len({part.stream for part in parts})} writers, "
        f"{merged_count} merged files, {len(deleted_ids)} deletions",
        Counter(frame["request_id"]) == counts
        and set(counts.values()) == {1}
        and not deleted_ids & counts.keys()
        and merged_count > 0,
    )


def run_record_faults(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_version(directory / "root/tiny", 1)
    settings = {"http_port": 0, "record_rate": 1}
    (state := directory / "state").mkdir()
    mount = 'mount -t tmpfs -o size=64k store "$0" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, state]
    with run_server(
        directory / "root", prefix=prefix, state=state, record_buffer_bytes=1 << 20, **settings
    ) as server:
        with _run_callers(server) as calls:
            wait_until(lambda: server.find_log_records("writing records failed"), 300, interval=1)
            wait_until(lambda: server.get_metric("whyserve_records_dropped_total"), 300, interval=1)
        reason = server.find_log_records("writing records failed")[0]["reason"]
        dropped_count = server.get_metric("whyserve_records_dropped_total")
    failed_count = sum(status != 200 for *_, status in calls)
    measured = f"{failed_count} of {len(calls):,} failed; {reason}, {dropped_count:.0f} records dropped"
    yield Check("A full disk fails no prediction", measured, not failed_count and reason == "DISK_FULL")

    with (
        start_s3_server(directory / "s3") as s3,
        run_server(
            directory / "root", state="s3://whyserve/store", storage_options=s3.options, **settings
        ) as server,
    ):
        with _run_callers(server) as calls:
            wait_until(lambda: server.get_metric("whyserve_records_written_total"), interval=1)
            s3.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: server.find_log_records("writing records failed"), 300, interval=1)
            s3.process.send_signal(signal.SIGCONT)
        wait_until(lambda: server.get_metric("whyserve_records_written_total") >= len(calls), 120, interval=1)
        records = RecordStore(FileStore("s3://whyserve/store", s3.options)).scan_records("tiny")
        stored_ids = sorted(record.request_id for record in records)
    failed_count = sum(status != 200 for *_, status in calls)
    yield Check(
        "A store outage fails no prediction, and its records are written afterwards",
        f"{failed_count} of {len(calls):,} failed; {len(stored_ids):,} stored",
        not failed_count and stored_ids == sorted(request_id for request_id, *_ in calls),
    )


def run_record_lookup(directory: Path, scale: float) -> Iterator[Check]:
    """Records of about 1 kB, merged as a server would. One request id is on every tenth record."""
    store, generator = RecordStore(FileStore(str(directory))), random.Random(0)
    store.write_policy(RetentionPolicy(30, 1 << 40))
    maintainer, start_time, peaks = RecordMaintainer(store), datetime.now(UTC) - timedelta(days=1), []
    explanations = [json.dumps([generator.random() for _ in range(40)]) for _ in range(5000)]
    batch_size, total_count = 2000, 0
    for target_count in (round(200_000 * scale), round(1_000_000 * scale)):
        while total_count < target_count:
            store.append_records(
                Record(
                    f"request-{index}" if index % 10 else "repeated",
                    *(start_time + timedelta(milliseconds=index), "m", 1),
                    text=f"text {index}",
                    explanation=explanations[index % len(explanations)],
                )
                for index in range(total_count, total_count + batch_size)
            )
            if (total_count := total_count + batch_size) % (16 * batch_size) == 0:
                maintainer.maintain_store()
        request_ids = ["request-1", f"request-{total_count // 2 + 1}", "absent", "repeated"]
        command = [sys.executable, "-c", _LOOKUP_PROGRAM, str(directory), *request_ids]
        results, scanned_count, peak_mib = json.loads(subprocess.check_output(command))
        peaks.append(peak_mib)
    row_counts, seconds, cpu_seconds = zip(*results.values(), strict=True)
    yield Check(
        f"A lookup among {total_count:,} records takes under 1 s",
        f"at most {max(seconds):.2f} s ({max(cpu_seconds):.2f} s of CPU time), from a new process",
        row_counts == (1, 1, 0, 100) and max(cpu_seconds) < 1,
    )
    yield Check(
        "The memory of lookups and a full scan does not grow",
        f"{peaks[0]:.0f} MiB at a fifth of the records, {peaks[1]:.0f} MiB at all",
        scanned_count == total_count and peaks[1] < 1.2 * peaks[0],
    )


def _explain_text(
    connection: http.client.HTTPConnection, model: str, text: str, headers: dict[str, str]
) -> http.client.HTTPResponse:
    connection.request(
        "POST", f"/v1/models/{model}:explain", json.dumps({"instances": [text]}).encode(), headers
    )
    response = connection.getresponse()
    response.read()
    return response


@contextmanager
def _run_callers(server: ServerProcess) -> Iterator[list[tuple[str, float, int]]]:
    """Yield a growing list of (request id, end time, HTTP status). The status is 0 without a response."""
    calls: list[tuple[str, float, int]] = []
    stop, address = threading.Event(), server.url.partition("://")[2]

    def call_repeatedly(generator: random.Random) -> None:
        while not stop.wait(0.05):
            request_id, status = "", 0
            # A new connection may reach another worker.
            with (
                closing(http.client.HTTPConnection(address, timeout=30)) as connection,
                suppress(OSError, http.client.HTTPException),
            ):
                response = _explain_text(connection, "tiny", generate_text(generator), {})
                request_id, status = response.headers["X-Request-Id"], response.status
            calls.append((request_id, time.monotonic(), status))

    threads = [threading.Thread(target=call_repeatedly, args=[random.Random(seed)]) for seed in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield calls
    finally:
        stop.set()
        for thread in threads:
            thread.join()
