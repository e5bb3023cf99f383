"""TF-Serving's JSON format for `:classify` and `:regress`: tf.Examples in, results out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from whyserve_server.api.http.tensor_json import format_floats, is_b64, make_json_error, read_bytes

_FEATURE_KINDS = {str: "bytes", dict: "bytes", float: "float", int: "int64", bool: "int64"}
_JSON_TYPE_NAMES = {type(None): "Null", list: "Array", dict: "Object", str: "String"}
_JSON_TYPE_NAMES |= {bool: "Boolean", int: "Number", float: "Number"}
_FLOAT32 = np.dtype(np.float32)


def read_examples(document: Mapping[str, Any], request_input: Any) -> None:
    """Write the `examples` and optional `context` of `document` into the Input message `request_input`."""
    example_list = request_input.example_list
    if "context" in document:
        example_list = request_input.example_list_with_context
        _read_example(document["context"], example_list.context)
    if "examples" not in document:
        raise make_json_error("The key 'examples' is expected and was not found")
    if not isinstance(examples := document["examples"], list):
        raise make_json_error("Expecting 'examples' value to be an list/array")
    if not examples:
        raise make_json_error("'examples' value is an empty array")
    for example in examples:
        _read_example(example, example_list.examples.add())


def _read_example(features: Any, example: Any) -> None:
    if not isinstance(features, dict):
        raise make_json_error(f"Example must be JSON object but got JSON {_JSON_TYPE_NAMES[type(features)]}")
    for name, value in features.items():
        read_bytes(name)  # Rejects unpaired surrogates.
        values = value if isinstance(value, list) else [value]
        _read_feature(name[:100], values, example.features.feature[name])


def _read_feature(name: str, values: list[Any], feature: Any) -> None:
    """The first value selects the kind: unlike a float tensor, a float feature rejects `1`."""
    for value in values:
        if type(value) not in _FEATURE_KINDS or (isinstance(value, dict) and not is_b64(value)):
            raise make_json_error(
                f"Feature: {name} has element with unexpected JSON type: {_JSON_TYPE_NAMES[type(value)]}"
            )
        if _FEATURE_KINDS[type(value)] != (kind := _FEATURE_KINDS[type(values[0])]):
            raise make_json_error(f"Unexpected element type in feature: {name} expecting type: {kind}")
        if kind == "bytes":
            feature.bytes_list.value.append(read_bytes(value))
        elif kind == "float":
            feature.float_list.value.append(value)
        elif -(2**63) <= value < 2**63:
            feature.int64_list.value.append(int(value))
        else:
            raise make_json_error(f"Feature: {name} has an integer out of range. Only int64_t is supported.")


def write_classifications(result: Any) -> bytes:
    """Serialize a ClassificationResult: for each example, a list of [label, score]."""
    rows = [row.classes for row in result.classifications]
    scores = iter(format_floats([entry.score for row in rows for entry in row], _FLOAT32))
    pairs = (
        ",".join(f"[{orjson.dumps(entry.label).decode()},{next(scores)}]" for entry in row) for row in rows
    )
    return _format_results([f"[{row}]" for row in pairs])


def write_regressions(result: Any) -> bytes:
    """Serialize a RegressionResult: one number for each example."""
    return _format_results(format_floats([entry.value for entry in result.regressions], _FLOAT32))


def _format_results(results: list[str]) -> bytes:
    return b'{"results":[%s]}' % ",".join(results).encode()
