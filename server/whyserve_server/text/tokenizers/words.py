"""Merges subword tokens into words."""

import re
import unicodedata
from functools import lru_cache

import numpy as np

# Scripts that are written without spaces: Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_JOINERS, _APOSTROPHES = "\u200c\u200d", "'’"
# A run without spaces from its first letter or digit to its last, one unspaced letter, or a run of symbols.
_WORD_PATTERN = re.compile(
    rf"(?=\w)[{_UNSPACED}]|[^\W{_UNSPACED}](?:[^\s{_UNSPACED}]*[^\W{_UNSPACED}])?"
    r"|[^\s\x00-\xbf\u2000-\u206f\u3000-\u303f\uff00-\uff65\w]+"
)


def estimate_word_spans(text: str) -> np.ndarray:
    """Return word spans [words, 2] for a model whose tokenizer is unknown."""
    return join_tokens(text, [match.span() for match in _WORD_PATTERN.finditer(text)])[0]


def join_tokens(text: str, tokens: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return word spans [words, 2] and each token's word index. In unspaced scripts, each token is a word."""
    words: list[list[int]] = []
    word_indices = []
    for start, end in tokens:
        piece = text[start:end]
        start = end - len(piece.lstrip())  # A byte-level token includes the preceding space.
        end = start + len(piece.strip())
        if start < end:
            while end < len(text) and _is_mark(text[end]):  # A tokenizer may have stripped it.
                end += 1
            if words and (start < words[-1][1] or (start == words[-1][1] and _is_inside_word(text, start))):
                words[-1][1] = max(end, words[-1][1])
            else:
                words.append([start, end])
        word_indices.append(max(len(words) - 1, 0))
    return np.array(words, np.int32).reshape(-1, 2), np.array(word_indices if words else [], np.int32)


def is_boundary(text: str, index: int) -> bool:
    return not (_is_mark(text[index]) or _is_inside_word(text, index))


def _is_inside_word(text: str, index: int) -> bool:
    before, after = text[index - 1], text[index]
    if before == "\u200d":
        return True
    if before in _APOSTROPHES and index > 1:
        before = text[index - 2]
    elif after in _APOSTROPHES and index + 1 < len(text):
        after = text[index + 1]
    return _is_letter(before) and _is_letter(after)


@lru_cache(4096)
def _is_mark(character: str) -> bool:
    """Return whether `character` modifies the previous one: an accent, vowel sign, joiner or skin tone."""
    is_skin_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    return unicodedata.category(character)[0] == "M" or character in _JOINERS or is_skin_tone


@lru_cache(4096)
def _is_letter(character: str) -> bool:
    is_wordlike = unicodedata.category(character)[0] in "LMN" or character in _JOINERS
    return is_wordlike and not _IS_UNSPACED(character) and character != "\ufe0f"
