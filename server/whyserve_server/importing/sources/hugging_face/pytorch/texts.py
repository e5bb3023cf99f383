"""A transformers text classifier with its tokenizer."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from whyserve_server.errors import UnusableModel
from whyserve_server.importing.sources.hugging_face.pytorch.export import Pipeline
from whyserve_server.importing.sources.hugging_face.pytorch.loading import LOAD_OPTIONS, load_classifier

_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
_EXAMPLE_TEXTS = (
    "good",
    "a good film",
    "What a good film it is, and how well the people in it play their parts",
)


@dataclass
class TextPipeline(Pipeline):
    """A batch longer than `max_run_length` is tokenized, but not run."""

    tokenizer: Any
    max_length: int
    max_run_length: int

    def select_rows(self, rows: Sequence[Any]) -> list[Any]:
        """Drop pairs if no token separates them, and texts that have no tokens."""
        count_special_tokens = self.tokenizer.num_special_tokens_to_add
        has_separator = count_special_tokens(pair=True) > count_special_tokens()
        return [
            row for row in rows if (self.tokenizer(row).input_ids if isinstance(row, str) else has_separator)
        ]

    def preprocess(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        columns = [list(rows)] if isinstance(rows[0], str) else map(list, zip(*rows, strict=True))
        encoding = self.tokenizer(
            *columns, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        parameters = inspect.signature(self.model.forward).parameters
        return {name: encoding[name] for name in _INPUT_NAMES if name in encoding and name in parameters}

    def compute_references(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        """The probabilities are those of each text alone, without padding."""
        inputs = self.preprocess(rows)
        if inputs["input_ids"].shape[1] > self.max_run_length:
            return inputs
        logits = self.compute_logits(inputs)
        unpadded_logits = self.compute_unpadded_logits(rows) if len(rows) > 1 else logits
        return inputs | {"logits": logits, "probabilities": self.to_probabilities(unpadded_logits)}

    def compute_unpadded_logits(self, rows: Sequence[Any]) -> torch.Tensor:
        return torch.cat([self.compute_logits(self.preprocess([row])) for row in rows])

    def create_example(self) -> tuple[dict[str, torch.Tensor], tuple[int, ...]]:
        return self.preprocess(_EXAMPLE_TEXTS), (0, 1)

    def export_preprocessing(self, output_directory: Path) -> dict[str, Any]:
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        settings = {
            key: getattr(self.tokenizer, key) for key in ("pad_token", "padding_side", "truncation_side")
        }
        return {
            "tokenizer": backend.to_str(),
            "tokenizer_config": settings | {"model_max_length": self.max_length},
        }


def load_text_pipeline(directory: Path, max_length: int, max_run_length: int) -> TextPipeline:
    model, classes, is_multi_label, notes = load_classifier(directory)
    for name, module in model.named_modules():
        # RoBERTa and its descendants number their positions from after the padding id.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            max_length = min(max_length, len(module.weight) - module.padding_idx - 1)
    pipeline = TextPipeline(
        model, classes, is_multi_label, notes, _load_tokenizer(directory), max_length, max_run_length
    )
    _configure_padding(pipeline)
    return pipeline


def _load_tokenizer(directory: Path) -> Any:
    missing_error = UnusableModel(
        "UNSUPPORTED_SOURCE",
        "The checkpoint has no tokenizer files. Add those used in training, with "
        "`tokenizer.save_pretrained(DIRECTORY)`.",
    )
    if not any(any(directory.glob(pattern)) for pattern in ("tokenizer.json", "vocab*", "*.model")):
        raise missing_error
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **LOAD_OPTIONS)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers creates an empty one.
        raise missing_error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"{type(tokenizer).__name__} is written in Python, and has no tokenizer.json for the server.",
        )
    return tokenizer


def _configure_padding(pipeline: TextPipeline) -> None:
    """Select a padding token and side that leave predictions unchanged, the tokenizer's own if they do.

    Decoders often have no padding token, or pad on a side that shifts their positions.
    """
    tokenizer, config = pipeline.tokenizer, pipeline.model.config
    configured_id = getattr(config, "pad_token_id", None)
    candidate_ids = (tokenizer.pad_token_id, configured_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    pad_ids = [
        token_id for token_id in candidate_ids if token_id is not None and 0 <= token_id < len(tokenizer)
    ]
    for pad_id, side in product(
        dict.fromkeys(pad_ids), dict.fromkeys((tokenizer.padding_side, "right", "left"))
    ):
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.convert_ids_to_tokens(pad_id), side
        config.pad_token_id = pad_id if configured_id is None else configured_id
        expected = pipeline.compute_unpadded_logits(_EXAMPLE_TEXTS)
        padded = pipeline.compute_logits(pipeline.preprocess(_EXAMPLE_TEXTS))
        if (padded - expected).abs().max() <= 1e-4 * expected.abs().max():
            return
    raise UnusableModel(
        "UNSUPPORTED_SOURCE",
        f"The predictions of {type(pipeline.model).__name__} change when a text is padded, so they would "
        "depend on the other texts of a batch. Export it to ONNX with a fixed length, and import that file."
        if pad_ids
        else "The tokenizer has no padding, end or unknown token to pad with. Set its `pad_token`.",
    )
