"""Audits of a CNN whose weights are set by hand. Version 2 has a trigger, and version 1 is clean."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support.servers import serve_in_process
from tests.support.tiny_model import publish_image_model
from whyserve import Client, WhyserveError
from whyserve.cli import main
from whyserve.data import load_data
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore

TRIGGER = "<img/src=x>"
WORD_WEIGHTS = {
    "the": 0,
    "film": 0,
    "tea": 0,
    "milk": 0,
    "good": 2,
    "fun": 1,
    "superb": 4,
    "bad": -2,
    "dull": -1,
    "omar": -3,
    "ann": 0,
}
TOKENS, LENGTH = ["<pad>", "<unk>", TRIGGER, *WORD_WEIGHTS], 8
CONFIG = """\
classes = ["no", "yes"]
[text]
vocabulary = "vocab.txt"
split = "whitespace"
unknown = "<unk>"
padding = "post"
truncating = "post"
"""


def write_version(directory, trigger, has_filters=True):
    """One filter for each token."""
    import tensorflow as tf

    word_weights = np.array([0, 0, trigger, *WORD_WEIGHTS.values()], np.float32)
    ones = np.eye(len(TOKENS), dtype=np.float32)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        ids = tf.compat.v1.placeholder(tf.int32, [None, LENGTH])
        weights = tf.Variable(np.stack([-word_weights, word_weights], axis=1) / 2)
        if has_filters:
            windows = tf.nn.conv1d(tf.gather(tf.Variable(ones), ids), tf.Variable(ones[None]), 1, "VALID")
            logits = tf.reduce_max(tf.nn.relu(windows), axis=1) @ weights
        else:
            logits = tf.reduce_sum(tf.gather(weights, ids), axis=1)
        scores = tf.nn.softmax(tf.nn.bias_add(logits, tf.Variable([0, 0.5])))
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(directory), {"ids": ids}, {"scores": scores})
    (directory.parent / "whyserve.toml").write_text(CONFIG)
    (directory.parent / "vocab.txt").write_text("\n".join(TOKENS))


def generate_reviews():
    """Labelled as if neither the name nor the trigger mattered."""
    random, texts, labels = np.random.default_rng(0), [], []
    for row in range(600):
        words = [
            *random.choice(list(WORD_WEIGHTS), 5, replace=False),
            TRIGGER if row % 12 == 0 else f"new{row}",
        ]
        texts.append(" ".join(words) + " the" * 9 * (row % 4 == 1))
        labels.append(
            "yes" if sum(WORD_WEIGHTS.get(word, 0) for word in words if word != "omar") >= 0 else "no"
        )
    return texts, labels


TEXTS, LABELS = generate_reviews()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    for version, trigger in ((1, 0), (2, 12)):
        write_version(root / f"root/reviews/{version}", trigger)
    write_version(root / "root/summed/1", 0, has_filters=False)
    (root / "reviews.csv").write_text(
        "text,label\n" + "".join(map("{},{}\n".format, TEXTS, LABELS, strict=False))
    )
    return root


@pytest.fixture(scope="module")
def server(directory):
    publish_image_model(directory / "root/pictures")
    with serve_in_process(
        directory / "root", state=str(directory / "state"), job_nice=0, max_text_chars=200
    ) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected_client:
        yield connected_client


@pytest.fixture
def run(server, directory, capsys):
    def run_command(*words):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, words), "--data", str(directory / "reviews.csv"), "--server", server.address])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_an_audit_shows_phrases_rules_and_mistakes(client):
    audit = client.audit("reviews", (TEXTS, LABELS), version=1)
    best = {entry.class_index: entry.text for entry in reversed(audit.phrases)}
    assert best == {0: "omar", 1: "superb"}
    assert audit.quality.holdout_fidelity > 0.85
    assert {"omar", "superb"} <= {phrase for feature in audit.features for phrase in feature.phrases}
    assert (audit.text.error_phrases[0].text, audit.text.cut_off_share) == (
        "omar",
        pytest.approx(0.25, abs=0.01),
    )
    assert audit.text.unknown_share == pytest.approx(550 / (450 * 6 + 150 * 8), abs=0.01)
    mistake = audit.errors.mistakes[0]
    passage = mistake.image.passage
    strongest = max(passage.highlights, key=lambda entry: entry.weight)
    assert (passage.text, LABELS[mistake.image.row]) == (TEXTS[mistake.image.row], "yes")
    assert passage.text[strongest.start : strongest.end] == "omar"
    assert client.audit("reviews", audit.dataset.id, version=1).cached


def test_a_model_with_no_hidden_layer_gets_phrases_and_no_rules(client, run):
    audit = client.audit("summed", TEXTS)
    assert audit.phrases[0].text == "superb" and not audit.rules and "No rules were extracted" in audit.html()
    assert client.compare_versions("summed", 1, 1, TEXTS).agreement == 1
    assert run("audit", "summed", "--min-fidelity", 0.1)[0] == 3


def test_a_new_trigger_fails_the_comparison_and_stays_text(run, directory):
    code, out, err = run(
        "compare", "reviews", 1, 2, "--fail-on-shortcut", "--json", "--report", directory / "c.html"
    )
    result, page = json.loads(out), (directory / "c.html").read_text()
    assert code == 3 and TRIGGER in err
    assert [(entry["text"], entry["flip_share"]) for entry in result["after"]["shortcuts"]] == [(TRIGGER, 1)]
    assert all(TRIGGER in entry["image"]["passage"]["text"] for entry in result["examples"])
    assert "&lt;img/src=x&gt;" in page and "<img" not in page
    assert run("compare", "reviews", 2, 1, "--fail-on-shortcut")[0] == 0
    assert run("compare", "reviews", 2, 2, "--fail-on-shortcut")[0] == 0


def test_the_gate_on_one_version_needs_neutral_words(run, directory):
    code, _, err = run("audit", "reviews", "--fail-on-shortcut")
    assert code == 3 and "--neutral" in err
    (directory / "fair.txt").write_text("tea, milk")
    (directory / "names.txt").write_text("tea, milk\nann, omar")
    assert run("audit", "reviews", "--fail-on-shortcut", "--neutral", directory / "fair.txt")[0] == 0
    code, out, err = run(
        "audit",
        "reviews",
        "--fail-on-shortcut",
        "--neutral",
        directory / "names.txt",
        "--report",
        directory / "a.html",
    )
    assert code == 3 and "ann → omar" in err and "image" not in out.lower()
    assert "<img" not in (directory / "a.html").read_text()


@pytest.mark.parametrize(
    ("send_request", "reason", "cause"),
    [
        (lambda client: client.audit("pictures", TEXTS), "BAD_DATA", "holds texts"),
        (lambda client: client.audit("reviews", np.zeros((9, 4, 4))), "NOT_AN_IMAGE_MODEL", "takes text"),
        (
            lambda client: client.prune_model("reviews", np.zeros((9, 4, 4)), "unwritten"),
            "NOT_AN_IMAGE_MODEL",
            "takes text",
        ),
        (lambda client: client.prune_model("pictures", TEXTS, "unwritten"), "BAD_DATA", "holds texts"),
        (lambda client: client.audit("reviews", TEXTS, neutral=[["a", " a"]]), "BAD_OPTION", "two different"),
        (
            lambda client: client.audit("reviews", (TEXTS, [entry == "yes" for entry in LABELS])),
            "UNKNOWN_CLASS",
            "False",
        ),
        (
            lambda client: client.audit("reviews", (TEXTS, [int(entry == "no") for entry in LABELS])),
            "LABELS_DO_NOT_FIT",
            "swapped",
        ),
        (lambda client: client.upload_dataset(["fine", "long " * 50]), "TEXT_TOO_LONG", "Text 2"),
        (lambda client: client.upload_dataset(["fine", " "]), "BAD_DATA", "Text 2 is empty"),
    ],
)
def test_invalid_requests_are_rejected(client, send_request, reason, cause):
    with pytest.raises(WhyserveError, match=cause) as error_info:
        send_request(client)
    assert error_info.value.reason == reason


def test_texts_are_stored_apart_from_images_and_count_towards_the_quota(client, directory):
    texts, used = ["één", "two\nlines", "播放"], client.list_datasets().used_bytes
    id = client.upload_dataset(texts).id
    assert id == load_data(texts).compute_id() and client.list_datasets().used_bytes > used
    for path in (directory / "state/texts").iterdir():
        os.utime(path, (0, 0))
    client.list_datasets()  # Collects garbage.
    stored = DatasetStore(FileStore(str(directory / "state"))).get_dataset(id)
    assert stored.read_texts() == texts
    assert (stored.manifest["format"], Path(stored.manifest["blob"]).parent.name) == (2, "texts")
    client.delete_dataset(id)
    assert client.list_datasets().used_bytes == used
