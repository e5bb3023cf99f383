"""The registry and its poller, with a fake loader that reads one small file."""

import gc
import os
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from whyserve.v1.model_pb2 import ModelInfo, ModelSpec
from whyserve_server.errors import DeadlineExceeded, NotFound, UnusableModel
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.serving.poller import ModelPoller
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.root import open_root, parse_version


@dataclass
class Model:
    name: str
    version: int
    content: str
    directory: Path

    def get_info(self):
        return ModelInfo(model=ModelSpec(name=self.name, version=self.version))


class RegistryHarness:
    def __init__(self, root, url=None, max_warm=10):
        self.root, self.loads, self.during_load = root, [], None
        metrics = Metrics()
        self.registry = ModelRegistry(open_root(url or str(root), {}), self.load_model, metrics, max_cached=2)
        self.poller = ModelPoller(self.registry, metrics, max_warm)

    def load_model(self, name, version, directory):
        self.loads.append((name, version))
        content = (directory / "weights").read_text()
        if self.during_load:
            self.during_load()
        if content == "broken":
            raise UnusableModel("UNREADABLE_MODEL", "It is broken.")
        return Model(name, version, content, directory)

    def write_version(self, path, content="fine"):
        (self.root / path).mkdir(parents=True, exist_ok=True)
        (self.root / path / "weights").write_text(content)

    def poll_twice(self):
        self.poller.poll_root()
        self.poller.poll_root()


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)  # With TensorFlow imported, each would take long.
    return RegistryHarness(tmp_path)


@pytest.mark.parametrize("child", ["v1", "1.0", "7.tmp", ".staging", "2024_01", "-1", "٣", "", str(2**63)])
def test_other_directory_names_are_not_versions(child):
    assert parse_version(child) is None


@given(st.integers(0, 2**63 - 1), st.sampled_from(["", "+", "0", "00"]))
def test_any_int64_is_a_version(number, prefix):
    assert parse_version(f"{prefix}{number}") == number


def test_the_highest_number_is_served_and_of_two_spellings_the_last(harness):
    for directory in ("9", "010", "10", "v11"):
        harness.write_version(f"m/{directory}", directory)
    harness.poll_twice()
    assert harness.registry.get_classifier("m").content == "10"
    assert harness.registry.list_versions("m") == [9, 10]
    assert harness.loads == [("m", 10)]


def test_old_version_is_served_until_the_new_one_is_loaded(harness):
    harness.write_version("m/1")
    harness.poll_twice()
    seen = []
    harness.during_load = lambda: seen.append(harness.registry.get_classifier("m").version)
    harness.write_version("m/2")
    shutil.rmtree(harness.root / "m/1")
    harness.poll_twice()
    assert seen == [1]
    assert harness.registry.get_classifier("m").version == 2


def test_files_that_keep_changing_are_not_loaded(harness):
    harness.write_version("m/1")
    harness.poll_twice()
    for size in range(1, 4):
        harness.write_version("m/2", "x" * size)
        harness.poller.poll_root()
    assert harness.loads == [("m", 1)]


def test_a_load_during_which_the_files_changed_is_thrown_away(harness):
    harness.write_version("m/1")
    harness.poll_twice()
    harness.write_version("m/2", "half")
    harness.during_load = lambda: harness.write_version("m/2", "whole")
    harness.poll_twice()
    assert harness.registry.get_classifier("m").version == 1
    harness.during_load = None
    harness.poll_twice()
    assert harness.registry.get_classifier("m").content == "whole"


def test_a_broken_version_is_tried_once_and_again_when_it_changes(harness):
    harness.write_version("m/1")
    harness.write_version("m/2", "broken")
    harness.poll_twice()
    harness.poll_twice()
    with pytest.raises(UnusableModel, match="Version 2 of `m`"):
        harness.registry.get_classifier("m", 2)
    assert harness.loads.count(("m", 2)) == 1
    info = harness.registry.describe_model("m")
    assert (info.model.version, list(info.versions)) == (1, [1, 2])
    assert "It is broken" in info.problem
    harness.write_version("m/2")
    harness.poll_twice()
    assert (harness.registry.get_classifier("m").version, harness.registry.describe_model("m").problem) == (
        2,
        "",
    )


def test_a_crash_in_one_model_harms_no_other(harness):
    (harness.root / "empty/1").mkdir(parents=True)
    (harness.root / "bare").mkdir()
    harness.write_version("m/1")
    harness.poll_twice()
    assert "FileNotFoundError" in harness.registry.describe_model("empty").problem
    assert "no version directory" in harness.registry.describe_model("bare").problem
    assert harness.registry.get_classifier("m").version == 1


def test_unreadable_directory_does_not_stop_polling_others(harness):
    harness.write_version("a/1")
    harness.poll_twice()
    for name in ("a", "b"):
        harness.write_version(f"{name}/2")
        (harness.root / name / "2/loop").symlink_to("loop")
    harness.write_version("c/1")
    harness.poll_twice()
    assert harness.registry.get_serving_versions() == {"a": 1, "c": 1}
    assert all("symbolic links" in harness.registry.describe_model(name).problem for name in ("a", "b"))


def test_removal_rolls_back_and_then_unloads(harness):
    harness.write_version("m/1")
    harness.write_version("m/2")
    harness.poll_twice()
    second = weakref.ref(harness.registry.get_classifier("m"))
    shutil.rmtree(harness.root / "m/2")
    harness.poll_twice()
    assert harness.registry.get_classifier("m").version == 1
    assert second() is None
    shutil.rmtree(harness.root / "m")
    harness.poll_twice()
    with pytest.raises(NotFound):
        harness.registry.get_classifier("m")


def test_an_unreadable_root_unloads_nothing(harness, tmp_path_factory):
    harness.write_version("m/1")
    harness.poll_twice()
    harness.root.rename(tmp_path_factory.mktemp("elsewhere") / "root")
    with pytest.raises(FileNotFoundError):
        harness.poller.poll_root()
    assert harness.registry.get_classifier("m").version == 1


def test_older_versions_are_cached_up_to_the_bound_and_follow_their_files(harness):
    for version in range(1, 6):
        harness.write_version(f"m/{version}")
    harness.poll_twice()
    held = {version: weakref.ref(harness.registry.get_classifier("m", version)) for version in (1, 2, 1, 3)}
    assert [version for version, model in held.items() if model()] == [1, 3]
    assert harness.loads == [("m", 5), ("m", 1), ("m", 2), ("m", 3)]
    harness.write_version("m/1", "overwritten")
    harness.poll_twice()
    assert harness.registry.get_classifier("m", 1).content == "overwritten"


def test_models_past_the_warm_limit_load_once_on_demand(tmp_path):
    harness = RegistryHarness(tmp_path, max_warm=1)
    harness.write_version("a/1")
    harness.write_version("b/1")
    harness.poll_twice()
    assert harness.loads == [("a", 1)]
    harness.during_load = lambda: time.sleep(0.05)
    with ThreadPoolExecutor(8) as pool:
        assert {model.name for model in pool.map(harness.registry.get_classifier, "b" * 8)} == {"b"}
    assert harness.loads == [("a", 1), ("b", 1)]


def test_a_deadline_ends_the_wait_for_another_load(harness):
    for version in (1, 2, 3):
        harness.write_version(f"m/{version}")
    harness.poll_twice()
    loading, done = threading.Event(), threading.Event()
    harness.during_load = lambda: (loading.set(), done.wait())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(harness.registry.get_classifier, "m", 1)
        loading.wait()
        with pytest.raises(DeadlineExceeded):
            harness.registry.get_classifier("m", 2, time.monotonic() + 0.02)
        assert harness.registry.get_classifier("m").version == 3
        done.set()


@pytest.mark.parametrize("name", ["../outside", "m/../../outside", "m/", "./m", "..", "", "\0", "{outside}"])
def test_a_name_cannot_leave_the_root(tmp_path, name):
    harness = RegistryHarness(tmp_path / "root")
    harness.write_version("m/1")
    harness.write_version("../outside/1")
    harness.poll_twice()
    for version in (None, 1):
        with pytest.raises(NotFound, match="Known models: m"):
            harness.registry.get_classifier(name.format(outside=tmp_path / "outside"), version)
    assert harness.loads == [("m", 1)]


def test_a_root_behind_a_url_is_copied_watched_and_cleaned_up(tmp_path):
    store, base = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.pipe({f"{base}/m/1/weights": b"one", f"{base}/m/words.txt": b"old"})
    store.pipe(f"{base}/m/whyserve.toml", b'[text]\nvocabulary = "words.txt"')
    harness = RegistryHarness(None, f"memory://{base}")
    harness.poll_twice()
    first = harness.registry.get_classifier("m").directory
    assert (first.parent / "words.txt").read_text() == "old"
    store.pipe(f"{base}/m/words.txt", b"newer")
    harness.poll_twice()
    gc.collect()
    assert (harness.registry.get_classifier("m").directory.parent / "words.txt").read_text() == "newer"
    assert not first.exists()


def test_a_replaced_version_is_unloaded_and_loads_again_on_request(harness):
    harness.write_version("m/1")
    harness.poll_twice()
    first = weakref.ref(harness.registry.get_classifier("m"))
    harness.write_version("m/2")
    harness.poll_twice()
    assert first() is None
    assert harness.registry.get_classifier("m", 1).version == 1
    harness.poll_twice()
    assert harness.registry.is_loaded("m", 1)


def test_a_replaced_version_stays_while_calls_name_it(harness):
    harness.poller = ModelPoller(harness.registry, Metrics(), 10, replaced_idle_seconds=1000)
    harness.write_version("m/1")
    harness.poll_twice()
    harness.write_version("m/2")
    harness.poll_twice()
    harness.registry.cache.entries["m", 1].last_used -= 1000
    harness.poller.poll_root()
    assert not harness.registry.is_loaded("m", 1)


def test_a_call_in_flight_finds_its_replaced_version_without_a_load(harness):
    harness.write_version("m/1")
    harness.poll_twice()
    in_flight = harness.registry.get_runnable_model("m", None, None)
    harness.write_version("m/2")
    harness.poll_twice()
    assert harness.registry.get_classifier("m", 1) is in_flight
    harness.write_version("m/1", "overwritten")
    assert harness.registry.get_classifier("m", 1).content == "overwritten"


def test_metadata_changes_reload_nothing_but_a_disguised_overwrite_does(harness):
    harness.write_version("m/1", "old")
    harness.poll_twice()
    (file := harness.root / "m/1/weights").chmod(0o640)
    os.utime(file, (1, 1))
    harness.poll_twice()
    assert harness.loads == [("m", 1)]
    (harness.root / "replacement").write_text("new")
    os.utime(harness.root / "replacement", (1, 1))
    (harness.root / "replacement").rename(file)
    harness.poll_twice()
    assert harness.registry.get_classifier("m").content == "new"
