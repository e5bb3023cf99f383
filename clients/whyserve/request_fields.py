"""Builds protobuf requests from a caller's arguments, and reports invalid values as `InvalidArgument`."""

import re
from collections.abc import Callable
from typing import Any

from whyserve.errors import InvalidArgument
from whyserve.v1 import model_pb2


def build_model_spec(name: str, version: int | str | None = None) -> model_pb2.ModelSpec:
    """`version` is a number, a TF-Serving label, or None for the newest."""
    if isinstance(version, str) and not version.isdecimal():
        return build_message(model_pb2.ModelSpec, name=name, version_label=version)
    return build_message(model_pb2.ModelSpec, name=name, version=None if version is None else int(version))


def build_record_headers(request_id: str | None, record: bool | None) -> tuple[tuple[str, str], ...]:
    """The server would replace an invalid id with a random one, under which the caller cannot look it up."""
    if request_id is not None and not re.fullmatch(r"[\w.:=-]{1,100}", request_id, re.ASCII):
        raise InvalidArgument(
            f"`request_id` must be 1 to 100 ASCII letters, digits or `_.:=-`; got {request_id[:200]!r}.",
            "BAD_OPTION",
        )
    headers = {
        "x-request-id": request_id,
        "x-whyserve-record": None if record is None else str(record).lower(),
    }
    return tuple((name, value) for name, value in headers.items() if value is not None)


def build_message[M](message_type: Callable[..., M], /, **fields: Any) -> M:
    try:
        return message_type(**fields)
    except UnicodeError as error:
        raise InvalidArgument("A text is not valid Unicode.", "BAD_ENCODING") from error
    except ValueError as error:
        raise InvalidArgument(str(error), "BAD_OPTION") from error


def parse_enum(enum: Any, prefix: str, name: str | None) -> int:
    """Return the value of a protobuf enum for a short name such as "lrp", or 0 for None."""
    if name is None:
        return 0
    values = {key.removeprefix(prefix).lower(): value for key, value in enum.items() if value}
    if name.lower() not in values:
        raise InvalidArgument(f"{name!r} is not one of: {', '.join(values)}.", "BAD_OPTION")
    return values[name.lower()]
