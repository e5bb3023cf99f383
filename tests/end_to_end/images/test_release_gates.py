"""The gates on accuracy, recall and shortcuts, as a release pipeline meets them."""

import json

import numpy as np
import pytest

from tests.support.image_models import NAMES, PATCHED_CLASS, load_digit_images
from whyserve import InvalidArgument
from whyserve.findings import Finding, read_accepted_findings

LABELS = load_digit_images()[1]


@pytest.fixture
def run(whyserve, tmp_path):
    """Runs a command on the digits, of which each eight has a mark."""

    def run_command(*arguments, labels=LABELS):
        np.savez(
            tmp_path / "data.npz",
            x=load_digit_images(patched=True)[0],
            **({} if labels is None else {"y": labels}),
        )
        return whyserve(*arguments, "--data", tmp_path / "data.npz", "--method", "cred")

    return run_command


def test_accuracy_and_each_recall_must_be_shown(run):
    assert run("audit", "planted", "--min-accuracy", 0.9, "--min-recall", 0.7)[0] == 0
    status, _, err = run("audit", "planted", "--min-accuracy", 0.999)
    assert status == 3 and "Gate failed: accuracy is" in err
    labels = LABELS.copy()
    labels[labels == 3] = 2
    status, _, err = run("audit", "planted", "--min-recall", 0.7, "--trust-labels", labels=labels)
    assert status == 3 and "recall of two is" in err and "accuracy or recall in three" in err
    status, _, err = run("audit", "planted", "--min-accuracy", 0, labels=None)
    assert status == 3 and "has no labels" in err


def test_a_comparison_fails_only_on_a_new_shortcut(run):
    status, _, err = run("compare", "planted", 1, 2, "--fail-on-shortcut")
    assert status == 3 and "New shortcut detected for class eight: a mark" in err
    assert run("compare", "planted", 2, 2, "--fail-on-shortcut")[0] == 0
    assert run("compare", "planted", 2, 1, "--fail-on-shortcut")[0] == 0


def test_the_lines_that_a_failed_gate_prints_accept_that_shortcut_alone(run, tmp_path):
    gate, file = ("audit", "planted", "--fail-on-shortcut"), tmp_path / "accepted.toml"
    err = run(*gate)[2]
    file.write_text(err[err.index("[[accept]]") :])
    status, out, err = run(*gate, "--accept", file)
    assert (
        status == 0 and "Accepted: mark in eight" in err and "Shortcut: The model predicts eight from" in out
    )
    file.write_text('[[accept]]\nclass = "eight"\nkind = "mark"\nregion = [10, 10, 4, 4]')
    status, _, err = run(*gate, "--accept", file)
    assert status == 3 and "Accepted, but not found" in err


def test_an_unused_artifact_is_a_note_and_a_clean_result_lists_the_search_scope(run):
    status, out, _ = run("audit", "planted", "--version", 1, "--fail-on-shortcut")
    assert status == 0 and "images of class eight have a mark" in out and "No shortcut detected" in out
    assert (
        "Artifact kinds searched: mark, frame" in out and f"(128 images each): {NAMES[0]}, {NAMES[1]}" in out
    )


def test_a_shortcut_comes_with_its_evidence(run, tmp_path):
    out = run("audit", "planted", "--reliance", "--json", "--report", tmp_path / "report.html")[1]
    (shortcut,) = json.loads(out)["shortcuts"]
    inserted, removed = shortcut["carried"][0], shortcut["removed"][0]
    assert inserted["class_before"] != inserted["class_after"] == PATCHED_CLASS == removed["class_before"]
    assert removed["before"]["png"] != removed["after"]["png"]
    page = (tmp_path / "report.html").read_text()
    assert "Insertion: images of other classes" in page and "→ eight" in page


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("eight: mark", "line 1"),
        ('[accept]\nclass = "eight"', "only tables"),
        ('[[accept]]\nclass = "eight"', "either `kind` or `text`"),
        ('[[accept]]\nclass = 8\nkind = "mark"', "a string"),
        ('[[accept]]\nclass = "eight"\nkind = "mark"\nplace = 1', "the key `place`"),
        ('[[accept]]\nclass = "eight"\nkind = "mark"\nregion = [1, 2]', "top, left"),
    ],
)
def test_a_wrong_file_of_accepted_findings_names_the_cause(tmp_path, content, cause):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InvalidArgument, match=cause) as raised:
        read_accepted_findings(tmp_path / "file")
    assert raised.value.reason == "BAD_ACCEPT_FILE"


def test_any_name_survives_the_file(tmp_path):
    findings = [Finding('a "b"\n\\ é👍', "mark", region=(0, 1, 2, 3)), Finding("x", text="he → she")]
    (tmp_path / "file").write_text("\n".join(finding.to_toml() for finding in findings), encoding="utf-8-sig")
    assert read_accepted_findings(tmp_path / "file") == findings
