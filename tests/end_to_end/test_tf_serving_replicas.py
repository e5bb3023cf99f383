"""Several TF-Serving replicas at one address, in the middle of a roll-out."""

import os
import shutil
import signal
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

import whyserve
from tests.support import tiny_model
from tests.support.servers import wait_until
from tests.support.tf_serving import REAL_COMMAND, connect_client, start_load_balancer, start_tf_serving
from tests.support.tiny_model import is_prediction_of

pytestmark = pytest.mark.skipif(bool(REAL_COMMAND), reason="looks inside the double")
TEXT = "not a very good film and a dull plot"
ONLY = 'model_version_policy { specific { versions: %d } } version_labels { key: "stable" value: %d }'


def start_replicas(stack, root, name, route, **settings):
    """Replica 1 has only version 1, and replica 2 only version 2. `passes` lists which got each request."""
    replicas = {n: stack.enter_context(start_tf_serving(root, {name: ONLY % (n, n)})) for n in (1, 2)}
    passes = []
    for number, replica in replicas.items():
        replica.double.on_predict = lambda request, _, number=number: passes.append((number, request))
    if route == "balancer":
        address = stack.enter_context(start_load_balancer(*(replica.port for replica in replicas.values())))
    else:
        address = "ipv4:" + ",".join(replica.address for replica in replicas.values())
    client = stack.enter_context(connect_client(root, address, **settings))
    return SimpleNamespace(client=client, replicas=replicas, passes=passes)


@pytest.fixture(params=["balancer", "several addresses"])
def fleet(request, tiny_root):
    with ExitStack() as stack:
        yield start_replicas(stack, tiny_root, "tiny", request.param)


def test_every_call_succeeds_on_one_replica_and_both_get_calls(fleet):
    versions = Counter()
    for label in (None, "stable") * 24:
        fleet.passes.clear()
        response = fleet.client.explain_text("tiny", TEXT, version=label, method="deletion")
        assert is_prediction_of(response.model.version, TEXT, response)
        assert {number for number, _ in fleet.passes} == {response.model.version}
        versions[response.model.version] += 1
    assert versions.keys() == {1, 2}
    for version in (1, 2) * 12:
        response = fleet.client.explain_text("tiny", TEXT, version=version, method="deletion")
        assert is_prediction_of(version, TEXT, response)


def test_a_replica_that_dies_in_mid_explanation_fails_no_call(fleet):
    def stop_on_pinned_request(request, _):
        if request.model_spec.HasField("version") and request.inputs["ids"].tensor_shape.dim:
            dying = threading.Thread(target=fleet.replicas[2].double.stop_server)
            dying.start()
            dying.join(0.2)

    fleet.replicas[2].double.on_predict = stop_on_pinned_request
    for _ in range(40):
        assert is_prediction_of(1, TEXT, fleet.client.explain_text("tiny", TEXT, method="deletion"))


def test_renewed_connections_do_not_pile_up(fleet, monkeypatch):
    monkeypatch.setattr("whyserve_server.serving.tf_serving.connections._RENEWAL_SECONDS", 0)
    fleet.client.explain_text("tiny", TEXT)
    before = len(os.listdir("/dev/fd"))
    for _ in range(100):
        fleet.client.explain_text("tiny", TEXT)
    wait_until(lambda: len(os.listdir("/dev/fd")) < before + 50, timeout=5)


@pytest.mark.slow
def test_a_frozen_replica_is_left(tiny_root):
    with ExitStack() as stack:
        frozen = stack.enter_context(start_tf_serving(tiny_root, process=True))
        healthy = stack.enter_context(start_tf_serving(tiny_root))
        address = stack.enter_context(start_load_balancer(frozen.port, healthy.port))
        client = stack.enter_context(connect_client(tiny_root, address, tf_serving_timeout_seconds=1.5))
        client.explain_text("tiny", TEXT)
        frozen.process.send_signal(signal.SIGSTOP)
        stack.callback(frozen.process.send_signal, signal.SIGCONT)
        responses = []
        for _ in range(40):
            with suppress(whyserve.Unavailable):
                responses.append(client.explain_text("tiny", TEXT))
    assert len(responses) >= 38


@pytest.mark.slow
def test_a_job_finds_the_replica_that_has_its_version_under_its_served_name(tmp_path):
    tiny_model.publish_image_model(tmp_path / "theirs/live")
    shutil.copytree(tmp_path / "theirs/live/1", tmp_path / "theirs/live/2")
    directory = shutil.copytree(tmp_path / "theirs/live", tmp_path / "theirs/squares")
    (directory / "whyserve.toml").write_text('served_name = "live"\n[image]\npixels = [0, 1]\n')
    with ExitStack() as stack:
        fleet = start_replicas(stack, tmp_path / "theirs", "live", "balancer", job_nice=0)
        for version in (1, 2):
            fleet.passes.clear()
            fleet.client.audit("squares", tiny_model.generate_images(2500), version=version)
            rows = Counter()
            for number, request in fleet.passes:
                rows[number] += sum(size.size for size in request.inputs["x"].tensor_shape.dim[:1])
            assert rows[version] >= 2500
