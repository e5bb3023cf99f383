"""Splits a data set into training rows and a hold-out."""

import numpy as np

from whyserve_explainers.features.inputs import Data
from whyserve_server.modality.base import Modality, ReportProgress

HOLDOUT_FRACTION = 0.2


def split_dataset(modality: Modality, labels: np.ndarray | None, progress: ReportProgress) -> Data:
    """Hold out the uploaded test split, or else a seeded sample that keeps duplicates together.

    `labels` is [rows], with -1 for a missing label, or None.
    """
    row_count, holdout_count = len(modality.dataset), modality.dataset.info.holdout_count
    first_rows, is_duplicate = modality.find_duplicates(labels, progress)
    holdout = np.arange(row_count) >= row_count - holdout_count
    if not holdout_count:
        target_count = int(row_count * HOLDOUT_FRACTION)
        is_sampled = np.random.default_rng(0).permutation(row_count) < target_count
        # Holding out a very large group of duplicates would leave too few training rows.
        holdout = is_sampled[first_rows] & (np.bincount(first_rows)[first_rows] <= target_count)
    return Data(
        modality.rows,
        labels,
        holdout,
        is_duplicate,
        has_test_split=bool(holdout_count),
        duplicate_groups=first_rows,
    )
