"""The content address of a data set, which the client and the server compute identically."""

import hashlib
import json

import numpy as np

from whyserve.v1 import dataset_pb2

DTYPES: dict[int, np.dtype] = {
    dataset_pb2.PIXEL_TYPE_UINT8: np.dtype("u1"),
    dataset_pb2.PIXEL_TYPE_FLOAT32: np.dtype("<f4"),
}


def compute_dataset_id(
    header: dataset_pb2.DatasetHeader,
    content_blake3: str,
    labels: np.ndarray,
    file_names: list[str],
    file_sizes: list[int],
) -> str:
    """Return the data set's id, as 32 hexadecimal digits.

    Args:
        header: The upload's header. Its `name` does not affect the id.
        content_blake3: The hash of all rows' bytes in order, which is independent of chunk boundaries.
        labels: Integers, [N].
        file_names: The name of each image file; empty for arrays and texts.
        file_sizes: The bytes of each file or text; empty for arrays.
    """
    layout = [list(header.layout.shape), header.layout.type]
    metadata = [
        content_blake3,
        header.holdout_count,
        list(header.class_names),
        layout,
        file_names,
        file_sizes,
    ]
    metadata += ["texts"] * header.holds_texts
    return hashlib.sha256(json.dumps(metadata).encode() + labels.astype("<i4").tobytes()).hexdigest()[:32]
