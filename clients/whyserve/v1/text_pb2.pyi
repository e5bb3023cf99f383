from whyserve.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TextMethod(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TEXT_METHOD_UNSPECIFIED: _ClassVar[TextMethod]
    TEXT_METHOD_LRP: _ClassVar[TextMethod]
    TEXT_METHOD_DELETION: _ClassVar[TextMethod]
    TEXT_METHOD_GUIDED: _ClassVar[TextMethod]

class LrpRatio(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LRP_RATIO_UNSPECIFIED: _ClassVar[LrpRatio]
    LRP_RATIO_ABSOLUTE: _ClassVar[LrpRatio]
    LRP_RATIO_ZERO: _ClassVar[LrpRatio]
    LRP_RATIO_EPSILON: _ClassVar[LrpRatio]
TEXT_METHOD_UNSPECIFIED: TextMethod
TEXT_METHOD_LRP: TextMethod
TEXT_METHOD_DELETION: TextMethod
TEXT_METHOD_GUIDED: TextMethod
LRP_RATIO_UNSPECIFIED: LrpRatio
LRP_RATIO_ABSOLUTE: LrpRatio
LRP_RATIO_ZERO: LrpRatio
LRP_RATIO_EPSILON: LrpRatio

class ExplainTextRequest(_message.Message):
    __slots__ = ("model", "text", "options", "text_pair", "inputs")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    text: str
    options: TextOptions
    text_pair: str
    inputs: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., text: _Optional[str] = ..., options: _Optional[_Union[TextOptions, _Mapping]] = ..., text_pair: _Optional[str] = ..., inputs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class TextOptions(_message.Message):
    __slots__ = ("target_class", "target_label", "method", "ratio", "epsilon", "greedy_search", "even_word_split", "verify", "max_forward_passes", "below_confidence", "only_classes", "sets")
    TARGET_CLASS_FIELD_NUMBER: _ClassVar[int]
    TARGET_LABEL_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    GREEDY_SEARCH_FIELD_NUMBER: _ClassVar[int]
    EVEN_WORD_SPLIT_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    MAX_FORWARD_PASSES_FIELD_NUMBER: _ClassVar[int]
    BELOW_CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    ONLY_CLASSES_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    target_class: int
    target_label: str
    method: TextMethod
    ratio: LrpRatio
    epsilon: float
    greedy_search: bool
    even_word_split: bool
    verify: bool
    max_forward_passes: int
    below_confidence: float
    only_classes: _containers.RepeatedScalarFieldContainer[str]
    sets: bool
    def __init__(self, target_class: _Optional[int] = ..., target_label: _Optional[str] = ..., method: _Optional[_Union[TextMethod, str]] = ..., ratio: _Optional[_Union[LrpRatio, str]] = ..., epsilon: _Optional[float] = ..., greedy_search: _Optional[bool] = ..., even_word_split: _Optional[bool] = ..., verify: _Optional[bool] = ..., max_forward_passes: _Optional[int] = ..., below_confidence: _Optional[float] = ..., only_classes: _Optional[_Iterable[str]] = ..., sets: _Optional[bool] = ...) -> None: ...

class ExplainTextResponse(_message.Message):
    __slots__ = ("model", "method", "truncated", "prediction", "ngrams", "words", "classes", "target_class", "explained", "sufficient_set", "spent", "verification", "notes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    NGRAMS_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    TARGET_CLASS_FIELD_NUMBER: _ClassVar[int]
    EXPLAINED_FIELD_NUMBER: _ClassVar[int]
    SUFFICIENT_SET_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    VERIFICATION_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    method: TextMethod
    truncated: bool
    prediction: _model_pb2.Prediction
    ngrams: _containers.RepeatedCompositeFieldContainer[NGram]
    words: _containers.RepeatedCompositeFieldContainer[Word]
    classes: _containers.RepeatedScalarFieldContainer[str]
    target_class: int
    explained: bool
    sufficient_set: SufficientSet
    spent: Spending
    verification: Verification
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., method: _Optional[_Union[TextMethod, str]] = ..., truncated: _Optional[bool] = ..., prediction: _Optional[_Union[_model_pb2.Prediction, _Mapping]] = ..., ngrams: _Optional[_Iterable[_Union[NGram, _Mapping]]] = ..., words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., classes: _Optional[_Iterable[str]] = ..., target_class: _Optional[int] = ..., explained: _Optional[bool] = ..., sufficient_set: _Optional[_Union[SufficientSet, _Mapping]] = ..., spent: _Optional[_Union[Spending, _Mapping]] = ..., verification: _Optional[_Union[Verification, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class NGram(_message.Message):
    __slots__ = ("text", "start", "end", "relevance", "contributions", "sufficient", "necessary", "padding", "top_class", "in_pair")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    RELEVANCE_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    SUFFICIENT_FIELD_NUMBER: _ClassVar[int]
    NECESSARY_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    TOP_CLASS_FIELD_NUMBER: _ClassVar[int]
    IN_PAIR_FIELD_NUMBER: _ClassVar[int]
    text: str
    start: int
    end: int
    relevance: float
    contributions: _containers.RepeatedScalarFieldContainer[float]
    sufficient: bool
    necessary: bool
    padding: bool
    top_class: int
    in_pair: bool
    def __init__(self, text: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., relevance: _Optional[float] = ..., contributions: _Optional[_Iterable[float]] = ..., sufficient: _Optional[bool] = ..., necessary: _Optional[bool] = ..., padding: _Optional[bool] = ..., top_class: _Optional[int] = ..., in_pair: _Optional[bool] = ...) -> None: ...

class Word(_message.Message):
    __slots__ = ("text", "start", "end", "relevance", "unknown", "unmeasured", "in_pair")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    RELEVANCE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    UNMEASURED_FIELD_NUMBER: _ClassVar[int]
    IN_PAIR_FIELD_NUMBER: _ClassVar[int]
    text: str
    start: int
    end: int
    relevance: float
    unknown: bool
    unmeasured: bool
    in_pair: bool
    def __init__(self, text: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., relevance: _Optional[float] = ..., unknown: _Optional[bool] = ..., unmeasured: _Optional[bool] = ..., in_pair: _Optional[bool] = ...) -> None: ...

class SufficientSet(_message.Message):
    __slots__ = ("size", "relevance", "minimal", "proved_smallest", "baseline_probabilities")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RELEVANCE_FIELD_NUMBER: _ClassVar[int]
    MINIMAL_FIELD_NUMBER: _ClassVar[int]
    PROVED_SMALLEST_FIELD_NUMBER: _ClassVar[int]
    BASELINE_PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    size: int
    relevance: float
    minimal: bool
    proved_smallest: bool
    baseline_probabilities: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, size: _Optional[int] = ..., relevance: _Optional[float] = ..., minimal: _Optional[bool] = ..., proved_smallest: _Optional[bool] = ..., baseline_probabilities: _Optional[_Iterable[float]] = ...) -> None: ...

class Spending(_message.Message):
    __slots__ = ("forward_passes", "batches", "cut_short", "out_of_time")
    FORWARD_PASSES_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_TIME_FIELD_NUMBER: _ClassVar[int]
    forward_passes: int
    batches: int
    cut_short: bool
    out_of_time: bool
    def __init__(self, forward_passes: _Optional[int] = ..., batches: _Optional[int] = ..., cut_short: _Optional[bool] = ..., out_of_time: _Optional[bool] = ...) -> None: ...

class Verification(_message.Message):
    __slots__ = ("kept", "deleted", "smallest_flip")
    KEPT_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_FLIP_FIELD_NUMBER: _ClassVar[int]
    kept: Trial
    deleted: Trial
    smallest_flip: Trial
    def __init__(self, kept: _Optional[_Union[Trial, _Mapping]] = ..., deleted: _Optional[_Union[Trial, _Mapping]] = ..., smallest_flip: _Optional[_Union[Trial, _Mapping]] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("text", "deleted_words", "prediction", "same_decision", "text_pair")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DELETED_WORDS_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    SAME_DECISION_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    text: str
    deleted_words: _containers.RepeatedScalarFieldContainer[int]
    prediction: _model_pb2.Prediction
    same_decision: bool
    text_pair: str
    def __init__(self, text: _Optional[str] = ..., deleted_words: _Optional[_Iterable[int]] = ..., prediction: _Optional[_Union[_model_pb2.Prediction, _Mapping]] = ..., same_decision: _Optional[bool] = ..., text_pair: _Optional[str] = ...) -> None: ...

class BatchExplainTextRequest(_message.Message):
    __slots__ = ("model", "texts", "options", "text_pairs", "inputs")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIRS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    texts: _containers.RepeatedScalarFieldContainer[str]
    options: TextOptions
    text_pairs: _containers.RepeatedScalarFieldContainer[str]
    inputs: _containers.ScalarMap[str, str]
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., texts: _Optional[_Iterable[str]] = ..., options: _Optional[_Union[TextOptions, _Mapping]] = ..., text_pairs: _Optional[_Iterable[str]] = ..., inputs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class BatchExplainTextResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[TextResult]
    def __init__(self, results: _Optional[_Iterable[_Union[TextResult, _Mapping]]] = ...) -> None: ...

class TextResult(_message.Message):
    __slots__ = ("explanation", "error")
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    explanation: ExplainTextResponse
    error: TextError
    def __init__(self, explanation: _Optional[_Union[ExplainTextResponse, _Mapping]] = ..., error: _Optional[_Union[TextError, _Mapping]] = ...) -> None: ...

class TextError(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
