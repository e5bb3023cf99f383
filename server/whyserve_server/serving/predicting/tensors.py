"""Arrays to and from TensorProtos."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import UInt64Value

from whyserve_server.errors import Exhausted
from whyserve_server.serving.predicting.predictor import make_tf_serving_error

# dtype name -> (TensorProto field, the dtype to view the values as, if different).
_VALUE_FIELDS: dict[str, tuple[str, str | None]] = {
    "float32": ("float_val", None),
    "float64": ("double_val", None),
    "int64": ("int64_val", None),
    "uint32": ("uint32_val", None),
    "uint64": ("uint64_val", None),
    "bool": ("bool_val", None),
    "string": ("string_val", None),
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), ("int_val", None)),
    **dict.fromkeys(("float16", "bfloat16"), ("half_val", "uint16")),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
}
_STRING = tf.string.as_datatype_enum
_BYTES_PER_STRING = 32  # Per-element overhead in TensorFlow and NumPy.
_LARGE_OUTPUT_BYTES = 2**16


def read_tensors(tensors: Mapping[str, Any], max_bytes: int) -> dict[str, np.ndarray]:
    """Convert TensorProtos to arrays, keyed by alias.

    A short value list is padded with its last value, so a small message can expand to a huge tensor.
    `max_bytes` limits the total padding.
    """
    arrays = {}
    for alias, tensor in tensors.items():
        shape = [dimension.size for dimension in tensor.tensor_shape.dim]
        try:
            if min(shape, default=0) < 0 or len(shape) > 64:  # NumPy's maximum rank.
                raise ValueError
            if (max_bytes := max_bytes - _count_fill_bytes(tensor, math.prod(shape))) < 0:
                raise Exhausted(
                    "BODY_TOO_LARGE", f"Expanded to its shape, `{alias[:100]}` exceeds `max_message_bytes`."
                )
            arrays[alias] = _decode_tensor(tensor)
        except ValueError, TypeError, KeyError, OverflowError, tf.errors.InvalidArgumentError:
            raise make_tf_serving_error(f"tensor parsing error: {alias}") from None
    return arrays


def _decode_tensor(tensor: Any) -> np.ndarray:
    if tensor.dtype == _STRING and tensor.tensor_content:  # `make_ndarray` cannot read these.
        return np.asarray(tf.io.parse_tensor(tensor.SerializeToString(), tf.string).numpy(), object)
    return tf.make_ndarray(tensor)


def _count_fill_bytes(tensor: Any, size: int) -> int:
    if tensor.tensor_content:
        return size * _BYTES_PER_STRING if tensor.dtype == _STRING else 0
    dtype = tf.as_dtype(tensor.dtype)
    values = getattr(tensor, _VALUE_FIELDS[dtype.name][0]) if dtype.name in _VALUE_FIELDS else ()
    element_bytes = (
        _BYTES_PER_STRING + (len(values[-1]) if values else 0) if dtype == tf.string else dtype.size
    )
    return max(size - len(values), 0) * element_bytes


def serialize_response(response: Any, outputs: Mapping[str, np.ndarray]) -> bytes:
    """Serialize the PredictResponse `response` with `outputs`.

    Protobuf holds the GIL while it copies a value three times. Large float arrays and large strings are
    already in wire format, so they are assembled by `bytes.join`, which releases the GIL.
    """
    parts = list[bytes]()
    for alias, array in outputs.items():
        tensor = response.outputs[alias]
        if array.dtype in (np.float32, np.float64) and array.nbytes > _LARGE_OUTPUT_BYTES:
            blocks = np.array_split(array.ravel(), array.nbytes // _LARGE_OUTPUT_BYTES)
            values = [[block.tobytes() for block in blocks]]
        elif array.dtype == object and sum(map(len, array.flat)) > array.size * _LARGE_OUTPUT_BYTES:
            values = [[value] for value in array.flat]
        else:
            write_tensor(array, tensor)
            continue
        field = _VALUE_FIELDS[_write_header(array, tensor).name][0]
        fields = [part for value in values for part in _encode_field(tensor, field, value)]
        entry = response.outputs.GetEntryClass()(key=alias)
        value_field = _encode_field(entry, "value", [tensor.SerializeToString(), *fields])
        parts += _encode_field(response, "outputs", [entry.SerializeToString(), *value_field])
        del response.outputs[alias]
    return b"".join([*parts, response.SerializeToString()])


def _encode_field(message: Any, name: str, parts: list[bytes]) -> list[bytes]:
    """Prefix `parts` with the tag and length of `message`'s length-delimited field `name`."""
    tag, length = message.DESCRIPTOR.fields_by_name[name].number << 3 | 2, sum(map(len, parts))
    return [bytes([tag]), UInt64Value(value=length).SerializeToString()[1:] or b"\0", *parts]


def _write_header(array: np.ndarray, tensor: Any) -> tf.DType:
    dtype = tf.string if array.dtype == object else tf.as_dtype(array.dtype)
    tensor.dtype = dtype.as_datatype_enum
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    return dtype


def write_tensor(array: np.ndarray, tensor: Any) -> None:
    """Write `array` into the typed value field of `tensor`, where TF-Serving's clients expect it."""
    dtype = _write_header(array, tensor)
    if dtype.name not in _VALUE_FIELDS:
        tensor.CopyFrom(tf.make_tensor_proto(array))
        return
    field, read_as = _VALUE_FIELDS[dtype.name]
    getattr(tensor, field).extend((array.ravel().view(read_as) if read_as else array.ravel()).tolist())
