"""Tombstones, which keep deleted requests out of the parts that other processes are about to write."""

import logging
import uuid
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from whyserve_server.store.files import FileStore
from whyserve_server.store.records.parquet import compute_keys, get_times, hash_request_id

log = logging.getLogger(__name__)

TOMBSTONE_PATTERN = r"[0-9]{1,18}-[0-9a-f]{32}\.json"


class Tombstones:
    """A snapshot. `times` maps a request id's digest to the time up to which its rows are deleted."""

    def __init__(self, files: Mapping[str, list[bytes]]) -> None:
        self.files = files
        self.times = {
            digest: get_tombstone_time(name)
            for name in sorted(files, key=get_tombstone_time)
            for digest in files[name]
        }
        self.keys = compute_keys(self.times)

    def find_deleted_rows(self, table: pa.Table) -> np.ndarray:
        """Return a mask over the rows of `table`."""
        if not self.times:
            return np.zeros(len(table), bool)
        digests = map(hash_request_id, table["request_id"].to_pylist())
        return get_times(table) <= np.array([self.times.get(digest, -1) for digest in digests], np.int64)

    def filter_table(self, table: pa.Table) -> pa.Table:
        is_deleted = self.find_deleted_rows(table)
        return table.filter(~is_deleted) if is_deleted.any() else table


class TombstoneDirectory:
    """The tombstones of one model. Thread-safe."""

    def __init__(self, files: FileStore, directory: str) -> None:
        self._files, self._directory = files, directory
        self._snapshot = Tombstones({})

    def write_tombstone(self, request_ids: Iterable[str], time: int) -> None:
        digests = [hash_request_id(request_id).hex() for request_id in request_ids]
        self._files.write_manifest(f"{self._directory}/{time}-{uuid.uuid4().hex}.json", {"digests": digests})

    def load_tombstones(self) -> Tombstones:
        """List the directory. The files are immutable, so only new ones are read."""
        names = self._files.list_sizes(self._directory, TOMBSTONE_PATTERN).keys()
        snapshot = self._snapshot
        if names == snapshot.files.keys():
            return snapshot
        files = {name: snapshot.files.get(name) or self._read_digests(name) for name in names}
        self._snapshot = snapshot = Tombstones(files)
        return snapshot

    def _read_digests(self, name: str) -> list[bytes]:
        """Return [] for an unreadable file."""
        try:
            manifest = self._files.read_manifest(name) or {}
            return [bytes.fromhex(digest)[:16].ljust(16) for digest in manifest["digests"]]
        except KeyError, TypeError, ValueError:
            log.warning("a tombstone cannot be read, and is kept", extra={"fields": {"file": name}})
            return []


def get_tombstone_time(name: str) -> int:
    return int(name.rpartition("/")[2].partition("-")[0])
