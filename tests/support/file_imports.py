"""Imports model files in the test process, which saves starting TensorFlow for each."""

import pkgutil
from unittest import mock

import pytest

import whyserve
from whyserve_server.importing import pipeline
from whyserve_server.serving.loading import load_model


def import_file(path, model_directory):
    def run_in_this_process(target, arguments, report_progress):
        return pkgutil.resolve_name(target)(report_progress, **arguments)

    with mock.patch.object(pipeline, "run_in_subprocess", run_in_this_process):
        return whyserve.import_model(path, model_directory)


def load_version(result):
    return load_model("model", result.version, result.path, warm=False)


def assert_refused(path, reason, message):
    model_directory = path.parent / "root/model"
    with pytest.raises(whyserve.WhyserveError, match=message) as raised:
        import_file(path, model_directory)
    assert raised.value.reason == reason and not model_directory.exists()
