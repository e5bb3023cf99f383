"""Text models are pruned whole, and then served, explained and audited like any other."""

import numpy as np
import pytest

from tests.support import tiny_model, transformer_models
from tests.support.servers import link_models, serve_in_process
from whyserve import Client, InvalidArgument

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)


def generate_sentences(words, count):
    return [" ".join(RANDOM.choice(words, RANDOM.integers(3, 10))) for _ in range(count)]


def measure_agreement(client, name, texts):
    """Return the agreement of the pruned model (version 2) with the original."""
    predictions = [
        [client.explain_text(name, text, version=version).prediction.label for text in texts]
        for version in (1, 2)
    ]
    return np.mean(np.equal(*predictions))


def test_a_pruned_cnn_includes_a_vocabulary_from_outside_its_directory(tmp_path):
    model_directory, texts = tmp_path / "root/tiny", generate_sentences(tiny_model.TOKENS[2:], 900)
    tiny_model.publish_version(model_directory, 1)
    config, (vocabulary,) = model_directory / "whyserve.toml", model_directory.glob("vocab*")
    config.write_text(config.read_text().replace(vocabulary.name, f"../{vocabulary.name}"))
    vocabulary.rename(tmp_path / "root" / vocabulary.name)
    with serve_in_process(tmp_path / "root", job_nice=0) as server, Client(server.address) as client:
        pruned = client.prune_model("tiny", texts[:800], tmp_path / "new/tiny", max_loss_points=10, epochs=5)
        before = [client.explain_text("tiny", text).prediction.label for text in texts[800:]]
        with pytest.raises(InvalidArgument, match="is for images"):
            client.prune_model("tiny", texts, tmp_path / "new/tiny", channels="bgr")
        tickets = [f"{text} ticket {1000 + number}" for text in texts[:40] for number in range(50)]
        with pytest.raises(InvalidArgument, match=r"Of the 2,000 received, 1,9[6-9]\d are duplicates"):
            client.prune_model("tiny", tickets, tmp_path / "new/tiny")
        csv_path = tmp_path / "columns.csv"
        csv_path.write_text("first,second\n" + "".join(f"{text},{text}\n" for text in texts[:30]))
        with pytest.raises(InvalidArgument, match="Of the 30 received"):
            client.prune_model("tiny", csv_path, tmp_path / "new/tiny", text_column="second")
    assert pruned.result.of_texts and any(entry.after < entry.before for entry in pruned.result.layers)
    with serve_in_process(tmp_path / "new") as server, Client(server.address) as client:
        after = [client.explain_text("tiny", text) for text in texts[800:]]
        assert client.list_models()[0].methods[0] == "lrp"
    assert np.mean(np.equal(before, [entry.prediction.label for entry in after])) >= 0.9


def test_transformers_lose_feed_forward_units_and_are_still_explained_and_audited(tmp_path):
    transformer_models.export_all(root := tmp_path / "root")
    names, texts = ["keras2", "keras3", "strings"], generate_sentences(transformer_models.PIECES[9:], 1200)
    texts = [
        text
        for text in texts
        if sum(w in transformer_models.GOOD for w in text.split())
        != sum(w in transformer_models.BAD for w in text.split())
    ]
    with serve_in_process(root, job_nice=0) as server, Client(server.address) as client:
        for name in names:
            result = client.prune_model(name, texts[40:], root / name, max_loss=0.03, epochs=3).result
            assert [(entry.before, entry.after < 32) for entry in result.layers][-1] == (32, True), (
                name,
                result.trials,
            )
            assert "mixes its channels" in result.left_whole[0].reason
    with (
        serve_in_process(
            link_models(tmp_path / "new", *(root / name for name in names)), job_nice=0
        ) as server,
        Client(server.address) as client,
    ):
        assert all(measure_agreement(client, name, texts[:40]) > 0.85 for name in names)
        assert [entry.methods[0] for entry in client.list_models()] == ["guided"] * 3
        assert client.audit("keras3", texts, version=2).phrases
