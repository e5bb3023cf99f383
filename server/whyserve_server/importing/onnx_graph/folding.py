"""Evaluates nodes at conversion time: all of a constant node, and the known elements of a shape computation.

This keeps ranks and channel counts static. Both use the node's ordinary rule, run eagerly.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.values import (
    Partial,
    Value,
    get_dtype,
    get_static_shape,
    is_constant,
    is_static,
    pack_elements,
    to_elements,
    to_tensor,
)

type BoundRule = Callable[[Sequence[Value]], list[Value]]

_MAX_ELEMENT_COUNT = 32
_REARRANGING_OPS = {"Concat", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_ELEMENTWISE_OPS = {
    *("Abs", "Add", "Cast", "Ceil", "Div", "Equal", "Floor", "Greater", "Less", "Max", "Min", "Mod", "Mul"),
    *("Neg", "Not", "Sub", "Where"),
}


def apply_rule(op_type: str, rule: BoundRule, inputs: Sequence[Value]) -> list[Value]:
    if _are_constant(inputs):
        return _fold_constants(rule, inputs)
    if op_type in _REARRANGING_OPS:
        data_count = len(inputs) if op_type == "Concat" else 1
        if all(map(_is_shape_like, inputs[:data_count])) and _are_constant(inputs[data_count:]):
            return _rearrange_elements(rule, inputs[:data_count], inputs[data_count:])
    if (
        op_type in _ELEMENTWISE_OPS
        and any(isinstance(value, Partial) for value in inputs)
        and all(map(_is_shape_like, inputs))
    ):
        return [_map_elements(op_type, rule, inputs)]
    return rule(inputs)


def _are_constant(values: Sequence[Value]) -> bool:
    return all(value is None or is_constant(value) for value in values)


def _is_shape_like(value: Value) -> bool:
    shape = get_static_shape(value)
    is_small = len(shape) <= 1 and None not in shape and 0 <= sum(shape) <= _MAX_ELEMENT_COUNT
    return isinstance(value, Partial) or (is_small and (is_constant(value) or get_dtype(value).is_integer))


def _fold_constants(rule: BoundRule, inputs: Sequence[Value]) -> list[Value]:
    def to_array(value: Value) -> Value:
        if isinstance(value, list):
            return [to_array(item) for item in value]
        return value if is_constant(value) else np.asarray(to_tensor(value))

    with tf.init_scope():
        return to_array(rule(inputs))


def _rearrange_elements(rule: BoundRule, data: Sequence[Value], arguments: Sequence[Value]) -> list[Value]:
    """Apply the rule to the elements' indices."""
    elements: list[Value] = []
    index_arrays = []
    for value in data:
        start = len(elements)
        elements += to_elements(value)
        index_arrays.append(np.arange(start, len(elements)).reshape(get_static_shape(value)))
    return [
        pack_elements([elements[index] for index in indices.flat], indices.shape, get_dtype(data[0]))
        for indices in _fold_constants(rule, [*index_arrays, *arguments])
    ]


def _map_elements(op_type: str, rule: BoundRule, inputs: Sequence[Value]) -> Value:
    shapes = [get_static_shape(value) for value in inputs]
    indices = np.broadcast(*(np.arange(np.prod(shape, dtype=int)).reshape(shape) for shape in shapes))
    if not indices.size:
        return rule(inputs)[0]
    columns = [
        [
            np.array(element, get_dtype(value).as_numpy_dtype) if is_static(element) else element
            for element in to_elements(value)
        ]
        for value in inputs
    ]
    results = []
    for row in indices:
        operands = [column[index] for column, index in zip(columns, row, strict=True)]
        if op_type == "Where" and is_constant(operands[0]):
            results.append(operands[1 if operands[0] else 2])
        else:
            results += _fold_constants(rule, operands) if _are_constant(operands) else rule(operands)
    return pack_elements(results, indices.shape, get_dtype(results[0]))
