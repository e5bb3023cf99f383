"""An image data set on the client, uploaded in chunks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from blake3 import blake3

from whyserve.errors import InvalidArgument
from whyserve.images.identity import DTYPES, compute_dataset_id
from whyserve.v1 import dataset_pb2

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class ImageData:
    """Holds either `arrays` (the training split, then any hold-out) or `files` by name.

    `labels` is int32 [N], with -1 for a missing label. The last `holdout_count` images are the hold-out.
    `skipped` describes each input that was not used.
    """

    name: str
    labels: np.ndarray
    arrays: tuple[np.ndarray, ...] = ()
    files: dict[str, Path] = field(default_factory=dict)
    holdout_count: int = 0
    class_names: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    def build_header(self) -> dataset_pb2.DatasetHeader:
        return dataset_pb2.DatasetHeader(
            name=escape_file_name(self.name)[:200],
            image_count=len(self.labels),
            holdout_count=self.holdout_count,
            class_names=self.class_names,
            layout=get_layout(self.arrays[0][0]) if self.arrays else None,
        )

    def count_bytes(self) -> int:
        if self.arrays:
            return len(self.labels) * self._count_image_bytes()
        return sum(path.stat().st_size for path in self.files.values())

    def compute_id(self) -> str:
        """Compute the id under which a server stores this data set."""
        digest, sizes = blake3(), []
        for block in self._iter_blocks():
            digest.update(block.data.cast("B"))
        for path in self.files.values():
            digest.update(content := path.read_bytes())
            sizes.append(len(content))
        return compute_dataset_id(
            self.build_header(), digest.hexdigest(), self.labels, list(self.files), sizes
        )

    def iter_requests(self) -> Iterator[dataset_pb2.UploadDatasetRequest]:
        yield dataset_pb2.UploadDatasetRequest(header=self.build_header())
        sent_count = 0
        for block in self._iter_blocks():
            request = dataset_pb2.UploadDatasetRequest()
            request.chunk.pixels = block.tobytes()
            request.chunk.labels.extend(self.labels[sent_count : sent_count + len(block)].tolist())
            sent_count += len(block)
            yield request
        request, size = dataset_pb2.UploadDatasetRequest(), 0
        for (name, path), label in zip(self.files.items(), self.labels, strict=False):
            size += len(request.chunk.files.add(name=name, content=path.read_bytes()).content)
            request.chunk.labels.append(label)
            if size >= CHUNK_BYTES:
                yield request
                request, size = dataset_pb2.UploadDatasetRequest(), 0
        if request.chunk.files:
            yield request

    def _count_image_bytes(self) -> int:
        layout = get_layout(self.arrays[0][0])
        return math.prod(layout.shape) * DTYPES[layout.type].itemsize

    def _iter_blocks(self) -> Iterator[np.ndarray]:
        for array in self.arrays:
            rows = max(1, CHUNK_BYTES // self._count_image_bytes())
            for start in range(0, len(array), rows):
                yield to_pixels(array[start : start + rows])


def get_layout(image: np.ndarray) -> dataset_pb2.ArrayLayout:
    pixel_type = dataset_pb2.PIXEL_TYPE_FLOAT32 if image.dtype.kind == "f" else dataset_pb2.PIXEL_TYPE_UINT8
    return dataset_pb2.ArrayLayout(shape=image.shape, type=pixel_type)


def check_pixels(array: np.ndarray, name: str) -> None:
    if array.dtype.kind not in "buif":
        raise InvalidArgument(f"{name} holds {array.dtype} values, not pixels.", "BAD_DATA")
    if array.dtype.kind in "ui" and array.dtype != np.uint8 and (array.min() < 0 or array.max() > 255):
        raise InvalidArgument(
            f"{name} holds integers from {array.min()} to {array.max()}. Expected 8-bit pixels (0 to 255), "
            "or floats as the model takes them.",
            "BAD_DATA",
        )


def to_pixels(array: np.ndarray) -> np.ndarray:
    """Convert an array that passed `check_pixels` to contiguous uint8 or float32, of the same shape."""
    if array.dtype.kind == "b":
        array = array * np.uint8(255)
    return np.ascontiguousarray(array, "<f4" if array.dtype.kind == "f" else np.uint8)


def escape_file_name(file_name: str) -> str:
    """Escape undecodable bytes: file names need not be valid Unicode, but protobuf strings must."""
    return file_name.encode(errors="backslashreplace").decode()
