"""Bounds the memory and time of a model run: it runs whole, runs in slices, or is rejected."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from whyserve_server.errors import DeadlineExceeded, InvalidInput, make_call_ended_error
from whyserve_server.graph.op_types import has_side_effects
from whyserve_server.graph.servable import Servable
from whyserve_server.runtime.settings import MIB, Settings
from whyserve_server.serving.predicting.capacity import SLICE_FRACTION, WorkerCapacity, get_worker_capacity
from whyserve_server.serving.predicting.memory import Trace, measure_row_bytes, read_trace
from whyserve_server.serving.predicting.predictor import Caller
from whyserve_server.serving.predicting.rows import Rows, Shape, split_rows
from whyserve_server.serving.predicting.slicing import DependentRowsError, count_bytes, run_slices

_MAX_UNMEASURED_ROWS, _MAX_UNMEASURED_SIZE = 4, 1024
# Fractions of `max_run_bytes`. A light run does not wait for the budget. Serializing multiplies an output.
_LIGHT_FRACTION, _OUTPUT_FRACTION = 1 / 32, 1 / 8
_BYTES_PER_PIXEL = 15  # RGB, as uint8 and as float32.
_BYTES_PER_ID = 4096  # Assumed if no probe succeeds: an embedding of 1,024 floats.


@dataclass
class _SignatureProfile:
    shapes: dict[str, Shape]
    op_types: frozenset[str]
    row_bytes: dict[object, tuple[int, float]] = field(default_factory=dict)
    """(row size, peak bytes), by outputs and the size's power of two."""

    @cached_property
    def is_stateful(self) -> bool:
        return has_side_effects(self.op_types)


class BoundedRunner:
    """Thread-safe. One instance serves all models of a worker."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._capacity = settings, get_worker_capacity(settings.max_run_bytes)
        self._profiles = WeakKeyDictionary[Servable, dict[str, _SignatureProfile]]()

    def run_signature(
        self,
        servable: Servable,
        signature: str,
        fetches: Sequence[str],
        feeds: Mapping[str, np.ndarray],
        caller: Caller | None,
    ) -> list[np.ndarray]:
        """Like `Servable.run_unchecked`."""
        profiles = self._profiles.setdefault(servable, {})
        if signature not in profiles:
            shapes = {
                info.name: None
                if info.tensor_shape.unknown_rank
                else tuple(dimension.size for dimension in info.tensor_shape.dim)
                for info in servable.definitions[signature].inputs.values()
            }
            profiles[signature] = _SignatureProfile(shapes, servable.op_types[signature])
        profile = profiles[signature]
        rows = split_rows(feeds, profile.shapes, profile.op_types)
        run = _Run(servable, signature, profile, tuple(fetches), rows, caller, self._settings, self._capacity)
        return run.compute_outputs()


@dataclass
class _Run:
    servable: Servable
    signature: str
    profile: _SignatureProfile
    fetches: tuple[str, ...]
    rows: Rows
    caller: Caller | None
    settings: Settings
    capacity: WorkerCapacity

    def compute_outputs(self) -> list[np.ndarray]:
        rows, max_bytes = self.rows, self.settings.max_run_bytes
        pixel_count, size = max(rows.pixel_counts), max(rows.sizes)
        if pixel_count > (limit := min(self.settings.max_image_pixels, max_bytes // _BYTES_PER_PIXEL)):
            raise InvalidInput(
                "IMAGE_TOO_LARGE",
                f"The image files of a row decode to {pixel_count:,} pixels; the limit is {limit:,}, "
                "from `max_image_pixels` and `max_run_bytes`.",
            )
        is_small = rows.count <= _MAX_UNMEASURED_ROWS and rows.count * size <= _MAX_UNMEASURED_SIZE
        if is_small or not rows.count or (rows.count == 1 and rows.has_declared_shapes()):
            return self.servable.run_unchecked(self.fetches, rows.feeds)
        if rows.count == 1 and pixel_count:
            return self._run_whole(pixel_count * _BYTES_PER_PIXEL)
        row_bytes = self._estimate_row_bytes(0 if len(rows.sizes) == 1 else int(np.argmax(rows.sizes)))
        total_bytes: float
        if row_bytes is None:
            total_bytes = self._assume_bytes(rows.feeds) + sum(rows.pixel_counts) * _BYTES_PER_PIXEL
            cause = "changes its state" if self.profile.is_stateful else "fails on its largest row alone"
            self.capacity.check_memory(total_bytes, f"The model {cause}, so the request", "Send less")
            return self._run_whole(total_bytes)
        total_bytes = rows.count * row_bytes
        if rows.count > 2 and 2 * row_bytes <= max_bytes and total_bytes > max_bytes * SLICE_FRACTION:
            try:
                return run_slices(
                    rows,
                    self._run_rows,
                    self._get_slice_size,
                    self._check_output_bytes,
                    self._schedule_slices,
                )
            except DependentRowsError:
                subject = f"This model's outputs depend on the whole batch, and one of {rows.count:,} rows"
                self.capacity.check_memory(
                    total_bytes, subject, f"Send at most {int(max_bytes // row_bytes):,} rows"
                )
        self.capacity.check_memory(row_bytes, "The largest row", "Send a shorter or smaller one")
        self.capacity.check_memory(
            total_bytes, f"A batch of {rows.count:,} such rows", "Send one row per request"
        )
        return self._run_whole(total_bytes)

    def _schedule_slices(self, slice_count: int) -> Iterator[int]:
        return self.capacity.schedule_slices(slice_count, self.rows.count, self.caller)

    def _estimate_row_bytes(self, index: int) -> float | None:
        """Return the peak memory of one row, or None if it cannot be measured."""
        if self.profile.is_stateful:  # A probe would change the state.
            return None
        size, pixel_count = self.rows.get_size(index), self.rows.get_pixel_count(index)
        key = self._get_traced_fetches(), size.bit_length(), bool(pixel_count)
        measured_size, byte_count = self.profile.row_bytes.get(key, (size, None))
        if byte_count is not None and measured_size != size:
            byte_count *= max(size / measured_size, 1) ** 2
            if byte_count > self.settings.max_run_bytes * SLICE_FRACTION:  # Too coarse to reject a request.
                byte_count = None
        if byte_count is None:
            byte_count = measure_row_bytes(
                self.rows, index, self._trace_run, self.settings.max_run_bytes // 2
            )
            if byte_count is None:
                return None
            self.profile.row_bytes[key] = size, byte_count
        return max(byte_count, pixel_count * _BYTES_PER_PIXEL, 1)

    def _get_slice_size(self, index: int) -> int:
        row_bytes = self._estimate_row_bytes(index) or math.inf
        return max(int(self.settings.max_run_bytes * SLICE_FRACTION / row_bytes), 1)

    def _run_whole(self, byte_count: float) -> list[np.ndarray]:
        if byte_count <= self.settings.max_run_bytes * _LIGHT_FRACTION:
            return self.servable.run_unchecked(self.fetches, self.rows.feeds)
        outputs = self._run_within_budget(self.rows.feeds, byte_count)
        self._check_output_bytes(sum(map(count_bytes, outputs)))
        return outputs

    def _run_rows(self, indices: np.ndarray) -> list[np.ndarray]:
        row_bytes = self._estimate_row_bytes(max(indices, key=self.rows.get_size)) or math.inf
        return self._run_within_budget(self.rows.select_rows(indices), len(indices) * row_bytes)

    def _trace_run(self, feeds: Mapping[str, np.ndarray]) -> Trace | None:
        if self._assume_bytes(feeds) > self.settings.max_run_bytes:
            return None
        metadata = tf.compat.v1.RunMetadata()
        try:
            self._run_within_budget(feeds, self.settings.max_run_bytes * SLICE_FRACTION, metadata)
        except tf.errors.OpError:
            return None
        return read_trace(metadata)

    def _run_within_budget(
        self, feeds: Mapping[str, np.ndarray], byte_count: float, metadata: object = None
    ) -> list[np.ndarray]:
        fetches = self._get_traced_fetches()
        with self.capacity.budget.reserve_bytes(byte_count, self._get_remaining_seconds):
            try:
                outputs = self.servable.run_with_timeout(
                    fetches, feeds, self._get_remaining_seconds(), metadata
                )
            except tf.errors.DeadlineExceededError:
                raise self._make_deadline_error() from None
        return [outputs[fetches.index(name)] for name in self.fetches]

    def _get_traced_fetches(self) -> tuple[str, ...]:
        """Return one output or all, since a session keeps an optimized graph for each set of fetches."""
        if len(self.fetches) == 1:
            return self.fetches
        outputs = self.servable.definitions[self.signature].outputs
        return tuple(sorted({info.name for info in outputs.values() if info.name}))

    def _get_remaining_seconds(self) -> float | None:
        """Raise if the call has ended."""
        if self.caller is None:
            return None
        seconds = None if self.caller.deadline is None else self.caller.deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            raise self._make_deadline_error()
        if not self.caller.is_active():
            raise make_call_ended_error()
        return seconds

    def _make_deadline_error(self) -> DeadlineExceeded:
        message = (
            f"The deadline expired while the model ran {self.rows.count:,} rows. Send fewer or smaller rows."
        )
        return DeadlineExceeded("DEADLINE_EXCEEDED", message)

    def _check_output_bytes(self, byte_count: int) -> None:
        if byte_count > (limit := self.settings.max_run_bytes * _OUTPUT_FRACTION):
            raise InvalidInput(
                "REQUEST_TOO_LARGE",
                f"The outputs of {self.rows.count:,} rows take {byte_count / MIB:,.1f} MiB; the limit is "
                f"{limit / MIB:,.1f} MiB, an eighth of `max_run_bytes`. Send fewer rows.",
            )

    @staticmethod
    def _assume_bytes(feeds: Mapping[str, np.ndarray]) -> int:
        id_counts = (value.size for value in feeds.values() if value.dtype.kind == "i" and value.ndim < 4)
        return max(id_counts, default=0) * _BYTES_PER_ID
