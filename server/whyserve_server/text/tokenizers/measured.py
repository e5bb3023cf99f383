"""Recovers the offsets of an in-graph tokenizer by running it on the whole text and on each piece."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice, pairwise, takewhile
from operator import eq

import numpy as np

from whyserve_server.graph.inlined import UnsupportedGraph
from whyserve_server.text.tokenizers.base import PaddingConfig, Tokenizer, merge_subwords
from whyserve_server.text.tokenizers.words import is_boundary

GraphIds = Callable[[Sequence[str | tuple[str, str]]], np.ndarray]
"""Maps texts or pairs to the ids that reach the embedding, [texts, length]."""
_Token = tuple[int, int, int]  # (id, start, end)

_CHUNK = re.compile(r"\S+")
_CHUNK_BATCH_SIZE = 256
LONG_TEXT_WORDS = 20_000  # Exceeds any model's fixed sequence length.
_UNKNOWN_CHARACTERS = ("\ua66e", "\ua66c")  # Rare letters that are out of vocabulary.
_COMMON_WORDS = "the a of and is was not very good bad great time people film what who where free".split()  # noqa: SIM905


class MeasuredTokenizer(Tokenizer):
    """Always returns the graph's ids. Raises UnsupportedGraph if they cannot be mapped to offsets."""

    def __init__(self, compute_graph_ids: GraphIds, id_count: int, sentence: str) -> None:
        self._compute_graph_ids = compute_graph_ids
        rows = compute_graph_ids(["", "the", "the the the"])
        if rows.ndim != 2 or len(rows) != 3:
            raise UnsupportedGraph(f"its embedding's ids must have shape [texts, length]; got {rows.shape}")
        empty, word = rows[0].tolist(), rows[1].tolist()
        prefix_ids = empty[: next((index for index, token in enumerate(word) if token != empty[index]), 0)]
        pad_id = empty[-1]
        suffix_ids = _strip_padding(empty[len(prefix_ids) :], pad_id)
        longest = compute_graph_ids(["the " * LONG_TEXT_WORDS]).shape[1]
        is_fixed = longest < LONG_TEXT_WORDS
        super().__init__(
            PaddingConfig(longest if is_fixed else None, pad_id), -1, id_count, prefix_ids, suffix_ids
        )
        first_ids, second_ids = self._encode_texts(_UNKNOWN_CHARACTERS)
        self.unknown_id = first_ids[0] if first_ids == second_ids and len(first_ids) == 1 else -1
        truncates = self._encode_texts(["the " * LONG_TEXT_WORDS + "film"]) == self._encode_texts(
            ["the " * LONG_TEXT_WORDS]
        )
        is_consistent = self._encode_texts([sentence])[0] == self._encode_pieces(sentence)
        if not self._encode_pieces("the") or truncates != is_fixed or not is_consistent:
            raise UnsupportedGraph("its tokens cannot be mapped to words")

    def _encode_texts(self, texts: Sequence[str | tuple[str, str]]) -> list[list[int]]:
        rows = (_strip_padding(row, self.padding.pad_id) for row in self._compute_graph_ids(texts).tolist())
        return [row[len(self._prefix_ids) : len(row) - len(self._suffix_ids)] for row in rows]

    def _encode_pieces(self, text: str) -> list[int]:
        return [token for token, _, _ in islice(self._iter_piece_tokens(text), self.capacity)]

    def _iter_piece_tokens(self, text: str) -> Iterator[_Token]:
        """Split each run of non-space characters at punctuation, if that gives the ids of the whole run."""
        runs = (match.span() for match in _CHUNK.finditer(text))
        while block := list(islice(runs, _CHUNK_BATCH_SIZE)):
            parts_by_run = {run: _split_at_boundaries(text, *run, self.capacity) for run in block}
            spans = list({*block, *(part for parts in parts_by_run.values() for part in parts)})
            # A byte-level token includes the preceding space.
            pieces = [text[start - (text[start - 1 : start] == " ") : end] for start, end in spans]
            distinct = list(dict.fromkeys(pieces))
            ids_by_piece = dict(zip(distinct, self._encode_texts(distinct), strict=True))
            tokens = {
                span: [(token, *span) for token in ids_by_piece[piece]]
                for span, piece in zip(spans, pieces, strict=True)
            }
            for run, parts in parts_by_run.items():
                part_tokens = [token for part in parts for token in tokens[part]]
                agrees = [entry[0] for entry in part_tokens[: self.capacity]] == [
                    entry[0] for entry in tokens[run]
                ]
                yield from part_tokens if agrees else tokens[run]

    def _split_tokens(self, text: str, limit: int) -> tuple[np.ndarray, np.ndarray, int]:
        (whole,), tokens = self._encode_texts([text]), list(islice(self._iter_piece_tokens(text), limit))
        ids = [token for token, _, _ in tokens]
        if ids[: self.capacity] != whole[:limit]:  # As when a tag with a space in it is stripped.
            extra = tokens[self.capacity :] if len(whole) == self.capacity else []
            indices = align_ids(whole, ids) if tokens else []
            tokens = [
                (token, *tokens[index][1:]) for token, index in zip(whole, indices, strict=False)
            ] + extra
        table = np.array(tokens, np.int32).reshape(-1, 3)
        return table[:, 0], table[:, 1:], 0

    def encode(self, text: str) -> np.ndarray:
        return self._add_special_tokens(np.array(self._encode_texts([text])[0], np.int32))

    def sample_words(self, random: np.random.Generator, count: int) -> list[str]:
        return random.choice(_COMMON_WORDS, count).tolist()

    def _group_words(
        self, text: str, spans: np.ndarray, unknown: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return merge_subwords(text, spans, unknown)


def measure_pair_capacities(tokenizers: Sequence[MeasuredTokenizer], pair: tuple[str, str]) -> list[int]:
    """Return the token count that the graph keeps of each text. It may truncate both to fit one sequence."""
    capacities = [tokenizer.capacity for tokenizer in tokenizers]
    # In a joined sequence, a separator precedes the later text.
    side = int(len(tokenizers[1]._prefix_ids) < len(tokenizers[0]._prefix_ids))
    single_ids, joined_ids = tokenizers[side]._encode_texts([pair[side], pair])
    other_single_ids, other_joined_ids = tokenizers[1 - side]._encode_texts([pair[1 - side], pair])
    if single_ids != joined_ids or other_single_ids != other_joined_ids:
        matches = takewhile(bool, map(eq, single_ids, joined_ids, strict=False))
        capacities[side] = sum(matches)
        capacities[1 - side] = max(len(joined_ids) - capacities[side], 0)
    return capacities


def align_ids(ids: Sequence[int], others: Sequence[int]) -> list[int]:
    """Return, for each of `ids`, the index in `others` of the matching token, or else of the nearest."""
    indices = []
    for _, start, end, low, high in SequenceMatcher(None, ids, others, autojunk=False).get_opcodes():
        indices += [min(low + step, max(high - 1, low), len(others) - 1) for step in range(end - start)]
    return indices


def _strip_padding(ids: list[int], pad_id: int) -> list[int]:
    end = len(ids)
    while end and ids[end - 1] == pad_id:
        end -= 1
    return ids[:end]


def _split_at_boundaries(text: str, start: int, end: int, max_tokens: int) -> list[tuple[int, int]]:
    inner = (index for index in range(start + 1, end) if is_boundary(text, index))
    return list(islice(pairwise([start, *inner, end]), 2 * max_tokens + 2))
