"""A store of format 1, laid out by hand as docs/datasets-and-jobs.md says. Every release must open it."""

import hashlib
import json

import numpy as np
from blake3 import blake3

from whyserve.images import from_arrays
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore

ID, JOB, BLOB = "b1a0f736cef526f2bda48b9690fe790a", "0" * 24, f"blobs/{'1' * 32}"
IMAGES, LABELS = np.arange(12, dtype=np.uint8).reshape(3, 2, 2), np.array([1, 0, -1], "<i4")


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_a_data_set_and_its_result_open_whole(tmp_path):
    index = LABELS.tobytes() + b'{"file_names": [], "file_sizes": []}'
    layout = {"shape": [2, 2], "type": "PIXEL_TYPE_UINT8"}
    dataset = {
        "dataset": {"id": ID, "name": "three", "image_count": "3", "labelled_count": "2", "layout": layout},
        "blob": BLOB,
        "images_blake3": blake3(IMAGES.tobytes()).hexdigest(),
        "index_sha256": compute_sha256(index),
        "value_range": [0.0, 11.0],
    }
    results = {"result.pb": b"message", "model/saved_model.pb": b"graph"}
    result = {
        "sha256": {name: compute_sha256(content) for name, content in results.items()},
        "created_at": 1.0,
    }
    for name, content in {
        f"{BLOB}.images": IMAGES.tobytes(),
        f"{BLOB}.index": index,
        f"datasets/{ID}.json": json.dumps({"format": 1, **dataset}).encode(),
        f"results/{ID}/{JOB}/manifest.json": json.dumps({"format": 1, **result}).encode(),
        **{f"results/{ID}/{JOB}/{name}": content for name, content in results.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)

    files = FileStore(str(tmp_path))
    stored = DatasetStore(files).get_dataset(from_arrays(IMAGES, LABELS).compute_id())
    assert np.array_equal(np.concatenate(list(stored.iter_batches(2))), IMAGES)
    assert np.array_equal(stored.labels, LABELS)
    stored_result = ResultStore(files).read_result(ID, JOB)
    assert (stored_result.message, *stored_result.read_attachment("model/saved_model.pb")) == (
        b"message",
        b"graph",
    )
