"""The interface between a model and the rows of a stored data set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from whyserve.v1 import audit_pb2, dataset_pb2
from whyserve_explainers.batching import Rows
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.runner import BatchBuilder, ModelRunner
from whyserve_server.store.datasets import StoredDataset

type ReportProgress = Callable[[str, int, int], None]
"""Takes the stage, the number of rows done and their total."""


class Modality(ABC):
    """Opens, preprocesses, deduplicates, perturbs and renders a data set's rows for one model.

    The constructor reads only the manifest, and raises if the data does not match the model. A job gets an
    opened instance from `jobs.batches.open_modality`.
    """

    noun: ClassVar[str]
    """What messages call the rows, in the plural."""
    label_mismatch_causes: ClassVar[str]
    """The likely causes of labels that do not match the predictions."""

    model: Classifier
    dataset: StoredDataset
    runner: ModelRunner[Any, Any]
    rows: Rows
    """The examples that `runner` takes. Set by opening."""

    @property
    @abstractmethod
    def rows_key(self) -> str:
        """Equal for two modalities of one data set if they can share `rows`."""

    @property
    def fixed_batch_size(self) -> int | None:
        return self.runner.preprocessor.fixed_batch_size

    @property
    def image_handling(self) -> dataset_pb2.ImageHandling | None:
        """The preprocessing that was applied to image files."""
        return None

    @abstractmethod
    def read_rows(self, progress: ReportProgress) -> Rows:
        """Decode the data set, for `rows`."""

    def plan_batches(self, row_indices: np.ndarray, max_size: int | None = None) -> Iterator[np.ndarray]:
        """Yield positions in `row_indices` that can share a batch. `max_size` gives near-equal sizes."""
        return self.runner.preprocessor.plan_batches(self.rows, row_indices, max_size)

    def pad_batch(self, row_indices: np.ndarray) -> np.ndarray:
        """Repeat `row_indices` to fill the model's fixed batch size, if it has one."""
        return np.resize(row_indices, self.fixed_batch_size or len(row_indices))

    def select_dissimilar_batches(self, row_indices: np.ndarray) -> list[np.ndarray]:
        """Return two batches of these rows whose inputs differ in every variable dimension."""
        return [row_indices[:2], row_indices[:3]]

    @abstractmethod
    def find_duplicates(
        self, labels: np.ndarray | None, progress: ReportProgress
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row of each row's duplicate group, and the mask of rows that repeat another."""

    def generate_alternatives(self) -> Iterator[tuple[str, BatchBuilder]]:
        """Yield (description, preprocessor) for other common preprocessing settings, most likely first."""
        return iter(())

    def arrange_cells(self, layer: FeatureLayer, cells: np.ndarray) -> np.ndarray:
        """Convert [rows, cells, units] to [rows, height, width, units], or to one column with no geometry."""
        return cells[:, :, None]

    @abstractmethod
    def render_rows(self, row_indices: Iterable[int]) -> list[audit_pb2.Picture]:
        """Return a thumbnail or a text excerpt of each row."""
