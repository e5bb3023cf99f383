"""Classify, Regress and MultiInference: the RPCs that take tf.Examples, with TF-Serving's checks.

A signature's `method_name` is not checked. That is TF-Serving's default, and TF2 exports depend on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import classification_pb2, inference_pb2, regression_pb2

from whyserve_server.errors import Exhausted
from whyserve_server.graph.tf_internals import DataType
from whyserve_server.serving.predicting.predictor import (
    DEFAULT_SIGNATURE,
    Arrays,
    ModelHandle,
    make_tf_serving_error,
)

EXAMPLE_METHODS = ("Classify", "Regress", "MultiInference")
EXAMPLES_INPUT = "inputs"
_BYTES_PER_ELEMENT = 32  # The overhead of one example in a string tensor, or of one class in a response.


class _TaskType(NamedTuple):
    """`select_outputs` validates a SignatureDef. `write_result` takes (outputs, example count, message)."""

    select_outputs: Callable[[Any], list[str]]
    write_result: Callable[[Arrays, int, Any], None]
    response_type: Any
    result_field: str


def get_model_spec(method: str, request: Any) -> Any:
    """Return the ModelSpec that selects the version. For MultiInference, that is the first task's."""
    holders = request.tasks if method == "MultiInference" else [request]
    if not (holders and holders[0].HasField("model_spec")):
        raise make_tf_serving_error("Missing ModelSpec")
    return holders[0].model_spec


def run_example_request(method: str, request: Any, handle: ModelHandle, max_bytes: int) -> Any:
    """Run `request`, of an RPC in `EXAMPLE_METHODS`, on `handle`, and return the response message.

    `max_bytes` limits the examples after the context is copied into each, and the results.
    """
    if method == "MultiInference":
        response: Any = inference_pb2.MultiInferenceResponse()
        tasks = []
        for signature, task_type, aliases in _validate_tasks(request.tasks, handle):
            task_response = response.results.add(model_spec=_build_model_spec(handle, signature))
            tasks.append((signature, task_type, aliases, getattr(task_response, task_type.result_field)))
    else:
        signature = request.model_spec.signature_name or DEFAULT_SIGNATURE
        if signature not in handle.signatures:
            raise make_tf_serving_error(f"No signature was found with the name: {signature}")
        task_type = _TASK_TYPES[f"tensorflow/serving/{method.lower()}"]
        response = task_type.response_type(model_spec=_build_model_spec(handle, signature))
        aliases = task_type.select_outputs(handle.signatures[signature])
        tasks = [(signature, task_type, aliases, response.result)]
    examples, result_bytes = serialize_examples(request.input, max_bytes), 0
    for signature, task_type, aliases, result in tasks:
        outputs = handle.run(signature, {EXAMPLES_INPUT: examples}, aliases)
        result_bytes += _BYTES_PER_ELEMENT * max(output.size for output in outputs.values())
        _check_size(f"The results of {len(examples):,} examples", result_bytes, max_bytes)
        task_type.write_result(outputs, len(examples), result)
    return response


def _build_model_spec(handle: ModelHandle, signature: str) -> dict[str, Any]:
    return {"name": handle.name, "version": {"value": handle.version}, "signature_name": signature}


def _validate_tasks(tasks: Any, handle: ModelHandle) -> list[tuple[str, _TaskType, list[str]]]:
    """Return (signature name, task type, output aliases) for each InferenceTask."""
    validated: dict[str, tuple[str, _TaskType, list[str]]] = {}
    for task in tasks:
        if not task.model_spec.name:
            raise make_tf_serving_error("Found ModelSpec with an empty model name.")
        if task.model_spec.name != tasks[0].model_spec.name:
            raise make_tf_serving_error(
                "All ModelSpecs in a MultiInferenceRequest must access the same model name."
            )
        if (signature := task.model_spec.signature_name or DEFAULT_SIGNATURE) in validated:
            raise make_tf_serving_error(f"Duplicate evaluation of signature: {signature}")
        if signature not in handle.signatures:
            raise make_tf_serving_error(f"Requested signature not found in model graph: {signature}")
        if (task_type := _TASK_TYPES.get(task.method_name)) is None:
            raise make_tf_serving_error(
                f"Unsupported signature method_name: {task.method_name}", "UNIMPLEMENTED"
            )
        validated[signature] = signature, task_type, task_type.select_outputs(handle.signatures[signature])
    return list(validated.values())


def get_example_list(request_input: Any) -> Any:
    has_context = request_input.HasField("example_list_with_context")
    return request_input.example_list_with_context if has_context else request_input.example_list


def serialize_examples(request_input: Any, max_bytes: int) -> np.ndarray:
    """Return the string tensor of an Input. The context is prepended, so an example's features win."""
    has_context = request_input.HasField("example_list_with_context")
    example_list = get_example_list(request_input)
    if not (count := len(example_list.examples)):
        raise make_tf_serving_error("Input is empty.")
    context = example_list.context.SerializeToString() if has_context else b""
    _check_size(f"{count:,} examples", count * (len(context) + _BYTES_PER_ELEMENT), max_bytes)
    return np.array([context + example.SerializeToString() for example in example_list.examples], object)


def _check_size(subject: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise Exhausted(
            "BODY_TOO_LARGE",
            f"{subject} expand to {byte_count:,} bytes; `max_message_bytes` is {max_bytes:,}.",
        )


def _select_classification_outputs(definition: Any) -> list[str]:
    if len(definition.inputs) != 1:
        raise make_tf_serving_error("Expected one input Tensor.")
    if len(definition.outputs) not in (1, 2):
        raise make_tf_serving_error(f"Expected one or two output Tensors, found {len(definition.outputs)}")
    if EXAMPLES_INPUT not in definition.inputs:
        raise make_tf_serving_error(f"No classification inputs found in SignatureDef: {definition}")
    if not (aliases := [alias for alias in ("classes", "scores") if alias in definition.outputs]):
        raise make_tf_serving_error(
            'Expected classification signature outputs to contain at least one of "classes" or "scores". '
            f"Signature was: {definition}"
        )
    return aliases


def _select_regression_outputs(definition: Any) -> list[str]:
    for side, tensors in (("input", definition.inputs), ("output", definition.outputs)):
        if len(tensors) != 1:
            raise make_tf_serving_error(f"Expected one {side} Tensor.")
    for alias, tensors in ((EXAMPLES_INPUT, definition.inputs), ("outputs", definition.outputs)):
        if alias not in tensors:
            raise make_tf_serving_error(f"No regression {alias} found in SignatureDef: {definition}")
    return ["outputs"]


def _write_classifications(outputs: Arrays, example_count: int, result: Any) -> None:
    for alias, expected_type in (("classes", "DT_STRING"), ("scores", "DT_FLOAT")):
        if (output := outputs.get(alias)) is None:
            continue
        if output.ndim != 2:
            raise make_tf_serving_error(
                f"Expected Tensor shape: [batch_size num_classes] but got {_format_shape(output)}"
            )
        if (actual_type := _get_type_name(output)) != expected_type:
            raise make_tf_serving_error(f"Expected {alias} Tensor of {expected_type}. Got: {actual_type}")
        if len(output) != example_count:
            raise make_tf_serving_error(
                f"Expected {alias} output batch size of {example_count}. Got: {len(output)}"
            )
    shape = next(iter(outputs.values())).shape
    labels = outputs["classes"] if "classes" in outputs else np.full(shape, b"", object)
    scores = outputs["scores"] if "scores" in outputs else np.zeros(shape)
    if labels.shape != scores.shape:
        raise make_tf_serving_error(
            "Tensors class and score should match in dim_size(1). "
            f"Got {labels.shape[1]} vs. {scores.shape[1]}"
        )
    for row_labels, row_scores in zip(labels, scores, strict=True):
        classes = result.classifications.add().classes
        for label, score in zip(row_labels, row_scores.tolist(), strict=True):
            classes.add(label=label.decode(errors="backslashreplace"), score=score)  # A proto3 string.


def _write_regressions(outputs: Arrays, example_count: int, result: Any) -> None:
    output = outputs["outputs"]
    if not output.ndim or output.shape[1:] not in ((), (1,)):
        raise make_tf_serving_error(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1] "
            f"but got {_format_shape(output)}"
        )
    if len(output) != example_count:
        raise make_tf_serving_error(
            f"Input batch size did not match output batch size: {example_count} vs. {len(output)}"
        )
    if output.dtype != np.float32:
        raise make_tf_serving_error(f"Expected output Tensor of DT_FLOAT.  Got: {_get_type_name(output)}")
    for value in output.ravel().tolist():
        result.regressions.add(value=value)


def _format_shape(array: np.ndarray) -> str:
    return f"[{','.join(map(str, array.shape))}]"


def _get_type_name(array: np.ndarray) -> str:
    return DataType.Name(tf.as_dtype(array.dtype).as_datatype_enum)


_TASK_TYPES = {
    "tensorflow/serving/classify": _TaskType(
        _select_classification_outputs,
        _write_classifications,
        classification_pb2.ClassificationResponse,
        "classification_result",
    ),
    "tensorflow/serving/regress": _TaskType(
        _select_regression_outputs, _write_regressions, regression_pb2.RegressionResponse, "regression_result"
    ),
}
