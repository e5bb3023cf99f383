"""Selects the signature, the output and the constant inputs from `whyserve.toml`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.config import IncompleteConfigError, ModelConfig
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.signature import InputSpec, Signature


def select_signature(definitions: Mapping[str, Any], config: ModelConfig) -> Signature:
    """Return the configured signature among `definitions`, which maps names to SignatureDefs."""
    if config.signature not in definitions:
        known = sorted(name for name in definitions if not name.startswith("__"))
        raise IncompleteConfigError(
            f"The model has no signature `{config.signature}`; it has {known}.",
            'signature = "<one of these>"',
        )
    definition = definitions[config.signature]
    specs = {alias: _read_input_spec(alias, definition.inputs[alias]) for alias in sorted(definition.inputs)}
    for section, keys in (("feeds", config.feeds), ("inputs", config.inputs)):
        if unknown_keys := sorted(keys.keys() - specs.keys()):
            raise UnusableModel(
                "BAD_CONFIG", f"[{section}] names {unknown_keys}, but the inputs are {list(specs)}."
            )
    if duplicate_keys := sorted(config.feeds.keys() & config.inputs.keys()):
        raise UnusableModel("BAD_CONFIG", f"Both [feeds] and [inputs] name {duplicate_keys}. Keep one.")
    inputs = {alias: spec for alias, spec in specs.items() if alias not in config.feeds}
    if scalars := [alias for alias, spec in inputs.items() if spec.shape == () and spec.dtype != object]:
        raise IncompleteConfigError(
            f"The inputs {scalars} need constant values.",
            "[feeds]",
            *(f"{alias} = <value>" for alias in scalars),
            trial_values={"feeds": dict.fromkeys(scalars, 1)},
        )
    if not inputs:
        raise UnusableModel("BAD_CONFIG", "The signature has no input left for the data.")
    output = _select_output(definition, config)
    other_outputs = {
        name: _read_dtype(info)
        for name, info in sorted(definition.outputs.items())
        if info.name and name != output
    }
    try:
        return Signature(config.signature, output, specs, {}, {}, other_outputs, specs).with_values(
            config.feeds
        )
    except ValueError as error:
        raise UnusableModel("BAD_CONFIG", f"[feeds] {error}") from error


def _read_dtype(info: Any) -> np.dtype:
    return np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype)


def _read_input_spec(alias: str, info: Any) -> InputSpec:
    if not info.name:
        raise UnusableModel(
            "UNKNOWN_INPUT", f"`{alias}` is a ragged or sparse tensor. Export a signature with dense inputs."
        )
    shape = tf.TensorShape(info.tensor_shape)
    return InputSpec(_read_dtype(info), None if shape.rank is None else tuple(shape.as_list()))


def _select_output(definition: Any, config: ModelConfig) -> str:
    float_outputs = sorted(
        name for name, info in definition.outputs.items() if info.name and tf.as_dtype(info.dtype).is_floating
    )
    if config.output in float_outputs:
        return str(config.output)
    # Hidden states, attentions and GPT-2's cache have more dimensions than scores.
    candidates = [
        name for name in float_outputs if len(definition.outputs[name].tensor_shape.dim) <= 2
    ] or float_outputs
    if config.output is None and len(candidates) == 1:
        return candidates[0]
    if not float_outputs:
        raise UnusableModel("NOT_A_CLASSIFIER", "The signature has no float output to read scores from.")
    raise IncompleteConfigError(
        f"The class scores must be one of the outputs {float_outputs}.",
        'output = "<one of these>"',
        trial_values={"output": candidates[0], "scores": "softmax"},
    )
