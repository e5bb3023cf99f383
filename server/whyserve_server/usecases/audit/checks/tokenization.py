"""How much of the data a text model loses to truncation and to out-of-vocabulary words."""

from collections import Counter

from whyserve.v1 import audit_pb2
from whyserve_server.usecases.audit.checks.base import AuditContext
from whyserve_server.usecases.audit.subjects.texts import TextSubject

_MAX_UNKNOWN_WORDS, _MAX_WORD_CHARS = 12, 40


def check_tokenization(context: AuditContext[TextSubject]) -> audit_pb2.Audit:
    corpus, runner = context.subject.indexed_texts[1], context.subject.modality.model.runner
    documents, findings = corpus.documents, audit_pb2.Audit()
    if runner.tokenizer or runner.word_limit:
        lost_chars = [
            len(document.text) - int(document.spans[-1, 1] - document.spans[0, 0])
            for document in documents
            if document.is_truncated and len(document.spans)
        ]
        findings.text.cut_off_share = len(lost_chars) / len(documents)
        findings.text.unread_share = sum(lost_chars) / sum(len(document.text) for document in documents)
    dropped_count = sum(document.dropped_count for document in documents)
    if runner.tokenizer and (word_count := len(corpus.words) + dropped_count):
        findings.text.unknown_share = (corpus.is_unknown.sum() + dropped_count) / word_count
        frequent = Counter(corpus.words[corpus.is_unknown].tolist()).most_common(_MAX_UNKNOWN_WORDS)
        findings.text.unknown_words.extend(corpus.vocabulary[word][:_MAX_WORD_CHARS] for word, _ in frequent)
    return findings
