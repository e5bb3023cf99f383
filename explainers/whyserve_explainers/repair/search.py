"""Selects a repair, and evaluates it on examples that took no part in fitting or selection."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from whyserve_explainers.batching import Progress, ignore_progress
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.repair.evaluation import Evaluation, evaluate_repair
from whyserve_explainers.repair.examples import Examples
from whyserve_explainers.repair.head import Candidate, HeadFitter
from whyserve_explainers.repair.selection import FOLD_COUNT, score_logits, select_head

FineTune = Callable[[np.ndarray, np.ndarray], np.ndarray | None]
"""Trains the network on the first indices, and returns its class logits for the second, or else None."""

_MIN_HOLDOUT_GROUP_SIZE = 20  # With fewer, out-of-fold predictions measure the group much more precisely.
_MIN_HOLDOUT_EDITS = 100  # Fewer cannot show a gain of 10 points. Fine-tuning is too slow to cross-validate.
_MAX_EDIT_COST = 0.08  # A method is enough if no edit costs it more accuracy.


@dataclass(frozen=True)
class Trial:
    """Named as `RepairTrial` in repair.proto."""

    method: str
    score: float
    selected: bool


@dataclass(frozen=True)
class Repair:
    head: Dense | None
    """None if one of the fine-tuners was selected."""
    logits: np.ndarray
    """The repaired model's, [examples, classes]. NaN where it was not run."""
    trials: list[Trial]
    evaluation: Evaluation
    protocol: Literal["holdout", "out_of_fold"]
    training_count: int


def search_repair(
    examples: Examples,
    fitter: HeadFitter | None,
    fine_tuners: Mapping[str, FineTune],
    holdout: np.ndarray,
    random: np.random.Generator,
    progress: Progress = ignore_progress,
    *,
    is_test_split: bool,
    max_unedited_loss: float = 1.0,
) -> Repair:
    """Refit the head and, if that is not enough for the edited examples, fine-tune the network.

    Args:
        examples: The labelled examples and their groups.
        fitter: None if the head cannot be replaced.
        fine_tuners: By method name. They run in order until a result is good enough. Without a `fitter`,
            the last must not return None.
        holdout: [examples], equal for an edit and its origin. If it has too few of some group, the whole
            selection is cross-validated instead.
        random: Draws the folds.
        progress: Called once per selection.
        is_test_split: Whether the user chose `holdout`. It is then never trained on.
        max_unedited_loss: A method that loses more accuracy on the unedited examples is not enough.
    """
    masks = [group.mask for group in examples.target_groups if not examples.is_edited[group.mask].any()]
    masks += [examples.is_edited] if examples.is_edited.any() else []
    if fitter and min((mask & holdout).sum() for mask in masks) < _MIN_HOLDOUT_GROUP_SIZE:
        return _cross_validate_repair(fitter, ~(holdout & is_test_split), random, progress)

    progress("Selecting a method", 0)
    train = ~holdout
    trials: list[Trial] = []
    head, logits, best_score, is_sufficient = None, examples.logits, -np.inf, False
    if fitter:
        selection = select_head(fitter, train, random)
        head, logits, validation = selection.head, selection.head(fitter.features), selection.folds[0]
        trials = _list_trials(selection.scores, selection.selected)
        best_score = score_logits(examples, selection.logits, validation)
        is_sufficient = _is_sufficient(examples, selection.logits, train, max_unedited_loss)
    else:
        validation = examples.split_folds(train, FOLD_COUNT, random)[0]
    for method, fine_tune in fine_tuners.items():
        predicted = np.flatnonzero(validation | holdout)
        if is_sufficient or (values := fine_tune(np.flatnonzero(train & ~validation), predicted)) is None:
            continue
        tuned_logits = np.full_like(examples.logits, np.nan)
        tuned_logits[predicted] = values
        score = score_logits(examples, tuned_logits, validation)
        if is_selected := score > best_score:
            head, logits, best_score = None, tuned_logits, score
            is_sufficient = _is_sufficient(examples, tuned_logits, validation, max_unedited_loss)
            trials = [replace(trial, selected=False) for trial in trials]
        trials.append(Trial(method, score, is_selected))
    if fitter and head and 0 < np.sum(examples.is_edited & holdout) < _MIN_HOLDOUT_EDITS:
        return _cross_validate_repair(fitter, ~(holdout & is_test_split), random, progress)
    evaluation = evaluate_repair(examples, logits.argmax(axis=1), holdout)
    return Repair(
        head, logits, trials, evaluation, "holdout", int(np.sum(train if head else train & ~validation))
    )


def _cross_validate_repair(
    fitter: HeadFitter, train: np.ndarray, random: np.random.Generator, progress: Progress
) -> Repair:
    """Nested cross-validation: a training example is predicted by a head selected and fitted without it."""
    examples, stage = fitter.examples, "Cross-validating the repair"
    progress(stage, 0)
    selection = select_head(fitter, train, random)
    logits = selection.head(fitter.features)
    for done, fold in enumerate(examples.split_folds(train, FOLD_COUNT, random), 1):
        progress(stage, done / (FOLD_COUNT + 1))
        logits[fold] = select_head(fitter, train & ~fold, random).head(fitter.features[fold])
    evaluation = evaluate_repair(examples, logits.argmax(axis=1), np.ones_like(train))
    trials = _list_trials(selection.scores, selection.selected)
    return Repair(
        selection.head, selection.head(fitter.features), trials, evaluation, "out_of_fold", int(train.sum())
    )


def _list_trials(scores: dict[Candidate, float], selected: list[Candidate]) -> list[Trial]:
    return [Trial(candidate.name, score, candidate in selected) for candidate, score in scores.items()]


def _is_sufficient(
    examples: Examples, logits: np.ndarray, mask: np.ndarray, max_unedited_loss: float
) -> bool:
    was_correct, is_correct = (
        values.argmax(axis=1) == examples.labels for values in (examples.logits, logits)
    )
    edited_groups = [group.mask & mask & examples.is_edited for group in examples.target_groups]
    edit_costs = [
        is_correct[examples.origins[group]].mean() - is_correct[group].mean()
        for group in edited_groups
        if group.any()
    ]
    unedited = mask & ~examples.is_edited
    loss = was_correct[unedited].mean() - is_correct[unedited].mean()
    return bool(max(edit_costs, default=0) <= _MAX_EDIT_COST and loss <= max_unedited_loss)
