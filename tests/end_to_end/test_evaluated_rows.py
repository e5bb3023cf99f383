"""Which rows a text audit measures, and that what it could not measure passes no gate."""

import csv
import json
from itertools import permutations

import pytest

from tests.end_to_end.test_text_audit import write_version
from tests.support.servers import serve_in_process
from whyserve import Client
from whyserve.cli import main

pytestmark = pytest.mark.slow

FILLERS = ["the", "film", "tea", "milk", "ann"]
TEXTS = [f"{word} {' '.join(rest)}" for rest in permutations(FILLERS, 4) for word in ("good", "bad")]
PREDICTED = [1, 0] * (len(TEXTS) // 2)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluated_rows")
    write_version(root / "reviews/1", 0)
    with serve_in_process(root, job_nice=0) as running:
        yield running


@pytest.fixture
def run_command(server, tmp_path, capsys):
    def run_with_rows(arguments, rows, header=("text", "label")):
        with (tmp_path / "data.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--data", str(tmp_path / "data.csv"), "--server", server.address])
        return exit_info.value.code, *(" ".join(text.split()) for text in capsys.readouterr())

    return run_with_rows


def test_without_a_split_every_labelled_row_is_evaluated(server):
    labels = [1 - label if row < 36 else label for row, label in enumerate(PREDICTED)]
    with Client(server.address) as client:
        comparison = client.compare_versions("reviews", 1, 1, (TEXTS, labels))
        page = client.audit("reviews", (TEXTS, labels)).html()
    errors, quality = comparison.after.errors, comparison.after.quality
    assert (errors.images, errors.wrong, errors.on_all_rows) == (240, 36, True)
    assert [recall.recall for recall in errors.recalls] == [0.85, 0.85]
    assert [change.holdout_accuracy_after for change in comparison.classes] == [0.85, 0.85]
    assert (quality.model_holdout_accuracy, quality.holdout_images) == (0.85, 48)
    assert "85.0% on all 240 labelled texts" in page and "on all 240 labelled texts" in comparison.html()


def test_templated_texts_pass_no_accuracy_gate(run_command):
    rows = [(f"{TEXTS[row % 10]} #{100_000 + row}", PREDICTED[row % 10]) for row in range(2000)]
    status, _, stderr = run_command(["audit", "reviews", "--min-accuracy", 0.95], rows)
    assert status == 3 and "100.00% on 10 texts" in stderr and "not counted: 1,990" in stderr


@pytest.mark.parametrize("command", [("audit", "reviews"), ("compare", "reviews", 1, 1)])
def test_untested_neutral_words_fail_the_gate(run_command, tmp_path, command):
    (tmp_path / "words.txt").write_text("tea/milk\nhe/she\nann/ann?\n")
    arguments = [*command, "--fail-on-shortcut", "--neutral", tmp_path / "words.txt", "--json"]
    status, stdout, stderr = run_command(arguments, zip(TEXTS, PREDICTED, strict=True))
    audit = json.loads(stdout).get("after") or json.loads(stdout)
    groups = [group["words"] for group in audit["text"]["untested_neutral_groups"]]
    assert groups == [["he", "she"], ["ann", "ann?"]] and not audit["shortcuts_checked"]
    assert status == 3 and "were not tested" in stderr


@pytest.mark.parametrize(("test_labels", "gap"), [([0, 0, 1, 1] * 25, "50.0"), ([0, 1] * 50, "100.0")])
def test_failing_on_the_test_split_is_a_failed_gate(run_command, tmp_path, test_labels, gap):
    rows = list(zip(TEXTS, PREDICTED[:140] + test_labels, ["train"] * 140 + ["test"] * 100, strict=True))
    header, report = ("text", "label", "split"), tmp_path / "report.html"
    status, stdout, _ = run_command(["audit", "reviews", "--report", report], rows, header)
    assert status == 0 and f"a gap of {gap} points" in stdout and f"a gap of {gap}" in report.read_text()
    status, _, stderr = run_command(["audit", "reviews", "--min-fidelity", 0.1], rows, header)
    assert status == 3 and "does not fit the test labels" in stderr
