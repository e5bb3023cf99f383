"""An invariance test: substituting one neutral word for another should not change predictions."""

from collections.abc import Sequence

from whyserve.v1 import audit_pb2, phrases_pb2
from whyserve_explainers.findings.texts.neutral import find_swaps, probe_words
from whyserve_server.modality.text import build_passage
from whyserve_server.usecases.audit.checks.base import AuditContext
from whyserve_server.usecases.audit.messages import to_message
from whyserve_server.usecases.audit.subjects.texts import TextSubject

_MAX_SWAPS = 50


def check_neutral_words(context: AuditContext[TextSubject]) -> audit_pb2.Audit:
    subject, findings = context.subject, audit_pb2.Audit()
    if not (groups := [list(group.words) for group in subject.options.neutral]):
        return findings
    subject.report_progress("Swapping the neutral words", 0)
    text = findings.text
    swaps, text.neutral_texts = find_swaps(subject.indexed_texts[1].documents, groups, subject.predict_texts)
    text.neutral_words = sum(map(len, groups))
    for swap in swaps:
        before, after = build_passage(*swap.before), build_passage(*swap.after)
        if len(text.swaps) < _MAX_SWAPS:
            text.swaps.append(to_message(phrases_pb2.Swap, swap, before=before, after=after))
        if swap.is_shortcut:
            findings.shortcuts.add(
                kind="neutral",
                class_index=swap.class_index,
                text=f"{swap.word} → {swap.replacement}",
                flip_share=swap.flip_share,
                examples=[audit_pb2.Picture(passage=before), audit_pb2.Picture(passage=after)],
            )
    words = list(dict.fromkeys(word for group in groups for word in group))
    encodings = dict(zip(words, _encode_words(words, subject), strict=True))
    text.unknown_neutral_words.extend(word for word in words if encodings[word] is None)
    for group in groups:
        if len({encodings[word] for word in group} - {None}) < 2:
            text.untested_neutral_groups.add(words=group)
    findings.shortcuts_checked = not text.untested_neutral_groups
    return findings


def _encode_words(words: Sequence[str], subject: TextSubject) -> list[bytes | None]:
    """Return keys that are equal for words that the model cannot distinguish, and None for unknown words."""
    if not (tokenizer := subject.modality.model.runner.tokenizer):
        return probe_words(words, subject.predict_texts)
    return [
        None if tokens.unknown.all() else tokens.ids.tobytes() for tokens in map(tokenizer.tokenize, words)
    ]
