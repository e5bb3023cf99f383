"""Runs the README's first call as it is written, on a free port."""

import json
import re
import shlex

from tests.support.servers import PROJECT, serve_in_process
from tests.support.tools import require_program, run_command

FIRST_SCREEN = (PROJECT / "README.md").read_text(encoding="utf-8").splitlines()[:25]


def test_the_first_screen_has_a_curl_call_that_returns_an_explanation():
    start, call = (next(line for line in FIRST_SCREEN if word in line) for word in ("serve --", "curl "))
    models, port = re.fullmatch(
        r"\.venv/bin/whyserve serve --models (\S+) --http-port (\d+) &", start
    ).groups()
    with serve_in_process(PROJECT / models, http_port=0) as server:
        _, *arguments = shlex.split(call.replace(f":{port}/", f":{server.url.rpartition(':')[2]}/"))
        response = json.loads(run_command(require_program("curl"), "-s", "--noproxy", "*", *arguments))
    ((negative, positive),), (explanation,) = response["predictions"], response["explanations"]
    assert negative > positive and explanation["prediction"]["label"] == "negative"
    assert max(explanation["words"], key=lambda word: word["relevance"])["text"] == "waste"
