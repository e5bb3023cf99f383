"""The tokenizer interface, and its word-level and subword implementations."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_server.text.tokenizers.normalizers import Normalizer, Origins
from whyserve_server.text.tokenizers.splitting import build_vocabulary_table, split_words, to_code_points
from whyserve_server.text.tokenizers.words import join_tokens


@dataclass(frozen=True)
class PaddingConfig:
    """How ids are truncated and padded to `length`. If it is None, the model reads every token.

    `is_max_length` means that `length` is the model's maximum, and not the padded length used in training.
    """

    length: int | None = None
    pad_id: int = 0
    pads_start: bool = False
    truncates_start: bool = False
    pad_is_known: bool = True
    is_max_length: bool = False


class EncodedText(str):
    """A text with the `ids` to feed for it, such as one that starts inside a word that was truncated."""

    ids: np.ndarray

    def __new__(cls, text: str, ids: np.ndarray) -> EncodedText:
        instance = super().__new__(cls, text)
        instance.ids = ids
        return instance


class Tokenizer(ABC):
    def __init__(
        self,
        padding: PaddingConfig,
        unknown_id: int,
        id_count: int,
        prefix_ids: Sequence[int] = (),
        suffix_ids: Sequence[int] = (),
    ) -> None:
        """`unknown_id` is -1 if there is none. `prefix_ids` and `suffix_ids` are special tokens."""
        self.padding, self.unknown_id, self.id_count = padding, unknown_id, id_count
        self._prefix_ids, self._suffix_ids = list(prefix_ids), list(suffix_ids)
        self.special_token_count = len(prefix_ids) + len(suffix_ids)
        self.capacity = padding.length - self.special_token_count if padding.length else sys.maxsize // 4
        self._padding_ids = np.full(padding.length or 0, padding.pad_id, np.int32)

    @abstractmethod
    def _split_tokens(self, text: str, limit: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the ids and spans of at least the first `limit` tokens, and the count of dropped words."""

    @abstractmethod
    def sample_words(self, random: np.random.Generator, count: int) -> list[str]:
        """Return `count` random vocabulary entries, for probe texts."""

    def _truncate_tokens(self, text: str, count: int) -> tuple[np.ndarray, np.ndarray, int, bool]:
        """Return `_split_tokens`'s result truncated to `count` tokens, and whether tokens were removed."""
        if isinstance(text, EncodedText):
            return text.ids, np.zeros((len(text.ids), 2), np.int32), 0, False
        ids, spans, dropped_count = self._split_tokens(
            text, len(text) * 4 if self.padding.truncates_start else count + 1
        )
        if len(ids) <= count:
            return ids, spans, dropped_count, False
        read_range = slice(len(ids) - count, None) if self.padding.truncates_start else slice(count)
        return ids[read_range], spans[read_range], dropped_count, True

    def encode(self, text: str) -> np.ndarray:
        """Return the ids [tokens], truncated and with special tokens, but without padding."""
        return self._add_special_tokens(self._truncate_tokens(text, self.capacity)[0])

    def tokenize(self, text: str, capacity: int | None = None) -> Tokens:
        """Return the padded ids and word offsets of at most `capacity` tokens (default: the model's)."""
        token_ids, spans, dropped_count, truncated = self._truncate_tokens(
            text, self.capacity if capacity is None else capacity
        )
        ids, start = self._add_special_tokens(token_ids), 0
        if len(ids) < len(self._padding_ids):
            start = len(self._padding_ids) - len(ids) if self.padding.pads_start else 0
            padded = self._padding_ids.copy()
            padded[start : start + len(ids)] = ids
            ids = padded
        words = self._group_words(text, spans, token_ids == self.unknown_id)
        return Tokens(ids, start + len(self._prefix_ids), *words, truncated, dropped_count)

    def _add_special_tokens(self, ids: np.ndarray) -> np.ndarray:
        return (
            np.concatenate([self._prefix_ids, ids, self._suffix_ids]).astype(np.int32)
            if self.special_token_count
            else ids
        )

    def _group_words(
        self, text: str, spans: np.ndarray, unknown: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Convert per-token `spans` and `unknown` to word indices, and per-word spans and flags."""
        return np.arange(len(spans), dtype=np.int32), spans, unknown


class WordTokenizer(Tokenizer):
    """Normalizes, splits and looks up words, like TextVectorization and Keras's legacy Tokenizer."""

    def __init__(
        self,
        normalizers: Sequence[Normalizer],
        roles: np.ndarray,
        vocabulary: Mapping[str, int],
        unknown_id: int,
        padding: PaddingConfig,
    ) -> None:
        super().__init__(padding, unknown_id, max([unknown_id, padding.pad_id, *vocabulary.values()]) + 1)
        self._normalizers, self._roles = normalizers, roles
        self._code_points, self._slots = build_vocabulary_table(vocabulary)

    def _split_tokens(self, text: str, limit: int) -> tuple[np.ndarray, np.ndarray, int]:
        origins: Origins = None
        for normalizer in self._normalizers:
            text, origins = normalizer.normalize_text(text, origins)
        ids, spans, dropped_count = split_words(
            to_code_points(text), self._roles, self._code_points, self._slots, self.unknown_id, limit
        )
        if origins is not None:
            spans = np.stack([origins[spans[:, 0], 0], origins[spans[:, 1] - 1, 1]], axis=1)
        return ids, spans, dropped_count

    def sample_words(self, random: np.random.Generator, count: int) -> list[str]:
        entries = random.choice(self._slots[self._slots[:, -1] >= 0], count)
        return [self._code_points[start:end].tobytes().decode("utf-32-le") for start, end, _ in entries]


class SubwordTokenizer(Tokenizer):
    """Wraps a Hugging Face tokenizer whose padding and truncation are disabled."""

    def __init__(self, inner: Any, unknown_id: int, padding: PaddingConfig) -> None:
        self._inner = inner
        sample = inner.encode("a")
        text_indices = [index for index, word in enumerate(sample.word_ids) if word is not None]
        prefix_ids, suffix_ids = sample.ids[: text_indices[0]], sample.ids[text_indices[-1] + 1 :]
        super().__init__(padding, unknown_id, inner.get_vocab_size(), prefix_ids, suffix_ids)
        # The template holds (id, segment id) for the special tokens before, between and after two texts.
        pair_sample = inner.encode("a", "a")
        tokens = list(zip(pair_sample.ids, pair_sample.type_ids, strict=True))
        pair_indices = [
            index for index, is_special in enumerate(pair_sample.special_tokens_mask) if not is_special
        ]
        first, second = pair_indices[: len(text_indices)], pair_indices[len(text_indices) :]
        self._pair_template = tokens[: first[0]], tokens[first[-1] + 1 : second[0]], tokens[second[-1] + 1 :]
        self._pair_segments = pair_sample.type_ids[first[0]], pair_sample.type_ids[second[0]]

    def _split_tokens(self, text: str, limit: int) -> tuple[np.ndarray, np.ndarray, int]:
        size = 8 * limit
        while True:  # Encode only a prefix of a long text. No token crosses a space.
            end = text.find(" ", size)
            encoding = self._inner.encode(text if end < 0 else text[:end], add_special_tokens=False)
            if end < 0 or len(encoding) > limit:
                break
            size = 2 * end
        return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2), 0

    def sample_words(self, random: np.random.Generator, count: int) -> list[str]:
        return [self._inner.decode([token]) for token in random.integers(self.id_count, size=count).tolist()]

    def _group_words(
        self, text: str, spans: np.ndarray, unknown: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return merge_subwords(text, spans, unknown)

    @property
    def supports_pairs(self) -> bool:
        """Whether a special token separates the two texts of a pair."""
        return bool(self._pair_template[1])

    def compute_pair_capacities(self, text: str, pair: str) -> tuple[int, int]:
        """Return each text's token limit under transformers' default `longest_first` truncation."""
        capacity = self.capacity + self.special_token_count - sum(map(len, self._pair_template))
        first, second = (
            len(part.ids if isinstance(part, EncodedText) else self._split_tokens(part, 4 * capacity)[0])
            for part in (text, pair)
        )
        shorter = min(first, second, capacity // 2)
        return (shorter, capacity - shorter) if first <= second else (capacity - shorter, shorter)

    def encode_pair(self, text: str, pair: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the segment ids of the pair as one sequence."""
        text_ids = (
            self._truncate_tokens(*arguments)[0].tolist()
            for arguments in zip((text, pair), self.compute_pair_capacities(text, pair), strict=True)
        )
        tokens = list(self._pair_template[0])
        for ids, segment, after in zip(text_ids, self._pair_segments, self._pair_template[1:], strict=True):
            tokens += [(token, segment) for token in ids] + after
        ids, segments = np.array(tokens, np.int32).T
        return ids, segments


def merge_subwords(
    text: str, spans: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    words, word_indices = join_tokens(text, spans.tolist())
    return word_indices, words, np.bincount(word_indices, unknown[: len(word_indices)], len(words)) > 0
