"""The data splits and results that both pruners share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from whyserve.v1 import prune_pb2
from whyserve_explainers.network.merging import UnitGroup
from whyserve_explainers.pruning.accuracy_constraint import (
    ConstraintResult,
    count_required_examples,
    select_validation_rows,
)
from whyserve_server.errors import InvalidInput
from whyserve_server.graph.edits.nodes import GraphEdit
from whyserve_server.usecases.prune.context import PruningContext

MIN_EXAMPLES = 100  # The validation split may be a fifth of these, and needs at least 20.


@dataclass(frozen=True)
class Splits:
    """Disjoint boolean masks over the data set's rows."""

    train: np.ndarray
    validation: np.ndarray
    holdout: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.train | self.validation | self.holdout)

    def filter_rows(self, rows: np.ndarray) -> Splits:
        is_included = np.isin(np.arange(len(self.train)), rows)
        return replace(self, **{name: mask & is_included for name, mask in vars(self).items()})


def split_examples(context: PruningContext) -> Splits:
    """Only an explicit hold-out is assumed unseen by the original, and preferred for validation."""
    options, has_explicit_holdout = context.options, bool(context.job.dataset.info.holdout_count)
    # Duplicates would leak training examples into the other splits.
    holdout, is_unique = context.data.holdout, ~np.asarray(context.data.is_duplicate)
    train, holdout = is_unique & ~holdout, is_unique & holdout
    if (count := int(train.sum())) < MIN_EXAMPLES:
        raise InvalidInput(
            "TOO_FEW_IMAGES",
            f"Pruning needs {MIN_EXAMPLES} {context.modality.noun} besides the hold-out and any duplicates, "
            f"and has {count}. Of the {len(is_unique):,} received, {np.sum(~is_unique):,} are duplicates or "
            "near-duplicates of others.",
        )
    validation = np.zeros_like(train)
    if options.method == prune_pb2.PRUNE_METHOD_AUTO:
        unseen, required_count = holdout & has_explicit_holdout, count_required_examples(options.max_loss)
        validation = select_validation_rows(context.labels, train, unseen, options.seed, required_count)
    return Splits(train & ~validation, validation, holdout & ~validation)


@dataclass(frozen=True)
class StageResult:
    """The model after one stage. `decisions` has a row for each of `Splits.rows`.

    The last stage may have only the validation rows, as it is evaluated again after export.
    """

    name: str
    units: int
    parameter_count: int
    decisions: np.ndarray
    origins: Sequence[UnitGroup] = ()


@dataclass(frozen=True)
class PruningOutcome:
    """`stages` starts with the original. `edit` exports the last, and is None if nothing was pruned."""

    splits: Splits
    stages: Sequence[StageResult]
    edit: GraphEdit | None


def build_trial_message(
    evaluation: ConstraintResult, classes: Sequence[str], units: int, parameters: int
) -> prune_pb2.PruneTrial:
    weak_class = classes[evaluation.weak_class] if evaluation.weak_class >= 0 else ""
    return prune_pb2.PruneTrial(
        units=units,
        parameters=parameters,
        loss=evaluation.loss,
        standard_error=evaluation.standard_error,
        loss_bound=evaluation.loss_bound,
        weak_class=weak_class,
        too_uncertain=evaluation.too_uncertain,
        passed=evaluation.passed,
    )
