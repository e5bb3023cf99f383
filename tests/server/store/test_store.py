import os
import uuid

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyserve.images import from_arrays
from whyserve.v1.dataset_pb2 import DatasetHeader, ImageChunk
from whyserve_server.errors import Exhausted, InvalidInput, NotFound
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore
from whyserve_server.store.upload import Upload
from whyserve_server.usecases.data.labels import map_labels

X = np.random.default_rng(0).integers(0, 256, (12, 3, 4), np.uint8)
Y = np.arange(12) % 3
LAYOUT = {"shape": [3, 4], "type": "PIXEL_TYPE_UINT8"}


@pytest.fixture(params=["directory", "object store"])
def files(request, tmp_path):
    return FileStore(str(tmp_path) if request.param == "directory" else f"memory://{uuid.uuid4()}")


def add_chunks(files, header, chunks, max_bytes=10_000, quota_bytes=10_000):
    return DatasetStore(files).add_dataset(
        Upload(header, 100, 100), chunks, max_bytes=max_bytes, quota_bytes=quota_bytes
    )


def add_arrays(files, *arrays, **limits):
    header, *rest = from_arrays(*arrays).iter_requests()
    return add_chunks(files, header.header, [request.chunk for request in rest], **limits)


@settings(max_examples=25)
@given(cuts=st.sets(st.integers(1, 11)), rows=st.integers(1, 13))
def test_any_chunking_gives_the_clients_id_and_the_same_images(cuts, rows):
    files, data = FileStore(f"memory://{uuid.uuid4()}"), from_arrays(X, Y)
    pieces = zip(np.split(X, sorted(cuts)), np.split(Y, sorted(cuts)), strict=True)
    info = add_chunks(
        files, data.build_header(), [ImageChunk(pixels=x.tobytes(), labels=y.tolist()) for x, y in pieces]
    )
    stored = DatasetStore(files).get_dataset(data.compute_id())
    assert stored.info == info
    assert np.array_equal(np.concatenate(list(stored.iter_batches(rows))), X) and np.array_equal(
        stored.labels, Y
    )


def test_equal_uploads_are_stored_once_and_deleted_whole(files):
    info = add_arrays(files, X, Y)
    used = DatasetStore(files).count_used_bytes()
    assert add_arrays(files, X, Y) == info and DatasetStore(files).count_used_bytes() == used
    ResultStore(files).write_result(info.id, "job", b"rules", {})
    DatasetStore(files).delete_dataset(info.id)
    assert not files.list_sizes("")


@pytest.mark.parametrize(
    ("header", "chunk", "message"),
    [
        ({"image_count": 0}, {}, "starts with a header"),
        ({"holdout_count": 12}, {}, "holdout_count"),
        ({"image_count": 13}, {}, "is 13, but got only 12 rows"),
        ({"image_count": 11}, {}, "is 11, but got at least 12 rows"),
        ({"layout": LAYOUT | {"shape": [11, 11]}}, {}, "over 100 pixels"),
        ({"layout": LAYOUT | {"shape": [-3, -4]}}, {}, "above 0"),
        ({}, {"pixels": b"12345"}, "5 bytes is not a multiple"),
        ({}, {"labels": [1]}, "12 images and 1 labels"),
        ({"class_names": ["a"]}, {"labels": [1] * 12}, r"\(1 entries\).* got 1 to 1"),
        ({"layout": None}, {"pixels": b"", "files": [{"name": "a.png", "content": b"no"}]}, "a.png"),
    ],
)
def test_a_wrong_upload_names_its_cause_and_leaves_nothing(files, header, chunk, message):
    with pytest.raises(InvalidInput, match=message):
        add_chunks(
            files,
            DatasetHeader(**{"image_count": 12, "layout": LAYOUT} | header),
            [ImageChunk(**{"pixels": X.tobytes()} | chunk)],
        )
    assert not files.list_sizes("")


def test_the_size_limit_and_the_quota_refuse_before_any_image_is_read(files):
    add_arrays(files, X)
    header, never = from_arrays(X ^ 1).build_header(), iter(pytest.fail, None)
    with pytest.raises(InvalidInput, match="at most 100 bytes"):
        add_chunks(files, header, never, max_bytes=100)
    with pytest.raises(Exhausted, match="quota"):
        add_chunks(files, header, never, quota_bytes=300)
    assert len(DatasetStore(files).list_datasets()) == 1


def test_a_damaged_data_set_is_withdrawn_and_can_be_uploaded_again(files):
    store = DatasetStore(files)
    stored = store.get_dataset(add_arrays(files, X).id)
    files.write_file(f"{stored.manifest['blob']}.images", (X ^ 1).tobytes())
    with pytest.raises(NotFound, match="Upload it again"):
        list(stored.iter_batches(5))
    assert not store.list_datasets()
    assert np.array_equal(next(store.get_dataset(add_arrays(files, X).id).iter_batches(12)), X)


def test_what_a_killed_upload_left_is_deleted_in_time(tmp_path):
    files = FileStore(str(tmp_path))
    add_arrays(files, X)
    used = DatasetStore(files).count_used_bytes()
    files.write_file(f"blobs/{'a' * 32}.images.part", b"12345")
    files.write_file("blobs/not-ours", b"12345")
    assert DatasetStore(files).count_used_bytes() == used + 5
    for path in (tmp_path / "blobs").iterdir():
        os.utime(path, (0, 0))
    assert DatasetStore(files).count_used_bytes() == used
    assert files.read_file("blobs/not-ours")


def test_a_result_counts_only_when_all_its_files_are_whole(files, tmp_path):
    results = ResultStore(files)
    (model := tmp_path / "model").write_bytes(b"weights")
    results.write_result("data", "job", b"rules", {"model": model})
    stored = results.read_result("data", "job")
    assert (stored.message, b"".join(stored.read_attachment("model"))) == (b"rules", b"weights")
    files.write_file("results/data/job/model", b"weighty")
    assert results.read_result("data", "job") is None


def test_the_oldest_results_go_first_and_other_files_stay(tmp_path):
    files, data = FileStore(str(tmp_path)), "d" * 32
    results = ResultStore(files)
    files.write_file("results/thesis/chapter/1.txt", bytes(9000))
    for age, job in enumerate("bca"):
        results.write_result(data, job * 24, bytes(1000), {})
        for path in (tmp_path / "results" / data / (job * 24)).iterdir():
            os.utime(path, (age, age))
    results.evict_oldest(2500)
    assert [job for job in "abc" if results.read_result(data, job * 24)] == ["a", "c"]
    assert files.read_file("results/thesis/chapter/1.txt")


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([0, 5, 8], ["0", "1", "5", "8"], [0, 2, 3]),
        ([0, 1, 2], ["1", "2", "3"], [0, 1, 2]),
        (["t-shirt_top", "BAG", "Bag"], ["Bag", "T-shirt/top"], [1, 0, 0]),
        (["10", "02", "1"], [str(number) for number in range(11)], [10, 2, 1]),
    ],
)
def test_labels_are_matched_to_the_models_classes(files, labels, classes, expected):
    stored = DatasetStore(files).get_dataset(add_arrays(files, X[:3], labels).id)
    assert map_labels(stored, classes).tolist() == expected
