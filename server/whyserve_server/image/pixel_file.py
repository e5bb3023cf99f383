"""A stored data set, decoded to one model's input size."""

import math
import tempfile
from collections.abc import Callable

import numpy as np

from whyserve.v1 import dataset_pb2
from whyserve_server.errors import InvalidInput
from whyserve_server.store.datasets import StoredDataset

_VALUES_PER_BATCH = 1 << 20  # A few megabytes.


class PixelFile:
    """[images, height, width, channels] in an unlinked temporary file, so that memory use is constant.

    Index it with an array of row indices or a slice. `handling` counts the preprocessing applied to files.
    """

    def __init__(
        self,
        dataset: StoredDataset,
        shape: tuple[int, ...],
        to_pixels: Callable[..., np.ndarray],
        progress: Callable[[str, int, int], None],
    ) -> None:
        self.shape = (len(dataset), *shape)
        self.dtype = dataset.dtype if dataset.shape else np.dtype(np.float32)
        self.handling = dataset_pb2.ImageHandling()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        done, size = 0, max(1, _VALUES_PER_BATCH // math.prod(shape)) if dataset.shape else 1
        for raw in dataset.iter_batches(size):
            try:
                self._file.write(np.ascontiguousarray(to_pixels(raw, self.handling)).data)
            except InvalidInput as error:
                raise InvalidInput(
                    error.reason, f"`{dataset.get_image_name(done)}`: {error.message}"
                ) from error
            progress("Reading the images", done := done + len(raw), len(dataset))
        self._file.flush()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        # Mapped on each read, since a persistent map would keep every page it touched resident.
        mapped = np.asarray(np.memmap(self._file, self.dtype, "r", shape=self.shape))
        return mapped[rows].copy() if isinstance(rows, slice) else mapped.take(rows, axis=0)

    def __del__(self) -> None:
        self._file.close()
