"""One exception class for each gRPC status code."""

import os
import warnings
from typing import Any

import grpc


class WhyserveError(Exception):
    """A failed call. `code` is its gRPC status, `reason` a stable identifier, and `message` the cause."""

    code = grpc.StatusCode.UNKNOWN

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason


class InvalidArgument(WhyserveError, ValueError):
    """The request, or an input file, is invalid."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(WhyserveError):
    """The server has no such model, version, data set or job."""

    code = grpc.StatusCode.NOT_FOUND


class FailedPrecondition(WhyserveError):
    """The model does not support the request, or its whyserve.toml is incomplete."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Unavailable(WhyserveError):
    """The server, or TF-Serving behind it, is unreachable. A retry may succeed."""

    code = grpc.StatusCode.UNAVAILABLE


class ResourceExhausted(WhyserveError):
    """A queue or quota is full, or a message is too large."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceeded(WhyserveError):
    """The call's timeout or the job's time limit has passed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class Cancelled(WhyserveError):
    """The job was cancelled."""

    code = grpc.StatusCode.CANCELLED


class Unauthenticated(WhyserveError):
    """The token is missing or invalid."""

    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDenied(WhyserveError):
    """The token does not allow this call."""

    code = grpc.StatusCode.PERMISSION_DENIED


_BY_CODE = {kind.code: kind for kind in WhyserveError.__subclasses__()}


def from_rpc_error(rpc_error: Any, address: str) -> WhyserveError:
    """Convert a `grpc.RpcError` from the server at `address` to its typed error."""
    code, message, reason = rpc_error.code(), rpc_error.details() or "", _parse_reason(rpc_error)
    if code == grpc.StatusCode.UNAVAILABLE and not reason:
        message = f"Cannot reach a whyserve server at {address} ({message})"
    error = _BY_CODE.get(code, WhyserveError)(message, reason)
    error.code = code
    return error


def _parse_reason(rpc_error: Any) -> str:
    from google.rpc import error_details_pb2, status_pb2  # Calls that succeed need not load these.

    info = error_details_pb2.ErrorInfo()
    for key, value in rpc_error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    return info.reason


class WhyserveWarning(UserWarning):
    """A caveat of a successful call, such as rows that were skipped."""


def warn_user(message: str) -> None:
    warnings.warn(message, WhyserveWarning, skip_file_prefixes=(os.path.dirname(__file__),))
