"""The request pipeline: authorization, admission, metrics, logging and error mapping for every call."""

import errno
import functools
import logging
from collections.abc import Callable, Generator, Iterable
from time import monotonic
from typing import Any

from whyserve_server.api.access import Permission
from whyserve_server.api.admission import AdmissionController, RequestQueue
from whyserve_server.api.app import App
from whyserve_server.api.call import Call
from whyserve_server.errors import (
    DeadlineExceeded,
    Exhausted,
    PermissionDenied,
    ServiceError,
    make_call_ended_error,
)
from whyserve_server.usecases.recording.recorder import RECORD_HEADER, RECORDED_RPCS

log = logging.getLogger(__name__)

_LONG_WAIT_SECONDS = 0.01  # After a shorter wait, cancellation is unlikely and not worth checking.
_CLIENT_TIMER_MARGIN_SECONDS = 0.01  # A client's timer can fire this long before the server's deadline.
# Short Transformer requests are dynamically batched, and mostly wait without holding the GIL.
_BATCHED_CALL_SLOTS, _BATCHED_CALL_BYTES = 16, 400


class CallFailure(Exception):
    """A failure that has been counted and logged. Holds what the transport may send to the caller."""

    def __init__(self, error: ServiceError, request_id: str) -> None:
        self.error, self.request_id = error, request_id


class Endpoint:
    """One operation, which requires all of `permissions`. `name` is the `rpc` label in metrics and logs.

    A unary operation that needs no permission beyond `predict` uses the capacity reserved for predictions.
    """

    def __init__(
        self, app: App, name: str, permissions: Iterable[Permission], *, streams: bool = False
    ) -> None:
        self._app, self._name, self._permissions = app, name, tuple(permissions)
        is_prediction = not streams and set(self._permissions) <= {Permission.PREDICT}
        self._admission = app.streams if streams else app.prediction_calls if is_prediction else app.calls
        self.transfer_pools = app.transfers.predictions if is_prediction else app.transfers.others
        # Looking up a series by its labels takes longer than updating it.
        self._get_call_counter = functools.cache(functools.partial(app.metrics.calls.labels, name))
        self._get_latency_histogram = functools.cache(
            functools.partial(app.metrics.call_seconds.labels, name)
        )
        self._next_overload_log = 0.0
        self.is_recordable = name in RECORDED_RPCS and app.recorder.is_enabled

    def check_admissible(self, call: Call) -> None:
        """Raise if `call` lacks a permission or the worker is full. Call this before receiving a request."""
        self._app.access.check_permissions(call, self._permissions)
        self._admission.check_capacity()

    def handle_request[T](self, call: Call, handle: Callable[[Any, Call], T]) -> T:
        """Admit `call` and return `handle(request, call)`. Any error is raised as a `CallFailure`."""
        try:
            request, admission, queue = self._admit_call(call)
            admission_time = monotonic()
            try:
                if admission_time > call.start_time + _LONG_WAIT_SECONDS and not call.is_active():
                    raise make_abandoned_error(call)
                response = handle(request, call)
            finally:
                end_time = monotonic()
                admission.release_slot(queue, end_time - admission_time)
            if call.deadline is not None and end_time > call.deadline:
                raise make_abandoned_error(call)
        except Exception as error:
            raise self.record_failure(call, error) from None
        self._record_success(call, end_time)
        return response

    def try_handle_inline[T](self, call: Call, handle: Callable[[Any, Call], T | None]) -> T | None:
        """Non-blocking `handle_request`, for a request that has been received. `handle` must not block.

        Return None, and record nothing, if the call is not short or `handle` returns None.
        """
        try:
            self._app.access.check_permissions(call, self._permissions)
            request, size = self._read_request(call)
            if (queue := self._admission.try_acquire_slot((self._name, call.model), size)) is None:
                return None
            admission_time, response = monotonic(), None
            try:
                response = handle(request, call)
            finally:
                end_time = monotonic()
                self._admission.release_slot(
                    queue, queue.mean_seconds if response is None else end_time - admission_time
                )
        except Exception as error:
            raise self.record_failure(call, error) from None
        if response is not None:
            self._record_success(call, end_time)
        return response

    def handle_stream[T](self, call: Call, handle: Callable[[Any, Call], Iterable[T]]) -> Generator[T]:
        try:
            request, admission, queue = self._admit_call(call)
            try:
                yield from handle(request, call)
            finally:
                admission.release_slot(queue, monotonic() - call.start_time)
            if not call.is_active():
                raise make_abandoned_error(call)
        except GeneratorExit:
            self.record_failure(call, make_abandoned_error(call))
            raise
        except Exception as error:
            raise self.record_failure(call, error) from None
        self._record_success(call, monotonic())

    def _admit_call(self, call: Call) -> tuple[Any, AdmissionController, RequestQueue]:
        self.check_admissible(call)
        request, size = self._read_request(call)
        queue_key, admission = (self._name, call.model), self._admission
        if call.adds_explanations:
            self._app.access.check_permissions(call, (Permission.EXPLAIN,))
            try:  # Explanations do not use the capacity of plain predictions.
                return request, self._app.calls, self._app.calls.acquire_slot(queue_key, size, call.deadline)
            except Exhausted:
                call.adds_explanations = False
        is_batched = call.model in self._app.texts.batched_models and size < _BATCHED_CALL_BYTES
        if is_batched and Permission.EXPLAIN in self._permissions:
            slots = self._app.settings.max_running_calls or _BATCHED_CALL_SLOTS
            return (
                request,
                admission,
                admission.acquire_slot((*queue_key, "batched"), size, call.deadline, slots),
            )
        return request, admission, admission.acquire_slot(queue_key, size, call.deadline)

    def _read_request(self, call: Call) -> tuple[Any, int]:
        request, size, model_names = call.read_request()
        backend = self._app.backend
        if backend.is_remote and call.is_limited_to_model_root:
            for name in model_names:
                is_directory = not call.uses_served_names and name in backend.registry
                if not (is_directory or backend.is_served_from_model_root(name)):
                    raise PermissionDenied(
                        "MISSING_RIGHT",
                        f"The model root has no model `{name[:100]}`, and `{call.caller}` lacks the "
                        "permission `predict`, which TF-Serving's other models require.",
                    )
        if model_names and backend.has_model(model_names[0]):
            call.model = model_names[0]
        if self.is_recordable:
            header_value = call.get_header(RECORD_HEADER)
            call.is_recorded, call.is_record_forced = self._app.recorder.sample_call(header_value)
        return request, size

    def _record_success(self, call: Call, end_time: float) -> None:
        if call.capture:
            self._app.recorder.submit_capture(
                call.capture, call.request_id, self._name, call.is_record_forced
            )
            call.capture = None
        self._get_call_counter(call.model, "OK").inc()
        self._get_latency_histogram(call.model).observe(end_time - call.start_time)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("call", extra={"fields": self._build_log_fields(call, call.request_id, "OK")})

    def record_failure(self, call: Call, error: Exception) -> CallFailure:
        """Count and log `error`. Transports also call this for requests that they reject themselves."""
        request_id = call.request_id
        public_error = _to_public_error(call, error, request_id)
        self._get_call_counter(call.model, public_error.code).inc()
        if public_error.reason == "OVERLOADED":  # Rate-limited, as logging would add to the load.
            if (now := monotonic()) < self._next_overload_log:
                return CallFailure(public_error, request_id)
            self._next_overload_log = now + 1
        # Log the reason and not the message, which may quote the request.
        fields = self._build_log_fields(call, request_id, public_error.code) | {"reason": public_error.reason}
        log.log(
            logging.ERROR if public_error.code in ("INTERNAL", "UNAVAILABLE") else logging.INFO,
            "call failed",
            exc_info=None if isinstance(error, ServiceError) else error,
            extra={"fields": fields},
        )
        return CallFailure(public_error, request_id)

    def _build_log_fields(self, call: Call, request_id: str, code: str) -> dict[str, Any]:
        return {
            "request_id": request_id,
            "rpc": self._name,
            "model": call.model,
            "caller": call.caller,
            "code": code,
            "seconds": round(monotonic() - call.start_time, 6),
        }


def make_abandoned_error(call: Call) -> ServiceError:
    """Return the error for an inactive call: DEADLINE_EXCEEDED or CANCELLED."""
    if call.deadline is not None and monotonic() > call.deadline - _CLIENT_TIMER_MARGIN_SECONDS:
        return DeadlineExceeded("DEADLINE_EXCEEDED", "The deadline passed.")
    return make_call_ended_error()


def _to_public_error(call: Call, error: Exception, request_id: str) -> ServiceError:
    """Map `error` to what the caller may see. Messages of unexpected exceptions are withheld."""
    if isinstance(error, ServiceError):
        return make_abandoned_error(call) if error.reason == "CALL_ENDED" else error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Exhausted("DISK_FULL", "The server's disk is full.")
    return ServiceError("INTERNAL", f"Internal error. See request id {request_id} in the server's log.")
