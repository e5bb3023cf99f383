"""CompareData and `whyserve drift` through a server."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest

from tests.support.naming_models import write_naming_model
from tests.support.photo_models import SIDE, write_photo_model
from tests.support.servers import serve_in_process
from tests.support.tiny_model import TOKENS, compute_probabilities, publish_version
from whyserve import Client, Drift, InvalidArgument
from whyserve.cli import main
from whyserve.v1 import drift_pb2
from whyserve_server.usecases.compare_data.summaries import build_timeline

CLASSES = ["no", "yes", "maybe"]
HOSTILE = "x<script>y"


def generate_texts(count, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(TOKENS[2:], random.integers(9, 14))) for _ in range(count)]


def generate_images(count, seed, red_count=0):
    """Green and blue noise. The first `red_count` have flat red blocks."""
    random = np.random.default_rng(seed)
    images = random.integers(0, 200, (count, SIDE, SIDE, 3), np.uint8) // np.uint8([4, 1, 1])
    images[:red_count] = 0
    images[:red_count, ..., 0] = random.integers(90, 256, (red_count, 4, 4)).repeat(8, 1).repeat(8, 2)
    return images


REFERENCE = generate_texts(150, 0)
CHANGED = [f"{text} {HOSTILE}" if row % 3 == 0 else text for row, text in enumerate(generate_texts(150, 1))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, naming_model = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("names")
    publish_version(root / "tiny", 1)
    write_photo_model(root / "colours")
    write_naming_model(naming_model / "1")
    with serve_in_process(root, job_nice=0, naming_model=str(naming_model)) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected_client:
        yield connected_client


@pytest.fixture
def run_drift(server, tmp_path, capsys):
    def run_command(texts, *flags):
        for name, rows in ("reference", REFERENCE), ("data", texts):
            (tmp_path / f"{name}.txt").write_text("\n".join(rows))
            flags += f"--{name}", tmp_path / f"{name}.txt"
        with pytest.raises(SystemExit) as exit_info:
            main(["drift", "tiny", "--server", server.address, *map(str, flags)])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.mark.slow
def test_a_new_phrase_is_named_and_fails_the_gate(run_drift, tmp_path):
    status, output, _ = run_drift(CHANGED, "--json", "--fail-on-drift", "--report", tmp_path / "drift.html")
    result = json.loads(output)
    assert status == 3 and result["drift_detected"] and "accuracy" not in result["current"]
    rates = {
        change["name"]: (change["reference_rate"], change["current_rate"]) for change in result["changes"]
    }
    assert rates[HOSTILE] == pytest.approx((0, 1 / 3), abs=0.02)
    assert any(name.startswith("unknown words ≥") for name in rates)
    assert {entry["name"] for entry in result["evidence"]} <= {*TOKENS, "(unknown words)"} and result[
        "evidence"
    ]
    page = (tmp_path / "drift.html").read_text()
    assert "<script>" not in page and "x&lt;script&gt;y</mark>" in page
    status, output, _ = run_drift(CHANGED)
    assert status == 0 and "(from the cache)" in output and "Drift detected" in output
    assert run_drift(CHANGED, "--report", tmp_path / "reference.txt")[0] == 2


@pytest.mark.slow
def test_repeated_requests_are_no_drift_and_add_no_rows(run_drift):
    retries = [f"dull dull plot {HOSTILE}" + " " * (count % 3) for count in range(200)]
    status, output, _ = run_drift(generate_texts(100, 2) * 3 + retries, "--fail-on-drift")
    assert status == 0 and "No drift detected" in output and "200 of the 500 current texts are" in output
    status, _, errors = run_drift(generate_texts(10, 3) * 40, "--fail-on-drift")
    assert status == 3 and "Too few rows" in errors and "the current data 10." in errors


@pytest.mark.slow
def test_accuracy_is_measured_on_the_distinct_labelled_rows(client):
    texts = generate_texts(120, 4)
    predicted = [int(compute_probabilities(1, text).argmax()) for text in texts[:40]]
    labels = [CLASSES[(index + (row < 10)) % 3] for row, index in enumerate(predicted)] + [None] * 80
    drift = client.compare_data("tiny", REFERENCE, (texts + texts[:5] * 9, labels + labels[:5] * 9))
    accuracy = drift.current.accuracy
    assert (accuracy.count, accuracy.value) == (40, 0.75) and not drift.reference.HasField("accuracy")
    assert (accuracy.lower_bound, accuracy.upper_bound) == pytest.approx(binomtest(30, 40).proportion_ci())
    assert drift.passed and "random sample" in drift.notes[-1]


@pytest.mark.slow
def test_new_images_are_described_and_named(client):
    drift = client.compare_data("colours", generate_images(100, 0), generate_images(100, 1, red_count=30))
    assert not drift.passed and drift.changes[0].description == "a painting"
    concepts = [change for change in drift.changes if change.kind == "concept"]
    concept = next(change for change in concepts if change.current_rate > change.reference_rate)
    assert (concept.reference_rate, concept.name.endswith("mostly predicted red")) == (0, True)
    assert all(example.row < 30 and example.png for example in concept.examples)
    assert any(change.name.startswith("flat colour area ≥") for change in drift.changes)
    red = [entry for entry in drift.evidence if entry.label == "red"]
    assert sum(entry.current_fraction - entry.reference_fraction for entry in red) == pytest.approx(0.3)
    assert "model-labelled" in drift.html()
    assert client.compare_data("colours", generate_images(100, 0), generate_images(60, 2)).passed
    assert not client.compare_data("colours", generate_images(1, 0), generate_images(1, 2)).passed


@pytest.mark.slow
@pytest.mark.parametrize("side", ["reference", "current"])
def test_deleting_either_data_set_deletes_the_result(server, client, side):
    drift = client.compare_data("tiny", generate_texts(20, 5), generate_texts(20, 6))
    state, name = Path(server.app.jobs.settings.state), drift.current.dataset.id
    assert list(state.glob(f"results/{name}/*/result.pb"))
    client.delete_dataset(getattr(drift, side).dataset.id)
    assert not list(state.glob(f"results/{name}/*"))
    assert not list(state.glob(f"links/*{name}*"))


@pytest.mark.slow
def test_invalid_requests_name_the_value(client):
    with pytest.raises(InvalidArgument, match=r"`significance` must be from 0.001 to 0.2; got nan"):
        client.compare_data("tiny", REFERENCE, CHANGED, significance=float("nan"))
    with pytest.raises(InvalidArgument, match="got texts as the reference, and images"):
        client.compare_data("tiny", REFERENCE, generate_images(5, 0))


def test_the_timeline_shows_when_a_change_began():
    times, rows = np.arange(240) * 1440.0, np.arange(240)[::-1]
    sample = SimpleNamespace(
        modality=SimpleNamespace(dataset=SimpleNamespace(times=times)),
        rows=rows,
        probabilities=np.tile([0.25, 0.75], (240, 1)),
        labelled_rows=np.array([0, 1, 239]),
        is_correct=np.array([True, False, False]),
    )
    periods = list(build_timeline(sample, rows[None] >= 150, is_reference=False))
    assert [(period.start_time, *period.change_rates) for period in periods] == [
        (day * 86_400, rate) for day, rate in enumerate([0, 0, 0.5, 1])
    ]
    assert [period.accuracy.count for period in periods] == [2, 0, 0, 1] and periods[0].accuracy.value == 0.5
    page = Drift(drift_pb2.Drift(timeline=periods, changes=[{"name": "new", "current_rate": 0.4}])).html()
    assert 'title="1970-01-03: 50.0% of 60"' in page
