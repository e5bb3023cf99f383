"""What publishers do to a model root while the server runs."""

import shutil

import pytest

import whyserve
from tests.support import tiny_model
from tests.support.servers import serve_in_process, wait_until
from tests.support.tiny_model import is_prediction_of, publish_version
from whyserve_server.processes.local import run_local_server

pytestmark = pytest.mark.slow

TEXT = "a very good film"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    with serve_in_process(root, poll_seconds=0.05) as server, whyserve.Client(server.address) as client:
        yield root, client


class PublishedModel:
    def __init__(self, directory, client):
        self.directory, self.client = directory, client

    def explain_text(self, **options):
        return self.client.explain_text(self.directory.name, TEXT, **options)

    def get_info(self):
        return next(
            (info for info in self.client.list_models() if info.model.name == self.directory.name), None
        )


@pytest.fixture
def model(served, tiny_root):
    root, client = served
    published = PublishedModel(root / f"model{len(list(root.iterdir()))}", client)
    shutil.copytree(tiny_root / "tiny", root / ".draft", ignore=shutil.ignore_patterns("2"))
    (root / ".draft").rename(published.directory)
    wait_until(published.get_info)
    assert is_prediction_of(1, TEXT, published.explain_text())
    return published


def test_new_version_is_served_and_old_stays_available(model):
    publish_version(model.directory, 2)
    wait_until(lambda: model.explain_text().model.version == 2)
    assert is_prediction_of(2, TEXT, model.explain_text())
    assert is_prediction_of(1, TEXT, model.explain_text(version=1))
    with pytest.raises(whyserve.NotFound, match="Its versions: 1, 2"):
        model.explain_text(version=3)


@pytest.mark.parametrize("late", ["saved_model.pb", "variables.index", "variables.data-00000-of-00001"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_half_copied_version_waits_until_it_is_whole(model, tiny_root, late, fraction):
    draft = shutil.copytree(tiny_root / "tiny/2", model.directory / "draft")
    path = next(draft.rglob(late))
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2]) if fraction else path.unlink()
    draft.rename(model.directory / "2")
    assert "Version 2" in wait_until(lambda: model.get_info().problem)
    assert is_prediction_of(1, TEXT, model.explain_text())
    (model.directory / "2" / path.relative_to(draft)).write_bytes(content)
    wait_until(lambda: is_prediction_of(2, TEXT, model.explain_text()))
    assert not model.get_info().problem


def test_overwritten_version_is_reloaded(model, tiny_root):
    shutil.copytree(tiny_root / "tiny/2", model.directory / "1", dirs_exist_ok=True)
    wait_until(lambda: is_prediction_of(2, TEXT, model.explain_text()))
    assert model.explain_text().model.version == 1


def test_a_corrected_config_applies_and_a_broken_one_is_reported(model):
    config = model.directory / "whyserve.toml"
    config.write_text("clases = []")
    assert "clases" in wait_until(lambda: model.get_info().problem)
    config.write_text(tiny_model.CONFIG.replace("maybe", "perhaps"))
    wait_until(lambda: "perhaps" in model.explain_text().classes)


def test_a_corrected_vocabulary_applies(model):
    tokens = [{"good": "bad", "bad": "good"}.get(token, token) for token in tiny_model.TOKENS]
    assert not is_prediction_of(1, TEXT, model.explain_text(), tokens)
    (model.directory / "vocab.txt").write_text("\n".join(tokens))
    wait_until(lambda: is_prediction_of(1, TEXT, model.explain_text(), tokens))


def test_a_label_is_refused_without_tf_serving(model):
    with pytest.raises(whyserve.InvalidArgument, match="labels require --tf-serving"):
        model.explain_text(version="stable")


def test_a_private_server_ignores_a_real_servers_variables(tiny_root, tmp_path, monkeypatch):
    monkeypatch.setenv("WHYSERVE_ACCESS_FILE", str(tmp_path / "absent.toml"))
    with run_local_server(str(tiny_root), str(tmp_path)) as address, whyserve.Client(address) as client:
        assert is_prediction_of(2, TEXT, client.explain_text("tiny", TEXT))
