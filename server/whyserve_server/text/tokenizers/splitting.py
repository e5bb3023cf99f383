"""Splits code points into words and looks them up, in one compiled pass."""

from collections.abc import Mapping

import numpy as np
from numba import njit

# Character roles: continues a word, ends a word, is skipped, or is a word by itself.
LETTER, SEPARATOR, IGNORED, ALONE = range(4)
_SEED, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_START, _END, _ID = range(3)


def to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def create_character_roles(separators: str) -> np.ndarray:
    """Return a role per code point. The last entry applies to all higher code points."""
    roles = np.full(max(map(ord, separators), default=0) + 2, LETTER, np.uint8)
    roles[to_code_points(separators)] = SEPARATOR
    return roles


def build_vocabulary_table(vocabulary: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the words' concatenated code points, and an open-addressing hash table of (start, end, id)."""
    letters = to_code_points("".join(vocabulary))
    ends = np.cumsum([len(word) for word in vocabulary], dtype=np.int64)
    return letters, _fill_slots(letters, ends, np.fromiter(vocabulary.values(), np.int32, len(vocabulary)))


@njit(cache=True, inline="always")
def _find_slot(word: np.ndarray, start: int, end: int, letters: np.ndarray, slots: np.ndarray) -> int:
    """Return the slot that holds `word[start:end]`, or the empty slot for inserting it."""
    digest = _SEED
    for i in range(start, end):
        digest = (digest ^ np.uint64(word[i])) * _PRIME
    slot = np.int64((digest ^ (digest >> np.uint64(32))) & np.uint64(len(slots) - 1))
    while slots[slot, _ID] >= 0:
        if slots[slot, _END] - slots[slot, _START] == end - start:
            shift, i = slots[slot, _START] - start, start
            while i < end and letters[i + shift] == word[i]:
                i += 1
            if i == end:
                break
        slot = (slot + 1) & (len(slots) - 1)
    return int(slot)


@njit(cache=True)
def _fill_slots(letters: np.ndarray, ends: np.ndarray, ids: np.ndarray) -> np.ndarray:
    size = 4
    while size < 2 * len(ids):
        size *= 2
    slots, start = np.full((size, 3), -1, np.int32), 0
    for index, end in enumerate(ends):
        slot = _find_slot(letters, start, end, letters, slots)
        slots[slot, _START], slots[slot, _END], slots[slot, _ID] = start, end, ids[index]
        start = end
    return slots


@njit(cache=True)
def split_words(
    text: np.ndarray, roles: np.ndarray, letters: np.ndarray, slots: np.ndarray, unknown_id: int, limit: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the first `limit` words' ids and spans, and the count dropped because `unknown_id` is -1."""
    limit = min(limit, len(text))
    ids, spans, word = (
        np.empty(limit, np.int32),
        np.empty((limit, 2), np.int32),
        np.empty(len(text), np.uint32),
    )
    count = dropped_count = length = start = end = 0
    for position in range(len(text) + 1):
        role = roles[min(text[position], len(roles) - 1)] if position < len(text) else SEPARATOR
        if role in (LETTER, ALONE):
            start, end = (start if length else position), position + 1
            word[length] = text[position]
            length += 1
        if length and role in (SEPARATOR, ALONE):
            token = slots[_find_slot(word, 0, length, letters, slots), _ID]
            length = 0
            if token < 0 and unknown_id < 0:
                dropped_count += 1
                continue
            ids[count], spans[count, 0], spans[count, 1] = (token if token >= 0 else unknown_id), start, end
            count += 1
            if count == limit:
                break
    return ids[:count], spans[:count], dropped_count
