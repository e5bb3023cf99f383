"""Subword vocabularies are tokenized correctly or refused, and tokenizer_config.json takes precedence."""

import json

import pytest
from tokenizers import BertWordPieceTokenizer, Tokenizer, models, pre_tokenizers, trainers

from whyserve_server.classifier.config import ModelConfig, TextConfig
from whyserve_server.classifier.transformers_files import read_transformers_files
from whyserve_server.errors import UnusableModel
from whyserve_server.text.tokenizers.from_files import read_tokenizer

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "the", "film", "was", "good", "bad", "##s", "##ly"]
WORDPIECE_FILES = {"vocab.txt": "\n".join(TOKENS)}
BERT_CONFIG = {"tokenizer_class": "BertTokenizer"}
WORD_KEYS = {"split": "whitespace", "unknown": "", "padding": "post", "truncating": "post"}


def load_tokenizer(directory, files, signature_length=8, **keys):
    for name, content in files.items():
        content = json.dumps(content) if isinstance(content, dict) else content
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    config, config_file = ModelConfig(text=TextConfig(**keys)), directory / "whyserve.toml"
    saved = read_transformers_files(config_file, config, None)
    return read_tokenizer(config.text, config_file, signature_length, saved)


@pytest.mark.parametrize(
    ("settings", "keys", "text", "expected"),
    [
        (
            {},
            WORD_KEYS | {"unknown": "[UNK]", "lowercase": True},
            "the film was good.",
            [2, 5, 6, 7, 8, 4, 3],
        ),
        ({}, {}, "The fílms badly", [2, 5, 6, 10, 9, 11, 3]),
        ({"do_lower_case": False}, {}, "The film", [2, 1, 6, 3]),
        ({"do_lower_case": False}, {"lowercase": True}, "The film", [2, 5, 6, 3]),
        ({"added_tokens_decoder": {"12": {"content": "covid"}}}, {}, "covid film", [2, 12, 6, 3]),
    ],
)
def test_bert_vocabulary_is_tokenized_as_wordpiece(tmp_path, settings, keys, text, expected):
    files = WORDPIECE_FILES | {"tokenizer_config.json": BERT_CONFIG | settings}
    assert load_tokenizer(tmp_path, files, vocabulary="vocab.txt", **keys).encode(text).tolist() == expected


def test_model_type_without_tokenizer_config_requires_lowercase(tmp_path):
    files = WORDPIECE_FILES | {"config.json": {"model_type": "bert"}}
    with pytest.raises(UnusableModel, match="lowercase = "):
        load_tokenizer(tmp_path, files, vocabulary="vocab.txt")


def train_unmarked_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(
        ["the wonderful film was terrible"], trainers.BpeTrainer(show_progress=False)
    )
    return tokenizer.get_vocab()


@pytest.mark.parametrize("key", ["vocabulary", "tokenizer"])
@pytest.mark.parametrize(
    ("files", "algorithm"),
    [
        (WORDPIECE_FILES, "WordPiece"),
        ({"vocab.json": {"model": 0, "Ġfilm": 1}}, "byte-level BPE"),
        ({"vocab.json": {"the</w>": 0, "fi": 1}}, "BPE"),
        ({"vocab.txt": "fi@@ 10\nlm 8\nthe 7"}, "BPE"),
        ({"vocab.json": {"the": 0, "fi": 1}, "merges.txt": "f i"}, "BPE"),
        ({"vocab.json": train_unmarked_bpe()}, "BPE"),
        ({"spiece.vocab": "<unk>\t0\n▁the\t-3.2\ns\t-4.5"}, "SentencePiece"),
        ({"spiece.model": b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\xff"}, "SentencePiece"),
        ({"base.tiktoken": "IQ== 0\nIg== 1\nIw== 2"}, "tiktoken BPE"),
    ],
)
def test_subword_vocabulary_is_refused_by_name(tmp_path, files, algorithm, key):
    with pytest.raises(UnusableModel, match=f"is a {algorithm} vocabulary"):
        load_tokenizer(tmp_path, files, **WORD_KEYS, **{key: next(iter(files))})


def test_unsupported_tokenizer_class_is_refused(tmp_path):
    files = {"vocab.txt": "the\nfilm", "tokenizer_config.json": {"tokenizer_class": "PhobertTokenizer"}}
    with pytest.raises(UnusableModel, match="PhobertTokenizer"):
        load_tokenizer(tmp_path, files, vocabulary="vocab.txt", **WORD_KEYS)


def test_word_vocabulary_may_contain_a_few_marked_tokens(tmp_path):
    files = {"vocab.txt": "\n".join(["<pad>", "##th", *(f"word{index}" for index in range(200))])}
    tokenizer = load_tokenizer(tmp_path, files, vocabulary="vocab.txt", **WORD_KEYS)
    assert tokenizer.encode("word0 ##th").tolist() == [2, 1]


@pytest.mark.parametrize(
    ("settings", "keys", "expected"),
    [
        ({}, {}, (6, False, False, 0)),
        ({"model_max_length": 10**30}, {}, (6, False, False, 0)),
        ({"model_max_length": 9, "padding_side": "left", "pad_token": "."}, {}, (9, True, False, 4)),
        ({"truncation_side": "left"}, {}, (6, False, True, 0)),
        (
            {"model_max_length": 9, "padding_side": "left"},
            {"length": 7, "padding": "post"},
            (7, False, False, 0),
        ),
    ],
)
def test_padding_config_precedence(tmp_path, settings, keys, expected):
    source = BertWordPieceTokenizer({token: index for index, token in enumerate(TOKENS)})
    source.enable_truncation(6)
    source.enable_padding()
    files = {"tokenizer.json": source.to_str(), "tokenizer_config.json": settings}
    padding = load_tokenizer(tmp_path, files, None, **keys).padding
    assert (padding.length, padding.pads_start, padding.truncates_start, padding.pad_id) == expected
