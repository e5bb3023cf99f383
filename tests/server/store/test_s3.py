"""The store on a real S3 server, and on one that is down."""

import socket
import time

import numpy as np
import pytest

import whyserve
from tests.server.store.test_store import X, add_arrays
from tests.support.servers import find_free_port, serve_in_process
from tests.support.tools import start_s3_server
from whyserve_server.errors import Unavailable
from whyserve_server.store import garbage_collection
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore

pytest.importorskip("s3fs")


def build_options(port):
    return {"key": "test-key", "secret": "test-secret", "endpoint_url": f"http://127.0.0.1:{port}"}


@pytest.fixture(autouse=True)
def no_metadata_service(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as running:
        yield running


def list_unfinished_uploads(s3):
    return {upload["Key"] for upload in s3.filesystem.list_multipart_uploads("whyserve")}


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 60 << 20], ids=["one request", "multipart"])
def test_a_failed_rewrite_keeps_the_good_object(s3, size):
    files = FileStore("s3://whyserve/rewrite", s3.options)
    files.write_file("file", b"good")
    with pytest.raises(ZeroDivisionError), files.create_file("file") as file:
        file.write(bytes(size))
        raise ZeroDivisionError
    del file
    assert files.read_file("file") == b"good" and "rewrite/file" not in list_unfinished_uploads(s3)


@pytest.mark.slow
def test_only_the_stores_idle_multipart_uploads_are_aborted(s3, monkeypatch):
    ours = {f"parts/blobs/{'a' * 32}.images", f"parts/results/{'a' * 32}/{'b' * 24}/{'c' * 64}"}
    others = {"parts/backup.tar", f"parts-2/blobs/{'a' * 32}.images"}
    for key in ours | others:
        upload_key = {"Bucket": "whyserve", "Key": key}
        id = s3.filesystem.call_s3("create_multipart_upload", **upload_key)["UploadId"]
        s3.filesystem.call_s3("upload_part", **upload_key, UploadId=id, PartNumber=1, Body=b"part")
    store = DatasetStore(FileStore("s3://whyserve/parts", s3.options))
    store.count_used_bytes()
    assert list_unfinished_uploads(s3) == ours | others
    monkeypatch.setattr(garbage_collection, "ABANDONED_AFTER_SECONDS", -5)
    store.count_used_bytes()
    assert list_unfinished_uploads(s3) == others


@pytest.mark.slow
def test_a_data_set_and_its_result_are_stored_read_and_deleted(s3):
    files = FileStore("s3://whyserve/whole", s3.options)
    stored = DatasetStore(files).get_dataset(add_arrays(files, X).id)
    ResultStore(files).write_result(stored.info.id, "a" * 24, b"rules", {})
    assert np.array_equal(np.concatenate(list(stored.iter_batches(5))), X)
    assert ResultStore(files).read_result(stored.info.id, "a" * 24).message == b"rules"
    stored.delete()
    assert not any(map(files.list_sizes, ("blobs", "datasets", "results")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bucket", "change", "cause"), [("whyserve", {"secret": "wrong"}, "signature"), ("absent", {}, "bucket")]
)
def test_a_wrong_key_or_bucket_is_named(s3, bucket, change, cause):
    with pytest.raises(Unavailable, match=cause):
        add_arrays(FileStore(f"s3://{bucket}/state", s3.options | change), X)


@pytest.mark.slow
def test_an_unresponsive_store_is_reported_within_the_default_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        files, started = (
            FileStore("s3://whyserve/state", build_options(silent.getsockname()[1])),
            time.monotonic(),
        )
        with pytest.raises(Unavailable, match=r"(?i)timeout"):
            DatasetStore(files).get_dataset("a" * 32)
    assert time.monotonic() - started < 30


def test_an_outage_is_unavailable_with_its_cause(tiny_root):
    options = build_options(find_free_port()) | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    with (
        serve_in_process(tiny_root, state="s3://whyserve/state", storage_options=options) as server,
        whyserve.Client(server.address) as client,
    ):
        id = "a" * 32
        for call in (
            client.list_datasets,
            lambda: client.delete_dataset(id),
            lambda: client.audit("tiny", id),
        ):
            with pytest.raises(whyserve.Unavailable, match="Could not connect") as raised:
                call()
            assert raised.value.reason == "STORE_UNAVAILABLE" and "127.0.0.1" not in raised.value.message
        assert client.explain_text("tiny", "good fun").words
