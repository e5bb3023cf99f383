"""The interface of a heat-map method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_server.classifier.runner import ModelOutputs, Outputs
from whyserve_server.image.model import ImageRunner


class ImageMethod(ABC):
    """Created for each request, so anything expensive must be cached on the model.

    A method with several forward passes calls `require_active` before each. It raises if the call has ended.
    """

    proto_value: ClassVar[audit_pb2.HeatMapMethod]

    def __init__(self, runner: ImageRunner, require_active: Callable[[], None] = lambda: None) -> None:
        self.runner, self.require_active = runner, require_active

    @abstractmethod
    def explain(
        self, pixels: np.ndarray, target_class: int | None, outputs: Outputs
    ) -> tuple[np.ndarray, ModelOutputs]:
        """Return heat maps [rows, map height, map width] over the whole image, and the model's `outputs`.

        Raises UnusableModel, with the cause, if the method does not support the runner's model.

        Args:
            pixels: [rows, height, width, channels].
            target_class: The class to attribute, or None for each row's predicted class.
            outputs: What else the caller needs, so that a method can compute it in the same pass.
        """
