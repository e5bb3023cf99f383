"""Explains a batch's texts concurrently, so that dynamic batching can merge their passes."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from whyserve_server.text.context import TextContext

_MAX_CONCURRENT_TEXTS, _MAX_CONCURRENT_WORDS = 32, 512  # Enough sentences to keep two batches full.
_ROWS_PER_TEXT = 40  # Twice what `guided` runs, since a search uses at most half of the remaining time.


def map_concurrently[U, T](
    explain: Callable[[TextContext, U], T],
    contexts: Sequence[TextContext],
    arguments: Sequence[U],
    stop_time: float | None,
) -> Iterator[T]:
    """Like `map`. Concurrency decreases near `stop_time`, so that every started text finishes."""
    pending: deque[tuple[Future[T], int]] = deque()

    def has_capacity(context: TextContext) -> bool:
        seconds = (len(pending) + 1) * _ROWS_PER_TEXT * context.runner.seconds_per_text
        is_in_time = stop_time is None or time.monotonic() + seconds < stop_time
        words = len(context.words.spans) + sum(count for _, count in pending)
        return is_in_time and len(pending) < _MAX_CONCURRENT_TEXTS and words <= _MAX_CONCURRENT_WORDS

    with ThreadPoolExecutor(_MAX_CONCURRENT_TEXTS) as threads:
        for context, argument in zip(contexts, arguments, strict=True):
            while pending and not has_capacity(context):
                yield pending.popleft()[0].result()
            pending.append((threads.submit(explain, context, argument), len(context.words.spans)))
        for future, _ in pending:
            yield future.result()
