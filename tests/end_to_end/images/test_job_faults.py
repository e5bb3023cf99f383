"""Jobs whose process, worker or concurrent command stops, freezes or fails."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import whyserve
from tests.support.image_models import load_digit_images
from tests.support.servers import PROJECT, run_server, serve_in_process, wait_until
from whyserve.v1 import job_pb2
from whyserve_server.runtime import heartbeat
from whyserve_server.runtime.logs import JsonFormatter

IMAGES = load_digit_images()[0][:300]
LAZY = {"max_warm_models": 0, "job_nice": 0}


def list_children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for path in lists for child in path.read_text().split()}


def has_ended(pid):
    with suppress(FileNotFoundError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


@contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def run_endless_job(job):
    while True:
        job.report_progress("Spinning")


def run_slow_audit(job):
    from whyserve_server.usecases.audit.job import run_audit

    time.sleep(2)
    return run_audit(job)


def run_failing_job(job):
    raise KeyError(job.dataset.info.id)


def start_audit(pool, client, stage=None):
    """Return the call's future and its job, once the job has reached `stage`."""
    jobs = []
    future = pool.submit(client.audit, "digits", IMAGES, method="cred", on_progress=jobs.append, timeout=120)
    wait_until(lambda: future.done() or any(stage in (None, job.stage) for job in jobs))
    return future, jobs[-1]


def replace_job_target(monkeypatch, function):
    """Jobs of servers in this process run a function of this file."""
    from whyserve_server.jobs.process import JobProcess

    build_request, target = (
        JobProcess._build_request,
        f"tests.end_to_end.images.test_job_faults:{function.__name__}",
    )
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)
    monkeypatch.setattr(
        JobProcess, "_build_request", lambda *arguments: build_request(*arguments) | {"target": target}
    )


def test_a_job_is_taken_over_when_the_command_that_ran_it_stops(server, client, image_root):
    with ThreadPoolExecutor() as pool:
        with (
            serve_in_process(image_root, state=server.app.settings.state, **LAZY) as first,
            whyserve.Client(first.address) as leaving,
        ):
            start_audit(pool, leaving, "Starting")
            staying, _ = start_audit(pool, client)
        assert staying.result().rules


def test_a_frozen_job_process_is_ended(image_root, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    with (
        serve_in_process(image_root, **LAZY) as server,
        whyserve.Client(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        before = list_children(os.getpid())
        call, _ = start_audit(pool, client)
        (process,) = wait_until(lambda: list_children(os.getpid()) - before)
        with suspend_process(process), pytest.raises(whyserve.Unavailable, match="frozen"):
            call.result()
        assert has_ended(process)


@pytest.mark.slow
def test_an_idle_job_process_ends_and_jobs_in_a_row_share_one(image_root):
    with (
        serve_in_process(image_root, job_idle_seconds=2, **LAZY) as server,
        whyserve.Client(server.address) as client,
    ):
        before = list_children(os.getpid())
        client.audit("digits", IMAGES, method="cred")
        (process,) = list_children(os.getpid()) - before
        for seed in (1, 2, 3):  # Together they outlast the idle time.
            time.sleep(1)
            client.audit("digits", IMAGES, method="cred", seed=seed)
            assert list_children(os.getpid()) - before == {process}
        wait_until(lambda: list_children(os.getpid()) == before, 10)
        assert client.audit("digits", IMAGES, method="cred", seed=4).rules


@pytest.mark.slow
def test_a_job_that_comes_while_the_idle_process_is_being_ended_gets_a_new_one(image_root, monkeypatch):
    from whyserve_server.jobs.process import JobProcess

    stop, ending = JobProcess.stop, threading.Event()

    def stop_late(process):
        ending.set()
        time.sleep(1)
        stop(process)

    monkeypatch.setattr(JobProcess, "stop", stop_late)
    replace_job_target(monkeypatch, run_slow_audit)
    with (
        serve_in_process(image_root, job_idle_seconds=0, **LAZY) as server,
        whyserve.Client(server.address) as client,
    ):
        client.audit("digits", IMAGES, method="cred")
        assert ending.wait(10)
        assert client.audit("digits", IMAGES, method="cred", seed=1).rules


@pytest.mark.slow
def test_a_jobs_traceback_is_logged_without_its_message(image_root, monkeypatch, caplog):
    replace_job_target(monkeypatch, run_failing_job)
    with serve_in_process(image_root, **LAZY) as server, whyserve.Client(server.address) as client:
        stored = client.upload_dataset(IMAGES)
        with pytest.raises(whyserve.WhyserveError, match="see its log") as raised:
            client.audit("digits", stored)
    (line,) = [JsonFormatter().format(record) for record in caplog.records if record.msg == "job failed"]
    logged = json.loads(line)
    assert logged["exception"] == "KeyError" and "in run_failing_job" in logged["traceback"][-1]
    assert logged["job"] in raised.value.message and stored.id not in line
    assert "in run_failing_job" in caplog.text  # As a command with --models prints it.


@pytest.mark.slow
def test_a_busy_job_is_not_taken_for_frozen_and_stops_at_a_cancel(image_root, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    replace_job_target(monkeypatch, run_endless_job)
    with (
        serve_in_process(image_root, **LAZY) as server,
        whyserve.Client(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        before = list_children(os.getpid())
        call, job = start_audit(pool, client, "Spinning")
        (process,) = list_children(os.getpid()) - before
        time.sleep(4)
        started = time.monotonic()
        assert client.cancel_job(job.id).state == job_pb2.JOB_STATE_CANCELLED
        assert has_ended(process) and time.monotonic() - started < 2
        with pytest.raises(whyserve.Cancelled):
            call.result()


@pytest.mark.slow
def test_calls_do_not_hang_on_a_frozen_worker(image_root, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_TIMEOUT_SECONDS", 3)  # In this process alone.
    settings = {"state": str(tmp_path), **LAZY}
    with (
        run_server(image_root, **settings) as server,
        whyserve.Client(server.address) as client,
        serve_in_process(image_root, **settings) as second,
        whyserve.Client(second.address) as other,
        ThreadPoolExecutor() as pool,
    ):
        (worker,) = server.get_worker_pids()
        call, job = start_audit(pool, client, "Starting")
        (process,) = wait_until(lambda: list_children(worker))
        time.sleep(0.2)  # For the request to be sent.
        with suspend_process(worker):
            with suspend_process(process), pytest.raises(whyserve.Unavailable, match="frozen or suspended"):
                other.audit("digits", IMAGES, method="cred")
            other.cancel_job(job.id)
            wait_until(lambda: has_ended(process), 15)
            assert not (tmp_path / "results").exists()
            with pytest.raises(whyserve.Unavailable):
                call.result(45)
            wait_until(lambda: server.get_worker_pids() not in ([], [worker]), 90)
        with whyserve.Client(server.address) as again:
            assert again.audit("digits", IMAGES, method="cred").rules


@pytest.mark.slow
def test_a_call_with_no_deadline_ends_when_its_whole_server_is_frozen(image_root):
    with run_server(image_root, **LAZY) as server, whyserve.Client(server.address) as client:
        (worker,) = server.get_worker_pids()
        with ThreadPoolExecutor() as pool:
            call, _ = start_audit(pool, client)
            with (
                suspend_process(server.process.pid),
                suspend_process(worker),
                pytest.raises(whyserve.Unavailable),
            ):
                call.result(45)
        wait_until(lambda: server.get_metric("whyserve_workers_ready"))
        time.sleep(1)
        assert server.get_worker_pids() == [worker]  # Suspending both does not count as a worker stall.
