"""The import pipeline, with a source that needs only TensorFlow."""

import json
import os
import pkgutil

import numpy as np
import psutil
import pytest
import tensorflow as tf

import whyserve
from whyserve_server.errors import UnusableModel
from whyserve_server.importing import pipeline
from whyserve_server.importing.process import run_in_subprocess
from whyserve_server.importing.sources import table
from whyserve_server.importing.sources.base import Conversion, ReferenceBatch, Source
from whyserve_server.importing.version_files import save_graph, write_config

WEIGHTS = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)


class LinearGraph(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(WEIGHTS)
        self.input_specs = {"pixels": tf.TensorSpec((None, 16))}

    def __call__(self, inputs):
        return {"logits": inputs["pixels"] @ self.weights + [50.0, 0.0]}


class LinearSource(Source):
    description = "a linear model"
    logit_error = 0

    def matches(self, source):
        return source == "linear"

    def convert(self, context):
        save_graph(LinearGraph(), context.version_directory)
        write_config(context.version_directory, {"classes": ['a "b"', "c\x7f"], "image": {"pixels": [0, 1]}})
        pixels = np.random.default_rng(0).random((3, 16), np.float32)
        logits = pixels @ WEIGHTS + np.float32([50 + self.logit_error, 0])
        return Conversion([ReferenceBatch("3 rows", {"pixels": pixels}, {"logits": logits})])


@pytest.fixture
def source(monkeypatch):
    def run_in_this_process(target, arguments, report_progress):
        return pkgutil.resolve_name(target)(report_progress, **arguments)

    monkeypatch.setattr(pipeline, "run_in_subprocess", run_in_this_process)
    monkeypatch.setattr(table, "SOURCES", (linear_source := LinearSource(),))
    return linear_source


def test_an_import_adds_the_next_version_and_changes_no_other_file(source, tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "whyserve.toml").write_text("classes = ['of', 'version', 'seven']")
    stages = []
    result = whyserve.import_model("linear", tmp_path, on_progress=lambda job: stages.append(job.stage))
    assert (result.version, result.input_count) == (8, 3) and result.max_logit_difference < 1e-4
    assert sorted(os.listdir(tmp_path)) == ["7", "8", "whyserve.toml"]
    assert "does not apply to this version" in result.notes[0] and "Comparing with the source" in stages
    assert json.loads((result.path / "assets.extra/whyserve_import.json").read_text())["source"] == "linear"


def test_a_logit_mismatch_that_the_softmax_hides_writes_nothing(source, tmp_path):
    source.logit_error = 0.1
    with pytest.raises(
        whyserve.FailedPrecondition, match=r"For 3 rows, `logits` differs .* by 0\.1"
    ) as raised:
        whyserve.import_model("linear", tmp_path / "root/name")
    assert raised.value.reason == "IMPORT_MISMATCH" and not os.listdir(tmp_path)


def test_an_interrupt_writes_nothing(source, tmp_path):
    def interrupt_after_saving(job):
        if job.stage == "Loading the SavedModel":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        whyserve.import_model("linear", tmp_path / "name", on_progress=interrupt_after_saving)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "reason", "message"),
    [
        ("missing.bin", {}, "SOURCE_NOT_FOUND", "SOURCE must be a linear model"),
        (__file__, {}, "UNSUPPORTED_SOURCE", "unknown format"),
        ("linear", {"revision": "main"}, "BAD_OPTION", "--revision does not apply to a linear model"),
        ("linear", {"max_length": 0}, "BAD_OPTION", "`max_length`.*got 0"),
        ("linear", {"data": np.zeros((2, 4, 4), np.uint8)}, "BAD_DATA", "got arrays"),
        ("linear", {}, "MISSING_EXTRA", r'needs no_such_module.*pip install "\.\[import\]"'),
    ],
)
def test_invalid_imports_are_refused(source, tmp_path, name, options, reason, message):
    source.required_modules = ("no_such_module",)
    with pytest.raises(whyserve.WhyserveError, match=message) as raised:
        whyserve.import_model(name, tmp_path / "name", **options)
    assert raised.value.reason == reason and not os.listdir(tmp_path)


@pytest.fixture
def target_module(tmp_path, monkeypatch):
    (tmp_path / "targets.py").write_text(
        "import os, time\n"
        "def crash(report_progress): print('last words', flush=True); os._exit(3)\n"
        "def hang(report_progress): report_progress('started', os.getpid()); time.sleep(600)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_crash_of_the_subprocess_is_reported_with_its_output(target_module):
    with pytest.raises(UnusableModel, match=r"status 3.*\nlast words") as raised:
        run_in_subprocess("targets:crash", {}, print)
    assert raised.value.reason == "IMPORT_FAILED"


def test_an_interrupt_ends_the_subprocess(target_module):
    def interrupt(stage, process_id, total):
        raise KeyboardInterrupt(process_id)

    with pytest.raises(KeyboardInterrupt) as raised:
        run_in_subprocess("targets:hang", {}, interrupt)
    assert not psutil.pid_exists(raised.value.args[0])
