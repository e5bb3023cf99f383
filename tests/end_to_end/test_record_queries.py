"""Lookups, labels, exports, data sets of traffic, their access rules and their deletion."""

import csv
import json
import shutil
from datetime import UTC, datetime, timedelta
from itertools import product

import numpy as np
import pytest
from PIL import Image

import whyserve
from tests.support import tiny_model
from tests.support.servers import send_http_request, serve_in_process
from whyserve.cli import main
from whyserve_server.api.access import Permission
from whyserve_server.errors import InvalidInput
from whyserve_server.jobs.status_store import JobStatusStore
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.store.records.schema import Record
from whyserve_server.store.records.store import RetentionPolicy
from whyserve_server.usecases.records.drift_check import DriftChecker, Status

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::whyserve.WhyserveWarning")]

TOKENS = {"all": "a" * 16, "no records": "b" * 16}
TEXTS = [" ".join(words) for words in product(tiny_model.TOKENS[2:], repeat=3)][::7]
PIXELS = tiny_model.generate_images(3)


@pytest.fixture(scope="module")
def server(tiny_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("records")
    shutil.copytree(tiny_root / "tiny", directory / "models/tiny")
    tiny_model.publish_image_model(directory / "models/squares")
    rights = {"all": set(Permission), "no records": set(Permission) - {Permission.RECORDS}}
    (directory / "access.toml").write_text(
        "".join(
            f'[[caller]]\nname = "{name}"\ntoken = "{token}"\nrights = {sorted(map(str, rights[name]))}\n'
            for name, token in TOKENS.items()
        )
    )
    settings = {"record_rate": 1, "http_port": 0, "job_nice": 0, "access_file": directory / "access.toml"}
    with serve_in_process(directory / "models", state=str(directory / "state"), **settings) as server:
        server.state = directory / "state"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with whyserve.Client(server.address, token=TOKENS["all"], timeout=300) as client:
        yield client


@pytest.fixture
def run_cli(server, monkeypatch, capsys):
    monkeypatch.setenv("WHYSERVE_TOKEN", TOKENS["all"])

    def run(*arguments, expected_code=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--server", server.address])
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == expected_code, output.err
        return output

    return run


def send_request(server, path, body=None, caller="all", **headers):
    return send_http_request(server.url, path, body, {"Authorization": f"Bearer {TOKENS[caller]}", **headers})


def predict_text(server, text, request_id, version=1):
    ids = [*map(tiny_model.TOKENS.index, text.split()), *[0] * tiny_model.LENGTH][: tiny_model.LENGTH]
    path = f"/v1/models/tiny/versions/{version}:predict"
    assert send_request(server, path, {"instances": [ids]}, **{"x-request-id": request_id}).status == 200


def append_texts(server, texts, days_ago, prefix, **fields):
    """Store one record a second, and return the period that holds them."""
    start = datetime.now(UTC) - timedelta(days=days_ago)
    server.app.records.append_records(
        Record(f"{prefix}{index}", start + timedelta(seconds=index), "tiny", 1, text=text, **fields)
        for index, text in enumerate(texts)
    )
    return f"{start.isoformat()}..{(start + timedelta(hours=1)).isoformat()}"


def test_a_record_has_the_explanation_that_was_sent(client, run_cli):
    response = client.explain_text("tiny", "a good film", request_id="sent")
    (record,) = client.find_records("tiny", "sent")
    assert (record.explanation, record.prediction) == (response, response.prediction)
    assert not record.explained_on_demand

    document = json.loads(run_cli("records", "tiny", "--request-id", "sent", "--json").out)
    assert (document["request_id"], document["model"]) == ("sent", {"name": "tiny", "version": "2"})
    assert document["explanation"]["prediction"] == document["prediction"]
    assert "sent with the prediction" in run_cli("records", "tiny", "--request-id", "sent").out
    assert "sent" in run_cli("records", "tiny", "--period", "1h").out
    assert json.loads(run_cli("records", "tiny", "--limit", 1, "--json").out) == document
    assert client.find_records("tiny", period="2001-01-01") == []

    client.explain_text("tiny", "a good film", request_id="private", record=False)
    with pytest.raises(whyserve.NotFound) as error:
        client.find_records("tiny", "private")
    assert error.value.reason == "UNKNOWN_RECORD"


def test_a_prediction_is_explained_by_the_recorded_version_or_not_at_all(server, client):
    predict_text(server, "not a dull plot", "plain", version=1)
    (record,) = client.find_records("tiny", "plain")
    assert record.explained_on_demand
    assert record.explanation.ngrams == client.explain_text("tiny", "not a dull plot", version=1).ngrams

    (stored,) = server.app.records.find_records("tiny", "plain")
    for cause, fields in {
        "have changed": {"model_hash": "0" * 32},
        "version": {"version": 7},
        "explained signature": {"model_hash": ""},
        "does not reproduce": {"text": "very good fun"},
    }.items():
        request_id = cause.replace(" ", "-")
        server.app.records.append_records([stored._replace(request_id=request_id, **fields)])
        (record,) = client.find_records("tiny", request_id)
        assert record.explanation is None
        assert cause in record.notes[0]
        assert record.prediction.probabilities == list(stored.probabilities)


def test_images_are_explained_exported_and_sampled(server, client, run_cli, tmp_path):
    body = {"instances": (PIXELS[:2, :, :, None] / 255).tolist()}
    assert send_request(server, "/v1/models/squares:predict", body, **{"x-request-id": "pair"}).status == 200
    records = client.find_records("squares", "pair")
    assert [(record.row_index, record.explained_on_demand) for record in records] == [(0, True), (1, True)]
    assert "Image:" in run_cli("records", "squares", "--request-id", "pair").out

    client.explain_image("squares", PIXELS[2], request_id="array")
    expected = client.explain_image("squares", PIXELS[2], with_picture=True, record=False)
    assert client.find_records("squares", "array")[0].explanation.picture == expected.picture
    run_cli("records", "squares", "--export", tmp_path / "sample.csv")
    rows = list(csv.DictReader((tmp_path / "sample.csv").read_text("utf-8-sig").splitlines()))
    assert [row["request_id"] for row in rows] == ["pair", "pair", "array"]
    assert np.array_equal(Image.open(tmp_path / rows[2]["file_name"]), PIXELS[2])

    with pytest.warns(whyserve.WhyserveWarning, match="Excluded 1 sampled records whose input has another"):
        dataset = server.app.datasets.store.get_dataset(client.create_traffic_dataset("squares", "1h").id)
    assert np.allclose(next(dataset.iter_batches(9)).squeeze(), PIXELS[:2] / 255)
    assert not list(server.state.glob("blobs/*"))  # The first release would delete them.


def test_an_exported_sample_is_labelled_and_is_part_of_the_data_set(server, client, run_cli, tmp_path):
    period, path = append_texts(server, TEXTS, 3, "1e"), tmp_path / "sample.csv"
    notes = run_cli("records", "tiny", "--export", path, "--period", period, "--limit", 5).err
    assert f"Sampled 5 of {len(TEXTS)}" in notes
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    with path.open("w", newline="") as file:
        labelled_rows = [
            [*row[:2], label, *row[3:]] for row, label in zip(rows, ["Yes", "yes", "0", "no"], strict=False)
        ]
        csv.writer(file, delimiter=";").writerows([header, *labelled_rows, rows[4], ["other", 0, "no", ""]])
    output = run_cli("records", "tiny", "--labels", path)
    assert "Labelled 4 records" in output.out
    assert "no record matches: other" in output.err

    info = client.create_traffic_dataset("tiny", period, limit=20)
    dataset = server.app.datasets.store.get_dataset(info.id)
    labels = zip(dataset.read_texts(), dataset.labels, strict=True)
    assert {text: info.class_names[label] for text, label in labels if label >= 0} == {
        row[3]: label for row, label in zip(rows, ["yes", "yes", "no", "no"], strict=False)
    }
    seconds = [int(request_id.removeprefix("1e")) for request_id in dataset.request_ids]
    assert np.allclose(np.diff(dataset.times), np.diff(seconds))
    assert client.create_traffic_dataset("tiny", period, limit=20).id == info.id
    assert not any(record.label for record in client.sample_records("tiny", period=period))


def test_a_label_must_identify_one_example_and_one_class(client):
    client.explain_texts("tiny", ["good", "bad"], request_id="batch")
    for request_id, text in [("retry", "good"), ("retry", "good"), ("reused", "good"), ("reused", "bad")]:
        client.explain_text("tiny", text, request_id=request_id)
    for labels, reason in [
        ({"retry": "yes", "batch": "yes"}, "BAD_DATA"),
        ({"retry": "yes", ("retry", 0): "no"}, "BAD_DATA"),
        ({"retry": "yes", ("batch", 0): "perhaps"}, "UNKNOWN_CLASS"),
        ({("batch", 2): "yes"}, "UNKNOWN_RECORD"),
    ]:
        with pytest.raises(whyserve.WhyserveError) as error:
            client.label_records("tiny", labels)
        assert error.value.reason == reason
    assert [record.label for record in client.find_records("tiny", "retry")] == ["", ""]

    response = client.label_records("tiny", {("batch", 1): 0, "retry": "yes", "reused": "yes"})
    assert (response.labelled_count, response.ambiguous_request_ids) == (3, ["reused"])
    assert [record.label for record in client.find_records("tiny", "batch")] == ["", "no"]
    assert [record.text for record in client.find_records("tiny", "batch", row_index=1)] == ["bad"]


def test_traffic_omits_what_a_data_set_would_misrepresent(server, client, run_cli):
    period = append_texts(server, ["good"], 5.001, "forced", forced=True)
    append_texts(server, ["good"], 5, "page", rpc="PageText")
    with pytest.raises(whyserve.NotFound, match=r"header forced.*from the page") as error:
        client.audit("tiny", f"traffic:{period}")
    assert error.value.reason == "NO_TRAFFIC"

    append_texts(server, ["good", "bad"], 5, "single")
    assert "2 texts classified" in run_cli("text", "tiny", "--file", f"traffic:{period}").out
    append_texts(server, ["good"], 5, "pair", text_pair="bad")
    assert client.create_traffic_dataset("tiny", period).image_count == 2


def test_an_audit_of_traffic_needs_the_right_and_is_deleted_with_a_record(server, client, run_cli):
    period = append_texts(server, [*TEXTS, "good film confidential"], 7, "audited")
    audit = json.loads(run_cli("audit", "tiny", "--data", f"traffic:{period}", "--json").out)
    dataset_id = audit["dataset"]["id"]
    (job,) = [job for job in client.list_jobs() if job.dataset_id == dataset_id]
    audit_path = f"/page/audits/{dataset_id}/{job.id}"

    with whyserve.Client(server.address, token=TOKENS["no records"]) as other:
        assert (list(other.list_datasets().datasets), other.list_jobs()) == ([], [])
        for call in (
            lambda: other.audit("tiny", dataset_id),
            lambda: other.audit("tiny", f"traffic:{period}"),
            lambda: other.compare_versions("tiny", 1, 2, dataset_id),
            lambda: other.explain_image("squares", PIXELS[0], dataset_id),
            lambda: other.compare_data("tiny", dataset_id, "0" * 32),
            lambda: other.delete_dataset(dataset_id),
            lambda: other.cancel_job(job.id),
        ):
            with pytest.raises(whyserve.PermissionDenied, match="`records`"):
                call()
    for caller, is_allowed in (("all", True), ("no records", False)):
        assert (
            dataset_id.encode() in send_request(server, "/page/audits", None, caller).content
        ) == is_allowed
        assert send_request(server, audit_path, None, caller).status == (200 if is_allowed else 403)

    unrelated = client.create_traffic_dataset("tiny", append_texts(server, TEXTS[:3], 8, "unrelated"))
    output = run_cli("records", "tiny", "--request-id", f"audited{len(TEXTS)}", "--delete", "--json")
    assert (json.loads(output.out)["record_count"], json.loads(output.out)["dataset_ids"]) == (
        1,
        [dataset_id],
    )
    assert send_request(server, audit_path).status == 404
    assert unrelated in client.list_datasets().datasets
    assert not any(b"confidential" in path.read_bytes() for path in server.state.rglob("*") if path.is_file())
    run_cli("records", "tiny", "--request-id", "never-recorded", "--delete", expected_code=1)


def test_a_deletion_during_sampling_leaves_no_copy(server, client, monkeypatch):
    period, store = append_texts(server, TEXTS[:3], 9, "raced"), server.app.datasets.store
    add_dataset = store.add_dataset

    def delete_then_add(*arguments, **options):
        server.app.records.delete_records("tiny", ["raced0"])
        return add_dataset(*arguments, **options)

    monkeypatch.setattr(store, "add_dataset", delete_then_add)
    assert client.create_traffic_dataset("tiny", period).image_count == 2
    assert not any("raced0" in dataset.request_ids for dataset in store.list_traffic_datasets())


def create_checker(server, reference, **settings):
    """Return a checker, as one worker has, and a function that returns the statuses that it exports."""
    app, metrics = server.app, Metrics()
    settings = app.settings.model_copy(update={"drift_references": {"tiny": reference}, **settings})
    checker = DriftChecker(app.traffic, app.jobs, app.records.files, settings, metrics)

    def list_statuses():
        checker.update_metrics()
        get_value = metrics.registry.get_sample_value
        return [
            name
            for name in Status
            if get_value("whyserve_drift_check_status", {"model": "tiny", "status": name})
        ]

    return checker, list_statuses


def test_a_scheduled_check_runs_once_and_its_result_follows_the_reference(server, client):
    reference = f"traffic:{append_texts(server, TEXTS, 11, 'reference')}"
    append_texts(server, [f"{text} #fail @{index}" for index, text in enumerate(TEXTS)], 0.5, "current")
    (checker, _), (other, list_statuses) = (create_checker(server, reference) for _ in range(2))
    lock = JobStatusStore(server.app.records.files).try_lock("drift-check")
    checker.run_due_checks(lambda: True)
    lock.release()
    assert list_statuses() == ["not_measured"]

    checker.run_due_checks(lambda: True)
    assert list_statuses() == ["drift"]
    other.run_due_checks(lambda: pytest.fail("the check ran again"))
    assert create_checker(server, reference, drift_interval_seconds=1e-9, job_seconds=1e-9)[1]() == ["failed"]

    (job,) = [job for job in client.list_jobs() if job.reference_id]
    assert list(server.state.glob(f"results/{job.dataset_id}/*/result.pb"))
    assert client.delete_records("tiny", "reference0").dataset_ids == [job.reference_id]
    assert not list(server.state.glob(f"results/{job.dataset_id}/*/result.pb"))


def test_a_check_without_a_result_is_never_reported_as_no_drift(server):
    append_texts(server, TEXTS[:20], 0.01, "recent")
    few_rows = f"traffic:{append_texts(server, TEXTS[:20], 12, 'few')}"
    for reference, expected in {
        "traffic:..2001-01-01": "not_measured",
        few_rows: "not_measured",
        "0" * 32: "failed",
    }.items():
        checker, list_statuses = create_checker(server, reference, drift_window="1h")
        checker.run_due_checks(lambda: True)
        assert list_statuses() == [expected]
    for reference in ("traffic:7d", "traffic:7d..1h", "reviews.csv"):
        with pytest.raises(InvalidInput, match="ends before `drift_window`"):
            create_checker(server, reference)


def test_a_data_set_expires_with_its_oldest_record(server, client):
    old, recent = (
        client.create_traffic_dataset("tiny", append_texts(server, TEXTS[:3], days, "aged"))
        for days in (25, 15)
    )
    server.app.records.write_policy(RetentionPolicy(20, 2**30))
    server.app.traffic.delete_expired_datasets()
    datasets = client.list_datasets().datasets
    assert (old in datasets, recent in datasets) == (False, True)
