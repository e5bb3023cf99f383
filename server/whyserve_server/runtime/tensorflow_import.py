"""Imports TensorFlow quickly and without its start-up log output, and selects its devices."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import TypeAdapter, ValidationError


@contextmanager
def import_tensorflow_quietly() -> Iterator[None]:
    """Import TensorFlow, then run the block, with stderr redirected: no setting hides its CPU notices."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Unlike `tf.config`, these variables also apply to a session that has its own ConfigProto.
    use_gpu = _read_gpu_setting()
    os.environ.update({"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if use_gpu else {"CUDA_VISIBLE_DEVICES": "-1"})
    standard_error, is_first = os.dup(2), "tensorflow" not in sys.modules
    gc.disable()  # Imports create a million long-lived objects; collections would add 25% to their time.
    try:
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), 2)
        _import_without_keras()
        _select_devices(use_gpu)
        yield
    finally:
        if is_first:
            gc.freeze()  # Otherwise later collections would stall calls, and delay the exit by a second.
        gc.enable()
        os.dup2(standard_error, 2)
        os.close(standard_error)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def _read_gpu_setting() -> bool:
    """Read `Settings.gpu` from its variable, as `train` and job processes have no `Settings` at import."""
    value = os.environ.get("WHYSERVE_GPU")
    try:
        return TypeAdapter(bool).validate_python(value or False)
    except ValidationError:
        sys.exit(f"Error: WHYSERVE_GPU must be true or false; got {value!r}.")


def _select_devices(use_gpu: bool) -> None:
    import tensorflow as tf

    if not use_gpu:
        tf.config.set_visible_devices([], "GPU")  # Device plugins, such as Metal's, ignore CUDA's variable.
    elif not tf.config.list_physical_devices("GPU"):
        sys.exit(
            "Error: WHYSERVE_GPU is true, but TensorFlow finds no GPU. Check the driver, "
            "CUDA_VISIBLE_DEVICES and that `tensorflow[and-cuda]` is installed, or unset WHYSERVE_GPU."
        )


def _import_without_keras() -> None:
    """Keep TensorFlow from importing Keras: a third of its import time and 140 MB, needed only to train."""
    if (optimizers := "keras.src.optimizers") in sys.modules:
        return
    sys.modules[optimizers] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tensorflow")
    finally:
        del sys.modules[optimizers]
