"""The transport-independent interface of an incoming call."""

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # It imports TensorFlow.
    from whyserve_server.usecases.recording.captures import Capture

_REQUEST_ID = re.compile(r"[\w.:=-]{1,100}", re.ASCII)


class Call(ABC):
    """`deadline` is a `time.monotonic()` value. `caller` and `model` are empty until they are validated."""

    caller = model = _request_id = ""
    is_limited_to_model_root = True
    """False for a caller with the permission `predict`, who may use every model in TF-Serving."""
    uses_served_names = False
    """Set by `read_request` if the request's model names are passed to TF-Serving unchanged."""
    adds_explanations = False
    """Set by `read_request` for a Predict that requests explanations. Cleared to shed them under load."""
    reserves_explanation_time = False
    """See `Caller`."""
    is_recorded = is_record_forced = False
    capture: Capture | None = None
    """Set by the handler if `is_recorded`. It is recorded if the call succeeds."""

    def __init__(self, seconds_left: float | None) -> None:
        self.start_time = monotonic()
        self.deadline = None if seconds_left is None else self.start_time + seconds_left

    @property
    def request_id(self) -> str:
        """The `x-request-id` header if it is valid, or else a random id."""
        if not self._request_id:
            header_value = self.get_header("x-request-id") or ""
            self._request_id = (
                header_value if _REQUEST_ID.fullmatch(header_value) else f"{random.getrandbits(64):016x}"
            )
        return self._request_id

    @cached_property
    def client_id(self) -> str:
        """The authenticated caller's name, or else the peer's address without its port."""
        return self.caller or self.get_peer_host()

    @abstractmethod
    def get_peer_host(self) -> str: ...

    @abstractmethod
    def get_header(self, name: str) -> str | None:
        """Return the header `name`, which must be in lower case."""

    @abstractmethod
    def get_certificate_names(self) -> Iterable[bytes]:
        """Return the identities in the client's verified certificate, if any."""

    @abstractmethod
    def read_request(self) -> tuple[Any, int, list[str]]:
        """Return (request, size in bytes, model names). Only called after authorization."""

    @abstractmethod
    def is_active(self) -> bool:
        """Return False once the call is cancelled or past its deadline."""

    def add_done_callback(self, callback: Callable[[], object]) -> None:  # noqa: B027
        """Call `callback` when the call ends. Optional for a transport whose calls all have deadlines."""
