"""The interface that hides the difference between text and image models from the prediction use cases."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from whyserve.v1.audit_pb2 import ExplainImageResponse
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, ServiceError, UnusableModel
from whyserve_server.serving.predicting.predictor import Arrays
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.explain_text.service import IsActive

Explanation = ExplainedText | ExplainImageResponse | ServiceError
type Preprocess = Callable[[list[Any]], dict[str, np.ndarray]]


@dataclass(frozen=True)
class BatchPrediction:
    """A completed prediction. `name` is the served name. `fetch_output` gets an output that was filtered out.

    If whyserve preprocessed texts or image files itself, they are in `raw_inputs`, and `inputs` is empty.
    """

    name: str
    version: int
    signature: str
    inputs: Arrays
    outputs: Arrays
    raw_inputs: Sequence[Any] = ()
    fetch_output: Callable[[str], np.ndarray] | None = None

    @property
    def row_count(self) -> int:
        """The most common size of axis 0, since an arbitrary model does not mark its batch dimension."""
        if self.inputs and not any(value.ndim for value in self.inputs.values()):
            return 1  # An unbatched signature: axis 0 of its output is the class.
        sizes = [len(tensor) for tensor in (*self.inputs.values(), *self.outputs.values()) if tensor.ndim]
        return len(self.raw_inputs) or statistics.mode(sizes or [1])


class PredictAdapter(ABC):
    """One modality's part in a prediction. Methods raise a `ServiceError` for a model of another modality."""

    @abstractmethod
    def create_preprocessor(self, model: Classifier, raw_inputs: Sequence[Any]) -> tuple[Preprocess, int]:
        """Validate `raw_inputs`, and return (a function from rows to input tensors, the batch size)."""

    @abstractmethod
    def explain_rows(
        self,
        model: Classifier,
        prediction: BatchPrediction,
        served: np.ndarray,
        options: Any,
        deadline: float | None,
        is_active: IsActive,
    ) -> Iterator[Explanation]:
        """Yield each row's explanation or error. `options` is the caller's parsed JSON.

        `served` has the predicted probabilities, shape (rows, classes). An explanation must agree with them.
        """


def parse_options[T: Message](options: Any, message: T) -> T:
    """Merge the JSON object `options` into `message`."""
    try:
        if options is not None and not isinstance(options, dict):
            raise TypeError(f"Expected a JSON object; got {type(options).__name__}.")
        return json_format.ParseDict(options or {}, message)
    except (json_format.ParseError, TypeError, ValueError) as error:
        raise InvalidInput("BAD_OPTION", f"Invalid options. {str(error)[:600]}") from None


def make_mismatch_error(row_type: str, causes: str) -> ServiceError:
    message = f"The served probabilities differ from those of this {row_type} alone. Check {causes}."
    return UnusableModel("OTHER_PREDICTION", message)
