"""The inputs of an audit: a model split at its feature layer, and a data set."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from whyserve_explainers.batching import Rows
from whyserve_explainers.network.activations import Activation
from whyserve_explainers.network.dense import Dense


class AuditError(ValueError):
    """The model, data or options are unsuitable for rule extraction. `reason` is the API error reason."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def require_finite(activations: np.ndarray) -> np.ndarray:
    if not np.isfinite(activations).all():
        raise AuditError(
            "MODEL_FAILED", "The feature layer's activations must be finite; got NaN or infinity."
        )
    return np.asarray(activations, np.float32)


@dataclass(frozen=True)
class SplitModel:
    """A classifier split at its feature layer, and bound to the rows of one `Data`."""

    head: Sequence[Dense]
    """Maps the feature layer to one logit per class. The argmax is the prediction."""
    activation: Activation
    """The feature layer's activation function."""
    features: Callable[[np.ndarray], np.ndarray]
    """Maps edited inputs, in the format of `Data.inputs`, to float32 activations [rows, units]."""
    forward: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """Maps ascending row indices to activations [rows, units] and the deployed model's classes [rows]."""
    forward_with_feature_maps: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]] | None = None
    """For a pooled layer: as `forward`, plus the feature maps [rows, *spatial axes, units] before pooling."""

    @property
    def unit_count(self) -> int:
        return self.head[0].weights.shape[0]

    @property
    def class_count(self) -> int:
        return self.head[-1].weights.shape[1]

    def run_forward(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `forward`, but raises AuditError on a non-finite activation."""
        activations, classes = self.forward(rows)
        return require_finite(activations), classes

    def get_row_size(self, data: Data) -> int:
        """Return the larger of a row's input and activation sizes, which sets the batch size."""
        return max(math.prod(data.inputs.shape[1:]), self.unit_count)


@dataclass(frozen=True)
class Data:
    inputs: Rows
    """Pixels [rows, height, width, channels], or strings [rows]."""
    labels: np.ndarray | None
    """[rows]: class indices, with -1 for an unlabelled row."""
    holdout: np.ndarray
    """[rows]: true for rows that are used only for evaluation."""
    is_duplicate: np.ndarray | np.bool_ = np.False_
    """[rows]: true for rows that duplicate an earlier one."""
    has_test_split: bool = True
    """False if `holdout` is a random split. Such rows are new to the rules, but maybe not to the model."""
    duplicate_groups: np.ndarray | None = None
    """[rows]: a group id that is equal for duplicates."""

    @property
    def has_pixels(self) -> bool:
        return len(self.inputs.shape) > 1

    @property
    def noun(self) -> str:
        return "images" if self.has_pixels else "texts"

    @property
    def filled_labels(self) -> np.ndarray:
        """`labels`, or all -1 if there are none."""
        return np.full(len(self.holdout), -1) if self.labels is None else self.labels

    @property
    def evaluation_mask(self) -> np.ndarray:
        """The rows that the model is evaluated on, including duplicates."""
        return self.holdout if self.has_test_split else np.ones_like(self.holdout)

    def exclude_duplicates(self, mask: np.ndarray) -> np.ndarray:
        """Return `mask` [rows] without duplicates, which are not independent samples."""
        return mask & ~self.is_duplicate

    def select_rows(self, rows: np.ndarray) -> Data:
        """Return the subset with the indices `rows`, in that order. Its inputs are read into memory."""
        return Data(
            self.inputs[rows],
            None if self.labels is None else self.labels[rows],
            self.holdout[rows],
            np.broadcast_to(self.is_duplicate, self.holdout.shape)[rows],
            self.has_test_split,
            None if self.duplicate_groups is None else self.duplicate_groups[rows],
        )
