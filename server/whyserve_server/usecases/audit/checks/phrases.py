"""The phrases that a text model relies on or errs on, and the triggers that a new version has gained."""

import numpy as np

from whyserve.v1 import audit_pb2, compare_pb2, phrases_pb2
from whyserve_explainers.features.phrases import Phrase
from whyserve_explainers.findings.texts.error_phrases import find_error_phrases
from whyserve_explainers.findings.texts.key_phrases import find_phrases
from whyserve_explainers.findings.texts.triggers import PhraseChange, compare_phrases
from whyserve_server.modality.text import build_passage
from whyserve_server.usecases.audit.checks.base import AuditContext, ComparisonContext
from whyserve_server.usecases.audit.messages import to_message
from whyserve_server.usecases.audit.subjects.texts import TextSubject


def check_phrases(context: AuditContext[TextSubject]) -> audit_pb2.Audit:
    subject = context.subject
    rows, corpus = subject.indexed_texts
    predictions, predict = subject.predictions.select_rows(rows), subject.predict_texts
    random = np.random.default_rng(subject.options.seed)
    search = find_phrases(
        corpus, predictions, predict, subject.search_passes, random, subject.report_progress
    )
    labels = subject.data.filled_labels[rows]
    findings = audit_pb2.Audit(
        phrases=[
            to_message(
                phrases_pb2.Phrase,
                key_phrase,
                exclude=["phrase"],
                text=key_phrase.phrase.text,
                gap=key_phrase.phrase.gap,
                examples=[build_passage(*example) for example in key_phrase.examples],
                turned=key_phrase.turned and build_passage(*key_phrase.turned),
            )
            for key_phrase in search.phrases
        ],
        text=phrases_pb2.TextFindings(
            searched_texts=len(corpus),
            phrases_tried=search.candidate_count,
            error_phrases=[
                to_message(phrases_pb2.ErrorPhrase, phrase, example=build_passage(*phrase.example))
                for phrase in find_error_phrases(corpus, labels, predictions.classes, search, predict)
            ],
        ),
    )
    for index, name in enumerate(subject.view.classes):
        is_searched = index in search.searched_classes
        findings.classes.add(searched_images=int(np.sum(predictions.classes == index)) * is_searched)
        if not is_searched:
            findings.classes_not_searched.append(name)
    return findings


def check_triggers(context: ComparisonContext[TextSubject]) -> compare_pb2.Comparison:
    """Also adds each new trigger to the second audit's shortcuts, and updates its searched classes.

    All rows are searched, and then each split, as pooling dilutes a trigger that only one split contains.
    """
    after, audit = context.subjects[1], context.audits[1]
    test_mask = after.data.holdout[context.rows[1]]
    pooled_changes, searched_classes = _compare_phrases(context, np.ones_like(test_mask))
    changes = {(change.class_index, change.phrase.text.lower()): (change, "") for change in pooled_changes}
    for split, mask in (("train", ~test_mask), ("test", test_mask)) if after.data.has_test_split else ():
        for change in _compare_phrases(context, mask)[0] if mask.any() else ():
            key = change.class_index, change.phrase.text.lower()
            if change.is_new_trigger and not (key in changes and changes[key][0].is_new_trigger):
                changes[key] = change, split

    findings = compare_pb2.Comparison()
    for change, split in sorted(changes.values(), key=lambda entry: not entry[0].is_new_trigger):
        text, passage = change.phrase.text, change.turned and build_passage(*change.turned)
        findings.phrase_changes.append(
            to_message(phrases_pb2.PhraseChange, change, exclude=["phrase"], text=text, turned=passage)
        )
        if change.is_new_trigger:
            audit.shortcuts.add(
                kind="trigger",
                class_index=change.class_index,
                text=text,
                flip_share=change.flip_share_after,
                examples=[audit_pb2.Picture(passage=passage)],
                split=split,
            )
    classes = enumerate(after.view.classes)
    audit.classes_not_searched[:] = [name for index, name in classes if index not in searched_classes]
    audit.shortcuts_checked = not (audit.classes_not_searched or audit.text.untested_neutral_groups)
    return findings


def _compare_phrases(
    context: ComparisonContext[TextSubject], mask: np.ndarray
) -> tuple[list[PhraseChange], list[int]]:
    """Run `compare_phrases` on the entries of `context.rows` that `mask` selects."""
    (before, after), (before_rows, after_rows) = context.subjects, context.rows
    rows, corpus = after.build_corpus(after_rows[mask])
    aligned_rows = before_rows[np.searchsorted(after_rows, rows)]
    return compare_phrases(
        corpus,
        [before.predictions.select_rows(aligned_rows), after.predictions.select_rows(rows)],
        [before.predict_texts, after.predict_texts],
        [
            (phrase.class_index, Phrase.from_text(phrase.text, phrase.gap))
            for audit in context.audits
            for phrase in audit.phrases
        ],
        min(before.search_passes, after.search_passes),
        np.random.default_rng(after.options.seed),
        after.report_progress,
    )
