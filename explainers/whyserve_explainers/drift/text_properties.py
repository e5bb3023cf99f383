"""Named properties of texts: length, spelling, markup and script."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from whyserve_explainers.drift.attributes import Property
from whyserve_explainers.features.phrases import Corpus

_MIN_TYPO_LENGTH, _MAX_TYPO_LENGTH = 4, 20  # Most shorter words are one edit from another word.
# Every repetition is bounded or cannot backtrack, so a search takes linear time.
_PATTERNS = {
    "has an @mention": r"(?<![\w@])@\w+",
    "has a #hashtag": r"(?<![\w&#])#[^\W\d]\w*",
    "has a URL": r"(?:https?://|www\.)\S+",
    "has an email address": r"(?<=\w)@[\w-]{1,63}\.\w+",
    "has HTML markup": r"</?[a-zA-Z][^<>]{0,80}>|&#?\w{2,8};",
    "has an emoji or emoticon": r"[\u2600-\u27bf\U0001f300-\U0001faff]|(?<!\w)[:;]-?[()DP](?!\w)",
    "has a digit": r"\d+",
    "has a question mark": r"[?？؟]",
    "has an exclamation mark": r"[!！]",
    "has repeated punctuation": r"[!?.]{2,}",
    "has a letter three times in a row": r"([^\W\d_])\1\1+",
    "has a word in capitals": r"\b[A-Z]{3,40}\b",
    "has a line break": r"[\r\n]",
    "has accented letters": r"[\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u1e00-\u1eff]",
    "has a non-Latin script": r"[^\W\d\x00-\u036f\u1e00-\u1eff]+",
    "has encoding errors": r"\ufffd|[ÂÃ][\x80-\xbf]|â€|[\x00-\x08]",
    "has invisible characters": r"[\u00ad\u200b\u2060\ufeff]",
}


def measure_texts(corpus: Corpus) -> Iterator[Property]:
    """Yield the properties that do not depend on a model."""
    texts = [document.text for document in corpus.documents]
    yield Property("word count", np.bincount(corpus.document_indices, minlength=len(texts)))
    is_typo, rows = _find_typos(corpus)[corpus.words], corpus.document_indices
    yield Property(
        "likely typos (misspelled words)",
        np.bincount(rows[is_typo], minlength=len(texts)) / np.bincount(rows, minlength=len(texts)).clip(1),
        lambda row: [corpus.get_span(offset) for offset in np.flatnonzero(is_typo & (rows == row)).tolist()],
    )
    yield Property("is all lower case", np.array([text.islower() for text in texts]))
    yield Property("is all upper case", np.array([text.isupper() for text in texts]))
    yield Property("ends without punctuation", np.array([text.rstrip()[-1:].isalnum() for text in texts]))
    for name, pattern in _PATTERNS.items():
        yield _match_pattern(name, re.compile(pattern), texts)


def _match_pattern(name: str, pattern: re.Pattern[str], texts: Sequence[str]) -> Property:
    return Property(
        name,
        np.array([pattern.search(text) is not None for text in texts]),
        lambda row: [match.span() for match in pattern.finditer(texts[row])],
    )


def _find_typos(corpus: Corpus) -> np.ndarray:
    """Return a mask [vocabulary] of words that occur in one text, and about one edit from a repeated word."""
    # A text that is in both data sets counts once. Otherwise a subset would seem to have no rare words.
    first_rows = list({document.text: row for row, document in enumerate(corpus.documents)}.values())
    is_counted = np.isin(corpus.document_indices, first_rows)
    occurrences = zip(
        corpus.document_indices[is_counted].tolist(), corpus.words[is_counted].tolist(), strict=True
    )
    text_counts = Counter(corpus.vocabulary[word] for _, word in set(occurrences))
    words = [word for word in text_counts if word.isalpha() and len(word) <= _MAX_TYPO_LENGTH]
    variants = {variant for word in words if text_counts[word] > 1 for variant in _list_deletions(word)}
    typos = {
        word
        for word in words
        if text_counts[word] == 1
        and len(word) >= _MIN_TYPO_LENGTH
        and not variants.isdisjoint(_list_deletions(word))
    }
    return np.array([word in typos for word in corpus.vocabulary], bool)


def _list_deletions(word: str) -> list[str]:
    """Return `word` and its variants without one letter. Words that are one edit apart have one in common."""
    return [word[:index] + word[index + 1 :] for index in range(len(word) + 1)]
