"""The drift metrics count callers' own inputs, and nothing else."""

import json
import urllib.request
from collections import Counter
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from prometheus_client import generate_latest

import whyserve
from tests.support import tiny_model
from whyserve_explainers.local.explanation import Tokens
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.usecases.drift import MAX_CLASS_SERIES, DriftMetrics


def read_counts(metrics, model):
    """Return the samples by class label or, without one, by series name minus `whyserve_`."""
    return Counter(
        {
            sample.labels.get("class", sample.name.removeprefix("whyserve_")): sample.value
            for family in metrics.registry.collect()
            for sample in family.samples
            if sample.labels.get("model") == model and sample.labels.keys() <= {"model", "class"}
            if not sample.name.endswith("_created")
        }
    )


def test_each_text_counts_once_however_it_is_explained(page_server, names):
    texts = ["a good secretword", "dull " * 20, "not fun", "very bad film", "a plot"]
    before = read_counts(page_server.app.metrics, names.model)
    with whyserve.Client(page_server.address) as client:
        client.explain_text(names.model, texts[0])
        client.explain_text(names.model, texts[1], method="deletion", verify=True)
        client.explain_text(names.model, texts[2], below_confidence=0)
        client.explain_texts(names.model, [texts[3], " ", texts[4]])
    probe = json.dumps({"text": "a good film", "deleted": [[0, 1]]}).encode()
    url = f"{page_server.url}/page/models/{quote(names.model, safe='')}/text"
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, probe).close()

    probabilities = [tiny_model.compute_probabilities(2, text) for text in texts]
    assert read_counts(page_server.app.metrics, names.model) - before == pytest.approx(
        Counter(names.classes[row.argmax()] for row in probabilities)
        | Counter(confidence_count=5, confidence_sum=sum(row.max() for row in probabilities))
        | Counter(texts_total=5, truncated_texts_total=1, words_total=26, unknown_words_total=1),
        abs=1e-4,
    )
    assert b"secretword" not in generate_latest(page_server.app.metrics.registry)


def test_an_image_counts_under_its_prediction_and_not_its_target(page_server):
    before = read_counts(page_server.app.metrics, "squares")
    with whyserve.Client(page_server.address) as client:
        labels = [
            client.explain_image("squares", image, target=0).prediction.label
            for image in tiny_model.generate_images(4)
        ]
    added = read_counts(page_server.app.metrics, "squares") - before
    assert added.pop("confidence_sum") >= 1
    assert added == Counter(labels) | Counter(confidence_count=4)


def create_model(classes, kind):
    return SimpleNamespace(name="m", scoring=Scoring(tuple(classes), kind, "sigmoid", 0.5))


def test_many_classes_share_a_bounded_number_of_series():
    model, drift = create_model(map(str, range(1001)), "softmax"), DriftMetrics(metrics := Metrics())
    for row in np.eye(1001, dtype=np.float32):
        drift.record_prediction(model, row)
    series = {name: count for name, count in read_counts(metrics, "m").items() if "confidence" not in name}
    assert len(series) <= MAX_CLASS_SERIES and sum(series.values()) == 1001
    assert series["#11-21"] == 11


def test_a_multi_label_model_counts_its_highest_label_for_any_target():
    model, drift = create_model("ab", "multi_label"), DriftMetrics(metrics := Metrics())
    for row in [0.6, 0.9], [0.2, 0.1]:
        drift.record_prediction(model, np.array(row, np.float32), predicted_class=0)
    expected = {"a": 0, "b": 1, "(none)": 1, "confidence_count": 2, "confidence_sum": 0.9 + 0.8}
    assert read_counts(metrics, "m") == pytest.approx(expected)


def test_dropped_words_are_unknown_and_an_unknown_tokenizer_gives_no_metric():
    model, drift = create_model("ab", "softmax"), DriftMetrics(metrics := Metrics())
    drift.record_text(model, None)
    assert not read_counts(metrics, "m")
    drift.record_text(
        model, [Tokens(None, 0, None, None, np.array([True, False]), True, dropped_count=3)] * 2
    )
    expected = {"texts_total": 1, "truncated_texts_total": 1, "words_total": 10, "unknown_words_total": 8}
    assert read_counts(metrics, "m") == expected
