"""The manifests, built by kustomize and applied to a real API server. No pod is run."""

import json
import re
import ssl
import urllib.request
from contextlib import suppress
from urllib.error import HTTPError

import pytest
import yaml

from tests.support.servers import PROJECT, find_free_port, run_process, wait_until
from tests.support.tools import require_program, run_command
from whyserve_server.runtime.settings import Settings

OVERLAYS = ["volumes", "s3"]
TOKEN = "test-administrator"


def build_manifests(overlay):
    return list(
        yaml.safe_load_all(
            run_command(require_program("kustomize"), "build", PROJECT / "deploy/kubernetes" / overlay)
        )
    )


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory, pki):
    """A function that sends one request to the API server and returns the reply's warnings."""
    directory = tmp_path_factory.mktemp("kubernetes")
    (directory / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    store, peer, port = (
        f"http://127.0.0.1:{find_free_port()}",
        f"http://127.0.0.1:{find_free_port()}",
        find_free_port(),
    )
    etcd = [
        require_program("etcd"),
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api_server = [
        require_program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={pki.server.cert}",
        f"--tls-private-key-file={pki.server.key}",
        f"--token-auth-file={directory / 'tokens.csv'}",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={pki.server.cert}",
        f"--service-account-signing-key-file={pki.server.key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    context = ssl.create_default_context(cafile=pki.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )

    def send_request(path, body=None):
        request = urllib.request.Request(
            f"https://127.0.0.1:{port}{path}",
            json.dumps(body).encode() if body else None,
            {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"},
        )
        with opener.open(request) as reply:
            return reply.headers.get_all("Warning", [])

    def is_ready():
        assert process.poll() is None, (directory / "api.log").read_text()
        with suppress(OSError):
            return send_request("/readyz") == []

    with run_process(etcd, directory / "etcd.log"), run_process(api_server, directory / "api.log") as process:
        wait_until(is_ready, 180, interval=0.5)
        yield send_request
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts_them_under_the_restricted_policy(kubernetes, overlay):
    def create_resource(item):
        group = "api" if item["apiVersion"] == "v1" else "apis"
        path = f"/{group}/{item['apiVersion']}/namespaces/{overlay}/{item['kind'].lower()}s"
        return kubernetes(f"{path}?fieldValidation=Strict", item)

    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    kubernetes("/api/v1/namespaces", {"metadata": {"name": overlay, "labels": labels}})
    items = {item["kind"]: item for item in build_manifests(overlay)}
    assert items.keys() >= {"Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    assert [warning for item in items.values() for warning in create_resource(item)] == []
    items["Deployment"]["spec"]["replicaz"] = 2
    with pytest.raises(HTTPError, match="400"):
        create_resource(items["Deployment"])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_their_variables_are_settings(overlay):
    (variables,) = [item["data"] for item in build_manifests(overlay) if item["kind"] == "ConfigMap"]
    setting_names = {
        name.removeprefix("WHYSERVE_").lower() for name in variables if name.startswith("WHYSERVE_")
    }
    assert {"access_file", "tls_cert"} <= setting_names <= Settings.model_fields.keys()


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_pod_requests_the_memory_that_an_audit_was_measured_to_need(overlay):
    measured = float(re.search(r"peaks at ([\d.]+) GiB", (PROJECT / "docs/deployment.md").read_text())[1])
    (deployment,) = [item for item in build_manifests(overlay) if item["kind"] == "Deployment"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert float(container["resources"]["requests"]["memory"].removesuffix("Gi")) > measured
