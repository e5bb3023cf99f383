"""Runs a naming model. Each tower is loaded on first use."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image
from tokenizers import Tokenizer

from whyserve_server.image.naming.manifest import (
    IMAGE_TOWER,
    TERMS_FILE,
    TEXT_TOWER,
    TOKENIZER_FILE,
    Manifest,
    create_unreadable_error,
)

BATCH_SIZE = 8  # Larger batches are no faster on a CPU.
_MAX_CACHED_IMAGES = 4096  # 12 MB. The versions of a comparison, and successive jobs, share embeddings.


class NamingModel:
    """Embeddings have unit length. An instance is not thread-safe."""

    def __init__(self, version_directory: Path, manifest: Manifest) -> None:
        self._directory, self.manifest = version_directory, manifest
        self._towers: dict[str, Any] = {}
        self._image_embeddings: OrderedDict[bytes, np.ndarray] = OrderedDict()

    def embed_images(self, images: np.ndarray) -> np.ndarray:
        """Return [images, dimensions] for RGB or grey [images, height, width, channels] from 0 to 1."""
        cache, embeddings = self._image_embeddings, []
        for batch in batched(map(self._resize_image, images), BATCH_SIZE, strict=False):
            keys = [hashlib.sha256(levels.tobytes()).digest() for levels in batch]
            if missing := {key: levels for key, levels in zip(keys, batch, strict=True) if key not in cache}:
                inputs = np.stack(list(missing.values())) / np.float32(255)
                cache.update(zip(missing, self.run_tower(IMAGE_TOWER, inputs), strict=True))
            embeddings += [cache[key] for key in keys]
            while len(cache) > _MAX_CACHED_IMAGES:
                cache.popitem(last=False)
        return np.stack(embeddings)

    def embed_terms(
        self, terms: Sequence[str], report_progress: Callable[[float], None] = lambda fraction: None
    ) -> np.ndarray:
        """Return [terms, dimensions]. The text tower runs only for terms that the setup did not store."""
        known = self._term_embeddings
        missing = [term for term in terms if term not in known]
        computed: dict[str, np.ndarray] = {}
        for batch in batched(missing, BATCH_SIZE, strict=False):
            report_progress(len(computed) / len(missing))
            computed.update(zip(batch, self.run_tower(TEXT_TOWER, self.tokenize_terms(batch)), strict=True))
        return np.stack([known[term] if term in known else computed[term] for term in terms])

    def compute_logits(self, image_embeddings: np.ndarray, term_embeddings: np.ndarray) -> np.ndarray:
        """Return the similarities [images, terms], in the model's logits without its constant bias."""
        return self.manifest.logit_scale * image_embeddings @ term_embeddings.T

    def tokenize_terms(self, terms: Sequence[str]) -> np.ndarray:
        return np.array([encoding.ids for encoding in self._tokenizer.encode_batch(list(terms))], np.int64)

    def run_tower(self, name: str, inputs: np.ndarray) -> np.ndarray:
        with self._convert_read_errors():
            if name not in self._towers:
                self._towers[name] = tf.saved_model.load(str(self._directory / name))
        embeddings = self._towers[name].signatures["serving_default"](inputs=inputs)["embeddings"].numpy()
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        with self._convert_read_errors():
            return Tokenizer.from_file(str(self._directory / TOKENIZER_FILE))

    @cached_property
    def _term_embeddings(self) -> dict[str, np.ndarray]:
        with self._convert_read_errors(), np.load(self._directory / TERMS_FILE) as file:
            return dict(zip(file["terms"].tolist(), file["embeddings"], strict=True))

    def _resize_image(self, image: np.ndarray) -> np.ndarray:
        channels = [0, 1, 2] if image.shape[2] >= 3 else [0, 0, 0]
        levels = (image[..., channels].clip(0, 1) * 255).round().astype(np.uint8)
        size = self.manifest.image_width, self.manifest.image_height
        return np.asarray(Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC))

    @contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # `tokenizers` raises a plain Exception.
            raise create_unreadable_error(self._directory, error) from error


@lru_cache(maxsize=1)
def load_naming_model(version_directory: Path, manifest: Manifest) -> NamingModel:
    """Return the instance that the jobs of this process share."""
    return NamingModel(version_directory, manifest)
