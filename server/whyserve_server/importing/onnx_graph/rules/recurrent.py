"""LSTM, GRU and RNN, as loops over the sequence axis."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from whyserve_server.importing.onnx_graph.registry import register_rule
from whyserve_server.importing.onnx_graph.rules.linear import convert_matmul
from whyserve_server.importing.onnx_graph.values import (
    UnsupportedNode,
    Value,
    get_dimensions,
    is_constant,
    to_int64,
    to_tensor,
    with_layout,
)

type States = list[tf.Tensor]
type Step = Callable[[tf.Tensor, States], States]
"""Maps a step's projected input and the previous states to the next states. The first state is the output."""

Direction = Literal["forward", "reverse", "bidirectional"]
_ACTIVATIONS = {"sigmoid": tf.sigmoid, "tanh": tf.tanh, "relu": tf.nn.relu}


def _run_layer(
    create_step: Callable[..., Step],
    x: Value,
    weights: tuple[Value, Value, Value],
    lengths: Value,
    initial_states: Sequence[Value],
    activations: list[str] | None,
    default_activations: list[str],
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> tuple[Value, ...]:
    """`create_step(recurrent_kernel, recurrent_bias, *activations)` returns the step of one direction."""
    kernels, recurrent_kernels, biases = weights
    if not all(value is None or is_constant(value) for value in weights):
        raise UnsupportedNode("non-constant weights")
    direction_count, gate_width, width = recurrent_kernels.shape
    if hidden_size not in (None, width) or direction_count != 1 + (direction == "bidirectional"):
        raise ValueError(f"R of shape {recurrent_kernels.shape} does not match hidden_size and direction")
    names = [name.lower() for name in activations or default_activations * direction_count]
    if not set(names) <= _ACTIVATIONS.keys():
        raise UnsupportedNode(f"activations={activations} (supported: Sigmoid, Tanh, Relu)")
    biases = np.zeros((direction_count, 2 * gate_width), kernels.dtype) if biases is None else biases
    time_major = (1, 0, 2) if layout else (0, 1, 2)
    inputs = to_tensor(x, time_major)
    step_count, batch_size, _ = get_dimensions(inputs)
    lengths = None if lengths is None else tf.cast(to_tensor(lengths), tf.int64)

    def reverse_steps(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reverse(tensor, [0]) if lengths is None else tf.reverse_sequence(tensor, lengths, 0, 1)

    outputs, final_states = [], []
    for index in range(direction_count):
        is_reversed = direction == "reverse" or index == 1
        functions = [_ACTIVATIONS[name] for name in names[index * len(default_activations) :]]
        step = create_step(
            to_tensor(recurrent_kernels[index].T),
            to_tensor(biases[index, gate_width:]),
            *functions[: len(default_activations)],
        )
        projected = convert_matmul(inputs, kernels[index].T) + to_tensor(biases[index, :gate_width])
        zeros = tf.zeros(to_int64([batch_size, width]), inputs.dtype)
        states = [
            zeros if state is None else zeros + to_tensor(state, time_major)[index]
            for state in initial_states
        ]
        is_active = (
            None if lengths is None else (tf.range(to_int64(step_count))[:, None] < lengths)[..., None]
        )
        output, states = _scan_steps(
            step, reverse_steps(projected) if is_reversed else projected, states, is_active
        )
        outputs.append(reverse_steps(output) if is_reversed else output)
        final_states.append(states)
    return (
        with_layout(tf.stack(outputs, 1), (2, 0, 1, 3) if layout else (0, 1, 2, 3)),
        *(with_layout(tf.stack(states), time_major) for states in zip(*final_states, strict=True)),
    )


def _scan_steps(
    step: Step, inputs: tf.Tensor, states: States, is_active: tf.Tensor | None
) -> tuple[tf.Tensor, States]:
    """Return every step's output and the last states. Past a sequence's end, the output is 0."""
    if is_active is None:
        history = tf.scan(lambda previous, row: step(row, previous), inputs, states)
        return history[0], [state[-1] for state in history]

    def run_masked_step(previous: States, elements: tuple[tf.Tensor, tf.Tensor]) -> States:
        row, mask = elements
        return [tf.where(mask, new, old) for new, old in zip(step(row, previous), previous, strict=True)]

    history = tf.scan(run_masked_step, (inputs, is_active), states)
    return tf.where(is_active, history[0], 0), [tf.where(is_active[0], state[-1], 0) for state in history]


@register_rule("LSTM")
def convert_lstm(
    x: Value,
    kernels: Value,
    recurrent_kernels: Value,
    biases: Value = None,
    lengths: Value = None,
    initial_output: Value = None,
    initial_cell: Value = None,
    peepholes: Value = None,
    *,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    if peepholes is not None and not (is_constant(peepholes) and not peepholes.any()):
        raise UnsupportedNode("peephole weights `P`")

    def create_step(
        kernel: tf.Tensor, bias: tf.Tensor, gate: Any, activate: Any, activate_output: Any
    ) -> Step:
        def run_step(row: tf.Tensor, states: States) -> States:
            input_gate, output_gate, forget_gate, candidate = tf.split(row + states[0] @ kernel + bias, 4, 1)
            cell = gate(forget_gate) * states[1] + gate(input_gate) * activate(candidate)
            return [gate(output_gate) * activate_output(cell), cell]

        return run_step

    weights, states = (kernels, recurrent_kernels, biases), [initial_output, initial_cell]
    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return _run_layer(
        create_step, x, weights, lengths, states, activations, defaults, direction, hidden_size, layout
    )


@register_rule("GRU")
def convert_gru(
    x: Value,
    kernels: Value,
    recurrent_kernels: Value,
    biases: Value = None,
    lengths: Value = None,
    initial_output: Value = None,
    *,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    def create_step(kernel: tf.Tensor, bias: tf.Tensor, gate: Any, activate: Any) -> Step:
        gate_kernels, gate_biases = tf.split(kernel, 3, 1), tf.split(bias, 3)

        def run_step(row: tf.Tensor, states: States) -> States:
            def project_state(state: tf.Tensor, index: int) -> tf.Tensor:
                return state @ gate_kernels[index] + gate_biases[index]

            (state,), parts = states, tf.split(row, 3, 1)
            update, reset = (gate(parts[index] + project_state(state, index)) for index in (0, 1))
            recurrence = (
                reset * project_state(state, 2) if linear_before_reset else project_state(reset * state, 2)
            )
            return [(1 - update) * activate(parts[2] + recurrence) + update * state]

        return run_step

    weights, states, defaults = (kernels, recurrent_kernels, biases), [initial_output], ["Sigmoid", "Tanh"]
    return _run_layer(
        create_step, x, weights, lengths, states, activations, defaults, direction, hidden_size, layout
    )


@register_rule("RNN")
def convert_rnn(
    x: Value,
    kernels: Value,
    recurrent_kernels: Value,
    biases: Value = None,
    lengths: Value = None,
    initial_output: Value = None,
    *,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    def create_step(kernel: tf.Tensor, bias: tf.Tensor, activate: Any) -> Step:
        return lambda row, states: [activate(row + states[0] @ kernel + bias)]

    weights, states = (kernels, recurrent_kernels, biases), [initial_output]
    return _run_layer(
        create_step, x, weights, lengths, states, activations, ["Tanh"], direction, hidden_size, layout
    )
