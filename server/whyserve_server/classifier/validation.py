"""Rejects models with non-finite weights or non-deterministic outputs, which have no valid explanation."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.config import FILE_NAME
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph, describe_op, find_inner_functions
from whyserve_server.graph.precision import get_dtype_precision, upcast_to_float32

# A random layer may leave most inputs unchanged. This many runs detect one that changes 1 row in 20.
_RUNS_WITH_RANDOM_OPS = 24


def require_finite_weights(graph: InlinedGraph) -> None:
    weights = [tensor for tensor in graph.weights if tensor.dtype.is_floating]
    with graph.servable.graph.as_default():
        # Constants may be infinite on purpose, as in an attention mask.
        checks = [
            tf.reduce_any(tf.math.is_nan(weight) if weight.op.type == "Const" else ~tf.math.is_finite(weight))
            for weight in weights
        ]
    for tensor, is_broken in zip(weights, graph.run(checks), strict=True):
        if is_broken:
            source = tensor.op.inputs[0].op if tensor.op.inputs else tensor.op
            raise UnusableModel(
                "BROKEN_WEIGHTS",
                f"The weights `{source.name}` hold NaN or infinity, as when training has diverged.",
            )


def require_deterministic_output(
    predict: PredictFunction, inputs: Mapping[str, np.ndarray], graph: InlinedGraph | None
) -> None:
    random_ops = _find_random_ops(graph) if graph else []
    first = predict(dict(inputs))
    precision = graph.precision if graph else get_dtype_precision([first.dtype])
    for _ in range(_RUNS_WITH_RANDOM_OPS if random_ops else 1):
        # With a random op in the graph, any change shows that it is active.
        tolerances = (
            {"rtol": 1e-5, "atol": 0} if random_ops else {"rtol": precision.rerun_tolerance, "atol": 2e-4}
        )
        output = upcast_to_float32(predict(dict(inputs)))
        if not np.allclose(output, upcast_to_float32(first), equal_nan=True, **tolerances):
            cause = f"its graph runs {', '.join(random_ops[:3])}" if random_ops else "as with active dropout"
            raise UnusableModel(
                "NOT_DETERMINISTIC",
                f"The model gives different outputs for the same input: {cause}. Its callers see that too. "
                "Export it without augmentation layers and with training=False, or set the input that "
                f"disables them under [feeds] in {FILE_NAME}.",
            )


def require_batch_independence(
    scoring: Scoring, row_outputs: Sequence[np.ndarray], batch_output: np.ndarray
) -> None:
    """`row_outputs` are the raw outputs for the batch's first two rows, each run alone."""
    unbatched, batched = (
        scoring.to_probabilities(np.array(row_outputs)),
        scoring.to_probabilities(batch_output),
    )
    if not np.allclose(unbatched, batched[[0, 1 % len(batched)]], atol=scoring.precision.batch_tolerance):
        raise create_batch_dependence_error()


def create_batch_dependence_error() -> UnusableModel:
    return UnusableModel(
        "NOT_DETERMINISTIC",
        "The model's output for an input depends on the other rows of its batch, as when BatchNorm is "
        "exported in training mode. Its callers see that too. Export it with training=False.",
    )


def _find_random_ops(graph: InlinedGraph) -> list[str]:
    def is_random(op_type: str) -> bool:
        return any(
            word in op_type for word in ("Random", "TruncatedNormal", "Multinomial", "SampleDistorted")
        )

    descriptions = []
    for op in graph.ops:
        if is_random(op.type) and "GetKeyCounter" not in op.type:
            descriptions.append(f"{op.type} `{op.name.rpartition('PartitionedCall/')[2]}`")
        inner = (node for function in find_inner_functions(op) for node in function.node_def)
        descriptions += [f"{node.op} inside {describe_op(op)}" for node in inner if is_random(node.op)]
    return descriptions
