"""Checkpoints, ONNX files and Keras files where SavedModels are expected."""

import shlex
from types import SimpleNamespace

import fsspec
import pytest

from whyserve.cli import main
from whyserve_server.errors import NotFound, UnusableModel
from whyserve_server.processes.startup import check_model_root
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.poller import ModelPoller
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.sources import open_model_source

CACHED = "models--org--m/snapshots/abc"


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)


def list_checkpoint_files(directory, weights="model.safetensors"):
    return [f"{directory}/config.json", f"{directory}/{weights}"]


def write_files(root, paths):
    for path in paths:
        with fsspec.open(f"{root}/{path}", "wb", auto_mkdir=True):
            pass


def start_poller(**settings):
    def load_model(name, version, directory):
        return SimpleNamespace(version=version) if (directory / "saved_model.pb").exists() else None

    registry = ModelRegistry(open_model_source(Settings(**settings)), load_model, Metrics(), max_cached=2)
    poller = ModelPoller(registry, Metrics(), max_warm=10)
    poller.poll_root(require_stable=False)
    return registry, poller


def parse_command(message):
    (line,) = (line for line in message.splitlines() if line.startswith("whyserve import "))
    _, _, source, option, model_directory = shlex.split(line)
    assert option == "--out"
    return source, model_directory


@pytest.mark.parametrize(
    ("paths", "name", "source", "output_name"),
    [
        (list_checkpoint_files("m"), "m", "m", "m"),
        (list_checkpoint_files("m", "pytorch_model.bin"), "m", "m", "m"),
        (list_checkpoint_files("m/1", "model-00001-of-00002.safetensors"), "m", "m/1", "m"),
        ([*list_checkpoint_files("m"), "m/onnx/model.onnx"], "m", "m", "m"),
        (list_checkpoint_files(CACHED), "models--org--m", CACHED, "m"),
        (
            [*list_checkpoint_files("m/checkpoint-900"), *list_checkpoint_files("m/checkpoint-1000")],
            *("m", "m/checkpoint-1000", "m"),
        ),
        ([*list_checkpoint_files("."), "other/1/saved_model.pb"], "checkpoint", "", "checkpoint"),
        (["m/config.json", "m/onnx/model_int8.onnx", "m/onnx/model.onnx"], "m", "m/onnx/model.onnx", "m"),
        (["m/1/model.onnx"], "m", "m/1/model.onnx", "m"),
        (["m/best.keras"], "m", "m/best.keras", "m"),
        (["m.onnx"], "m", "m.onnx", "m"),
        (["it's $m.keras"], "it's $m", "it's $m.keras", "it's $m"),
    ],
)
def test_the_list_the_log_and_a_call_give_the_command(tmp_path, caplog, paths, name, source, output_name):
    write_files(tmp_path, paths)
    check_model_root(Settings(models=str(tmp_path)))
    registry, poller = start_poller(models=str(tmp_path))
    poller.poll_root()
    for get_model in (registry.get_classifier, registry.get_runnable_model):
        with pytest.raises(UnusableModel) as raised:
            get_model(name, None, None)
        assert raised.value.reason == "NEEDS_IMPORT"
    message = raised.value.message
    assert parse_command(message) == (str(tmp_path / source), str(tmp_path / output_name))
    assert name in registry.list_names()
    assert registry.describe_model(name).problem == message
    assert [record.fields["problem"] for record in caplog.records if "problem" in record.fields] == [message]
    with pytest.raises((NotFound, UnusableModel), match="whyserve import"):
        registry.get_classifier(name, 1)


@pytest.mark.parametrize("paths", [["m.onnx"], list_checkpoint_files("m"), ["m/1/model.keras"]])
def test_the_error_ends_with_the_import(tmp_path, paths):
    write_files(tmp_path, paths)
    registry, poller = start_poller(models=str(tmp_path))
    write_files(tmp_path, ["m/2/saved_model.pb", "m/2/model.keras"])
    poller.poll_root(require_stable=False)
    assert (registry.get_classifier("m").version, registry.get_problem("m")) == (2, "")


def test_a_transformers_export_and_hidden_files_need_no_import(tmp_path):
    write_files(tmp_path, [*list_checkpoint_files("."), "saved_model/1/saved_model.pb", "._m.onnx"])
    check_model_root(Settings(models=str(tmp_path)))
    assert start_poller(models=str(tmp_path))[0].list_names() == ["saved_model"]


def test_a_base_path_gives_the_command(tmp_path):
    write_files(tmp_path, list_checkpoint_files("m"))
    registry, _ = start_poller(model_base_path=str(tmp_path / "m"), model_name="other")
    assert parse_command(registry.get_problem("other")) == (str(tmp_path / "m"),) * 2


def test_a_url_root_gives_a_command_for_a_local_copy(tmp_path):
    url = f"memory://{tmp_path.name}"
    write_files(url, ["a.onnx", "b/1/model.keras", *list_checkpoint_files("c")])
    registry, _ = start_poller(models=url)
    commands = [parse_command(registry.get_problem(name)) for name in "abc"]
    assert commands == [("./a.onnx", "./a"), ("./b/1/model.keras", "./b"), ("./c", "./c")]


@pytest.mark.parametrize(
    ("paths", "root", "source"),
    [
        (list_checkpoint_files("m"), "m", "m"),
        (list_checkpoint_files(CACHED), "models--org--m", CACHED),
        (list_checkpoint_files(CACHED), CACHED, CACHED),
        (list_checkpoint_files("m/1"), "m", "m/1"),
        (["m/config.json", "m/onnx/model.onnx"], "m", "m/onnx/model.onnx"),
        (["m.onnx"], "m.onnx", "m.onnx"),
        (["m.keras"], "m.keras", "m.keras"),
    ],
)
def test_a_model_passed_as_the_root_gives_the_command(tmp_path, paths, root, source):
    write_files(tmp_path, paths)
    with pytest.raises(SystemExit, match="is not a model root") as raised:
        main(["models", "--models", str(tmp_path / root)])
    assert parse_command(raised.value.code) == (str(tmp_path / source), "models/m")
