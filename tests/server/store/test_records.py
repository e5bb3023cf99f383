"""The record store. Each `RecordStore` on one directory stands for another process."""

import os
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.servers import PROJECT
from tests.support.tools import require_program
from whyserve_server.errors import Unavailable
from whyserve_server.store.files import FileStore
from whyserve_server.store.records import table as table_module
from whyserve_server.store.records.buffer import RecordBuffer
from whyserve_server.store.records.maintenance import RecordMaintainer
from whyserve_server.store.records.parts import create_part, parse_parts, plan_merges, select_active_parts
from whyserve_server.store.records.schema import Label, Record
from whyserve_server.store.records.store import RecordStore, RetentionPolicy

DAY = timedelta(days=1)


def make_record(request_id, age=timedelta(), **fields):
    defaults = {"time": datetime.now(UTC) - age, "model": "m", "version": 1, "text": f"text of {request_id}"}
    return Record(request_id, **(defaults | fields))


def open_store(directory):
    return RecordStore(FileStore(str(directory)))


def append_each(store, request_ids):
    for request_id in request_ids:
        store.append_records([make_record(request_id)])


def scan_ids(store):
    return sorted(record.request_id for record in store.scan_records("m"))


def list_files(directory, kind="predictions"):
    return sorted((directory / "records/v1" / kind).rglob("*.parquet"))


def read_stored_ids(directory, kind="predictions"):
    """What is in the files, without the store's filters."""
    tables = (pq.ParquetFile(path).read(["request_id"]) for path in list_files(directory, kind))
    return sorted(request_id for table in tables for request_id in table["request_id"].to_pylist())


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_before_call(monkeypatch, target, method, action):
    """Run `action` just before the next call of `method`."""
    original = getattr(target, method)

    def call_after_action(*arguments, **options):
        monkeypatch.setattr(target, method, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(target, method, call_after_action)


def raise_outage():
    raise Unavailable("STORE_UNAVAILABLE", "The store is down.")


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path)
    store.write_policy(RetentionPolicy(30, 1 << 30))
    return store


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(delta):
        time_ns, offset = table_module.time.time_ns, int(delta.total_seconds() * 1e9)
        clock = type("Clock", (), {"time_ns": staticmethod(lambda: time_ns() + offset)})
        monkeypatch.setattr(table_module, "time", clock)

    return advance


def test_every_field_round_trips(store):
    tensors = {"ids": np.array([[1, 2]]), "flag": np.array(True), "raw": np.array([b"\xff\0", b""], object)}
    record = make_record(
        "a",
        model="_模型/..",
        text_pair="第二",
        extra_inputs={"age": "3"},
        image=b"\0\1",
        image_shape=[1, 2],
        image_dtype="uint8",
        inputs=tensors,
        probabilities=[0.25, 0.75],
        explanation='{"words": []}',
    )
    store.append_records([record])
    (stored,) = store.find_records(record.model, "a")
    assert stored._replace(inputs={}) == record._replace(inputs={})
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(stored.inputs[name], tensor, strict=True)
    assert store.find_records("m", "a") == store.find_records(record.model, "b") == []
    assert next(store.scan_records(record.model, omit=["image"])).image is None


def test_lookup_returns_the_newest_calls_of_a_repeated_id_and_of_a_period(store):
    now = datetime.now(UTC)
    for days in (2, 0, 3, 1):
        store.append_records(make_record("a", time=now - days * DAY, row_index=row) for row in (1, 0))
    records = store.find_records("m", "a", limit=3)
    assert [(now - record.time, record.row_index) for record in records] == [
        (0 * DAY, 0),
        (0 * DAY, 1),
        (DAY, 0),
    ]
    period = {"start": now - 2 * DAY, "end": now - DAY}
    assert [record.time for record in store.find_records("m", **period)] == [now - 2 * DAY] * 2
    assert len(list(store.scan_records("m", **period))) == 2
    store.append_records(map(make_record, "cd"))
    assert store.count_records("m", ["a", "b"]) == {"a": 8}
    assert [record.request_id for record in store.scan_records("m", request_ids={"b", "d"})] == ["d"]


def test_the_latest_label_applies_but_not_to_a_later_call(store):
    store.append_records(make_record("a", DAY, row_index=row) for row in range(3))
    store.add_labels("m", [Label("a", "old"), Label("a", "first", 1), Label("a", "second", 1)])
    store.add_labels("m", [Label("a", "new", 2)])
    store.append_records([make_record("a", -DAY)])
    assert [record.label for record in store.scan_records("m")] == ["old", "second", "new", None]


def test_deletion_rewrites_files_and_reaches_another_buffer(store, tmp_path):
    store.append_records([make_record("a"), make_record("b")])
    store.add_labels("m", [Label("a", "x"), Label("b", "y")])
    buffer = RecordBuffer(open_store(tmp_path))
    buffer.add_records([buffered := make_record("a"), make_record("c")])
    assert open_store(tmp_path).delete_records("m", ["a"]) == ({"a": 1}, [])
    list(buffer.write_batches())
    assert (read_stored_ids(tmp_path), read_stored_ids(tmp_path, "labels")) == (["b", "c"], ["b"])
    assert store.has_deleted_records("m", [("a", buffered.time)])
    store.append_records([make_record("a", -timedelta(seconds=1))])
    assert scan_ids(store) == ["a", "b", "c"]


def test_a_deletion_during_a_merge_is_not_undone(store, tmp_path, monkeypatch):
    append_each(store, "abcdefgh")
    run_before_call(
        monkeypatch, store.files, "create_file", lambda: open_store(tmp_path).delete_records("m", "c")
    )
    RecordMaintainer(store).maintain_store()
    assert len(list_files(tmp_path)) == 1 and read_stored_ids(tmp_path) == list("abdefgh")


def test_concurrent_deletions_from_one_file_both_hold(store, tmp_path, monkeypatch):
    store.append_records(map(make_record, "abc"))
    other = open_store(tmp_path)

    def delete_before_the_rewrite():
        run_before_call(monkeypatch, store.files, "create_file", lambda: other.delete_records("m", "b"))

    run_before_call(
        monkeypatch, store.get_writable_tables("m").predictions, "rewrite_part", delete_before_the_rewrite
    )
    store.delete_records("m", "a")
    assert read_stored_ids(tmp_path) == ["c"]


def test_a_stale_copy_from_a_killed_process_is_hidden_and_purged(store, tmp_path, advance_clock):
    store.append_records(map(make_record, "ab"))
    content = (path := list_files(tmp_path)[0]).read_bytes()
    store.delete_records("m", "a")
    path.write_bytes(content)
    assert scan_ids(store) == ["b"]
    advance_clock(2 * DAY)
    RecordMaintainer(store).maintain_store()
    assert read_stored_ids(tmp_path) == ["b"] and not read_tree(tmp_path / "records/v1/tombstones")


def test_a_merge_that_was_killed_leaves_no_duplicate(store, tmp_path, monkeypatch):
    append_each(store, "abcdefgh")
    run_before_call(monkeypatch, store.files, "delete_file", raise_outage)
    with pytest.raises(Unavailable):
        RecordMaintainer(store).maintain_store()
    assert len(list_files(tmp_path)) == 9 and scan_ids(store) == list("abcdefgh")
    RecordMaintainer(open_store(tmp_path)).maintain_store()
    assert read_stored_ids(tmp_path) == list("abcdefgh")


def test_two_merges_and_a_scan_at_once_see_each_record_once(store, tmp_path, monkeypatch, advance_clock):
    append_each(store, "abcdefghij")
    scan = store.scan_records("m")
    first_records = [next(scan), next(scan)]

    def merge_closed_stream():
        advance_clock(2 * DAY)
        RecordMaintainer(open_store(tmp_path)).maintain_store()

    run_before_call(monkeypatch, store.files, "create_file", merge_closed_stream)
    RecordMaintainer(store).maintain_store()
    assert [record.request_id for record in (*first_records, *scan)] == scan_ids(store) == list("abcdefghij")
    RecordMaintainer(store).maintain_store()
    assert len(list_files(tmp_path)) == 1 and read_stored_ids(tmp_path) == list("abcdefghij")


@pytest.mark.parametrize("seed", range(20))
def test_merges_from_stale_and_incomplete_listings_keep_each_batch_once(seed):
    generator, files, stale_plans = random.Random(seed), {}, []

    def add_file(batches):
        files[create_part("d", f"1-{'0' * 16}", (batches[0], batches[-1]), (0, 0)).name] = batches

    def list_active(names):
        return select_active_parts(parse_parts(dict.fromkeys(names, 1)))

    def read_batches(part):
        return [batch for batch in files[part.name] if part.first_batch <= batch <= part.last_batch]

    for batch in range(80):
        add_file([batch])
        if parts := list_active(name for name in files if generator.random() < 0.9):
            for group in plan_merges(parts, 12, is_closed=generator.random() < 0.1):
                stale_plans.append(([batch for part in group for batch in read_batches(part)], group))
        if stale_plans and generator.random() < 0.5:
            batches, group = stale_plans.pop(generator.randrange(len(stale_plans)))
            add_file(batches)
            for part in group:
                if part.name in files and files[part.name][0] >= batches[0]:
                    del files[part.name]
        assert [index for part in list_active(files) for index in read_batches(part)] == list(
            range(batch + 1)
        )


def test_a_write_that_failed_after_it_took_effect_is_stored_once(store, tmp_path, monkeypatch):
    buffer, tombstones = RecordBuffer(store), store.get_writable_tables("m").predictions.tombstones
    buffer.add_records([make_record("a")])
    run_before_call(
        monkeypatch,
        store.files,
        "create_file",
        lambda: run_before_call(monkeypatch, tombstones, "load_tombstones", raise_outage),
    )
    with pytest.raises(Unavailable):
        list(buffer.write_batches())
    buffer.add_records([make_record("b")])
    assert [row_count for row_count, _ in buffer.write_batches()] == [1, 1]
    assert read_stored_ids(tmp_path) == ["a", "b"] and buffer.size_bytes == 0
    buffer.add_records([make_record("c", DAY)])
    assert buffer.drop_stale_records() == 1 and not list(buffer.write_batches())


def test_expired_records_are_hidden_and_then_removed(store, tmp_path):
    store.append_records([make_record("a", 40 * DAY)])
    store.append_records([make_record("b", 31 * DAY), make_record("c", 29 * DAY)])
    assert scan_ids(store) == ["c"] and not store.find_records("m", "b")
    assert RecordMaintainer(open_store(tmp_path)).maintain_store() == 0
    assert read_stored_ids(tmp_path) == ["c"]


def test_the_quota_evicts_the_oldest(store, tmp_path):
    append_each(store, "abcde")
    store.write_policy(RetentionPolicy(30, int(2.5 * list_files(tmp_path)[0].stat().st_size)))
    assert RecordMaintainer(store).maintain_store() == 3
    assert read_stored_ids(tmp_path) == ["d", "e"]


def write_later_format(path):
    table = pq.ParquetFile(path).read()
    pq.write_table(table.replace_schema_metadata({"whyserve.format": "2"}), path)


def flip_data_byte(path):
    column = pq.read_metadata(path).row_group(0).column(0)
    content = bytearray(path.read_bytes())
    content[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("corrupt", [lambda path: path.write_bytes(b""), write_later_format, flip_data_byte])
def test_unreadable_and_foreign_files_are_kept_and_reported(store, tmp_path, corrupt, advance_clock):
    append_each(store, "abcdefgh")
    corrupt(path := list_files(tmp_path)[2])
    foreign_paths = [path.with_name("notes.txt"), tmp_path / "records/v2/predictions/m" / path.name]
    for foreign_path in foreign_paths:
        foreign_path.parent.mkdir(parents=True, exist_ok=True)
        foreign_path.write_bytes(b"foreign")
    expected = {kept_path: kept_path.read_bytes() for kept_path in (path, *foreign_paths)}
    RecordMaintainer(store).maintain_store()
    assert scan_ids(store) == list("abdefgh")
    assert store.delete_records("m", "c").unreadable_files == [str(path.relative_to(tmp_path))]
    advance_clock(40 * DAY)
    RecordMaintainer(open_store(tmp_path)).maintain_store()
    assert list_files(tmp_path) == [path] and expected.items() <= read_tree(tmp_path).items()


@pytest.mark.slow
def test_pandas_reads_the_directory_during_a_write(store, tmp_path):
    pandas = pytest.importorskip("pandas")
    store.append_records([make_record("a", probabilities=[0.5, 0.5]), make_record("b")])
    store.append_records([make_record("c")])
    store.delete_records("m", "c")
    with store.files.create_file("records/v1/predictions/m/next.parquet", is_table_part=True):
        frame = pandas.read_parquet(tmp_path / "records/v1/predictions")
    assert list(frame["text"]) == ["text of a", "text of b"] and list(frame["probabilities"][0]) == [0.5, 0.5]


def test_records_are_outside_the_directories_that_releases_clean(store, tmp_path):
    """Those delete from `blobs/`, `texts/`, `datasets/`, `damaged/`, `results/` and `jobs/`."""
    append_each(store, "ab")
    store.add_labels("m", [Label("a", "x")])
    store.delete_records("m", "b")
    assert [path.name for path in tmp_path.iterdir()] == ["records"]


ROLLBACK_PROGRAM = """
import sys
from whyserve_server.store import datasets, files, results
assert files.__file__.startswith(sys.argv[2])
store = files.Files(sys.argv[1])
datasets.DatasetStore(store).used_bytes()
results.ResultStore(store).trim(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["98fc79f", "9988479"])
def test_the_cleanup_of_a_released_commit_leaves_records_unchanged(tmp_path, commit):
    command = [require_program("git"), "archive", commit, "server", "clients", "explainers"]
    if (archive := subprocess.run(command, cwd=PROJECT, capture_output=True)).returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    store = open_store(state := tmp_path / "state")
    store.write_policy(RetentionPolicy(30, 1 << 30))
    append_each(store, "ab")
    store.add_labels("m", [Label("a", "x")])
    store.delete_records("m", "b")
    expected = read_tree(state)
    store.files.write_file(orphan := f"blobs/{'a' * 32}.images.part", b"")
    for path in read_tree(state):
        os.utime(path, (0, 0))
    python_path = os.pathsep.join(str(tmp_path / name) for name in command[3:])
    subprocess.run(
        [sys.executable, "-c", ROLLBACK_PROGRAM, state, tmp_path],
        env=os.environ | {"PYTHONPATH": python_path},
        check=True,
    )
    assert not store.files.has_file(orphan)  # The cleanup did run.
    assert read_tree(state) == expected
