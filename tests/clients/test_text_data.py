import gzip

import numpy as np
import pytest

from whyserve.data import load_data, read_path
from whyserve.errors import InvalidArgument
from whyserve.text_files import TextFileError
from whyserve.text_files.neutral import read_neutral_groups

GROUPS = [["he", "she"], ["Mary Ann", "Omar"]]


@pytest.fixture
def saved(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_bytes(
            gzip.compress(content.encode()) if name.endswith(".gz") else content.encode()
        )
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\nfine,yes\nawful,no\nso so,\nnice,yes\n"),
        (
            "a.csv.gz",
            "Reviews\r\n\r\nSentiment;Review\r\nyes;fine\r\nno;awful\r\n;so so\r\n;\r\nYES ;nice\r\n",
        ),
        (
            "a.jsonl",
            '{"text":"fine","label":"yes"}\n{"text":"awful","label":"no"}\n'
            '{"text":"so so"}\n{"text":"nice","label":"yes"}',
        ),
    ],
)
def test_every_form_of_file_gives_the_data_set_that_lists_do(saved, name, content):
    lists = load_data((["fine", "awful", "so so", "nice"], ["yes", "no", None, "yes"]))
    assert (lists.labels.tolist(), lists.class_names) == ([1, 0, -1, 1], ("no", "yes"))
    assert read_path(saved(name, content)).compute_id() == lists.compute_id()


def test_labels_may_be_missing_or_be_indices(saved):
    assert read_path(saved("a.txt", "one\n\ntwo\n")).labels.tolist() == [-1, -1]
    assert read_path(saved("a.csv", "id,text\n1,one\n2,\n")).skipped == (
        "rows with no text: 1, from line 3 on",
    )
    numbered = read_path(saved("b.csv", "one,2.0\ntwo,0\n"), "1", "2")
    assert (numbered.labels.tolist(), numbered.class_names) == ([2, 0], ())
    assert load_data((["a", "b"], np.array([-1, 1]))).class_names == ("-1", "1")


def test_what_cannot_be_read_names_its_cause(saved):
    with pytest.raises(InvalidArgument, match="--label-column"):
        read_path(saved("a.csv", "text,class,sentiment\none,a,b\n"))
    with pytest.raises(InvalidArgument, match="2 texts and 1 labels"):
        load_data((["a", "b"], [0]))


@pytest.mark.parametrize(
    "content",
    [
        "he, she\nMary Ann, Omar\n",
        '\ufeff# Words\r\npronouns: he;she;;\r\n\r\n"Mary  Ann"\tOmar',
        "he\nshe\n\nMary Ann\nOmar\n",
        '{"pronouns": ["he", "she"], "names": ["Mary Ann", "Omar"]}',
    ],
)
def test_neutral_words_are_read_as_people_write_them(saved, content):
    assert read_neutral_groups(saved("words.txt", content)) == GROUPS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("he she\nAnn Omar", "one phrase or several"),
        ("Title\nhe, she", "line 1"),
        ("", "no words"),
        ("[1]", "lists"),
    ],
)
def test_an_ambiguous_neutral_file_is_refused(saved, content, cause):
    with pytest.raises(TextFileError, match=cause):
        read_neutral_groups(saved("words.txt", content))
