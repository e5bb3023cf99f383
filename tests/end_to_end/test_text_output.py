"""What `whyserve text` prints and writes can be read without the docs, and through a pipe."""

import json
import re
from pathlib import Path

import pytest

import whyserve_server
from tests.support.servers import link_models, serve_in_process
from whyserve.cli import main
from whyserve.cli.text_view import build_terminal_legend, print_explanation, print_legend
from whyserve.reports.text import TextView, render_text_page
from whyserve.v1 import text_pb2

DEMO = Path(whyserve_server.__file__).parent / "demo_models" / "sentiment"
TEXT = "A good cast, but the plot is a complete waste of time."
METHODS = [name.removeprefix("TEXT_METHOD_").lower() for name in text_pb2.TextMethod.keys()[1:]]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serve_in_process(link_models(tmp_path_factory.mktemp("root"), DEMO)) as server:
        yield server.address


@pytest.fixture
def run(address, capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["text", "sentiment", "--server", address, *map(str, arguments)])
        assert ended.value.code == 0
        return capsys.readouterr().out

    return run_command


@pytest.mark.parametrize("method", METHODS)
def test_every_output_defines_the_sets_of_its_method(run, tmp_path, method):
    file, page, summary_page = (tmp_path / name for name in ("texts.txt", "one.html", "all.html"))
    file.write_text(TEXT)
    single_output = run(TEXT, "--method", method, "--html", page)
    summary = run("--file", file, "--method", method, "--html", summary_page)
    for output in (single_output, summary, page.read_text(), summary_page.read_text()):
        claims = re.findall(r"the prediction (?:holds|flips) with .*(ablated|deleted)", output)
        assert claims == ["ablated" if method == "lrp" else "deleted"] * 2
    for output in (single_output, page.read_text()):
        assert ("no unit" if method == "lrp" else "log-odds") in output


def test_a_table_of_two_classes_has_one_number_a_row(run, tmp_path):
    out = run(TEXT, "--html", tmp_path / "page.html")
    rows = (
        out.split("─\n")[1].split("\n\n")[0].splitlines()
        + (tmp_path / "page.html").read_text().split("<tr>")[2:]
    )
    assert {len(re.findall(r"[+-]\d\.\d+", row)) for row in rows if "weaker" not in row} == {1}


@pytest.mark.parametrize("method", METHODS)
def test_the_marks_of_verify_show_the_text_that_the_model_got(run, tmp_path, method):
    options = [TEXT, "--verify", "--method", method]
    trials = json.loads(run(*options, "--json"))["verification"]
    out = run(*options, "--html", tmp_path / "page.html")
    expected = [trials[name]["text"].split() for name in ("kept", "deleted", "smallest_flip")]
    for output, mark in [
        (out, r"\[-(.*?)-\]"),
        ((tmp_path / "page.html").read_text(), "<del.*?>(.*?)</del>"),
    ]:
        marked = re.findall("“(.*)” gives", output)
        assert [re.sub(mark, "", line).split() for line in marked] == expected
        assert {re.sub(mark, r"\1", line) for line in marked} == {TEXT}


def _print_response(text, response):
    print_explanation(view := TextView(text, response))
    print_legend(build_terminal_legend(view))


def _create_response(**fields):
    return text_pb2.ExplainTextResponse(
        method=text_pb2.TEXT_METHOD_DELETION,
        explained=True,
        classes=["no", "yes"],
        prediction={"label": "no", "probabilities": [0.9, 0.1]},
        **fields,
    )


def test_unmeasured_words_differ_from_words_that_scored_zero(capsys):
    words = [{"start": 2 * index, "end": 2 * index + 1, "unmeasured": index in (1, 2)} for index in range(4)]
    response = _create_response(words=words)
    _print_response("a b c d", response)
    out = capsys.readouterr().out
    assert out.startswith("a [?b c?] d\n") and "not measured" in out
    page = render_text_page([TextView("a b c d", response)])
    assert "".join(re.findall('title="not measured">(.*?)<', page)) == "b c" and "Hatched" in page


def test_a_trial_without_a_prediction_and_a_missing_flip_are_reported(capsys):
    without_prediction = {"deleted_words": [0]}
    verification = {"kept": without_prediction, "deleted": without_prediction}
    _print_response("a", _create_response(words=[{"end": 1}], verification=verification))
    out = capsys.readouterr().out
    assert "“[-a-]” gets no prediction" in out and "Smallest flip: none was found" in out


def test_padding_is_explained_where_it_appears(capsys):
    for padding in (True, False):
        _print_response("a", _create_response(ngrams=[{"padding": padding, "contributions": [0, 0]}]))
        assert ("(padding) = " in capsys.readouterr().out) == padding
