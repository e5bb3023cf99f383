"""Validation of PruneOptions, without a server."""

import pytest

from whyserve.v1.prune_pb2 import PRUNE_METHOD_SIMILARITY, PruneOptions
from whyserve_server.errors import InvalidInput
from whyserve_server.usecases.prune.request import resolve_options


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_loss": float("nan")}, "fraction from 0 to below 0.1"),
        ({"max_loss": 0.5}, r"got 0.5\..*max_loss_points=0.5\..*max_loss_points=50\."),
        ({"max_loss": 0.1}, "max_loss_points=0.1"),
        ({"max_loss": 0.01, "max_loss_points": 1}, "not both"),
        ({"max_loss_points": 101}, "from 0 to 100; got 101"),
        ({"max_loss_points": 1, "method": PRUNE_METHOD_SIMILARITY}, "only to the method auto"),
        ({"duplicate_threshold": 0.8}, "only to the method similarity"),
        ({"duplicate_threshold": 2, "method": PRUNE_METHOD_SIMILARITY}, "at most 1; got 2"),
        ({"complement_threshold": 1, "method": PRUNE_METHOD_SIMILARITY}, "below 1; got 1"),
        ({"epochs": -1}, "`epochs` must be from 0 to 1,000; got -1"),
        ({"budget_minutes": 0}, "above 0 .*got 0"),
    ],
)
def test_invalid_options_name_the_constraint(options, expected):
    with pytest.raises(InvalidInput, match=expected):
        resolve_options(PruneOptions(**options))


def test_equivalent_requests_resolve_to_equal_options():
    expected = resolve_options(PruneOptions())
    assert resolve_options(PruneOptions(max_loss_points=0.5)) == expected
    assert resolve_options(PruneOptions(max_loss=0.005)) == expected
