"""Builds the tokenizer of a model that takes ids, from the file that its whyserve.toml names."""

import json
import math
import string
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import re2
import tokenizers

from whyserve_server.classifier.config import IncompleteConfigError, TextConfig
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import UnusableModel
from whyserve_server.text.tokenizers.base import PaddingConfig, SubwordTokenizer, Tokenizer, WordTokenizer
from whyserve_server.text.tokenizers.hugging_face import (
    apply_tokenizer_config,
    build_bert_description,
    get_special_token,
    is_bert_tokenizer,
    resolve_sides,
)
from whyserve_server.text.tokenizers.normalizers import Lowercase, Normalizer, Replace
from whyserve_server.text.tokenizers.splitting import ALONE, create_character_roles
from whyserve_server.text.tokenizers.subword_vocabulary import (
    WORDPIECE,
    create_subword_error,
    detect_subword_algorithm,
)

_EACH_CHARACTER = np.array([ALONE], np.uint8)
_PYTHON_WHITESPACE = string.whitespace + "".join(filter(str.isspace, map(chr, range(0x1C, 0x3001))))
_COMMON_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "[pad]", "<|pad|>", "<|padding|>")
# Matches a Hugging Face or Keras tokenizer file. In a vocab.json, these keys would have integer values.
_TOKENIZER_KEY = re2.compile(rb'"(model|config)\\?"\s*:\s*\{')
_PLACEHOLDER_LENGTH = 12  # Lets loading continue, so that one error lists all missing keys.


def read_tokenizer(
    config: TextConfig,
    config_file: Path | None,
    signature_length: int | None,
    transformers_files: TransformersFiles,
) -> Tokenizer:
    name = config.tokenizer or config.vocabulary
    path = config_file.parent / name if name and config_file else transformers_files.tokenizer
    if path is None:
        raise IncompleteConfigError(
            "The model takes token ids, but no tokenizer is configured.",
            "[text]",
            'tokenizer = "tokenizer.json"  # or vocabulary = "vocab.txt", for words or WordPiece',
            *_list_missing_padding_lines(
                config, signature_length or config.length or transformers_files.length
            ),
        )
    name = name or path.name
    if config.tokenizer and config.vocabulary:
        raise UnusableModel("BAD_CONFIG", "[text] has both `tokenizer` and `vocabulary`. Keep one.")
    if signature_length and config.length and signature_length != config.length:
        raise UnusableModel(
            "BAD_CONFIG", f"length = {config.length}, but the model takes {signature_length} ids."
        )
    length = signature_length or config.length
    try:
        if config.vocabulary:
            return _read_vocabulary_file(path, name, config, length, transformers_files)
        if not _TOKENIZER_KEY.search(path.read_bytes()) and (algorithm := detect_subword_algorithm(path)):
            raise create_subword_error(name, algorithm)
        content = path.read_text(encoding="utf-8-sig")
        description = json.loads(content)
        if isinstance(description, str):  # As `json.dumps(tokenizer.to_json())` writes it.
            description = json.loads(description)
        if "model" in description:
            return _load_hugging_face_tokenizer(description, config, length, transformers_files)
        return _load_keras_tokenizer(description["config"], _create_padding_config(config, length))
    except OSError as error:
        raise UnusableModel("BAD_TOKENIZER", f"`{name}` cannot be read: {error.strerror}.") from error
    except (KeyError, TypeError) as error:
        raise UnusableModel("BAD_TOKENIZER", f"`{name}` is not a Keras or Hugging Face tokenizer.") from error
    except ValueError as error:
        raise UnusableModel("BAD_TOKENIZER", f"`{name}` cannot be read: {error}") from error


def _read_vocabulary_file(
    path: Path, name: str, config: TextConfig, length: int | None, transformers_files: TransformersFiles
) -> Tokenizer:
    algorithm = detect_subword_algorithm(path)
    # `model_type` alone is no evidence of subwords: a BERT architecture can be trained on whole words.
    tokenizer_class = transformers_files.settings.get("tokenizer_class")
    is_wordpiece = algorithm == WORDPIECE or (tokenizer_class and not algorithm)
    if is_wordpiece and is_bert_tokenizer(transformers_files.settings):
        vocabulary = _parse_vocabulary(name, path.read_text(encoding="utf-8-sig"))
        description = build_bert_description(vocabulary, config, transformers_files)
        if config.lowercase is not None:
            transformers_files = replace(
                transformers_files, settings=transformers_files.settings | {"do_lower_case": config.lowercase}
            )
        return _load_hugging_face_tokenizer(description, config, length, transformers_files)
    if algorithm or tokenizer_class:
        raise create_subword_error(name, algorithm or str(tokenizer_class))
    vocabulary = _parse_vocabulary(name, path.read_text(encoding="utf-8-sig"))
    return _create_word_tokenizer(vocabulary, config, _create_padding_config(config, length))


def _list_missing_padding_lines(config: TextConfig, length: int | None) -> list[str]:
    sides = [
        f'{side} = "post"  # or "pre"' for side in ("padding", "truncating") if getattr(config, side) is None
    ]
    return sides + ["length = <ids per text>"] * (length is None)


def _create_padding_config(config: TextConfig, length: int | None) -> PaddingConfig:
    if lines := _list_missing_padding_lines(config, length):
        guess = {"padding": "post", "truncating": "post"} | (
            {} if length else {"length": _PLACEHOLDER_LENGTH}
        )
        raise IncompleteConfigError(
            "The padding and truncation used in training are unknown.",
            "[text]",
            *lines,
            trial_values={"text": guess},
        )
    return PaddingConfig(length, 0, config.padding == "pre", config.truncating == "pre")


def _load_keras_tokenizer(settings: dict[str, Any], padding_config: PaddingConfig) -> Tokenizer:
    index = json.loads(settings["word_index"])
    limit = settings["num_words"] or math.inf
    vocabulary = {word: token for word, token in index.items() if token < limit}
    normalizers: list[Normalizer] = [Lowercase(ascii_only=False)] if settings["lower"] else []
    filters, separator = settings["filters"] or "", settings["split"]
    if settings["char_level"]:
        roles = _EACH_CHARACTER
    elif len(separator) == 1:
        roles = create_character_roles(filters + separator)
    else:
        normalizers.append(Replace(re2.compile(re2.escape(separator)), "\0"))
        roles = create_character_roles(filters + "\0")
    return WordTokenizer(normalizers, roles, vocabulary, index.get(settings["oov_token"], -1), padding_config)


def _load_hugging_face_tokenizer(
    description: dict[str, Any], config: TextConfig, length: int | None, transformers_files: TransformersFiles
) -> Tokenizer:
    padding, truncation = description.get("padding") or {}, description.get("truncation") or {}
    description = apply_tokenizer_config(description, transformers_files.settings)
    try:
        inner = tokenizers.Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None}))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(str(error)) from error
    # transformers truncates at `model_max_length`; tokenizer.json only records the last call before saving.
    if not (length or transformers_files.has_tokenizer_limit):
        length = truncation.get("max_length")
    padding_config = _create_padding_config(
        resolve_sides(description, config, transformers_files.settings), length or transformers_files.length
    )
    vocabulary = inner.get_vocab()
    candidates = (
        _get_configured_pad_id(config, vocabulary),
        vocabulary.get(get_special_token(transformers_files.settings, "pad_token")),
        padding.get("pad_id"),
        transformers_files.settings.get("pad_token_id"),
        _find_common_pad_id(vocabulary),
    )
    pad_id = next((candidate for candidate in candidates if candidate is not None), None)
    padding_config = replace(
        padding_config, pad_id=pad_id or 0, pad_is_known=pad_id is not None, is_max_length=not length
    )
    unknown_id = inner.token_to_id(description["model"].get("unk_token") or "<unk>")
    return SubwordTokenizer(inner, -1 if unknown_id is None else unknown_id, padding_config)


def _get_configured_pad_id(config: TextConfig, vocabulary: dict[str, int]) -> int | None:
    if config.pad_token is not None and config.pad_token not in vocabulary:
        raise UnusableModel("BAD_CONFIG", f"pad_token = {config.pad_token!r} is not in the vocabulary.")
    return None if config.pad_token is None else vocabulary[config.pad_token]


def _find_common_pad_id(vocabulary: dict[str, int]) -> int | None:
    return next((vocabulary[token] for token in _COMMON_PAD_TOKENS if token in vocabulary), None)


def _parse_vocabulary(name: str, content: str) -> dict[str, int]:
    """Parse JSON (an object of ids, or a list), token-tab-id lines, or one token per line with ids from 0."""
    if name.lower().endswith(".json"):
        entries = json.loads(content)
        pairs = list(entries.items()) if isinstance(entries, dict) else _assign_ids(entries)
    elif re2.search(r"[^\t\n]\t", content):
        rows = [line.rstrip().rpartition("\t") for line in content.split("\n") if line.strip()]
        pairs = list(
            dropwhile(lambda pair: not pair[1].isdecimal(), ((row[0], row[2].strip()) for row in rows))
        )
    else:
        pairs = _assign_ids(_parse_token_lines(content))
    for token, token_id in pairs:
        if not str(token_id).isdecimal():
            raise ValueError(f"the id of {token!r} is {token_id!r}, not a whole number.")
    if not pairs:
        raise ValueError("no line has the format token, tab, id.")
    return {token: int(token_id) for token, token_id in pairs}


def _assign_ids(tokens: list[str]) -> list[tuple[str, Any]]:
    return [(token, token_id) for token_id, token in enumerate(tokens)]


def _parse_token_lines(content: str) -> list[str]:
    lines = content.rstrip("\n").split("\n")
    if len(lines) > 2 and all(re2.fullmatch(r".+[ ,;]\d+\s*", line) for line in lines[1:] if line):
        raise ValueError("put a tab between each token and its id.")
    if "" in lines[1:]:  # Only the first, as TextVectorization's padding token is, may be empty.
        raise ValueError(f"line {lines.index('', 1) + 1} is empty, so it is unclear which ids follow it.")
    return [line.strip(" ") or line for line in lines]


def _create_word_tokenizer(
    vocabulary: dict[str, int], config: TextConfig, padding_config: PaddingConfig
) -> Tokenizer:
    if config.split is None or config.unknown is None:
        raise IncompleteConfigError(
            "A word vocabulary requires the split mode and the unknown token.",
            "[text]",
            'split = "whitespace"  # or "character"',
            'unknown = "<unk>"  # or "" to drop unknown words',
            trial_values={"text": {"split": "whitespace", "unknown": ""}},
        )
    if config.unknown and config.unknown not in vocabulary:
        raise UnusableModel("BAD_CONFIG", f"unknown = {config.unknown!r} is not in `{config.vocabulary}`.")
    pad_id = _get_configured_pad_id(config, vocabulary)
    # The padding id is 0, unless a common padding token in the vocabulary has another id.
    padding_config = replace(
        padding_config,
        pad_id=pad_id or 0,
        pad_is_known=pad_id is not None or not _find_common_pad_id(vocabulary),
    )
    normalizers = [Lowercase(ascii_only=False)] if config.lowercase else []
    roles = _EACH_CHARACTER if config.split == "character" else create_character_roles(_PYTHON_WHITESPACE)
    return WordTokenizer(
        normalizers, roles, vocabulary, vocabulary[config.unknown] if config.unknown else -1, padding_config
    )
