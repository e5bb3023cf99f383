"""The order and wording of audit output, from hand-built messages."""

import pytest

from whyserve.cli.audit_view import print_audit
from whyserve.reports import summary, wording
from whyserve.results import Audit
from whyserve.v1 import audit_pb2

SHORTCUT = {"height": 2, "width": 3, "flip_share": 0.51, "evidence_share": 0.48}


def create_audit(**fields):
    classes = [{"label": "cat", "images": 9, "rule_count": 1}, {"label": "dog", "class_index": 1}]
    quality = {"holdout_images": 200, "holdout_fidelity": 0.95, "model_accuracy": 0.9, "coverage": 1}
    return audit_pb2.Audit(
        classes=classes,
        rules=[{"is_default": True}],
        quality=quality | fields.pop("quality", {}),
        image_height=8,
        image_width=8,
        **fields,
    )


@pytest.fixture
def audit():
    return create_audit(
        quality={
            "model_holdout_accuracy": 0.91,
            "holdout_accuracy": 0.77,
            "use": {"changed_without": 1, "kept_alone": 0.96},
        },
        errors={
            "images": 200,
            "wrong": 18,
            "accuracy_bound": 0.87,
            "recalls": [
                {"images": 183, "recall": 0.92, "recall_bound": 0.88},
                {"class_index": 1, "images": 17, "recall": 0.82, "recall_bound": 0.6},
            ],
            "confusions": [{"labelled": 1, "images": 3, "share": 0.18}],
        },
        shortcuts=[SHORTCUT | {"kind": "mark", "data_share": 0.9, "lost_share": 0.15}],
    )


@pytest.fixture(params=["html", "terminal"])
def render_audit(request, capsys):
    def render_output(audit):
        if request.param == "html":
            return Audit(audit).html().partition("<main>")[2]
        print_audit(audit)
        return capsys.readouterr().out

    return render_output


def test_findings_give_the_metric_the_sample_size_and_the_bound(audit):
    assert list(summary.list_findings(audit)) == [
        "Shortcut detected for class cat.",
        "18% of dog examples are predicted cat.",
    ]
    assert "Lowest recall: dog, 82% (n=17, 95% lower bound 60%)." in summary.describe_accuracy(audit)


def test_findings_precede_the_rules_and_their_metrics(audit, render_audit):
    output = render_audit(audit)
    findings = "Shortcut detected", "Inserting it flips 51%", "Removing it flips 15%", "accuracy is 91.0%"
    rule_metrics = "rules approximate the model", "77.0%", "flips 100% of predictions", "OTHERWISE"
    assert max(map(output.index, findings)) < min(map(output.index, rule_metrics))


def test_the_rules_accuracy_is_attributed_to_the_rules(audit):
    assert wording.describe_rule_accuracy(audit) == (
        "The rules' accuracy against the labels is 77.0% on the hold-out (the model has 91.0%)."
    )


def test_unset_metrics_are_not_reported_as_zero(render_audit):
    output = render_audit(create_audit(shortcuts=[SHORTCUT], shortcuts_checked=True))
    assert "a region (rows 0 to 1, columns 0 to 2)" in output and "accuracy was not measured" in output
    for claim in "present in", "Removing it", "lower bound 0", "not searched for":
        assert claim not in output


def test_a_skipped_shortcut_search_is_not_reported_as_no_shortcut(render_audit):
    output = render_audit(create_audit())
    assert "Shortcuts were not searched for." in output
    assert "No shortcut" not in output and "<b>0</b>" not in output
