"""Runs a batch in slices, and verifies that this does not change the outputs."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from whyserve_server.serving.predicting.rows import Rows

type RunRows = Callable[[np.ndarray], list[np.ndarray]]
"""Maps row indices to the outputs of those rows as one batch."""

_MAX_VERIFIED_ROWS = 64
_MIN_TOLERANCE = 1e-4  # Relative to an output's largest value. The batch size changes the summation order.


class DependentRowsError(Exception):
    """A row's outputs depend on the rest of its batch, or an output has no batch axis."""


def run_slices(
    rows: Rows,
    run_rows: RunRows,
    get_slice_size: Callable[[int], int],
    check_output_bytes: Callable[[int], None],
    schedule_slices: Callable[[int], Iterable[int]],
) -> list[np.ndarray]:
    """Return the outputs of all `rows`.

    `get_slice_size` takes the index of a slice's largest row. `schedule_slices` takes the number of slices,
    and yields their indices in the order to run.
    """
    order = rows.sort_by_size()
    pair = np.array([order[0], _find_different_row(rows, order)])
    templates = run_rows(pair[:1])
    pair_outputs = run_rows(pair)
    # The other outputs, such as a list of class names, must be equal for every batch.
    has_rows = [
        single.shape[:1] == (1,) and double.shape == (2, *single.shape[1:])
        for single, double in zip(templates, pair_outputs, strict=True)
    ]

    def require_equal_rows(
        outputs: list[np.ndarray], indices: Sequence[int], expected: list[np.ndarray]
    ) -> None:
        for output, expected_output, is_batched in zip(outputs, expected, has_rows, strict=True):
            _require_close(output[indices] if is_batched else output, expected_output)

    require_equal_rows(pair_outputs, [0], templates)
    require_equal_rows(pair_outputs, [1], run_rows(pair[1:]))
    repeats = [rows.count if is_batched else 1 for is_batched in has_rows]
    check_output_bytes(int(np.dot(list(map(count_bytes, templates)), repeats)))
    results = [
        np.empty((rows.count, *template.shape[1:]), template.dtype) if is_batched else template
        for template, is_batched in zip(templates, has_rows, strict=True)
    ]
    start, slices = 0, []
    while start < rows.count:
        slices.append(order[start : start + get_slice_size(order[start])])
        start += len(slices[-1])
    for slice_index in schedule_slices(len(slices)):
        indices = slices[slice_index]
        for result, output, is_batched in zip(results, run_rows(indices), has_rows, strict=True):
            if not is_batched:
                _require_close(result, output)
            elif output.shape == (len(indices), *result.shape[1:]):
                result[indices] = output
            else:
                raise DependentRowsError
    # Rows from all slices, now with other neighbours and at other indices.
    sample_size = min(max(get_slice_size(order[0]) - 1, 2), _MAX_VERIFIED_ROWS)
    sample = order[np.linspace(rows.count - 1, 0, sample_size, dtype=int)]
    require_equal_rows(results, sample.tolist(), run_rows(sample))
    return results


def count_bytes(array: np.ndarray) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)


def _find_different_row(rows: Rows, order: np.ndarray) -> int:
    """Return the smallest row that differs from the largest. Equal rows would hide a dependence."""
    is_different = np.zeros(rows.count, bool)
    for name in rows.batched_names:
        values = rows.feeds[name].reshape(rows.count, -1)
        is_different |= (values != values[order[0]]).any(axis=1)
    return order[::-1][is_different[order[::-1]].argmax()]


def _require_close(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise DependentRowsError
    if actual.dtype.kind in "iubO":
        is_close = np.array_equal(actual, expected)
    else:
        tolerance = max(_MIN_TOLERANCE, 4 * float(np.spacing(actual.real.dtype.type(1))))
        actual, expected = (array.astype(np.result_type(np.float32, array)) for array in (actual, expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        is_close = np.allclose(actual, expected, 0, tolerance * scale, equal_nan=True)
    if not is_close:
        raise DependentRowsError
