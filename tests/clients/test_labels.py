"""Label and split columns of text files."""

from types import SimpleNamespace

import pytest

from whyserve import InvalidArgument
from whyserve.data import read_path
from whyserve.text_data import from_texts
from whyserve_server.usecases.data.labels import map_labels


@pytest.fixture
def read_content(tmp_path):
    def read_file(content, name="data.csv", **columns):
        (tmp_path / name).write_text(content)
        return read_path(tmp_path / name, **columns)

    return read_file


def build_table(header, cells):
    return f"id,text,{header}\n" + "".join(
        f"{index},text {index},{cell}\n" for index, cell in enumerate(cells)
    )


@pytest.mark.parametrize(
    "header", ["labels", "Classes", "label_id", "Class Index", "gold_label", "ground_truth", "y", "is_spam"]
)
def test_label_headers(read_content, header):
    assert read_content(build_table(header, [0, 1, 1, 0])).labels.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("header", ["prediction", "predicted_label", "source", "user_id"])
def test_predictions_and_metadata_are_not_labels(read_content, header):
    assert read_content(build_table(header, [0, 1, 1, 0])).labels.tolist() == [-1] * 4


def test_one_hot_columns_are_labels_and_other_columns_are_named(read_content):
    data = read_content(build_table("negative,positive", ["0,1", "1,0"] * 2))
    assert (data.labels.tolist(), data.class_names) == ([1, 0, 1, 0], ("negative", "positive"))
    assert (
        "['rater a', 'rater b']"
        in read_content(build_table("rater_a,rater_b", ["0,0", "1,1"] * 2)).skipped[0]
    )


@pytest.mark.parametrize("marker", ["n/a", "N/A", "NaN", "NULL", "NA", "None", "?", "-", "unknown"])
def test_missing_markers_among_indices(read_content, marker):
    data = read_content(build_table("label", [0, marker, 1]))
    assert (data.labels.tolist(), data.class_names) == ([0, -1, 1], ())
    assert marker in data.skipped[0]


def test_indices_in_exponent_notation(read_content):
    data = read_content(build_table("label", [f"{index:.18e}" for index in (0, 12)]))
    assert (data.labels.tolist(), data.class_names) == ([0, 12], ())


def test_none_is_a_class_among_names(read_content):
    data = read_content(build_table("label", ["none", "n/a", "toxic", -1]))
    assert (data.labels.tolist(), data.class_names) == ([1, 0, 2, -1], ("n/a", "none", "toxic"))


@pytest.mark.parametrize(
    ("marker", "classes", "expected"),
    [
        ("null", ["cat", "Null"], [1, 0]),
        ("NaN", ["nan", "cat"], [0, 1]),
        ("n/a", ["cat", "N/A"], [1, 0]),
        ("n/a", ["cat", "NA"], [-1, 0]),
        ("null", ["cat", "dog"], [-1, 0]),
    ],
)
def test_marker_is_missing_unless_the_model_has_that_class(read_content, marker, classes, expected):
    for data in read_content(build_table("label", [marker, "cat"])), from_texts(["a", "b"], [marker, "cat"]):
        info = SimpleNamespace(labelled_count=2, class_names=data.class_names)
        assert map_labels(SimpleNamespace(info=info, labels=data.labels), classes).tolist() == expected


def test_any_record_may_be_the_first_with_a_label(read_content):
    content = '{"text": "a"}\n' * 100 + '{"text": "b", "labels": [1]}'
    assert read_content(content, "data.jsonl").labels.tolist() == [-1] * 100 + [1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.train", "__label__yes fine\n__label__no awful"),
        ("data.txt", "__label__yes\tfine\n__label__no\tawful"),
        ("data.csv", "__label__yes , fine\n__label__no , awful"),
        ("data.txt", "fine __label__yes\nawful __label__no"),
        ("data.csv", "label,text\n__label__yes,fine\n__label__no,awful"),
    ],
)
def test_fasttext_labels_are_not_text(read_content, name, content):
    data = read_content(content, name)
    assert (data.texts, data.labels.tolist(), data.class_names) == (["fine", "awful"], [1, 0], ("no", "yes"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data.txt", "__label__a __label__b fine", "one fastText label"),
        ("data.txt", "a fine film;joy\nan awful film;anger\n" * 6, "looks like a table"),
        ("data.jsonl", '{"text": "a", "label": 0}\n{"text": "b", "class": 1}', "line 2: the label key"),
        ("data.jsonl", '{"text": "a", "labels": [0, 2]}', "list of 2 items"),
    ],
)
def test_ambiguous_labels_are_refused(read_content, name, content, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read_content(content, name)


def test_numbered_columns_skip_a_standard_header(read_content):
    data = read_content(build_table("label", [0, 1]), text_column="2", label_column="3")
    assert (data.texts, data.labels.tolist()) == (["text 0", "text 1"], [0, 1])


@pytest.mark.parametrize(
    ("cells", "expected_holdout"),
    [
        (["0,Test", "1,val", "0,train"], ["text 0"]),
        (["n/a,test", "dog,dev", "cat,train"], ["text 1"]),
        (["-1,test", "1,dev", "0,train"], ["text 1"]),
        ([",holdout", ",train"], ["text 0"]),
        (["0,test", "1,test"], []),
    ],
)
def test_split_column_gives_the_holdout(read_content, cells, expected_holdout):
    data = read_content(build_table("label,split", cells))
    assert data.texts[len(cells) - data.holdout_count :] == expected_holdout


def test_split_column_without_a_holdout_is_refused(read_content):
    with pytest.raises(InvalidArgument, match=r"no hold-out.*\['1', '2'\]"):
        read_content(build_table("label,fold", ["0,1", "1,2"]), split_column="fold")
