"""Scores words by AttnLRP (Achtibat et al., 2024), with one forward and one backward pass."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from whyserve_explainers.local.explanation import Tokens
from whyserve_server.classifier.log_odds import build_log_odds_gradient
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.graph.backward import build_modified_gradients
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, get_weight_shape
from whyserve_server.graph.row_gradients import build_row_rules
from whyserve_server.text.batching import Inputs
from whyserve_server.text.embeddings import find_table_source, find_word_lookups
from whyserve_server.text.packed import PackedModel
from whyserve_server.text.preprocessing import TextPreprocessor
from whyserve_server.text.tokenizers.measured import align_ids

_TARGETS = ":targets"  # Batched with the inputs. It is not a valid input alias, so it cannot collide.


class TokenRelevance:
    """A token's relevance is its embedding times the modified gradient. Thread-safe.

    With `supports_bfloat16`, a packed model's backward pass can run in bfloat16. The forward pass never does.
    """

    def __init__(
        self,
        model: InlinedGraph | PackedModel,
        preprocessor: TextPreprocessor,
        scoring: Scoring,
        *,
        supports_bfloat16: bool = False,
    ) -> None:
        self._packed = model if isinstance(model, PackedModel) else None
        self._graph = graph = model.graph if isinstance(model, PackedModel) else model
        # The texts of a pair that each lookup reads. With no second id input, one lookup reads both.
        self._sides: dict[tf.Operation, list[int]] = {}
        for role, sides in (
            ("text", [0]),
            ("ids", [0] if preprocessor.needs_pair else [0, 1]),
            ("pair", [1]),
            ("pair_ids", [1]),
        ):
            for alias in (alias for alias in preprocessor.roles if preprocessor.roles[alias] == role):
                for lookup in find_word_lookups(graph, alias):
                    self._sides[lookup] = sorted({*self._sides.get(lookup, ()), *sides})
        if not self._sides:
            raise UnsupportedGraph("its text does not reach an embedding")
        if any(
            op.type != "OneHot" and len(get_weight_shape(find_table_source(op).outputs[0])) == 1
            for op in self._sides
        ):
            raise UnsupportedGraph("it looks up one float per token, such as a quantized embedding's scale")
        vectors = [lookup.outputs[0] for lookup in self._sides]
        with graph.servable.graph.as_default():
            self._targets = tf.compat.v1.placeholder(tf.int32, [None])
            targets = self._targets[:, None] if scoring.kind == "binary" else self._targets
            self._use_bfloat16 = tf.compat.v1.placeholder(tf.bool, ())
            switch = self._use_bfloat16 if supports_bfloat16 else None
            rules = build_row_rules(self._packed.packed_graph, switch) if self._packed else None
            gradients = build_modified_gradients(
                graph, *build_log_odds_gradient(graph, scoring, targets), vectors, rules
            )
            relevance = [
                tf.reduce_sum(tf.cast(x * g, tf.float32), -1) for x, g in zip(vectors, gradients, strict=True)
            ]
        self._fetches = [
            graph.output,
            *(graph.get_data_inputs(lookup)[0] for lookup in self._sides),
            *relevance,
        ]

    def __call__(
        self, inputs: Inputs, tokens: Sequence[Tokens], target: int | None, *, use_bfloat16: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw output for single-row `inputs`, and scores [words] for `target` (None: argmax)."""
        inputs = {**inputs, _TARGETS: np.array([-1 if target is None else target], np.int32)}
        run = self._run_bfloat16 if use_bfloat16 else self._run_graph
        output, *others = self._packed.run_pass(run, inputs) if self._packed else run(inputs)
        ids, relevance = others[: len(self._sides)], others[len(self._sides) :]
        scores = [np.zeros(len(text_tokens.spans)) for text_tokens in tokens]
        for sides, graph_ids, values in zip(self._sides.values(), ids, relevance, strict=True):
            graph_ids, values, start = graph_ids.ravel().astype(np.int32), values.ravel(), 0
            for text_tokens, total in ((tokens[side], scores[side]) for side in sides if side < len(tokens)):
                indices, is_matched = _locate_tokens(text_tokens, graph_ids, start)
                total += np.bincount(text_tokens.word_indices[is_matched], values[indices], len(total))
                start = indices.max(initial=start - 1) + 1
        return output, np.concatenate(scores)

    def _run_graph(self, inputs: Inputs, use_bfloat16: bool = False) -> list[np.ndarray]:
        feeds = self._graph.build_feeds(
            {alias: value for alias, value in inputs.items() if alias != _TARGETS}
        )
        return self._graph.run(
            self._fetches, feeds | {self._targets: inputs[_TARGETS], self._use_bfloat16: use_bfloat16}
        )

    def _run_bfloat16(self, inputs: Inputs) -> list[np.ndarray]:
        return self._run_graph(inputs, use_bfloat16=True)


def _locate_tokens(tokens: Tokens, graph_ids: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the text's tokens in `graph_ids[start:]`, and a mask of the matched tokens."""
    token_ids = tokens.ids[tokens.first_index : tokens.first_index + len(tokens.word_indices)]
    if 0 < len(token_ids) <= len(graph_ids) - start:
        for first in (
            np.flatnonzero(graph_ids[start : len(graph_ids) - len(token_ids) + 1] == token_ids[0]) + start
        ):
            if np.array_equal(graph_ids[first : first + len(token_ids)], token_ids):
                return first + np.arange(len(token_ids)), np.ones(len(token_ids), bool)
    # The graph truncated the text to fit its pair.
    indices = start + np.array(
        align_ids(token_ids.tolist(), graph_ids[start:].tolist()) if start < len(graph_ids) else [], np.intp
    )
    is_matched = np.zeros(len(token_ids), bool)
    is_matched[: len(indices)] = graph_ids[indices] == token_ids[: len(indices)]
    return indices[is_matched[: len(indices)]], is_matched
