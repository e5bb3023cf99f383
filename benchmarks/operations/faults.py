"""Scenarios with an injected fault. Only processes that the scenario started are signalled."""

import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import whyserve
from benchmarks.operations.traffic import Check, Record, run_steady_callers
from tests.support import tiny_model
from tests.support.servers import STARTUP_TIMEOUT_SECONDS, find_free_port, run_server, wait_until
from tests.support.tf_serving import start_tf_serving


def run_killed_worker(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_version(directory / "tiny", 1)
    with run_server(directory, workers=2) as server:
        with run_steady_callers(server.address, 12, deadline=10) as records:
            time.sleep(2)
            killed = time.monotonic()
            os.kill(server.get_worker_pids()[0], signal.SIGKILL)
            wait_until(lambda: server.find_log_records("worker died"))
            death_time = time.monotonic()
            time.sleep(3)
        wait_until(lambda: len(server.get_worker_pids()) == 2, STARTUP_TIMEOUT_SECONDS, interval=0.5)
        replaced, ready = time.monotonic() - killed, server.get_metric("whyserve_workers_ready")
    failed = [record for record in records if record.outcome != "correct"]
    max_failures = max(Counter(record.caller for record in failed).values(), default=0)
    only_in_flight = all(
        r.outcome == "UNAVAILABLE" and r.end_time > killed and r.start_time < death_time for r in failed
    )
    measured = f"{len(failed)} of {len(records):,} failed, at most {max_failures} of each of 12 callers"
    yield Check(
        "A killed worker fails only its calls in flight", measured, only_in_flight and max_failures <= 1
    )
    yield Check("It is replaced", f"ready after {replaced:.0f} s", ready == 2)


def run_tf_serving_faults(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_version(directory / "tiny", 1)
    port, deadline = find_free_port(), 1.0

    def check_fault(fault: str, code: str) -> Check:
        start_time = time.monotonic() + 0.2
        time.sleep(3)
        calls = [record for record in records if record.start_time > start_time]
        codes = Counter(record.outcome for record in calls)
        longest = max(record.end_time - record.start_time for record in calls)
        passed = set(codes) == {code} and longest < deadline + 0.1
        return Check(
            f"TF-Serving {fault}: calls fail within 1 s", f"{dict(codes)}, longest {longest:.2f} s", passed
        )

    def check_recovery(event: str) -> Check:
        start_time = time.monotonic()
        first: Record = wait_until(
            lambda: next((r for r in records if r.start_time > start_time and r.version > 0), None)
        )
        time.sleep(1)
        later = {record.outcome for record in records if record.start_time > first.end_time}
        return Check(
            f"It {event}: calls recover", f"after {first.end_time - start_time:.2f} s", later == {"correct"}
        )

    with (
        run_server(directory, tf_serving=f"127.0.0.1:{port}") as server,
        run_steady_callers(server.address, 4, deadline=deadline, pause=0.01) as records,
    ):
        with start_tf_serving(directory, process=True, port=port) as serving:
            yield check_recovery("starts after the server")
            serving.process.send_signal(signal.SIGSTOP)
            yield check_fault("stalls", "DEADLINE_EXCEEDED")
            serving.process.send_signal(signal.SIGCONT)
            yield check_recovery("resumes")
            serving.process.kill()
            yield check_fault("stops", "UNAVAILABLE")
        with start_tf_serving(directory, process=True, port=port):
            yield check_recovery("restarts")


def _is_still_stored(client: whyserve.Client, data: str) -> bool:
    """The stored audit is found, and a new one reads every image and checks its hash."""
    listed = [dataset.id for dataset in client.list_datasets().datasets]
    return (
        data in listed
        and client.audit("squares", data).cached
        and not client.audit("squares", data, seed=7).cached
    )


def run_full_disk(directory: Path, scale: float) -> Iterator[Check]:
    """The store is a file system of 16 MiB that only the server sees."""
    tiny_model.publish_image_model(directory / "root/squares")
    (directory / "state").mkdir()
    mount = 'mount -t tmpfs -o size=16m store "$0" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, directory / "state"]
    with (
        run_server(directory / "root", prefix=prefix, state=directory / "state", job_nice=0) as server,
        whyserve.Client(server.address) as client,
    ):
        data = client.upload_dataset(tiny_model.generate_images(500)).id
        client.audit("squares", data)
        try:
            client.upload_dataset(tiny_model.generate_images(40_000))
            reason = "accepted"
        except whyserve.ResourceExhausted as error:
            reason = error.reason
        passed = (
            reason == "DISK_FULL"
            and _is_still_stored(client, data)
            and len(client.list_datasets().datasets) == 1
        )
    yield Check("An upload that fills the disk is refused and nothing stored is lost", reason, passed)


def run_killed_write(directory: Path, scale: float) -> Iterator[Check]:
    tiny_model.publish_image_model(directory / "root/squares")
    state, large = directory / "state", tiny_model.generate_images(100_000)
    with (
        run_server(directory / "root", state=state, job_nice=0) as server,
        whyserve.Client(server.address) as client,
    ):
        data = client.upload_dataset(tiny_model.generate_images(500)).id
        client.audit("squares", data)
        worker_pids = server.get_worker_pids()

        def kill_half_way(progress) -> None:
            if worker_pids and progress.done > progress.total / 2:
                wait_until(lambda: any(path.stat().st_size for path in state.rglob("*.part")))
                os.kill(worker_pids.pop(), signal.SIGKILL)

        try:
            client.upload_dataset(large, on_progress=kill_half_way)
            outcome = "finished"
        except whyserve.Unavailable:
            outcome = "UNAVAILABLE"
        wait_until(
            lambda: server.find_log_records("worker died") and server.get_worker_pids(),
            STARTUP_TIMEOUT_SECONDS,
            interval=0.5,
        )
        with whyserve.Client(server.address) as later:
            passed = outcome == "UNAVAILABLE" and len(later.list_datasets().datasets) == 1
            passed = (
                passed
                and _is_still_stored(later, data)
                and later.upload_dataset(large).image_count == len(large)
            )
    yield Check(
        "A kill during an upload loses nothing stored, and the upload can be repeated", outcome, passed
    )
