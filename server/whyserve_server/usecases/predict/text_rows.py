"""Recovers the text of each row from a signature's input tensors."""

import json
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from whyserve_server.errors import InvalidInput
from whyserve_server.serving.predicting.predictor import Arrays
from whyserve_server.text.preprocessing import TextInput, TextPreprocessor
from whyserve_server.text.tokenizers.detokenization import detokenize_ids, detokenize_pair


class TextRow(NamedTuple):
    """`values` holds the extra inputs that differ from whyserve.toml, in the form of a request's `inputs`."""

    item: TextInput
    values: dict[str, str]


def read_text_row(preprocessor: TextPreprocessor, inputs: Arrays, index: int) -> TextRow:
    by_role: dict[str, np.ndarray] = {}
    for alias in preprocessor.signature.inputs:
        row_values = (inputs[alias][index : index + 1] if inputs[alias].ndim else inputs[alias]).ravel()
        first = by_role.setdefault(preprocessor.roles[alias], row_values)
        if first is not row_values and not np.array_equal(first, row_values):
            raise _make_unreadable_error(f"`{alias}` differs from another input that takes the same text")
    if preprocessor.tokenizers:
        texts = [
            _detokenize_ids(preprocessor, by_role, segment) for segment in range(len(preprocessor.tokenizers))
        ]
    else:
        texts = [_decode_string(preprocessor, by_role[role]) for role in ("text", "pair") if role in by_role]
    item = texts[0] if len(texts) == 1 else (str(texts[0]), str(texts[1]))
    return TextRow(item, _read_extra_inputs(preprocessor, inputs, index))


def find_exact_text(preprocessor: TextPreprocessor, inputs: Arrays) -> str | None:
    """Return the text whose preprocessing gives exactly `inputs`, if they are a single plain row."""
    if preprocessor.config.example_feature is not None or not set(preprocessor.roles.values()) <= {
        "text",
        "ids",
    }:
        return None
    padding = preprocessor.tokenizers[0].padding if preprocessor.tokenizers else None
    for alias, spec in preprocessor.signature.inputs.items():
        tensor = inputs[alias]
        if tensor.shape != ((1, padding.length) if padding else (1,) * len(spec.shape or (1,))):
            return None
        if padding and tensor.item(-1 if padding.pads_start else 0) == padding.pad_id:
            return None
    text, values = read_text_row(preprocessor, inputs, 0)
    return None if values or not isinstance(text, str) else text


def is_serialized_example(text: str) -> bool:
    """Return True if the bytes of `text` are a tf.Example with features. JSON can carry one as a string."""
    try:
        return bool(tf.train.Example.FromString(text.encode()).features.feature)
    except DecodeError:
        return False


def _decode_string(preprocessor: TextPreprocessor, strings: np.ndarray) -> str:
    feature = preprocessor.config.example_feature
    try:
        (content,) = strings
        if feature is not None:
            (content,) = tf.train.Example.FromString(content).features.feature[feature].bytes_list.value
        return content.decode()
    except UnicodeDecodeError:
        raise _make_unreadable_error("it is not UTF-8") from None
    except ValueError, DecodeError:
        holder = "" if feature is None else f" in the feature `{feature}` of a tf.Example"
        raise _make_unreadable_error(f"it does not hold exactly one text{holder}") from None


def _detokenize_ids(
    preprocessor: TextPreprocessor, by_role: dict[str, np.ndarray], segment: int
) -> TextInput:
    tokenizer, prefix = preprocessor.tokenizers[segment], "pair_" * segment
    tensor = by_role[f"{prefix}ids"]
    mask = by_role.get(f"{prefix}mask", by_role["padding"] == 0 if "padding" in by_role else None)
    if mask is not None and mask.shape != tensor.shape:
        raise _make_unreadable_error(f"its mask has shape {mask.shape}, but its ids have {tensor.shape}")
    if mask is None:
        words = (tensor != tokenizer.padding.pad_id).nonzero()[0]
        token_ids = tensor[words[0] : words[-1] + 1] if len(words) else tensor[:0]
    else:
        token_ids = tensor[mask != 0]
    ids, pair_tokenizer = token_ids.tolist(), preprocessor.pair_tokenizer
    if tensor.dtype.kind == "f":
        ids = [int(token) if token.is_integer() else -1 for token in ids]
    item = detokenize_pair(pair_tokenizer, ids) if pair_tokenizer else None
    if (text := item or detokenize_ids(tokenizer, ids)) is None:
        raise _make_unreadable_error(
            "the model's tokenizer cannot produce these ids. Check that the caller uses the same tokenizer, "
            "special tokens, padding and length"
        )
    return text


def _read_extra_inputs(preprocessor: TextPreprocessor, inputs: Arrays, index: int) -> dict[str, str]:
    signature, values = preprocessor.signature, {}
    for alias in (signature.specs.keys() - signature.inputs.keys()) & inputs.keys():
        row_constant = signature.row_constants.get(alias)
        row_values = (
            inputs[alias][index : index + 1] if row_constant and inputs[alias].ndim else inputs[alias]
        )
        configured = row_constant.value if row_constant else signature.constants[alias]
        is_configured = (configured.size == 1 or configured.size == row_values.size) and (
            row_values.ravel() == configured.ravel()
        ).all()
        if alias in signature.unfed or not is_configured:
            is_text = row_values.dtype == object
            values[alias] = (
                _decode_extra_input(alias, row_values) if is_text else json.dumps(row_values.tolist())
            )
    return values


def _decode_extra_input(alias: str, strings: np.ndarray) -> str:
    try:
        return strings.item().decode()
    except ValueError:
        raise _make_unreadable_error(f"`{alias}` does not hold one UTF-8 text") from None


def _make_unreadable_error(cause: str) -> InvalidInput:
    return InvalidInput("UNREADABLE_ROW", f"This row cannot be read as a text: {cause}.")
