"""Sentences about the phrases of a text model, for the terminal and the HTML reports."""

from collections.abc import Iterable, Iterator

from whyserve.reports.wording import format_percent, join_names
from whyserve.v1 import audit_pb2, compare_pb2, phrases_pb2

_MAX_PHRASES, _MAX_CLASSES = 3, 8  # In a summary.
_HIGH_UNREAD_RATE = 0.1  # A lower truncation or out-of-vocabulary rate is common.


def format_quoted(phrases: Iterable[str]) -> str:
    return ", ".join(f"“{phrase}”" for phrase in phrases)


def group_by_class(audit: audit_pb2.Audit) -> dict[int, list[phrases_pb2.Phrase]]:
    phrases_by_class: dict[int, list[phrases_pb2.Phrase]] = {}
    for phrase in audit.phrases:
        phrases_by_class.setdefault(phrase.class_index, []).append(phrase)
    return dict(sorted(phrases_by_class.items()))


def split_passage(passage: phrases_pb2.Passage) -> Iterator[tuple[str, float]]:
    """Yield (text, highlight weight) segments that cover the passage."""
    offset = 0
    for highlight in passage.highlights:
        yield passage.text[offset : highlight.start], 0
        yield passage.text[highlight.start : highlight.end], highlight.weight
        offset = highlight.end
    yield passage.text[offset:], 0


def describe_top_phrases(audit: audit_pb2.Audit) -> Iterator[str]:
    phrases_by_class = group_by_class(audit)
    for index, class_phrases in list(phrases_by_class.items())[:_MAX_CLASSES]:
        top_phrases = format_quoted(phrase.text for phrase in class_phrases[:_MAX_PHRASES])
        yield f"{audit.classes[index].label}: {top_phrases}."
    if len(phrases_by_class) > _MAX_CLASSES:
        yield f"And phrases for {len(phrases_by_class) - _MAX_CLASSES} more classes."
    if not phrases_by_class:
        yield "No phrase was found that flips a prediction."


def describe_unread_input(audit: audit_pb2.Audit) -> Iterator[tuple[str, bool]]:
    """Yield (sentence, whether the rate is high) for truncation and for out-of-vocabulary words."""
    text = audit.text
    if not text.HasField("cut_off_share"):
        yield "The model's maximum input length is unknown.", False
    elif text.cut_off_share:
        sentence = (
            f"{text.cut_off_share:.1%} of the texts are truncated, which drops {text.unread_share:.1%} "
            "of all characters."
        )
        yield sentence, text.cut_off_share >= _HIGH_UNREAD_RATE
    else:
        yield "No text is truncated.", False
    if text.HasField("unknown_share"):
        examples = f", such as {format_quoted(text.unknown_words[:5])}" * bool(text.unknown_words)
        sentence = f"{format_percent(text, 'unknown_share')} of the words are out of vocabulary{examples}."
        yield sentence, text.unknown_share >= _HIGH_UNREAD_RATE


def list_findings(audit: audit_pb2.Audit) -> Iterator[str]:
    if texts := [phrase.text for phrase in audit.text.error_phrases[:_MAX_PHRASES]]:
        yield f"Phrases that cause errors: {format_quoted(dict.fromkeys(texts))}."
    yield from (sentence for sentence, is_high in describe_unread_input(audit) if is_high)


def describe_neutral_search(audit: audit_pb2.Audit) -> str:
    """State which neutral words were tested. An empty `shortcuts` says nothing beyond them."""
    text = audit.text
    if not text.neutral_words:
        return (
            "Shortcuts were not searched for: a flip rate alone cannot distinguish a trigger from a "
            "legitimate phrase. Compare two versions, or list words that should not matter with --neutral."
        )
    sentences = [
        f"{text.neutral_words} neutral words were swapped in neutral sentences and in "
        f"{text.neutral_texts:,} texts."
    ]
    if not any(swap.is_shortcut for swap in text.swaps) and not text.untested_neutral_groups:
        sentences.append("No swap flips enough predictions to count as a shortcut.")
    if text.unknown_neutral_words:
        sentences.append(f"Out of vocabulary: {join_names(text.unknown_neutral_words)}.")
    if untested := describe_untested_groups(audit):
        sentences.append(f"Not tested: {untested}.")
    return " ".join(sentences)


def describe_untested_groups(audit: audit_pb2.Audit) -> str:
    """Return "" if every group of neutral words was tested."""
    groups = [
        f"[{format_quoted(group.words[:_MAX_PHRASES])}]" for group in audit.text.untested_neutral_groups
    ]
    if not groups:
        return ""
    return f"{join_names(groups)}, as a group needs two words that the model knows and reads differently"


def describe_shortcut(audit: audit_pb2.Audit, shortcut: audit_pb2.Shortcut) -> str:
    label = audit.classes[shortcut.class_index].label
    return f"“{shortcut.text}” flips {shortcut.flip_share:.0%} of the tested texts to {label}."


def format_swap_counts(swap: phrases_pb2.Swap) -> tuple[str, str]:
    """Return "flipped of tested" for the data set's texts and for the neutral sentences."""
    return (
        f"{swap.texts_changed} of {swap.texts}" if swap.texts else "–",
        f"{swap.sentences_changed} of {swap.sentences}",
    )


def list_comparison_findings(comparison: compare_pb2.Comparison) -> Iterator[str]:
    changes, after = comparison.phrase_changes, comparison.after
    rise_count = sum(change.flip_share_after > change.flip_share_before for change in changes)
    yield f"Phrases whose flip rate changed markedly: {rise_count} up, {len(changes) - rise_count} down."
    if not any(change.is_new_trigger for change in changes):
        scope = "" if after.shortcuts_checked else " in the searched classes"
        yield (
            f"No new trigger was found{scope}, among the phrases of {after.text.searched_texts:,} texts. "
            "Words that are absent from the data were not tested."
        )
    if after.text.neutral_words:
        yield describe_neutral_search(after)
