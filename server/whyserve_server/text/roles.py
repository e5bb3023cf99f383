"""Detects the role (ids, mask, segments, ...) of each input of a model that takes token ids."""

import re
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.config import IncompleteConfigError, Role
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.elementwise import find_elementwise_chain
from whyserve_server.graph.inlined import WEIGHTED, InlinedGraph, describe_op
from whyserve_server.graph.signature import Signature
from whyserve_server.text.embeddings import (
    count_table_rows,
    find_embedding_lookups,
    find_input_lookups,
    find_table_source,
)
from whyserve_server.text.tokenizers.base import Tokenizer

_MAX_SEGMENT_COUNT = 3  # A table with more rows could also hold positions or tags.
# Input names in transformers, keras-hub and BERT. They apply only if the graph does not contradict them.
_CONVENTIONAL_NAMES: dict[Role, re.Pattern[str]] = {
    "mask": re.compile(r"(?i).*masks?(_?(ids|in|input|layer|\d+))?"),
    "segments": re.compile(r"(?i).*(type|segment)s?(_?(ids|in|input|layer|\d+))?"),
}
_PROBE_LENGTH = 16


def find_id_inputs(
    signature: Signature, declared: Mapping[str, Role], graph: InlinedGraph | None
) -> list[str]:
    """Return the aliases of the inputs that take the text's token ids."""
    if named := [alias for alias, role in declared.items() if role == "ids"]:
        return named
    aliases = [
        alias
        for alias in signature.inputs
        if alias not in declared and signature.inputs[alias].dtype != object
    ]
    rows = {alias: _get_max_table_size(graph, alias) for alias in aliases} if graph else {}
    if graph and any(rows.values()):
        id_aliases = [alias for alias in aliases if rows[alias] == max(rows.values())]
        if len(id_aliases) > 1 and _are_kernel_branches(graph, id_aliases):
            return id_aliases
    elif graph and not find_embedding_lookups(graph) and (layer := _find_first_layer(graph)):
        raise UnusableModel(
            "UNKNOWN_INPUT",
            f"The inputs {aliases} go into {describe_op(layer)} and not into an embedding, so they take word "
            "vectors or counts, not token ids. Export the model together with the layers that make those.",
        )
    else:
        id_aliases = (
            aliases
            if len(aliases) == 1
            else [alias for alias in aliases if not _match_conventional_role(alias)]
        )
    if len(id_aliases) == 1:
        return id_aliases
    raise IncompleteConfigError(
        f"Cannot determine which of the inputs {id_aliases or aliases} take the text. "
        "If they take different texts, "
        'give the second the role "pair_ids", or a constant under [feeds].',
        "[inputs]",
        *(
            f'{alias} = "ids"  # if it takes the text; or "mask" or "segments"'
            for alias in id_aliases or aliases
        ),
        trial_values={"inputs": dict.fromkeys(id_aliases or aliases, "ids")},
    )


def detect_roles(
    signature: Signature,
    declared: Mapping[str, Role],
    ids: list[str],
    tokenizer: Tokenizer,
    graph: InlinedGraph | None,
) -> dict[str, Role]:
    roles: dict[str, Role] = {**dict.fromkeys(ids, "ids"), **declared}
    # Inputs of another shape are non-text inputs.
    shapes = {None, *(signature.inputs[alias].shape for alias, role in roles.items() if role.endswith("ids"))}
    others = [
        alias
        for alias, spec in signature.inputs.items()
        if alias not in roles and spec.shape in shapes and spec.dtype != object
    ]
    table_sizes = {alias: _get_max_table_size(graph, alias) if graph else 0 for alias in others}
    # With two id sequences, it is ambiguous which one a mask belongs to.
    for alias in (
        [] if "pair_ids" in roles.values() else sorted(others, key=table_sizes.__getitem__, reverse=True)
    ):
        role = _match_conventional_role(alias)
        if graph and table_sizes[alias]:
            is_small = table_sizes[alias] <= _MAX_SEGMENT_COUNT or (
                role == "segments" and table_sizes[alias] < tokenizer.id_count
            )
            role = "segments" if is_small else None
        elif graph and graph.inputs[alias].op not in graph.ops:
            role = "segments"  # The input is unused.
        elif graph:
            role = _detect_mask_role(graph, signature, roles, alias, tokenizer) or role
        if role:
            roles[alias] = role
    if unresolved := [alias for alias in others if alias not in roles]:
        raise IncompleteConfigError(
            f"Cannot determine the role of the inputs {unresolved}. "
            "Give each a role, or a constant under [feeds].",
            "[inputs]",
            *(f'{alias} = "<ids, mask, padding, segments, positions or pair_mask>"' for alias in unresolved),
            trial_values={"inputs": dict.fromkeys(unresolved, "segments")},
        )
    return roles


def _match_conventional_role(alias: str) -> Role | None:
    return next((role for role, name in _CONVENTIONAL_NAMES.items() if name.fullmatch(alias)), None)


def _get_max_table_size(graph: InlinedGraph, alias: str) -> int:
    return max((count_table_rows(graph, lookup) for lookup in find_input_lookups(graph, alias)), default=0)


def _find_first_layer(graph: InlinedGraph) -> tf.Operation | None:
    return next((op for op in graph.ops if op.type.startswith(WEIGHTED) and graph.get_data_inputs(op)), None)


def _are_kernel_branches(graph: InlinedGraph, aliases: list[str]) -> bool:
    """Return whether `aliases` form a multi-channel CNN, each with a distinct embedding and kernel width."""
    convolutions = [op for op in graph.ops if op.type == "Conv2D"]
    embedding_tables, kernels = set(), set()
    for alias in aliases:
        lookups = find_input_lookups(graph, alias)
        branch_convolutions = [
            op for op in convolutions if find_elementwise_chain(graph, op.inputs[0])[0].op in lookups
        ]
        if len(branch_convolutions) != 1:
            return False
        embedding_tables.add(find_table_source(lookups[0]))
        kernels.add(graph.run(branch_convolutions[0].inputs[1]).shape[:2])
    return len(embedding_tables) == len(kernels) == len(aliases)


def _detect_mask_role(
    graph: InlinedGraph, signature: Signature, roles: Mapping[str, Role], alias: str, tokenizer: Tokenizer
) -> Role | None:
    """Detect a mask, and its polarity, by whether ids at masked positions leave the output unchanged."""
    length = (signature.inputs[alias].shape or (None,))[-1] or min(_PROBE_LENGTH, tokenizer.capacity)
    variants = np.random.default_rng(0).integers(1, tokenizer.id_count, (4, 1, length))
    # Only the last quarter differs, outside the receptive field of a convolution at the middle.
    variants[:, :, : length - max(length // 4, 1)] = variants[0, :, :1]
    first_half = (np.arange(length) < length / 2)[None]

    sequences = [
        name
        for name, spec in signature.inputs.items()
        if spec.shape == signature.inputs[alias].shape or name in roles
    ]
    probe_signature = signature.with_placeholders(
        [name for name in signature.inputs if name not in sequences]
    )

    def measure_output_range(values: np.ndarray) -> float:
        outputs = []
        for ids in variants:
            values_by_role = {"ids": ids, "mask": np.ones_like(ids), None: np.ones_like(ids)}
            inputs = {name: values_by_role.get(roles.get(name), np.zeros_like(ids)) for name in sequences}
            complete = probe_signature.fill_inputs(inputs | {alias: values})
            outputs.append(graph.servable.predict(signature.name, signature.output, complete))
        return float(np.ptp(outputs, axis=0).max())

    range_under_zeros, range_under_ones = measure_output_range(first_half), measure_output_range(~first_half)
    if range_under_zeros < range_under_ones / 1000:
        return "mask"
    return "padding" if range_under_ones < range_under_zeros / 1000 else None
