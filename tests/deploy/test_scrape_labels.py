"""Alerts and dashboard queries work under any scrape configuration."""

import re

import pytest
import yaml

from tests.deploy.test_prometheus import DASHBOARD_QUERIES, PROMETHEUS_DIRECTORY, RULES
from tests.support.tools import require_program, run_command

# The target labels of the usual job for pods annotated with prometheus.io/scrape.
POD = {"job": "kubernetes-pods", "instance": "10.0.0.1:8601", "app_kubernetes_io_name": "whyserve"}
UNLABELLED_POD = {"job": "default/monitor", "instance": "10.0.0.2:8601"}
OTHER_POD = {"job": "kubernetes-pods", "instance": "10.0.0.3:80", "app_kubernetes_io_name": "shop"}
HEALTHY, FAILING, NEVER_UP, DELETED = (
    ("1x60", "1x60"),
    ("1x20 0x40", "1x20 stale"),
    ("0x60", None),
    ("1x20 stale", "1x20 stale"),
)


@pytest.mark.parametrize(
    ("targets", "expected_labels"),
    [
        ([(POD, HEALTHY), (OTHER_POD, NEVER_UP)], []),
        ([(UNLABELLED_POD, HEALTHY)], []),
        ([(POD, DELETED), (UNLABELLED_POD, HEALTHY)], []),
        ([(POD, FAILING)], [POD]),
        ([(POD, HEALTHY), (UNLABELLED_POD, FAILING)], [UNLABELLED_POD]),
        ([(POD, NEVER_UP), (UNLABELLED_POD, HEALTHY)], [POD]),
        ([(POD, DELETED), (OTHER_POD, NEVER_UP)], [{}]),
    ],
)
def test_the_down_alert_fires_only_for_failed_or_absent_replicas(tmp_path, targets, expected_labels):
    series = [
        {"series": name + "{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + "}", "values": values}
        for labels, samples in targets
        for name, values in zip(("up", "whyserve_workers_wanted"), samples, strict=True)
        if values
    ]
    (rule,) = [rule for rule in RULES if rule["alert"] == "WhyserveDown"]
    alerts = [
        {"exp_labels": labels | rule["labels"], "exp_annotations": rule["annotations"]}
        for labels in expected_labels
    ]
    check = {"eval_time": "45m", "alertname": "WhyserveDown", "exp_alerts": alerts}
    document = {
        "rule_files": [str(PROMETHEUS_DIRECTORY / "alerts.yaml")],
        "tests": [{"interval": "1m", "input_series": series, "alert_rule_test": [check]}],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(document))
    run_command(require_program("promtool"), "test", "rules", tmp_path / "test.yaml")


def test_other_queries_select_only_labels_that_whyserve_exports():
    queries = DASHBOARD_QUERIES + [rule["expr"] for rule in RULES if rule["alert"] != "WhyserveDown"]
    selected = {name for query in queries for name in re.findall(r'(\w+)(?:=|!=|=~|!~)"', query)}
    assert selected
    assert not selected & {"job", "instance", "namespace", "pod", "service", "app_kubernetes_io_name"}
