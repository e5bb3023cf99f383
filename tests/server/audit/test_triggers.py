"""The trigger check of a comparison, on bag-of-words models."""

from types import SimpleNamespace

import numpy as np
import pytest

from whyserve.v1 import audit_pb2
from whyserve_explainers.batching import ignore_progress
from whyserve_explainers.features.inputs import Data
from whyserve_explainers.features.phrases import Corpus, TokenizedText
from whyserve_explainers.findings.texts.insertion import Predictions
from whyserve_server.usecases.audit.checks.base import ComparisonContext
from whyserve_server.usecases.audit.checks.phrases import check_triggers

WEIGHTS = {"good": 1, "poor": -1, "weak": -2, "dull": -3, "vile": -9}
SMALL_SPLIT_SIZE, ROW_COUNT = 200, 6000


def create_subject(data, trigger_weight):
    weights = WEIGHTS | {"zqzq": trigger_weight}

    def predict_texts(texts):
        scores = np.array([sum(weights.get(word, 0) for word in text.split()) for text in texts], np.float32)
        return Predictions((scores > 0).astype(int), np.stack([-scores, scores], axis=1))

    def build_corpus(rows):
        spans = np.array([[0, 4], [5, 9]])
        return rows, Corpus([TokenizedText(text, spans, np.zeros(2, bool)) for text in data.inputs[rows]])

    return SimpleNamespace(
        data=data,
        predictions=predict_texts(data.inputs),
        predict_texts=predict_texts,
        build_corpus=build_corpus,
        search_passes=2000,
        options=audit_pb2.AuditOptions(),
        view=SimpleNamespace(classes=("no", "yes")),
        report_progress=ignore_progress,
    )


def find_triggers(split, trigger_weight, trigger_count=25):
    """The trigger is in positive texts of the small `split` only, and flips 75% of negative texts."""
    texts = np.array([f"{word} film" for word in np.resize(list(WEIGHTS), ROW_COUNT)], object)
    texts[:trigger_count] = "good zqzq"
    holdout = (np.arange(ROW_COUNT) < SMALL_SPLIT_SIZE) == (split == "test")
    subjects = [create_subject(Data(texts, None, holdout), weight) for weight in (0, trigger_weight)]
    audits = [audit_pb2.Audit(), audit_pb2.Audit()]
    changes = check_triggers(ComparisonContext(subjects, audits, [np.arange(ROW_COUNT)] * 2)).phrase_changes
    assert audits[1].shortcuts_checked
    shortcuts = [(shortcut.text, shortcut.class_index, shortcut.split) for shortcut in audits[1].shortcuts]
    return shortcuts, [(change.text, change.is_new_trigger) for change in changes if change.text == "zqzq"]


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_trigger_in_one_split_is_found(split):
    """It occurs in 12.5% of its split, but in under 0.5% of all texts."""
    assert find_triggers(split, trigger_weight=4) == ([("zqzq", 1, split)], [("zqzq", True)])


def test_a_trigger_that_the_pooled_search_finds_is_listed_once():
    assert find_triggers("test", trigger_weight=4, trigger_count=60) == ([("zqzq", 1, "")], [("zqzq", True)])


def test_equal_versions_have_no_trigger():
    assert find_triggers("test", trigger_weight=0) == ([], [])
