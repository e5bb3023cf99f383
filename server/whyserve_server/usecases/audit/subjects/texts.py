"""A text model on a data set. All rows are run once in advance, and their activations stay in memory."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy.special import expit

from whyserve.v1 import audit_pb2, phrases_pb2
from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.features.inputs import SplitModel
from whyserve_explainers.features.phrases import Corpus, TokenizedText, find_feature_phrases
from whyserve_explainers.findings.errors import Mistake
from whyserve_explainers.findings.texts.insertion import Predictions
from whyserve_explainers.local.perturbation import compute_log_odds
from whyserve_explainers.network.activations import Activation
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.rules.quality import EXAMPLE_COUNT
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import Outputs
from whyserve_server.errors import InvalidInput, ServiceError
from whyserve_server.jobs.batches import map_batches
from whyserve_server.modality.table import create_modality
from whyserve_server.modality.text import TextModality
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.text.editing import read_words
from whyserve_server.text.methods.guided import is_large_model
from whyserve_server.text.model import require_text_model
from whyserve_server.usecases.audit.subjects.base import AuditSubject
from whyserve_server.usecases.data.labels import get_model_labels

MAX_NEUTRAL_WORDS, MAX_NEUTRAL_CHARS = 500, 100  # The work is quadratic in a group's size.

_MAX_ACTIVATIONS = 1 << 27  # Texts times units: 512 MB. A larger data set is sampled.
_MAX_CORPUS_CHARS, _MAX_CORPUS_TEXTS = 8_000_000, 50_000  # A phrase in 0.2% of long reviews occurs 12 times.
_MAX_LOG_ODDS = 20.0  # Beyond this, differences are mostly rounding error.
_MAX_SEARCH_PASSES, _MIN_SEARCH_PASSES, _SEARCH_PASSES_PER_TEXT = 20_000, 2000, 4
_MIN_HIGHLIGHT = 0.1  # Relative to the largest attribution. A fainter highlight is invisible.


class TextSubject(AuditSubject[TextModality]):
    """Its rows are the texts that have a finite prediction, in a seeded random order."""

    predictions: Predictions

    @staticmethod
    def complete_options(
        options: audit_pb2.AuditOptions, model: Classifier, dataset: StoredDataset, settings: Settings
    ) -> None:
        model = require_text_model(model)
        create_modality(model, dataset, options.image, settings)
        get_model_labels(dataset, model)
        options.ClearField("reliance")
        if model.layers or options.layer:
            options.layer = model.get_layer(options.layer).name
            options.features = options.features or audit_pb2.FEATURE_KIND_CONCEPTS
        _normalize_word_groups(options.neutral)

    def _load_model(self) -> SplitModel:
        model, layer, text_count = self.modality.model, self.layer, len(self.dataset_rows)
        rows = np.random.default_rng(0).permutation(text_count)
        rows = rows[: _MAX_ACTIVATIONS // (layer.unit_count if layer else len(model.scoring.classes))]
        if len(rows) < text_count:
            self.notes.append(f"A random sample of {len(rows):,} of the {text_count:,} texts was audited.")
        requested, stage = Outputs(layer=self.options.layer), f"{self._prefix}Running the model"
        outputs = map_batches(self._model_ref, self._job.dataset.info.id, rows, requested, stage=stage)
        predictions = self._to_predictions(outputs.probabilities)
        self._activations = outputs.activations if layer else predictions.log_odds
        valid = np.flatnonzero(predictions.classes >= 0)
        if not len(valid):
            raise InvalidInput(
                "NO_ANSWER", f"`{model.name}` returned no finite prediction for any of {len(rows):,} texts."
            )
        if len(valid) < len(rows):
            self.notes.append(f"Texts excluded for having no finite prediction: {len(rows) - len(valid):,}.")
            self._activations = self._activations[valid]
        self.dataset_rows, self.predictions = rows[valid], predictions.select_rows(valid)
        self.data = self.data.select_rows(self.dataset_rows)

        class_count = len(self.view.classes)  # Without a feature layer, the log-odds are the activations.
        return SplitModel(
            self.view.build_head(layer) if layer else [Dense(np.eye(class_count), np.zeros(class_count))],
            layer.activation if layer else Activation(),
            self._compute_activations,
            lambda rows: (self._activations[rows], self.predictions.classes[rows]),
        )

    def predict_texts(self, texts: Sequence[str]) -> Predictions:
        """Run edited texts. A text without a finite prediction has class -1."""
        return self._to_predictions(self.modality.runner.run(texts).probabilities)

    @property
    def search_passes(self) -> int:
        """The phrase search's budget of predictions. For a large or remote model it scales with the data."""
        if (graph := self.modality.model.graph) and not is_large_model(graph):
            return _MAX_SEARCH_PASSES
        passes = _SEARCH_PASSES_PER_TEXT * len(self.dataset_rows)
        return int(np.clip(passes, _MIN_SEARCH_PASSES, _MAX_SEARCH_PASSES))

    def build_corpus(self, rows: np.ndarray) -> tuple[np.ndarray, Corpus]:
        """Return the leading distinct `rows` that fit the size limits, and their corpus.

        A near-duplicate with another predicted class is included, as the difference may be a trigger.
        """
        data, runner = self.data, self.modality.model.runner
        assert data.duplicate_groups is not None
        keys = np.stack([data.duplicate_groups, data.filled_labels, self.predictions.classes], axis=1)[rows]
        rows = rows[np.sort(np.unique(keys, axis=0, return_index=True)[1])][:_MAX_CORPUS_TEXTS]
        rows = rows[: 1 + np.searchsorted(np.cumsum(list(map(len, data.inputs[rows]))), _MAX_CORPUS_CHARS)]
        return rows, Corpus([TokenizedText(text, *read_words(text, runner)) for text in data.inputs[rows]])

    @cached_property
    def indexed_texts(self) -> tuple[np.ndarray, Corpus]:
        """`build_corpus` of all rows, which the checks have in common."""
        return self.build_corpus(np.arange(len(self.dataset_rows)))

    def render_mistake(self, mistake: Mistake) -> audit_pb2.Mistake:
        (picture,) = self.render_rows([mistake.row])
        with suppress(ServiceError):  # The text then has no highlights.
            picture = self.modality.render_row(picture.row, *self._compute_attributions(mistake))
        log_odds = self.predictions.log_odds[mistake.row, mistake.predicted]
        return audit_pb2.Mistake(image=picture, confidence=float(expit(log_odds)))

    def render_rules(self, rules: RuleAudit) -> audit_pb2.Audit:
        rows, corpus = self.indexed_texts
        values = rules.feature_set.compute_values(self._activations[rows])
        classes = [feature.concept.class_index for feature in rules.features if feature.concept]
        class_masks = self.predictions.classes[rows, None] == classes if classes else None
        findings = audit_pb2.Audit()
        for phrases, column in zip(find_feature_phrases(corpus, values, class_masks), values.T, strict=True):
            top_rows = rows[np.argsort(-column)[: EXAMPLE_COUNT // 2]]
            findings.features.add(phrases=phrases, most_on=self.render_rows(top_rows))
        return findings

    def _compute_attributions(self, mistake: Mistake) -> tuple[list[list[int]], list[float]]:
        """Return the spans and the relative attributions of the words to highlight."""
        text = self.data.inputs[[mistake.row]][0]
        words, scores = self.modality.compute_attributions(text, mistake.predicted)
        scores = scores / (np.abs(scores).max(initial=0) or 1)
        is_visible = np.abs(scores) >= _MIN_HIGHLIGHT
        return words.spans[is_visible].tolist(), scores[is_visible].tolist()

    def _to_predictions(self, probabilities: np.ndarray) -> Predictions:
        classes = np.where(np.isnan(probabilities).any(axis=1), -1, self.view.predict_classes(probabilities))
        log_odds = compute_log_odds(self.view.select_probabilities(probabilities), True)
        return Predictions(classes, log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).astype(np.float32))


def _normalize_word_groups(groups: Sequence[phrases_pb2.WordGroup]) -> None:
    """Collapse white space and remove repeated words in place. Raises for an invalid group."""
    if (word_count := sum(len(group.words) for group in groups)) > MAX_NEUTRAL_WORDS:
        raise InvalidInput(
            "BAD_OPTION", f"`neutral` may have at most {MAX_NEUTRAL_WORDS} words; got {word_count:,}."
        )
    for number, group in enumerate(groups, start=1):
        group.words[:] = dict.fromkeys(filter(None, (" ".join(word.split()) for word in group.words)))
        max_length = max(map(len, group.words), default=0)
        if len(group.words) < 2 or max_length > MAX_NEUTRAL_CHARS:
            raise InvalidInput(
                "BAD_OPTION",
                f"Group {number} of `neutral` needs at least two different words, of at most "
                f"{MAX_NEUTRAL_CHARS} characters each; got {len(group.words)}, of up to {max_length:,}.",
            )
        if all("/" in word.strip("/") for word in group.words):
            raise InvalidInput(
                "BAD_OPTION",
                f"Every word in group {number} of `neutral` contains a slash, as {group.words[0]!r} does. "
                'Send each pair as its own group, such as ["he", "she"].',
            )
