"""The names of a table's files (parts), and what follows from the names alone.

A writer numbers the batches of its stream. A part holds a contiguous range of them, and supersedes the parts
inside that range. Merges follow aligned blocks, so concurrent merges give equal or nested ranges. No lock
is needed.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

MICROSECONDS_PER_DAY = 86_400_000_000
PART_PATTERN = r"(\d{1,6}-[0-9a-f]{16})_(\d{8})-(\d{8})_(\d{1,18})-(\d{1,18})\.parquet"
_FAN_IN = 8


class Part(NamedTuple):
    """Times are Unix microseconds. Ranges are inclusive. Only the batches in range are read from `name`."""

    name: str
    stream: str
    first_batch: int
    last_batch: int
    start_time: int
    end_time: int
    size: int = 0

    @property
    def stream_day(self) -> int:
        """The Unix day on which the stream was written."""
        return int(self.stream.partition("-")[0])

    def overlaps(self, other: Part) -> bool:
        return (
            self.stream == other.stream
            and self.first_batch <= other.last_batch
            and other.first_batch <= self.last_batch
        )


def create_part(directory: str, stream: str, batches: tuple[int, int], times: tuple[int, int]) -> Part:
    name = f"{directory}/{stream}_{batches[0]:08}-{batches[1]:08}_{times[0]}-{times[1]}.parquet"
    return Part(name, stream, *batches, *times)


def parse_parts(sizes: Mapping[str, int]) -> list[Part]:
    """Return the parts among the files `sizes`. A part precedes those that it supersedes."""
    parts = []
    for name, size in sizes.items():
        if match := re.fullmatch(PART_PATTERN, name.rpartition("/")[2], re.ASCII):
            first_batch, last_batch, start_time, end_time = map(int, match.groups()[1:])
            parts.append(Part(name, match[1], first_batch, last_batch, start_time, end_time, size))
    return sorted(parts, key=lambda part: (part.stream, part.first_batch, -part.last_batch, part.name))


def select_active_parts(parts: Iterable[Part]) -> list[Part]:
    """Return the parts to read, which hold each batch once. `parts` is from `parse_parts`."""
    active: list[Part] = []
    for part in parts:
        next_batch = active[-1].last_batch + 1 if active and active[-1].stream == part.stream else 0
        if part.last_batch >= next_batch:
            active.append(part._replace(first_batch=max(part.first_batch, next_batch)))
    return active


def plan_merges(parts: Sequence[Part], max_bytes: int, *, is_closed: bool) -> Iterator[Sequence[Part]]:
    """Yield the groups to merge among one stream's active `parts`. A closed stream gets no more batches."""
    batch_count, block_size = parts[-1].last_batch + 1, 1
    while block_size < batch_count:
        block_size *= _FAN_IN

    def plan_block(group: Sequence[Part], size: int) -> Iterator[Sequence[Part]]:
        if len(group) < 2:
            return
        is_complete = is_closed or (group[0].first_batch // size + 1) * size <= batch_count
        # A merged part would supersede a part in a gap, without holding its rows.
        is_contiguous = all(a.last_batch + 1 == b.first_batch for a, b in itertools.pairwise(group))
        if is_complete and is_contiguous and sum(part.size for part in group) <= max_bytes:
            yield group
            return
        size //= _FAN_IN
        for _, members in itertools.groupby(group, lambda part: part.first_batch // size):
            yield from plan_block(list(members), size)

    return plan_block(parts, block_size)
