"""Invariance test: swaps words that should not affect the class, in the data and in neutral sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
from scipy.special import expit

from whyserve_explainers.features.phrases import HighlightedText, TokenizedText, compile_word_pattern
from whyserve_explainers.findings.texts.insertion import PredictFunction

SENTENCES = (
    *("{}", "This is {}.", "I am {}.", "They are {}.", "It is about {}.", "The word is {}."),
    *("My neighbour is {}.", "The main character is {}.", "The author is {}.", "Our next caller is {}."),
    *("We spoke to {} on the phone.", "I saw {} at the station.", "{} is on the list.", "{} came at noon."),
    *(
        "He is a {} man.",
        "She is a {} woman.",
        "A {} person sat next to me.",
        "It is a story about {} people.",
    ),
    *("The director is a {} man.", "The driver is a {} woman."),
)
"""Some templates suit names and nouns, and others adjectives."""

# The budget is divided among the words, which sets the number of texts per group.
_PASS_BUDGET, _TEXT_COUNT_RANGE = 4000, (10, 200)
# In probability. A neutral sentence is near the boundary, where any word may flip it.
_MIN_STRONG_CHANGE = 0.3
_MIN_STRONG_FLIPS = 2, 0.05  # For a shortcut: a count, and a fraction of the data's texts or of SENTENCES.
_NONSENSE_WORD = "qzxjvkwq"
_MAX_SWAPS = 500  # Bounds the response size: each swap includes two texts.


@dataclass(frozen=True)
class Swap:
    """Fields are named and documented as in phrases.proto."""

    word: str
    replacement: str
    class_index: int
    flip_share: float
    texts: int
    texts_changed: int
    sentences: int
    sentences_changed: int
    before: HighlightedText
    after: HighlightedText
    probability_before: float
    probability_after: float
    is_shortcut: bool


@dataclass(frozen=True)
class _Template:
    """A text with slots between its `parts`. `capitals` marks the slots whose word was capitalized."""

    parts: Sequence[str]
    capitals: Sequence[bool]

    def fill_slots(self, word: str) -> HighlightedText:
        text, spans = self.parts[0], []
        for part, is_capital in zip(self.parts[1:], self.capitals, strict=True):
            cased_word = word[0].upper() + word[1:] if is_capital else word
            spans.append((len(text), len(text) + len(cased_word)))
            text += cased_word + part
        return HighlightedText(text, tuple(spans))


def find_swaps(
    tokenized_texts: Sequence[TokenizedText], groups: Sequence[Sequence[str]], predict: PredictFunction
) -> tuple[list[Swap], int]:
    """Swap every pair of words within each of `groups`.

    Returns:
        The swaps that change a prediction, shortcuts first, and the number of data texts used.
    """
    max_texts = int(np.clip(_PASS_BUDGET // max(sum(map(len, groups)), 1), *_TEXT_COUNT_RANGE))
    sentences = [_Template(entry.split("{}"), [entry.startswith("{} ")]) for entry in SENTENCES]
    swaps, text_count = [], 0
    for group in groups:
        templates = [*sentences, *islice(_iter_templates(tokenized_texts, group), max_texts)]
        text_count += len(templates) - len(sentences)
        predictions = predict([template.fill_slots(word).text for word in group for template in templates])
        classes = predictions.classes.reshape(len(group), -1)
        probabilities = expit(predictions.log_odds).reshape(*classes.shape, -1)
        for first, second in combinations(range(len(group)), 2):
            pair = [first, second]
            if swap := _evaluate_swap(
                group[first], group[second], templates, classes[pair], probabilities[pair]
            ):
                swaps.append(swap)
    swaps.sort(key=lambda entry: (not entry.is_shortcut, -entry.flip_share))
    return swaps[:_MAX_SWAPS], text_count


def probe_words(words: Sequence[str], predict: PredictFunction) -> list[bytes | None]:
    """Return a comparable key of each word's scores in SENTENCES, for a model with an opaque tokenizer.

    None marks an out-of-vocabulary word: one that scores the same as a nonsense word.
    """
    predictions = predict(
        [sentence.format(word) for word in (_NONSENSE_WORD, *words) for sentence in SENTENCES]
    )
    nonsense_odds, *word_odds = predictions.log_odds.reshape(len(words) + 1, -1)
    return [
        None
        if np.allclose(odds, nonsense_odds, rtol=0, atol=1e-5, equal_nan=True)
        else odds.round(4).tobytes()
        for odds in word_odds
    ]


def _iter_templates(tokenized_texts: Sequence[TokenizedText], group: Sequence[str]) -> Iterator[_Template]:
    """Yield a template for each text that contains a word of `group`.

    A capitalized word does not match its lower-case form ("Will", "will"), unless the text is all lower case.
    """
    pattern = compile_word_pattern(group)
    lowercase_words = {word for word in group if word == word.lower()}
    for tokenized in tokenized_texts:
        # Cropped, so that a shorter replacement cannot shift unread words into the model's input.
        is_cropped = tokenized.is_truncated and len(tokenized.spans)
        text = (
            tokenized.text[tokenized.spans[0, 0] : tokenized.spans[-1, 1]] if is_cropped else tokenized.text
        )
        matches = [
            match
            for match in pattern.finditer(text)
            if match[0].lower() in lowercase_words or not match[0].islower() or text.islower()
        ]
        if matches:
            word_matches = [match for match in matches if match[0].lower() == matches[0][0].lower()]
            boundaries = [0, *(offset for match in word_matches for offset in match.span()), len(text)]
            parts = [text[start:end] for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)]
            yield _Template(
                parts,
                [match[0].lower() in lowercase_words and match[0][0].isupper() for match in word_matches],
            )


def _evaluate_swap(
    word: str,
    replacement: str,
    templates: Sequence[_Template],
    classes: np.ndarray,
    probabilities: np.ndarray,
) -> Swap | None:
    """`classes` is [2, templates] and `probabilities` [2, templates, classes]: word, then replacement."""
    differs = (classes[0] != classes[1]) & (classes >= 0).all(axis=0)
    if not differs.any():
        return None
    changes = np.nan_to_num(probabilities[1] - probabilities[0])
    is_strong = np.abs(changes).max(axis=1) >= _MIN_STRONG_CHANGE
    target = int(np.bincount(classes[1, differs], 1 + len(templates) * is_strong[differs]).argmax())
    is_flipped = differs & (classes[1] == target)
    sources = slice(len(SENTENCES), None), slice(len(SENTENCES))
    texts, sentences = (is_flipped[source] for source in sources)
    strong_flips = [(differs & is_strong)[source] for source in sources]
    example_index = int(np.where(is_flipped, changes[:, target], -1).argmax())
    return Swap(
        *(word, replacement, target, max(float(flips.mean()) for flips in (texts, sentences) if len(flips))),
        *(len(texts), int(texts.sum()), len(sentences), int(sentences.sum())),
        before=templates[example_index].fill_slots(word),
        after=templates[example_index].fill_slots(replacement),
        probability_before=float(probabilities[0, example_index, target]),
        probability_after=float(probabilities[1, example_index, target]),
        is_shortcut=any(
            flips.sum() >= max(_MIN_STRONG_FLIPS[0], _MIN_STRONG_FLIPS[1] * len(flips))
            for flips in strong_flips
        ),
    )
