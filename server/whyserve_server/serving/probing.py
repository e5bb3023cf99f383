"""Runs a signature on synthetic inputs, and distinguishes a broken graph from a rejected input."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_server.errors import UnusableModel
from whyserve_server.graph.op_types import has_side_effects
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.tf_internals import get_function_def
from whyserve_server.serving.predicting.predictor import Arrays

# TensorFlow's status codes do not separate these from errors that an input causes.
_INPUT_INDEPENDENT_ERROR = re.compile(
    r"platforms required by the module|No OpKernel was registered|No registered '\w+' OpKernel"
    r"|Op type not registered|Cannot assign a device|only supports (the )?ND?HWC|callback .* is not found"
    r"|Could not find variable|uninitialized value|Table not initialized|unsupported operations"
    r"|Cannot deserialize computation|XlaCallModuleOp with version"
)
_LOOP_OP_TYPES = {"While", "StatelessWhile", "NextIteration"}
_LOOP_TIMEOUT_MILLISECONDS = 60_000
_MAX_INPUT_ELEMENTS = 2**24
# (size of an unknown dimension, numeric value, string value). An empty string is a valid tf.Example.
_SYNTHETIC_VALUES = ((32, 1, b"a b c d e f g h"), (1, 0, b""), (224, 1, b"1"))


@dataclass(frozen=True)
class ProbeResult:
    """`inputs` gave finite outputs, unless there is a `problem`. Both are empty if nothing could be run."""

    inputs: Arrays | None = None
    problem: str = ""


def probe_signature(servable: Servable, name: str, example: Arrays | None = None) -> ProbeResult:
    """Run the signature on `example`, or else on synthetic inputs. Raise `UnusableModel` if it cannot run.

    A signature with side effects, such as a counter, is not run.
    """
    definition = servable.signatures[name]
    if not all(
        info.name and info.dtype for info in (*definition.inputs.values(), *definition.outputs.values())
    ):
        return ProbeResult()  # Composite tensors.
    # In the order that Predict uses, so that both share one optimized graph.
    fetches = [info.name for _, info in sorted(definition.outputs.items())]
    ops = _find_required_ops(servable.graph, fetches)
    nodes = list(_iterate_nodes(servable.graph, ops))
    _require_supported_platform(nodes)
    result, op_types = ProbeResult(), {node.op for node in nodes}
    if fetches and not has_side_effects(op_types):
        for inputs in _generate_inputs(definition, example):
            feeds = {info.name: inputs[alias] for alias, info in sorted(definition.inputs.items())}
            has_loop = inputs is not example and bool(op_types & _LOOP_OP_TYPES)
            if not (problem := _run_probe(servable, fetches, feeds, has_loop=has_loop)):
                return ProbeResult(inputs)
            result = result if result.problem else ProbeResult(problem=problem)
    _require_restored_variables(servable, ops)
    return result


def _run_probe(servable: Servable, fetches: list[str], feeds: Arrays, *, has_loop: bool) -> str:
    """Return why the run failed, or an empty string."""
    try:
        if has_loop:  # It may not terminate for a synthetic input, and only `Session.run` takes a timeout.
            options = tf.compat.v1.RunOptions(timeout_in_ms=_LOOP_TIMEOUT_MILLISECONDS)
            servable.session.run(fetches, feeds, options=options)
        outputs = servable.run_unchecked(fetches, feeds)
    except tf.errors.OpError as error:
        lines = error.message.strip().splitlines() or [type(error).__name__]
        if cause := next(filter(_INPUT_INDEPENDENT_ERROR.search, lines), None):
            raise _create_not_servable_error(cause.strip()[:300]) from None
        return lines[0][:300]
    except (ValueError, TypeError) as error:  # TensorFlow's Python layer rejected the feeds.
        return str(error)[:300]
    has_nan = any(output.dtype.kind == "f" and np.isnan(output).any() for output in outputs)
    return "The output contains NaN." if has_nan else ""


def _generate_inputs(definition: Any, example: Arrays | None) -> Iterator[Arrays]:
    if example is not None:
        yield example
    for unknown_size, number, string in _SYNTHETIC_VALUES:
        inputs = {}
        for alias, info in definition.inputs.items():
            dtype = tf.as_dtype(info.dtype).base_dtype
            sizes = [-1] if info.tensor_shape.unknown_rank else [dim.size for dim in info.tensor_shape.dim]
            shape = [size if size >= 0 else unknown_size if axis else 1 for axis, size in enumerate(sizes)]
            if not dtype.is_numpy_compatible or np.prod(shape, dtype=float) > _MAX_INPUT_ELEMENTS:
                break
            inputs[alias] = np.full(shape, string if dtype == tf.string else number, dtype.as_numpy_dtype)
        else:
            yield inputs


def _find_required_ops(graph: tf.Graph, fetches: list[str]) -> set[tf.Operation]:
    ops, pending = set(), [graph.get_tensor_by_name(name).op for name in fetches]
    while pending:
        if (op := pending.pop()) not in ops:
            ops.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return ops


def _iterate_nodes(graph: tf.Graph, ops: set[tf.Operation]) -> Iterator[Any]:
    """Yield the NodeDefs of `ops`, except the large constants, and of every function that they call."""
    pending, visited_functions = [op.node_def for op in ops if op.type != "Const"], set[str]()
    while pending:
        yield (node := pending.pop())
        for value in node.attr.values():
            for name in (
                {function.name for function in (value.func, *value.list.func)} - visited_functions - {""}
            ):
                visited_functions.add(name)
                pending += get_function_def(graph, name).node_def


def _require_supported_platform(nodes: list[Any]) -> None:
    """Check JAX exports statically, as a synthetic input may be rejected before it reaches the module."""
    available = {"CPU", *(("CUDA", "ROCM") if tf.config.get_visible_devices("GPU") else ())}
    for node in nodes:
        if node.op == "XlaCallModule" and not node.attr["disabled_checks"].list.s:
            platforms = {platform.decode().upper() for platform in node.attr["platforms"].list.s}
            if platforms and not platforms & available:
                raise _create_not_servable_error(
                    f"It was exported for {', '.join(sorted(platforms))}, and the server runs on "
                    f"{', '.join(sorted(available))}. Export it for that platform too."
                )


def _require_restored_variables(servable: Servable, ops: set[tf.Operation]) -> None:
    with servable.graph.as_default():
        check_ops: Mapping[str, Any] = {
            "VarHandleOp": lambda handle: tf.raw_ops.VarIsInitializedOp(resource=handle),
            "VariableV2": lambda reference: tf.raw_ops.IsVariableInitialized(ref=reference),
        }
        checks = [check_ops[op.type](op.outputs[0]) for op in ops if op.type in check_ops]
    if checks and not any(servable.run_once(checks, {})):
        raise _create_not_servable_error(
            "Its variables are missing. Check that `variables/` was copied whole."
        )


def _create_not_servable_error(cause: str) -> UnusableModel:
    return UnusableModel("NOT_SERVABLE", f"It cannot run on this server. {cause}")
