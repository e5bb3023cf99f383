"""Python client for whyserve."""

from whyserve.client import AsyncClient, Client
from whyserve.errors import (
    Cancelled,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    WhyserveError,
    WhyserveWarning,
)
from whyserve.importing import ImportResult, import_model, set_up_names
from whyserve.results import Audit, Comparison, Drift, Record

__all__ = [
    "AsyncClient",
    "Audit",
    "Cancelled",
    "Client",
    "Comparison",
    "DeadlineExceeded",
    "Drift",
    "FailedPrecondition",
    "ImportResult",
    "InvalidArgument",
    "NotFound",
    "PermissionDenied",
    "Record",
    "ResourceExhausted",
    "Unauthenticated",
    "Unavailable",
    "WhyserveError",
    "WhyserveWarning",
    "import_model",
    "set_up_names",
]
