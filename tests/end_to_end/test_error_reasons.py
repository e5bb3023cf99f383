"""Triggers each error reason through the client."""

import errno
import logging
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

import whyserve
from tests.support import tiny_model
from tests.support.graph_models import (
    TEXT_CONFIG,
    compute_logits,
    create_weights,
    embed_ids,
    embed_strings,
    write_model,
)
from tests.support.image_models import PIXELS
from tests.support.servers import PROJECT, serve_in_process, wait_until
from tests.support.tf_serving import REAL_COMMAND, connect_client, start_tf_serving
from whyserve.errors import from_rpc_error
from whyserve.v1 import audit_pb2, dataset_pb2
from whyserve_server.api import app
from whyserve_server.errors import ServiceError
from whyserve_server.jobs.runner import JobRunner
from whyserve_server.processes.local import run_local_server
from whyserve_server.runtime import heartbeat
from whyserve_server.usecases.jobs import JobService

TEXT = "a good film"
IMAGES = np.random.default_rng(0).integers(0, 256, (400, 8, 8), np.uint8)
GREY = {"image": (tf.float32, [None, 8, 8, 1])}
NOT_LOADED = (grpc.StatusCode.NOT_FOUND, "Servable not found for request")
SERVICE = "/whyserve.v1.ExplainerService"


@contextmanager
def assert_error_reason(reason, kind=whyserve.WhyserveError):
    with pytest.raises(kind) as raised:
        yield
    assert raised.value.reason == reason, raised.value.message


@contextmanager
def start_client(root, **settings):
    """Models are loaded on demand, and nothing is polled during the test."""
    with (
        serve_in_process(root, max_warm_models=0, poll_seconds=600, job_nice=0, **settings) as server,
        whyserve.Client(server.address) as client,
    ):
        yield client


def classify_ids(ids):
    return tf.nn.softmax(compute_logits(embed_ids(ids)))


def apply_head(features, classes=3):
    scores = features @ create_weights(features.shape[-1], classes)
    return tf.nn.softmax(tf.nn.bias_add(scores, create_weights(classes)))


def compute_hidden_units(image):
    pixels = tf.reshape(image, [-1, np.prod(image.shape[1:])]) - 0.5
    return tf.nn.relu(tf.nn.bias_add(pixels @ create_weights(pixels.shape[1], 8), create_weights(8)))


def classify_with_two_hidden_layers(image):
    units = compute_hidden_units(image) @ create_weights(8, 6)
    return apply_head(tf.nn.relu(tf.nn.bias_add(units, create_weights(6))))


def classify_with_low_confidence(image):
    logits = compute_hidden_units(image) @ create_weights(8, 3, std=0.01)
    return tf.nn.softmax(tf.nn.bias_add(logits, create_weights(3, std=0.0001)))


def compute_two_outputs(image):
    units = compute_hidden_units(image)
    return {"scores": apply_head(units), "units": units}


def classify_with_convolution(image):
    return apply_head(
        tf.reduce_mean(tf.nn.relu(tf.nn.conv2d(image, create_weights(3, 3, 1, 8), 1, "VALID")), [1, 2])
    )


def classify_unpadded(text):
    windows = tf.nn.bias_add(
        tf.nn.conv1d(embed_strings(text), create_weights(2, 8, 6), 1, "VALID"), create_weights(6)
    )
    return apply_head(tf.reduce_max(tf.nn.relu(windows), axis=1))


def classify_with_unsaved_variable(ids):
    return tf.nn.softmax(compute_logits(embed_ids(ids)) + tf.compat.v1.Variable(tf.ones(3), collections=[]))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("reasons")
    models = {
        "text": (classify_ids,),
        "undescribed": (classify_ids, {"ids": (tf.int32, [None, 16])}, ""),
        "misdescribed": (
            classify_ids,
            {"ids": (tf.int32, [None, 16])},
            'classes = ["one", "two"]\n' + TEXT_CONFIG,
        ),
        "few_rows": (lambda ids: tf.nn.softmax(compute_logits(embed_ids(ids, rows=5))),),
        "counts": (lambda x: x @ create_weights(12, 3), {"x": (tf.float32, [None, 12])}),
        "per_token": (lambda ids: tf.nn.softmax(embed_ids(ids)),),
        "random": (lambda ids: tf.nn.softmax(compute_logits(tf.nn.dropout(embed_ids(ids), 0.5))),),
        "diverged": (
            lambda ids: tf.nn.softmax(compute_logits(tf.gather(create_weights(12, 8, std=np.nan), ids))),
        ),
        "unsaved": (classify_with_unsaved_variable,),
        "unpadded": (classify_unpadded, {"text": (tf.string, [None])}, ""),
        "image": (lambda image: apply_head(compute_hidden_units(image)), GREY, PIXELS),
        "twelve": (lambda image: apply_head(compute_hidden_units(image), 12), GREY, PIXELS),
        "direct": (lambda image: apply_head(tf.reshape(image, [-1, 64])), GREY, PIXELS),
        "two_images": (
            lambda a, b: apply_head(compute_hidden_units(a - b)),
            {"a": GREY["image"], "b": GREY["image"]},
            PIXELS,
        ),
        "convolved": (classify_with_convolution, GREY, PIXELS),
        "two_channels": (
            lambda image: apply_head(compute_hidden_units(image)),
            {"image": (tf.float32, [None, 8, 8, 2])},
            PIXELS,
        ),
        "deep_head": (classify_with_two_hidden_layers, GREY, PIXELS),
        "unconfident": (classify_with_low_confidence, GREY, PIXELS),
        "two_outputs": (compute_two_outputs, GREY, 'output = "scores"\n' + PIXELS),
    }
    for name, model in models.items():
        write_model(root / name, *model)
    shutil.copytree(root / "twelve/1", root / "image/0")
    (root / "empty").mkdir()
    return root


@pytest.fixture(scope="module")
def server(root):
    limits = {"max_text_chars": 99, "max_batch_texts": 2, "max_image_pixels": 999, "max_upload_bytes": 10**6}
    with serve_in_process(root, max_warm_models=0, job_nice=0, **limits) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with whyserve.Client(server.address) as client:
        yield client


@pytest.mark.parametrize(
    ("reason", "model", "text", "options"),
    [
        ("UNKNOWN_MODEL", "absent", TEXT, {}),
        ("UNKNOWN_VERSION", "text", TEXT, {"version": 9}),
        ("NO_VERSION", "empty", TEXT, {}),
        ("LABELS_NEED_TF_SERVING", "text", TEXT, {"version": "stable"}),
        ("NOT_A_TEXT_MODEL", "image", TEXT, {}),
        ("INCOMPLETE_CONFIG", "undescribed", TEXT, {}),
        ("BAD_CONFIG", "misdescribed", TEXT, {}),
        ("BAD_TOKENIZER", "few_rows", TEXT, {}),
        ("UNKNOWN_INPUT", "counts", TEXT, {}),
        ("NOT_A_CLASSIFIER", "per_token", TEXT, {}),
        ("NOT_DETERMINISTIC", "random", TEXT, {}),
        ("BROKEN_WEIGHTS", "diverged", TEXT, {}),
        ("NOT_SERVABLE", "unsaved", TEXT, {}),
        ("EMPTY_TEXT", "text", " \n", {}),
        ("TEXT_TOO_LONG", "text", "a" * 100, {}),
        ("TEXT_TOO_SHORT", "unpadded", "good", {}),
        ("BAD_ENCODING", "text", b"\xff".decode(errors="surrogateescape"), {}),
        ("BAD_CLASS", "text", TEXT, {"target": 3}),
        ("BAD_OPTION", "text", TEXT, {"below_confidence": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isupper() else "",
)
def test_explaining_a_text(client, reason, model, text, options):
    with assert_error_reason(reason):
        client.explain_text(model, text, **options)


@pytest.mark.parametrize(
    ("reason", "model", "data", "options"),
    [
        ("NOT_AN_IMAGE_MODEL", "text", IMAGES, {}),
        ("NO_FEATURE_LAYER", "direct", IMAGES, {}),
        ("INCOMPLETE_CONFIG", "two_images", IMAGES, {}),
        ("UNSUPPORTED_MODEL", "two_channels", IMAGES, {}),
        ("UNKNOWN_LAYER", "image", IMAGES, {"layer": "absent"}),
        ("UNKNOWN_DATASET", "image", "0" * 32, {}),
        ("BAD_DATA", "image", np.full((9, 8, 8), np.nan), {}),
        ("IMAGE_TOO_LARGE", "image", np.zeros((9, 40, 40), np.uint8), {}),
        ("UPLOAD_TOO_LARGE", "image", np.zeros((20_000, 8, 8), np.uint8), {}),
        ("BAD_IMAGE_SETTINGS", "image", IMAGES, {"pixels": (1, 1)}),
        ("WRONG_SHAPE", "image", IMAGES[:, :5], {}),
        ("WRONG_RANGE", "image", IMAGES * 9.0, {}),
        ("SINGLE_CLASS", "image", IMAGES[[0] * 30], {}),
        ("NO_RULES", "unconfident", IMAGES, {"method": "oas"}),
        ("UNKNOWN_CLASS", "image", (IMAGES, np.arange(400) % 7), {}),
    ],
)
def test_auditing(client, reason, model, data, options):
    with assert_error_reason(reason):
        client.audit(model, data, **options)


def test_oas_below_the_last_hidden_layer(client):
    (info,) = (info for info in client.list_models() if info.model.name == "deep_head")
    with assert_error_reason("HEAD_TOO_DEEP", whyserve.InvalidArgument):
        client.audit("deep_head", IMAGES, method="oas", layer=info.layers[-1].name)


@pytest.mark.parametrize(
    ("reason", "model", "method"),
    [
        ("NO_DENSE_FEATURE_LAYER", "convolved", "similarity"),
        ("NOT_PRUNABLE", "two_outputs", "similarity"),
        ("NOT_PRUNABLE", "two_outputs", "auto"),
    ],
)
def test_pruning(client, tmp_path, reason, model, method):
    with assert_error_reason(reason):
        client.prune_model(model, IMAGES, tmp_path / "out", method=method)


def test_numbered_directories_of_a_model_without_class_names(client, tmp_path):
    for index, image in enumerate(IMAGES[:120]):
        (tmp_path / str(index % 12)).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"{index % 12}/{index}.png")
    with assert_error_reason("AMBIGUOUS_CLASSES"):
        client.audit("twelve", tmp_path)


def test_requests_that_start_no_job(client):
    with assert_error_reason("DIFFERENT_CLASSES"):
        client.compare_versions("image", 0, 1, IMAGES)
    with assert_error_reason("UNKNOWN_JOB"):
        client.cancel_job("0" * 24)


def test_an_undecodable_image_file(client):
    with assert_error_reason("BAD_IMAGE"):
        client.explain_image("image", b"no picture", IMAGES, method="cred")


def test_messages_that_the_client_would_not_send(server, client):
    image = audit_pb2.ExplainImageRequest(model={"name": "image"}, options={"seed": 7})
    image.image, image.layout.type = IMAGES[0].tobytes(), dataset_pb2.PIXEL_TYPE_UINT8
    image.layout.shape[:] = 8, 8
    image.dataset_id = client.upload_dataset(IMAGES).id
    with grpc.insecure_channel(server.address) as channel:
        for reason, rpc, message in [
            ("BAD_MESSAGE", "ExplainText", b"\x12\x02\xff\xfe"),
            ("BATCH_SIZE", "BatchExplainText", b""),
            ("NOT_AUDITED", "ExplainImage", image.SerializeToString()),
        ]:
            failure = channel.unary_unary(f"{SERVICE}/{rpc}").future(message).exception()
            assert from_rpc_error(failure, server.address).reason == reason


def test_a_cancelled_call_is_logged(server, caplog):
    caplog.set_level(logging.INFO)
    done = threading.Event()
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_unary(f"{SERVICE}/UploadDataset").future(iter(done.wait, True))
        wait_until(lambda: server.app.streams.open_count)
        call.cancel()
        done.set()
    logged = wait_until(lambda: [record for record in caplog.records if record.msg == "call failed"])
    assert logged[0].fields["reason"] == "CALL_ENDED"


def test_a_pruned_model_that_does_not_arrive(monkeypatch, root, tmp_path):
    monkeypatch.setattr(JobService, "prune_model", lambda *_: iter(()))
    with start_client(root) as client, assert_error_reason("BAD_DOWNLOAD"):
        client.prune_model("image", IMAGES, tmp_path / "out")


def test_credentials_and_settings(root, tmp_path):
    file, token = tmp_path / "access.toml", "sixteen-letters-or-more"
    file.write_text(f'[[caller]]\nname = "reader"\ntoken = "{token}"\n')
    with serve_in_process(root, max_warm_models=0, access_file=file) as server:
        for reason, sent in [
            ("MISSING_CREDENTIAL", None),
            ("WRONG_CREDENTIAL", "x"),
            ("MISSING_RIGHT", token),
        ]:
            with whyserve.Client(server.address, token=sent) as client, assert_error_reason(reason):
                client.list_jobs()
    file.write_text("[[caller")
    with assert_error_reason("BAD_ACCESS_FILE", ServiceError), start_client(root, access_file=file):
        pass
    with assert_error_reason("BAD_SETTINGS"), run_local_server(str(tmp_path / "absent")):
        pass


def test_model_files_that_cannot_be_fetched(monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    MemoryFileSystem().pipe("/unfetchable/text/1/saved_model.pb", b"")
    monkeypatch.setattr(MemoryFileSystem, "get_file", raise_permission_error)
    with start_client("memory://unfetchable") as client, assert_error_reason("UNREADABLE_FILES"):
        client.explain_text("text", TEXT)


def test_model_files_that_change(root, tmp_path, monkeypatch):
    def load_during_a_copy(name, version, directory):
        (directory / "late").write_text("")
        return load(name, version, directory)

    shutil.copytree(root / "text", tmp_path / "text")
    load = app.load_any_model
    monkeypatch.setattr(app, "load_any_model", load_during_a_copy)
    with start_client(tmp_path) as client, assert_error_reason("MODEL_CHANGING"):
        client.explain_text("text", TEXT)


def job_out_of_memory(job):
    raise MemoryError


@pytest.mark.slow
def test_jobs_that_fail_in_their_process(root, tmp_path, monkeypatch):
    shutil.copytree(root / "image", tmp_path / "image")
    follow, target = JobRunner.stream_job, "tests.end_to_end.test_error_reasons:job_out_of_memory"
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)
    monkeypatch.setattr(
        JobRunner, "stream_job", lambda self, spec, *rest: follow(self, replace(spec, target=target), *rest)
    )
    with start_client(tmp_path) as client:
        client.list_models()
        (tmp_path / "image/1").rename(tmp_path / "image/gone")
        with assert_error_reason("MODEL_CHANGED"):
            client.audit("image", IMAGES, version=1)
        with assert_error_reason("OUT_OF_ROOM"):
            client.audit("image", IMAGES, version=0)


def start_audit(pool, client):
    """Return the call's future, its job and the job's process."""
    jobs, before = [], set(psutil.Process().children())
    call = pool.submit(client.audit, "image", IMAGES, on_progress=jobs.append)
    (process,) = wait_until(lambda: jobs and jobs[-1].id and set(psutil.Process().children()) - before)
    return call, jobs[-1], process


def test_jobs_that_are_stopped(root, monkeypatch):
    with ThreadPoolExecutor() as pool, start_client(root, max_waiting_jobs=0) as client:
        call, job, process = start_audit(pool, client)
        with assert_error_reason("TOO_MANY_JOBS"):
            client.audit("image", IMAGES, seed=1)
        client.cancel_job(job.id)
        with assert_error_reason("JOB_CANCELLED"):
            call.result()

        call, job, process = start_audit(pool, client)
        process.kill()
        with assert_error_reason("JOB_CRASHED"):
            call.result()

        call, job, process = start_audit(pool, client)
        process.suspend()
        monkeypatch.setattr(heartbeat, "HEARTBEAT_TIMEOUT_SECONDS", 0.5)
        with assert_error_reason("JOB_STALLED"):
            call.result()


def test_a_job_whose_server_stops(root, tmp_path):
    with ThreadPoolExecutor() as pool, start_client(root, state=str(tmp_path)) as client:
        start_audit(pool, client)
    with start_client(root, state=str(tmp_path)) as client:
        assert [job.error_reason for job in client.list_jobs()] == ["JOB_INTERRUPTED"]


def test_a_job_directory_of_another_user(root, tmp_path, monkeypatch):
    another_user = os.getuid() + 1
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: another_user)
    with start_client(root, state="memory://state") as client, assert_error_reason("BAD_STATE_FOLDER"):
        client.audit("image", IMAGES)


def test_a_damaged_store(server, client):
    state = Path(server.app.settings.state)
    before = set(state.glob("blobs/*"))
    id = client.upload_dataset(IMAGES[:333]).id
    for blob in set(state.glob("blobs/*")) - before:
        blob.unlink()
    with assert_error_reason("DAMAGED_DATASET"):
        client.audit("image", id)
    for ending in ("", ".format-1"):
        (state / f"datasets/{id}{ending}.json").write_text('{"format": 2}')
    with assert_error_reason("UNREADABLE_DATASET"):
        client.audit("image", id)
    with assert_error_reason("UNREADABLE_STORE"):
        client.upload_dataset(IMAGES[:333])


def test_a_full_store(root, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with start_client(root, data_quota_bytes=1000) as client:
        with assert_error_reason("QUOTA_EXCEEDED"):
            client.upload_dataset(IMAGES)
        monkeypatch.setattr(LocalFileSystem, "open", raise_disk_full)
        with assert_error_reason("DISK_FULL"):
            client.upload_dataset(IMAGES[:9])


@pytest.mark.slow
@pytest.mark.skipif(bool(REAL_COMMAND), reason="makes the double fail")
def test_a_version_that_tf_serving_unloads_during_a_job(root, tmp_path):
    def unload_model(job):
        if job.id:
            serving.double.on_predict = lambda _, context: context.abort(*NOT_LOADED)

    shutil.copytree(root / "image", tmp_path / "image")
    with (
        start_tf_serving(tmp_path) as serving,
        connect_client(tmp_path, serving.address, job_nice=0) as client,
        assert_error_reason("NOT_SERVED"),
    ):
        client.audit("image", IMAGES, on_progress=unload_model)


def test_what_tf_serving_lacks_or_has_otherwise(tiny_root, tmp_path):
    with start_tf_serving(tiny_root) as serving:
        with connect_client(tmp_path, serving.address) as client:
            with assert_error_reason("UNKNOWN_LABEL"):
                client.explain_text("tiny", TEXT, version="beta")
            with assert_error_reason("NO_LOCAL_FILES"):
                client.explain_text("tiny", TEXT)
        tiny_model.publish_version(tmp_path / "tiny", 2, seed=9)
        with connect_client(tmp_path, serving.address) as client, assert_error_reason("MODEL_MISMATCH"):
            client.explain_text("tiny", TEXT)


@pytest.mark.skipif(bool(REAL_COMMAND), reason="makes the double fail")
def test_tf_serving_that_fails(tiny_root):
    with start_tf_serving(tiny_root) as serving, connect_client(tiny_root, serving.address) as client:
        for reason, *status in [
            ("VERSION_CHANGING", *NOT_LOADED),
            ("TF_SERVING_REFUSED", grpc.StatusCode.FAILED_PRECONDITION, "Table not initialized"),
            ("TF_SERVING_UNAVAILABLE", grpc.StatusCode.INTERNAL, "Out of order"),
        ]:
            serving.double.on_predict = lambda _, context, status=status: context.abort(*status)
            with assert_error_reason(reason):
                client.explain_text("tiny", TEXT)
