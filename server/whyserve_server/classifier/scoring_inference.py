"""Infers the output activation. An output counts as class scores only if the graph or the config shows it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.config import FILE_NAME, IncompleteConfigError, ModelConfig
from whyserve_server.classifier.output_probes import OPAQUE_OP_TYPES, is_saturating, measure_amplified_outputs
from whyserve_server.classifier.scoring import OutputActivation, Scoring, TaskKind, are_probabilities
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.elementwise import RESHAPES, skip_reshapes
from whyserve_server.graph.inlined import WEIGHTED, InlinedGraph, describe_op, find_inner_functions
from whyserve_server.graph.precision import FLOAT32, Precision, get_dtype_precision
from whyserve_server.graph.signature import Signature

_OUTPUT_ACTIVATION_OPS = ("Softmax", "Sigmoid")
_MAX_TANH = 1.001  # With rounding error.
_POOLING_OPS = ("Mean", "AvgPool")
_RANKING_OPS = ("TopKV2", "ArgMax", "ArgMin")
_LOGIT_PRESERVING_OPS = RESHAPES | {
    *("BiasAdd", "Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Transpose", "LogSoftmax"),
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", *_POOLING_OPS),
}


def infer_scoring(
    config: ModelConfig,
    signature: Signature,
    outputs: Sequence[np.ndarray],
    graph: InlinedGraph | None,
    exported_names: Sequence[Sequence[str]] = (),
) -> Scoring:
    """Infer the scoring from the raw `outputs` of a few single inputs, and from `graph` if it is available.

    `exported_names` are candidate lists of class names, from config.json and the signature.
    """
    if outputs[0].size != max(outputs[0].shape, default=1) or len({output.size for output in outputs}) > 1:
        raise UnusableModel("NOT_A_CLASSIFIER", f"One input gives an output of shape {outputs[0].shape}.")
    values = np.array([output.ravel() for output in outputs], np.float64) / config.scale
    width, names = values.shape[1], _resolve_class_names(config, exported_names, max(values.shape[1], 2))
    output_ops = _find_output_ops(graph) if graph else []
    precision = graph.precision if graph else get_dtype_precision([outputs[0].dtype])
    inferred, is_readable = None, graph is not None and not any(map(find_inner_functions, output_ops))
    if graph and is_readable:
        inferred = _infer_activation_from_graph(config, graph, output_ops, values)
        if inferred == "logits" and width == 1 and not (config.scores or names):
            raise IncompleteConfigError(
                "The model's single output is linear, so it may be a logit or a regression estimate. "
                "Only a logit can be explained.",
                'scores = "logits"  # if it is one',
            )
    measured_values = values
    if inferred is None and config.scores in (None, "logits"):
        if graph:
            measured_values = np.concatenate(
                [values, measure_amplified_outputs(graph, output_ops, width) / config.scale]
            )
        is_sigmoid = is_saturating(measured_values)
        if config.scores and (is_sigmoid or _sum_to_one(measured_values, precision)):
            raise UnusableModel(
                "BAD_CONFIG",
                f'scores = "logits", but `{signature.output}` stays between 0 and 1 for all '
                f"{len(measured_values)} probe inputs, so the activation would be applied twice. Replace it "
                f"with:\n{_suggest_scores_line(measured_values)}",
            )
        if not (config.scores or is_readable):
            inferred = _infer_activation_from_values(signature, measured_values, precision)
        elif is_sigmoid and width == 1 and any(op.type in OPAQUE_OP_TYPES for op in output_ops):
            inferred = "sigmoid"
    if inferred in ("softmax", "sigmoid") and config.scores not in (None, inferred, "softmax"):
        raise UnusableModel("BAD_CONFIG", f'scores = "{config.scores}", but the graph ends in a {inferred}.')
    activation = inferred or config.scores
    if activation is None:
        source = f", which comes from {describe_op(skip_reshapes(graph, graph.output).op)}," if graph else ""
        raise IncompleteConfigError(
            f"The graph does not show that `{signature.output}`{source} holds one score per class, in class "
            f"order. If it does, set `scores`. For {len(measured_values)} probe inputs the values range "
            f"from {measured_values.min():.3g} to {measured_values.max():.3g}.",
            _suggest_scores_line(measured_values),
        )
    if activation != "logits" and not are_probabilities(values):
        raise IncompleteConfigError(
            "The model's scores do not lie between 0 and 1.", _suggest_scores_line(values)
        )
    kind: TaskKind = "multi_label" if (config.scores or activation) == "sigmoid" else "softmax"
    classes = names or tuple(str(index) for index in range(max(width, 2)))
    return Scoring(
        classes, "binary" if width == 1 else kind, activation, config.threshold, config.scale, precision
    )


def _suggest_scores_line(values: np.ndarray) -> str:
    """Return the `scores` line that the measured outputs support, or a placeholder if they support none."""
    if _sum_to_one(values):
        return 'scores = "softmax"'
    if is_saturating(values):
        return 'scores = "sigmoid"'
    is_log_softmax = values.max() <= 0 and _sum_to_one(np.exp(values))
    if is_log_softmax or (values.min() < 0 < values.max() and np.abs(values).max() > _MAX_TANH):
        return 'scores = "logits"  # if the last layer has no activation, or a log-softmax'
    if are_probabilities(values):
        return (
            'scores = "<sigmoid or logits>"  # "sigmoid" for probabilities; "logits" only with no activation'
        )
    return (
        'scores = "<logits, sigmoid or softmax>"  # "logits" only with no activation; the others need `scale`'
    )


def _resolve_class_names(
    config: ModelConfig, exported_names: Sequence[Sequence[str]], count: int
) -> tuple[str, ...]:
    candidates = {
        _deduplicate_names(names) for names in exported_names if len(names) == count < 2 * len(set(names))
    }
    exported = candidates.pop() if len(candidates) == 1 else ()
    if config.classes is None:
        return exported
    classes = _deduplicate_names(config.classes)
    if len(classes) != count or len(set(classes)) != count:
        raise UnusableModel(
            "BAD_CONFIG",
            f"`classes` in {FILE_NAME} has {len(set(classes))} names, but the model has "
            f"{count} classes (0 to {count - 1}).",
        )
    if set(exported) == set(classes) and exported != classes:
        raise UnusableModel(
            "BAD_CONFIG", f"The signature gives its classes in another order than `classes`: {exported[:30]}."
        )
    return classes


def _deduplicate_names(names: Sequence[str]) -> tuple[str, ...]:
    """Append the index to repeated names, as in ImageNet's `crane (134)` and `crane (517)`."""
    counts = Counter(names)
    return tuple(f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names))


def _find_output_ops(graph: InlinedGraph) -> list[tf.Operation]:
    """Return the ops from the output down to the last weighted layers."""
    reachable, output_ops = {graph.output.op}, []
    for op in reversed(graph.ops):
        if op in reachable:
            output_ops.append(op)
            if not op.type.startswith(WEIGHTED):
                reachable.update(tensor.op for tensor in graph.get_data_inputs(op))
    return output_ops


def _infer_activation_from_graph(
    config: ModelConfig, graph: InlinedGraph, output_ops: list[tf.Operation], values: np.ndarray
) -> OutputActivation | None:
    last, width = skip_reshapes(graph, graph.output).op, values.shape[1]
    if ranking := _find_ranking_op(graph, graph.output.op):
        raise IncompleteConfigError(
            f"The output is ranked by {describe_op(ranking)}, so its columns are not classes. Select or "
            "export a signature or output that holds every class's score in class order.",
            'signature = "<its name>"',
            'output = "<its name>"',
        )
    if last.type == "Softmax" and width == 1:
        raise UnusableModel("NOT_A_CLASSIFIER", "It ends in a softmax over one output, which is always 1.")
    if last.type == "Sigmoid":
        return "sigmoid"
    if _sum_to_one(values, graph.precision):
        return "softmax"
    if _is_logit_tensor(graph, graph.output):
        return "logits"
    return _probe_output_activation(
        config, graph, [op for op in output_ops if op.type in _OUTPUT_ACTIVATION_OPS], width
    )


def _find_ranking_op(graph: InlinedGraph, last: tf.Operation) -> tf.Operation | None:
    """Return an op above the last layer that selects or sorts scores by value."""
    pending, seen = [last], set()
    while pending:
        op = pending.pop()
        if op in seen or op.type.startswith(WEIGHTED) or op.type in (*_POOLING_OPS, "Sum"):
            continue
        seen.add(op)
        if op.type in _RANKING_OPS or (
            op.type == "Max" and skip_reshapes(graph, op.inputs[0]).op.type == "Softmax"
        ):
            return op
        # Indices computed from the input, such as the last token's position, are not a ranking.
        pending += [tensor.op for tensor in graph.get_data_inputs(op) if graph.is_learned(tensor)]
    return None


def _sum_to_one(values: np.ndarray, precision: Precision = FLOAT32) -> bool:
    is_normalized = np.allclose(values.sum(axis=1), 1, atol=precision.sum_tolerance)
    return values.shape[1] > 1 and are_probabilities(values) and is_normalized


def _is_logit_tensor(graph: InlinedGraph, tensor: tf.Tensor) -> bool:
    op, sources = tensor.op, graph.get_data_inputs(tensor.op)
    if op.type.startswith(WEIGHTED):
        return True
    if op.type == "GatherV2" and op.get_attr("batch_dims"):  # One token's logits, as in GPT-2.
        return _is_logit_tensor(graph, op.inputs[0])
    if op.type == "Log":
        return skip_reshapes(graph, op.inputs[0]).op.type == "Softmax"
    is_linear = op.type in _LOGIT_PRESERVING_OPS and (op.type not in ("Mul", "RealDiv") or len(sources) == 1)
    is_float = all(source.dtype.is_floating for source in sources)
    return (
        is_linear
        and is_float
        and bool(sources)
        and all(_is_logit_tensor(graph, source) for source in sources)
    )


def _probe_output_activation(
    config: ModelConfig, graph: InlinedGraph, activation_ops: list[tf.Operation], width: int
) -> OutputActivation | None:
    """Feed known probabilities to the final softmax or sigmoid ops, and check that they reach the output."""
    if len({op.type for op in activation_ops}) != 1:
        return None
    tensors, scales = [op.outputs[0] for op in activation_ops], []
    for probability in (0.2, 0.7):
        feeds = {}
        for tensor, example in zip(tensors, graph.run(tensors), strict=True):
            feeds[tensor] = np.full_like(example, probability)
            if tensor.op.type == "Softmax" and width == 1:
                if example.size != 2:
                    return None
                feeds[tensor].flat[0] = 1 - probability  # The second of two classes is a sigmoid.
        scales += (np.ravel(graph.run(graph.output, feeds)).astype(np.float64) / probability).tolist()
    if not (scales[0] > 0 and np.allclose(scales, scales[0], rtol=graph.precision.scale_tolerance)):
        return None
    if not np.isclose(scales[0], config.scale, rtol=graph.precision.scale_tolerance):
        raise IncompleteConfigError(
            f"The output is a {activation_ops[0].type.lower()} times {scales[0]:.4g}, which may be a "
            "probability or a regression estimate. Only a probability can be explained.",
            f"scale = {scales[0]:.4g}  # if it is one",
        )
    return "sigmoid" if activation_ops[0].type == "Sigmoid" or width == 1 else None


def _infer_activation_from_values(
    signature: Signature, values: np.ndarray, precision: Precision
) -> OutputActivation | None:
    """For an opaque graph. Descending scores beside another output may be top-k scores, and give None."""
    may_be_ranked = bool(signature.other_outputs) and (np.diff(values, axis=1) <= 0).all()
    if may_be_ranked:
        return None
    if values.shape[1] == 1 and are_probabilities(values):
        return "sigmoid"
    return "softmax" if _sum_to_one(values, precision) else None
