"""The interface that serves TF-Serving's RPCs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from whyserve_server.errors import ServiceError

DEFAULT_SIGNATURE = "serving_default"
Arrays = Mapping[str, np.ndarray]
_MAX_MESSAGE_BYTES = 1024


class TfServingError(ServiceError):
    """A status from TF-Serving, or one that imitates it. It is returned to the caller unchanged."""

    def __init__(self, code: str, message: str, trailers: Sequence[tuple[str, str | bytes]] = ()) -> None:
        super().__init__("TF_SERVING_ERROR", message)
        self.code, self.trailers = code, tuple(trailers)


def make_tf_serving_error(message: str, code: str = "INVALID_ARGUMENT") -> TfServingError:
    """Create the error, truncating `message` as TF-Serving does."""
    encoded = message.encode(errors="replace")
    suffix = "...TRUNCATED" * (len(encoded) > _MAX_MESSAGE_BYTES)
    return TfServingError(code, encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore") + suffix)


class Caller(Protocol):
    """The client that waits for a response. `deadline` is a `time.monotonic()` value."""

    deadline: float | None
    reserves_explanation_time: bool
    """Whether a prediction's estimated time counts twice, for the explanations that follow it."""

    @property
    def request_id(self) -> str: ...

    def is_active(self) -> bool: ...

    def add_done_callback(self, callback: Callable[[], object]) -> None: ...


@dataclass(frozen=True)
class ModelHandle:
    """A resolved version. `run` takes (signature name, inputs, output aliases); no aliases means all."""

    name: str
    version: int
    signatures: Mapping[str, Any]
    run: Callable[[str, Arrays, Sequence[str]], Arrays]
    loaded_model: object = None
    """Keeps a local version available for explanations if it is replaced during the call."""


class Predictor(ABC):
    """Requests and specs are TF-Serving's messages. Every failure is a `ServiceError`."""

    @abstractmethod
    def handle_rpc(self, method: str, request: Any, serialized_request: bytes, caller: Caller) -> bytes:
        """Return the serialized response of the RPC `method`. `serialized_request` encodes `request`."""

    @abstractmethod
    def open_model(self, spec: Any, caller: Caller) -> ModelHandle:
        """Resolve `spec` to the version that is currently served."""
