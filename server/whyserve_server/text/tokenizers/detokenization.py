"""Converts token ids to a text that the tokenizer encodes to exactly those ids."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from whyserve_server.text.tokenizers.base import SubwordTokenizer, Tokenizer, WordTokenizer

_UNKNOWN_TOKEN_CANDIDATES = ("[UNK]", "<unk>", "\ufffd")  # The last is for character tokenizers.
_WORDS_BY_TOKENIZER: WeakKeyDictionary[WordTokenizer, dict[int, str]] = WeakKeyDictionary()


def detokenize_ids(tokenizer: Tokenizer, ids: list[int]) -> str | None:
    """Return a text that encodes to `ids` (with special tokens, without padding), or None."""
    if not _are_valid_ids(tokenizer, ids):
        return None
    text_ids = ids[len(tokenizer._prefix_ids) : len(ids) - len(tokenizer._suffix_ids)]
    return next(
        (
            text
            for text in _iter_candidate_texts(tokenizer, text_ids)
            if tokenizer.encode(text).tolist() == ids
        ),
        None,
    )


def detokenize_pair(tokenizer: SubwordTokenizer, ids: list[int]) -> tuple[str, str] | None:
    """Like `detokenize_ids`, for two texts in one sequence."""
    before, between, after = ([token for token, _ in part] for part in tokenizer._pair_template)
    text_ids = ids[len(before) : len(ids) - len(after)]
    if not _are_valid_ids(tokenizer, ids) or between[0] not in text_ids:
        return None
    separator_index = text_ids.index(between[0])
    pairs = zip(
        _iter_candidate_texts(tokenizer, text_ids[:separator_index]),
        _iter_candidate_texts(tokenizer, text_ids[separator_index + len(between) :]),
        strict=True,
    )
    return next((pair for pair in pairs if tokenizer.encode_pair(*pair)[0].tolist() == ids), None)


def _are_valid_ids(tokenizer: Tokenizer, ids: list[int]) -> bool:
    return not ids or (min(ids) >= 0 and max(ids) < tokenizer.id_count)


def _iter_candidate_texts(tokenizer: Tokenizer, ids: list[int]) -> Iterator[str]:
    if isinstance(tokenizer, SubwordTokenizer):
        decoded = tokenizer._inner.decode(ids, skip_special_tokens=False)
        yield decoded
        yield decoded.replace(" ##", "")  # A WordPiece file need not name its decoder.
    elif isinstance(tokenizer, WordTokenizer):
        words = _get_words_by_id(tokenizer)
        tokens = [words.get(token, "") for token in ids]
        yield " ".join(tokens)
        yield "".join(tokens)


def _get_words_by_id(tokenizer: WordTokenizer) -> dict[int, str]:
    if (words := _WORDS_BY_TOKENIZER.get(tokenizer)) is None:
        letters = tokenizer._code_points.tobytes().decode("utf-32-le")
        words = {token: letters[start:end] for start, end, token in tokenizer._slots.tolist() if token >= 0}
        unknown = tokenizer.unknown_id
        names = (words.get(unknown, ""), *_UNKNOWN_TOKEN_CANDIDATES)
        words[unknown] = next((name for name in names if tokenizer.encode(name).tolist() == [unknown]), "")
        _WORDS_BY_TOKENIZER[tokenizer] = words
    return words
