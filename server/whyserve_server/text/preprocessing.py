"""Converts texts to the input tensors of a model's signature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from whyserve_server.classifier.config import Role, TextConfig
from whyserve_server.graph.signature import Signature
from whyserve_server.text.tokenizers.base import PaddingConfig, SubwordTokenizer, Tokenizer

TextInput = str | tuple[str, str]
"""The input of one prediction: a text, or a pair of texts."""

PROBE_TEXTS = (
    "What a good film, and how well the people in it play their parts",
    "It was NOT worth the time: don't go<br />again (so so?!? so so?!?) 10/10",
    "ÉCLAIR Привет 👍🏽 İstanbul no\u00a0break\ttab\nline\r\x0b\x0c\x1f\x85 the pad [UNK] of  a 播放 .\0 the",
)
# Probes that are likely to change the output of a sentiment, spam or topic classifier.
POLARIZED_TEXTS = (
    "bad awful boring terrible worst waste",
    "good great superb lovely best wonderful",
    "free prize winner call now to claim cash",
    "Who won the game in the city last year and how much did it cost?",
)


@dataclass(frozen=True)
class TextPreprocessor:
    """`roles` maps input aliases to roles. `tokenizers` has one per id sequence, and none for string inputs.

    With `dynamic_padding`, ids are padded only to the longest text of the batch.
    """

    signature: Signature
    roles: Mapping[str, Role]
    config: TextConfig
    tokenizers: tuple[Tokenizer, ...] = ()
    dynamic_padding: bool = False

    @property
    def needs_pair(self) -> bool:
        return any(role.startswith("pair") for role in self.roles.values())

    @property
    def pair_tokenizer(self) -> SubwordTokenizer | None:
        """The tokenizer, if it can encode two texts as one sequence."""
        tokenizer = self.tokenizers[0] if len(self.tokenizers) == 1 else None
        return tokenizer if isinstance(tokenizer, SubwordTokenizer) and tokenizer.supports_pairs else None

    def create_inputs(self, items: Sequence[TextInput]) -> dict[str, np.ndarray]:
        """Return the signature's inputs by alias, each with one row per item.

        If the model requires a pair, a single text is used for both sides, which suffices for probes.
        """
        if self.needs_pair:
            columns = list(
                zip(*((item, item) if isinstance(item, str) else item for item in items), strict=True)
            )
        else:
            columns = [tuple(items)]
        values: dict[str, np.ndarray] = {}
        for side, column in enumerate(columns):
            if self.tokenizers:
                sequences = self._encode_sequences(self.tokenizers[side], column)
                values |= {"pair_" * side + role: value for role, value in sequences.items()}
            else:
                values["pair" if side else "text"] = np.array(
                    [self._encode_string(text) for text in column], object
                )
        inputs = {}
        for alias, spec in self.signature.inputs.items():
            value = values[self.roles[alias]].astype(spec.dtype, copy=False)
            inputs[alias] = value[:, None] if value.ndim < len(spec.shape or ()) else value
        return self.signature.fill_inputs(inputs)

    def pad_inputs(
        self, inputs: Mapping[str, np.ndarray], length: int | None = None
    ) -> dict[str, np.ndarray]:
        """Extend dynamically padded `inputs` to `length` (default: the model's), for concatenation."""
        padded = dict(inputs)
        for alias, role in self.roles.items() if self.dynamic_padding else ():
            padding = self.tokenizers[role.startswith("pair")].padding
            extra = (length or padding.length or 0) - inputs[alias].shape[1]
            pad_value = padding.pad_id if role.endswith("ids") else int(role == "padding")
            widths = (0, 0), (extra, 0) if padding.pads_start else (0, extra)
            padded[alias] = np.pad(inputs[alias], widths, constant_values=pad_value)
        return padded

    def _encode_sequences(self, tokenizer: Tokenizer, items: Sequence[TextInput]) -> dict[str, np.ndarray]:
        """Return an array [items, length] for each role."""
        pair_tokenizer, rows, segments = self.pair_tokenizer, [], []
        for item in items:
            if isinstance(item, str):
                ids = tokenizer.encode(item)
                segment = np.zeros_like(ids)
            else:
                assert pair_tokenizer
                ids, segment = pair_tokenizer.encode_pair(*item)
            rows.append(ids)
            segments.append(segment)
        mask = _create_attention_mask([len(ids) for ids in rows], tokenizer.padding, self.dynamic_padding)
        values = {"ids": np.full(mask.shape, tokenizer.padding.pad_id, np.int32), "mask": mask}
        values["ids"][mask] = np.concatenate(rows)
        if len(self.roles) > 1:
            values["segments"] = np.zeros_like(values["ids"])
            values["segments"][mask] = np.concatenate(segments)
            values["padding"], values["positions"] = ~mask, np.maximum(mask.cumsum(axis=1) - 1, 0)
        return values

    def _encode_string(self, text: TextInput) -> bytes:
        assert isinstance(text, str)
        if self.config.example_feature is None:
            return text.encode()
        example = tf.train.Example()
        example.features.feature[self.config.example_feature].bytes_list.value.append(text.encode())
        return example.SerializeToString()


def _create_attention_mask(counts: list[int], padding: PaddingConfig, dynamic_padding: bool) -> np.ndarray:
    length = max(*counts, 1) if dynamic_padding or not padding.length else padding.length
    mask = np.arange(length) < np.array(counts)[:, None]
    return mask[:, ::-1] if padding.pads_start else mask
