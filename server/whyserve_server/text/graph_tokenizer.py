"""Reproduces a graph's tokenizer, so that each token can be mapped to offsets in the request's text."""

import re
import sys
from collections.abc import Sequence

import numpy as np
import re2
import tensorflow as tf

from whyserve_server.errors import UnusableModel
from whyserve_server.graph.elementwise import skip_reshapes
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, describe_op
from whyserve_server.text.embeddings import count_table_rows, find_embedding_lookups, find_word_lookups
from whyserve_server.text.preprocessing import PROBE_TEXTS, TextInput, TextPreprocessor
from whyserve_server.text.tokenizers.base import PaddingConfig, Tokenizer, WordTokenizer
from whyserve_server.text.tokenizers.measured import LONG_TEXT_WORDS, MeasuredTokenizer
from whyserve_server.text.tokenizers.normalizers import Lowercase, Normalizer, Replace
from whyserve_server.text.tokenizers.splitting import ALONE, IGNORED, LETTER, SEPARATOR, to_code_points

_CHARACTER_CLASS = re.compile(r"\[\^?(?:\[:\w+:\]|\\.|[^\]\\])+\]")


def extract_tokenizer(graph: InlinedGraph, preprocessor: TextPreprocessor) -> Tokenizer:
    """Return a tokenizer that gives the graph's ids on every probe text, or raise UnsupportedGraph."""
    data_ops = [op for op in graph.ops if graph.get_data_inputs(op)]
    lookups, embeddings = (
        [op for op in data_ops if op.type == "LookupTableFindV2"],
        find_embedding_lookups(graph),
    )
    splits = [op for op in data_ops if op.type in ("StringSplitV2", "UnicodeDecode")]
    if len(lookups) != 1 or len(splits) != 1 or not embeddings:
        raise UnsupportedGraph("its text does not go through one split, one vocabulary and an embedding")

    def compute_graph_ids(text: str) -> np.ndarray:
        return graph.run(
            graph.get_data_inputs(embeddings[0])[0], graph.build_feeds(preprocessor.create_inputs([text]))
        ).reshape(-1)

    vocabulary = _export_vocabulary(graph, lookups[0])
    normalizers = _read_normalizers(graph, splits[0])
    by_character = splits[0].type == "UnicodeDecode"
    roles = _extract_character_roles(normalizers, by_character)
    separator = "" if by_character else " "
    unpadded_tokenizer = WordTokenizer(normalizers, roles, vocabulary, -1, PaddingConfig())
    known_words = [
        word
        for word in vocabulary
        if word.isalpha() and unpadded_tokenizer.tokenize(word).ids.tolist() == [vocabulary[word]]
    ]
    if len(known_words) < 2:
        raise UnsupportedGraph("its vocabulary has fewer than 2 alphabetic words")

    short, long = (
        compute_graph_ids(known_words[0]),
        compute_graph_ids((known_words[0] + separator) * LONG_TEXT_WORDS + known_words[1]),
    )
    pads_start = bool(short[0] != vocabulary[known_words[0]])
    padding = PaddingConfig()
    if len(short) == len(long):
        padding = PaddingConfig(
            len(short), int(short[0 if pads_start else -1]), pads_start, bool(long[-1] != long[0])
        )
    unknown_word = "\ua66e" if by_character else "qzxjvkwqzx"
    unknown_id = int(compute_graph_ids(unknown_word)[-1 if pads_start else 0])
    tokenizer = WordTokenizer(normalizers, roles, vocabulary, unknown_id, padding)
    ascii_text = "".join(f"{known_words[0]}{chr(code)}{known_words[1]} " for code in range(1, 128))
    samples = [separator.join(known_words[start :: max(len(known_words) // 40, 1)]) for start in (0, 1)]
    pieces = [ascii_text[start : start + 100] for start in range(0, len(ascii_text), 100)]
    for text in (*PROBE_TEXTS, *samples, *pieces, known_words[0], f"{unknown_word} {samples[0]} " * 50):
        if not np.array_equal(tokenizer.tokenize(text).ids, compute_graph_ids(text)):
            raise UnsupportedGraph("the extracted tokenizer's ids differ from the graph's on a probe text")
    return tokenizer


def measure_tokenizer(graph: InlinedGraph, preprocessor: TextPreprocessor, alias: str) -> Tokenizer:
    """Wrap any other in-graph tokenizer, such as tensorflow-text's. Each text then costs a graph call."""
    if not (lookups := find_word_lookups(graph, alias)):
        raise UnsupportedGraph("its text does not reach an embedding")
    (ids,), role = graph.get_data_inputs(lookups[0]), preprocessor.roles[alias]

    def create_item(text: TextInput) -> TextInput:
        if not (preprocessor.needs_pair and isinstance(text, str)):
            return text
        return ("", text) if role == "pair" else (text, "")

    def compute_graph_ids(texts: Sequence[TextInput]) -> np.ndarray:
        items = [create_item(text) for text in texts]
        return graph.run(ids, graph.build_feeds(preprocessor.create_inputs(items)))

    try:
        return MeasuredTokenizer(compute_graph_ids, count_table_rows(graph, lookups[0]), PROBE_TEXTS[0])
    except UnusableModel as error:
        raise UnsupportedGraph("its tokenizer fails on an empty or a long text") from error


def _export_vocabulary(graph: InlinedGraph, lookup: tf.Operation) -> dict[str, int]:
    if lookup.inputs[1].dtype != tf.string or not lookup.outputs[0].dtype.is_integer:
        raise UnsupportedGraph(f"{describe_op(lookup)} does not map words to ids")
    with graph.servable.graph.as_default():
        table = tf.raw_ops.LookupTableExportV2(
            table_handle=lookup.inputs[0], Tkeys=tf.string, Tvalues=lookup.outputs[0].dtype
        )
    words, ids = graph.run(list(table))
    # The export order is not deterministic.
    return {
        words[index].decode(errors="replace"): int(ids[index]) for index in np.argsort(ids) if words[index]
    }


def _read_normalizers(graph: InlinedGraph, split: tf.Operation) -> list[Normalizer]:
    if split.type == "StringSplitV2" and graph.run(split.inputs[1]):
        raise UnsupportedGraph("its text is not split at white space")
    normalizers: list[Normalizer] = []
    op = skip_reshapes(graph, split.inputs[0]).op
    while op.type not in ("Placeholder", "ParseExampleV2", "ParseExample"):
        if op.type == "StringLower":
            normalizers.append(Lowercase(ascii_only=not op.get_attr("encoding")))
            if op.get_attr("encoding"):  # TensorFlow passes ICU a C string, which ends at the first NUL.
                normalizers.append(Replace(re2.compile(r"(?s)\x00.*"), ""))
        elif op.type == "StaticRegexReplace" and op.get_attr("replace_global"):
            normalizers.append(
                Replace(re2.compile(op.get_attr("pattern").decode()), op.get_attr("rewrite").decode())
            )
        elif op.type not in ("StringStrip", "PlaceholderWithDefault", "StridedSlice"):
            raise UnsupportedGraph(f"its text goes through {describe_op(op)}")
        op = skip_reshapes(graph, op.inputs[0]).op
    return normalizers[::-1]


def _extract_character_roles(normalizers: list[Normalizer], by_character: bool) -> np.ndarray:
    """Return a role per code point. Pops a final normalizer that only strips characters: roles are faster."""
    roles = np.full(sys.maxunicode + 1, ALONE if by_character else LETTER, np.uint8)
    if not by_character:
        roles[to_code_points(" \t\n\v\f\r")] = SEPARATOR
    last = normalizers[-1] if normalizers else None
    role_by_replacement = {"": IGNORED} if by_character else {"": IGNORED, " ": SEPARATOR}
    if (
        isinstance(last, Replace)
        and last.replacement in role_by_replacement
        and _CHARACTER_CLASS.fullmatch(last.pattern.pattern)
    ):
        alphabet = np.arange(len(roles), dtype=np.uint32).tobytes().decode("utf-32-le", errors="replace")
        for run in re2.finditer(last.pattern.pattern + "+", alphabet):
            roles[run.start() : run.end()] = role_by_replacement[last.replacement]
        normalizers.pop()
    changes = np.flatnonzero(roles != roles[-1])
    return roles[: changes.max(initial=-1) + 2].copy()
