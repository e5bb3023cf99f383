"""Records and labels, and their conversion to and from Arrow tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

_EMPTY: Mapping[str, Any] = MappingProxyType({})


class Record(NamedTuple):
    """The prediction for one example. All rows of a call share `request_id` and `time`."""

    request_id: str
    time: datetime
    model: str
    version: int
    model_hash: str = ""
    """`Classifier.fingerprint`. Empty if the version was not loaded as a classifier."""
    row_index: int = 0
    rpc: str = ""
    signature: str = ""
    forced: bool = False
    """A header forced the record, so it is not part of the random sample."""
    text: str | None = None
    text_pair: str | None = None
    extra_inputs: Mapping[str, str] = _EMPTY
    """As `ExplainTextRequest.inputs`."""
    image: bytes | None = None
    """An image file or, with `image_shape`, an array."""
    image_shape: Sequence[int] | None = None
    image_dtype: str | None = None
    """`uint8` or `float32`."""
    image_options: str | None = None
    """The request's `options.image`, as JSON."""
    inputs: Mapping[str, np.ndarray] = _EMPTY
    """This row of the input tensors, with a batch axis of size 1. Empty if `image` holds the same bytes."""
    outputs: Mapping[str, np.ndarray] = _EMPTY
    predicted_class: int | None = None
    predicted_label: str | None = None
    probabilities: Sequence[float] | None = None
    explanation: str | bytes | None = None
    """The ExplainTextResponse or ExplainImageResponse that was sent, as JSON. Read back as `str`."""
    label: str | None = None
    """The true label. It is stored separately, and joined on reading."""


class Label(NamedTuple):
    """Without `row_index`, it applies to every row of the request."""

    request_id: str
    label: str
    row_index: int | None = None


TIME_TYPE = pa.timestamp("us", "UTC")
_SHAPE = pa.list_(pa.int64())
_TENSORS = pa.list_(
    pa.struct(
        {
            "name": pa.string(),
            "dtype": pa.string(),
            "shape": _SHAPE,
            "data": pa.binary(),
            "strings": pa.list_(pa.binary()),
        }
    )
)
RECORD_SCHEMA = pa.schema(
    {
        "request_id": pa.string(),
        "time": TIME_TYPE,
        "model": pa.string(),
        "version": pa.int64(),
        "model_hash": pa.string(),
        "row_index": pa.int32(),
        "rpc": pa.string(),
        "signature": pa.string(),
        "forced": pa.bool_(),
        "text": pa.string(),
        "text_pair": pa.string(),
        "extra_inputs": pa.map_(pa.string(), pa.string()),
        "image": pa.binary(),
        "image_shape": _SHAPE,
        "image_dtype": pa.string(),
        "image_options": pa.string(),
        "inputs": _TENSORS,
        "outputs": _TENSORS,
        "predicted_class": pa.int32(),
        "predicted_label": pa.string(),
        "probabilities": pa.list_(pa.float32()),
        "explanation": pa.string(),
    }
)
LABEL_SCHEMA = pa.schema(
    {"request_id": pa.string(), "label": pa.string(), "row_index": pa.int32(), "time": TIME_TYPE}
)


def build_record_table(records: Sequence[Record]) -> pa.Table:
    """`records` must not be empty."""
    columns = dict(zip(Record._fields, zip(*records, strict=True), strict=True))
    arrays = [
        pa.array(
            list(map(_ENCODERS[field.name], columns[field.name]))
            if field.name in _ENCODERS
            else columns[field.name],
            field.type,
        )
        for field in RECORD_SCHEMA
    ]
    return pa.table(arrays, schema=RECORD_SCHEMA)


def build_label_table(labels: Sequence[Label], time: datetime) -> pa.Table:
    return pa.table([*zip(*labels, strict=True), [time] * len(labels)], schema=LABEL_SCHEMA)


def iter_records(table: pa.Table) -> Iterator[Record]:
    """Columns that `table` lacks get their default value."""
    names = [name for name in RECORD_SCHEMA.names if name in table.column_names]
    for batch in table.select(names).to_batches(max_chunksize=1024):
        columns = [
            map(_DECODERS[name], column.to_pylist()) if name in _DECODERS else column.to_pylist()
            for name, column in zip(names, batch.columns, strict=True)
        ]
        for values in zip(*columns, strict=True):
            yield Record(**dict(zip(names, values, strict=True)))


def _encode_tensors(tensors: Mapping[str, np.ndarray]) -> list[tuple[Any, ...]]:
    encoded: list[tuple[Any, ...]] = []
    for name, array in tensors.items():
        if array.dtype.kind in "OSU":
            encoded.append((name, "string", array.shape, None, array.ravel().tolist()))
            continue
        if array.dtype.type.__module__ != "numpy":  # Plain NumPy cannot read bfloat16. This is lossless.
            array = array.astype(np.float32)
        encoded.append((name, array.dtype.type.__name__, array.shape, array.tobytes(), None))
    return encoded


def _decode_tensors(tensors: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {
        tensor["name"]: (
            np.array(tensor["strings"], object)
            if tensor["dtype"] == "string"
            else np.frombuffer(tensor["data"], tensor["dtype"])
        ).reshape(tensor["shape"])
        for tensor in tensors
    }


_ENCODERS: dict[str, Callable[[Any], Any]] = {
    "extra_inputs": lambda values: list(values.items()),
    "inputs": _encode_tensors,
    "outputs": _encode_tensors,
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "extra_inputs": dict,
    "inputs": _decode_tensors,
    "outputs": _decode_tensors,
}
