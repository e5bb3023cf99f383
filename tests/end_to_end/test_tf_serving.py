"""Forward passes from TF-Serving: the double, or the real server that WHYSERVE_TEST_TF_SERVING starts."""

import shutil
import threading
import time
from contextlib import suppress

import grpc
import pytest

import whyserve
from tests.support import tiny_model
from tests.support.servers import find_free_port, serve_in_process, wait_until
from tests.support.tf_serving import REAL_COMMAND, connect_client, start_tf_serving
from tests.support.tf_serving_batching import QUEUE_FULL
from tests.support.tiny_model import is_prediction_of, publish_version

TEXT = "not a very good film and a dull plot"
CANARY = """
model_version_policy { all {} }
version_labels { key: "stable" value: %d }
version_labels { key: "canary" value: 2 }
"""
requires_double = pytest.mark.skipif(bool(REAL_COMMAND), reason="looks inside the double")


@pytest.fixture(scope="module")
def canary(tiny_root):
    with (
        start_tf_serving(tiny_root, {"tiny": CANARY % 1}) as serving,
        connect_client(tiny_root, serving.address) as client,
    ):
        yield serving, client


@pytest.fixture(scope="module")
def local_client(tiny_root):
    with serve_in_process(tiny_root, poll_seconds=3600) as server, whyserve.Client(server.address) as client:
        yield client


@pytest.fixture
def serving(canary):
    yield canary[0]
    canary[0].write_config(tiny=CANARY % 1)
    if canary[0].double:
        canary[0].double.on_predict = canary[0].double.on_metadata = None


@pytest.fixture
def client(canary):
    return canary[1]


@pytest.fixture
def root_copy(tiny_root, tmp_path):
    return shutil.copytree(tiny_root, tmp_path / "root")


@pytest.mark.parametrize(("requested", "version"), [(None, 2), (1, 1), ("stable", 1), ("canary", 2)])
@pytest.mark.parametrize("method", ["lrp", "deletion"])
def test_the_version_that_predicted_is_the_one_explained(client, local_client, requested, version, method):
    response = client.explain_text("tiny", TEXT, version=requested, method=method)
    assert response.model.version == version
    assert is_prediction_of(version, TEXT, response)
    expected = local_client.explain_text("tiny", TEXT, version=version, method=method)
    relevances = [word.relevance for word in expected.words]
    assert [word.relevance for word in response.words] == pytest.approx(relevances, abs=1e-4)


def test_a_moved_label_is_followed(serving, client):
    assert client.explain_text("tiny", TEXT, version="stable").model.version == 1
    serving.write_config(tiny=CANARY % 2)

    def is_label_moved():
        response = client.explain_text("tiny", TEXT, version="stable")
        assert is_prediction_of(response.model.version, TEXT, response)
        return response.model.version == 2

    wait_until(is_label_moved)
    serving.write_config(tiny=CANARY % 1)
    wait_until(lambda: not is_label_moved())


@requires_double
def test_a_cnn_costs_one_round_trip_and_later_passes_are_pinned(serving, client):
    client.explain_text("tiny", TEXT, version="stable")
    sent = []
    serving.double.on_predict = serving.double.on_metadata = lambda request, _: sent.append(
        request.model_spec
    )
    client.explain_text("tiny", TEXT, version="stable")
    assert [spec.version_label for spec in sent] == ["stable"]
    sent.clear()
    client.explain_text("tiny", TEXT, version="stable", method="deletion")
    assert sent[0].version_label == "stable"
    assert {spec.version.value for spec in sent[1:]} == {1}


@requires_double
def test_a_version_unloaded_in_mid_explanation_starts_it_again(serving, client):
    def unload_the_second(request, _):
        if request.model_spec.version.value == 2:
            serving.write_config(tiny="model_version_policy { specific { versions: 1 } }")

    client.explain_text("tiny", TEXT)
    serving.double.on_predict = unload_the_second
    response = client.explain_text("tiny", TEXT, method="deletion")
    assert response.model.version == 1
    assert is_prediction_of(1, TEXT, response)


@requires_double
def test_a_full_queue_is_waited_out(serving, client):
    times = []

    def reject_five_times(_, context):
        times.append(time.monotonic())
        if len(times) <= 5:
            context.abort(grpc.StatusCode.UNAVAILABLE, QUEUE_FULL)

    serving.double.on_predict = reject_five_times
    assert is_prediction_of(1, TEXT, client.explain_text("tiny", TEXT, version=1))
    assert times[-1] - times[-2] >= 0.04


@requires_double
def test_a_stall_ends_at_the_deadline_or_the_timeout(serving, client, tiny_root, request):
    release = threading.Event()
    request.addfinalizer(release.set)
    serving.double.on_predict = lambda *_: release.wait(30)
    with pytest.raises(whyserve.DeadlineExceeded):
        client.explain_text("tiny", TEXT, timeout=0.1)
    with (
        connect_client(tiny_root, serving.address, tf_serving_timeout_seconds=0.1) as short_timeout_client,
        pytest.raises(whyserve.Unavailable, match="TF-Serving"),
    ):
        short_timeout_client.explain_text("tiny", TEXT)


def test_unknown_things_are_named(client):
    with pytest.raises(whyserve.NotFound, match="Known models: tiny"):
        client.explain_text("huge", TEXT)
    with pytest.raises(whyserve.NotFound, match="that version"):
        client.explain_text("tiny", TEXT, version=7)
    with pytest.raises(whyserve.InvalidArgument, match="label: beta"):
        client.explain_text("tiny", TEXT, version="beta")


@pytest.mark.parametrize("tensor_content", [False, True])
def test_a_batch_shrinks_to_what_tf_serving_takes(tiny_root, tensor_content):
    texts = [" ".join(tiny_model.TOKENS[2 + start : 2 + end]) for start in range(5) for end in range(5, 10)]
    with (
        start_tf_serving(
            tiny_root, batching="max_batch_size { value: 7 }", tensor_content=tensor_content
        ) as serving,
        connect_client(tiny_root, serving.address) as client,
    ):
        results = client.explain_texts("tiny", texts)
    assert all(
        is_prediction_of(2, text, result.explanation) for text, result in zip(texts, results, strict=True)
    )


def test_a_new_version_with_other_inputs_fails_no_call(root_copy):
    with start_tf_serving(root_copy) as serving, connect_client(root_copy, serving.address) as client:
        client.explain_text("tiny", TEXT)
        publish_version(root_copy / "tiny", 3, alias="renamed")
        wait_until(lambda: is_prediction_of(3, TEXT, client.explain_text("tiny", TEXT)))


def test_a_local_copy_that_is_not_the_served_model_is_never_explained(tiny_root, root_copy):
    shutil.copytree(root_copy / "tiny/1", root_copy / "tiny/2", dirs_exist_ok=True)
    with (
        start_tf_serving(tiny_root) as serving,
        connect_client(root_copy, serving.address) as client,
        pytest.raises(whyserve.FailedPrecondition, match="TF-Serving"),
    ):
        client.explain_text("tiny", TEXT)


def test_a_model_that_only_tf_serving_has_is_explained_by_deletion(serving, tmp_path):
    with connect_client(tmp_path, serving.address) as client:
        with pytest.raises(whyserve.FailedPrecondition, match="in the model root"):
            client.explain_text("tiny", TEXT)
        tiny_model.write_config(tmp_path / "tiny")
        wait_until(lambda: not client.list_models()[0].problem)
        response = client.explain_text("tiny", TEXT, version="stable")
        assert is_prediction_of(1, TEXT, response)
        assert response.spent.forward_passes > len(TEXT.split())
        assert client.list_models()[0].methods == ["deletion"]
        (tmp_path / "tiny/whyserve.toml").write_text(tiny_model.CONFIG.replace("maybe", "perhaps"))
        wait_until(lambda: "perhaps" in client.explain_text("tiny", TEXT).classes)


def test_directory_can_have_another_served_name(serving, tiny_root, tmp_path):
    directory = shutil.copytree(tiny_root / "tiny", tmp_path / "reviews")
    with connect_client(tmp_path, serving.address) as client:
        with pytest.raises(whyserve.NotFound, match=r"`served_name` in reviews/whyserve\.toml"):
            client.explain_text("reviews", TEXT)
        (directory / "whyserve.toml").write_text('served_name = "tiny"\n' + tiny_model.CONFIG)
        wait_until(lambda: not client.list_models()[0].problem)
        response = client.explain_text("reviews", TEXT, version="stable", method="lrp")
    assert response.model.name == "reviews"
    assert is_prediction_of(1, TEXT, response)


def test_tf_serving_down_is_unavailable_until_it_is_back(tiny_root):
    port = find_free_port()

    def try_explain():
        with suppress(whyserve.Unavailable):
            return client.explain_text("tiny", TEXT)

    with connect_client(tiny_root, f"127.0.0.1:{port}") as client:
        for _ in range(2):
            with pytest.raises(whyserve.Unavailable, match="TF-Serving"):
                client.explain_text("tiny", TEXT)
            with start_tf_serving(tiny_root, port=port):
                assert is_prediction_of(2, TEXT, wait_until(try_explain))


@pytest.mark.slow
def test_mutual_tls_to_tf_serving(tiny_root, pki):
    files = {"server_key": pki.server.key, "server_cert": pki.server.cert, "custom_ca": pki.ca}
    tls = {name: path.read_text() for name, path in files.items()} | {"client_verify": True}
    ours = {"tf_serving_cert": pki.auditor.cert, "tf_serving_key": pki.auditor.key}
    with start_tf_serving(tiny_root, tls=tls) as serving:
        with connect_client(tiny_root, serving.address, tf_serving_ca=pki.ca, **ours) as client:
            assert is_prediction_of(2, TEXT, client.explain_text("tiny", TEXT))
        with (
            connect_client(tiny_root, serving.address, tf_serving_ca=pki.other_ca, **ours) as client,
            pytest.raises(whyserve.Unavailable),
        ):
            client.explain_text("tiny", TEXT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trec_cnn", "intent_cnn_zh", "imdb_avgpool", "spam_tfx"])
def test_published_models_match_in_process_predictions(shared, tmp_path, name):
    root = shared / "models"
    text = "播放流行歌曲" if name.endswith("zh") else "How far is it to the best free film?"
    with serve_in_process(root, max_warm_models=0) as server, whyserve.Client(server.address) as local:
        expected = list(local.explain_text(name, text).prediction.probabilities)
    shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("1"))
    with start_tf_serving(root, {name: ""}) as serving:
        for model_root in (root, tmp_path):
            with connect_client(model_root, serving.address, max_warm_models=0) as client:
                assert list(client.explain_text(name, text).prediction.probabilities) == pytest.approx(
                    expected, abs=1e-4
                )
