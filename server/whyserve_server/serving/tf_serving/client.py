"""A client for TF-Serving's gRPC API, which translates its failures to `ServiceError`."""

import copy
import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2

from whyserve.v1.model_pb2 import ModelSpec
from whyserve_server.errors import (
    DeadlineExceeded,
    InvalidInput,
    NotFound,
    ServiceError,
    Unavailable,
    UnusableModel,
)
from whyserve_server.runtime.settings import MIB, Settings
from whyserve_server.serving.root import open_root
from whyserve_server.serving.tf_serving.connections import Connection, ConnectionPool
from whyserve_server.serving.tf_serving.served_names import ServedNames

MAX_ROWS = 1000
"""TF-Serving's default `max_batch_size`. No RPC reports the actual limit, so it is parsed from an error."""
MAX_REQUEST_BYTES = 32 * MIB
_MAX_REST_REQUEST_BYTES = 2 * MIB  # Of tensor data, which is about ten times larger as JSON.

_TOO_MANY_ROWS = re.compile(r"larger than maximum input batch size (\d+)")
_CONNECTION_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_BAD_NAMES = re.compile(r"signature key|does not match signature|input alias|tensor alias")
_MODEL_ERROR_CODES = re.compile(r"\((INTERNAL|UNKNOWN|UNIMPLEMENTED):")
# Enabling batching requires a restart, and TF-Serving counts each probe as an error.
_BATCHING_RECHECK_SECONDS = 60.0
_FROZEN_SECONDS = 1.0  # A shorter timeout indicates a tight deadline and not a frozen replica.


class VersionMismatchError(Exception):
    """TF-Serving responded from a different version than the inputs were built for."""

    def __init__(self, version: int) -> None:
        self.version = version


class TfServingClient:
    """The client of one operation. It sticks to one replica, and fails over if that cannot serve it.

    Models are identified by directory name. `has_directory` tells which names exist in the model root.
    """

    def __init__(self, settings: Settings, has_directory: Callable[[str], bool] = lambda _: True) -> None:
        root = open_root(settings.models, settings.storage_options) if settings.models else None
        self.served_names = ServedNames(root, has_directory, settings.poll_seconds)
        self.connections = ConnectionPool(settings)
        self._connection: Connection | None = None
        self._timeout = settings.tf_serving_timeout_seconds
        self._max_rows: dict[str, int] = {}
        self._batching: dict[tuple[str, str, str], tuple[bool, float]] = {}
        self._last_versions: dict[tuple[str, str], int] = {}

    def clone_for_request(self) -> Self:
        """Return a client for another operation or thread, which shares the connections and caches."""
        other = copy.copy(self)
        other._connection = self.connections.list_round_robin()[0]
        return other

    def close(self) -> None:
        self.connections.close()

    def get_cached_version(self, spec: ModelSpec) -> int | None:
        """Return the version that `spec` last resolved to on this replica, or else on any replica."""
        key = spec.name, spec.version_label
        replica_versions = self._connection.versions if self._connection else {}
        return replica_versions.get(key, self._last_versions.get(key))

    def fetch_metadata(self, spec: ModelSpec, deadline: float | None) -> tuple[int, Mapping[str, Any]]:
        """Return (version, SignatureDefs by name) for `spec`."""
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        self._fill_model_spec(spec, request.model_spec)
        reply = self._call_rpc("GetModelMetadata", request, deadline)
        if not spec.HasField("version"):
            assert self._connection
            for versions in (self._connection.versions, self._last_versions):
                versions[spec.name, spec.version_label] = reply.model_spec.version.value
        signatures = get_model_metadata_pb2.SignatureDefMap()
        reply.metadata["signature_def"].Unpack(signatures)
        return reply.model_spec.version.value, dict(signatures.signature_def)

    def is_batching_enabled(
        self,
        spec: ModelSpec,
        deadline: float | None,
        signature: str,
        output: str,
        inputs: Mapping[str, np.ndarray],
    ) -> bool:
        """Return whether TF-Serving would batch this request with other callers' requests.

        No RPC reports this, but the batcher rejects scalars before queueing, with a distinctive message.
        """
        key = spec.name, signature, output
        is_enabled, checked_at = self._batching.get(key, (False, -float("inf")))
        if is_enabled or time.monotonic() < checked_at + _BATCHING_RECHECK_SECONDS:
            return is_enabled
        scalars = {
            alias: np.full((), b"" if value.dtype == object else 0, value.dtype)
            for alias, value in inputs.items()
        }
        try:
            self._call_rpc("Predict", self._build_request(spec, signature, output, scalars), deadline)
        except UnusableModel as rejection:
            is_enabled = "input tensors must have" in rejection.message
            if _BAD_NAMES.search(rejection.message):  # Rejected before it reached the batcher.
                raise
        except Unavailable as failure:
            if not _MODEL_ERROR_CODES.search(failure.message):
                raise
        self._batching[key] = is_enabled, time.monotonic()
        return is_enabled

    def predict_output(
        self,
        spec: ModelSpec,
        version: int,
        deadline: float | None,
        signature: str,
        output: str,
        inputs: Mapping[str, np.ndarray],
        constants: Collection[str] = (),
    ) -> np.ndarray:
        """Return the tensor `output` of `version`, splitting `inputs` along axis 0 to fit the request limits.

        Only the first request uses `spec`; later ones are pinned. Aliases in `constants` are not split.
        """
        batched = {alias: value for alias, value in inputs.items() if value.ndim and alias not in constants}
        rows = max(map(len, batched.values()), default=1) or 1
        max_bytes = _MAX_REST_REQUEST_BYTES if self.connections.uses_rest else MAX_REQUEST_BYTES
        max_rows_by_size = (
            max_bytes * rows // (sum(map(_count_bytes, batched.values())) + 1) if rows > 1 else 1
        )
        parts, start = [], 0
        while start < rows:
            count = max(1, min(rows - start, max_rows_by_size, self._max_rows.get(spec.name, MAX_ROWS)))
            chunk = {alias: value[start : start + count] for alias, value in batched.items()}
            chunk_spec = ModelSpec(name=spec.name, version=version) if start else spec
            request = self._build_request(chunk_spec, signature, output, {**inputs, **chunk})
            try:
                reply = self._call_rpc("Predict", request, deadline)
            except UnusableModel as rejection:
                limit_match = _TOO_MANY_ROWS.search(rejection.message)
                if not (limit_match and 0 < int(limit_match[1]) < count):
                    raise
                self._max_rows[spec.name] = int(limit_match[1])
                continue
            if reply.model_spec.version.value != version:
                raise VersionMismatchError(reply.model_spec.version.value)
            parts.append(tf.make_ndarray(reply.outputs[output]))
            start += count
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _build_request(
        self, spec: ModelSpec, signature: str, output: str, inputs: Mapping[str, np.ndarray]
    ) -> Any:
        tensors = {alias: tf.make_tensor_proto(value) for alias, value in inputs.items()}
        request = predict_pb2.PredictRequest(inputs=tensors, output_filter=[output])
        self._fill_model_spec(spec, request.model_spec)
        request.model_spec.signature_name = signature
        return request

    def _fill_model_spec(self, spec: ModelSpec, request_spec: Any) -> None:
        request_spec.name = self.served_names.get_served_name(spec.name)
        choice = spec.WhichOneof("version_choice")
        if choice == "version":
            request_spec.version.value = spec.version
        elif choice:
            request_spec.version_label = spec.version_label

    def _call_rpc(self, method: str, request: Any, deadline: float | None) -> Any:
        """Call `method`, failing over if a replica is down or lacks the model, version or label."""
        effective_deadline = time.monotonic() + self._timeout
        effective_deadline = effective_deadline if deadline is None else min(deadline, effective_deadline)
        errors = []
        for connection in self._iter_connections():
            start_time = time.monotonic()
            try:
                reply = _call_with_backoff(getattr(connection.stub, method), request, effective_deadline)
            except grpc.RpcError as failure:
                code, details = failure.code(), failure.details() or ""
            else:
                self._connection = connection
                return reply
            errors.append(
                error := _translate_error(code, details, callers_deadline=effective_deadline == deadline)
            )
            if code == grpc.StatusCode.DEADLINE_EXCEEDED:
                self.connections.discard_connection(
                    connection, frozen=time.monotonic() - start_time >= _FROZEN_SECONDS
                )
                raise error
            if code in _CONNECTION_LOST and "queue" not in details:
                self.connections.discard_connection(connection)
            elif error.reason not in ("NOT_SERVED", "UNKNOWN_LABEL"):
                raise error
        raise min(errors, key=lambda error: isinstance(error, Unavailable))  # Prefer a live replica's error.

    def _iter_connections(self) -> Iterator[Connection]:
        if self._connection:
            yield self._connection
        yield from self.connections.list_round_robin()


def _call_with_backoff(method: Callable[..., Any], request: Any, effective_deadline: float) -> Any:
    """Retry with exponential backoff while TF-Serving's batching queue is full."""
    max_backoff = 0.005
    while True:
        try:
            return method(request, timeout=effective_deadline - time.monotonic())
        except grpc.RpcError as failure:
            backoff = max_backoff * random.uniform(0.5, 1)
            is_full = failure.code() == grpc.StatusCode.UNAVAILABLE and "queue" in (failure.details() or "")
            if not is_full or time.monotonic() + 2 * backoff >= effective_deadline:
                raise
        time.sleep(backoff)
        max_backoff = min(2 * max_backoff, 0.25)


def _translate_error(code: grpc.StatusCode, details: str, *, callers_deadline: bool) -> ServiceError:
    expired = code == grpc.StatusCode.DEADLINE_EXCEEDED or "timeout exceeded" in details
    if expired and callers_deadline:
        return DeadlineExceeded("DEADLINE_EXCEEDED", "The deadline passed while waiting for TF-Serving.")
    if code == grpc.StatusCode.NOT_FOUND and "Servable not found" in details:
        return NotFound("NOT_SERVED", details)
    if code == grpc.StatusCode.INVALID_ARGUMENT and "version label" in details:
        return InvalidInput("UNKNOWN_LABEL", f"TF-Serving rejected the label: {details}")
    if code.name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND", "OUT_OF_RANGE"):
        return UnusableModel("TF_SERVING_REFUSED", f"TF-Serving rejected the model's input: {details}")
    return Unavailable("TF_SERVING_UNAVAILABLE", f"The request to TF-Serving failed ({code.name}: {details})")


def _count_bytes(array: np.ndarray) -> int:
    return sum(map(len, array.flat)) if array.dtype == object else array.nbytes
