"""Errors that are reported to callers. Any other exception is a bug and reaches callers as INTERNAL."""


class ServiceError(Exception):
    """`reason` is a stable name for programs, listed in docs/errors.md; the message names the cause.

    `code` is the name of a `google.rpc.Code`, from which each transport derives its status.
    """

    code = "INTERNAL"

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message

    @property
    def class_name(self) -> str:
        """The key in `ERROR_CLASSES` with which another process re-raises this error."""
        return next(
            error_class.__name__ for error_class in type(self).__mro__ if error_class.__module__ == __name__
        )


class InvalidInput(ServiceError):
    code = "INVALID_ARGUMENT"


class NotFound(ServiceError):
    code = "NOT_FOUND"


class UnusableModel(ServiceError):
    """The model, as stored or configured, does not support the request."""

    code = "FAILED_PRECONDITION"


class Unavailable(ServiceError):
    """A dependency is unavailable. A retry may succeed."""

    code = "UNAVAILABLE"


class Exhausted(ServiceError):
    code = "RESOURCE_EXHAUSTED"


class DeadlineExceeded(ServiceError):
    code = "DEADLINE_EXCEEDED"


class Cancelled(ServiceError):
    code = "CANCELLED"


class Unauthenticated(ServiceError):
    code = "UNAUTHENTICATED"


class PermissionDenied(ServiceError):
    code = "PERMISSION_DENIED"


def make_call_ended_error() -> Cancelled:
    return Cancelled("CALL_ENDED", "The call was cancelled before the response was sent.")


ERROR_CLASSES = {error_class.__name__: error_class for error_class in ServiceError.__subclasses__()}
"""Errors cross process boundaries as (class name, reason, message)."""
