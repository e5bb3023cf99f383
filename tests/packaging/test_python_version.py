"""An unsupported Python stops `make` and `pip install .` with instructions."""

import runpy
import shutil
import subprocess
import sys

import pytest

from tests.support.servers import PROJECT

FIND_PYTHON = PROJECT / "scripts/find_python.sh"


def run_find_python(path_directory, *arguments):
    for program in ("cat", "dirname"):
        (path_directory / program).symlink_to(shutil.which(program))
    environment = {"PATH": str(path_directory)}
    return subprocess.run([FIND_PYTHON, *arguments], env=environment, capture_output=True, text=True)


def test_make_finds_the_required_python_under_another_name(tmp_path):
    (tmp_path / "python3").symlink_to(sys.executable)
    result = run_find_python(tmp_path)
    assert (result.returncode, result.stdout.strip()) == (0, str(tmp_path / "python3"))


@pytest.mark.parametrize(
    ("arguments", "expected"), [((), "uv python install 3.14"), (("/bin/false",), "is not Python 3.14")]
)
def test_make_gives_instructions_without_the_required_python(tmp_path, arguments, expected):
    result = run_find_python(tmp_path, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert expected in result.stderr


def test_pip_gives_instructions_on_another_python(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(SystemExit, match=r"python3\.14 -m venv"):
        runpy.run_path(str(PROJECT / "setup.py"))
