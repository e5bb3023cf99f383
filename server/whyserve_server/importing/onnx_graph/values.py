"""The forms that an ONNX value takes during conversion, and their conversion to tensors."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from blake3 import blake3
from onnx import TensorProto, helper

from whyserve_server.graph.tf_internals import create_eager_variable

type Dimension = Any
"""An int, or a scalar int64 tensor if the size is dynamic."""
type Layout = tuple[int, ...]
"""For each ONNX axis, the TensorFlow axis that stores it."""
type Value = Any
"""A NumPy array (a constant), a tensor in ONNX's layout, a `Permuted`, a `Partial`, or a list of values."""

SUPPORTED_TYPES = frozenset(
    "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
)


class UnsupportedNode(Exception):
    """A node has no exact conversion. The message names the attribute or input, and its value."""


@dataclass(frozen=True)
class Permuted:
    """A tensor whose transposition is deferred, so that convolutions stay channels-last between nodes."""

    tensor: tf.Tensor
    layout: Layout


@dataclass(frozen=True)
class Partial:
    """A small array, such as a shape, whose `elements` are NumPy scalars or scalar tensors."""

    elements: np.ndarray
    dtype: tf.DType


@dataclass
class TraceState:
    """`scope` names the current node. `variables` and `dimensions` prevent duplicates."""

    scope: str = ""
    variables: dict[object, tf.Variable] = field(default_factory=dict)
    dimensions: dict[object, list[Dimension]] = field(default_factory=dict)


TRACE_STATE: ContextVar[TraceState] = ContextVar("trace_state")


def convert_dtype(element_type: int) -> tf.DType:
    if (name := TensorProto.DataType.Name(element_type)) not in SUPPORTED_TYPES:
        raise UnsupportedNode(f"element type {name}")
    return tf.as_dtype(helper.tensor_dtype_to_np_dtype(element_type))


def widen_dtype(dtype: tf.DType) -> tf.DType:
    """16-bit floats are computed in float32, as ONNX Runtime does on the CPU."""
    return tf.float32 if dtype.is_floating and dtype.size < 4 else dtype


def is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray)


def is_static(dimension: Dimension) -> bool:
    return not tf.is_tensor(dimension)


def equals(dimension: Dimension, other: Dimension) -> bool:
    """Whether the two are known to be equal before the graph runs."""
    return dimension is other or (is_static(dimension) and is_static(other) and dimension == other)


def get_maximum(first: Dimension, second: Dimension) -> Dimension:
    if is_static(first) and is_static(second):
        return max(first, second)
    return tf.maximum(*map(to_int64, (first, second)))


def to_int64(dimensions: Any) -> tf.Tensor:
    """Pack a dimension, or nested lists of them, into a tensor."""
    return tf.convert_to_tensor(dimensions, tf.int64)


def get_dtype(value: Value) -> tf.DType:
    return tf.as_dtype((value.tensor if isinstance(value, Permuted) else value).dtype)


def get_static_shape(value: Value) -> list[Any]:
    """Return the sizes in ONNX's order, with None for dynamic ones."""
    if isinstance(value, Permuted):
        return [value.tensor.shape[axis] for axis in value.layout]
    return list((value.elements if isinstance(value, Partial) else value).shape)


def get_rank(value: Value) -> int:
    return len(get_static_shape(value))


def get_dimensions(value: Value) -> list[Dimension]:
    """Return the sizes in ONNX's order. Repeated calls return the same tensors, which `equals` relies on."""
    if None not in (sizes := get_static_shape(value)):
        return sizes
    tensor, layout = get_storage(value)
    cache, key = TRACE_STATE.get().dimensions, (tensor.ref(), tf.compat.v1.get_default_graph())
    if key not in cache:
        shape = tf.shape(tensor, tf.int64)
        cache[key] = [shape[axis] if size is None else size for axis, size in enumerate(tensor.shape)]
    return [cache[key][axis] for axis in layout]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def get_channels_last_layout(rank: int) -> Layout:
    return (0, rank - 1, *range(1, rank - 1))


def choose_layout(values: Sequence[Value]) -> Layout:
    """Return the common layout for operands: channels-last if one of them is a feature map stored so."""
    rank = max(map(get_rank, values))
    channels_last = get_channels_last_layout(rank)
    if rank >= 4 and any(isinstance(value, Permuted) and value.layout == channels_last for value in values):
        return channels_last
    return tuple(range(rank))


def reorder[T](items: Sequence[T], layout: Layout) -> list[T]:
    """Reorder per-axis `items` from ONNX's order to that of `layout`."""
    return [items[axis] for axis in np.argsort(layout)]


def with_layout(tensor: tf.Tensor, layout: Sequence[int]) -> Value:
    return tensor if list(layout) == sorted(layout) else Permuted(tensor, tuple(map(int, layout)))


def get_storage(value: Value) -> tuple[tf.Tensor, Layout]:
    """Return the tensor and its layout, without transposing it."""
    if isinstance(value, Permuted):
        return value.tensor, value.layout
    return to_tensor(value), tuple(range(get_rank(value)))


def to_tensor(value: Value, layout: Layout | None = None) -> tf.Tensor:
    """Return `value` stored in `layout`, by default ONNX's. Floating-point arrays become variables."""
    layout = tuple(range(get_rank(value))) if layout is None else layout
    if is_constant(value):
        return tf.convert_to_tensor(to_weight(value.transpose(np.argsort(layout).astype(int))))
    if isinstance(value, Partial):
        tensor = tf.stack([tf.convert_to_tensor(element, value.dtype) for element in value.elements.flat])
        value = tensor if value.elements.ndim == 1 else tf.reshape(tensor, value.elements.shape)
    tensor, current = (value.tensor, value.layout) if isinstance(value, Permuted) else (value, sorted(layout))
    permutation = reorder(current, layout)
    return tensor if permutation == sorted(permutation) else tf.transpose(tensor, permutation)


def to_operand(value: Value, layout: Layout) -> tf.Tensor:
    """Like `to_tensor`, for broadcasting against a value of the rank of `layout`."""
    missing_count = len(layout) - get_rank(value)
    if is_constant(value) and (value.size == 1 or list(layout) != sorted(layout)):
        array = value.reshape((1,) * missing_count + value.shape).transpose(np.argsort(layout).astype(int))
        if missing_count or array.size == 1:
            while array.shape[:1] == (1,):
                array = array[0, ...]
        return to_tensor(array)
    if not get_rank(value) or list(layout) == sorted(layout):
        return to_tensor(value)
    return to_tensor(to_tensor(value)[(None,) * missing_count] if missing_count else value, layout)


def to_weight(array: np.ndarray) -> tf.Variable | tf.Tensor:
    if not tf.as_dtype(array.dtype).is_floating or not array.ndim or not array.size or tf.executing_eagerly():
        return tf.constant(array)
    state, array = TRACE_STATE.get(), np.ascontiguousarray(array)
    # Tied matrices stay shared. Vectors do not: equal biases would couple unrelated layers in pruning.
    owner = state.scope if array.size == max(array.shape) else None
    key = owner, array.shape, array.dtype, blake3(array.view(np.uint8).data).digest()
    if key not in state.variables:
        state.variables[key] = create_eager_variable(array, f"{state.scope}/weight_{len(state.variables)}")
    return state.variables[key]


def to_elements(value: Value) -> list[Any]:
    """Return the elements of a vector or scalar: Python numbers where they are known, else scalar tensors."""
    if isinstance(value, Partial):
        return [element.item() if is_static(element) else element for element in value.elements.flat]
    if isinstance(value, np.ndarray | list | int | float):
        return np.ravel(value).tolist()
    if None in get_static_shape(value):
        raise UnsupportedNode("a shape or index list of dynamic length")
    tensor = to_tensor(value)
    return tf.unstack(tf.reshape(tensor, [-1])) if tensor.shape.rank else [tensor]


def to_dimensions(value: Value) -> list[Dimension]:
    return [element if is_static(element) else tf.cast(element, tf.int64) for element in to_elements(value)]


def to_numbers(value: Value, name: str) -> list[Any]:
    """Return the elements of the input `name`, which must be constant. An omitted input has none."""
    elements = [] if value is None else to_elements(value)
    if not all(map(is_static, elements)):
        raise UnsupportedNode(f"a non-constant `{name}`")
    return elements


def to_axes(value: Value, rank: int) -> list[int]:
    return [normalize_axis(axis, rank) for axis in to_numbers(value, "axes")]


def pack_elements(elements: Sequence[Any], shape: Sequence[int], dtype: tf.DType) -> Value:
    """Return a constant if all `elements` are known, or else a `Partial`."""
    if all(map(is_static, elements)):
        return np.array(elements, dtype.as_numpy_dtype).reshape(shape)
    array = np.empty(len(elements), object)
    for index, element in enumerate(elements):
        array[index] = np.array(element, dtype.as_numpy_dtype)[()] if is_static(element) else element
    return Partial(array.reshape(shape), dtype)
