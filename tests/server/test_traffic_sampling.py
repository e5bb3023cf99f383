from datetime import UTC, datetime, timedelta

import pytest

from whyserve_server.errors import InvalidInput
from whyserve_server.store.records.schema import Record
from whyserve_server.usecases.records.periods import parse_period
from whyserve_server.usecases.records.sampling import sample_traffic

NOW = datetime(2027, 1, 8, tzinfo=UTC)
RECORDS = [
    Record(str(index), NOW + timedelta(seconds=index), "m", 1, text="a" * (1 + 99 * (index % 2)))
    for index in range(2000)
]


@pytest.mark.parametrize(
    ("text", "expected_hours"),
    [
        ("", (None, None)),
        ("7d", (-168, None)),
        ("2w..90m", (-336, -1.5)),
        ("2027-01-07", (-24, 0)),
        ("2027-01-07..2027-01-08", (-24, 0)),
        ("2027-01-07T23:00:00.000Z..2027-01-08T03:00+02:00", (-1, 1)),
        ("..2027-01-08", (None, 0)),
    ],
)
def test_a_period_is_parsed(text, expected_hours):
    expected = tuple(None if hours is None else NOW + timedelta(hours=hours) for hours in expected_hours)
    assert parse_period(text, NOW) == expected


@pytest.mark.parametrize("text", ["7", "-1d", "01/02/2027", "2027-01-07T10:00", "1d..2d", "9999999999d"])
def test_an_invalid_period_is_rejected(text):
    with pytest.raises(InvalidInput, match="A period must"):
        parse_period(text, NOW)


def draw_sample(records, max_rows, **options):
    return sample_traffic(records, max_rows, lambda _: None, **options).records


def test_a_sample_is_uniform_nested_and_independent_of_the_scan_order():
    sample = draw_sample(RECORDS, 400)
    assert sample == draw_sample(RECORDS[::-1], 400) == sorted(sample, key=lambda record: record.time)
    assert 160 < sum(int(record.request_id) < 1000 for record in sample) < 240
    assert all(record in sample for record in draw_sample(RECORDS, 40))


def test_the_byte_limit_does_not_favour_small_rows():
    sample = draw_sample(RECORDS, 2000, max_bytes=10_000)
    assert 9900 < sum(len(record.text) for record in sample) <= 10_000
    assert sample == draw_sample(RECORDS, len(sample))
