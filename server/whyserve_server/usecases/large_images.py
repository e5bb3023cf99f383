"""Bounds the memory of explaining an image whose size the request chooses."""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import tensorflow as tf

from whyserve.v1 import audit_pb2
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.errors import UnusableModel
from whyserve_server.image.model import ImageRunner, require_image_model
from whyserve_server.image.preprocessing import ImagePreprocessor
from whyserve_server.usecases.pass_limiter import PassLimiter

_MAX_UNMEASURED_PIXELS, _FIRST_PROBE_SIDE = 512 * 512, 224
_SIDE_MULTIPLE = 32  # The total stride of common backbones, some of which accept only multiples of it.
_ARRAY_BYTES_PER_VALUE = 64  # The NumPy arrays of resizing, and of the geometry check.


def reserve_image_memory(
    limiter: PassLimiter, stack: ExitStack, heat_map_method: int, preprocessor: ImagePreprocessor
) -> None:
    """Reserve the memory for an image of `preprocessor.shape` on `stack`, or raise above `max_run_bytes`."""
    model = require_image_model(limiter.model)
    height, width, channels = preprocessor.shape
    has_fixed_size = all((preprocessor.spec.shape or (None, None))[1:]) and not model.has_remote_decoder
    if has_fixed_size or height * width <= _MAX_UNMEASURED_PIXELS:
        return

    def create_runner(probe_height: int, probe_width: int) -> ImageRunner:
        shape = probe_height, probe_width, channels
        return ModelRunner(model, replace(preprocessor, shape=shape, file_reader=None))

    def run_probe(fraction: float) -> None:
        sides = (
            math.ceil(side * fraction**0.5 / _SIDE_MULTIPLE) * _SIDE_MULTIPLE for side in (height, width)
        )
        runner = create_runner(*map(min, sides, (height, width), strict=True))
        pixels = np.zeros((1, *runner.preprocessor.shape), np.uint8)
        runner.run(pixels, outputs, feeds=feeds)

    subject, remedy = f"Explaining an image of {width:,} x {height:,} pixels", "Scale it down"
    byte_count: float = height * width * channels * _ARRAY_BYTES_PER_VALUE
    limiter.capacity.check_memory(byte_count, subject, remedy)
    if model.servable:  # Otherwise TF-Serving runs every pass.
        outputs, feeds = _select_outputs(create_runner(_FIRST_PROBE_SIDE, _FIRST_PROBE_SIDE), heat_map_method)
        byte_count += limiter.estimate_bytes(outputs, height * width, _FIRST_PROBE_SIDE**2, run_probe)
        limiter.capacity.check_memory(byte_count, subject, remedy)
    stack.enter_context(limiter.reserve_bytes(byte_count))


def _select_outputs(runner: ImageRunner, heat_map_method: int) -> tuple[Outputs, dict[tf.Tensor, np.ndarray]]:
    """Return the outputs and feeds of the heat map's pass. Building it runs the model at `runner`'s size."""
    if heat_map_method != audit_pb2.HEAT_MAP_METHOD_OCCLUSION:
        with suppress(UnusableModel):
            class_pass = runner.model.relevance.get_class_pass(runner.preprocessor)
            return Outputs(tensors=(class_pass.relevance.name,)), {class_pass.target: np.zeros(1, np.int32)}
    return Outputs(), {}
