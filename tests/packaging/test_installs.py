"""Installs outside the checkout: the image's steps, a wheel, a git URL and the light client."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import whyserve
from tests.support.servers import (
    PROJECT,
    ServerProcess,
    build_environment,
    find_free_port,
    run_process,
    serve_in_process,
)
from tests.support.tiny_model import is_prediction_of
from tests.support.tools import require_program, run_command

pytestmark = pytest.mark.slow


def build_clean_environment(**overrides):
    """Return an environment without a path to the checkout."""
    return {name: value for name, value in build_environment().items() if name != "PYTHONPATH"} | overrides


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the project's tracked files as they are now."""
    directory = tmp_path_factory.mktemp("source")
    for name in run_command(require_program("git"), "ls-files", cwd=PROJECT).splitlines():
        if (PROJECT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, directory / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]):
        run_command("git", *step, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def image(source, tmp_path_factory):
    """Carries out the Dockerfile's build stage under a temporary directory, and reads its last stage."""
    directory = tmp_path_factory.mktemp("image")
    dockerfile = (source / "Dockerfile").read_text().replace("/opt/whyserve", str(directory / "venv"))
    build, final = (
        re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE) for stage in dockerfile.split("FROM ")[1:]
    )
    work = directory / "src"
    variables = build_clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for instruction, rest in build:
        if instruction == "ARG":
            variables |= dict([rest.split("=")])
        elif instruction == "COPY":
            *names, target = rest.split()
            for name in names:
                (work / target).mkdir(parents=True, exist_ok=True)
                if (source / name).is_dir():
                    shutil.copytree(source / name, work / target, dirs_exist_ok=True)
                else:
                    shutil.copy(source / name, work / target)
        elif instruction == "RUN":
            run_command("sh", "-c", rest, cwd=work, env=variables)
    shutil.rmtree(work)
    last = dict(final)
    yield SimpleNamespace(
        bin=directory / "venv/bin",
        variables=dict(
            pair.split("=") for name, rest in final if name == "ENV" for pair in shlex.split(rest)
        ),
        command=json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"]),
        health_check=json.loads(last["HEALTHCHECK"].partition("CMD")[2]),
        user=last["USER"],
    )
    shutil.rmtree(directory)  # Gigabytes.


def test_the_images_entry_point_serves_and_its_health_check_tells(image, tiny_root, tmp_path):
    ports = {"PORT": 0, "METRICS_PORT": 0, "HEALTH_PORT": find_free_port()}
    here = {"HOST": "127.0.0.1", "MODELS": tiny_root, "STATE": tmp_path / "state", **ports}
    variables = image.variables | {f"WHYSERVE_{name}": str(value) for name, value in here.items()}
    variables |= {"HOME": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "numba")}
    variables["PATH"] = variables["PATH"].replace("$PATH", os.defpath)

    def is_healthy():
        return subprocess.run(image.health_check, env=variables, cwd=tmp_path).returncode == 0

    assert int(image.user) > 0
    assert not is_healthy()
    with run_process(image.command, tmp_path / "log", env=variables, cwd=tmp_path) as process:
        server = ServerProcess(process, tmp_path / "log")
        assert is_healthy()
        with whyserve.Client(server.address) as client:
            assert is_prediction_of(2, "good fun", client.explain_text("tiny", "good fun"))
    assert process.returncode == 0


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_where_it_was_installed(image, source, tmp_path, origin):
    """The dependencies stay from the image's install, which took them from the same metadata."""
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        run_command(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    run_command(image.bin / "pip", "uninstall", "--yes", "whyserve", env=build_clean_environment())
    run_command(image.bin / "pip", "install", requirement, env=build_clean_environment())
    printed = run_command(
        image.bin / "whyserve", "demo", cwd=tmp_path, env=build_clean_environment(HOME=str(tmp_path))
    )
    assert "positive" in printed
    assert "whyserve serve" in printed


def test_the_light_client_works_with_its_oldest_dependencies(source, tiny_root, tmp_path):
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/whyserve"
    requirements = tomllib.loads((source / "clients/pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [requirement.partition(",")[0].replace(">=", "==") for requirement in requirements]
    # The oldest releases of the other compiled libraries have no wheels for this Python.
    oldest = [
        requirement
        for requirement in oldest
        if requirement.startswith(("grpcio", "jinja2", "protobuf", "rich", "typer"))
    ]
    run_command(pip, "install", source / "clients", *oldest, env=build_clean_environment())
    assert not re.search("tensorflow|numba|scikit", run_command(pip, "list", env=build_clean_environment()))
    assert "--data" in run_command(command, "audit", "--help", env=build_clean_environment())
    incomplete = subprocess.run(
        [command, "audit", "tiny"], env=build_clean_environment(), capture_output=True, text=True
    )
    assert "Missing option '--data'" in incomplete.stderr
    with serve_in_process(tiny_root) as server:
        options = ["--server", server.address, "--json", "--html", tmp_path / "page.html"]
        response = json.loads(
            run_command(
                command, "text", "tiny", "good fun", *options, env=build_clean_environment(), cwd=tmp_path
            )
        )
        refused = subprocess.run(
            [command, "text", "huge", "good", *options],
            env=build_clean_environment(),
            capture_output=True,
            text=True,
        )
    assert [word["text"] for word in response["words"]] == ["good", "fun"]
    assert "fun" in (tmp_path / "page.html").read_text()
    assert "Known models: tiny" in refused.stderr
