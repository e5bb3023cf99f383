"""A loaded and validated model version."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from whyserve.v1 import model_pb2
from whyserve_server.classifier.config import ModelConfig
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.output_probes import OPAQUE_OP_TYPES
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.signature import Signature

PredictFunction = Callable[[dict[str, np.ndarray]], np.ndarray]
"""Maps a signature's inputs to its raw output."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """Thread-safe. A reference to it keeps the version loaded.

    `servable` and `graph` are None for a model that only TF-Serving has.
    """

    name: str
    version: int
    fingerprint: str
    config: ModelConfig
    config_file: Path | None
    signature: Signature
    scoring: Scoring
    servable: Servable | None
    graph: InlinedGraph | None

    @property
    def spec(self) -> model_pb2.ModelSpec:
        return model_pb2.ModelSpec(name=self.name, version=self.version)

    @property
    def input_description(self) -> str:
        """A sentence on the model's input type, for the error about another type."""
        raise NotImplementedError

    if TYPE_CHECKING:  # At run time, a property would conflict with a subclass's dataclass field.

        @property
        def layers(self) -> list[FeatureLayer]:
            """The feature layers, default first. Empty if the model does not support activations."""

    def get_layer(self, name: str = "") -> FeatureLayer:
        """Return the named feature layer, or the default one."""
        raise NotImplementedError

    def predict(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the raw output for the signature's data `inputs`, computed in this process."""
        if self.servable is None:
            raise self.create_no_local_files_error()
        signature = self.signature
        return self.servable.predict(signature.name, signature.output, signature.fill_inputs(inputs))

    def add_import_advice(self, limitation: str) -> str:
        """Return the sentence `limitation`, followed for a JAX export by the command that removes it."""
        ops = self.graph.ops if self.graph and limitation else []
        if not any(op.type in OPAQUE_OP_TYPES for op in ops):
            return limitation
        command = shlex.join(["whyserve", "import", "model.keras", "--out", f"ROOT/{self.name}"])
        return (
            f"{limitation} It is a JAX export, whose layers are hidden in one XlaCallModule op. If it is a "
            f'Keras model, call model.save("model.keras"), and convert that file with:\n{command}'
        )

    def create_no_local_files_error(self) -> UnusableModel:
        return UnusableModel("NO_LOCAL_FILES", f"Only TF-Serving has the files of `{self.name}`.")

    def get_info(self) -> model_pb2.ModelInfo:
        return model_pb2.ModelInfo(model=self.spec, classes=self.scoring.classes)
