"""Measures the range of a model's output where the graph does not show the output activation."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.scoring import are_probabilities
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import WEIGHTED, InlinedGraph

OPAQUE_OP_TYPES = ("XlaCallModule",)
_GAINS = (2, -2, 8, -8, 64, -64, 1024, -1024)
_SATURATION_TOLERANCE = 1e-3


def measure_amplified_outputs(
    graph: InlinedGraph, output_ops: Sequence[tf.Operation], width: int
) -> np.ndarray:
    """Return [rows, `width`] finite outputs for large pre-activations: logits grow, probabilities saturate.

    The amplified tensors are the last layers' outputs, and the data and weights that an opaque op receives.
    """
    tensors = [op.outputs[0] for op in output_ops if op.type.startswith(WEIGHTED)]
    tensors += [tensor for op in output_ops if op.type in OPAQUE_OP_TYPES for tensor in op.inputs]
    tensors = [tensor for tensor in tensors if tensor.dtype.is_floating and tensor.graph.is_feedable(tensor)]
    generator, outputs = np.random.default_rng(0), [np.empty((0, width))]
    with suppress(UnusableModel), np.errstate(over="ignore"):
        examples = graph.run(tensors) if tensors else []
        for gain in _GAINS if tensors else ():
            feeds = {
                tensor: gain
                * (generator.normal(size=example.shape) if graph.is_data_dependent(tensor) else example)
                for tensor, example in zip(tensors, examples, strict=True)
            }
            outputs.append(np.asarray(graph.run(graph.output, feeds), np.float64).reshape(-1, width))
    rows = np.concatenate(outputs)
    return rows[np.isfinite(rows).all(axis=1)]


def is_saturating(values: np.ndarray) -> bool:
    """Return whether `values` vary within [0, 1] and repeatedly reach a bound, as a sigmoid's outputs do."""
    saturated_count = np.count_nonzero(np.minimum(values, 1 - values) < _SATURATION_TOLERANCE)
    return are_probabilities(values) and bool(saturated_count > 1 and np.ptp(values) > _SATURATION_TOLERANCE)
