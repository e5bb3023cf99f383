"""The content of a part: Parquet, with the format number and an index of request ids in its footer."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

RECORDS_FORMAT = 1
BATCH_COLUMN = "batch_index"
_FORMAT_KEY, _INDEX_KEY = b"whyserve.format", b"whyserve.request_keys"
_ROW_GROUP_BYTES = 4 << 20  # Uncompressed. A lookup decodes one row group.
_DICTIONARY_COLUMNS = ["model", "model_hash", "rpc", "signature", "predicted_label", "label"]


class UnreadablePartError(Exception):
    """The file is damaged, or has another format."""


def hash_request_id(request_id: str) -> bytes:
    return hashlib.blake2b(request_id.encode(), digest_size=16).digest()


def compute_keys(digests: Iterable[bytes]) -> np.ndarray:
    """Return the index key of each `hash_request_id` digest: its first four bytes. Keys may collide."""
    return np.frombuffer(b"".join(digests), "<u4")[::4]


def get_times(table: pa.Table) -> np.ndarray:
    """Return the column `time` in Unix microseconds."""
    return table["time"].to_numpy().view(np.int64)


def encode_part(tables: Iterable[pa.Table], schema: pa.Schema) -> bytes:
    """Concatenate `tables`, holding about one row group uncompressed at a time."""
    sink, keys = pa.BufferOutputStream(), list[bytes]()
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=_DICTIONARY_COLUMNS,
        write_statistics=["time"],
        write_page_checksum=True,
    ) as writer:
        for group in _group_tables(tables):
            writer.write_table(group, max(1, len(group) * 2 * _ROW_GROUP_BYTES // group.nbytes))
            keys.append(compute_keys(map(hash_request_id, group["request_id"].to_pylist())).tobytes())
        writer.add_key_value_metadata(
            {_FORMAT_KEY: str(RECORDS_FORMAT), _INDEX_KEY: base64.b64encode(b"".join(keys))}
        )
    return sink.getvalue().to_pybytes()


def _group_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    group, size = [], 0
    for table in filter(len, tables):
        group.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


class PartReader:
    """Reads the footer of `source`, a buffer or a file. Raises `UnreadablePartError`."""

    def __init__(self, source: Any, schema: pa.Schema) -> None:
        self._schema = schema
        with _translate_parquet_errors():
            self._file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
            metadata = self._file.metadata.metadata or {}
            if metadata.get(_FORMAT_KEY) != b"%d" % RECORDS_FORMAT or self._file.schema_arrow != schema:
                raise ValueError(f"its format is not {RECORDS_FORMAT}")
            self.keys = np.frombuffer(base64.b64decode(metadata.get(_INDEX_KEY, b"")), "<u4")
            if len(self.keys) != self._file.metadata.num_rows:
                raise ValueError("its index does not match its rows")

    def find_row_groups(self, keys: np.ndarray | None = None) -> list[int]:
        """Return the row groups that may hold a request id with one of `keys`. Default: all."""
        metadata = self._file.metadata
        if keys is None:
            return list(range(metadata.num_row_groups))
        if not len(row_indices := np.flatnonzero(np.isin(self.keys, keys))):
            return []
        ends = np.cumsum([metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)])
        return np.unique(np.searchsorted(ends, row_indices, side="right")).tolist()

    def read_row_group(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        with _translate_parquet_errors():
            return self._file.read_row_group(index, columns, use_threads=False)


@contextmanager
def _translate_parquet_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError, MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:  # Errors of the store are `ServiceError`s.
        raise UnreadablePartError from error
