import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyserve import text_files
from whyserve.text_files import TextFileError, read_rows

ROWS = [("Café, and cake", "good"), ('A "fresh" bun; not', "bad")]
CLEAN = 'text,label\n"Café, and cake",good\n"A ""fresh"" bun; not",bad\n'


def read_content(content, name="a.csv", **options):
    data = content.encode() if isinstance(content, str) else content
    return list(read_rows(io.BytesIO(data), name, **options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Review\nExported today, by me\n\n" + CLEAN + ",\n\n",
        CLEAN.replace("text,label", " TEXT , Label "),
        'sep=;\nlabel;text\ngood;Café, and cake\nbad;"A ""fresh"" bun; not"',
        '\tSentence\tClass\n0\tCafé, and cake\tgood\n1\tA "fresh" bun; not\tbad\n',
        CLEAN.replace("good\n", "good\n\ufefftext,label\n"),
        "```csv\n" + CLEAN + "```\n",
    ],
)
def test_tables_as_people_save_them(content):
    assert [(row.text, row.label) for row in read_content(content, labelled=True)] == ROWS


def test_gzip():
    assert read_content(gzip.compress(CLEAN.encode()), "A.CSV.GZ") == read_content(CLEAN)


def test_plain_lines_keep_commas_and_quotes():
    rows = read_content('question, anyone?\n\n"Fine" he said\n', "a.txt")
    assert [(row.line, row.text) for row in rows] == [(1, "question, anyone?"), (3, '"Fine" he said')]


def test_a_table_saved_as_txt_is_a_table():
    assert [row.text for row in read_content("id\ttext\n1\tfine\n", "a.txt")] == ["fine"]


def test_one_column_keeps_unquoted_commas():
    assert [row.text for row in read_content('text\nslow, cold\n"hot, fast"\n')] == [
        "slow, cold",
        "hot, fast",
    ]


def test_columns_by_name_and_by_number():
    named = read_content(
        "Tag,My_Words\nbad,slow\n", text_column="my words", label_column="tag", labelled=True
    )
    numbered = read_content("bad;slow\n", text_column="2", label_column="1", labelled=True)
    assert [(row.text, row.label) for row in named + numbered] == [("slow", "bad")] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\nslow, cold,bad\n", "line 2: 3 cells"),
        ("text,\nslow, cold\n", "line 2: 2 cells"),
        ('text,label\nfine,good\n"slow,bad\nfast,good\n', "line 3: a quote is not closed"),
        ("id,text\n1\n", "line 2: too few cells"),
        ("slow,bad\nfast,good\n", "no header"),
        ("review,comment\na,b\n", "several columns"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("text\nfine".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_what_would_need_a_guess_is_refused(content, cause):
    with pytest.raises(TextFileError, match=cause):
        read_content(content)


def test_a_cut_off_gzip_file_is_refused():
    with pytest.raises(TextFileError, match="is truncated"):
        read_content(gzip.compress(CLEAN.encode())[:-9], "a.csv.gz")


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARS", 1_000_000)
    with pytest.raises(TextFileError, match="line 2: longer than"):
        read_content("text\n" + "a" * 1_000_001)


def test_rows_are_streamed():
    file = io.BytesIO(b"text\n" + b"some words\n" * 100_000)
    rows = read_rows(file, "a.csv")
    next(rows)
    assert file.tell() < 100_000


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    texts=st.lists(st.text('ab ,;|"\t\né👍', min_size=1).map(str.strip).filter(bool), max_size=5),
    separator=st.sampled_from(",;\t|"),
)
def test_whatever_a_csv_writer_saves_is_read_back(texts, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert [row.text for row in read_content(file.getvalue())] == texts


def read_texts(content, name="a.csv", **options):
    return [row.text for row in read_content(content, name, **options)]


FEEDBACK = "id,feedback,type\n1,great food,praise\n2,where is my order,question\n3,awful,complaint\n"


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "-"])
@pytest.mark.parametrize(
    "content",
    [
        FEEDBACK,
        FEEDBACK.replace(",", ";"),
        FEEDBACK.replace(",", "\t"),
        FEEDBACK.replace("question", "text"),
        FEEDBACK.replace("\n2", "\n\n2"),
        "Review\n" + FEEDBACK,
    ],
)
def test_an_unknown_header_is_listed_and_can_be_named(content, name):
    with pytest.raises(TextFileError, match=r"\['id', 'feedback', 'type'\].*--text-column"):
        read_content(content, name)
    assert read_texts(content, name, text_column="feedback") == ["great food", "where is my order", "awful"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("feedback,type\ngreat food,praise\nwhere is it,question\nfine,praise\n", {}),
        ("feedback,type\nwhere is it,text\nfine,image\n", {}),
        ("feedback\ngreat food\nquestion\nfine\n", {}),
        ("2,where is it,question\n3,fine,praise\n", {}),
        ("where is it,question\nfine,praise\nwhy,question\n", {}),
        (FEEDBACK, {"text_column": "question"}),
    ],
)
def test_a_row_of_data_is_never_the_header(content, options):
    with pytest.raises(TextFileError, match="--text-column"):
        read_content(content, **options)


@pytest.mark.parametrize(
    "lines",
    [
        ["I loved it", "awful film", "boring", "review, class", "great food", "bad food"],
        ["review, class", "great food", "bad food"],
        ["question, anyone?", "slow, cold", "hot, fast"],
        ["fine", "text", "[sic] good", "{wow}"],
        ['["Up"] is good', "fine"],
    ],
)
def test_no_plain_line_is_taken_for_a_header(lines):
    assert read_texts("\n".join(lines), "a.txt") == lines


@pytest.mark.parametrize("name", ["a.txt", "-", "a.csv"])
@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,great food\n2,bad food\n",
        "ID; Review\n1; great food\n2; bad food\n",
        "Review\n\nid,text\n1,great food\n2,bad food\n",
        "| id | text |\n|---|:---|\n| 1 | great food |\n| 2 | bad food |\n",
    ],
)
def test_a_table_is_one_whatever_its_name(content, name):
    assert read_texts(content, name) == ["great food", "bad food"]


def test_labels_after_a_tab_are_not_taken_for_text():
    with pytest.raises(TextFileError, match="looks like a table"):
        read_content("great food\t1\nbad food\t0\n", "a.txt")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Great food,positive\nbad food,negative\nit is 5",positive\nfine,positive\n',
        'text,label\n"Great food,positive\nit is 5",negative\nfine,positive\n',
        'id,text\n1,"Great food\n2,it is 5"\n',
        'label,text\ngood,"Great food\nbad,it is 5"\nbad,slow\n',
    ],
)
def test_two_stray_quotes_do_not_join_rows(content, separator):
    with pytest.raises(TextFileError, match="line 2: a quote is closed only on line"):
        read_content(content.replace(",", separator))


def test_a_text_may_have_lines_with_commas():
    text = "Dear all, hello\n2, or 3, were good\nbye, Al"
    assert read_texts(f'id,text\n1,"{text}"\n') == read_texts(f'text,label\n"{text}",good\n') == [text]


RECORDS = [{"id": index, "Text": text, "label": label} for index, (text, label) in enumerate(ROWS)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "-"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "\n\n".join(map(json.dumps, RECORDS)),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
    ids=["list", "indented list", "lines", "indented objects"],
)
def test_json_gives_its_texts_and_labels(content, name):
    assert [(row.text, row.label) for row in read_content(content, name, labelled=True)] == ROWS
    assert read_texts(content, name) == [text for text, _ in ROWS]


def test_json_strings_keys_and_lines():
    assert [(row.line, row.text) for row in read_content('[\n"a",\n"b"\n]', "-")] == [(2, "a"), (3, "b")]
    assert read_texts('{"note": "a"}\n{"note": null}\n{}', "a.jsonl", text_column="note") == ["a", "", ""]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"note": "a"}', r"\['note'\].*--text-column"),
        ('{"text": "a"}\n{"text": "b\n', "line 2: not valid JSON"),
        ('[{"text": "a"},', "not closed"),
        ('{"text": {"0": "a"}}', "one record for each text"),
        ('[["a", "good"]]', "expected an object"),
        ("[1, 2]", "expected an object"),
        ('{"text": "\\ud83d"}', "unpaired surrogate"),
        ("[" * 999_999 + "]" * 999_999, "nested too deeply"),
    ],
    ids=range(8),
)
def test_json_of_another_shape_names_the_cause(content, cause):
    with pytest.raises(TextFileError, match=cause):
        read_content(content, "a.json")
