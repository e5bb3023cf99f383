"""Applies tokenizer_config.json to a Hugging Face tokenizer, with the precedence that transformers uses."""

import json
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from whyserve_server.classifier.config import IncompleteConfigError, TextConfig
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import UnusableModel

_BERT_FAMILIES = {"bert", "distilbert", "electra", "mobilebert", "squeezebert", "convbert", "layoutlm"}
_LEFT_PADDED_FAMILIES = {"llama", "codellama", "gemma", "cohere", "xlnet"}
_BERT_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_ADDED_TOKEN_KEYS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def is_bert_tokenizer(settings: dict[str, Any]) -> bool:
    return _get_family(settings) in _BERT_FAMILIES


def get_special_token(settings: dict[str, Any], key: str, default: str = "") -> str:
    token = settings.get(key, default)
    return str(token["content"] if isinstance(token, dict) else token)


def resolve_sides(description: dict[str, Any], config: TextConfig, settings: dict[str, Any]) -> TextConfig:
    """Set both sides from the first of whyserve.toml, tokenizer_config.json, tokenizer.json or the class."""

    def resolve_side(key: str, default: str) -> str:
        direction = settings.get(f"{key}_side") or (description.get(key) or {}).get("direction", default)
        return "pre" if direction.lower() == "left" else "post"

    default_padding_side = "left" if _get_family(settings) in _LEFT_PADDED_FAMILIES else "right"
    return config.model_copy(
        update={
            "padding": config.padding or resolve_side("padding", default_padding_side),
            "truncating": config.truncating or resolve_side("truncation", "right"),
        }
    )


def apply_tokenizer_config(description: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the content of tokenizer.json with the values that tokenizer_config.json overrides."""
    normalizer, pre_tokenizer = description.get("normalizer") or {}, description.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer" and is_bert_tokenizer(settings):
        overrides = {field: settings[key] for key, field in _BERT_NORMALIZER_KEYS.items() if key in settings}
        description = description | {"normalizer": normalizer | overrides}
    if pre_tokenizer.get("type") == "ByteLevel" and "add_prefix_space" in settings:
        overrides = {"add_prefix_space": settings["add_prefix_space"]}
        description = description | {"pre_tokenizer": pre_tokenizer | overrides}
    return description


def build_bert_description(
    vocabulary: dict[str, int], config: TextConfig, transformers_files: TransformersFiles
) -> dict[str, Any]:
    """Return the content of the tokenizer.json that transformers derives from BERT's vocab.txt."""
    settings = transformers_files.settings
    special_tokens = {
        role: get_special_token(settings, f"{role}_token", f"[{role.upper()}]")
        for role in ("unk", "cls", "sep", "pad", "mask")
    }
    for role in ("unk", "cls", "sep"):
        if special_tokens[role] not in vocabulary:
            raise ValueError(f"the WordPiece vocabulary has no {role}_token {special_tokens[role]!r}.")
    if config.split == "character" or config.unknown not in (None, special_tokens["unk"]):
        raise UnusableModel(
            "BAD_CONFIG",
            f"`{config.vocabulary}` is a WordPiece vocabulary, to which split = {config.split!r} and "
            f"unknown = {config.unknown!r} do not apply. Remove both keys.",
        )
    if config.lowercase is None and not settings.keys() & {"do_lower_case", "tokenizer_class"}:
        raise IncompleteConfigError(
            "No tokenizer_config.json states whether the WordPiece tokenizer lowercases text.",
            "[text]",
            "lowercase = <true for an uncased model, false for a cased model>",
            trial_values={"text": {"lowercase": True}},
        )
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=special_tokens["unk"]))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    separator, start = ((special_tokens[role], vocabulary[special_tokens[role]]) for role in ("sep", "cls"))
    tokenizer.post_processor = processors.BertProcessing(separator, start)
    tokenizer.add_special_tokens([token for token in special_tokens.values() if token in vocabulary])
    added_tokens = {
        token_id: {"content": token} for token, token_id in transformers_files.added_tokens.items()
    }
    added_tokens |= {int(key): fields for key, fields in settings.get("added_tokens_decoder", {}).items()}
    for token_id, fields in sorted(added_tokens.items()):
        tokenizer.add_tokens([AddedToken(**{key: fields[key] for key in _ADDED_TOKEN_KEYS if key in fields})])
        if tokenizer.token_to_id(fields["content"]) != token_id:
            raise ValueError(f"the added token with id {token_id} does not follow its WordPiece tokens.")
    return dict(json.loads(tokenizer.to_str()))


def _get_family(settings: dict[str, Any]) -> str:
    """Return "bert" for BertTokenizerFast. Like AutoTokenizer, fall back to config.json's `model_type`."""
    class_name = str(settings.get("tokenizer_class") or settings.get("model_type", ""))
    return class_name.removesuffix("Fast").removesuffix("Tokenizer").lower()
