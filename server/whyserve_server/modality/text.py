"""Stored texts, batched by length for one model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from whyserve.v1 import audit_pb2, dataset_pb2, phrases_pb2
from whyserve_explainers.batching import Rows
from whyserve_explainers.findings.texts.near_duplicates import group_near_duplicates, mark_duplicates
from whyserve_explainers.local.explanation import Tokens
from whyserve_server.classifier.runner import ModelRunner
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.modality.base import Modality, ReportProgress
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.text.context import Options, TextContext
from whyserve_server.text.editing import EditableText
from whyserve_server.text.model import TextModel
from whyserve_server.text.runner import INPUT_ERROR_REASONS, TextRunner

MAX_PASSAGE_CHARS = 300

_ATTRIBUTION_PASSES = 60  # For attribution by deletion. Enough for a sentence, and coarse for a long text.


@dataclass(frozen=True)
class TextBatchBuilder:
    """Adapts a `TextRunner` to `BatchBuilder`."""

    text_runner: TextRunner
    fixed_batch_size: int | None
    takes_files = False
    allows_missing_predictions = True

    def plan_batches(
        self, examples: Rows, row_indices: np.ndarray, max_size: int | None = None
    ) -> Iterator[np.ndarray]:
        for group in self.text_runner.iter_batches(examples[row_indices].tolist()):
            size = self.fixed_batch_size or max_size or len(group)
            yield from np.array_split(group, math.ceil(len(group) / size))

    def build_inputs(self, texts: np.ndarray) -> dict[str, np.ndarray]:
        return self.text_runner.preprocessor.create_inputs(texts.tolist())

    def build_file_inputs(self, texts: np.ndarray) -> None:
        return None

    def is_input_error(self, error: UnusableModel) -> bool:
        """Without fixed padding, a batch fails if its texts are shorter than a convolution kernel."""
        return self.text_runner.pads_to_batch and error.reason in INPUT_ERROR_REASONS


class TextModality(Modality):
    noun = "texts"
    label_mismatch_causes = "the wrong column of labels, or texts for another model"

    model: TextModel
    rows: np.ndarray

    def __init__(
        self, model: TextModel, dataset: StoredDataset, image_settings: dataset_pb2.ImageSettings
    ) -> None:
        if not dataset.info.holds_texts:
            raise UnusableModel("NOT_AN_IMAGE_MODEL", f"`{model.name}`: {model.input_description}")
        if model.runner.preprocessor.needs_pair:
            raise InvalidInput(
                "BAD_DATA", f"`{model.name}` takes pairs of texts, which a data set cannot hold."
            )
        if model.signature.unfed:
            raise model.create_missing_inputs_error(model.signature)
        if fields := image_settings.ListFields():
            raise InvalidInput(
                "BAD_OPTION", f"`{fields[0][0].name}` is for images, and `{model.name}` takes text."
            )
        self.model, self.dataset = model, dataset
        self.runner = ModelRunner(model, TextBatchBuilder(model.runner, model.signature.fixed_batch_size))

    @property
    def rows_key(self) -> str:
        return self.noun

    def read_rows(self, progress: ReportProgress) -> np.ndarray:
        return np.array(self.dataset.read_texts(), object)

    def select_dissimilar_batches(self, row_indices: np.ndarray) -> list[np.ndarray]:
        by_length = sorted(row_indices.tolist(), key=lambda index: len(self.rows[index]))
        return [np.repeat(by_length[len(by_length) // 2], 2), np.repeat(by_length[-1], 3)]

    def find_duplicates(
        self, labels: np.ndarray | None, progress: ReportProgress
    ) -> tuple[np.ndarray, np.ndarray]:
        """Near-duplicates count, as do texts that the model's tokenizer encodes to the same ids."""
        texts, tokenizer = self.rows.tolist(), self.model.runner.tokenizer
        labels = np.full(len(texts), -1) if labels is None else labels
        digests = (
            (blake3(tokenizer.encode(text).tobytes()).digest(12) for text in texts) if tokenizer else None
        )
        first_rows = group_near_duplicates(texts, labels, digests)
        return first_rows, mark_duplicates(first_rows, labels)

    def compute_attributions(self, text: str, target: int) -> tuple[Tokens | EditableText, np.ndarray]:
        """Return the words and their attributions [words] to class `target`, as ExplainText computes them."""
        model, options = self.model, Options(target, sets=False, budget=_ATTRIBUTION_PASSES)
        context = TextContext(model.runner, text, options, self.runner.predict, None)
        method = model.get_default_method()
        method.validate_input(context)
        probabilities, explain = method.predict(context)
        decision = model.scoring.get_decision(probabilities).decision
        return context.words, np.nan_to_num(explain(decision, target, False).word_relevance)

    def render_rows(self, row_indices: Iterable[int]) -> list[audit_pb2.Picture]:
        return [self.render_row(index) for index in row_indices]

    def render_row(
        self, row_index: int, spans: Sequence[Sequence[int]] = (), weights: Sequence[float] = ()
    ) -> audit_pb2.Picture:
        """Return the row's excerpt, highlighted as by `build_passage`."""
        passage = build_passage(self.rows[row_index], spans, weights)
        return audit_pb2.Picture(row=int(row_index), name=f"#{row_index}", passage=passage)


def build_passage(
    text: str, spans: Sequence[Sequence[int]] = (), weights: Sequence[float] = ()
) -> phrases_pb2.Passage:
    """Return an excerpt around the highest-weighted of the (start, end) `spans`. `weights` default to 1."""
    weights = weights or [1.0] * len(spans)
    centre = spans[int(np.argmax(weights))][0] if len(spans) else 0
    start = max(min(centre - MAX_PASSAGE_CHARS // 3, len(text) - MAX_PASSAGE_CHARS), 0)
    prefix, end = "…" * (start > 0), start + MAX_PASSAGE_CHARS
    shift = len(prefix) - start
    return phrases_pb2.Passage(
        text=prefix + text[start:end] + "…" * (end < len(text)),
        highlights=[
            phrases_pb2.Highlight(start=first + shift, end=last + shift, weight=weight)
            for (first, last), weight in zip(spans, weights, strict=True)
            if start <= first < last <= end
        ],
    )
