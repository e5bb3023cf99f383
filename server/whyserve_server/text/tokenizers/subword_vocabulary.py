"""Detects subword vocabulary files, which give wrong token ids if they are read as lists of whole words."""

import json
import re
from contextlib import suppress
from pathlib import Path

from whyserve_server.errors import UnusableModel

WORDPIECE = "WordPiece"
_TOKEN_PATTERNS = {
    WORDPIECE: re.compile(r"##[^#]"),
    "byte-level BPE": re.compile(r"Ġ."),
    "SentencePiece": re.compile(r"▁."),
    "BPE": re.compile(r".+(</w>|@@)$"),
}
_FILE_PREFIXES = {
    b"### SubwordTextEncoder": "SubwordTextEncoder",
    b"IQ== 0": "tiktoken BPE",
    b"#version:": "BPE",
}
# A protobuf whose first field is a piece: a short string, then a float score.
_SENTENCEPIECE_MODEL = re.compile(rb"\n.\n.{2,40}\x15", re.DOTALL)
# Word vocabularies from web text contain a few tokens such as "##th".
_MIN_MARKED_FRACTION = 0.01
_MIN_MERGED_TOKEN_COUNT = 10


def detect_subword_algorithm(path: Path) -> str | None:
    """Return the name of the subword algorithm that the vocabulary file at `path` belongs to, or None."""
    content = path.read_bytes()
    if _SENTENCEPIECE_MODEL.match(content):
        return "SentencePiece"
    for prefix, algorithm in _FILE_PREFIXES.items():
        if content.startswith(prefix):
            return algorithm
    tokens = _list_tokens(content.decode("utf-8-sig", errors="replace"))
    for algorithm, pattern in _TOKEN_PATTERNS.items():
        if sum(bool(pattern.match(token)) for token in tokens) > _MIN_MARKED_FRACTION * len(tokens):
            return algorithm
    if path.with_name("merges.txt").is_file() or _is_merge_ordered(tokens):
        return "BPE"
    return WORDPIECE if {"[CLS]", "[SEP]"} <= set(tokens) else None


def create_subword_error(file_name: str, algorithm: str) -> UnusableModel:
    message = (
        f"`{file_name}` is a {algorithm} vocabulary. It does not define normalization or special tokens, and "
        "reading it as whole words would change the prediction. Put the model's tokenizer.json beside it "
        "(transformers saves one: `AutoTokenizer.from_pretrained(DIRECTORY).save_pretrained(DIRECTORY)`), "
        'and replace `vocabulary`, `split` and `unknown` under [text] with `tokenizer = "tokenizer.json"`.'
    )
    if algorithm == WORDPIECE:
        message += (
            f" For BERT's tokenizer, `vocabulary = \"{file_name}\"` also works if the model's "
            "tokenizer_config.json, with `tokenizer_class`, is beside it."
        )
    return UnusableModel("BAD_TOKENIZER", message)


def _list_tokens(content: str) -> list[str]:
    """Return the tokens in id order. Ignore other columns, which in SentencePiece's .vocab hold scores."""
    with suppress(ValueError, TypeError):
        entries = json.loads(content)
        return list(
            map(str, sorted(entries, key=entries.__getitem__) if isinstance(entries, dict) else entries)
        )
    return [fields[0] for line in content.split("\n") if (fields := line.split())]


def _is_merge_ordered(tokens: list[str]) -> bool:
    """Return whether each alphabetic token joins two earlier tokens, as in BPE without boundary markers."""
    earlier_tokens, merged_count = set[str](), 0
    for token in tokens:
        if len(token) > 1 and token.isalpha():
            if not any({token[:index], token[index:]} <= earlier_tokens for index in range(1, len(token))):
                return False
            merged_count += 1
        earlier_tokens.add(token)
    return merged_count >= _MIN_MERGED_TOKEN_COUNT
