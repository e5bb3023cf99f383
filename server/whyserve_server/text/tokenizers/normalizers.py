"""Text normalizers that track each character's offsets in the original text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# [characters, 2]: each character's span in the original text. None stands for the identity mapping.
Origins = np.ndarray | None


def _create_identity_origins(text: str) -> np.ndarray:
    starts = np.arange(len(text), dtype=np.int32)
    return np.stack([starts, starts + 1], axis=1)


@dataclass(frozen=True)
class Lowercase:
    ascii_only: bool

    def normalize_text(self, text: str, origins: Origins) -> tuple[str, Origins]:
        lowered = text.encode().lower().decode() if self.ascii_only else text.lower()
        if len(lowered) != len(text):  # İ becomes two code points.
            counts = [len(character.lower()) for character in text]
            origins = np.repeat(
                _create_identity_origins(text) if origins is None else origins, counts, axis=0
            )
        return lowered, origins


@dataclass(frozen=True)
class Replace:
    """`pattern` is compiled by RE2, the engine that TensorFlow uses."""

    pattern: Any
    replacement: str

    def normalize_text(self, text: str, origins: Origins) -> tuple[str, Origins]:
        matches = [match for match in self.pattern.finditer(text) if match.end() > match.start()]
        if not matches:
            return text, origins
        origins = _create_identity_origins(text) if origins is None else origins
        pieces, origin_parts, offset = [], [], 0
        for match in matches:
            start, end = match.span()
            inserted = match.expand(self.replacement) if "\\" in self.replacement else self.replacement
            pieces += [text[offset:start], inserted]
            origin_parts += [
                origins[offset:start],
                np.full((len(inserted), 2), (origins[start, 0], origins[end - 1, 1])),
            ]
            offset = end
        return "".join(pieces) + text[offset:], np.concatenate(
            [*origin_parts, origins[offset:]], dtype=np.int32
        )


Normalizer = Lowercase | Replace
