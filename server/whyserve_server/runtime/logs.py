"""One JSON object per line on standard error. Fields go in `extra={"fields": {...}}`."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any


class RemoteError(Exception):
    """An exception from another process, in the form that `describe_exception` returns."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(f"{description['exception']} at\n{''.join(description['traceback'])}")
        self.description = description


def describe_exception(error: BaseException) -> dict[str, Any]:
    """Return the type and traceback of `error`. Its message is omitted, as it may quote a caller's text."""
    if isinstance(error, RemoteError):
        return error.description
    frames = traceback.format_tb(error.__traceback__)
    if error.__cause__ and error.__cause__ is not error:
        cause = describe_exception(error.__cause__)
        frames += [f"Caused by {cause['exception']} at\n", *cause["traceback"]]
    return {"exception": type(error).__name__, "traceback": frames}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[1]:
            line |= describe_exception(record.exc_info[1])
        return json.dumps(line, default=str)


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("whyserve_server").setLevel(level.upper())
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
