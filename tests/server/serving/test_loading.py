"""What loading says about a model that cannot be used as it is described."""

import shutil

import pytest

from tests.support import tiny_model
from whyserve_server.errors import UnusableModel
from whyserve_server.serving.loading import load_model


@pytest.fixture
def model_directory(tiny_root, tmp_path):
    return shutil.copytree(tiny_root / "tiny", tmp_path / "tiny [copy]")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", 'tokenizer = "tokenizer.json"'),
        ("clases = []\n" + tiny_model.CONFIG, "`clases`: unknown key"),
        ("classes = [", "not valid"),
        ('signature = "other"\n' + tiny_model.CONFIG, "serving_default"),
        ('output = "other"\n' + tiny_model.CONFIG, "scores"),
        ('scores = "sigmoid"\n' + tiny_model.CONFIG, "ends in a softmax"),
        (tiny_model.CONFIG + "length = 5", "takes 16 ids"),
        (tiny_model.CONFIG + "[feeds]\nrate = 1", "rate"),
        (tiny_model.CONFIG.replace("vocab.txt", "gone.txt"), "gone.txt"),
    ],
)
def test_a_wrong_or_missing_fact_is_named(model_directory, config, cause):
    (model_directory / "whyserve.toml").write_text(config)
    with pytest.raises(UnusableModel, match=cause):
        load_model("tiny", 1, model_directory / "1")


def test_choices_are_read_in_any_letter_case(model_directory):
    (model_directory / "whyserve.toml").write_text(tiny_model.CONFIG.replace('"post"', '"Post"'))
    assert load_model("tiny", 1, model_directory / "1").config.text.padding == "post"


def test_a_vocabulary_larger_than_the_embedding_is_refused(model_directory):
    (model_directory / "vocab.txt").write_text("\n".join([*tiny_model.TOKENS, "extra"]))
    with pytest.raises(UnusableModel, match="13 ids"):
        load_model("tiny", 1, model_directory / "1")


def test_the_fingerprint_follows_the_weights_the_config_and_its_files(model_directory):
    def get_fingerprint(version=1):
        return load_model("tiny", version, model_directory / str(version)).fingerprint

    seen = [get_fingerprint(), get_fingerprint(2)]
    assert get_fingerprint() == seen[0]
    (model_directory / "vocab.txt").write_text("\n".join(tiny_model.TOKENS[:-1]))
    seen.append(get_fingerprint())
    (model_directory / "whyserve.toml").write_text(tiny_model.CONFIG.replace("maybe", "perhaps"))
    assert len({*seen, get_fingerprint()}) == 4


def test_extracted_cnn_that_disagrees_with_the_model_is_not_used(model_directory, monkeypatch):
    from whyserve_server.text import graph_cnn

    read = graph_cnn._read_embedding
    monkeypatch.setattr(graph_cnn, "_read_embedding", lambda *call: read(*call) * 1.01)
    info = load_model("tiny", 1, model_directory / "1").get_info()
    assert "lrp" not in info.methods
    assert "do not reproduce the model's predictions" in info.note
