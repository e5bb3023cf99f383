"""Converts a whole ONNX model to a `tf.Module`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import tensorflow as tf

from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.importing.onnx_graph.fixed_batch import BatchAdapter, find_batch_error
from whyserve_server.importing.onnx_graph.interpreter import FAILED, Interpreter
from whyserve_server.importing.onnx_graph.loading import load_model
from whyserve_server.importing.onnx_graph.nodes import MIN_OPSET, STANDARD_DOMAINS
from whyserve_server.importing.onnx_graph.values import (
    TRACE_STATE,
    TraceState,
    UnsupportedNode,
    convert_dtype,
    to_tensor,
    widen_dtype,
)


class ConvertedGraph(tf.Module):
    """An ONNX graph as a TensorFlow function. Inputs and outputs keep ONNX's names and layouts.

    Outputs in 16-bit floats become float32.
    `has_fixed_batch` means that the model was exported for a batch size of 1, which is made dynamic.
    """

    def __init__(self, model: onnx.ModelProto, has_fixed_batch: bool = False) -> None:
        super().__init__(name="onnx")
        specs = _read_input_specs(model.graph)
        if has_fixed_batch:
            specs = {name: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
        output_names, opset = [output.name for output in model.graph.output], _read_opset(model)

        def build_outputs(*tensors: tf.Tensor) -> list[tf.Tensor]:
            inputs = {
                name: tf.cast(tensor, widen_dtype(tensor.dtype))
                for name, tensor in zip(specs, tensors, strict=True)
            }
            interpreter = Interpreter(opset, BatchAdapter(inputs) if has_fixed_batch else None)
            outputs = interpreter.convert_graph(model.graph, inputs)
            for name, value in zip(output_names, outputs, strict=True):
                if isinstance(value, list):
                    interpreter.unsupported.setdefault("an output that is a sequence", []).append(name)
            _raise_for_failures(interpreter, has_fixed_batch)
            assert not any(value is FAILED for value in outputs)
            return [to_tensor(value) for value in outputs]

        with TRACE_STATE.set(state := TraceState()):
            self._function = tf.function(build_outputs, autograph=False).get_concrete_function(
                *specs.values()
            )
        self.weights = list(state.variables.values())
        # Attributes of a tf.Module are wrapped for checkpointing, and these hold no weights.
        self.__dict__.update(input_specs=specs, output_names=output_names)

    input_specs: dict[str, tf.TensorSpec]
    output_names: list[str]

    def __call__(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        tensors = [tf.convert_to_tensor(inputs[name], spec.dtype) for name, spec in self.input_specs.items()]
        return dict(zip(self.output_names, self._function(*tensors), strict=True))


def convert_onnx(
    path: Path, input_shapes: Mapping[str, Sequence[int | None]] | None = None
) -> ConvertedGraph:
    """Convert the ONNX file at `path`. The first axis of every input of the result is dynamic.

    `input_shapes` replaces the declared shapes of the inputs that it names.
    """
    model = load_model(path)
    for value in model.graph.input:
        if input_shapes and value.name in input_shapes:
            element_type = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, input_shapes[value.name]))
    specs = _read_input_specs(model.graph)
    batch_sizes = {name: spec.shape[0] for name, spec in specs.items() if spec.shape.rank}
    if all(size is None for size in batch_sizes.values()):
        return ConvertedGraph(model)
    if len(batch_sizes) < len(specs) or set(batch_sizes.values()) != {1}:
        shapes = ", ".join(f"`{name}` has shape {spec.shape}" for name, spec in specs.items())
        raise _make_batch_error(f"the first axis must be dynamic in all inputs or 1 in all, but {shapes}")
    graph = ConvertedGraph(model, has_fixed_batch=True)
    if cause := find_batch_error(graph, graph.input_specs):
        raise _make_batch_error(cause)
    return graph


def _read_opset(model: onnx.ModelProto) -> int:
    versions = [item.version for item in model.opset_import if item.domain in STANDARD_DOMAINS]
    opset = max(versions, default=MIN_OPSET)
    if opset < MIN_OPSET:
        raise _make_unsupported_error(f"opset {opset} (the minimum is {MIN_OPSET})")
    return opset


def _read_input_specs(graph: onnx.GraphProto) -> dict[str, tf.TensorSpec]:
    weight_names, specs = {tensor.name for tensor in graph.initializer}, {}
    for value in (value for value in graph.input if value.name not in weight_names):
        tensor_type = value.type.tensor_type
        if not tensor_type.HasField("shape"):
            raise _make_unsupported_error(f"the input `{value.name}`, which is not a tensor of known rank")
        shape = [size.dim_value if size.dim_value > 0 else None for size in tensor_type.shape.dim]
        try:
            specs[value.name] = tf.TensorSpec(shape, convert_dtype(tensor_type.elem_type))
        except UnsupportedNode as error:
            raise _make_unsupported_error(f"the input `{value.name}` with {error}") from None
    return specs


def _raise_for_failures(interpreter: Interpreter, has_fixed_batch: bool) -> None:
    def describe_failures(failures: dict[str, list[str]]) -> str:
        return "; ".join(
            f"{cause} (`{names[0]}`{f' and {len(names) - 1} more' if names[1:] else ''})"
            for cause, names in failures.items()
        )

    if interpreter.unsupported:
        raise _make_unsupported_error(describe_failures(interpreter.unsupported))
    if interpreter.invalid and has_fixed_batch:
        raise _make_batch_error(describe_failures(interpreter.invalid))
    if interpreter.invalid:
        raise InvalidInput(
            "INVALID_ONNX",
            f"TensorFlow rejects nodes of the graph: {describe_failures(interpreter.invalid)}.",
        )


def _make_unsupported_error(features: str) -> UnusableModel:
    return UnusableModel(
        "UNSUPPORTED_ONNX", f"The ONNX graph has no exact conversion. Unsupported: {features}."
    )


def _make_batch_error(cause: str) -> UnusableModel:
    return UnusableModel(
        "FIXED_BATCH_SIZE",
        f"The ONNX graph has a fixed batch size that cannot be made dynamic: {cause}. "
        "Export it with a dynamic batch axis.",
    )
