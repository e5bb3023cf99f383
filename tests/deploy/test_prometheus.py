"""The alert rules and the dashboard, with a real Prometheus."""

import json
import re
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

import pytest
import yaml

import whyserve
from tests.support.servers import PROJECT, find_free_port, run_process, run_server, wait_until
from tests.support.tools import fetch_json, require_program, run_command
from whyserve_server.runtime.metrics import Metrics

pytestmark = pytest.mark.slow

PROMETHEUS_DIRECTORY = PROJECT / "deploy/prometheus"
RULES = yaml.safe_load((PROMETHEUS_DIRECTORY / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((PROJECT / "deploy/grafana/dashboard.json").read_text())["panels"]
DASHBOARD_QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def test_every_alert_is_quiet_when_all_is_well_and_fires_when_not():
    run_command(require_program("promtool"), "check", "config", PROMETHEUS_DIRECTORY / "prometheus.yml")
    run_command(require_program("promtool"), "test", "rules", PROMETHEUS_DIRECTORY / "alerts_test.yaml")
    tests = yaml.safe_load((PROMETHEUS_DIRECTORY / "alerts_test.yaml").read_text())["tests"]
    assert {test["alert_rule_test"][1]["alertname"] for test in tests} == {rule["alert"] for rule in RULES}


def test_every_metric_is_documented():
    page = (PROJECT / "docs/operations.md").read_text()
    assert [family.name for family in Metrics().registry.collect() if family.name not in page] == []


def test_prometheus_counts_calls_across_workers_and_every_query_has_data(tiny_root, tmp_path):
    prometheus, address = require_program("prometheus"), f"127.0.0.1:{find_free_port()}"

    def run_query(expression):
        reply = fetch_json(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        return [float(series["value"][1]) for series in reply["data"]["result"]] if reply else []

    def send_calls(times):
        for _ in range(times):  # Each client has its own connection, which may reach either worker.
            with whyserve.Client(server.address) as client:
                client.explain_text("tiny", "a good film")
                with suppress(whyserve.InvalidArgument):
                    client.explain_text("tiny", " ")

    with run_server(
        tiny_root, workers=2, log_level="debug", drift_references={"tiny": "traffic:14d..7d"}
    ) as server:
        job = {"job_name": "whyserve", "static_configs": [{"targets": [urlsplit(server.metrics_url).netloc]}]}
        config = tmp_path / "prometheus.yml"
        config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
        with run_process([prometheus, *flags, f"--web.listen-address={address}"], tmp_path / "log"):
            for total in (50, 100):
                send_calls(50)
                wait_until(lambda total=total: run_query("sum(whyserve_calls_total)") == [2 * total])
            assert run_query('sum(whyserve_calls_total{code="OK"})') == [100]
            assert {line["pid"] for line in server.find_log_records("call")} == set(server.get_worker_pids())
            (check,) = wait_until(lambda: server.find_log_records("drift check"))  # Once across workers.
            assert (check["status"], check["reason"]) == ("not_measured", "NO_TRAFFIC")
            for expression in DASHBOARD_QUERIES:
                values = run_query(expression.replace("$__rate_interval", "1m"))
                assert values, expression
                assert all(value >= 0 for value in values), expression
            for metric in {name for rule in RULES for name in re.findall(r"whyserve_\w+", rule["expr"])}:
                assert run_query(metric), metric
