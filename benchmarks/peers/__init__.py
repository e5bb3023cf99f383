"""Baselines with other dependencies. Each runs in a subprocess, in the environment build/peers/NAME.

`NAME.txt` or `NAME.conda` lists the environment, which `make` builds. `NAME.py` ends with `serve_calls`.
Both processes import this file, so it uses only the standard library.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PROJECT = Path(__file__).parents[2]


@contextmanager
def start_peer(name: str, *arguments: object) -> Iterator[Callable[..., tuple[float, Any]]]:
    """Yield `call(function, *arguments)`, which returns the subprocess's elapsed seconds and the result."""
    subprocess.run(["make", "--silent", f"build/peers/{name}/.installed"], cwd=_PROJECT, check=True)
    command = [_PROJECT / f"build/peers/{name}/bin/python", "-m", f"{__name__}.{name}", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), cwd=_PROJECT, text=True, **pipes) as process:

        def call(*request: object) -> tuple[float, Any]:
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            if not (response := process.stdout.readline()):
                raise RuntimeError(f"The peer process `{name}` has exited.")
            return tuple(json.loads(response))

        try:
            yield call
        finally:
            process.kill()


def serve_calls(*functions: Callable[..., Any]) -> None:
    """Serve calls from standard input. Converting a result's arrays to lists is not timed."""
    response_pipe, by_name = (
        os.fdopen(os.dup(1), "w"),
        {function.__name__: function for function in functions},
    )
    os.dup2(2, 1)  # Keeps the libraries' output off the response pipe.
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        start_time = time.perf_counter()
        result = by_name[name](*arguments)
        response = [time.perf_counter() - start_time, result]
        print(json.dumps(response, default=lambda array: array.tolist()), file=response_pipe, flush=True)
