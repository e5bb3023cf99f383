"""The cache, shared and cancelled jobs, and the state after a crash."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import whyserve
from tests.support.image_models import load_digit_images, write_version
from tests.support.servers import run_server, serve_in_process, wait_until
from whyserve.v1 import job_pb2

pytestmark = pytest.mark.slow

IMAGES, LABELS = load_digit_images()
# A unique seed gives each test an uncached job.
SEEDS = itertools.count(100)


def count_runs(monkeypatch):
    from whyserve_server.jobs.process import JobProcess

    runs, run = [], JobProcess.run
    monkeypatch.setattr(
        JobProcess, "run", lambda self, spec, *rest: runs.append(spec.id) or run(self, spec, *rest)
    )
    return runs


def test_equal_calls_on_two_servers_of_one_host_compute_once(
    server, client, dataset, image_root, monkeypatch
):
    runs, seed = count_runs(monkeypatch), next(SEEDS)
    with (
        serve_in_process(
            image_root, state=server.app.settings.state, max_warm_models=0, job_nice=0
        ) as second,
        whyserve.Client(second.address) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        audits = list(
            pool.map(lambda caller: caller.audit("digits", dataset, seed=seed), [client, other] * 4)
        )
        again = other.audit("digits", dataset, seed=seed)
    assert len(runs) == 1
    assert all(audit.rules == again.rules for audit in audits)
    assert again.cached and not all(audit.cached for audit in audits)


def test_another_version_data_set_or_option_is_not_served_from_the_cache(client, dataset):
    options = {"method": "cred", "seed": next(SEEDS), "version": 1}
    assert not client.audit("planted", dataset, **options).cached
    assert client.audit("planted", dataset, **options).cached
    assert not client.audit("planted", IMAGES[:300], **options).cached
    for change in ({"version": 2}, {"max_rules": 12}, {"pixels": (0, 1.5)}):
        assert not client.audit("planted", dataset, **options | change).cached


@pytest.mark.parametrize("name", ["result.pb", "manifest.json"])
def test_a_damaged_result_is_computed_again(server, client, dataset, name):
    options, jobs = {"method": "cred", "seed": next(SEEDS)}, []
    first = client.audit("digits", dataset, on_progress=jobs.append, **options)
    file = Path(server.app.settings.state, "results", dataset.id, jobs[0].id, name)
    file.write_bytes(file.read_bytes()[:-9])
    second = client.audit("digits", dataset, **options)
    assert not second.cached and second.rules == first.rules


def test_a_job_outlives_its_call(client, dataset):
    def disconnect(job):
        jobs.append(job)
        raise ConnectionAbortedError

    jobs, seed = [], next(SEEDS)
    with pytest.raises(ConnectionAbortedError):
        client.audit("digits", dataset, seed=seed, on_progress=disconnect)
    wait_until(
        lambda: any(j.id == jobs[0].id and j.state == job_pb2.JOB_STATE_DONE for j in client.list_jobs())
    )
    assert client.audit("digits", dataset, seed=seed).cached


def test_data_is_sent_once_and_deleting_it_deletes_its_results(server, client):
    data, sent = (IMAGES[:201], LABELS[:201]), []
    stored = client.upload_dataset(data)
    assert client.upload_dataset(data, on_progress=sent.append) == stored and not sent
    assert client.upload_dataset((IMAGES[:201], LABELS[1:202])).id != stored.id
    client.audit("digits", stored, method="cred")
    client.explain_image("digits", IMAGES[0], stored, method="cred")
    client.delete_dataset(stored.id)
    assert stored.id not in [dataset.id for dataset in client.list_datasets().datasets]
    assert not Path(server.app.settings.state, "results", stored.id).exists()
    with pytest.raises(whyserve.NotFound):
        client.explain_image("digits", IMAGES[0], stored, method="cred")


def test_an_upload_that_breaks_off_stores_nothing(client):
    def fail(job):
        raise OSError("the disk went away")

    before = client.list_datasets()
    with pytest.raises(OSError, match="went away"):
        client.upload_dataset(np.zeros((9000, 16, 16), np.uint8), on_progress=fail)
    assert client.list_datasets() == before


def test_cancelling_the_queue_and_the_time_limit(image_root):
    limits = {"max_waiting_jobs": 0, "max_warm_models": 0}
    with serve_in_process(image_root, **limits) as server, whyserve.Client(server.address) as client:

        def cancel(job):
            if job.state == job_pb2.JOB_STATE_QUEUED:
                with pytest.raises(whyserve.ResourceExhausted):
                    client.audit("digits", stored, seed=1)
                assert client.cancel_job(job.id).state == job_pb2.JOB_STATE_CANCELLED

        stored = client.upload_dataset(IMAGES)
        with pytest.raises(whyserve.Cancelled):
            client.audit("digits", stored, on_progress=cancel)
        with pytest.raises(whyserve.NotFound):
            client.cancel_job("../jobs")
    with (
        serve_in_process(image_root, job_seconds=0.1, **limits) as server,
        whyserve.Client(server.address) as client,
    ):
        with pytest.raises(whyserve.DeadlineExceeded, match="limit"):
            client.audit("digits", IMAGES)
        assert [job.error_reason for job in client.list_jobs()] == ["JOB_TIME_LIMIT"]


def test_a_corrected_config_is_not_served_from_the_cache(tmp_path):
    config = write_version(tmp_path / "digits/1") / "assets.extra/whyserve.toml"
    with (
        serve_in_process(tmp_path, poll_seconds=0.1, job_nice=0) as server,
        whyserve.Client(server.address) as client,
    ):
        client.audit("digits", IMAGES, method="cred")
        config.write_text(f"classes = {list('abcdefghij')}\n{config.read_text()}")
        wait_until(lambda: "a" in client.list_models()[0].classes)
        audit = client.audit("digits", IMAGES, method="cred")
    assert not audit.cached and audit.classes[0].label == "a"


def test_a_server_killed_during_a_job_loses_nothing(image_root, tmp_path):
    settings = {"state": str(tmp_path), "max_warm_models": 0, "job_nice": 0}
    with run_server(image_root, **settings) as server, whyserve.Client(server.address, timeout=120) as client:
        stored = client.upload_dataset(np.concatenate([IMAGES] * 10))
        client.audit("digits", stored, method="cred")
        client.audit("digits", stored, method="cred")
        assert [
            server.get_metric("whyserve_jobs_total", outcome=outcome) for outcome in ("done", "cached")
        ] == [
            1,
            1,
        ]

        def kill(job):
            if job.state == job_pb2.JOB_STATE_RUNNING and server.process.poll() is None:
                for pid in (server.process.pid, *server.get_worker_pids()):
                    os.kill(pid, signal.SIGKILL)
                server.process.wait()

        with pytest.raises(whyserve.Unavailable):
            client.audit("digits", stored, on_progress=kill)
    with serve_in_process(image_root, **settings) as server, whyserve.Client(server.address) as client:
        assert client.list_jobs()[0].error_reason == "JOB_INTERRUPTED"
        assert client.audit("digits", stored, method="cred").cached
        assert not client.audit("digits", stored).cached
