"""Start-up: kernel compilation with an empty cache, and lazy imports."""

import shutil
import subprocess
import sys

import pytest

from tests.support.servers import build_environment
from tests.support.tools import run_command
from whyserve_server.commands.demo import DEMO_MODELS


@pytest.mark.slow
def test_kernels_are_compiled_once_and_a_broken_version_is_reported(tmp_path):
    root, cache = tmp_path / "models", tmp_path / "kernels"
    shutil.copytree(DEMO_MODELS / "sentiment", root / "sentiment")
    for broken in (root / "sentiment/2", root / "broken/1"):
        broken.mkdir(parents=True)
        (broken / "saved_model.pb").write_text("not a model")

    def run_text_command(model):
        command = [sys.executable, "-m", "whyserve.cli", "text", model, "a good film", "--models", root]
        variables = build_environment(state=tmp_path / "state") | {"NUMBA_CACHE_DIR": str(cache)}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    result = run_text_command("sentiment")
    assert "sentiment version 1, explained by LRP" in result.stdout
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("Warning: Version 2 of `sentiment` cannot be used.")
    assert warning.endswith("Using version 1 instead.")
    # The background process compiled exactly the signatures that the model needs.
    kernels = ("_run_forward_kernel", "_run_lrp_kernel")
    assert [len(list(cache.rglob(f"cnn.{name}-*.nbc"))) for name in kernels] == [1, 1]
    (error,) = run_text_command("broken").stderr.splitlines()
    assert error.startswith("Error: Version 1 of `broken` cannot be used.")


@pytest.mark.slow
def test_a_server_loads_neither_keras_nor_scikit_learn_and_keras_still_can_be():
    script = """
import sys
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly
with import_tensorflow_quietly():
    import whyserve_server.api.app
print(sorted({"keras", "sklearn"} & sys.modules.keys()))
import tensorflow as tf
print(tf.keras.optimizers.Adam().name)
"""
    assert run_command(sys.executable, "-c", script).split() == ["[]", "adam"]
