"""Content-addressed storage of uploaded images and texts."""

import hashlib
import json
import math
import re
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from blake3 import blake3
from google.protobuf import json_format

from whyserve.images.identity import DTYPES, compute_dataset_id
from whyserve.v1 import dataset_pb2
from whyserve_server.errors import Exhausted, InvalidInput, NotFound, ServiceError, Unavailable
from whyserve_server.store.files import (
    FALLBACK_SUFFIX,
    FORMAT,
    TEMPORARY_SUFFIX,
    TEXTS_FORMAT,
    TRAFFIC_FORMAT,
    FileStore,
)
from whyserve_server.store.garbage_collection import BLOB, BLOB_DIRECTORIES, collect_garbage, list_blob_sizes
from whyserve_server.store.results import ResultStore
from whyserve_server.store.traffic import TRAFFIC_ID_PREFIX, TrafficSource
from whyserve_server.store.upload import Upload

# Arrays as they were sent, or the bytes of image files or texts.
RawImages = np.ndarray | list[bytes]

_ID = "[0-9a-f]{32}"
# A manifest being written, or a hidden file such as .DS_Store.
_IGNORED_FILE = rf"datasets/(\..*|{_ID}.*\.json{TEMPORARY_SUFFIX})"
_CONTENT_SUFFIXES = {"blobs": ".images", "texts": ".utf8", "traffic": ".rows"}
_MAX_PENDING_CHUNKS = 2  # Enough to keep the writer busy. More would only hold memory.
_MAX_BATCH_BYTES = 64 << 20  # Bounds the memory of a batch of large photos.


@dataclass(frozen=True)
class StoredDataset:
    """Holds only the manifest. Labels and images are read on demand, and verified by hash."""

    info: dataset_pb2.Dataset
    manifest: dict[str, Any]
    files: FileStore
    manifest_name: str

    def __len__(self) -> int:
        return self.info.image_count

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of one image, or None for image files and texts."""
        return tuple(self.info.layout.shape) or None

    @property
    def dtype(self) -> np.dtype:
        return DTYPES.get(self.info.layout.type, np.dtype(np.uint8))

    @property
    def labels(self) -> np.ndarray:
        """As uploaded: indices into `info.class_names` if there are any, and -1 for unknown."""
        return self._index["labels"]

    @property
    def times(self) -> np.ndarray | None:
        """For traffic, the ascending Unix time of each row in seconds. Otherwise None."""
        return np.array(self._index["times"]) if self.info.HasField("traffic") else None

    @property
    def request_ids(self) -> list[str]:
        """For traffic, the request id of each row. Otherwise empty."""
        return self._index.get("request_ids", [])

    def get_image_name(self, row: int) -> str:
        return f"#{row}" if self.shape else self._index["file_names"][row]

    def read_texts(self) -> list[str]:
        return [bytes(text).decode() for batch in self.iter_batches(len(self)) for text in batch]

    def iter_batches(self, batch_size: int) -> Iterator[RawImages]:
        """Yield all rows in order, at most `batch_size` at a time.

        A batch is an array of shape (N, *self.shape) or, if `shape` is None, a list of N byte strings.
        """
        digest, offsets, start = blake3(), self._offsets, 0
        try:
            with self.files.open_file(_get_content_name(self.manifest["blob"])) as file:
                while start < len(self):
                    max_end = int(np.searchsorted(offsets, offsets[start] + _MAX_BATCH_BYTES))
                    end = min(start + batch_size, max_end, len(self))
                    content = file.read(int(offsets[end] - offsets[start]))
                    if len(content) != offsets[end] - offsets[start]:
                        raise self._mark_damaged()
                    digest.update(content)
                    if end == len(self) and digest.hexdigest() != self.manifest["images_blake3"]:
                        raise self._mark_damaged()
                    yield self._split_rows(content, offsets[start : end + 1] - offsets[start])
                    start = end
        except FileNotFoundError as error:
            raise self._mark_damaged() from error

    def delete(self) -> None:
        # Results first: if this is interrupted, the data set is still listed and can be deleted again.
        ResultStore(self.files).delete_all(self.info.id)
        self.files.delete_file(self.manifest_name)
        _delete_blob(self.files, self.manifest["blob"])

    def _split_rows(self, content: bytes, offsets: np.ndarray) -> RawImages:
        if self.shape:
            return np.frombuffer(content, self.dtype).reshape(-1, *self.shape)
        return [content[start:end] for start, end in pairwise(offsets)]

    @cached_property
    def _offsets(self) -> np.ndarray:
        if self.shape:
            return np.arange(len(self) + 1) * (math.prod(self.shape) * self.dtype.itemsize)
        return np.cumsum([0, *self._index["file_sizes"]])

    @cached_property
    def _index(self) -> dict[str, Any]:
        try:
            content = self.files.read_file(f"{self.manifest['blob']}.index")
        except FileNotFoundError as error:
            raise self._mark_damaged() from error
        if hashlib.sha256(content).hexdigest() != self.manifest["index_sha256"]:
            raise self._mark_damaged()
        labels = np.frombuffer(content, "<i4", len(self)).copy()
        return {"labels": labels, **json.loads(content[labels.nbytes :])}

    def _mark_damaged(self) -> NotFound:
        """Unlist the data set, so that its next upload is not skipped, and return the error to raise.

        Its files stay until that upload: they may be the only copy, and the failure may be transient.
        """
        with suppress(ServiceError):
            if self.files.read_manifest(self.manifest_name, tuple(BLOB_DIRECTORIES)) == self.manifest:
                self.files.write_file(_get_damage_marker(self.manifest["blob"]), b"")
        return NotFound(
            "DAMAGED_DATASET", f"The stored copy of data set {self.info.id} is damaged. Upload it again."
        )


class DatasetStore:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    def find_dataset(self, id: str) -> StoredDataset | None:
        return next(
            (dataset for dataset in map(self._read_dataset, _list_manifest_names(id)) if dataset is not None),
            None,
        )

    def has_dataset(self, id: str) -> bool:
        """Return whether a manifest exists, even an unreadable one."""
        return any(map(self._files.has_file, _list_manifest_names(id)))

    def get_dataset(self, id: str) -> StoredDataset:
        if (dataset := self.find_dataset(id)) is not None:
            return dataset
        if self.has_dataset(id):
            raise NotFound(
                "UNREADABLE_DATASET",
                f"Data set {id} is stored, but its manifest is damaged or from a later release. "
                "It is kept as it is. To use the data with this release, upload it again.",
            )
        raise NotFound("UNKNOWN_DATASET", f"There is no data set `{id[:40]}`. Upload it first.")

    def list_datasets(self) -> list[StoredDataset]:
        """Return the data sets not marked as damaged, newest first."""
        markers = self._files.list_sizes("damaged")
        datasets = [
            dataset
            for dataset in self._read_all().values()
            if dataset and _get_damage_marker(dataset.manifest["blob"]) not in markers
        ]
        return sorted(datasets, key=lambda dataset: -dataset.info.created_at)

    def list_traffic_datasets(self) -> list[StoredDataset]:
        """Return the data sets that were made from records, even damaged ones."""
        return [
            dataset
            for dataset in self._read_traffic().values()
            if dataset and dataset.info.HasField("traffic")
        ]

    def list_unreadable_traffic(self) -> list[str]:
        return [name for name, dataset in self._read_traffic().items() if dataset is None]

    def count_used_bytes(self) -> int:
        """Collect garbage, and return the bytes in use, including active uploads and unreadable data sets."""
        datasets = self._read_all()
        in_use = {dataset.manifest["blob"] for dataset in datasets.values() if dataset}
        collect_garbage(self._files, in_use, [name for name, dataset in datasets.items() if dataset is None])
        return sum(list_blob_sizes(self._files).values())

    def delete_dataset(self, id: str) -> None:
        self.get_dataset(id).delete()

    def add_dataset(
        self,
        upload: Upload,
        chunks: Iterable[dataset_pb2.ImageChunk],
        *,
        max_bytes: int,
        quota_bytes: int,
        traffic: TrafficSource | None = None,
    ) -> dataset_pb2.Dataset:
        """Store `chunks`. The id is a content hash, so the blob has a random name, held in the manifest."""
        header = upload.header
        stored_format = TRAFFIC_FORMAT if traffic else TEXTS_FORMAT if header.holds_texts else FORMAT
        blob = f"{BLOB_DIRECTORIES[stored_format]}/{uuid.uuid4().hex}"
        # A damaged data set must not use up the quota that its replacement needs.
        available_bytes = quota_bytes - self.count_used_bytes() + self._count_damaged_bytes()
        _check_size(upload.image_bytes * header.image_count, max_bytes, available_bytes)
        try:
            size, images_blake3 = self._write_images(
                _get_content_name(blob), map(upload.accept_chunk, chunks), max_bytes, available_bytes
            )
            upload.check_complete()
            id = compute_dataset_id(
                header, images_blake3, upload.labels, upload.file_names, upload.file_sizes
            )
            id = traffic.compute_id(id, header.name) if traffic else id
            existing = self.find_dataset(id)
            if existing is not None and not self._files.has_file(
                _get_damage_marker(existing.manifest["blob"])
            ):
                _delete_blob(self._files, blob)
                return existing.info
            files: dict[str, Any] = {"file_names": upload.file_names, "file_sizes": upload.file_sizes}
            files |= {"request_ids": traffic.request_ids, "times": traffic.times} if traffic else {}
            index = upload.labels.astype("<i4").tobytes() + json.dumps(files).encode()
            self._files.write_file(f"{blob}.index", index)
            # Other uploads may have ended meanwhile.
            replaceable = self._count_damaged_bytes(existing.manifest["blob"]) if existing else 0
            _check_size(0, max_bytes, quota_bytes + replaceable - sum(list_blob_sizes(self._files).values()))
            info = _build_info(id, upload, size, traffic)
            manifest = {
                "format": stored_format,
                "dataset": json_format.MessageToDict(info, preserving_proto_field_name=True),
                "blob": blob,
                "images_blake3": images_blake3,
                "index_sha256": hashlib.sha256(index).hexdigest(),
                "value_range": [upload.min_value, upload.max_value] if upload.image_bytes else None,
            }
            self._files.write_manifest(
                existing.manifest_name if existing else self._find_free_name(id), manifest
            )
        except Unavailable:
            raise  # The manifest may be stored despite the error. If not, the blob is garbage-collected.
        except Exception:
            with suppress(Unavailable):
                _delete_blob(self._files, blob)
            raise
        if existing:
            _delete_blob(self._files, existing.manifest["blob"])
        return info

    def _read_dataset(self, name: str) -> StoredDataset | None:
        manifest = self._files.read_manifest(name, tuple(BLOB_DIRECTORIES))
        if manifest is None or not manifest.keys() >= {"dataset", "blob", "images_blake3", "index_sha256"}:
            return None
        try:
            info = json_format.ParseDict(manifest["dataset"], dataset_pb2.Dataset())
            blob_match = re.fullmatch(BLOB, manifest["blob"])
            is_valid = (
                blob_match
                and blob_match[1] == BLOB_DIRECTORIES[manifest["format"]]
                and name in _list_manifest_names(info.id)
            )
        except json_format.ParseError, TypeError:
            return None
        return StoredDataset(info, manifest, self._files, name) if is_valid and info.image_count > 0 else None

    def _read_all(self) -> dict[str, StoredDataset | None]:
        """Return the data sets by manifest name, with None for an unreadable one."""
        names = self._files.list_sizes("datasets")
        return {name: self._read_dataset(name) for name in names if not re.fullmatch(_IGNORED_FILE, name)}

    def _read_traffic(self) -> dict[str, StoredDataset | None]:
        names = self._files.list_sizes("datasets", rf"{TRAFFIC_ID_PREFIX}.*\.json")
        return {name: self._read_dataset(name) for name in names}

    def _find_free_name(self, id: str) -> str:
        for name in _list_manifest_names(id):
            # A readable manifest belongs to an identical upload that has just finished.
            if not self._files.has_file(name) or self._read_dataset(name):
                return name
        raise Unavailable("UNREADABLE_STORE", f"`{name}` in the store cannot be read. Move it away.")

    def _count_damaged_bytes(self, only_blob: str | None = None) -> int:
        markers = {_get_damage_marker(only_blob)} if only_blob else self._files.list_sizes("damaged")
        sizes = list_blob_sizes(self._files) if markers else {}
        return sum(
            size for name, size in sizes.items() if _get_damage_marker(name.partition(".")[0]) in markers
        )

    def _write_images(
        self, name: str, blocks: Iterable[bytes], max_bytes: int, available_bytes: int
    ) -> tuple[int, str]:
        digest, size = blake3(), 0
        pending_writes: deque[Future] = deque()
        # Writing takes as long as receiving, so it runs concurrently.
        with self._files.create_file(name) as file, ThreadPoolExecutor(1) as writer:

            def write_block(block: bytes) -> None:
                digest.update(block)
                file.write(block)

            for block in blocks:
                _check_size(size := size + len(block), max_bytes, available_bytes)
                pending_writes.append(writer.submit(write_block, block))
                if len(pending_writes) > _MAX_PENDING_CHUNKS:
                    pending_writes.popleft().result()
            for future in pending_writes:
                future.result()
        return size, digest.hexdigest()


def _get_content_name(blob: str) -> str:
    return blob + _CONTENT_SUFFIXES[blob.partition("/")[0]]


def _delete_blob(files: FileStore, blob: str) -> None:
    files.delete_file(_get_content_name(blob))
    files.delete_file(f"{blob}.index")
    files.delete_file(_get_damage_marker(blob))


def _get_damage_marker(blob: str) -> str:
    return f"damaged/{blob.partition('/')[2]}"


def _build_info(id: str, upload: Upload, size: int, traffic: TrafficSource | None) -> dataset_pb2.Dataset:
    header = upload.header
    return dataset_pb2.Dataset(
        id=id,
        name=header.name,
        image_count=header.image_count,
        holdout_count=header.holdout_count,
        labelled_count=int((upload.labels >= 0).sum()),
        class_names=header.class_names,
        layout=header.layout if upload.image_bytes else None,
        size_bytes=size,
        created_at=time.time(),
        holds_texts=header.holds_texts,
        traffic=traffic
        and dataset_pb2.TrafficOrigin(
            model_name=traffic.model, first_time=traffic.times[0], last_time=traffic.times[-1]
        ),
    )


def _check_size(size: int, max_bytes: int, available_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidInput(
            "UPLOAD_TOO_LARGE", f"An upload may have at most {max_bytes:,} bytes; got {size:,} or more."
        )
    if size > available_bytes:
        raise Exhausted(
            "QUOTA_EXCEEDED",
            f"The upload exceeds `data_quota_bytes` by at least {size - available_bytes:,} bytes. "
            "Delete a data set first.",
        )


def _list_manifest_names(id: str) -> list[str]:
    return [f"datasets/{id}{suffix}.json" for suffix in ("", FALLBACK_SUFFIX) if re.fullmatch(_ID, id)]
