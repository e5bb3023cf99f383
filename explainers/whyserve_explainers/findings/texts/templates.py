"""Reduces a text to its template: its words without identifiers, dates, names and signatures."""

import re

# Scripts without spaces (Thai to Burmese, Khmer, kana, Chinese) have one token per character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s\x00-\xbf\u2000-\u206f\u3000-\u3004\uff00-\uff65]")
_TOKEN = re.compile(rf"[^\s{_UNSPACED}\u3000-\u3004\uff00-\uff65]+")
_IDENTIFIER_MARK = re.compile(r"\d|@\w|://|^www\.")
_WORD_WITH_DIGITS = re.compile(r"\W*[a-z]+\d{1,3}\W*")  # "mp3" and "b12" are vocabulary.
_WORDS_BEFORE_NUMBER = re.compile(r"[A-Za-z]{2,}[.,!?;:#(\[]+(?=[\w#])(?!//)")  # "film.#12" keeps "film".
_CALENDAR_WORDS = frozenset(
    "january february march april june july august september october november december "  # noqa: SIM905
    "jan feb mar apr jun jul aug sep sept oct nov dec pm utc gmt "
    "monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri".split()
)
_SEGMENT_END = re.compile(r"(?<=[.!?:])\s+|[\n|。！？]|\s[-–—~]+\s")
_GREETING = re.compile(r"\A\s*(?:hi|hello|hey|dear)\b(?: [\w.'-]+){0,3} ?[,:!\n]", re.IGNORECASE)
_SIGNATURE = re.compile(
    r"(?:[.!?\n]\s{0,4}(?:(?:(?:best|kind|warm|many) )?(?:regards|wishes)|sincerely|cheers,|thanks,|"
    r"thank you,|best,|yours\b|signed\b|sent from|sent by|posted by|[-–—~]{1,2} ?(?=\w))|\n-- ?\n)"
    r"(?:\W{0,4}\b\w+\b){0,8}\W{0,4}\Z",
    re.IGNORECASE,
)
_MAX_SIGNATURE_LENGTH = 160


def split_segments(text: str) -> list[list[str]]:
    """The words of each sentence or line, without identifiers, numbers, dates, addresses and punctuation."""
    if _IDENTIFIER_MARK.search(text):
        text = _TOKEN.sub(_remove_identifier, text)
    text = text.replace("'", "").replace("’", "")  # "O'Neil" and "don't" are one word each.
    segments = (
        [
            word
            for word in _WORD.findall(segment)
            if word.lower() not in _CALENDAR_WORDS and not word.isdigit()
        ]
        for segment in _SEGMENT_END.split(text)
    )
    return [words for words in segments if words]


def remove_salutations(text: str) -> str:
    """`text` without an opening such as "Dear Ann," and a closing such as "Regards, Bo"."""
    if signature := _SIGNATURE.search(text, max(len(text) - _MAX_SIGNATURE_LENGTH, 1)):
        text = text[: signature.start()]
    return _GREETING.sub("", text)


def remove_names(words: list[str]) -> list[str]:
    """`words` without the capitalized ones. The first word is a name only if the second is one too."""
    is_name = [word[0].isupper() and word != "I" for word in words]
    if len(words) > 1 and not is_name[1]:
        is_name[0] = False
    return [word for word, is_removed in zip(words, is_name, strict=True) if not is_removed]


def _remove_identifier(match: re.Match[str]) -> str:
    token = match[0]
    if token.isalpha() or not _IDENTIFIER_MARK.search(token) or _WORD_WITH_DIGITS.fullmatch(token):
        return token
    prefix = None if "@" in token or token.startswith("www.") else _WORDS_BEFORE_NUMBER.match(token)
    return (prefix[0] if prefix else "") + (token[-1] if token[-1] in ".!?:" else " ")
