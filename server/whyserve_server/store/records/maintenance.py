"""Compaction, retention, the quota, and the cleanup after killed processes."""

import re
import time
from collections import defaultdict

from whyserve_server.store.files import TEMPORARY_SUFFIX
from whyserve_server.store.garbage_collection import ABANDONED_AFTER_SECONDS
from whyserve_server.store.records.parquet import get_times
from whyserve_server.store.records.parts import (
    MICROSECONDS_PER_DAY,
    PART_PATTERN,
    Part,
    parse_parts,
    select_active_parts,
)
from whyserve_server.store.records.store import ROOT, ModelTables, RecordStore, RetentionPolicy
from whyserve_server.store.records.table import PartTable, get_current_time
from whyserve_server.store.records.tombstones import TOMBSTONE_PATTERN, get_tombstone_time

TOMBSTONE_MICROSECONDS = MICROSECONDS_PER_DAY
_SECOND_PURGE_MICROSECONDS = 60_000_000  # By then, a write that raced with the deletion has ended.
_EXPIRY_INTERVAL_MICROSECONDS = 3_600_000_000  # A partly expired part is rewritten at most this often.
_MAX_PART_BYTES = 32 << 20
_MIN_PARTS_PER_QUOTA = 16  # Eviction removes whole parts.
_TEMPORARY_FILE = rf"(\.{PART_PATTERN}|{TOMBSTONE_PATTERN}){TEMPORARY_SUFFIX}"


class RecordMaintainer:
    """One per process, used by one thread. Any number of processes may run it on one store."""

    def __init__(self, store: RecordStore) -> None:
        self._store, self._files = store, store.files
        self._purged_tombstones: set[str] = set()
        self._expiry_times: dict[str, int] = {}
        """The expiry time that was last applied to each partly expired part."""

    def maintain_store(self) -> int:
        """Apply the stored policy, if there is one. Return the number of rows evicted for the quota."""
        if (policy := self._store.read_policy()) is None:
            return 0
        directories = self._list_directories()
        parts = [
            (table, part)
            for name, sizes in directories.items()
            for table, table_parts in self._parse_tables(name, sizes)
            for part in select_active_parts(table_parts)
        ]
        # These come first, as they work on a full disk.
        self._delete_temporary_files(directories)
        parts, evicted_count = self._evict_parts(parts, policy)
        self._rewrite_expired_parts(parts, policy.get_expiry_time())
        max_bytes = min(_MAX_PART_BYTES, policy.quota_bytes // _MIN_PARTS_PER_QUOTA)
        for name, sizes in directories.items():
            if sizes["tombstones"]:
                self._apply_tombstones(self._store.get_directory_tables(name))
            for table, table_parts in self._parse_tables(name, sizes):
                table.merge_parts(table_parts, max_bytes)
        self._purged_tombstones &= {name for sizes in directories.values() for name in sizes["tombstones"]}
        return evicted_count

    def _list_directories(self) -> dict[str, dict[str, dict[str, int]]]:
        """Return file sizes by model directory, kind and file name."""
        directories: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
        for name, size in self._files.list_sizes(ROOT, "(predictions|labels|tombstones)/[^/]+/[^/]+").items():
            kind, directory_name, _ = name.split("/")[-3:]
            directories[directory_name][kind][name] = size
        return directories

    def _parse_tables(
        self, name: str, sizes: dict[str, dict[str, int]]
    ) -> list[tuple[PartTable, list[Part]]]:
        tables = self._store.get_directory_tables(name)
        return [(table, parse_parts(sizes[kind])) for kind, table in tables._asdict().items()]

    def _delete_temporary_files(self, directories: dict[str, dict[str, dict[str, int]]]) -> None:
        idle_since = time.time() - ABANDONED_AFTER_SECONDS
        for name in (name for kinds in directories.values() for sizes in kinds.values() for name in sizes):
            is_temporary = re.fullmatch(_TEMPORARY_FILE, name.rpartition("/")[2])
            if is_temporary and self._files.get_modified_time(name) < idle_since:
                self._files.delete_file(name)

    def _evict_parts(
        self, parts: list[tuple[PartTable, Part]], policy: RetentionPolicy
    ) -> tuple[list[tuple[PartTable, Part]], int]:
        """Delete expired parts, and the oldest beyond the quota. Return (other parts, evicted rows)."""
        parts = [(table, part) for table, part in parts if not table.list_unreadable_files([part])]
        parts.sort(key=lambda item: item[1].end_time, reverse=True)
        total_bytes, expiry_time = sum(part.size for _, part in parts), policy.get_expiry_time()
        evicted_count = 0
        while parts and (
            (is_expired := parts[-1][1].end_time < expiry_time) or total_bytes > policy.quota_bytes
        ):
            table, part = parts.pop()
            row_count = table.delete_part(part) or 0
            evicted_count += 0 if is_expired else row_count
            total_bytes -= part.size
        return parts, evicted_count

    def _rewrite_expired_parts(self, parts: list[tuple[PartTable, Part]], expiry_time: int) -> None:
        applied_times = {}
        for table, part in parts:
            if part.start_time < expiry_time:
                applied_times[part.name] = self._expiry_times.get(part.name, part.start_time)
                if applied_times[part.name] < expiry_time - _EXPIRY_INTERVAL_MICROSECONDS:
                    table.rewrite_part(part, lambda rows: get_times(rows) < expiry_time)
                    applied_times[part.name] = expiry_time
        self._expiry_times = applied_times

    def _apply_tombstones(self, tables: ModelTables) -> None:
        """Purge again, in case a process was killed between writing a part and checking for tombstones."""
        tombstones, now = tables.predictions.tombstones.load_tombstones(), get_current_time()
        ages = {name: now - get_tombstone_time(name) for name, digests in tombstones.files.items() if digests}
        due = {name for name, age in ages.items() if age > _SECOND_PURGE_MICROSECONDS}
        expired = {name for name, age in ages.items() if age > TOMBSTONE_MICROSECONDS}
        if expired or due - self._purged_tombstones:
            unreadable_files = [name for table in tables for name in table.purge_deleted_rows(tombstones)]
            self._purged_tombstones |= due
            # A file that becomes readable again must not bring its deleted rows back.
            for name in () if unreadable_files else expired:
                self._files.delete_file(name)
