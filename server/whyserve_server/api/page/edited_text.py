"""A text from which the user has deleted words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from whyserve.reports.text import PAIR_SEPARATOR, Segment
from whyserve_server.errors import InvalidInput

Span = tuple[int, int]


class EditedSegment(NamedTuple):
    """`span` is the range that a click on the segment deletes or restores."""

    segment: Segment
    span: Span
    is_deleted: bool


class EditedText:
    """Spans are code point offsets into the full text. A pair is joined as in `TextView`.

    Deleting a word removes its characters and inserts nothing, as in the deletion method.
    Characters outside a text's range in `read_ranges` are omitted too, so that they stay unread.
    """

    def __init__(
        self, text: str, pair: str | None, deleted: Sequence[Span], read_ranges: Sequence[slice] = ()
    ) -> None:
        self._full_text = text if pair is None else text + PAIR_SEPARATOR + pair
        pair_start, self._deleted = len(text + PAIR_SEPARATOR), dict[int, Span]()
        last_end = 0
        for start, end in sorted(deleted):
            is_inside = end <= len(text) or (pair_start <= start and end <= len(self._full_text))
            if not (last_end <= start < end and is_inside):
                raise InvalidInput(
                    "BAD_OPTION",
                    f"`deleted` spans must lie within one text and not overlap; got [{start}, {end}].",
                )
            self._deleted |= dict.fromkeys(range(start, end), (start, end))
            last_end = end
        self._unread_offsets = set[int]()
        text_offsets = range(len(text)), range(pair_start, len(self._full_text))
        for offsets, read_range in zip(text_offsets, read_ranges, strict=False):
            self._unread_offsets.update(offsets[: read_range.start], offsets[read_range.stop :])
        self.text = self._join_remaining(range(len(text)))
        self.pair = None if pair is None else self._join_remaining(range(pair_start, len(self._full_text)))

    def _join_remaining(self, offsets: range) -> str:
        return "".join(
            self._full_text[offset]
            for offset in offsets
            if offset not in self._deleted and offset not in self._unread_offsets
        )

    def iter_segments(self, segments: Iterable[Segment]) -> Iterator[EditedSegment]:
        """Merge the remaining text's `segments` with the deleted spans, to cover the full text."""
        remaining_segments = (source for source in enumerate(segments) for _ in source[1].text)
        unread = -1, Segment("")
        sources = (
            self._deleted.get(offset)
            or (unread if offset in self._unread_offsets else next(remaining_segments))
            for offset in range(len(self._full_text))
        )
        start = 0
        for (_, segment), run in groupby(sources):
            end = start + sum(1 for _ in run)
            text = self._full_text[start:end]
            if isinstance(segment, Segment):
                yield EditedSegment(replace(segment, text=text), (start, end), is_deleted=False)
            else:
                yield EditedSegment(Segment(text), (start, end), is_deleted=True)
            start = end
