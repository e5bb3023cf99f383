"""Channel propagation rules by op type. An op without a rule freezes all its input channels."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from whyserve_server.graph.channels.tracer import TracedAxis, Tracer

Rule = Callable[[Tracer, tf.Operation], list[TracedAxis]]
"""Returns the traced axes of the op's output."""


def trace_op(tracer: Tracer, op: tf.Operation) -> None:
    if op.type in ("Fill", "RandomUniform") and op.inputs[0].op.type == "Shape":  # As in TF1's dropout.
        tracer.traced[op.outputs[0].name] = tracer.get_axes(op.inputs[0].op.inputs[0])
    elif op.type not in ("Shape", "ShapeN", "Rank") and any(
        tensor.name in tracer.traced for tensor in op.inputs
    ):
        axes = _RULES.get(op.type, _trace_unsupported)(tracer, op)
        for output in op.outputs if op.type == "Split" else op.outputs[:1]:
            if any(axis is not None for axis in axes):
                tracer.traced[output.name] = axes


def _trace_unsupported(
    tracer: Tracer, op: tf.Operation, reason: str = "has no pruning rule"
) -> list[TracedAxis]:
    for tensor in op.inputs:
        tracer.freeze_axes(tracer.traced.get(tensor.name, ()), op, reason)
    return []


def _trace_identity(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    return tracer.traced.get(op.inputs[0].name, [])


def _trace_broadcast(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    shape = tracer.get_shape(op.outputs[0])
    columns: list[list[TracedAxis]] = [[] for _ in shape]
    for tensor in op.inputs:
        for reverse_index, (axis, size) in enumerate(
            zip(tracer.get_axes(tensor)[::-1], tracer.get_shape(tensor)[::-1], strict=False), 1
        ):
            if size == shape[-reverse_index]:
                columns[-reverse_index].append(axis)
    return [tracer.merge_axes(column, op) for column in columns]


def _get_channel_axis(op: tf.Operation) -> int:
    return 1 if op.node_def.attr["data_format"].s.startswith(b"NC") else -1


def _freeze_other_axes(
    tracer: Tracer, op: tf.Operation, index: int, channels: TracedAxis
) -> list[TracedAxis]:
    """Return output axes with `channels` at `index`, and freeze the other axes of the op's input."""
    others = tracer.get_axes(op.inputs[0])
    others[index] = None
    tracer.freeze_axes(others, op)
    result: list[TracedAxis] = [None] * len(others)
    result[index] = channels
    return result


def _trace_spatial(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    index = _get_channel_axis(op)
    if "Pool" in op.type and op.get_attr("ksize")[index] != 1:
        return _trace_unsupported(tracer, op, "mixes its channels")
    return _freeze_other_axes(tracer, op, index, tracer.get_axes(op.inputs[0])[index])


def _trace_per_channel(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    if op.node_def.attr["is_training"].b:  # Keras 2 exports LayerNorm this way.
        return _trace_unsupported(tracer, op, "mixes its channels")
    axes, index = tracer.get_axes(op.inputs[0]), _get_channel_axis(op)
    axes[index] = tracer.merge_axes(
        [axes[index], *(tracer.get_axes(vector)[0] for vector in op.inputs[1:])], op
    )
    return axes


def _trace_convolution(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    data, kernel = op.inputs
    index, (*window, input_channels, output_channels), shape = (
        _get_channel_axis(op),
        tracer.get_axes(kernel),
        tracer.get_shape(kernel),
    )
    if kernel.op in tracer.dynamic or tracer.get_shape(data)[index] != shape[-2]:
        return _trace_unsupported(tracer, op, "processes its channels in groups")
    tracer.freeze_axes(window, op)
    channels = tracer.merge_axes([tracer.get_axes(data)[index], input_channels], op)
    if op.type == "DepthwiseConv2dNative":
        tracer.freeze_axes([output_channels], op)
        tracer.summed[op] = math.prod(shape[:-2]), []
        return _freeze_other_axes(
            tracer, op, index, None if channels is None else np.repeat(channels, shape[-1])
        )
    tracer.add_consumer(op, 0, [index % len(shape)], input_channels)
    tracer.add_producer(op, [output_channels])
    tracer.summed[op] = math.prod(shape[:-1]), [channels]
    return _freeze_other_axes(tracer, op, index, output_channels)


def _trace_product(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    *operands, result = _get_subscripts(tracer, op)
    axes_by_letter, sizes = defaultdict(list), {}
    for tensor, letters in zip(op.inputs, operands, strict=True):
        for letter, axis, size in zip(
            letters, tracer.get_axes(tensor), tracer.get_shape(tensor), strict=True
        ):
            if size != 1:
                axes_by_letter[letter].append(axis)
                sizes[letter] = size
    tied = {letter: tracer.merge_axes(axes, op) for letter, axes in axes_by_letter.items()}
    summed = [letter for letter in tied if letter not in result]
    tracer.summed[op] = math.prod(sizes[letter] for letter in summed), [tied[letter] for letter in summed]
    weights = [index for index, tensor in enumerate(op.inputs) if tensor.op not in tracer.dynamic]
    if (
        len(operands) == 2
        and len(weights) == 1
        and summed
        and all(len(axes_by_letter[subscript]) == 2 for subscript in summed)
    ):
        (weight,) = weights
        weight_axes = dict(zip(operands[weight], tracer.get_axes(op.inputs[weight]), strict=True))
        summed.sort(key=operands[weight].index)
        tracer.add_consumer(
            op,
            1 - weight,
            [operands[1 - weight].index(subscript) for subscript in summed],
            weight_axes[summed[0]],
        )
        tracer.add_producer(op, (axis for letter, axis in weight_axes.items() if letter in result))
        summed = summed[1:]  # Of the axes (heads, head size), only heads are pruned.
    tracer.freeze_axes((tied[letter] for letter in summed), op)
    return [tied.get(letter) for letter in result]


def _get_subscripts(tracer: Tracer, op: tf.Operation) -> list[str]:
    """Return the einsum subscripts of each operand, followed by those of the output."""
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        left, right = (
            letters[:: -1 if op.get_attr(flag) else 1]
            for letters, flag in zip(("ij", "jk"), flags, strict=True)
        )
        equation = f"...{left},...{right}->...ik"
    parts = zip(equation.replace("->", ",").split(","), [*op.inputs, op.outputs[0]], strict=True)
    return [
        part.replace("...", "9876543210"[7 + len(part) - len(tracer.get_shape(tensor)) :])
        for part, tensor in parts
    ]


def _trace_reshape(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    axes, before, after = (
        tracer.get_axes(op.inputs[0]),
        *(tracer.shapes[tensor.name] for tensor in (op.inputs[0], op.outputs[0])),
    )
    result: list[TracedAxis] = [None] * after.shape[1]
    for sources, targets in _match_axes(before, after):
        first = next((index for index in sources if axes[index] is not None), None)
        if first is None or (channel_ids := axes[first]) is None:
            continue
        tracer.freeze_axes(
            (axes[index] for index in sources if index != first), op, "merges its channels with others"
        )
        if np.ptp(before[:, sources], axis=0).any() or min(len(sources), len(targets)) > 1:
            tracer.freeze_axes([channel_ids], op, "mixes its channels with the batch or spatial axes")
        elif len(targets) == 1:  # As in flattening, and in joining heads.
            spread = channel_ids.reshape([-1 if index == first else 1 for index in sources])
            result[targets[0]] = np.broadcast_to(spread, before[0, sources]).ravel()
        else:  # As in splitting into heads.
            result[targets[0]] = tracer.merge_axes(list(channel_ids.reshape(after[0, targets[0]], -1).T), op)
    return result


def _match_axes(before: np.ndarray, after: np.ndarray) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the groups of input and output axes that a reshape maps to each other, ignoring size 1."""
    pending = [np.flatnonzero((shapes != 1).any(0)).tolist() for shapes in (before, after)]
    while all(pending):
        runs = [pending[0].pop(0)], [pending[1].pop(0)]
        while (excess := before[:, runs[0]].prod(1) - after[:, runs[1]].prod(1)).any():
            side = int(excess[excess != 0][0] > 0)
            runs[side].append(pending[side].pop(0))
        yield runs


def _trace_transpose(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    return [tracer.get_axes(op.inputs[0])[index] for index in tracer.get_argument(op, 1)]


def _freeze_axes(tracer: Tracer, op: tf.Operation, frozen_axes: np.ndarray | list[int]) -> list[TracedAxis]:
    axes = tracer.get_axes(op.inputs[0])
    for index in frozen_axes:
        tracer.freeze_axes([axes[index]], op)
        axes[index] = None
    return axes


def _trace_reduction(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    reduced = tracer.get_argument(op, 1).ravel() % len(tracer.get_shape(op.inputs[0]))
    axes = _freeze_axes(tracer, op, reduced)
    return [axis for index, axis in enumerate(axes) if op.get_attr("keep_dims") or index not in reduced]


def _trace_concatenation(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    parts = op.inputs[:-1]
    axis_index = int(tracer.get_argument(op, -1)) % len(tracer.get_shape(parts[0]))
    columns = list(zip(*map(tracer.get_axes, parts), strict=True))
    result = [
        None if index == axis_index else tracer.merge_axes(column, op) for index, column in enumerate(columns)
    ]
    if np.ptp(tracer.shapes[op.outputs[0].name][:, axis_index]):
        tracer.freeze_axes(columns[axis_index], op, "concatenates its channels along a variable axis")
    elif any(axis is not None for axis in columns[axis_index]):
        part_axes = zip(columns[axis_index], parts, strict=True)  # Channel id 0 is always frozen.
        result[axis_index] = np.concatenate(
            [
                np.zeros(tracer.get_shape(part)[axis_index], int) if part_axis is None else part_axis
                for part_axis, part in part_axes
            ]
        )
    return result


def _trace_split(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    """Couple the parts so that they stay equally wide, as a fused query, key and value layer needs."""
    axes, axis_index = tracer.get_axes(op.inputs[1]), int(tracer.get_argument(op, 0))
    if (channel_ids := axes[axis_index]) is not None:
        axes[axis_index] = tracer.merge_axes(np.split(channel_ids, len(op.outputs)), op)
    return axes


def _trace_slice(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    """Propagate axes that are not sliced, as in `states[:, 0]`, and freeze the others."""
    axes, result, strides = tracer.get_axes(op.inputs[0]), list[TracedAxis](), tracer.get_argument(op, 3)
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks = np.array([op.get_attr(f"{name}_mask") for name in names]) >> np.arange(len(strides))[:, None] & 1
    for index, (from_start, to_end, is_ellipsis, is_new, is_index) in enumerate(masks):
        if is_ellipsis:
            taken = len(axes) - int(np.sum(1 - masks[index + 1 :, 3]))
            result, axes = result + axes[:taken], axes[taken:]
        elif is_new:
            result.append(None)
        elif from_start and to_end and not is_index and strides[index] == 1:
            result.append(axes.pop(0))
        else:
            tracer.freeze_axes([axes.pop(0)], op, "selects a subset of its channels")
            result += [] if is_index else [None]
    return result + axes


def _trace_lookup(tracer: Tracer, op: tf.Operation) -> list[TracedAxis]:
    index = int(tracer.get_argument(op, 2)) if op.type == "GatherV2" else 0
    if op.node_def.attr["batch_dims"].i or index < 0 or op.inputs[1].name in tracer.traced:
        return _trace_unsupported(tracer, op)
    axes = tracer.traced[op.inputs[0].name]
    tracer.freeze_axes([axes[index]], op, "selects a subset of its channels")
    if op.inputs[0].op not in tracer.dynamic:
        tracer.add_producer(op, axes[index + 1 :])
    return [*axes[:index], *tracer.get_axes(op.inputs[1]), *axes[index + 1 :]]


_TYPES: dict[Rule, str] = {
    _trace_identity: "Identity ReadVariableOp StopGradient Cast Snapshot CheckNumerics ZerosLike OnesLike "
    "Relu Relu6 LeakyRelu Sigmoid Tanh Elu Selu Softplus Softsign Exp Expm1 Log Log1p Erf Erfc Square Sqrt "
    "Neg Abs Sign Rsqrt Reciprocal Floor LogicalNot",
    _trace_broadcast: "Add AddV2 AddN Sub Mul RealDiv DivNoNan Pow Minimum Maximum SquaredDifference "
    "ClipByValue Greater GreaterEqual Less LessEqual Equal NotEqual SelectV2",
    _trace_spatial: "MaxPool AvgPool MaxPool3D AvgPool3D SpaceToBatchND BatchToSpaceND ResizeBilinear "
    "ResizeNearestNeighbor",
    _trace_per_channel: "BiasAdd FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    _trace_convolution: "Conv2D Conv3D DepthwiseConv2dNative",
    _trace_product: "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    _trace_reshape: "Reshape Squeeze ExpandDims",
    _trace_transpose: "Transpose",
    _trace_reduction: "Mean Sum Max Min",
    _trace_concatenation: "ConcatV2",
    _trace_split: "Split",
    _trace_slice: "StridedSlice",
    _trace_lookup: "ResourceGather GatherV2 Gather",
    lambda tracer, op: _freeze_axes(tracer, op, [-1]): "Softmax LogSoftmax",
    lambda tracer, op: _freeze_axes(
        tracer, op, np.flatnonzero(tracer.get_argument(op, 1).any(1))
    ): "Pad PadV2 MirrorPad",
}
_RULES = {kind: rule for rule, kinds in _TYPES.items() for kind in kinds.split()}
