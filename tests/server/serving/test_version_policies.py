"""The model config file, its policies and its edits, with a fake loader."""

import gc
import shutil
from types import SimpleNamespace

import fsspec
import pytest

from whyserve_server.errors import InvalidInput, NotFound, UnusableModel
from whyserve_server.processes.startup import check_model_root
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.config_watcher import ConfigWatcher
from whyserve_server.serving.poller import ModelPoller
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.sources import open_model_source

ALL = "model_version_policy { all {} }"
LATEST_TWO = "model_version_policy { latest { num_versions: 2 } }"


def format_specific(*versions):
    return f"model_version_policy {{ specific {{ versions: {list(versions)} }} }}"


def format_label(label, version):
    return f' version_labels {{ key: "{label}" value: {version} }}'


def format_config(base_path, options="", name="m"):
    return f'model_config_list {{ config {{ name: "{name}" base_path: "{base_path}" {options} }} }}'


class FakeModel(SimpleNamespace):
    """Unlike its base class, it supports weak references."""


def load_fake_model(name, version, directory):
    if (content := (directory / "weights").read_text()) == "broken":
        raise UnusableModel("UNREADABLE_MODEL", "It is broken.")
    return FakeModel(version=version, content=content)


class ConfigHarness:
    """The model `m` starts with versions 1 to 3."""

    def __init__(self, directory):
        self.base_path, self.file = directory / "base", directory / "models.config"
        for version in (1, 2, 3):
            self.write_version(version)

    def write_version(self, version, content="fine"):
        (self.base_path / str(version)).mkdir(parents=True)
        (self.base_path / str(version) / "weights").write_text(content)

    def start_registry(self, options="", **overrides):
        self.file.write_text(format_config(self.base_path, options))
        defaults = {"model_config_file": str(self.file), "model_config_file_poll_wait_seconds": 1e-9}
        settings, metrics = Settings(**defaults | overrides), Metrics()
        check_model_root(settings)
        self.registry = ModelRegistry(open_model_source(settings), load_fake_model, metrics, max_cached=1)
        self.poller = ModelPoller(self.registry, metrics, max_warm=0)
        self.watcher = ConfigWatcher(self.registry, settings)
        self.poller.poll_root(require_stable=False)

    def poll_until_stable(self):
        for _ in range(3):
            self.watcher.poll_file()
            self.poller.poll_root()
            assert not self.registry.list_names() or self.registry.latest_runnable, "no version is served"

    def edit_config(self, options):
        self.file.write_text(format_config(self.base_path, options))
        self.poll_until_stable()

    def list_loaded_versions(self):
        return sorted(version for _, version in self.registry.cache.entries)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)  # With TensorFlow imported, each would take long.
    return ConfigHarness(tmp_path)


@pytest.mark.parametrize(
    ("policy", "expected", "expected_after_publishing"),
    [
        ("", [3], [4]),
        (LATEST_TWO, [2, 3], [3, 4]),
        (ALL, [1, 2, 3], [1, 2, 3, 4]),
        (format_specific(1, 2, 9), [1, 2], [1, 2]),
    ],
)
def test_a_policy_selects_the_versions(harness, policy, expected, expected_after_publishing):
    harness.start_registry(policy)
    assert harness.list_loaded_versions() == expected
    harness.write_version(4)
    harness.write_version(5, "broken")
    harness.poll_until_stable()
    assert harness.list_loaded_versions() == expected_after_publishing
    assert harness.registry.get_classifier("m").version == expected_after_publishing[-1]
    for version in {1, 2, 3, 4} - set(expected_after_publishing):
        with pytest.raises(NotFound, match="version policy"):
            harness.registry.get_classifier("m", version)


def test_a_policy_that_selects_only_a_broken_version_keeps_the_working_one(harness):
    harness.write_version(4, "broken")
    harness.start_registry(format_specific(1))
    harness.edit_config(format_specific(4))
    assert harness.list_loaded_versions() == [1]
    assert "It is broken" in harness.registry.get_problem("m")
    harness.edit_config(format_specific(2))
    assert (harness.list_loaded_versions(), harness.registry.ended_versions) == ([2], {"m": {1}})


def test_removal_rolls_back_and_a_missing_base_path_unloads_nothing(harness):
    harness.start_registry()
    shutil.rmtree(harness.base_path / "3")
    harness.poll_until_stable()
    shutil.rmtree(harness.base_path)
    harness.poll_until_stable()
    assert harness.registry.get_classifier("m").version == 2
    assert "cannot be read" in harness.registry.get_problem("m")


def test_an_edit_renames_a_model_and_moves_its_base_path(harness, tmp_path):
    harness.start_registry()
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/other/3/weights", b"moved")
    harness.file.write_text(format_config(f"memory://{tmp_path.name}/other/"))
    harness.poll_until_stable()
    assert harness.registry.get_classifier("m").content == "moved"
    harness.file.write_text(format_config(harness.base_path, name="renamed"))
    for _ in range(3):
        harness.watcher.poll_file()
        harness.poller.poll_root()
    assert list(harness.registry.cache.entries) == [("renamed", 3)]


BROKEN_CONFIGS = [
    ("", "no `model_config_list`"),
    ("model_config_list { config {", "text format"),
    (format_config("/m", "typo: 1"), "typo"),
    (format_config("relative"), "absolute path"),
    (format_config("/m", name=""), "no `name`"),
    (format_config("/m", 'model_platform: "torch"'), "got `torch`"),
    (format_config("/m", "logging_config {}"), "logging_config"),
    (format_config("/m", '} config { name: "m" base_path: "/n"'), "more than once"),
    (format_config("unknown://m"), "cannot be opened"),
    (format_config("/m", format_label("stable", 7)), "Label `stable`"),
]


@pytest.mark.parametrize(("content", "cause"), BROKEN_CONFIGS)
def test_a_broken_file_keeps_the_configuration_and_fails_a_start(harness, caplog, content, cause):
    harness.start_registry(ALL + format_label("stable", 1))
    harness.file.write_text(content)
    harness.poll_until_stable()
    assert (harness.list_loaded_versions(), harness.registry.resolve_label("m", "stable")) == ([1, 2, 3], 1)
    (record,) = [record for record in caplog.records if "rejected" in record.message]
    assert cause in record.fields["problem"]
    with pytest.raises(InvalidInput, match=cause):
        check_model_root(Settings(model_config_file=str(harness.file)))


@pytest.mark.parametrize("is_allowed", [False, True])
def test_only_a_new_label_may_name_an_unavailable_version_and_only_with_the_flag(harness, is_allowed):
    harness.start_registry(format_label("stable", 3), allow_version_labels_for_unavailable_models=is_allowed)
    harness.edit_config(format_label("stable", 3) + format_label("next", 4))
    assert harness.registry.resolve_label("m", "next") == (4 if is_allowed else None)
    harness.edit_config(format_label("stable", 4))
    assert harness.registry.resolve_label("m", "stable") == 3
    harness.write_version(4)
    harness.poll_until_stable()
    assert harness.registry.resolve_label("m", "stable") == 4


def test_the_file_is_read_once_by_default(harness):
    harness.start_registry(model_config_file_poll_wait_seconds=0)
    harness.edit_config(ALL)
    assert harness.list_loaded_versions() == [3]


def test_a_single_base_path_serves_its_latest_version(harness):
    harness.start_registry(model_config_file=None, model_name="one", model_base_path=f"{harness.base_path}/")
    assert list(harness.registry.cache.entries) == [("one", 3)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "got neither"),
        ({"models": "a", "model_base_path": "b"}, "got both"),
        ({"model_base_path": "missing"}, "No such file"),
        ({"model_config_file": "missing"}, "No such file"),
    ],
)
def test_a_start_needs_exactly_one_readable_source(settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        check_model_root(Settings(**settings))
