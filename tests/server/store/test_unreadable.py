"""Damaged, foreign and later-format files in the store are never deleted or overwritten."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.server.store.test_store import X, Y, add_arrays
from whyserve.v1.dataset_pb2 import Dataset
from whyserve_server.errors import Exhausted, NotFound, Unavailable
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore


def edit_manifest(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_unknown_field(path):
    edit_manifest(dataset=json.loads(path.read_text()).get("dataset", {}) | {"owner": "x"}, sha256=7)(path)


CORRUPTIONS = {
    "a later format": edit_manifest(format=2),
    "a new field": add_unknown_field,
    "other types": edit_manifest(dataset=[1], blob=None, sha256=["a"]),
    "a blob elsewhere": edit_manifest(blob="../elsewhere", sha256={}),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "not text": lambda path: path.write_bytes(b"\xff\xfe\x00\x80"),
    "another name": lambda path: path.rename(path.with_suffix(".pb")),
    "a broken link": lambda path: (path.unlink(), path.symlink_to("gone")),
}
with_each_corruption = pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)


@pytest.fixture
def files(tmp_path):
    return FileStore(str(tmp_path))


def set_old_mtimes(directory):
    """Make every file old enough for garbage collection, and return the contents by path."""
    contents = {}
    for path in directory.rglob("*"):
        if path.is_file():
            os.utime(path, (0, 0))
            contents[path] = path.read_bytes()
    return contents


def are_unchanged(contents):
    return all(path.is_file() and path.read_bytes() == content for path, content in contents.items())


@with_each_corruption
def test_a_data_set_that_cannot_be_read_outlasts_every_call(files, tmp_path, corrupt):
    store, id = DatasetStore(files), add_arrays(files, X, Y).id
    used = store.count_used_bytes()
    corrupt(tmp_path / f"datasets/{id}.json")
    before = set_old_mtimes(tmp_path)

    other = add_arrays(files, X ^ 1)
    assert [dataset.info for dataset in store.list_datasets()] == [other]
    with pytest.raises(Exhausted, match="quota"):
        add_arrays(files, X ^ 2, quota_bytes=store.count_used_bytes() + 10)
    with pytest.raises(NotFound):
        store.delete_dataset(id)
    store.delete_dataset(other.id)
    assert store.count_used_bytes() == used

    assert add_arrays(files, X, Y).id == id
    assert np.array_equal(next(store.get_dataset(id).iter_batches(12)), X)
    store.delete_dataset(id)
    assert store.count_used_bytes() == used and are_unchanged(before)


def test_a_later_releases_data_set_is_named_as_such(files, tmp_path):
    id = add_arrays(files, X).id
    edit_manifest(format=2)(tmp_path / f"datasets/{id}.json")
    with pytest.raises(NotFound, match="later release"):
        DatasetStore(files).get_dataset(id)


@with_each_corruption
def test_a_result_that_cannot_be_read_outlasts_every_call(files, tmp_path, corrupt):
    results, id, job = ResultStore(files), add_arrays(files, X).id, "a" * 24
    results.write_result(id, job, b"theirs", {})
    corrupt(tmp_path / f"results/{id}/{job}/manifest.json")
    before = set_old_mtimes(tmp_path / "results")

    assert results.read_result(id, job) is None
    results.write_result(id, job, b"ours", {})
    assert results.read_result(id, job).message == b"ours"
    results.write_result(id, "b" * 24, b"newer", {})
    results.evict_oldest(1)
    DatasetStore(files).delete_dataset(id)
    assert set_old_mtimes(tmp_path / "results") == before


def test_foreign_files_stay_and_orphans_are_deleted(files, tmp_path):
    store, id = DatasetStore(files), add_arrays(files, X).id
    ResultStore(files).write_result(id, "a" * 24, b"rules", {})
    foreign_files = [f"blobs/{'a' * 32}.images{end}" for end in ("", ".v2")] + ["datasets/.DS_Store"]
    foreign_files += [f"results/{id}/notes.txt", f"results/{id}/{'a' * 24}/notes.txt"]
    for name in (*foreign_files, f"blobs/{'b' * 32}.images", f"results/{id}/{'b' * 24}/result.pb"):
        files.write_file(name, b"1")
    set_old_mtimes(tmp_path)
    store.count_used_bytes()
    store.delete_dataset(id)
    assert {str(path.relative_to(tmp_path)) for path in set_old_mtimes(tmp_path)} == set(foreign_files)


def test_images_that_are_restored_before_their_manifests_stay(files, tmp_path):
    add_arrays(files, X)
    shutil.rmtree(tmp_path / "datasets")
    before = set_old_mtimes(tmp_path)
    assert DatasetStore(files).count_used_bytes() and are_unchanged(before)


def test_an_unlistable_directory_is_not_treated_as_empty(files, tmp_path, monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(13, "Permission denied")

    add_arrays(files, X)
    monkeypatch.setattr(os, "scandir", raise_permission_error)
    with pytest.raises(Unavailable, match="Permission denied"):
        DatasetStore(files).list_datasets()


def test_a_damaged_data_set_is_kept_until_an_upload_repairs_it(files, tmp_path):
    store = DatasetStore(files)
    stored = store.get_dataset(add_arrays(files, X).id)
    used = store.count_used_bytes()
    ResultStore(files).write_result(stored.info.id, "a" * 24, b"rules", {})
    (tmp_path / f"{stored.manifest['blob']}.index").unlink()
    before = set_old_mtimes(tmp_path)
    with pytest.raises(NotFound, match="damaged"):
        stored.labels.sum()
    assert store.count_used_bytes() and not store.list_datasets() and are_unchanged(before)

    add_arrays(files, X, quota_bytes=used)
    assert len(store.list_datasets()[0].labels) == 12 and store.count_used_bytes() == used


def test_what_is_put_in_blobs_has_a_manifest_that_the_first_release_reads(files):
    """That release deletes any other blob, and a new field in `Dataset` is enough for that."""
    manifest = DatasetStore(files).get_dataset(add_arrays(files, X, Y).id).manifest
    assert manifest["format"] == 1
    later_fields = {"holds_texts", "traffic"}  # Data sets that have them are in other directories.
    assert later_fields.isdisjoint(manifest["dataset"])
    assert set(Dataset.DESCRIPTOR.fields_by_name) - later_fields == {
        *("id", "name", "image_count", "holdout_count", "labelled_count"),
        *("class_names", "layout", "size_bytes", "created_at"),
    }
    layout = Dataset.DESCRIPTOR.fields_by_name["layout"].message_type
    assert set(layout.fields_by_name) == {"shape", "type"}
