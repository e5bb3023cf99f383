"""Calls a function in a new Python process, with JSON arguments, progress and result.

PyTorch and TensorFlow can crash when loaded together, and a process that exits returns all its memory.
"""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from whyserve_server.errors import ERROR_CLASSES, ServiceError, UnusableModel

_LOG_TAIL_BYTES = 2000


class ReportProgress(Protocol):
    def __call__(self, stage: str, done: int = 0, total: int = 0) -> None: ...


def run_in_subprocess(target: str, arguments: dict[str, Any], report_progress: ReportProgress) -> Any:
    """Return `target(report_progress, **arguments)`, or raise its `ServiceError`.

    `target` is `module:function`. The process ends with this call, or with the calling process.
    """
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],  # -P: the working directory may hold a checkpoint's code.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            process_group=0,  # Ctrl-C reaches only the caller, which stops this process before it cleans up.
        ) as process:
            assert process.stdin and process.stdout
            try:
                process.stdin.write(json.dumps([target, arguments]).encode() + b"\n")
                process.stdin.flush()
                for kind, value in map(json.loads, process.stdout):
                    if kind == "result":
                        return value
                    if kind == "error":
                        raise ERROR_CLASSES.get(value[0], ServiceError)(*value[1:])
                    report_progress(*value)
                process.wait()
            finally:
                process.kill()
                process.wait()
        log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        output = log.read().decode(errors="replace").strip()
    cause = (
        "was killed, probably for lack of memory."
        if process.returncode == -signal.SIGKILL
        else f"exited with status {process.returncode}. Its last output:\n{output}"
    )
    raise UnusableModel("IMPORT_FAILED", f"The conversion process {cause}")


def _run_target(send_event: Callable[[str, Any], None]) -> None:
    target, arguments = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def report_progress(stage: str, done: int = 0, total: int = 0) -> None:
        send_event("progress", [stage, done, total])

    try:
        send_event("result", pkgutil.resolve_name(target)(report_progress, **arguments))
    except ServiceError as error:
        send_event("error", [error.class_name, error.reason, error.message])


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns once the parent's end of the pipe is closed.
    os._exit(1)


def main() -> None:
    events = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print to standard output.

    def send_event(kind: str, value: Any) -> None:
        events.write(json.dumps([kind, value]) + "\n")

    try:
        _run_target(send_event)
    except Exception:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main()
