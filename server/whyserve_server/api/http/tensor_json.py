"""TF-Serving's JSON tensor format: dtypes come from the signature, and shapes from the nesting."""

import base64
import itertools
import json
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson
import tensorflow as tf

from whyserve_server.errors import InvalidInput
from whyserve_server.graph.precision import upcast_to_float32
from whyserve_server.serving.predicting.local import get_dtype_name
from whyserve_server.serving.predicting.predictor import Arrays

_INTEGERS = (tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint32, tf.uint64)
# DataType enum value -> (NumPy dtype, accepted Python types), for each dtype that JSON supports.
_TYPES: dict[int, tuple[np.dtype, set[Any]]] = {
    dtype.as_datatype_enum: (np.dtype(dtype.as_numpy_dtype), kinds)
    for dtypes, kinds in (
        ((tf.float32, tf.float64), {float, int}),
        (_INTEGERS, {int}),
        ((tf.bool,), {bool}),
        ((tf.string,), {str, dict}),
    )
    for dtype in dtypes
}
_OUTPUT_DTYPES = {dtype for dtype, _ in _TYPES.values()}
_MAX_RANK = 32  # The limit of some NumPy functions.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
# Outputs are formatted in blocks, since no other thread can acquire the GIL during one call into C.
_BLOCK_VALUES, _BLOCK_BYTES = 1024, 3 * 2**16  # A multiple of 3 bytes needs no base64 padding.


def read_input_format(document: Mapping[str, Any]) -> tuple[bool, Any]:
    """Return (is_row_format, content): the value of `instances` (row format) or `inputs` (columnar)."""
    if "instances" in document and "inputs" in document:
        raise make_json_error(
            "Not formatted correctly: expecting only one of 'inputs' or 'instances' keys to exist."
        )
    if "inputs" in document:
        return False, document["inputs"]
    if "instances" not in document:
        raise make_json_error("Missing 'inputs' or 'instances' key")
    if not (isinstance(rows := document["instances"], list) and rows):
        raise make_json_error("Expecting 'instances' to be a list, with at least one value.")
    return True, rows


def read_inputs(is_row_format: bool, content: Any, infos: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Convert `content` to one array per input. `infos` maps input aliases to their TensorInfo."""
    names = set(infos)
    if not _is_named_inputs(content[0] if is_row_format else content):
        if len(names) != 1:
            raise make_json_error(
                f"Expecting objects that name the inputs {sorted(names)}, but got plain values."
            )
        if is_row_format and any(map(_is_named_inputs, content)):
            index = list(map(_is_named_inputs, content)).index(True)
            raise make_json_error(f"Expecting value/list but got object at item {index} of input list")
        columns = dict.fromkeys(names, content)
    elif is_row_format:
        for index, row in enumerate(content):
            if not isinstance(row, dict):
                raise make_json_error(f"Expecting object but got list at item {index} of input list")
            if row.keys() != names:
                raise make_json_error(
                    f"Element {index} of 'instances' must be an object with the keys {sorted(names)}."
                )
        columns = {name: [row[name] for row in content] for name in names}
    elif missing := names - content.keys():
        raise make_json_error(f"Missing named input: {min(missing)} in 'inputs' object.")
    else:
        columns = content
    return {name: _parse_array(name, columns[name], infos[name].dtype) for name in names}


def is_b64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def read_bytes(value: Any) -> bytes:
    """Return the bytes of a JSON string or of a `{"b64": ...}` object."""
    try:
        if isinstance(value, str):
            return value.encode()
        if not is_b64(value):
            raise make_json_error(
                f"JSON Value: {_describe_value(value)} not formatted correctly for base64 data"
            )
        base64_text = "".join(value["b64"].split())
        return base64.b64decode(base64_text + "=" * (-len(base64_text) % 4), validate=True)
    except ValueError:
        cause = "A string has an unpaired surrogate." if isinstance(value, str) else "Unable to base64 decode"
        raise make_json_error(cause) from None


def _is_named_inputs(value: Any) -> bool:
    return isinstance(value, dict) and not is_b64(value)


def _parse_array(name: str, value: Any, type_number: int) -> np.ndarray:
    if type_number not in _TYPES:
        dtype_name = get_dtype_name(type_number) if type_number else "a composite tensor"
        raise make_json_error(f"The input `{name}` is {dtype_name}, which JSON does not support.")
    shape, values = list[int](), [value]
    while list in (value_types := set(map(type, values))):
        if len(value_types) > 1 or len(set(map(len, values))) > 1:
            raise make_json_error(
                f"The lists of `{name}` are ragged: at level {len(shape)} they differ in size or depth. "
                + _describe_shape_mismatch(values)
            )
        if len(shape) == _MAX_RANK:
            raise make_json_error(
                f"`{name}` is nested more than {_MAX_RANK} deep, which exceeds maximum recursion depth."
            )
        shape.append(len(values[0]))
        values = values[0] if len(values) == 1 else list(itertools.chain.from_iterable(values))
    dtype, allowed_types = _TYPES[type_number]
    if not value_types <= allowed_types:
        invalid_value = next(element for element in values if type(element) not in allowed_types)
        raise make_json_error(
            f"JSON Value: {_describe_value(invalid_value)} of `{name}` is not of expected type: "
            f"{get_dtype_name(dtype)}"
        )
    try:
        with np.errstate(over="ignore"):  # As in TF-Serving, a float overflows to infinity.
            values = list(map(read_bytes, values)) if str in allowed_types else values
            return np.array(values, dtype).reshape(shape)
    except OverflowError:
        raise make_json_error(
            f"A value of `{name}` is out of range for its type: {get_dtype_name(dtype)}"
        ) from None


def _describe_shape_mismatch(values: list[Any]) -> str:
    shapes = map(_infer_shape, values)
    expected = next(shapes)
    actual = next(shape for shape in shapes if shape != expected)
    if math.prod(actual) != math.prod(expected):
        return f"Expecting tensor size: {math.prod(expected)} but got: {math.prod(actual)}"
    return f"Expecting shape {expected} but got: {actual}"


def _infer_shape(value: Any) -> list[int]:
    """Return the shape that the first element of each nested list implies."""
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = value[0] if value else None
    return shape


def write_outputs(is_row_format: bool, outputs: Arrays, *, named: bool) -> bytes:
    """Serialize the JSON member `predictions` or `outputs`. With `named`, outputs are keyed by alias."""
    if not outputs:
        raise make_json_error("Cannot convert empty tensor map to JSON")
    if not is_row_format:
        columns = {name: _format_rows(name, output[None])[0] for name, output in outputs.items()}
        return b"".join((b'"outputs":', *([_format_object(columns)] if named else columns.values())))
    if scalars := [name for name, output in outputs.items() if not output.ndim]:
        raise make_json_error(
            f"The output `{scalars[0]}` is a scalar, and has no shape information. "
            "Send 'inputs', not 'instances'."
        )
    if len({len(output) for output in outputs.values()}) != 1:
        raise make_json_error(
            "The outputs have an inconsistent batch size (first dimension). Send 'inputs', not 'instances'."
        )
    entries = [_format_rows(name, output) for name, output in outputs.items()]
    rows = (_format_object(dict(zip(outputs, row, strict=True))) for row in zip(*entries, strict=True))
    return _join_items(b'"predictions":[', list(rows) if named else entries[0], b"]")


def _format_rows(name: str, array: np.ndarray) -> list[bytes]:
    """Return the JSON of each slice along axis 0."""
    if (array := upcast_to_float32(array)).dtype not in _OUTPUT_DTYPES:
        raise make_json_error(
            f"The output `{name}` cannot be written as JSON: tensor type: {get_dtype_name(array.dtype)}"
        )
    texts = list[bytes]()
    for values in _iter_blocks(array.ravel(), _BLOCK_VALUES):
        block = values.tolist()
        if array.dtype.kind == "f":
            texts += map(str.encode, format_floats(block, array.dtype))
        elif array.dtype != object:
            texts += [str(value).lower().encode() for value in block]
        else:
            texts += [_format_string(value, as_base64=name.endswith("_bytes")) for value in block]
    for axis in range(array.ndim - 1, 0, -1):
        size, lists = array.shape[axis], range(math.prod(array.shape[:axis]))
        texts = [_join_items(b"[", texts[index * size : (index + 1) * size], b"]") for index in lists]
    return texts


def _format_string(value: bytes, *, as_base64: bool) -> bytes:
    blocks = _iter_blocks(value, _BLOCK_BYTES)
    if as_base64:
        return b"".join([b'{"b64":"', *map(base64.b64encode, blocks), b'"}'])
    # Latin-1 maps bytes to code points, so invalid UTF-8 passes through unchanged, as in TF-Serving.
    escaped = (orjson.dumps(block.decode("latin-1")).decode()[1:-1].encode("latin-1") for block in blocks)
    return b"".join([b'"', *escaped, b'"'])


def _iter_blocks(values: Any, block_size: int) -> Iterator[Any]:
    """Yield slices of `values`, and release the GIL between them."""
    for start in range(0, len(values), block_size):
        if start:
            time.sleep(0)
        yield values[start : start + block_size]


def format_floats(values: list[float], dtype: np.dtype) -> list[str]:
    """Format with six significant digits where that round-trips, and otherwise at full precision."""
    short, full = [f"{value:g}" for value in values], ".9g" if dtype.itemsize == 4 else ".17g"
    read_back = np.array(list(map(float, short)), dtype).tolist()
    texts = (
        text if same == value else format(value, full)
        for text, same, value in zip(short, read_back, values, strict=True)
    )
    return [text if "." in text or "e" in text else _NOT_FINITE.get(text, f"{text}.0") for text in texts]


def _format_object(values: Mapping[str, bytes]) -> bytes:
    members = [b":".join((orjson.dumps(name), value)) for name, value in values.items()]
    return _join_items(b"{", members, b"}")


def _join_items(prefix: bytes, items: list[bytes], suffix: bytes) -> bytes:
    """Join `items` with commas. Unlike `+` and `%`, `bytes.join` releases the GIL for a large copy."""
    if len(items) > _BLOCK_VALUES:  # `bytes.join` allocates 80 bytes per item.
        items = [b",".join(block) for block in itertools.batched(items, _BLOCK_VALUES, strict=False)]
    return b"".join((prefix, b",".join(items), suffix))


def _describe_value(value: Any) -> str:
    return "an object" if isinstance(value, dict) else json.dumps(value)[:100]


def make_json_error(message: str) -> InvalidInput:
    return InvalidInput("BAD_JSON", message)
