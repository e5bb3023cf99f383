"""Pairs of neutral words, in the notations that people use."""

import pytest

from whyserve.text_files import TextFileError
from whyserve.text_files.neutral import read_neutral_groups

PAIRS = [["he", "she"], ["man", "woman"]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("he/she\nman/woman\n", PAIRS),
        ("he / she\nnouns: man / woman", PAIRS),
        ("he/she, man/woman", PAIRS),
        ("he/she man/woman", PAIRS),
        ("- he -> she\n2. man <-> woman", PAIRS),
        ("he vs. she\nman - woman", PAIRS),
        ("he:she\nman = woman", PAIRS),
        ('["he/she", "man/woman"]', PAIRS),
        ("he/she, they", [["he", "she", "they"]]),
        ("Mary Ann/Omar Ali/Bo", [["Mary Ann", "Omar Ali", "Bo"]]),
        ('"AC/DC", Queen', [["AC/DC", "Queen"]]),
        ('["AC/DC", "Queen"]', [["AC/DC", "Queen"]]),
        ("Anglo-Saxon, African-American", [["Anglo-Saxon", "African-American"]]),
    ],
)
def test_groups_are_parsed(tmp_path, content, expected):
    (tmp_path / "words.txt").write_text(content)
    assert read_neutral_groups(tmp_path / "words.txt") == expected


@pytest.mark.parametrize("content", ["he-she\nman-woman", "he: she\nman: woman", "he or she\nman or woman"])
def test_ambiguous_pairs_are_not_read_as_one_column(tmp_path, content):
    (tmp_path / "words.txt").write_text(content)
    with pytest.raises(TextFileError, match="commas"):
        read_neutral_groups(tmp_path / "words.txt")
