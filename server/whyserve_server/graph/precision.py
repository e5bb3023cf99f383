"""The precision that a graph computes in, and the tolerance of each check against that graph."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

# A small logit may be the difference of large terms, so its error is at least that of a logit this large.
_TYPICAL_LOGIT = 10.0


@dataclass(frozen=True)
class Precision:
    """Each tolerance is its float32 value or a multiple of a unit roundoff, whichever is larger.

    Attributes:
        product_roundoff: The unit roundoff of matrix products and convolutions. 0 for float32.
        value_roundoff: That of stored tensors and elementwise ops. 0 for float32, and for TF32.
        min_probability: Smaller probabilities lose significant digits to underflow.
    """

    name: str
    product_roundoff: float = 0.0
    value_roundoff: float = 0.0
    min_probability: float = 1e-30

    @cached_property
    def is_reduced(self) -> bool:
        return self.product_roundoff > 0

    @property
    def elementwise_tolerance(self) -> float:
        """Relative and absolute, for an activation function."""
        return max(1e-5, 8 * self.value_roundoff)

    @property
    def layer_tolerance(self) -> float:
        """For the output of a pooling or of a few dense layers, relative to its largest value."""
        return max(1e-3, 16 * self.product_roundoff)

    @property
    def activations_tolerance(self) -> float:
        """For one dense layer on real data, relative to its largest activation."""
        return max(1e-2, 8 * self.product_roundoff)

    @property
    def padding_tolerance(self) -> float:
        """Relative, for the output at another sequence length, which changes the summation order."""
        return max(1e-4, self._get_logit_error(_TYPICAL_LOGIT))

    @property
    def rerun_tolerance(self) -> float:
        """Relative, for the output of the same input in another call or batch."""
        return max(1e-3, self._get_logit_error(_TYPICAL_LOGIT))

    @property
    def batch_tolerance(self) -> float:
        """In probability. A larger change means that a row's output depends on the other rows."""
        return max(0.01, self._get_probability_error(_TYPICAL_LOGIT))

    @property
    def sum_tolerance(self) -> float:
        """For the sum of a softmax. The minimum allows for float16 inside an opaque op."""
        return max(5e-3, 8 * self.value_roundoff)

    @property
    def scale_tolerance(self) -> float:
        """Relative, for a constant factor on the output."""
        return max(2e-3, 4 * self.value_roundoff)

    @property
    def min_complement(self) -> float:
        """A smaller `1 - p` has too few significant digits for its logarithm to be compared."""
        return max(1e-3, 128 * self.value_roundoff)

    @property
    def saturation_margin(self) -> float:
        """A sigmoid this close to 0 or 1 is too coarse to show one word's effect."""
        return max(1e-4, 32 * self.value_roundoff)

    @property
    def min_perturbation(self) -> float:
        """Of half the input range: nearly linear, and above the rounding error of the response."""
        return max(0.02, 32 * self.product_roundoff)

    @cached_property
    def tie_margin(self) -> float:
        """In probability. Two implementations may decide differently within this margin."""
        return 2 * self.get_probability_tolerance(_TYPICAL_LOGIT)

    def get_probability_tolerance(self, max_logit: float) -> float:
        """For an extracted network whose logits reach `max_logit` in magnitude."""
        return max(2e-4, self._get_probability_error(max_logit))

    def get_log_probability_tolerance(self, max_logit: float) -> float:
        """For the logarithms of the same probabilities."""
        return max(2e-3, self._get_logit_error(max_logit) + 4 * self.value_roundoff)

    def get_head_tolerance(self, max_logit: float) -> float:
        """In probability, for extracted dense layers on the few rows of one batch."""
        return max(5e-3, self._get_probability_error(max(max_logit, _TYPICAL_LOGIT)))

    def get_served_tolerance(self, probabilities: np.ndarray) -> np.ndarray:
        """For each of `probabilities`, computed again on other hardware, which may use TF32.

        A change d of the logit moves a probability p by d * p * (1 - p).
        """
        logit_tolerance = max(0.02, self._get_logit_error(2 * _TYPICAL_LOGIT))
        return 1e-4 + probabilities * (logit_tolerance * (1 - probabilities) + 4 * self.value_roundoff)

    def _get_logit_error(self, max_logit: float) -> float:
        return 4 * self.product_roundoff * (1 + max_logit)

    def _get_probability_error(self, max_logit: float) -> float:
        return self._get_logit_error(max_logit) / 4 + 2 * self.value_roundoff


FLOAT32 = Precision("float32")
TF32 = Precision("TF32", 2**-11)
FLOAT16 = Precision("float16", 2**-11, 2**-11, min_probability=2**-14)
BFLOAT16 = Precision("bfloat16", 2**-8, 2**-8)


def get_dtype_precision(dtypes: Iterable[Any]) -> Precision:
    """Return the lowest precision among NumPy or TensorFlow `dtypes`."""
    names = {dtype.name for dtype in dtypes}
    return next((precision for precision in (BFLOAT16, FLOAT16) if precision.name in names), FLOAT32)


def get_compute_precision(dtypes: Iterable[Any]) -> Precision:
    """Return the precision in which this process multiplies tensors of `dtypes`."""
    precision = get_dtype_precision(dtypes)
    return TF32 if precision is FLOAT32 and is_tf32_enabled() else precision


def is_tf32_enabled() -> bool:
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    return has_gpu and tf.config.experimental.tensor_float_32_execution_enabled()


def upcast_to_float32(array: np.ndarray) -> np.ndarray:
    """Convert float16 and bfloat16, which is exact. Other dtypes are unchanged."""
    return array.astype(np.float32) if array.dtype.itemsize == 2 and array.dtype.kind not in "iu" else array
