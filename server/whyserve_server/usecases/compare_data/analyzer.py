"""What a comparison needs to know about texts or images, besides `Modality`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from whyserve.v1 import audit_pb2, drift_pb2
from whyserve_explainers.drift.attributes import Attribute, AttributeFamily, Locate, Property
from whyserve_explainers.drift.changes import EXAMPLE_COUNT, Change
from whyserve_explainers.drift.evidence import Decision, Evidence
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.base import Modality
from whyserve_server.usecases.compare_data.samples import Pool


class Analyzer[M: Modality](ABC):
    """Rows are pooled row indices. Properties, concepts and families must not depend on `pool.is_current`."""

    properties: list[Property]

    def __init__(self, job: JobContext, pool: Pool[M], random: np.random.Generator) -> None:
        self.job, self.pool, self.random = job, pool, random

    def find_concepts(self, components: np.ndarray) -> Iterable[Attribute]:
        """`components` [rows, dimensions] embeds the model's activations."""
        return ()

    def build_families(self) -> list[AttributeFamily]:
        """Return the attributes that are too numerous to share a family with the properties."""
        return []

    @abstractmethod
    def explain_decisions(self) -> list[Decision]:
        """Return the attributions of a sample of both data sets, or nothing if the model has none."""

    @abstractmethod
    def render_evidence(self, evidence: Evidence) -> drift_pb2.DecisionEvidence:
        """Return its `name` and `examples`."""

    def describe_changes(self, changes: Sequence[Change]) -> dict[int, str]:
        """Return descriptions by index into `changes`."""
        return {}

    def render_examples(self, rows: Sequence[int], locate: Locate | None = None) -> list[audit_pb2.Picture]:
        located = map(self.pool.locate_row, rows[:EXAMPLE_COUNT])
        return [modality.render_rows([row])[0] for modality, row in located]
