"""The interface of a text explanation method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from whyserve_explainers.local.explanation import Explanation
from whyserve_explainers.network.decision import Decision
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.inlined import InlinedGraph
from whyserve_server.text.context import TextContext
from whyserve_server.text.packed import PackedModel
from whyserve_server.text.runner import TextRunner

Explain = Callable[[Decision, int, bool], Explanation]
"""Takes the model's decision, the class to explain, and whether to find the sets."""


class TextMethod(ABC):
    """Built once per model version, and shared between threads."""

    name: ClassVar[str]
    """In uppercase, the suffix of the API's `TEXT_METHOD_` enum value."""
    specific_options: ClassVar[frozenset[str]] = frozenset()
    """The fields of `TextOptions` that only this method reads."""
    unsupported_error: ClassVar[UnusableModel]
    """The error reason and message prefix for a model that the method does not support."""
    predicts_locally: ClassVar[bool] = False
    """Whether it predicts with the local copy, which must then be checked against TF-Serving's prediction."""
    runs_tensorflow: ClassVar[bool] = True
    """Whether it explains with TensorFlow passes, whose memory is then measured on a long text."""
    has_backward_pass: ClassVar[bool] = False
    """Whether `predict` runs a backward pass in TensorFlow."""
    supports_extra_inputs: ClassVar[bool] = True
    """Whether it supports text pairs and a request's `inputs`."""
    removal_verb: ClassVar[str] = "deleted"
    """How the set search removes an n-gram, for use in notes."""

    is_preferred = True
    """Whether it may be this model's default."""
    packed: PackedModel | None = None
    """Replaces the exported graph for in-process inference."""

    def __init__(self, runner: TextRunner, graph: InlinedGraph | None, predict: PredictFunction) -> None:
        """Raises UnsupportedGraph, with the cause, for a model that this method cannot explain."""
        self.runner = runner

    def validate_input(self, context: TextContext) -> None:  # noqa: B027
        """Raise InvalidInput for a text that must not be sent to the model."""

    @abstractmethod
    def predict(self, context: TextContext) -> tuple[np.ndarray, Explain]:
        """Return probabilities [classes], and a function that reuses this pass to compute the explanation."""
