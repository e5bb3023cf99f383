"""Bottom-k sampling of records, in one pass and bounded memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from whyserve_server.store.records.schema import Record

MAX_SAMPLE_BYTES = 512 << 20
PAGE_RPCS = ("PageText", "PageImage")

GetExclusion = Callable[[Record], str | None]
"""Returns why a record is excluded, as the end of the sentence "Excluded 3 records ...", or None."""


@dataclass(frozen=True)
class Sample:
    """`records` are in time order, and drawn from `population_count`. `excluded` counts records by cause."""

    records: list[Record]
    population_count: int
    excluded: Counter[str]

    def list_notes(self) -> list[str]:
        notes = [
            f"Excluded {count:,} record{'s' * (count != 1)} {cause}."
            for cause, count in self.excluded.items()
        ]
        if len(self.records) < self.population_count:
            notes.insert(0, f"Sampled {len(self.records):,} of {self.population_count:,} records at random.")
        return notes


def sample_traffic(
    records: Iterable[Record], max_rows: int, get_exclusion: GetExclusion, max_bytes: int = MAX_SAMPLE_BYTES
) -> Sample:
    """Keep the records with the lowest hashes.

    The result is independent of the scan order, and a small sample is a subset of a larger one. So the
    records that were exported for labelling are among those of a data set of the same period.
    """
    heap: list[tuple[int, int, Record]] = []
    excluded, population_count, size_bytes, max_hash = Counter[str](), 0, 0, 2**64
    for record in records:
        if cause := _get_traffic_exclusion(record) or get_exclusion(record):
            excluded[cause] += 1
            continue
        population_count += 1
        if (record_hash := _hash_record(record)) >= max_hash:
            continue
        heapq.heappush_max(heap, (record_hash, population_count, record))
        size_bytes += _count_bytes(record)
        while len(heap) > max_rows or size_bytes > max_bytes:
            max_hash, _, evicted = heapq.heappop_max(heap)
            size_bytes -= _count_bytes(evicted)
    return Sample(sorted((record for *_, record in heap), key=_get_key), population_count, excluded)


def _get_traffic_exclusion(record: Record) -> str | None:
    if record.rpc in PAGE_RPCS:
        return "from the page"
    if record.forced:
        return "that a header forced, which would bias the sample"
    return None if record.image or (record.text or "").strip() else "without a text or an image"


def _get_key(record: Record) -> tuple[float, str, int]:
    return record.time.timestamp(), record.request_id, record.row_index


def _hash_record(record: Record) -> int:
    return int.from_bytes(hashlib.blake2b(repr(_get_key(record)).encode(), digest_size=8).digest())


def _count_bytes(record: Record) -> int:
    return len(record.image or record.text or "")
