"""Properties, phrases and word attributions of two samples of texts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from whyserve.v1 import audit_pb2, drift_pb2
from whyserve_explainers.drift.attributes import AttributeFamily, Locate, Property
from whyserve_explainers.drift.changes import EXAMPLE_COUNT
from whyserve_explainers.drift.evidence import Decision, Evidence
from whyserve_explainers.drift.text_properties import measure_texts
from whyserve_explainers.features.phrases import Corpus, TokenizedText
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.text import TextModality
from whyserve_server.text.methods.guided import is_large_model
from whyserve_server.text.tokenizers.words import estimate_word_spans
from whyserve_server.usecases.compare_data.analyzer import Analyzer
from whyserve_server.usecases.compare_data.samples import Pool

_MAX_TEXT_CHARS = 4000  # A longer text is searched at its start and its end, where boilerplate is.
_EXPLAINED_TEXTS, _EXPLAINED_TEXTS_OF_LARGE_MODEL = 200, 40  # Per data set.
_UNKNOWN_WORDS = "(unknown words)"


class TextAnalyzer(Analyzer[TextModality]):
    def __init__(self, job: JobContext, pool: Pool[TextModality], random: np.random.Generator) -> None:
        super().__init__(job, pool, random)
        self._texts = [text for sample in pool.samples for text in sample.modality.rows[sample.rows]]
        self._corpus = Corpus(list(map(_split_words, self._texts)))
        self._evidence_spans: dict[tuple[int, str], list[list[int]]] = defaultdict(list)
        self.properties = [*self._measure_tokens(), *measure_texts(self._corpus)]

    def build_families(self) -> list[AttributeFamily]:
        return [AttributeFamily.from_corpus(self._corpus)]

    def explain_decisions(self) -> list[Decision]:
        pool, graph = self.pool, self.pool.current.modality.model.graph
        is_fast = graph and not is_large_model(graph) and not self.job.settings.tf_serving
        count = _EXPLAINED_TEXTS if is_fast else _EXPLAINED_TEXTS_OF_LARGE_MODEL
        masks = (mask & (pool.predicted >= 0) for mask in (~pool.is_current, pool.is_current))
        rows, decisions = np.concatenate([np.flatnonzero(mask)[:count] for mask in masks]).tolist(), []
        for done, row in enumerate(rows):
            self.job.report_progress("Explaining decisions", done, len(rows))
            with suppress(InvalidInput, UnusableModel):  # Such as a text with no words.
                decisions.append(self._explain_decision(row))
        return decisions

    def render_evidence(self, evidence: Evidence) -> drift_pb2.DecisionEvidence:
        examples = self.render_examples(evidence.rows, lambda row: self._evidence_spans[row, evidence.name])
        return drift_pb2.DecisionEvidence(name=evidence.name, examples=examples)

    def render_examples(self, rows: Sequence[int], locate: Locate | None = None) -> list[audit_pb2.Picture]:
        examples = []
        for index in rows[:EXAMPLE_COUNT]:
            modality, row = self.pool.locate_row(index)
            examples.append(modality.render_row(row, locate(index) if locate else ()))
        return examples

    def _explain_decision(self, row: int) -> Decision:
        text, target = self._texts[row], int(self.pool.predicted[row])
        words, scores = self.pool.current.modality.compute_attributions(text, target)
        attributions: dict[str, float] = defaultdict(float)
        for (start, end), is_unknown, score in zip(words.spans.tolist(), words.unknown, scores, strict=True):
            name = _UNKNOWN_WORDS if is_unknown else text[start:end].lower()
            attributions[name] += float(score)
            self._evidence_spans[row, name].append([start, end])
        return row, target, attributions

    def _measure_tokens(self) -> Iterator[Property]:
        """Yield the properties that depend on the model's tokenizer, if it is known."""
        if not (tokenizer := self.pool.current.modality.model.runner.tokenizer):
            return
        tokens = list(map(tokenizer.tokenize, self._texts))
        word_counts = np.array([max(len(entry.unknown) + entry.dropped_count, 1) for entry in tokens])
        is_split = [np.bincount(entry.word_indices, minlength=len(entry.spans)) > 1 for entry in tokens]
        yield Property(
            "unknown words",
            np.array([entry.unknown.sum() + entry.dropped_count for entry in tokens]) / word_counts,
            lambda row: tokens[row].spans[tokens[row].unknown].tolist(),
        )
        yield Property(
            "rare words (split into several tokens)",
            np.array([mask.sum() for mask in is_split]) / word_counts,
            lambda row: tokens[row].spans[is_split[row]].tolist(),
        )
        yield Property("is truncated by the model", np.array([entry.truncated for entry in tokens], bool))


def _split_words(text: str) -> TokenizedText:
    """Ignore the model's tokenizer: a word that it drops or truncates may be what changed."""
    if len(text) <= _MAX_TEXT_CHARS:
        spans = estimate_word_spans(text)
    else:
        size = _MAX_TEXT_CHARS // 2
        ending = estimate_word_spans(text[-size:])[1:] + len(text) - size
        spans = np.concatenate([estimate_word_spans(text[:size])[:-1], ending])
    return TokenizedText(text, spans, np.zeros(len(spans), bool))
