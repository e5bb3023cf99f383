"""Job results, stored under the id of their data set.

A result that also derives from a reference data set has an empty file `links/REFERENCE.DATASET.JOB`, by which
the deletion of the reference finds it.
"""

import hashlib
import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from whyserve_server.errors import Unavailable
from whyserve_server.store.files import FALLBACK_SUFFIX, TEMPORARY_SUFFIX, FileStore

log = logging.getLogger(__name__)

_MESSAGE, _MANIFEST = "result.pb", "manifest.json"
_DIRECTORY = f"results/[0-9a-f]{{32}}/[0-9a-f]{{24}}({re.escape(FALLBACK_SUFFIX)})?"
# What a job writes before its manifest. Attachments are named by their hashes.
_UNFINISHED = rf"(result\.pb|[0-9a-f]{{64}})({TEMPORARY_SUFFIX})?|manifest\.json{TEMPORARY_SUFFIX}"
RESULT_FILE = f"{_DIRECTORY}/({_UNFINISHED})"
_LINK = r"[0-9a-f]{32}\.[0-9a-f]{32}\.[0-9a-f]{24}"
_BLOCK_BYTES = 1 << 20  # A block is sent as one message, so it stays well below gRPC's default of 4 MiB.


@dataclass(frozen=True)
class StoredResult:
    """`message` is what the job returned, serialized. `attachments` names the files that it added."""

    message: bytes
    attachments: tuple[str, ...]
    files: FileStore
    directory: str

    def read_attachment(self, name: str) -> Iterator[bytes]:
        with self.files.open_file(f"{self.directory}/{name}") as file:
            while block := file.read(_BLOCK_BYTES):
                yield block


@dataclass(frozen=True)
class ListedResult:
    """`created_at` is a Unix time in seconds."""

    dataset_id: str
    job_id: str
    created_at: float
    has_attachments: bool


class ResultStore:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    def read_result(self, dataset_id: str, job_id: str) -> StoredResult | None:
        """Return None unless every file exists and has the hash in the manifest."""
        return next(filter(None, map(self._read_directory, _list_directories(dataset_id, job_id))), None)

    def list_results(self) -> list[ListedResult]:
        """Return the results, newest first. Only manifests are read, so `read_result` may still fail."""
        results = {}
        for path in self._files.list_sizes("results"):
            directory, _, name = path.rpartition("/")
            if name != _MANIFEST or not re.fullmatch(_DIRECTORY, directory):
                continue
            match self._files.read_manifest(path):
                case {"sha256": dict(hashes), "created_at": float(created_at) | int(created_at)}:
                    _, dataset_id, job_id = directory.removesuffix(FALLBACK_SUFFIX).split("/")
                    results[dataset_id, job_id] = ListedResult(
                        dataset_id, job_id, created_at, len(hashes) > 1
                    )
        return sorted(results.values(), key=lambda result: -result.created_at)

    def _read_directory(self, directory: str) -> StoredResult | None:
        if (hashes := self._read_hashes(directory)) is None:
            return None
        try:
            message = self._files.read_file(f"{directory}/{_MESSAGE}")
            if hashlib.sha256(message).hexdigest() != hashes.pop(_MESSAGE):
                return None
            result = StoredResult(message, tuple(hashes), self._files, directory)
            for name, expected in hashes.items():
                digest = hashlib.sha256()
                for block in result.read_attachment(name):
                    digest.update(block)
                if digest.hexdigest() != expected:
                    return None
        except FileNotFoundError:
            return None
        return result

    def write_result(
        self, dataset_id: str, job_id: str, message: bytes, attachments: Mapping[str, Path]
    ) -> None:
        directory = self._find_free_directory(dataset_id, job_id)
        self._files.write_file(f"{directory}/{_MESSAGE}", message)
        hashes = {_MESSAGE: hashlib.sha256(message).hexdigest()}
        for name, path in attachments.items():
            digest = hashlib.sha256()
            with path.open("rb") as source, self._files.create_file(f"{directory}/{name}") as copy:
                while block := source.read(_BLOCK_BYTES):
                    digest.update(block)
                    copy.write(block)
            hashes[name] = digest.hexdigest()
        self._files.write_manifest(f"{directory}/{_MANIFEST}", {"sha256": hashes, "created_at": time.time()})

    def link_reference(self, reference_id: str, dataset_id: str, job_id: str) -> None:
        """Make `delete_all(reference_id)` delete this result too. Call it before `write_result`."""
        self._files.write_file(f"links/{reference_id}.{dataset_id}.{job_id}", b"")

    def delete_all(self, dataset_id: str) -> None:
        """Delete the readable results that derive from a data set. Unreadable ones are logged and left."""
        for link in self._files.list_sizes("links", _LINK):
            reference_id, owner_id, job_id = link.removeprefix("links/").split(".")
            if dataset_id in (reference_id, owner_id):
                for directory in _list_directories(owner_id, job_id):
                    names = self._group_sizes(directory)[directory]
                    self._delete_files(directory, self._list_result_files(directory, names))
                self._files.delete_file(link)
        for directory, sizes in self._group_sizes(f"results/{dataset_id}").items():
            self._delete_files(directory, self._list_result_files(directory, sizes))
        if unreadable := self._files.list_sizes(f"results/{dataset_id}"):
            log.warning(
                "stored results cannot be read, and are kept", extra={"fields": {"files": [*unreadable]}}
            )

    def evict_oldest(self, max_bytes: int) -> None:
        """Delete the oldest results until the rest fit `max_bytes`. Keep the newest and unreadable ones."""
        sizes_by_directory = {
            name: sizes
            for name, sizes in self._group_sizes("results").items()
            if re.fullmatch(_DIRECTORY, name)
        }
        if sum(sum(sizes.values()) for sizes in sizes_by_directory.values()) <= max_bytes:
            return
        result_files = {
            directory: names
            for directory in sizes_by_directory
            if (names := self._list_result_files(directory, sizes_by_directory[directory]))
        }
        size = {
            directory: sum(sizes_by_directory[directory][name] for name in result_files[directory])
            for directory in result_files
        }
        excess = sum(size.values()) - max_bytes
        for directory in sorted(
            result_files,
            key=lambda directory: self._files.get_modified_time(f"{directory}/{result_files[directory][0]}"),
        )[:-1]:
            if excess > 0:
                self._delete_files(directory, result_files[directory])
                excess -= size[directory]

    def _read_hashes(self, directory: str) -> dict[str, str] | None:
        hashes = (self._files.read_manifest(f"{directory}/{_MANIFEST}") or {}).get("sha256")
        return hashes if isinstance(hashes, dict) and _MESSAGE in hashes else None

    def _group_sizes(self, prefix: str) -> dict[str, dict[str, int]]:
        """Return {result directory: {file name: size in bytes}} for the files under `prefix`."""
        sizes_by_directory: dict[str, dict[str, int]] = defaultdict(dict)
        for path, size in self._files.list_sizes(prefix).items():
            if match := re.fullmatch("(results/[^/]+/[^/]+)/(.+)", path):
                sizes_by_directory[match[1]][match[2]] = size
        return sizes_by_directory

    def _list_result_files(self, directory: str, names: Collection[str]) -> list[str]:
        """Return the `names` that belong to a complete or partial result of this format, manifest last."""
        unfinished = [name for name in names if re.fullmatch(_UNFINISHED, name)]
        if _MANIFEST in names and (hashes := self._read_hashes(directory)):
            return [*(name for name in names if name in hashes or name in unfinished), _MANIFEST]
        return unfinished if len(unfinished) == len(names) else []

    def _find_free_directory(self, dataset_id: str, job_id: str) -> str:
        for directory in _list_directories(dataset_id, job_id):
            names = self._group_sizes(directory)[directory]
            if not names or self._list_result_files(directory, names):
                return directory
        raise Unavailable("UNREADABLE_STORE", f"`{directory}` in the store cannot be read. Move it away.")

    def _delete_files(self, directory: str, names: list[str]) -> None:
        for name in names:
            self._files.delete_file(f"{directory}/{name}")
        self._files.remove_if_empty(directory)
        self._files.remove_if_empty(directory.rpartition("/")[0])


def _list_directories(dataset_id: str, job_id: str) -> list[str]:
    return [f"results/{dataset_id}/{job_id}{suffix}" for suffix in ("", FALLBACK_SUFFIX)]
