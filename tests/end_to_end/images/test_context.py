"""Context shortcuts through a server, in the reports and in the gate."""

import numpy as np
import pytest

from tests.support.photo_models import write_photo_model
from tests.support.scenes import assign_settings, create_scenes
from tests.support.servers import serve_in_process
from whyserve import Client
from whyserve.cli.audit_view import print_audit
from whyserve.findings import Finding
from whyserve.gates import GatePolicy

pytestmark = pytest.mark.slow

LABELS = np.arange(160) % 2
SETTINGS = assign_settings(LABELS, 9)


@pytest.fixture(scope="module")
def audit_scenes(tmp_path_factory):
    """The model predicts the colour that covers most of the image, which is the setting's."""
    root = tmp_path_factory.mktemp("models")
    write_photo_model(root / "colours")
    with serve_in_process(root, job_nice=0) as server, Client(server.address) as client:
        yield lambda data: client.audit("colours", data, method="cred", reliance=True)


def list_failures(audit, baseline=None, exempt=(), **options):
    policy = GatePolicy(fail_on_shortcut=True, exempt_classes=["blue", *exempt], **options)
    return [check.name for check in policy.evaluate_audit(audit.message, baseline).checks if not check.passed]


def test_a_context_shortcut_fails_the_gate_until_it_is_accepted(audit_scenes, capsys):
    images = create_scenes(LABELS, SETTINGS)
    # The duplicates are outside the tested sample, but in the groups' rows.
    audit = audit_scenes((np.concatenate([images, images[:10]]), np.concatenate([LABELS, LABELS[:10]])))
    red, green = audit.shortcuts
    assert (red.kind, red.class_index, red.context.other_class_index) == ("context", 0, 1)
    assert red.context.counterexamples == green.context.other_counterexamples
    assert red.context.usual.accuracy > 0.9 and red.context.counterexamples.accuracy < 0.3
    assert len({*range(0, 160, 18), 160} ^ set(red.context.counterexamples.rows)) <= 3
    assert "Counterexamples, red in the context of green" in audit.html()
    print_audit(audit.message)
    assert "predicts red from its usual context" in capsys.readouterr().out

    assert list_failures(audit) == ["shortcuts"]
    red.text = "a red field"
    assert not list_failures(audit, accepted=[Finding("red", "context"), Finding("green", "context")])
    assert not list_failures(audit, baseline=audit.message)


def test_confounded_classes_are_not_called_clean(audit_scenes):
    audit = audit_scenes((create_scenes(LABELS, LABELS), LABELS))
    assert [finding.class_index for finding in audit.confounded] == [0, 1] and not audit.shortcuts
    page = audit.html()
    assert "Collect images of red in the context of green" in page and "No shortcut detected" not in page
    assert list_failures(audit) == ["context_coverage"] and not list_failures(audit, exempt=["red", "green"])


def test_predictions_that_follow_a_context_fail_the_gate_without_labels(audit_scenes):
    audit = audit_scenes(create_scenes(LABELS, SETTINGS))
    assert list_failures(audit) == ["context_coverage"] and "Label the images" in audit.html()
    assert "context" not in audit.shortcut_kinds and "Context shortcuts were not searched for" in audit.html()
