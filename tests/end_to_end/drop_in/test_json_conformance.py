"""Behavior that TF-Serving's own tests expect of `:predict`, and that `test_rest.py` does not cover."""

import pytest


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "JSON Parse error: The document is empty"),
        ("instances = [1]", "JSON Parse error: Invalid value at offset: 0"),
        ({"instances": [1], "inputs": [1]}, "Not formatted correctly"),
        ({"instances": [[1], [2], [3, 4]]}, "Expecting tensor size: 1 but got: 2"),
        ({"instances": [[1, 2], [[3, 4]]]}, "Expecting shape [2] but got: [1, 2]"),
        ({"instances": [1, [2]]}, "Expecting shape [] but got: [1]"),
        (
            {"instances": [{"x": [[1], [2]]}, {"x": [[[1], [2]]]}]},
            "Expecting shape [2, 1] but got: [1, 2, 1]",
        ),
        ({"instances": [{"x": [[1], [2]]}, {"x": [[1]]}]}, "Expecting tensor size: 2 but got: 1"),
        (f'{{"inputs": {"[" * 257}1{"]" * 257}}}', "exceeds maximum recursion depth"),
        ({"signature_name": "total", "instances": [1]}, "no shape information"),
        ({"signature_name": "sizes", "instances": [1, 2]}, "inconsistent batch size"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_error_has_tf_servings_wording(rest, body, message):
    response = rest("calc:predict", body)
    assert response.status == 400 and message in response.json()["error"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1e308, "Infinity"),
        (-1e308, "-Infinity"),
        (1e-308, "0.0"),
        (-1e-308, "-0.0"),
        (2**24 + 1, "16777216.0"),
    ],
)
def test_number_is_rounded_to_float32(rest, value, expected):
    response = rest("calc:predict", {"signature_name": "float32", "instances": [value]})
    assert response.content.decode() == f'{{"predictions":[{expected}]}}'
