"""Compares each pruning stage with the original model, and adds warnings to the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whyserve.reports.wording import join_names
from whyserve.v1 import prune_pb2
from whyserve_explainers.confidence import CONFIDENCE, compute_max_accuracy_loss
from whyserve_explainers.network.decision import are_rows_equal, to_one_hot
from whyserve_explainers.pruning.accuracy_constraint import (
    CLASS_LOSS_FACTOR,
    MAX_LOSS,
    bound_recall_losses,
    build_targets,
    expand_class_columns,
    find_weak_class,
)
from whyserve_server.usecases.prune.outcome import StageResult

MAX_DISAGREEMENT_RATE = 0.03  # Six times the default loss limit.
_MIN_SPEEDUP = 1.1  # Less is within timing noise.


@dataclass(frozen=True)
class Baseline:
    """The original's decisions [examples, outputs], `labels` (-1 if unknown), and two row masks."""

    original: np.ndarray
    labels: np.ndarray
    train: np.ndarray
    holdout: np.ndarray

    def is_correct(self, decisions: np.ndarray) -> np.ndarray:
        return are_rows_equal(decisions, to_one_hot(self.labels, decisions.shape[1]))

    def build_stage_message(self, stage: StageResult) -> prune_pb2.PruneStage:
        decisions = stage.decisions
        agrees = are_rows_equal(decisions, self.original)
        is_correct = self.is_correct(decisions)
        is_labelled = self.labels >= 0
        return prune_pb2.PruneStage(
            name=stage.name,
            units=stage.units,
            parameters=stage.parameter_count,
            accuracy=_compute_rate(is_correct[is_labelled & self.train]),
            holdout_accuracy=_compute_rate(is_correct[is_labelled & self.holdout]),
            agreement=_compute_rate(agrees[self.train]),
            holdout_agreement=_compute_rate(agrees[self.holdout]),
            origins=[prune_pb2.UnitOrigin(**vars(group)) for group in stage.origins],
        )


def _compute_rate(hits: np.ndarray) -> float | None:
    return float(hits.mean()) if len(hits) else None


def add_warnings(
    result: prune_pb2.PruneResult,
    baseline: Baseline,
    decisions: np.ndarray,
    classes: Sequence[str],
    noun: str,
) -> None:
    """Add the checks on the pruned model's `decisions` to `result`, and set `limit_exceeded`."""
    _check_agreement(result, baseline, are_rows_equal(decisions, baseline.original), noun)
    _check_loss(result, baseline, decisions, noun)
    _check_recall(result, baseline, decisions, classes)
    if result.speedup < _MIN_SPEEDUP:
        result.notes.append(
            f"The speed-up is only {result.speedup:.2f}x: most of the time is spent in unpruned layers or "
            "in per-op overhead."
        )
    if result.holdout_copies:
        result.notes.append(f"Duplicate {noun} excluded from the hold-out: {result.holdout_copies:,}.")
    predicted = expand_class_columns(baseline.original[baseline.holdout])
    result.classes_not_held_out.extend(
        classes[index] for index in np.flatnonzero(~predicted.any(axis=0)).tolist()
    )
    if result.classes_not_held_out:
        result.notes.append(
            f"Recall was not checked for classes that the original predicts for no held-out {noun}: "
            f"{join_names(result.classes_not_held_out)}. The pruned model may no longer predict them."
        )


def _check_recall(
    result: prune_pb2.PruneResult, baseline: Baseline, decisions: np.ndarray, classes: Sequence[str]
) -> None:
    """Compare per-class recall on the hold-out. The original's predictions replace missing labels."""
    before, after = baseline.original[baseline.holdout], decisions[baseline.holdout]
    targets = build_targets(before, baseline.labels[baseline.holdout])
    members, before_hits, after_hits = (
        expand_class_columns(targets) & expand_class_columns(entry) for entry in (targets, before, after)
    )
    for index in np.flatnonzero(members.any(axis=0)).tolist():
        count = int(members[:, index].sum())
        recalls = before_hits[:, index].sum() / count, after_hits[:, index].sum() / count
        result.recall.add(
            class_index=index, label=classes[index], count=count, before=recalls[0], after=recalls[1]
        )
    limit = CLASS_LOSS_FACTOR * (result.max_loss if result.HasField("max_loss") else MAX_LOSS)
    weak = bound_recall_losses(before, targets, after) > limit
    if regressions := [
        f"{entry.label} ({entry.before:.1%} to {entry.after:.1%})"
        for entry in result.recall
        if weak[entry.class_index]
    ]:
        result.notes.append(f"On the hold-out, recall fell significantly: {', '.join(regressions)}.")
    if (
        result.HasField("max_loss")
        and (weak_index := find_weak_class(before, targets, after, result.max_loss)) >= 0
    ):
        result.limit_exceeded = True
        result.notes.append(
            f"Limit exceeded: on the hold-out, class {classes[weak_index]} lost significantly more than the "
            f"per-class limit of {100 * limit:g} points of recall. Add examples of that class, or lower the "
            "limit to keep more units."
        )


def _check_agreement(
    result: prune_pb2.PruneResult, baseline: Baseline, agrees: np.ndarray, noun: str
) -> None:
    parts = {"held-out": agrees[baseline.holdout], "in-sample": agrees[baseline.train]}
    for name, part in parts.items():
        if len(part) and (changed := np.mean(~part)) >= MAX_DISAGREEMENT_RATE:
            result.answers_differ = True
            result.notes.append(
                f"The pruned model disagrees with the original on {changed:.1%} of the {name} {noun} "
                f"({np.sum(~part):,} of {len(part):,}). Test it as a new model, whatever its accuracy."
            )
            return


def _check_loss(result: prune_pb2.PruneResult, baseline: Baseline, decisions: np.ndarray, noun: str) -> None:
    """Check the hold-out loss in accuracy, or in agreement if there are no labels."""
    if not baseline.holdout.any():
        result.notes.append(f"No {noun} are held out, so the loss on unseen data was not measured.")
        return
    if (labelled := baseline.holdout & (baseline.labels >= 0)).any():
        was_correct, is_correct = (
            baseline.is_correct(predictions)[labelled] for predictions in (baseline.original, decisions)
        )
    else:
        is_correct = are_rows_equal(decisions, baseline.original)[baseline.holdout]
        was_correct = np.ones_like(is_correct)
    result.holdout_loss_bound = compute_max_accuracy_loss(was_correct, is_correct)
    if not result.HasField("max_loss"):
        return
    if (loss := was_correct.mean() - is_correct.mean()) > result.max_loss + 1e-9:
        result.limit_exceeded = True
        result.notes.append(
            f"Limit exceeded: the loss on {len(is_correct):,} held-out {noun} is {100 * loss:.2f} points, "
            f"and the limit is {100 * result.max_loss:g}. Add examples, or lower the limit to keep "
            "more units."
        )
    elif result.holdout_loss_bound > result.max_loss:
        result.notes.append(
            f"{len(is_correct):,} held-out {noun} do not confirm the limit: the {CONFIDENCE:.0%} upper bound "
            f"on the loss is {100 * result.holdout_loss_bound:.2f} points."
        )
