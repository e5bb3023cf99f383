"""Stored images, as pixels at one model's input size."""

from collections.abc import Iterable, Iterator

import numpy as np

from whyserve.v1 import audit_pb2, dataset_pb2
from whyserve_explainers.findings.duplicates import group_duplicate_images
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.runner import BatchBuilder, ModelRunner, Outputs
from whyserve_server.image.concept_maps import compute_concept_maps
from whyserve_server.image.geometry import Geometry
from whyserve_server.image.methods.gradient import GradientTimesActivation
from whyserve_server.image.model import ImageModel
from whyserve_server.image.pixel_file import PixelFile
from whyserve_server.image.thumbnails import encode_thumbnails
from whyserve_server.modality.base import Modality, ReportProgress
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset

_THUMBNAIL_SIZE = 128  # About the size at which a report displays them.
_CROP_FRACTION = 0.5  # Of the shorter side: about the effective receptive field of a backbone's cell.


class ImageModality(Modality):
    noun = "images"
    label_mismatch_causes = (
        "labels in another order than the images or the classes, images for another model, or a wrong "
        "pixel range, `mean`, `std` or `channels`"
    )

    model: ImageModel
    rows: PixelFile

    def __init__(
        self,
        model: ImageModel,
        dataset: StoredDataset,
        image_settings: dataset_pb2.ImageSettings,
        settings: Settings,
    ) -> None:
        self.model, self.dataset = model, dataset
        self.preprocessor = model.create_preprocessor(dataset, image_settings, settings)
        self.runner = ModelRunner(model, self.preprocessor)

    @property
    def rows_key(self) -> str:
        preprocessor = self.preprocessor
        reader = self.model.fingerprint if preprocessor.decoder else preprocessor.file_reader
        return repr((preprocessor.shape, preprocessor.channels_first, reader))

    @property
    def image_handling(self) -> dataset_pb2.ImageHandling:
        return self.rows.handling

    def read_rows(self, progress: ReportProgress) -> PixelFile:
        return PixelFile(self.dataset, self.preprocessor.shape, self.preprocessor.to_pixels, progress)

    def find_duplicates(
        self, labels: np.ndarray | None, progress: ReportProgress
    ) -> tuple[np.ndarray, np.ndarray]:
        row_count = len(self.dataset)
        first_rows = group_duplicate_images(
            self.rows, self.dataset.labels, lambda done: progress("Finding duplicates", done, row_count)
        )
        return first_rows, first_rows != np.arange(row_count)

    def generate_alternatives(self) -> Iterator[tuple[str, BatchBuilder]]:
        return self.preprocessor.generate_alternatives()

    def get_geometry(self, layer: FeatureLayer) -> Geometry | None:
        return self.model.get_geometry(layer, self.preprocessor)

    def arrange_cells(self, layer: FeatureLayer, cells: np.ndarray) -> np.ndarray:
        geometry = self.get_geometry(layer)
        return cells[:, geometry.cell_indices] if geometry else super().arrange_cells(layer, cells)

    def compute_concept_maps(
        self, layer: FeatureLayer, pixels: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return [rows, concepts, height, width] for `weights` [concepts, units], or raise UnusableModel."""
        return compute_concept_maps(self.runner, layer, pixels, weights)

    def compute_heat_maps(self, pixels: np.ndarray, target_class: int) -> np.ndarray:
        """Return [rows, height, width], or raise UnusableModel. Occlusion would slow an audit too much."""
        method = GradientTimesActivation(self.runner)
        return method.explain(pixels, target_class, Outputs(probabilities=False))[0]

    def crop_rows(self, row_indices: np.ndarray, centres: np.ndarray | None) -> np.ndarray:
        """Return a square around each of `centres` [rows, 2], from 0 to 1, or without them whole images."""
        pixels = self.rows[row_indices]
        if centres is None:
            return pixels
        size = np.array(pixels.shape[1:3])
        side = max(round(size.min() * _CROP_FRACTION), 1)
        corners = (centres * size - side / 2).round().clip(0, size - side).astype(int)
        return np.stack(
            [image[y : y + side, x : x + side] for image, (y, x) in zip(pixels, corners, strict=True)]
        )

    def render_rows(
        self, row_indices: Iterable[int], centres: np.ndarray | None = None
    ) -> list[audit_pb2.Picture]:
        """`centres` is as in `crop_rows`."""
        indices = np.fromiter(row_indices, np.intp)
        thumbnails = self.render_pixels(self.crop_rows(indices, centres))
        for thumbnail, index in zip(thumbnails, indices.tolist(), strict=True):
            thumbnail.row, thumbnail.name = index, self.dataset.get_image_name(index)
        return thumbnails

    def render_pixels(self, pixels: np.ndarray) -> list[audit_pb2.Picture]:
        """Return a thumbnail for each row of [rows, height, width, channels]."""
        return encode_thumbnails(self.preprocessor, pixels, _THUMBNAIL_SIZE)
