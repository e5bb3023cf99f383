"""The tokenizers against the libraries that they reproduce."""

import json
import string

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tf_keras.preprocessing.text import Tokenizer as KerasTokenizer
from tokenizers import Tokenizer, models
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer, ByteLevel, Metaspace

from whyserve_server.classifier.config import TextConfig
from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import UnusableModel
from whyserve_server.serving.loading import load_model
from whyserve_server.text.tokenizers.from_files import read_tokenizer
from whyserve_server.text.tokenizers.words import estimate_word_spans

PIECES = ["good", "Good", "ÉCLAIR", "éclair", "İ", "ΟΔΟΣ", "👍🏽", "don't", "<br />", "<b>", "pad", "\0"]
texts = st.lists(st.sampled_from(PIECES + list(" \t\n\r\x1c\u00a0  .,?!-_")), max_size=25).map("".join)
NO_FILES = TransformersFiles({}, None)
SIDES = {"padding": "post", "truncating": "post"}


def from_file(directory, name, content, **config):
    (directory / name).write_bytes(content.encode())
    return read_tokenizer(TextConfig(**SIDES | config), directory / "whyserve.toml", 6, NO_FILES)


def strip_tags(text):
    text = tf.strings.regex_replace(tf.strings.lower(text, encoding="utf-8"), "<[^>]*>", " ")
    return tf.strings.regex_replace(tf.strings.regex_replace(text, "([?!])", r" \1 "), "[^[:alnum:]é?! ]", "")


@pytest.fixture(scope="module", params=[{}, {"standardize": strip_tags}, {"split": "character"}])
def vectorizer(request, tmp_path_factory):
    import keras

    words = [*string.ascii_lowercase, "good", "éclair", "Éclair", "dont", "br", "?"]
    layer = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=6, **request.param)
    text = keras.Input((), dtype="string")
    mean = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(len(words) + 2, 2)(layer(text)))
    directory = tmp_path_factory.mktemp("vectorizer") / "1"
    keras.Model(text, keras.layers.Dense(2)(mean)).export(directory, verbose=False)
    return layer, load_model("model", 1, directory).runner.tokenizer


@settings(max_examples=50)
@given(text=texts)
def test_an_extracted_text_vectorization_gives_its_ids_and_spans(vectorizer, text):
    layer, tokenizer = vectorizer
    tokens = tokenizer.tokenize(text)
    assert tokens.ids.tolist() == np.array(layer(tf.constant([text])))[0].tolist()
    for (start, end), token in zip(tokens.spans, tokens.ids, strict=False):
        assert token in tokenizer.tokenize(text[start:end]).ids


@pytest.mark.parametrize(
    "options", [{}, {"oov_token": "<unk>", "num_words": 5}, {"char_level": True, "lower": False}]
)
def test_the_old_keras_tokenizer(tmp_path, options):
    reference = KerasTokenizer(**options)
    reference.fit_on_texts([" ".join(PIECES)])
    tokenizer = from_file(
        tmp_path, "t.json", reference.to_json(), tokenizer="t.json", padding="pre", truncating="pre"
    )

    @given(text=texts)
    def check_text(text):
        tokens, (ids,) = tokenizer.tokenize(text), reference.texts_to_sequences([text])
        assert tokens.ids.tolist() == ([0] * 6 + ids)[-6:]
        assert tokens.truncated == (len(ids) > 6)

    check_text()


VOCABULARY = {"split": "whitespace", "unknown": "<unk>"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.txt", "<pad>\n<unk>\ngood\nfilm\n"),
        ("v.txt", "\ufeff<pad>\r\n<unk>\r\ngood\r\nfilm\r\n\r\n"),
        ("v.txt", "<pad> \n<unk> \ngood \nfilm "),
        ("v.tsv", "film\t3\n\ngood\t2 \n<unk>\t1\n"),
        ("v.tsv", "token\tid\nfilm\t3\ngood\t2\n<unk>\t1\n"),
        ("v.JSON", json.dumps({"good": 2, "<unk>": 1, "film": 3})),
        ("v.json", json.dumps(["<pad>", "<unk>", "good", "film"])),
    ],
)
def test_vocabulary_files_as_people_save_them(tmp_path, name, content):
    tokenizer = from_file(tmp_path, name, content, vocabulary=name, **VOCABULARY)
    assert tokenizer.tokenize("good\u00a0film zzz").ids.tolist() == [2, 3, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("content", "config", "cause"),
    [
        ("<unk>,1\ngood,2\nfilm,3", VOCABULARY, "put a tab"),
        ("<unk>\t1\ngood\ttwo", VOCABULARY, "not a whole number"),
        ("<pad>\n<unk>\n\ngood", VOCABULARY, "line 3 is empty"),
        ("<pad>\ngood", VOCABULARY, "is not in"),
        ("<pad>\n<unk>", {}, "split = "),
        ("<pad>\n<unk>", VOCABULARY | {"padding": None}, "padding = "),
    ],
)
def test_an_unclear_vocabulary_names_the_cause(tmp_path, content, config, cause):
    with pytest.raises(UnusableModel, match=cause):
        from_file(tmp_path, "v.txt", content, vocabulary="v.txt", **config)


def test_a_shifted_word_index_keeps_its_last_words(tmp_path):
    reference = KerasTokenizer()
    reference.word_index = {"good": 4, "film": 5, "last": 6}
    tokenizer = from_file(tmp_path, "t.json", reference.to_json(), tokenizer="t.json")
    assert (
        tokenizer.tokenize("good last film").ids.tolist()[:3]
        == reference.texts_to_sequences(["good last film"])[0]
    )


WORDS_OF = {
    "I can't, won’t go": ["I", "can't", ",", "won’t", "go"],
    "这部电影ok": ["这", "部", "电", "影", "ok"],
    "यह फ़िल्म अच्छी है": ["यह", "फ़िल्म", "अच्छी", "है"],
    "cafe\u0301 'so' good.Bad": ["cafe\u0301", "'", "so", "'", "good", ".", "Bad"],
    "a 👍🏽  b": ["a", "👍🏽", "b"],
}


@pytest.mark.parametrize("kind", ["bytes", "word pieces", "sentence pieces"])
@pytest.mark.parametrize("text", WORDS_OF)
def test_subword_tokens_are_joined_into_the_words_that_a_reader_sees(tmp_path, kind, text):
    letters = sorted(set("".join(WORDS_OF).lower() + text + "▁फ\u093c"))
    if kind == "bytes":
        reference = Tokenizer(models.BPE({byte: i for i, byte in enumerate(ByteLevel.alphabet())}, []))
        reference.pre_tokenizer = ByteLevel(add_prefix_space=False)
    elif kind == "word pieces":
        pieces = ["[UNK]", *letters, *(f"##{letter}" for letter in letters)]
        reference = Tokenizer(
            models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]")
        )
        reference.normalizer, reference.pre_tokenizer = BertNormalizer(), BertPreTokenizer()
    else:
        reference = Tokenizer(models.Unigram([(letter, -1.0) for letter in letters], 0))
        reference.pre_tokenizer = Metaspace()
    (tmp_path / "t.json").write_text(reference.to_str(), encoding="utf-8")
    tokens = read_tokenizer(
        TextConfig(tokenizer="t.json"), tmp_path / "whyserve.toml", 99, NO_FILES
    ).tokenize(text)
    assert [text[start:end] for start, end in tokens.spans] == WORDS_OF[text]
    assert len(tokens.word_indices) == len(reference.encode(text).ids)


def test_words_are_guessed_whole_where_the_tokenizer_is_unknown():
    text = "can't: यह अच्छी है。好看 👍🏽"
    assert [text[a:b] for a, b in estimate_word_spans(text)] == [
        "can't",
        "यह",
        "अच्छी",
        "है",
        "好",
        "看",
        "👍🏽",
    ]
