"""Compares a repaired model with the original, by group, and decides whether it is a gain."""

from dataclasses import dataclass

import numpy as np

from whyserve_explainers.confidence import compute_max_accuracy_loss
from whyserve_explainers.repair.examples import MIN_GROUP_SIZE, Examples, GroupKind


@dataclass(frozen=True)
class GroupAccuracy:
    """Named as in repair.proto."""

    name: str
    kind: GroupKind
    count: int
    before: float
    after: float
    flip_rate_before: float | None
    flip_rate_after: float | None


@dataclass(frozen=True)
class Evaluation:
    """Named as in `RepairResult` of repair.proto."""

    groups: list[GroupAccuracy]
    worst_group_before: float
    worst_group_after: float
    gain_bound: float
    majority_loss: float

    @property
    def is_gain(self) -> bool:
        return self.gain_bound > 0 and self.worst_group_after > self.worst_group_before


def evaluate_repair(examples: Examples, predicted: np.ndarray, mask: np.ndarray) -> Evaluation:
    """`predicted` has the repaired model's classes [examples]. Only the examples in `mask` count."""
    original = examples.logits.argmax(axis=1)
    was_correct, is_correct = original == examples.labels, predicted == examples.labels
    groups, decisive = [], []
    for group in examples.groups:
        if not (members := group.mask & mask).any():
            continue
        flip_rates = [
            float((classes != classes[examples.origins])[members].mean())
            if examples.is_edited[members].all()
            else None
            for classes in (original, predicted)
        ]
        before, after, count = was_correct[members], is_correct[members], int(members.sum())
        groups.append(
            GroupAccuracy(
                group.name, group.kind, count, float(before.mean()), float(after.mean()), *flip_rates
            )
        )
        # A class that the shortcut does not concern counts if the repair harmed it.
        is_target = any(group is target for target in examples.target_groups)
        if count >= MIN_GROUP_SIZE and (is_target or compute_max_accuracy_loss(after, before) < 0):
            decisive.append((groups[-1], members, is_target))

    targets = [(group, members) for group, members, is_target in decisive if is_target]
    if not targets:
        return Evaluation(groups, 0.0, 0.0, -1.0, 0.0)
    worst_group, worst_members = min(targets, key=lambda target: target[0].before)
    minority = examples.is_atypical & mask if examples.is_minority.any() else worst_members
    # Edits of one row are not independent, so each row counts once.
    indices = np.random.default_rng(0).permutation(np.flatnonzero(minority))
    indices = indices[np.unique(examples.origins[indices], return_index=True)[1]]
    majority = mask & ~minority
    return Evaluation(
        groups,
        worst_group.before,
        min(group.after for group, _, _ in decisive),
        -compute_max_accuracy_loss(was_correct[indices], is_correct[indices]) if len(indices) else -1.0,
        float(was_correct[majority].mean() - is_correct[majority].mean()) if majority.any() else 0.0,
    )
