"""Checks that TF-Serving and the local copy of a version are the same model."""

import numpy as np

from whyserve_server.classifier.model import Classifier, PredictFunction
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.precision import Precision


def measure_disagreement(served: np.ndarray, local: np.ndarray, precision: Precision) -> np.ndarray:
    """Return the difference of each row of two [..., classes] arrays. Rounding explains values up to 1."""
    if served.shape != local.shape:
        return np.full(local.shape[:-1], np.inf)
    return (np.abs(served - local) / precision.get_served_tolerance(local)).max(axis=-1)


def require_agreement(served: np.ndarray, local: np.ndarray, precision: Precision) -> np.ndarray:
    """Return the probabilities `served`, or raise MODEL_MISMATCH if they differ from `local`."""
    if not (measure_disagreement(served, local, precision) <= 1).all():
        raise create_mismatch_error()
    return served


def get_served_probabilities(
    model: Classifier,
    remote_predict: PredictFunction,
    inputs: dict[str, np.ndarray],
    file_inputs: dict[str, np.ndarray] | None,
    local: np.ndarray,
) -> np.ndarray:
    """Return TF-Serving's probabilities for `inputs`, or raise MODEL_MISMATCH if they differ from `local`.

    `local` is [rows, classes] for the leading rows of `inputs`. Its NaN rows are kept. A signature that takes
    files cannot be sent pixels, so the two models are then compared on `file_inputs`.
    """
    scoring, fill_inputs = model.scoring, model.signature.fill_inputs
    if file_inputs:
        served = scoring.to_probabilities(remote_predict(fill_inputs(file_inputs)))
        require_agreement(served, scoring.to_probabilities(model.predict(file_inputs)), scoring.precision)
        return local
    raw = np.reshape(remote_predict(fill_inputs(inputs)), (-1, scoring.output_count))
    if len(raw) != (model.signature.fixed_batch_size or len(local)):
        raise create_mismatch_error()
    valid, served = np.flatnonzero(~np.isnan(local).any(axis=1)), local.copy()
    served[valid] = require_agreement(scoring.to_probabilities(raw[valid]), local[valid], scoring.precision)
    return served


def create_mismatch_error() -> UnusableModel:
    return UnusableModel(
        "MODEL_MISMATCH",
        "TF-Serving and the files of the same version in the model root give different predictions, so an "
        "explanation would describe another model. Publish changes under a new version number.",
    )
