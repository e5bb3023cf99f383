"""Batched inference for text models, with the same results as for one text per call."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.local.explanation import Tokens
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.classifier.validation import create_batch_dependence_error
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, get_weight_shape
from whyserve_server.text.graph_tokenizer import extract_tokenizer, measure_tokenizer
from whyserve_server.text.preprocessing import PROBE_TEXTS, TextInput, TextPreprocessor
from whyserve_server.text.tokenizers.base import Tokenizer
from whyserve_server.text.tokenizers.measured import MeasuredTokenizer, measure_pair_capacities
from whyserve_server.text.truncation import TruncationProbe, WordLimit

log = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 512
# Tokens times the maximum layer width. Limits a call to tens of megabytes, and about 1 s on a Transformer.
_MAX_BATCH_VALUES = 1 << 22
_ASSUMED_WIDTH = 512
INPUT_ERROR_REASONS = ("MODEL_FAILED", "TF_SERVING_REFUSED")
_MIN_CHARACTERS_PER_TOKEN, _MEAN_CHARACTERS_PER_TOKEN = 2, 4.5
# A call to DistilBERT costs as much as 30 more tokens do, at a width of 3,072.
_CALL_OVERHEAD_VALUES = 100_000
_TIMED_ROWS = 8


@dataclass
class TextRunner:
    """`tokenizers` has one entry per text input, or none if the model's tokenizer is unknown.

    `width` is the maximum layer width, which determines the batch size.
    `pads_to_batch` means that a prediction depends on the longest text in its batch.
    `skips_padding` means that padding is nearly free, so short and long texts can share a batch.
    `seconds_per_text` is the latest measured batched latency, used to fit work to a deadline.
    `word_limit` is set only if there are no `tokenizers`.
    """

    preprocessor: TextPreprocessor
    scoring: Scoring
    tokenizers: tuple[Tokenizer, ...]
    width: int
    extraction_error: str = ""
    pads_to_batch: bool = False
    supports_blank_text: bool = True
    skips_padding: bool = False
    seconds_per_text: float = 0.0
    word_limit: WordLimit | None = None
    max_batch_size: int = _MAX_BATCH_SIZE

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.tokenizers[0] if self.tokenizers else None

    def predict_probabilities(self, texts: Sequence[TextInput], predict: PredictFunction) -> np.ndarray:
        """Return probabilities [texts, classes], in as few `predict` calls as batch independence allows.

        A row is NaN if the model returns no prediction, as some do for a text with too few words.
        """
        result = np.full((len(texts), len(self.scoring.classes)), np.nan, np.float32)
        batches = [[0]] if len(texts) == 1 else list(self.iter_batches(texts))
        for rows in batches:
            try:
                raw = predict(self.preprocessor.create_inputs([texts[row] for row in rows]))
            except UnusableModel as error:
                if error.reason in INPUT_ERROR_REASONS and self.pads_to_batch:
                    continue
                raise
            raw = np.reshape(raw, (-1, self.scoring.output_count))
            if len(raw) == len(rows):
                is_finite = np.isfinite(raw).all(axis=1)
                if is_finite.any():
                    result[np.array(rows)[is_finite]] = self.scoring.to_probabilities(raw[is_finite])
            elif len(rows) > 1:  # A sparse lookup omits the rows that contain no word.
                batches += [[row] for row in rows]
        return result

    def iter_batches(self, items: Sequence[TextInput]) -> Iterator[list[int]]:
        """Yield batches of indices into `items`, by descending length to minimize padding."""
        sizes = [len(item) if isinstance(item, str) else sum(map(len, item)) for item in items]
        groups = defaultdict(list)
        for index in sorted(range(len(items)), key=lambda index: -sizes[index]):
            groups[self._get_batch_key(items[index])].append(index)
        limit = self.tokenizer.padding.length if self.tokenizer else None
        for rows in groups.values():
            start = 0
            while start < len(rows):
                max_tokens = sizes[rows[start]] // _MIN_CHARACTERS_PER_TOKEN + 1
                tokens = (
                    min(max_tokens, limit or max_tokens)
                    if self.preprocessor.dynamic_padding
                    else limit or max_tokens
                )
                # Attention stores a value per token pair, which dominates memory in a narrow model.
                max_rows = _MAX_BATCH_VALUES // (tokens * max(self.width, min(tokens, _ASSUMED_WIDTH)))
                count = self.preprocessor.signature.fixed_batch_size or min(
                    max(max_rows, 1), self.max_batch_size
                )
                if self.preprocessor.dynamic_padding and tokens != limit and not self.skips_padding:
                    count = self._choose_batch_size([sizes[row] for row in rows[start : start + count]])
                yield rows[start : start + count]
                start += count

    def _choose_batch_size(self, sizes: list[int]) -> int:
        """Return how many of the descending `sizes` to batch before padding costs more than another call."""
        savings = (sizes[0] - np.array(sizes)) * np.arange(len(sizes), 0, -1) / _MEAN_CHARACTERS_PER_TOKEN
        return int(savings.argmax()) if savings.max() * self.width > _CALL_OVERHEAD_VALUES else len(sizes)

    def _get_batch_key(self, item: TextInput) -> object:
        """Return a key that is equal for texts that can share a batch."""
        texts = (item,) if isinstance(item, str) else item
        if not (self.supports_blank_text or all(any(map(str.isalnum, text)) for text in texts)):
            return item
        if not self.pads_to_batch:
            return None
        if not self.tokenizers:
            return item
        return tuple(
            len(tokenizer.encode(text)) for tokenizer, text in zip(self.tokenizers, texts, strict=False)
        )

    def tokenize_input(self, item: TextInput) -> list[Tokens] | None:
        """Return the tokens of each text in `item`, or None if the model's tokenizer is unknown."""
        if isinstance(item, str):
            return [self.tokenizers[0].tokenize(item)] if self.tokenizers else None
        if pair_tokenizer := self.preprocessor.pair_tokenizer:
            return list(
                map(
                    pair_tokenizer.tokenize, item, pair_tokenizer.compute_pair_capacities(*item), strict=False
                )
            )
        measured = [tokenizer for tokenizer in self.tokenizers if isinstance(tokenizer, MeasuredTokenizer)]
        if measured:
            capacities = measure_pair_capacities(measured, item)
            return list(map(Tokenizer.tokenize, measured, item, capacities, strict=True))
        return [
            tokenizer.tokenize(text) for tokenizer, text in zip(self.tokenizers, item, strict=False)
        ] or None


def create_runner(
    preprocessor: TextPreprocessor, scoring: Scoring, predict: PredictFunction, graph: InlinedGraph | None
) -> TextRunner:
    runner = TextRunner(
        preprocessor,
        scoring,
        preprocessor.tokenizers,
        _get_max_layer_width(graph) if graph else _ASSUMED_WIDTH,
    )
    sample = [PROBE_TEXTS[0], " ".join(PROBE_TEXTS * 3)]
    unbatched = np.concatenate([runner.predict_probabilities([text], predict) for text in sample])
    if np.isnan(unbatched).any():
        raise UnusableModel("MODEL_FAILED", "The model's output for a plain sentence is not a finite number.")
    start_time = time.monotonic()
    runner.predict_probabilities(sample[:1] * _TIMED_ROWS, predict)
    runner.seconds_per_text = (time.monotonic() - start_time) / _TIMED_ROWS
    batched = (
        unbatched
        if preprocessor.signature.fixed_batch_size
        else scoring.to_probabilities(predict(preprocessor.create_inputs(sample)))
    )
    runner.pads_to_batch = not np.allclose(
        unbatched, batched, rtol=scoring.precision.rerun_tolerance, atol=3e-7
    )
    if graph and not preprocessor.tokenizers:
        runner.supports_blank_text = not any(op.type.startswith("SparseSegment") for op in graph.ops)
        runner.tokenizers, runner.extraction_error = _create_graph_tokenizers(graph, preprocessor)
    if runner.tokenizers and all(tokenizer.padding.length for tokenizer in runner.tokenizers):
        if not np.allclose(unbatched, batched, rtol=0, atol=scoring.precision.batch_tolerance):
            raise create_batch_dependence_error()
        runner.pads_to_batch = False
    elif graph and runner.tokenizers and any(op.type == "Conv2D" for op in graph.ops):
        # A window over padding may be the maximum for some texts, even if it was not for the sample.
        runner.pads_to_batch = True
    if not runner.tokenizers:
        runner.word_limit = _find_word_limit(runner, predict)
    return runner


def _find_word_limit(runner: TextRunner, predict: PredictFunction) -> WordLimit | None:
    config = runner.preprocessor.config
    if config.length:
        return WordLimit(config.length, config.truncating == "pre")
    probe = TruncationProbe(
        lambda texts: runner.predict_probabilities(texts, predict),
        runner.scoring.kind == "softmax",
        runner.scoring.precision,
    )
    try:
        return probe.measure_limit()
    except UnusableModel as error:
        if error.reason in INPUT_ERROR_REASONS:  # A model that fails on a long text does not truncate it.
            return None
        raise


def _create_graph_tokenizers(
    graph: InlinedGraph, preprocessor: TextPreprocessor
) -> tuple[tuple[Tokenizer, ...], str]:
    """Return the tokenizers and, if they could not be extracted from the graph, the reason."""
    try:
        if preprocessor.needs_pair:
            raise UnsupportedGraph("it takes two texts")
        return (extract_tokenizer(graph, preprocessor),), ""
    except UnsupportedGraph as error:
        extraction_error = str(error)
    except Exception as error:  # Deletion works without the tokenizer of the graph.
        log.exception("extracting the tokenizer failed")
        extraction_error = f"extracting its tokenizer failed with {type(error).__name__}"
    aliases = sorted(preprocessor.roles, key=lambda alias: preprocessor.roles[alias] == "pair")
    try:
        return tuple(measure_tokenizer(graph, preprocessor, alias) for alias in aliases), extraction_error
    except UnsupportedGraph:
        return (), extraction_error
    except Exception:
        log.exception("measuring the tokenizer failed")
        return (), extraction_error


def _get_max_layer_width(graph: InlinedGraph) -> int:
    shapes = (get_weight_shape(tensor) for tensor in graph.weights)
    return max((shape[-1] for shape in shapes if len(shape) > 1), default=_ASSUMED_WIDTH)
