from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Phrase(_message.Message):
    __slots__ = ("text", "class_index", "flip_share", "flip_share_bound", "texts_tried", "occurrences", "examples", "turned", "gap")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    FLIP_SHARE_FIELD_NUMBER: _ClassVar[int]
    FLIP_SHARE_BOUND_FIELD_NUMBER: _ClassVar[int]
    TEXTS_TRIED_FIELD_NUMBER: _ClassVar[int]
    OCCURRENCES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    TURNED_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    text: str
    class_index: int
    flip_share: float
    flip_share_bound: float
    texts_tried: int
    occurrences: int
    examples: _containers.RepeatedCompositeFieldContainer[Passage]
    turned: Passage
    gap: int
    def __init__(self, text: _Optional[str] = ..., class_index: _Optional[int] = ..., flip_share: _Optional[float] = ..., flip_share_bound: _Optional[float] = ..., texts_tried: _Optional[int] = ..., occurrences: _Optional[int] = ..., examples: _Optional[_Iterable[_Union[Passage, _Mapping]]] = ..., turned: _Optional[_Union[Passage, _Mapping]] = ..., gap: _Optional[int] = ...) -> None: ...

class Passage(_message.Message):
    __slots__ = ("text", "highlights")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    HIGHLIGHTS_FIELD_NUMBER: _ClassVar[int]
    text: str
    highlights: _containers.RepeatedCompositeFieldContainer[Highlight]
    def __init__(self, text: _Optional[str] = ..., highlights: _Optional[_Iterable[_Union[Highlight, _Mapping]]] = ...) -> None: ...

class Highlight(_message.Message):
    __slots__ = ("start", "end", "weight")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    weight: float
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., weight: _Optional[float] = ...) -> None: ...

class WordGroup(_message.Message):
    __slots__ = ("words",)
    WORDS_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, words: _Optional[_Iterable[str]] = ...) -> None: ...

class TextFindings(_message.Message):
    __slots__ = ("searched_texts", "phrases_tried", "cut_off_share", "unread_share", "unknown_share", "unknown_words", "error_phrases", "swaps", "neutral_words", "neutral_texts", "unknown_neutral_words", "untested_neutral_groups")
    SEARCHED_TEXTS_FIELD_NUMBER: _ClassVar[int]
    PHRASES_TRIED_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_SHARE_FIELD_NUMBER: _ClassVar[int]
    UNREAD_SHARE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_SHARE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_WORDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_PHRASES_FIELD_NUMBER: _ClassVar[int]
    SWAPS_FIELD_NUMBER: _ClassVar[int]
    NEUTRAL_WORDS_FIELD_NUMBER: _ClassVar[int]
    NEUTRAL_TEXTS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_NEUTRAL_WORDS_FIELD_NUMBER: _ClassVar[int]
    UNTESTED_NEUTRAL_GROUPS_FIELD_NUMBER: _ClassVar[int]
    searched_texts: int
    phrases_tried: int
    cut_off_share: float
    unread_share: float
    unknown_share: float
    unknown_words: _containers.RepeatedScalarFieldContainer[str]
    error_phrases: _containers.RepeatedCompositeFieldContainer[ErrorPhrase]
    swaps: _containers.RepeatedCompositeFieldContainer[Swap]
    neutral_words: int
    neutral_texts: int
    unknown_neutral_words: _containers.RepeatedScalarFieldContainer[str]
    untested_neutral_groups: _containers.RepeatedCompositeFieldContainer[WordGroup]
    def __init__(self, searched_texts: _Optional[int] = ..., phrases_tried: _Optional[int] = ..., cut_off_share: _Optional[float] = ..., unread_share: _Optional[float] = ..., unknown_share: _Optional[float] = ..., unknown_words: _Optional[_Iterable[str]] = ..., error_phrases: _Optional[_Iterable[_Union[ErrorPhrase, _Mapping]]] = ..., swaps: _Optional[_Iterable[_Union[Swap, _Mapping]]] = ..., neutral_words: _Optional[int] = ..., neutral_texts: _Optional[int] = ..., unknown_neutral_words: _Optional[_Iterable[str]] = ..., untested_neutral_groups: _Optional[_Iterable[_Union[WordGroup, _Mapping]]] = ...) -> None: ...

class ErrorPhrase(_message.Message):
    __slots__ = ("text", "predicted", "mistakes", "tried", "mended", "example")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    MISTAKES_FIELD_NUMBER: _ClassVar[int]
    TRIED_FIELD_NUMBER: _ClassVar[int]
    MENDED_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    text: str
    predicted: int
    mistakes: int
    tried: int
    mended: int
    example: Passage
    def __init__(self, text: _Optional[str] = ..., predicted: _Optional[int] = ..., mistakes: _Optional[int] = ..., tried: _Optional[int] = ..., mended: _Optional[int] = ..., example: _Optional[_Union[Passage, _Mapping]] = ...) -> None: ...

class Swap(_message.Message):
    __slots__ = ("word", "replacement", "class_index", "flip_share", "texts", "texts_changed", "sentences", "sentences_changed", "before", "after", "probability_before", "probability_after", "is_shortcut")
    WORD_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    FLIP_SHARE_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_CHANGED_FIELD_NUMBER: _ClassVar[int]
    SENTENCES_FIELD_NUMBER: _ClassVar[int]
    SENTENCES_CHANGED_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_BEFORE_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_AFTER_FIELD_NUMBER: _ClassVar[int]
    IS_SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    word: str
    replacement: str
    class_index: int
    flip_share: float
    texts: int
    texts_changed: int
    sentences: int
    sentences_changed: int
    before: Passage
    after: Passage
    probability_before: float
    probability_after: float
    is_shortcut: bool
    def __init__(self, word: _Optional[str] = ..., replacement: _Optional[str] = ..., class_index: _Optional[int] = ..., flip_share: _Optional[float] = ..., texts: _Optional[int] = ..., texts_changed: _Optional[int] = ..., sentences: _Optional[int] = ..., sentences_changed: _Optional[int] = ..., before: _Optional[_Union[Passage, _Mapping]] = ..., after: _Optional[_Union[Passage, _Mapping]] = ..., probability_before: _Optional[float] = ..., probability_after: _Optional[float] = ..., is_shortcut: _Optional[bool] = ...) -> None: ...

class PhraseChange(_message.Message):
    __slots__ = ("text", "class_index", "flip_share_before", "flip_share_after", "texts_tried", "is_new_trigger", "turned")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    FLIP_SHARE_BEFORE_FIELD_NUMBER: _ClassVar[int]
    FLIP_SHARE_AFTER_FIELD_NUMBER: _ClassVar[int]
    TEXTS_TRIED_FIELD_NUMBER: _ClassVar[int]
    IS_NEW_TRIGGER_FIELD_NUMBER: _ClassVar[int]
    TURNED_FIELD_NUMBER: _ClassVar[int]
    text: str
    class_index: int
    flip_share_before: float
    flip_share_after: float
    texts_tried: int
    is_new_trigger: bool
    turned: Passage
    def __init__(self, text: _Optional[str] = ..., class_index: _Optional[int] = ..., flip_share_before: _Optional[float] = ..., flip_share_after: _Optional[float] = ..., texts_tried: _Optional[int] = ..., is_new_trigger: _Optional[bool] = ..., turned: _Optional[_Union[Passage, _Mapping]] = ...) -> None: ...
