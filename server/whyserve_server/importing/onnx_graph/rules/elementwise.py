"""Elementwise ops, in the forms that packing, pruning and the relevance pass recognize."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import RULES, Rule, register_rule
from whyserve_server.importing.onnx_graph.values import (
    UnsupportedNode,
    Value,
    choose_layout,
    convert_dtype,
    get_dtype,
    get_rank,
    get_storage,
    is_constant,
    to_numbers,
    to_operand,
    widen_dtype,
    with_layout,
)


def map_tensor(function: Callable[[tf.Tensor], tf.Tensor], x: Value) -> Value:
    tensor, layout = get_storage(x)
    return with_layout(function(tensor), layout)


def map_operands(function: Callable[..., tf.Tensor], *operands: Value) -> Value:
    """Apply a broadcasting `function` in the operands' common layout."""
    layout = choose_layout(operands)
    result = function(*(to_operand(operand, layout) for operand in operands))
    missing_count = len(layout) - result.shape.rank
    return with_layout(result[(None,) * missing_count] if missing_count else result, layout)


def _get_scalar(value: Value) -> float | None:
    return value.item() if is_constant(value) and value.size == 1 else None


def _divide(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_integer:
        return tf.truncatediv(x, y)
    # Grappler turns RealDiv by a constant into Mul by its reciprocal. That can move a quotient of positions
    # across an integer, and so into another of DeBERTa's or T5's logarithmic buckets.
    divisor = tf.get_static_value(y) if tf.is_symbolic_tensor(x) and y.shape.num_elements() == 1 else None
    if divisor is not None and np.all(divisor) and _is_computed_from_integers(x):
        return tf.math.divide_no_nan(x, y)
    return tf.realdiv(x, y)


def _is_computed_from_integers(tensor: tf.Tensor) -> bool:
    """Whether no weight and no floating-point input reaches `tensor` through floating-point ops."""
    pending, visited = [tensor.op], set()
    while pending:
        if (op := pending.pop()).type == "Placeholder":  # In a function, variables are placeholders too.
            return False
        if op not in visited:
            visited.add(op)
            pending += [
                source.op for source in op.inputs if source.dtype.is_floating or source.dtype == tf.resource
            ]
    return True


def _create_unary_rule(function: Callable[[tf.Tensor], tf.Tensor]) -> Rule:
    return lambda x, /: map_tensor(function, x)


def _create_variadic_rule(function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Rule:
    return lambda *operands: map_operands(lambda *tensors: functools.reduce(function, tensors), *operands)


_UNARY_FUNCTIONS = {
    "Abs": tf.abs,
    "Acos": tf.acos,
    "Acosh": tf.acosh,
    "Asin": tf.asin,
    "Asinh": tf.asinh,
    "Atan": tf.atan,
    "Atanh": tf.atanh,
    "BitwiseNot": tf.bitwise.invert,
    "Ceil": tf.math.ceil,
    "Cos": tf.cos,
    "Cosh": tf.cosh,
    "Erf": tf.math.erf,
    "Exp": tf.exp,
    "Expm1": tf.math.expm1,
    "Floor": tf.floor,
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "IsNaN": tf.math.is_nan,
    "Log": tf.math.log,
    "Log1p": tf.math.log1p,
    "Mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": tf.nn.relu,
    "Round": tf.round,
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Sinh": tf.sinh,
    "Softplus": tf.nn.softplus,
    "Softsign": tf.nn.softsign,
    "Sqrt": tf.sqrt,
    "Tan": tf.tan,
    "Tanh": tf.tanh,
}
_BINARY_FUNCTIONS = {
    "Add": tf.add,
    "And": tf.logical_and,
    "BitwiseAnd": tf.bitwise.bitwise_and,
    "BitwiseOr": tf.bitwise.bitwise_or,
    "BitwiseXor": tf.bitwise.bitwise_xor,
    "Div": _divide,
    "Equal": tf.equal,
    "Greater": tf.greater,
    "GreaterOrEqual": tf.greater_equal,
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Max": tf.maximum,
    "Min": tf.minimum,
    "Mul": tf.multiply,
    "Or": tf.logical_or,
    "PRelu": lambda x, slope: tf.where(x < 0, x * slope, x),
    "Sub": tf.subtract,
    "Sum": tf.add,
    "Xor": tf.not_equal,
}
# The relevance pass identifies a normalization layer by its Sqrt or Rsqrt.
_POWER_FUNCTIONS = {2: tf.square, 0.5: tf.sqrt, -0.5: tf.math.rsqrt}

RULES.update({op_type: _create_unary_rule(function) for op_type, function in _UNARY_FUNCTIONS.items()})
RULES.update({op_type: _create_variadic_rule(function) for op_type, function in _BINARY_FUNCTIONS.items()})


@register_rule("Identity")
def convert_identity(x: Value) -> Value:
    return x


@register_rule("Dropout")
def convert_dropout(x: Value, ratio: Value = None, training_mode: Value = None, *, seed: int = 0) -> Value:
    if any(to_numbers(training_mode, "training_mode")):
        raise UnsupportedNode(f"training_mode=True (ratio {to_numbers(ratio, 'ratio')}, seed {seed})")
    return x


# `saturate` and `round_mode` apply only to the 8-bit floats, which `convert_dtype` refuses.
@register_rule("Cast")
def convert_cast(
    x: Value, *, to: int, saturate: Literal[0, 1] = 1, round_mode: Literal["up"] = "up"
) -> Value:
    dtype = convert_dtype(to)
    return _cast_value(_cast_value(x, dtype), widen_dtype(dtype))


@register_rule("CastLike")
def convert_cast_like(
    x: Value, target: Value, *, saturate: Literal[0, 1] = 1, round_mode: Literal["up"] = "up"
) -> Value:
    return _cast_value(x, get_dtype(target))


def _cast_value(x: Value, dtype: tf.DType) -> Value:
    if get_dtype(x) == dtype:
        return x
    if is_constant(x):
        with np.errstate(over="ignore", invalid="ignore"):
            return x.astype(dtype.as_numpy_dtype)
    return map_tensor(lambda tensor: tf.cast(tensor, dtype), x)


@register_rule("Where")
def convert_where(condition: Value, x: Value, y: Value) -> Value:
    return map_operands(tf.where, condition, x, y)


@register_rule("Mean")
def convert_mean(*operands: Value) -> Value:
    return map_tensor(lambda total: total / len(operands), RULES["Sum"](*operands))


@register_rule("Mod")
def convert_mod(x: Value, y: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    def compute_truncated_remainder(dividend: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
        if dividend.dtype.is_integer:
            return dividend - tf.truncatediv(dividend, divisor) * divisor
        return tf.sign(dividend) * tf.math.floormod(tf.abs(dividend), tf.abs(divisor))

    return map_operands(compute_truncated_remainder if fmod else tf.math.floormod, x, y)


@register_rule("Pow")
def convert_pow(x: Value, exponent: Value) -> Value:
    dtype, scalar = get_dtype(x), _get_scalar(exponent)
    if scalar in _POWER_FUNCTIONS and dtype.is_floating and get_rank(exponent) <= get_rank(x):
        return map_tensor(_POWER_FUNCTIONS[scalar], x)
    compute_dtype = tf.float64 if dtype.is_integer and get_dtype(exponent).is_floating else dtype
    operands = _cast_value(x, compute_dtype), _cast_value(exponent, compute_dtype)
    return _cast_value(map_operands(tf.pow, *operands), dtype)


@register_rule("Clip")
def convert_clip(x: Value, min: Value = None, max: Value = None) -> Value:
    dtype = get_dtype(x)
    lower, upper = (
        np.array(bound, dtype.as_numpy_dtype) if isinstance(bound, float) else bound for bound in (min, max)
    )
    if dtype.is_floating and (_get_scalar(lower), _get_scalar(upper)) == (0, 6):
        return map_tensor(tf.nn.relu6, x)
    x = x if lower is None else map_operands(tf.maximum, x, lower)
    return x if upper is None else map_operands(tf.minimum, x, upper)


@register_rule("IsInf")
def convert_is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return map_tensor(
        lambda tensor: (
            tf.math.is_inf(tensor) & tf.where(tensor > 0, bool(detect_positive), bool(detect_negative))
        ),
        x,
    )


@register_rule("Gelu")
def convert_gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return map_tensor(lambda tensor: tf.nn.gelu(tensor, approximate == "tanh"), x)


@register_rule("LeakyRelu")
def convert_leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return map_tensor(lambda tensor: tf.nn.leaky_relu(tensor, alpha), x)


@register_rule("Elu")
def convert_elu(x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return map_tensor(tf.nn.elu, x)
    return map_tensor(lambda tensor: tf.where(tensor > 0, tensor, alpha * tf.nn.elu(tensor)), x)


@register_rule("Selu")
def convert_selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return map_tensor(lambda tensor: gamma * tensor, convert_elu(x, alpha=alpha))


@register_rule("HardSigmoid")
def convert_hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return map_tensor(lambda tensor: tf.maximum(tf.minimum(tensor * alpha + beta, 1), 0), x)
