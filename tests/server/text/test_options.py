"""Invalid TextOptions give an error with the constraint and the value received."""

import pytest

from whyserve.v1 import text_pb2
from whyserve_server.errors import InvalidInput
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.explain_text.options import read_options


@pytest.fixture(scope="module")
def model(tiny_root):
    return load_model("tiny", 1, tiny_root / "tiny" / "1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": 9}, r"`method` must be one of \[0, 1, 2, 3\]; got 9"),
        ({"ratio": 7}, "`ratio` must be one of .* got 7"),
        ({"epsilon": 0.5}, "got 0.5 with LRP_RATIO_UNSPECIFIED"),
        ({"epsilon": -1, "ratio": "LRP_RATIO_EPSILON"}, "above 0.* got -1"),
        ({"max_forward_passes": 7}, "from 8 to 100000; got 7"),
        ({"below_confidence": 1.5}, "from 0 to 1; got 1.5"),
        ({"verify": True, "sets": False}, "requires `sets`"),
        ({"method": "TEXT_METHOD_DELETION", "greedy_search": True}, "LRP only; got method `deletion`"),
    ],
)
def test_invalid_options_are_rejected(model, fields, message):
    with pytest.raises(InvalidInput, match=message) as raised:
        read_options(text_pb2.TextOptions(**fields), model, {}, has_pair=False)
    assert raised.value.reason == "BAD_OPTION"
