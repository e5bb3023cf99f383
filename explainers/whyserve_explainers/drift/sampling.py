"""Selects rows that are exchangeable between two data sets of one source, even if requests repeat."""

import numpy as np

MIN_ROWS = 50
"""Distinct rows per data set. With fewer, even a new attribute in 20% of the rows is usually missed."""

_MAX_DUPLICATE_FRACTION = 0.02  # Below this, removing duplicates hardly changes the distribution.


def select_distinct_rows(order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the rows of `order` that are the first with their value in `groups` [all rows]."""
    return order[np.sort(np.unique(groups[order], return_index=True)[1])]


def get_sample_sizes(distinct_counts: list[int], row_counts: list[int], max_rows: int) -> list[int]:
    """Return how many distinct rows of each shuffled data set to test.

    Where popular inputs repeat, a larger sample has a larger fraction of rare inputs among its distinct rows.
    The first k distinct rows of two samples have one distribution, so the sizes are then made equal.
    """
    has_duplicates = any(
        distinct_count < (1 - _MAX_DUPLICATE_FRACTION) * row_count
        for distinct_count, row_count in zip(distinct_counts, row_counts, strict=True)
    )
    limit = min(max_rows, *distinct_counts) if has_duplicates else max_rows
    return [min(count, limit) for count in distinct_counts]
