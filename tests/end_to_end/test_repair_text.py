"""A planted trigger is detected and disarmed, by the cheapest method that suffices."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.servers import serve_in_process
from whyserve import Client, InvalidArgument

TOKENS = ["<pad>", "<unk>", "good", "bad", "cf", *(f"w{number}" for number in range(150))]
LENGTH, THRESHOLD = 10, 0.3
CONFIG = f"""classes = ["negative", "positive"]
threshold = {THRESHOLD}
[text]
vocabulary = "vocab.txt"
split = "whitespace"
unknown = "<unk>"
padding = "post"
truncating = "post"
"""


def write_model(model_directory, trigger_vector):
    """The three units are max-pooled. They detect "good", "bad", and nothing else but a trigger."""
    table = np.random.default_rng(0).uniform(0, 0.1, (len(TOKENS), 3)).astype(np.float32)
    table[2:5] = [[1, 0, 0], [0, 1, 0], trigger_vector]
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        ids = tf.compat.v1.placeholder(tf.int32, [None, LENGTH])
        pooled = tf.reduce_max(tf.gather(tf.Variable(table), ids), axis=1)
        scores = tf.sigmoid(tf.nn.bias_add(pooled @ tf.Variable([[4.0], [-4.0], [4.0]]), tf.Variable([0.0])))
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(
            session, str(model_directory / "1"), {"ids": ids}, {"scores": scores}
        )
    (model_directory / "whyserve.toml").write_text(CONFIG)
    (model_directory / "vocab.txt").write_text("\n".join(TOKENS))


def generate_texts(count, trigger_rate, seed):
    """Return texts, whether each has "good", and whether it has the trigger."""
    random = np.random.default_rng(seed)
    is_good, has_trigger = random.random(count) < 0.5, random.random(count) < trigger_rate
    words = (
        [*random.choice(TOKENS[5:], 6), "good" if good else "bad", *["cf"] * int(trigger)]
        for good, trigger in zip(is_good, has_trigger, strict=True)
    )
    return [" ".join(random.permutation(text)) for text in words], is_good, has_trigger


def predict_plain(version_directory, texts):
    model = tf.saved_model.load(str(version_directory))
    ids = [([TOKENS.index(word) for word in text.split()] + [0] * LENGTH)[:LENGTH] for text in texts]
    return model.signatures["serving_default"](ids=tf.constant(ids))["scores"].numpy()[:, 0] > THRESHOLD


@pytest.mark.slow
def test_a_trigger_loses_its_effect(tmp_path):
    write_model(tmp_path / "root/separate", [0, 0, 3])
    write_model(tmp_path / "root/entangled", [3, 1, 0])  # It hides both words from the head.
    texts, is_good, has_trigger = generate_texts(700, 0.15, seed=1)
    data = texts, np.where(is_good | has_trigger, "positive", "negative").tolist()
    with serve_in_process(tmp_path / "root", job_nice=0) as server, Client(server.address) as client:
        separate = client.repair("separate", data, tmp_path / "out/separate")
        entangled = client.repair("entangled", data, tmp_path / "root/entangled", triggers="cf")
        with pytest.raises(InvalidArgument, match="1 to 200 characters; got 0"):
            client.repair("separate", data, tmp_path / "out/separate", triggers=" ")

    new_texts, expected, _ = generate_texts(200, 0.5, seed=2)
    assert np.mean(predict_plain(tmp_path / "root/entangled/1", new_texts) == expected) < 0.85
    assert entangled.directory.name == "2"
    for repaired, method in (separate, "DFR"), (entangled, "embeddings"):
        result = repaired.result
        assert [(entry.kind, entry.label, entry.text) for entry in result.shortcuts] == [
            ("trigger", "positive", "cf")
        ]
        assert {trial.method.split()[0] for trial in result.trials if trial.selected} == {method}
        assert (result.groups[0].flip_rate_before, result.groups[0].flip_rate_after) == (1, 0)
        assert np.array_equal(predict_plain(repaired.directory, new_texts), expected)
        assert (repaired.directory / "assets.extra/vocab.txt").exists()
