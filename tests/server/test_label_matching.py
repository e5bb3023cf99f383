"""Uploaded labels are matched to a model's classes."""

from types import SimpleNamespace

import pytest

from whyserve.text_data import from_texts
from whyserve_server.errors import InvalidInput
from whyserve_server.models.training.labelled_texts import read_labelled_texts
from whyserve_server.usecases.data.labels import map_labels


def match_labels(labels, classes):
    data = from_texts(["text"] * len(labels), labels)
    info = SimpleNamespace(labelled_count=len(labels), class_names=data.class_names)
    return map_labels(SimpleNamespace(info=info, labels=data.labels), classes).tolist()


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([-1, 0, 1], ["0", "1"], [-1, 0, 1]),
        ([-1.0, 0.0, 1.0], ["negative", "positive"], [-1, 0, 1]),
        ([-1, 5, 8], ["5", "8"], [-1, 0, 1]),
        ([-1, 0, 1], ["-1", "0", "1"], [0, 1, 2]),
        ([-1.0, 1.0], ["1", "-1"], [1, 0]),
    ],
)
def test_minus_one_is_missing_unless_it_is_a_class(labels, classes, expected):
    assert match_labels(labels, classes) == expected


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        ([-1, 1], ["0", "1"], "could be a class or a missing label"),
        ([-1, 0, 1], ["bad", "neutral", "good"], "could be a class or a missing label"),
        ([-2, 0, 1], ["0", "1", "2"], "`-2`"),
        ([0, 1, "unsure"], ["bad", "good"], "`unsure`"),
    ],
)
def test_the_error_names_the_offending_label(labels, classes, cause):
    with pytest.raises(InvalidInput, match=cause):
        match_labels(labels, classes)


def test_training_excludes_the_holdout(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("text,label,split\n" + "a,0,train\nb,1,train\n" * 2 + "c,1,test\n")
    assert read_labelled_texts(path).texts == ["a", "b"] * 2
