"""Heat maps by occlusion: for graphs with no gradient, and for models that only TF-Serving has."""

import base64
import shutil
import time

import numpy as np
import pytest

from tests.support.photo_models import (
    CONFIG,
    create_patched_image,
    encode_image,
    locate_peak,
    write_photo_model,
)
from tests.support.servers import send_http_request, serve_in_process
from tests.support.tf_serving import connect_client, start_tf_serving
from whyserve import Client, FailedPrecondition, InvalidArgument
from whyserve.reports.image import page
from whyserve.v1 import audit_pb2
from whyserve_server.errors import ServiceError

pytestmark = pytest.mark.slow

RED = create_patched_image(4, 20)
PATCH_CELLS = (13, 14, 21, 22)  # Of the flattened 8 x 8 map.
FALLBACK_CAUSES = {"quantized": "gradient method", "xla": "gradient method", "zero_gradient": "all 0"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("occlusion")
    for network in (*FALLBACK_CAUSES, "pooled"):
        write_photo_model(root / network, network)
    for takes in ("files", "one_file"):
        write_photo_model(root / takes, "quantized", takes)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve_in_process(root, http_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def local(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def config_root(root, tmp_path_factory):
    """A model root with no versions."""
    directory = tmp_path_factory.mktemp("configs")
    (directory / "pooled").mkdir()
    shutil.copy(root / "pooled/whyserve.toml", directory / "pooled")
    return directory


@pytest.fixture(scope="module")
def serving(root):
    with start_tf_serving(root) as serving:
        yield serving


@pytest.fixture(scope="module")
def remote(config_root, serving):
    with connect_client(config_root, serving.address) as client:
        yield client


def assert_occlusion_peak(response):
    assert (response.heat_map_method, response.target_class) == (audit_pb2.HEAT_MAP_METHOD_OCCLUSION, 0)
    assert locate_peak(response.heat_map) == pytest.approx([0.25, 0.75], abs=0.07)


def post_explain(url, model, instance, **options):
    body = {"instances": [instance], "options": options}
    (explanation,) = send_http_request(url, f"/v1/models/{model}:explain", body).json()["explanations"]
    return explanation


@pytest.mark.parametrize("model", [*FALLBACK_CAUSES, "files", "one_file"])
def test_a_graph_with_no_gradient_falls_back_to_occlusion(local, model):
    response = local.explain_image(model, encode_image(RED), with_picture=True)
    assert_occlusion_peak(response)
    assert FALLBACK_CAUSES.get(model, "gradient method") in response.notes[0]
    assert "by occlusion</figcaption>" in page({"red": response})


def test_a_method_can_be_requested(local, server):
    assert local.explain_image("pooled", RED).heat_map_method == audit_pb2.HEAT_MAP_METHOD_GRADIENT
    response = local.explain_image("pooled", RED.astype(np.float32), heat_map_method="occlusion")
    assert_occlusion_peak(response)
    assert not response.notes
    explanation = post_explain(
        server.url, "pooled", RED.tolist(), heat_map_method="HEAT_MAP_METHOD_OCCLUSION"
    )
    assert explanation["heat_map_method"] == "HEAT_MAP_METHOD_OCCLUSION"
    assert explanation["heat_map"]["values"] == pytest.approx(list(response.heat_map.values), abs=1e-4)
    assert (
        post_explain(server.url, "pooled", RED.tolist(), heat_map_method=9)["error"]["reason"] == "BAD_OPTION"
    )
    with pytest.raises(FailedPrecondition) as raised:
        local.explain_image("xla", RED, heat_map_method="gradient")
    assert raised.value.reason == "UNSUPPORTED_MODEL"
    with pytest.raises(InvalidArgument, match="gradient, occlusion"):
        local.explain_image("pooled", RED, heat_map_method="lime")


def test_another_target_has_negative_attribution_on_the_patch(local):
    values = local.explain_image("xla", RED, target="blue").heat_map.values
    assert np.argmin(values) in PATCH_CELLS


def test_a_uniform_image_has_no_map_and_a_note(local):
    response = local.explain_image("xla", np.full_like(RED, 90))
    assert not response.HasField("heat_map") and not response.heat_map_method
    assert "uniform image" in response.notes[-1]


def test_a_failed_backward_pass_is_built_once(local, server):
    local.explain_image("quantized", RED)
    graph = server.app.registry.get_classifier("quantized", None, None).servable.graph
    op_count = len(graph.get_operations())
    local.explain_image("quantized", RED)
    assert len(graph.get_operations()) == op_count


def test_the_passes_stop_when_the_call_ends(server):
    request = audit_pb2.ExplainImageRequest(model={"name": "one_file"}, image=encode_image(RED))
    states = [False, True, True]
    with pytest.raises(ServiceError) as cancelled:
        server.app.images.explain(request, None, states.pop)
    with pytest.raises(ServiceError) as expired:
        server.app.images.explain(request, time.monotonic())
    assert (cancelled.value.reason, states, expired.value.reason) == ("CALL_ENDED", [], "DEADLINE_EXCEEDED")


def test_a_remote_model_has_the_map_of_its_local_copy_within_the_budget(local, remote, serving, monkeypatch):
    remote.explain_image("pooled", RED)
    requests = []
    monkeypatch.setattr(serving.double, "on_predict", lambda request, _: requests.append(request))
    response = remote.explain_image("pooled", RED)
    assert_occlusion_peak(response)
    expected = local.explain_image("pooled", RED, heat_map_method="occlusion")
    np.testing.assert_allclose(response.heat_map.values, expected.heat_map.values, atol=1e-4)
    assert [request.inputs["image"].tensor_shape.dim[0].size for request in requests] == [1, 100]
    assert requests[1].model_spec.version.value == response.model.version == 1


@pytest.mark.parametrize("model", ["files", "one_file"])
def test_a_remote_model_that_takes_files_needs_no_config(local, remote, model):
    file = encode_image(create_patched_image(12, 60, side=96))
    response = remote.explain_image(model, file, with_picture=True)
    assert_occlusion_peak(response)
    expected = local.explain_image(model, file).prediction.probabilities
    np.testing.assert_allclose(response.prediction.probabilities, expected, atol=1e-5)
    with pytest.raises(InvalidArgument, match="center_crop"):
        remote.explain_image(model, file, center_crop=1)


def test_a_remote_model_takes_an_array_in_place_of_a_file(remote):
    assert_occlusion_peak(remote.explain_image("files", RED))


def test_no_map_is_returned_if_jpeg_copies_get_another_prediction(remote, monkeypatch):
    from whyserve_server.image import remote_files

    monkeypatch.setattr(remote_files, "encode_jpeg", lambda *_, **__: encode_image(RED[..., ::-1].copy()))
    response = remote.explain_image("files", encode_image(RED))
    assert response.prediction.class_index == 0 and not response.HasField("heat_map")
    assert "re-encoding" in response.notes[0]


def test_what_a_remote_model_lacks_is_an_error(remote):
    with pytest.raises(FailedPrecondition, match=r"pixels = \[0, 1\]"):
        remote.explain_image("xla", RED)
    assert_occlusion_peak(remote.explain_image("xla", RED, pixels=(0, 255)))
    for call in (
        lambda: remote.explain_image("pooled", RED, heat_map_method="gradient"),
        lambda: remote.audit("pooled", np.stack([RED] * 60)),
    ):
        with pytest.raises(FailedPrecondition) as raised:
            call()
        assert raised.value.reason == "NO_LOCAL_FILES"


def test_a_kserve_predictor_makes_the_passes_over_rest(server, config_root):
    with serve_in_process(config_root, tf_serving=server.url, http_port=0, kserve_routes=True) as explainer:
        file = {"b64": base64.b64encode(encode_image(RED)).decode()}
        for model, instance in (("xla", RED.tolist()), ("pooled", file), ("files", file)):
            explanation = post_explain(explainer.url, model, instance)
            assert explanation.get("heat_map_method") == "HEAT_MAP_METHOD_OCCLUSION", explanation
            assert np.argmax(explanation["heat_map"]["values"]) in PATCH_CELLS


def test_with_batching_pixels_are_sent_and_unchecked_files_are_not(root, config_root, tmp_path):
    shutil.copytree(config_root, tmp_path, dirs_exist_ok=True)
    (tmp_path / "files").mkdir()
    (tmp_path / "files/whyserve.toml").write_text(CONFIG + "[image]\nsize = [32, 32]\n")
    with (
        start_tf_serving(
            root, {"pooled": "", "files": ""}, batching="max_batch_size { value: 50 }"
        ) as serving,
        connect_client(tmp_path, serving.address) as client,
    ):
        assert_occlusion_peak(client.explain_image("pooled", RED))
        with pytest.raises(FailedPrecondition, match="would fail a batch"):
            client.explain_image("files", encode_image(RED))
