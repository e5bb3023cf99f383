"""The labelled examples of a repair, their groups, and their splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

GroupKind = Literal["majority", "minority", "class"]

MIN_GROUP_SIZE = 5
"""A smaller group is reported, but its accuracy is too noisy to decide anything."""


@dataclass(frozen=True)
class Group:
    """`mask` is [examples]. A minority contradicts a shortcut, and a majority does not."""

    name: str
    kind: GroupKind
    mask: np.ndarray


@dataclass(frozen=True)
class Examples:
    """Distinct rows of a data set, followed by edited copies of them. Arrays have one row per example."""

    labels: np.ndarray
    origins: np.ndarray
    """The index of the example that was edited, or the example's own index."""
    logits: np.ndarray
    """The original model's, [examples, classes]. Their argmax is its prediction."""
    groups: Sequence[Group]

    @cached_property
    def is_edited(self) -> np.ndarray:
        return self.origins != np.arange(len(self.origins))

    @cached_property
    def is_minority(self) -> np.ndarray:
        masks = [group.mask for group in self.groups if group.kind == "minority"]
        return np.logical_or.reduce([self.is_edited, *masks])

    @cached_property
    def context_classes(self) -> np.ndarray:
        """The classes that have natural counterexamples."""
        return np.unique(self.labels[self.is_minority & ~self.is_edited])

    @cached_property
    def is_atypical(self) -> np.ndarray:
        """The minority, and the examples of `context_classes` whose context is unclear.

        If those outnumber the minority, most were never scored and are typical, so they are excluded.
        """
        is_grouped = np.logical_or.reduce([group.mask for group in self.target_groups])
        is_unclear = np.isin(self.labels, self.context_classes) & ~is_grouped
        return self.is_minority | (is_unclear & (is_unclear.sum() <= self.is_minority.sum()))

    @cached_property
    def target_groups(self) -> list[Group]:
        """The groups whose worst accuracy is maximized: those of the shortcuts, or else the classes."""
        return [group for group in self.groups if group.kind != "class"] or list(self.groups)

    def split_folds(self, mask: np.ndarray, fold_count: int, random: np.random.Generator) -> list[np.ndarray]:
        """Partition `mask` into masks, stratified by label and minority. An edit stays with its origin."""
        indices = random.permutation(np.flatnonzero(mask & ~self.is_edited))
        indices = indices[np.lexsort((self.labels[indices], self.is_minority[indices]))]
        folds = np.full(len(mask), -1)
        folds[indices] = np.arange(len(indices)) % fold_count
        return [mask & (folds[self.origins] == fold) for fold in range(min(fold_count, len(indices)))]
