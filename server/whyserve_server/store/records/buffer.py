"""Holds encoded records until the store accepts them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pyarrow as pa

from whyserve_server.store.records.maintenance import TOMBSTONE_MICROSECONDS
from whyserve_server.store.records.parquet import get_times
from whyserve_server.store.records.schema import Record, build_record_table
from whyserve_server.store.records.store import RecordStore
from whyserve_server.store.records.table import Batch, get_current_time

_MAX_AGE_MICROSECONDS = TOMBSTONE_MICROSECONDS // 2  # A record must not outlive its tombstone.


class RecordBuffer:
    """Used by one thread at a time."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._tables = defaultdict[str, list[pa.Table]](list)
        self._attempted: dict[str, Batch] = {}
        """A write that failed may still have succeeded, so it is repeated under the same name."""
        self.size_bytes = self.row_count = 0

    def add_records(self, records: Sequence[Record]) -> None:
        """`records` are of one model."""
        table = build_record_table(records)
        self._tables[records[0].model].append(table)
        self.size_bytes += table.nbytes
        self.row_count += len(table)

    def write_batches(self) -> Iterator[tuple[int, int]]:
        """Write everything, and yield (rows, bytes) of each file. After an error, the rest stays buffered."""
        while model := next(iter(self._attempted or self._tables), None):
            predictions = self._store.get_writable_tables(model).predictions
            if model not in self._attempted:
                self._attempted[model] = predictions.create_batch(pa.concat_tables(self._tables.pop(model)))
            size = predictions.write_batch(self._attempted[model])
            row_count = len(self._attempted.pop(model).table)
            self._update_totals()
            yield row_count, size

    def drop_stale_records(self) -> int:
        """Drop the records that an outage has delayed for too long, and return their number."""
        min_time, row_count = get_current_time() - _MAX_AGE_MICROSECONDS, self.row_count
        attempted = {
            model: batch for model, batch in self._attempted.items() if batch.part.start_time > min_time
        }
        is_changed, self._attempted = len(attempted) < len(self._attempted), attempted
        for model, tables in list(self._tables.items()):
            while tables and get_times(tables[0]).min() <= min_time:
                is_changed = bool(tables.pop(0)) or is_changed
            if not tables:
                del self._tables[model]
        if is_changed:
            self._update_totals()
        return row_count - self.row_count

    def _update_totals(self) -> None:
        tables = [table for model_tables in self._tables.values() for table in model_tables]
        tables += [batch.table for batch in self._attempted.values()]
        self.size_bytes, self.row_count = sum(table.nbytes for table in tables), sum(map(len, tables))
