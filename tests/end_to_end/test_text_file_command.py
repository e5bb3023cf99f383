import json
from collections import Counter
from pathlib import Path

import pytest

import whyserve_server
from tests.support.servers import link_models, serve_in_process
from whyserve.cli import main, text_file

DEMO = Path(whyserve_server.__file__).parent / "demo_models" / "sentiment"
TEXTS = ["Great food.", "GREAT phone, great price", "The worst <script> ever", "worst service"] * 5


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serve_in_process(link_models(tmp_path_factory.mktemp("root"), DEMO)) as server:
        yield server.address


@pytest.fixture
def run(address, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(text_file, "BATCH_TEXTS", 3)

    def run_command(content, *options, name="texts.csv"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        with pytest.raises(SystemExit) as exit_info:
            main(["text", "sentiment", "--server", address, "--file", str(tmp_path / name), *options])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_json_lines_come_in_order_and_the_summary_counts_them(run):
    code, out, err = run(
        "id;Text\n" + "".join(f"{index};{text}\n" for index, text in enumerate(TEXTS)), "--json"
    )
    responses = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert [response["words"][0]["text"] for response in responses] == [text.split()[0] for text in TEXTS]

    negative = [response for response in responses if response["prediction"]["label"] == "negative"]
    sufficient = Counter(
        name
        for response in negative
        for name in {n["text"].lower() for n in response["ngrams"] if n["sufficient"]}
    )
    section = [line.split() for line in err[err.index("negative: 10 texts") :].splitlines()]
    assert sufficient
    for name, count in sufficient.items():
        assert [*(name or "(padding)").split(), str(count)] in [line[:-1] for line in section]


def test_a_row_with_no_text_fails_alone_and_keeps_its_line(run):
    code, out, err = run("id,text\n1,good\n2,\n3,bad\n", "--json")
    assert (code, ["error" in json.loads(line) for line in out.splitlines()]) == (1, [False, True, False])
    assert "line 3" in err


def test_plain_lines_and_a_page_in_which_text_stays_text(run, tmp_path):
    code, out, _ = run("\n".join(TEXTS), "--html", str(tmp_path / "page.html"), name="texts.txt")
    page = (tmp_path / "page.html").read_text()
    assert (code, "20 texts classified" in out, "20 texts classified" in page) == (0, True, True)
    assert "<script>" not in page


@pytest.mark.parametrize(("content", "cause"), [("text\n", "holds no texts"), ("a,b\n", "no header")])
def test_an_unreadable_file_is_one_error_line(run, content, cause):
    assert cause in run(content)[0]
