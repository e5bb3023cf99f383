"""`GatePolicy` on constructed audits, without a server."""

import subprocess
import sys

import pytest

from whyserve.findings import Finding
from whyserve.gates import GatePolicy
from whyserve.v1.audit_pb2 import Audit

MARK = {"class_index": 1, "kind": "mark", "top": 0, "left": 0, "height": 4, "width": 4}
MINIMUMS = ("min_accuracy", "min_recall", "min_fidelity", "min_off_data_fidelity")
STRICT_POLICY = GatePolicy(**dict.fromkeys(MINIMUMS, 0.75), fail_on_shortcut=True)


def build_audit(**overrides):
    fields = {
        "classes": [{"class_index": 0, "label": "cat"}, {"class_index": 1, "label": "dog"}],
        "rules": [{}],
        "errors": {
            "images": 160,
            "wrong": 10,
            "accuracy_bound": 0.875,
            "recalls": [
                {"class_index": 0, "recall": 1, "recall_bound": 0.9375, "images": 80},
                {"class_index": 1, "recall": 0.875, "recall_bound": 0.75, "images": 80},
            ],
        },
        "quality": {
            "holdout_images": 160,
            "holdout_fidelity": 1,
            "holdout_fidelity_bound": 0.9375,
            "fitted_images": 640,
            "off_data_fidelity": 0.875,
            "off_data_fidelity_bound": 0.8125,
        },
    }
    return Audit(**fields | overrides)


def list_failures(policy, *audits):
    verdict = policy.evaluate_audit(*audits)
    failures = {check.name: check.failure for check in verdict.checks if not check.passed}
    assert verdict.passed == (not failures)
    return failures


def test_verdict_lists_each_check_with_threshold_value_and_bound():
    verdict = STRICT_POLICY.evaluate_audit(build_audit())
    assert verdict.passed
    assert {check.name: (check.threshold, check.value, check.lower_bound) for check in verdict.checks} == {
        "test_labels": (None, None, None),
        "accuracy": (0.75, 0.9375, 0.875),
        "recall:cat": (0.75, 1, 0.9375),
        "recall:dog": (0.75, 0.875, 0.75),
        "label_coverage": (0, 0, None),
        "fidelity": (0.75, 1, 0.9375),
        "fidelity_coverage": (0, 0, None),
        "off_data_fidelity": (0.75, 0.875, 0.8125),
        "shortcut_coverage": (0, 0, None),
        "shortcuts": (0, 0, None),
    }


def test_empty_policy_has_no_checks():
    assert (
        GatePolicy().evaluate_audit(build_audit(shortcuts=[MARK], errors={"fails_test_split": True})).checks
        == ()
    )


def test_value_and_lower_bound_must_both_reach_the_minimum():
    assert list_failures(GatePolicy(min_accuracy=0.9, min_recall=0.9), build_audit()) == {
        "accuracy": "hold-out accuracy is 93.75% on 160 images, with a 95% lower bound of 87.50%; "
        "the minimum is 90.00%. Add images.",
        "recall:dog": "recall of dog is 87.50%; the minimum is 90.00%.",
    }


@pytest.mark.parametrize("minimum", MINIMUMS)
def test_unmeasured_metric_fails_a_minimum_of_zero(minimum):
    for audit in (Audit(), Audit(rules=[{}])):
        _, check = GatePolicy(**{minimum: 0}).evaluate_audit(audit).checks
        assert (f"min_{check.name}", check.threshold, check.value, check.passed) == (minimum, 0, None, False)


def test_nan_fails():
    audit = build_audit()
    audit.quality.holdout_fidelity_bound = float("nan")
    assert list(list_failures(STRICT_POLICY, audit)) == ["fidelity"]


def test_unmeasured_class_fails_unless_exempt():
    audit = build_audit(classes_not_held_out=["dog"], classes_not_searched=["dog"])
    del audit.errors.recalls[1]
    options = {"min_recall": 0.5, "min_fidelity": 0.5, "fail_on_shortcut": True}
    assert list(list_failures(GatePolicy(**options), audit)) == [
        "label_coverage",
        "fidelity_coverage",
        "shortcut_coverage",
    ]
    assert list_failures(GatePolicy(**options, exempt_classes=["dog"]), audit) == {}


def test_shortcut_fails_unless_accepted_or_in_the_baseline():
    audit, finding = build_audit(shortcuts=[MARK]), Finding("dog", "mark", region=(0, 0, 4, 4))
    assert STRICT_POLICY.evaluate_audit(audit).failing_shortcuts == (finding,)
    assert list_failures(STRICT_POLICY, audit, build_audit())["shortcuts"].startswith("New shortcut")
    assert list_failures(STRICT_POLICY, audit, audit) == {}
    stale = Finding("cat", "frame")
    verdict = GatePolicy(fail_on_shortcut=True, accepted=[finding, stale]).evaluate_audit(audit)
    assert (verdict.passed, verdict.stale_accepted) == (True, (stale,))


def test_policy_does_not_import_the_command_line():
    script = "import sys, whyserve.gates; assert not {'typer', 'rich', 'whyserve.cli'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
