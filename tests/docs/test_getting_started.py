"""Runs the code blocks of docs/getting-started.md as a new user would, in an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import build_environment, run_server

PAGE = (Path(__file__).parents[2] / "docs/getting-started.md").read_text(encoding="utf-8")


def list_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def extract_legend(output):
    """The rest depends on how training rounds on this machine."""
    return re.findall(r"^\w+ = .*", output, re.MULTILINE)


@pytest.mark.slow
def test_the_walk_from_keras_to_an_explanation(tmp_path):
    def run_command(*command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = build_environment() | {"PATH": path, "XDG_STATE_HOME": str(tmp_path)}
        completed = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        assert completed.returncode == 0, completed.stderr
        return completed.stdout

    train, export, call = list_code_blocks("python")
    name_classes, explain, start_server = list_code_blocks("sh")
    run_command(sys.executable, "-c", train + export)
    assert "negative, positive" in run_command("sh", "-ec", name_classes)
    explained = run_command("sh", "-ec", explain)
    assert re.search("^Sufficient: .*awful", explained, re.MULTILINE), explained
    assert extract_legend(explained) == extract_legend(list_code_blocks("text")[0]) != []
    assert "awful" in (tmp_path / "why.html").read_text(encoding="utf-8")

    assert start_server == "whyserve serve --models models\n"
    with run_server(tmp_path / "models") as server:  # The same command, on a free port.
        output = run_command(sys.executable, "-c", call.replace("127.0.0.1:8600", server.address))
    assert output.startswith("negative") and "dull" in output
