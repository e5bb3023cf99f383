"""Encodes the per-text fields of an ExplainTextResponse directly in protobuf's wire format.

Building these messages in Python takes several times as long as explaining the text. Concatenated messages
merge, so the encoded fields are appended to the cached common ones. A singular message field must not be
written twice, because protobuf.js keeps only the last occurrence.
"""

from functools import lru_cache

import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue, UInt64Value
from numba import njit

from whyserve.v1.model_pb2 import Prediction
from whyserve.v1.text_pb2 import ExplainTextResponse, NGram, SufficientSet, Word
from whyserve_explainers.local.explanation import NGRAM, Explanation
from whyserve_server.classifier.scoring import ClassDecision
from whyserve_server.text.editing import join_texts
from whyserve_server.usecases.explain_text.result import ExplainedText

# np.int64 constants, because Numba recompiles a kernel for each distinct int literal.
_VARINT, _BYTES, _FLOAT = map(np.int64, (0, 2, 5))
_PREDICTION = ExplainTextResponse.PREDICTION_FIELD_NUMBER << 3 | _BYTES
_PROBABILITIES = Prediction.PROBABILITIES_FIELD_NUMBER << 3 | _BYTES
_SUFFICIENT_SET = ExplainTextResponse.SUFFICIENT_SET_FIELD_NUMBER << 3 | _BYTES
_SET_RELEVANCE = SufficientSet.RELEVANCE_FIELD_NUMBER << 3 | _FLOAT
_BASELINE = bytes([SufficientSet.BASELINE_PROBABILITIES_FIELD_NUMBER << 3 | _BYTES])
_NOTES = bytes([ExplainTextResponse.NOTES_FIELD_NUMBER << 3 | _BYTES])
_NGRAMS = ExplainTextResponse.NGRAMS_FIELD_NUMBER << 3 | _BYTES
_WORDS = ExplainTextResponse.WORDS_FIELD_NUMBER << 3 | _BYTES
_TEXT = NGram.TEXT_FIELD_NUMBER << 3 | _BYTES  # The first four fields are the same in a Word.
_START = NGram.START_FIELD_NUMBER << 3 | _VARINT
_END = NGram.END_FIELD_NUMBER << 3 | _VARINT
_RELEVANCE = NGram.RELEVANCE_FIELD_NUMBER << 3 | _FLOAT
_CONTRIBUTIONS = NGram.CONTRIBUTIONS_FIELD_NUMBER << 3 | _BYTES
_SUFFICIENT = NGram.SUFFICIENT_FIELD_NUMBER << 3 | _VARINT
_NECESSARY = NGram.NECESSARY_FIELD_NUMBER << 3 | _VARINT
_PADDING = NGram.PADDING_FIELD_NUMBER << 3 | _VARINT
_TOP_CLASS = NGram.TOP_CLASS_FIELD_NUMBER << 3 | _VARINT
_UNKNOWN = Word.UNKNOWN_FIELD_NUMBER << 3 | _VARINT
_UNMEASURED = Word.UNMEASURED_FIELD_NUMBER << 3 | _VARINT
_IN_PAIR = NGram.IN_PAIR_FIELD_NUMBER << 3 | _VARINT  # The same in a Word.
_NO_PAIR = 1 << 40
_OVERHEAD_BYTES = 64  # Upper bound for a submessage, excluding its text and contributions.

_EMPTY_EXPLANATION = Explanation(
    np.zeros(0, NGRAM), np.zeros((0, 2), "f4"), np.zeros(0, "f4"), -1, 0.0, False, False
)


def encode_response(result: ExplainedText) -> bytes:
    """Serialize `result` as an ExplainTextResponse."""
    model, explanation = result.model, result.explanation
    prediction, sufficient_set, common_fields = _encode_common_fields(
        *(result.verdict, result.target, result.method, result.truncated),
        explanation and (explanation.sufficient_size, explanation.is_minimal, explanation.is_smallest),
    )
    for note in result.notes:
        common_fields += _encode_field(_NOTES, note.encode())
    if explanation and not explanation.sufficient_size:
        sufficient_set += _encode_field(_BASELINE, explanation.baseline_probabilities.tobytes())
    if result.spent is not None:
        common_fields += ExplainTextResponse(
            spent=result.spent, verification=result.verification
        ).SerializeToString()
    pair_start = _NO_PAIR if isinstance(result.item, str) else len(result.item[0]) + 1
    variable_fields = _encode_variable_fields(
        *(prediction, sufficient_set, join_texts(result.item).encode(), pair_start, result.probabilities),
        *(result.spans, result.unknown, *(explanation or _EMPTY_EXPLANATION)[:5]),
    )
    return (
        _encode_model_fields(model.name, model.version, model.scoring.classes)
        + common_fields
        + variable_fields.tobytes()
    )


def warm_up() -> None:
    """Compile the encoder before the first call."""
    arrays = np.zeros(2, "f4"), np.zeros((0, 2), np.int32), np.zeros(0, bool)
    _encode_variable_fields(b"", b"", b"a", _NO_PAIR, *arrays, *_EMPTY_EXPLANATION[:5])


def encode_batch_item(response: bytes) -> bytes:
    """Wrap a serialized ExplainTextResponse in a serialized BatchExplainTextResponse."""
    # `results` and `explanation` are both field 1, and messages are encoded like bytes.
    return BytesValue(value=BytesValue(value=response).SerializeToString()).SerializeToString()


def _encode_field(tag: bytes, value: bytes) -> bytes:
    """Encode a length-delimited field. `value` must not be empty."""
    return tag + _encode_length(len(value)) + value


@lru_cache(maxsize=1024)
def _encode_length(length: int) -> bytes:
    return UInt64Value(value=length).SerializeToString()[1:]


@lru_cache(maxsize=1024)
def _encode_model_fields(name: str, version: int, classes: tuple[str, ...]) -> bytes:
    return ExplainTextResponse(model={"name": name, "version": version}, classes=classes).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_common_fields(
    decision: ClassDecision, target: int, method: str, truncated: bool, sets: tuple[int, bool, bool] | None
) -> tuple[bytes, ...]:
    """Encode (Prediction without probabilities, SufficientSet without relevance, other scalar fields)."""
    response = ExplainTextResponse(
        method=f"TEXT_METHOD_{method.upper()}",
        truncated=truncated,
        target_class=target,
        explained=sets is not None,
    )
    sufficient_set = SufficientSet()
    if sets and sets[0] >= 0:
        sufficient_set.size, sufficient_set.minimal, sufficient_set.proved_smallest = sets
    return tuple(part.SerializeToString() for part in (decision.to_message(), sufficient_set, response))


# Inlined by LLVM, as Numba's own inlining takes seconds to compile.
@njit(cache=True, _nrt=False, forceinline=True)
def _write_varint(out: np.ndarray, offset: int, value: int) -> int:
    while value >= 0x80:
        out[offset] = value & 0x7F | 0x80
        offset, value = offset + 1, value >> 7
    out[offset] = value
    return offset + 1


@njit(cache=True, _nrt=False, forceinline=True)
def _write_integer_field(out: np.ndarray, offset: int, tag: int, value: int) -> int:
    return _write_varint(out, _write_varint(out, offset, tag), np.int64(value))


@njit(cache=True, _nrt=False, forceinline=True)
def _write_float(out: np.ndarray, offset: int, value: float) -> int:
    bits = np.float32(value).view(np.uint32)
    for byte in range(4):
        out[offset + byte] = bits >> (8 * byte) & 0xFF
    return offset + 4


@njit(cache=True, _nrt=False, forceinline=True)
def _write_packed_floats(out: np.ndarray, offset: int, tag: int, values: np.ndarray) -> int:
    offset = _write_integer_field(out, offset, tag, 4 * len(values))
    for value in values:
        offset = _write_float(out, offset, value)
    return offset


@njit(cache=True, _nrt=False, forceinline=True)
def _write_bytes(out: np.ndarray, offset: int, source: np.ndarray | bytes, start: int, end: int) -> int:
    for index in range(end - start):
        out[offset + index] = source[start + index]
    return offset + end - start


@njit(cache=True, _nrt=False, forceinline=True)
def _write_bytes_field(
    out: np.ndarray, offset: int, tag: int, source: np.ndarray | bytes, start: int, end: int
) -> int:
    return _write_bytes(out, _write_integer_field(out, offset, tag, end - start), source, start, end)


@njit(cache=True, _nrt=False, forceinline=True)
def _write_span(
    out: np.ndarray, utf8: bytes, offsets: np.ndarray, pair_start: int, start: int, end: int, relevance: float
) -> int:
    offset = _write_bytes_field(out, 0, _TEXT, utf8, offsets[start], offsets[end])
    shift = 0
    if start >= pair_start:
        offset, shift = _write_integer_field(out, offset, _IN_PAIR, 1), pair_start
    offset = _write_integer_field(
        out, _write_integer_field(out, offset, _START, start - shift), _END, end - shift
    )
    return _write_float(out, _write_varint(out, offset, _RELEVANCE), relevance)


@njit(cache=True)
def _encode_variable_fields(
    prediction: bytes,
    sufficient_set: bytes,
    utf8: bytes,
    pair_start: int,
    probabilities: np.ndarray,
    spans: np.ndarray,
    unknown: np.ndarray,
    ngrams: np.ndarray,
    contributions: np.ndarray,
    word_relevance: np.ndarray,
    set_size: int,
    set_relevance: float,
) -> np.ndarray:
    offsets, count = np.empty(len(utf8) + 1, np.int64), 0  # From code points to bytes.
    for index, byte in enumerate(utf8):
        offsets[count] = index
        count += byte & 0xC0 != 0x80
    offsets[count] = len(utf8)
    # Excludes the length of any text.
    max_message_size = len(prediction) + len(sufficient_set) + 4 * len(probabilities) + _OVERHEAD_BYTES
    size = max_message_size + (len(ngrams) + len(spans) + 1) * _OVERHEAD_BYTES + 4 * contributions.size
    for ngram in ngrams:
        size += offsets[ngram.end] - offsets[ngram.start]
    for word in range(len(spans)):
        size += offsets[spans[word, 1]] - offsets[spans[word, 0]]
    out, message = np.empty(size, np.uint8), np.empty(max_message_size + len(utf8), np.uint8)

    offset = _write_bytes(message, 0, prediction, 0, len(prediction))
    offset = _write_packed_floats(message, offset, _PROBABILITIES, probabilities)
    output_length = _write_bytes_field(out, 0, _PREDICTION, message, 0, offset)
    if set_size >= 0:
        offset = _write_bytes(message, 0, sufficient_set, 0, len(sufficient_set))
        offset = _write_float(message, _write_varint(message, offset, _SET_RELEVANCE), set_relevance)
        output_length = _write_bytes_field(out, output_length, _SUFFICIENT_SET, message, 0, offset)
    for index, ngram in enumerate(ngrams):
        offset = _write_span(message, utf8, offsets, pair_start, ngram.start, ngram.end, ngram.relevance)
        offset = _write_packed_floats(message, offset, _CONTRIBUTIONS, contributions[index])
        for tag, flag in (
            (_SUFFICIENT, ngram.sufficient),
            (_NECESSARY, ngram.necessary),
            (_PADDING, ngram.padding),
        ):
            if flag:
                offset = _write_integer_field(message, offset, tag, 1)
        offset = _write_integer_field(message, offset, _TOP_CLASS, ngram.top_class)
        output_length = _write_bytes_field(out, output_length, _NGRAMS, message, 0, offset)
    for word in range(len(spans)):
        unmeasured = np.isnan(word_relevance[word])
        relevance = np.float32(0) if unmeasured else word_relevance[word]
        offset = _write_span(message, utf8, offsets, pair_start, spans[word, 0], spans[word, 1], relevance)
        if unmeasured:
            offset = _write_integer_field(message, offset, _UNMEASURED, 1)
        if unknown[word]:
            offset = _write_integer_field(message, offset, _UNKNOWN, 1)
        output_length = _write_bytes_field(out, output_length, _WORDS, message, 0, offset)
    return out[:output_length]
