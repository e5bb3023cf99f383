"""Names sets of images with a naming model and a vocabulary. Audits and other jobs start here."""

from itertools import batched

import numpy as np

from whyserve_explainers.batching import Progress, Rows, ignore_progress, read_rows
from whyserve_explainers.findings.context.descriptors import ToUnitRange
from whyserve_explainers.findings.names import selection
from whyserve_explainers.findings.names.vocabulary import Vocabulary
from whyserve_server.image.naming.model import BATCH_SIZE, NamingModel

MAX_IMAGES_PER_SET = 48
_STAGE = "Naming"


class ImageNamer:
    def __init__(
        self, model: NamingModel, vocabulary: Vocabulary, progress: Progress = ignore_progress
    ) -> None:
        self.model, self.vocabulary, self._progress = model, vocabulary, progress
        self._term_embeddings = model.embed_terms(
            vocabulary.terms, lambda fraction: progress("Embedding the vocabulary", fraction)
        )
        self.image_count = 0
        """The number of images that were scored."""

    def score_images(self, images: Rows, rows: np.ndarray, to_unit_range: ToUnitRange) -> np.ndarray:
        """Return the similarities [rows, terms] of `rows` of `images` [images, height, width, channels]."""
        logits = np.empty((len(rows), len(self.vocabulary.terms)), np.float32)
        for batch in map(list, batched(range(len(rows)), BATCH_SIZE, strict=False)):
            self._progress(_STAGE, batch[0] / len(rows))
            embeddings = self.model.embed_images(to_unit_range(read_rows(images, rows[batch])))
            logits[batch] = self.model.compute_logits(embeddings, self._term_embeddings)
        self.image_count += len(rows)
        return selection.centre_similarities(logits)

    def name_difference(
        self, first: Rows, second: Rows, to_unit_range: ToUnitRange, random: np.random.Generator
    ) -> tuple[str, str]:
        """Name what `first` has and `second` lacks, and the reverse. An unconfirmed name is empty.

        At most `MAX_IMAGES_PER_SET` images of each set are embedded. A set must not repeat an image.
        """
        inside, outside = (
            self.score_images(
                images, np.sort(random.permutation(images.shape[0])[:MAX_IMAGES_PER_SET]), to_unit_range
            )
            for images in (first, second)
        )
        return (
            self.vocabulary.format_name(selection.name_difference(inside, outside, random)),
            self.vocabulary.format_name(selection.name_difference(outside, inside, random)),
        )
