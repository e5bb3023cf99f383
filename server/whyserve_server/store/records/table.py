"""A directory of parts that any number of processes append to, merge and purge at once."""

import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from whyserve_server.errors import Unavailable
from whyserve_server.store.files import FileStore
from whyserve_server.store.records.parquet import (
    BATCH_COLUMN,
    PartReader,
    UnreadablePartError,
    encode_part,
    get_times,
)
from whyserve_server.store.records.parts import (
    MICROSECONDS_PER_DAY,
    Part,
    create_part,
    parse_parts,
    plan_merges,
    select_active_parts,
)
from whyserve_server.store.records.tombstones import TombstoneDirectory, Tombstones

log = logging.getLogger(__name__)

_FOOTER_THREADS = 16
_CLOSED_AFTER_MICROSECONDS = 3_600_000_000  # After the end of a stream's day. Allows for clock skew.


def get_current_time() -> int:
    """Return the Unix time in microseconds."""
    return time.time_ns() // 1000


class Batch(NamedTuple):
    """Rows with their file name. Writing it twice stores it once."""

    part: Part
    table: pa.Table


class PartTable:
    """Rows of `schema`, which has `request_id` and `time`. Thread-safe."""

    def __init__(
        self, files: FileStore, directory: str, schema: pa.Schema, tombstones: TombstoneDirectory
    ) -> None:
        self._files, self._directory, self.tombstones = files, directory, tombstones
        self._schema = schema.append(pa.field(BATCH_COLUMN, pa.int32()))
        self._stream, self._next_batch, self._lock = "", 0, threading.Lock()
        self._unreadable: dict[str, int] = {}
        """The size of each part that failed to read, by name."""

    def create_batch(self, table: pa.Table) -> Batch:
        day = get_current_time() // MICROSECONDS_PER_DAY
        with self._lock:
            if not self._stream.startswith(f"{day}-"):
                self._stream, self._next_batch = f"{day}-{secrets.token_hex(8)}", 0
            stream, index = self._stream, self._next_batch
            self._next_batch += 1
        times = get_times(table)
        part = create_part(self._directory, stream, (index, index), (int(times.min()), int(times.max())))
        return Batch(part, table.append_column(BATCH_COLUMN, pa.array(np.full(len(table), index, np.int32))))

    def write_batch(self, batch: Batch) -> int:
        """Return the size of the file."""
        return self._write_part(batch.part, [batch.table])

    def list_parts(self) -> list[Part]:
        """Return all parts, superseded ones included."""
        # One listing can miss both a merged part and its sources. The next one has the merged part.
        return parse_parts(self._files.list_sizes(self._directory) | self._files.list_sizes(self._directory))

    def list_active_parts(self) -> list[Part]:
        return select_active_parts(self.list_parts())

    def list_unreadable_files(self, parts: Iterable[Part]) -> list[str]:
        """Return those of `parts` that this process has failed to read."""
        return [part.name for part in parts if self._unreadable.get(part.name) == part.size]

    def filter_parts(self, parts: Sequence[Part], keys: np.ndarray | None) -> list[Part]:
        """Return the parts whose footer is readable and has one of `keys`, or that no longer exist."""

        def may_match(part: Part) -> bool:
            try:
                with self._open_part(part, whole=False) as reader:
                    return keys is None or bool(np.isin(reader.keys, keys).any())
            except UnreadablePartError:
                return False
            except FileNotFoundError:
                return True

        if self._files.local_directory:
            return list(filter(may_match, parts))
        with ThreadPoolExecutor(_FOOTER_THREADS) as executor:
            return list(itertools.compress(parts, executor.map(may_match, parts)))

    def read_part(
        self, part: Part, columns: Sequence[str] | None = None, keys: np.ndarray | None = None
    ) -> Iterator[pa.Table]:
        """Yield the row groups of `part` that may have one of `keys`, from its successor if it was merged.

        The caller applies the tombstones. An unreadable part is logged and skipped.
        """
        try:
            yield from self._read_batches(part, columns, keys)
        except UnreadablePartError:
            return
        except FileNotFoundError:
            for successor in self.list_active_parts():
                if successor.overlaps(part) and successor.name != part.name:
                    first_batch = max(part.first_batch, successor.first_batch)
                    last_batch = min(part.last_batch, successor.last_batch)
                    successor = successor._replace(first_batch=first_batch, last_batch=last_batch)
                    yield from self.read_part(successor, columns, keys)

    def merge_parts(self, parts: Sequence[Part], max_bytes: int) -> None:
        """Merge among `parts`, from `list_parts`. An open stream is left to its writer, to save work."""
        active = select_active_parts(parts)
        self._delete_superseded_parts(parts, active)
        closed_day = (get_current_time() - _CLOSED_AFTER_MICROSECONDS) // MICROSECONDS_PER_DAY - 1
        unreadable = set(self.list_unreadable_files(active))
        for stream, members in itertools.groupby(active, lambda part: part.stream):
            readable = [part for part in members if part.name not in unreadable]
            if readable and ((is_closed := readable[0].stream_day <= closed_day) or stream == self._stream):
                for group in plan_merges(readable, max_bytes, is_closed=is_closed):
                    self._merge_group(group)

    def purge_deleted_rows(self, tombstones: Tombstones) -> list[str]:
        """Rewrite every part that has a deleted row. Return the names of unreadable parts."""
        parts = self.list_parts()
        for part in self.filter_parts(parts, tombstones.keys):
            self.rewrite_part(part, tombstones.find_deleted_rows, tombstones.keys)
        return self.list_unreadable_files(parts)

    def rewrite_part(
        self, part: Part, find_rows: Callable[[pa.Table], np.ndarray], keys: np.ndarray | None = None
    ) -> None:
        """Remove the rows in the mask `find_rows` from the file. An empty part stays, to leave no gap."""
        try:
            with self._open_part(part, whole=True) as reader:
                candidates = (
                    reader.read_row_group(index, ["request_id", "time"])
                    for index in reader.find_row_groups(keys)
                )
                if any(find_rows(table).any() for table in candidates):
                    tables = map(reader.read_row_group, reader.find_row_groups())
                    self._write_part(part, (table.filter(~find_rows(table)) for table in tables))
        except FileNotFoundError, UnreadablePartError:
            return

    def delete_part(self, part: Part) -> int | None:
        """Delete `part` and return its row count, or keep it and return None if it is unreadable."""
        try:
            with self._open_part(part, whole=True) as reader:
                row_count = sum(len(reader.read_row_group(index)) for index in reader.find_row_groups())
        except FileNotFoundError:
            return 0
        except UnreadablePartError:
            return None
        self._files.delete_file(part.name)
        return row_count

    def _merge_group(self, sources: Sequence[Part]) -> None:
        batches = sources[0].first_batch, sources[-1].last_batch
        times = min(part.start_time for part in sources), max(part.end_time for part in sources)
        merged = create_part(self._directory, sources[0].stream, batches, times)
        try:
            self._write_part(merged, itertools.chain.from_iterable(map(self._read_batches, sources)))
        except FileNotFoundError, UnreadablePartError:  # Another process merged or evicted a source.
            return
        for part in sources:
            self._files.delete_file(part.name)

    def _delete_superseded_parts(self, parts: Sequence[Part], active: Sequence[Part]) -> None:
        """Finish the merges of killed processes."""
        active_names = {part.name for part in active}
        for part in parts:
            if part.name in active_names or self.list_unreadable_files([part]):
                continue
            try:
                for successor in filter(part.overlaps, active):
                    for _ in self._read_batches(successor):  # Verifies the checksums.
                        pass
            except FileNotFoundError, UnreadablePartError:
                continue
            self.delete_part(part)

    def _write_part(self, part: Part, tables: Iterable[pa.Table]) -> int:
        tombstones = self.tombstones.load_tombstones()
        content = encode_part(map(tombstones.filter_table, tables), self._schema)
        with self._files.create_file(part.name, is_table_part=True) as file:
            file.write(content)
        # A deletion that started meanwhile may have listed the parts before this one existed.
        if (latest := self.tombstones.load_tombstones()).files.keys() - tombstones.files.keys():
            self.rewrite_part(part, latest.find_deleted_rows, latest.keys)
        return len(content)

    def _read_batches(
        self, part: Part, columns: Sequence[str] | None = None, keys: np.ndarray | None = None
    ) -> Iterator[pa.Table]:
        with self._open_part(part, whole=True) as reader:
            for index in reader.find_row_groups(keys):
                table = reader.read_row_group(index, columns and [*columns, BATCH_COLUMN])
                batches = table[BATCH_COLUMN].to_numpy()
                is_included = (batches >= part.first_batch) & (batches <= part.last_batch)
                yield table if is_included.all() else table.filter(is_included)

    @contextmanager
    def _open_part(self, part: Part, *, whole: bool) -> Iterator[PartReader]:
        """With `whole`, an object is downloaded first, so that no merge or rewrite interrupts the reader."""
        try:
            with ExitStack() as stack:
                yield self._create_reader(part, stack, whole=whole)
            self._unreadable.pop(part.name, None)
        except UnreadablePartError:
            self._report_unreadable(part)
            raise

    def _create_reader(self, part: Part, stack: ExitStack, *, whole: bool) -> PartReader:
        is_local = self._files.local_directory is not None
        if is_local or not whole:
            try:
                file = stack.enter_context(self._files.open_file(part.name, read_ahead=is_local))
                return PartReader(file, self._schema)
            except Unavailable as error:
                if isinstance(error.__cause__, PermissionError) and is_local:
                    raise UnreadablePartError from error
                if is_local:
                    raise
                # The object may have been rewritten between two range requests.
        return PartReader(pa.BufferReader(self._files.read_file(part.name)), self._schema)

    def _report_unreadable(self, part: Part) -> None:
        if self._unreadable.get(part.name) != part.size:
            log.warning("a record file cannot be read, and is kept", extra={"fields": {"file": part.name}})
        self._unreadable[part.name] = part.size
