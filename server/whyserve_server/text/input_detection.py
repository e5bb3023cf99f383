"""Detects a signature's text inputs: strings or token ids, one text or a pair, and their padding."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from whyserve_server.classifier.config import IncompleteConfigError, ModelConfig, Role, TextConfig
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.elementwise import skip_reshapes
from whyserve_server.graph.inlined import InlinedGraph, collect_op_types
from whyserve_server.graph.precision import Precision, upcast_to_float32
from whyserve_server.graph.signature import Signature
from whyserve_server.text.embeddings import count_table_rows, find_embedding_lookups, find_input_lookups
from whyserve_server.text.preprocessing import POLARIZED_TEXTS, PROBE_TEXTS, TextPreprocessor
from whyserve_server.text.roles import detect_roles, find_id_inputs
from whyserve_server.text.tokenizers.base import Tokenizer
from whyserve_server.text.tokenizers.from_files import read_tokenizer

_PARSER_OP_TYPES = r"Parse\w*Example|DecodeProto"
_MAX_PROBE_LENGTH = 512  # Attention over a maximum of 8,192 tokens or more would take gigabytes.


def is_text_model(signature: Signature, config: ModelConfig, graph: InlinedGraph | None) -> bool:
    return (
        config.text != TextConfig()
        or any(spec.dtype == object for spec in signature.inputs.values())
        or bool(graph and any(find_input_lookups(graph, alias) for alias in signature.inputs))
    )


def create_preprocessor(
    signature: Signature,
    config: ModelConfig,
    config_file: Path | None,
    transformers_files: TransformersFiles,
    graph: InlinedGraph | None,
) -> TextPreprocessor:
    """Raises IncompleteConfigError for facts that the graph lacks. Non-text inputs get placeholder values."""
    if (signature.fixed_batch_size or 1) > 1:
        raise UnusableModel(
            "UNKNOWN_INPUT",
            f"The signature has a fixed batch size of {signature.fixed_batch_size}; it must be 1 or dynamic. "
            "Export the model with a batch dimension of None.",
        )
    has_tokenizer = bool(config.text.tokenizer or config.text.vocabulary or "ids" in config.inputs.values())
    dtype_kinds = {spec.dtype.kind for spec in signature.inputs.values()}
    tokenizers: tuple[Tokenizer, ...]
    if dtype_kinds == {"O"} or ("O" in dtype_kinds and not has_tokenizer):
        roles, tokenizers = _detect_string_roles(signature, config, graph), ()
    else:
        read = partial(read_tokenizer, config.text, config_file, transformers_files=transformers_files)
        roles, tokenizers = _detect_id_roles(signature, config, read, graph)
    extra_inputs = [alias for alias in signature.inputs if alias not in roles]
    return TextPreprocessor(signature.with_placeholders(extra_inputs), roles, config.text, tokenizers)


def configure_padding(
    preprocessor: TextPreprocessor, predict: PredictFunction, precision: Precision
) -> TextPreprocessor:
    """Enable dynamic padding if the signature allows it and the predictions do not depend on padding."""
    if not preprocessor.tokenizers:
        return preprocessor
    padding, specs = preprocessor.tokenizers[0].padding, preprocessor.signature.inputs.values()
    texts = (
        "a",
        POLARIZED_TEXTS[0],
        " ".join(preprocessor.tokenizers[0].sample_words(np.random.default_rng(0), 5)),
    )
    if all(spec.shape is None or spec.shape[1] is None for spec in specs):
        dynamic = replace(preprocessor, dynamic_padding=True)

        def create_padded_inputs(text: str) -> dict[str, np.ndarray]:
            if padding.is_max_length and (padding.length or 0) > _MAX_PROBE_LENGTH:
                return dynamic.pad_inputs(dynamic.create_inputs([text]), _MAX_PROBE_LENGTH)
            return preprocessor.create_inputs([text])

        try:
            outputs = [
                [
                    upcast_to_float32(predict(inputs))
                    for inputs in (create_padded_inputs(text), dynamic.create_inputs([text]))
                ]
                for text in texts
            ]
            if all(
                np.allclose(
                    full, short, rtol=precision.padding_tolerance, atol=precision.padding_tolerance / 10
                )
                for full, short in outputs
            ):
                preprocessor = dynamic
        except UnusableModel:
            pass  # The model fails on one of the two sequence lengths.
    if padding.is_max_length and not preprocessor.dynamic_padding:
        raise IncompleteConfigError(
            "The model's prediction depends on the padded sequence length, which is unknown.",
            *("[text]", "length = <ids per text in training>"),
            trial_values={"text": {"length": padding.length}},
        )
    if not padding.pad_is_known:
        _require_padding_ignored(replace(preprocessor, dynamic_padding=False), predict)
    return preprocessor


def _require_padding_ignored(preprocessor: TextPreprocessor, predict: PredictFunction) -> None:
    """Raise unless the prediction is independent of the padding id, in which case any id is valid."""
    inputs = preprocessor.create_inputs([PROBE_TEXTS[0].split()[0]])
    repadded, token_count = dict(inputs), len(preprocessor.tokenizers[0].encode(PROBE_TEXTS[0].split()[0]))
    for alias, role in preprocessor.roles.items():
        if role.endswith("ids"):
            repadded[alias] = inputs[alias].copy()
            repadded[alias][
                :,
                slice(0, -token_count or None)
                if preprocessor.tokenizers[0].padding.pads_start
                else slice(token_count, None),
            ] = 1
    if not np.allclose(predict(inputs), predict(repadded), rtol=0, atol=1e-6):
        raise IncompleteConfigError(
            "The model's prediction depends on the padding token, which is unknown.",
            "[text]",
            'pad_token = "<that token>"  # for GPT-2, usually "<|endoftext|>"',
        )


def _detect_id_roles(
    signature: Signature,
    config: ModelConfig,
    create_tokenizer: Callable[[int | None], Tokenizer],
    graph: InlinedGraph | None,
) -> tuple[dict[str, Role], tuple[Tokenizer, ...]]:
    if strings := [alias for alias, role in config.inputs.items() if role in ("text", "pair")]:
        raise UnusableModel(
            "BAD_CONFIG", f"[inputs] gives {strings} a string role, but the model takes token ids."
        )
    first = find_id_inputs(signature, config.inputs, graph)
    second = [alias for alias, role in config.inputs.items() if role == "pair_ids"]
    if "pair_mask" in config.inputs.values() and not second:
        raise UnusableModel("BAD_CONFIG", '[inputs] has a "pair_mask", but no "pair_ids".')
    tokenizers = tuple(
        create_tokenizer(_get_sequence_length(signature, aliases)) for aliases in (first, second) if aliases
    )
    # The token embedding is the largest table. Position and segment tables are smaller.
    rows = (
        max((count_table_rows(graph, op) for op in find_embedding_lookups(graph)), default=0) if graph else 0
    )
    if (id_count := tokenizers[0].id_count) > rows > 0:
        raise UnusableModel(
            "BAD_TOKENIZER", f"The tokenizer has {id_count} ids, but the embedding has only {rows} rows."
        )
    return detect_roles(signature, config.inputs, first, tokenizers[0], graph), tokenizers


def _get_sequence_length(signature: Signature, aliases: list[str]) -> int | None:
    shapes = {signature.inputs[alias].shape or (None, None) for alias in aliases}
    if len(shapes) > 1 or len(shape := min(shapes)) != 2:
        raise UnusableModel(
            "UNKNOWN_INPUT",
            f"Token ids must have one shape, [N, length], but {aliases} take {', '.join(map(str, shapes))}. "
            "Ragged ids, which are exported as values and row splits, need a signature that pads them.",
        )
    return shape[1]


def _detect_string_roles(
    signature: Signature, config: ModelConfig, graph: InlinedGraph | None
) -> dict[str, Role]:
    strings = [alias for alias, spec in signature.inputs.items() if spec.dtype == object]
    roles: dict[str, Role] = config.inputs or ({strings[0]: "text"} if len(strings) == 1 else {})
    if not roles:
        raise IncompleteConfigError(
            f"Cannot determine which of the inputs {strings} takes the text. For a pair, name both. Any "
            "other input needs a constant under [feeds], or a value in each request.",
            "[inputs]",
            *(f'{alias} = "text"  # for one input; "pair" for a second text' for alias in strings),
            trial_values={"inputs": {strings[0]: "text"}},
        )
    if sorted(roles.values()) not in (["text"], ["pair", "text"]) or roles.keys() - set(strings):
        raise UnusableModel(
            "BAD_CONFIG",
            f'[inputs] must give one of {strings} the role "text", and at most one "pair"; got {roles}.',
        )
    for alias in roles:
        _check_string_input(signature, alias, config.text, graph)
    return roles


def _check_string_input(
    signature: Signature, alias: str, config: TextConfig, graph: InlinedGraph | None
) -> None:
    graph_op_types = collect_op_types(graph.ops) if graph else set()
    shape = signature.inputs[alias].shape
    is_looked_up = graph and any(
        op.type == "LookupTableFindV2" and skip_reshapes(graph, op.inputs[1]) is graph.inputs[alias]
        for op in graph.ops
    )
    if is_looked_up or (shape is not None and (not shape or shape[1:] not in ((), (1,), (None,)))):
        raise UnusableModel(
            "UNKNOWN_INPUT",
            f"`{alias}`, of shape {shape}, does not take a batch of whole texts. Export a signature that "
            "takes strings of shape [N] and splits them itself.",
        )
    takes_records = (
        any(op_type.startswith("ParseExample") for op_type in graph_op_types)
        if graph
        else alias == "examples"
    )
    feature_keys = _read_example_feature_keys(graph) if graph else []
    feature = config.example_feature
    if (
        feature is not None
        and graph
        and not any(re.match(_PARSER_OP_TYPES, op_type) for op_type in graph_op_types)
    ):
        raise UnusableModel(
            "BAD_CONFIG",
            f'example_feature = "{feature}", but the graph parses no tf.Example. Remove the key.',
        )
    if feature is not None and feature_keys and feature not in feature_keys:
        raise UnusableModel(
            "BAD_CONFIG",
            f"The graph parses the tf.Example feature {', '.join(f'`{key}`' for key in feature_keys)}, not "
            f"`{feature}`. Set [text] example_feature to the key that holds the text.",
        )
    if takes_records and feature is None:
        key = (
            feature_keys[0]
            if len(feature_keys) == 1
            else f"<{' or '.join(feature_keys) or 'key of the text'}>"
        )
        raise IncompleteConfigError(
            "The model takes tf.Example records.", "[text]", f'example_feature = "{key}"'
        )


def _read_example_feature_keys(graph: InlinedGraph) -> list[str]:
    """Return the keys that the graph parses, except inside loops and branches."""
    key_tensors = []
    for op in graph.ops:  # The first two inputs are the records and their names.
        if op.type == "ParseExampleV2":
            key_tensors += op.inputs[2:5]
        elif op.type == "ParseExample":
            key_tensors += op.inputs[2 : 2 + op.get_attr("Nsparse") + op.get_attr("Ndense")]
    key_arrays = graph.run(key_tensors) if key_tensors else []
    return sorted(
        {key.decode(errors="replace") for keys in key_arrays for key in np.array(keys, object).flat}
    )
