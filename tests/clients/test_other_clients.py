"""The Node example, and the grpcurl commands exactly as docs/clients.md has them."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support import tiny_model
from tests.support.servers import PROJECT, build_environment, serve_in_process
from tests.support.tools import require_program, run_command

TOKEN = "sixteen-letters-or-more"


@pytest.fixture(scope="module")
def guarded(tiny_root, pki, tmp_path_factory):
    file = tmp_path_factory.mktemp("access") / "access.toml"
    file.write_text(f'[[caller]]\nname = "example"\ntoken = "{TOKEN}"\n')
    with serve_in_process(
        tiny_root, access_file=file, tls_cert=pki.server.cert, tls_key=pki.server.key
    ) as server:
        yield server


def test_the_grpcurl_examples(tiny_root, guarded, pki):
    require_program("grpcurl")
    page = (PROJECT / "docs/clients.md").read_text()
    listing, explaining, with_token = re.findall(r"^grpcurl (?:.*\\\n)*.*", page, re.MULTILINE)

    def run_example(command, server):
        command = command.replace("127.0.0.1:8600", server.address).replace("sentiment", "tiny")
        return run_command(
            "bash", "-c", command.replace("ca.pem", str(pki.ca)), env=build_environment(token=TOKEN)
        )

    with serve_in_process(tiny_root) as server:
        assert "whyserve.v1.ExplainerService.ExplainText" in run_example(listing, server)
        probabilities = json.loads(run_example(explaining, server))["prediction"]["probabilities"]
    assert probabilities == pytest.approx(tiny_model.compute_probabilities(2, "not a good film"), abs=1e-4)
    assert json.loads(run_example(with_token, guarded))["models"][0]["model"] == {
        "name": "tiny",
        "version": "2",
    }


@pytest.mark.slow
def test_the_node_example(guarded, pki, tmp_path):
    directory = shutil.copytree(PROJECT / "clients/node", tmp_path / "clients/node")
    shutil.copytree(PROJECT / "proto", tmp_path / "proto")
    run_command(
        require_program("npm"), "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=directory
    )
    text = "👍 not a good film"
    command = [require_program("node"), directory / "explain.js", "tiny", text]
    variables = {"server": guarded.address, "ca_cert": pki.ca}
    response = json.loads(run_command(*command, env=build_environment(token=TOKEN, **variables)))
    assert response["label"] == ["no", "yes", "maybe"][tiny_model.compute_probabilities(2, text).argmax()]
    assert response["ngrams"]
    assert all(f" {ngram['text']} " in f" {text} " for ngram in response["ngrams"])
    unauthenticated = subprocess.run(
        command, env=build_environment(**variables), capture_output=True, text=True
    )
    assert unauthenticated.returncode == 1
    assert "UNAUTHENTICATED" in unauthenticated.stderr
