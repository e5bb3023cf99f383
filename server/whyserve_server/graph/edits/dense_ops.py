"""Dense layers as TensorFlow ops."""

from collections.abc import Callable

import tensorflow as tf

from whyserve_explainers.network.activations import Activation, ActivationType

_FUNCTIONS: dict[ActivationType, Callable[[tf.Tensor], tf.Tensor]] = {
    ActivationType.LINEAR: lambda x: x,
    ActivationType.RELU: tf.nn.relu,
    ActivationType.RELU6: tf.nn.relu6,
    ActivationType.UNIT_CLIP: lambda x: tf.clip_by_value(x, 0.0, 1.0),
    ActivationType.SIGMOID: tf.sigmoid,
    ActivationType.TANH: tf.tanh,
    ActivationType.SELU: tf.nn.selu,
    ActivationType.SOFTPLUS: tf.nn.softplus,
    ActivationType.SOFTSIGN: tf.nn.softsign,
    ActivationType.EXPONENTIAL: tf.exp,
    ActivationType.GELU: tf.nn.gelu,
    ActivationType.GELU_TANH: lambda x: tf.nn.gelu(x, approximate=True),
    ActivationType.SWISH: lambda x: x * tf.sigmoid(x),
    ActivationType.HARD_SWISH: lambda x: x * tf.nn.relu6(x + 3) / 6,
    ActivationType.MISH: lambda x: x * tf.tanh(tf.nn.softplus(x)),
}


def apply_activation(activation: Activation, pre_activations: tf.Tensor) -> tf.Tensor:
    if activation.function == ActivationType.LEAKY_RELU:
        return tf.nn.leaky_relu(pre_activations, activation.alpha)
    if activation.function == ActivationType.ELU:
        return tf.where(pre_activations > 0, pre_activations, activation.alpha * tf.nn.elu(pre_activations))
    return _FUNCTIONS[activation.function](pre_activations)
