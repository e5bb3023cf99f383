"""No output option overwrites an input, and unusable options are refused, before a server is contacted."""

from pathlib import Path

import pytest
from PIL import Image

from whyserve.cli import main
from whyserve.cli.output_guard import check_output_paths


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHYSERVE_SERVER", "127.0.0.1:0")
    for directory in ("photos", "links", "models"):
        Path(directory).mkdir()
    for name in ("data.csv", "labels.csv", "words.txt", "token", "models/whyserve.toml", "photos/old.html"):
        Path(name).write_text("text\nfine\n")
    Image.new("L", (4, 4)).save("photos/a.png")
    Path("symlink.html").symlink_to("data.csv")
    Path("hardlink.html").hardlink_to("photos/a.png")
    Path("links/a.png").symlink_to(tmp_path / "photos/a.png")


def run_refused_command(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(command.split())
    assert exit_info.value.code
    return capsys.readouterr().err + str(exit_info.value.code)


@pytest.mark.parametrize(
    "command",
    [
        "audit m --data data.csv --report photos/../data.csv",
        "audit m --data data.csv --report symlink.html",
        "audit m --data photos --report hardlink.html",
        "audit m --data links --report photos/a.png",
        "audit m --data photos --report labels.csv",
        "audit m --data labels.csv --report photos/a.png",
        "audit m --data data.csv --neutral words.txt --report words.txt",
        "audit m --data data.csv --token-file token --report token",
        "audit m --data data.csv --models models --report models/whyserve.toml",
        "compare m 1 2 --data data.csv --report data.csv",
        "image m photos/a.png --html photos/a.png",
        "text m --file data.csv --html data.csv",
    ],
)
def test_output_may_not_be_an_input(command, capsys):
    assert "would overwrite the input" in run_refused_command(command, capsys)


@pytest.mark.parametrize("output", ["photos/old.html", "photos/new.html", "words.txt"])
def test_other_files_may_be_written(output):
    assert check_output_paths({"data": "photos", "report": Path(output)}) is None


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("text m fine --text-column a", "only with --file"),
        ("datasets --label-column a", "only with --upload"),
        ("image m photos/a.png --label-column a", "only with --data"),
        ("image m photos/a.png --max-rules 3", "only with --data"),
        ("models --state here", "only with --models"),
    ],
)
def test_unused_option_is_refused(command, cause, capsys):
    assert cause in run_refused_command(command, capsys)
