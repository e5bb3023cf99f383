"""`RecordStore`: appends, finds, scans, labels and deletes the records of each model."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from whyserve_server.store.files import FileStore
from whyserve_server.store.records.parquet import RECORDS_FORMAT, compute_keys, get_times, hash_request_id
from whyserve_server.store.records.parts import MICROSECONDS_PER_DAY, Part
from whyserve_server.store.records.schema import (
    LABEL_SCHEMA,
    RECORD_SCHEMA,
    Label,
    Record,
    build_label_table,
    build_record_table,
    iter_records,
)
from whyserve_server.store.records.table import PartTable, get_current_time
from whyserve_server.store.records.tombstones import TombstoneDirectory

# Earlier releases never list this directory, and a later format gets its own.
ROOT = f"records/v{RECORDS_FORMAT}"
_POLICY_FILE = f"{ROOT}/policy.json"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_MAX_TIME = 2**62
_KEY_COLUMNS = ("request_id", "time")


class RetentionPolicy(NamedTuple):
    retention_days: float
    quota_bytes: int

    def get_expiry_time(self) -> int:
        """Return the Unix time in microseconds before which rows are expired."""
        return max(0, get_current_time() - round(self.retention_days * MICROSECONDS_PER_DAY))


class Deletion(NamedTuple):
    """`record_counts` has the stored rows by request id. `unreadable_files` may still hold such rows."""

    record_counts: dict[str, int]
    unreadable_files: list[str]


class ModelTables(NamedTuple):
    predictions: PartTable
    labels: PartTable


class RecordStore:
    """Thread-safe, and any number of processes may share `files`. Periods are [start, end)."""

    def __init__(self, files: FileStore) -> None:
        self.files = files
        self._tables: dict[str, ModelTables] = {}

    def append_records(self, records: Iterable[Record]) -> None:
        """Write one file per model. A retry after an error may store duplicates, unlike `RecordBuffer`."""
        by_model = defaultdict[str, list[Record]](list)
        for record in records:
            by_model[record.model].append(record)
        for model, model_records in by_model.items():
            self._append_table(self.get_writable_tables(model).predictions, build_record_table(model_records))

    def add_labels(self, model: str, labels: Sequence[Label]) -> None:
        """Label the records made so far, even if they are still buffered. The latest label of a row wins."""
        if labels:
            table = build_label_table(labels, _EPOCH + get_current_time() * _MICROSECOND)
            self._append_table(self.get_writable_tables(model).labels, table)

    def find_records(
        self,
        model: str,
        request_id: str | None = None,
        *,
        start: datetime | None = None,
        end: datetime | None = None,
        limit: int = 100,
        omit: Collection[str] = (),
    ) -> list[Record]:
        """Return the newest `limit` matches: newest call first, then by row. `omit` names fields to skip."""
        tables, (start_time, end_time) = self._get_tables(model), self._resolve_period(start, end)
        request_ids = None if request_id is None else [request_id]
        keys, parts = (
            _compute_request_keys(request_ids),
            _select_parts(tables.predictions, start_time, end_time),
        )
        if keys is not None:
            parts = tables.predictions.filter_parts(parts, keys)
        newest, columns = None, _select_columns(omit)
        for part in sorted(parts, key=lambda part: -part.end_time) if limit > 0 else ():
            if part.end_time < start_time:
                break
            for table in _read_rows(tables.predictions, part, columns, request_ids, start_time, end_time):
                table = table if newest is None else pa.concat_tables([newest, table])
                order = np.lexsort((table["row_index"].to_numpy(), -get_times(table)))
                newest = table.take(order[:limit])
                if len(newest) == limit:
                    start_time = int(get_times(newest)[-1])
        if newest is None:
            return []
        return list(_join_labels(tables.labels, tables.labels.list_active_parts(), newest))

    def scan_records(
        self,
        model: str,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        request_ids: Collection[str] | None = None,
        omit: Collection[str] = (),
    ) -> Iterator[Record]:
        """Yield each record of the period once, in constant memory. The order is only roughly by time."""
        tables, (start_time, end_time) = self._get_tables(model), self._resolve_period(start, end)
        label_parts = [] if "label" in omit else tables.labels.list_active_parts()
        parts, columns = _select_parts(tables.predictions, start_time, end_time), _select_columns(omit)
        if (keys := _compute_request_keys(request_ids)) is not None:
            parts = tables.predictions.filter_parts(parts, keys)
        for part in sorted(parts, key=lambda part: part.start_time):
            for table in _read_rows(
                tables.predictions, part, columns, request_ids, start_time, end_time, keys
            ):
                yield from _join_labels(tables.labels, label_parts, table)

    def count_records(self, model: str, request_ids: Collection[str]) -> dict[str, int]:
        """Return the number of rows of each of `request_ids` that has any."""
        counts = Counter[str]()
        for table in _find_rows(self._get_tables(model).predictions, request_ids, self._get_expiry_time()):
            counts.update(table["request_id"].to_pylist())
        return dict(counts)

    def delete_records(self, model: str, request_ids: Collection[str]) -> Deletion:
        """Remove the records and labels made so far from the files, and from every process's buffer.

        If it raises, call it again.
        """
        if not request_ids:
            return Deletion({}, [])
        tables, counts, deletion_time = self._get_tables(model), Counter[str](), get_current_time()
        for part_table in tables:
            for table in _find_rows(part_table, request_ids, 0):
                # Another replica's clock may be ahead.
                deletion_time = max(deletion_time, int(get_times(table).max()))
                counts.update(table["request_id"].to_pylist() if part_table is tables.predictions else ())
        tables.predictions.tombstones.write_tombstone(request_ids, deletion_time)
        tombstones = tables.predictions.tombstones.load_tombstones()
        return Deletion(
            dict(counts), [name for table in tables for name in table.purge_deleted_rows(tombstones)]
        )

    def has_deleted_records(self, model: str, records: Sequence[tuple[str, datetime]]) -> bool:
        """Return whether one of the (request id, time) pairs was deleted in the last day.

        Call it after storing data derived from a scan, as a deletion during the scan cannot find that data.
        """
        times = self._get_tables(model).predictions.tombstones.load_tombstones().times
        return bool(times) and any(
            _to_microseconds(time) <= times.get(hash_request_id(request_id), -1)
            for request_id, time in records
        )

    def list_unreadable_files(self, model: str) -> list[str]:
        """Return the files that earlier reads of this object have skipped."""
        return [
            name
            for table in self._get_tables(model)
            for name in table.list_unreadable_files(table.list_parts())
        ]

    def write_policy(self, policy: RetentionPolicy) -> None:
        """Store `policy`, so that a process with other settings neither hides nor deletes records."""
        self.files.write_manifest(_POLICY_FILE, policy._asdict())

    def read_policy(self) -> RetentionPolicy | None:
        match self.files.read_manifest(_POLICY_FILE):
            case {"retention_days": int(days) | float(days), "quota_bytes": int(quota)} if (
                min(days, quota) > 0
            ):
                return RetentionPolicy(days, quota)
        return None

    def get_writable_tables(self, model: str) -> ModelTables:
        return self.get_directory_tables(_get_directory_name(model))

    def get_directory_tables(self, directory_name: str) -> ModelTables:
        return self._tables.get(directory_name) or self._tables.setdefault(
            directory_name, self._create_tables(directory_name)
        )

    def _get_tables(self, model: str) -> ModelTables:
        """Cache only models that have files, since `model` may come from a request."""
        name = _get_directory_name(model)
        if name in self._tables or self.files.list_sizes(f"{ROOT}/predictions/{name}"):
            return self.get_directory_tables(name)
        return self._create_tables(name)

    def _create_tables(self, name: str) -> ModelTables:
        tombstones = TombstoneDirectory(self.files, f"{ROOT}/tombstones/{name}")
        return ModelTables(
            PartTable(self.files, f"{ROOT}/predictions/{name}", RECORD_SCHEMA, tombstones),
            PartTable(self.files, f"{ROOT}/labels/{name}", LABEL_SCHEMA, tombstones),
        )

    def _append_table(self, part_table: PartTable, table: pa.Table) -> None:
        part_table.write_batch(part_table.create_batch(table))

    def _get_expiry_time(self) -> int:
        return policy.get_expiry_time() if (policy := self.read_policy()) else 0

    def _resolve_period(self, start: datetime | None, end: datetime | None) -> tuple[int, int]:
        start_time = max(_to_microseconds(start or _EPOCH), self._get_expiry_time())
        return start_time, _to_microseconds(end) if end else _MAX_TIME


def _get_directory_name(model: str) -> str:
    """Readers of Parquet directories skip names that start with `.` or `_`, and parse `=`."""
    if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,199}", model, re.ASCII):
        return model
    return f"sha256+{hashlib.sha256(model.encode()).hexdigest()[:32]}"


def _to_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def _compute_request_keys(request_ids: Collection[str] | None) -> np.ndarray | None:
    return None if request_ids is None else compute_keys(map(hash_request_id, request_ids))


def _select_columns(omit: Collection[str]) -> list[str]:
    required = (*_KEY_COLUMNS, "model", "version", "row_index")
    return [name for name in RECORD_SCHEMA.names if name in required or name not in omit]


def _select_parts(table: PartTable, start_time: int, end_time: int) -> list[Part]:
    return [
        part
        for part in table.list_active_parts()
        if part.end_time >= start_time and part.start_time < end_time
    ]


def _find_rows(
    table: PartTable,
    request_ids: Collection[str],
    start_time: int,
    columns: Sequence[str] = _KEY_COLUMNS,
    parts: Sequence[Part] | None = None,
) -> Iterator[pa.Table]:
    parts = table.list_active_parts() if parts is None else parts
    if parts := [part for part in parts if part.end_time >= start_time]:
        for part in table.filter_parts(parts, keys := _compute_request_keys(request_ids)):
            yield from _read_rows(table, part, columns, request_ids, start_time, _MAX_TIME, keys)


def _read_rows(
    part_table: PartTable,
    part: Part,
    columns: Sequence[str],
    request_ids: Collection[str] | None,
    start_time: int,
    end_time: int,
    keys: np.ndarray | None = None,
) -> Iterator[pa.Table]:
    """Yield the matching rows of `part` that are not deleted, in non-empty tables."""
    tombstones = part_table.tombstones.load_tombstones()
    value_set = None if request_ids is None else pa.array(request_ids, pa.string())
    for table in part_table.read_part(
        part, columns, _compute_request_keys(request_ids) if keys is None else keys
    ):
        times = get_times(table)
        is_match = (times >= start_time) & (times < end_time)
        if value_set is not None:
            is_match &= pc.is_in(table["request_id"], value_set).to_numpy()
        if len(table := tombstones.filter_table(table if is_match.all() else table.filter(is_match))):
            yield table


def _join_labels(labels: PartTable, label_parts: Sequence[Part], table: pa.Table) -> Iterator[Record]:
    """Yield the records of `table`. A label does not apply to a later call that reuses its request id."""
    request_ids = set(table["request_id"].to_pylist()) if label_parts else set()
    latest: dict[tuple[str, int | None], tuple[int, int, str]] = {}
    position = 0  # Among labels that were added together, the last one wins.
    for rows in _find_rows(labels, request_ids, int(get_times(table).min()), LABEL_SCHEMA.names, label_parts):
        columns = (rows[name].to_pylist() for name in Label._fields)
        for time, request_id, label, row_index in zip(get_times(rows).tolist(), *columns, strict=True):
            key, candidate = (request_id, row_index), (time, position := position + 1, label)
            latest[key] = max(candidate, latest.get(key, candidate))
    for record, time in zip(iter_records(table), get_times(table).tolist(), strict=True):
        if latest:
            candidates = (
                latest.get((record.request_id, None)),
                latest.get((record.request_id, record.row_index)),
            )
            label_time, _, label = max(filter(None, candidates), default=(-1, 0, ""))
            record = record._replace(label=label) if label_time >= time else record
        yield record
