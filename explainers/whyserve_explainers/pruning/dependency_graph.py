"""The mapping between a network's units and its weights, and slicing of the weights by unit.

A unit is the smallest removable structure: a set of coupled channels, or an attention head. Unit indices are
global to the network. An `Axis` holds the unit index at each position of a tensor axis.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Axis = np.ndarray
UNPRUNABLE = -1
"""Marks an `Axis` position that is never pruned. As an index, it selects the entry after the last unit."""


@dataclass(frozen=True)
class Consumer:
    """A weight that sums over units. Its input features start at `axis`; `units` has each one's unit."""

    weight: str
    axis: int
    units: Axis


@dataclass(frozen=True)
class CostTerm:
    """A term of the network's cost, proportional to the size of each of `axes`."""

    amount: float
    axes: Sequence[Axis]


@dataclass(frozen=True)
class DependencyGraph:
    """A layer is a set of units on the same axes. `unit_layers` [units] indexes `layers`.

    `axes` has every axis of each weight. `compute_terms` sums to the time per example, in multiplications.
    `consumers` is in topological order.
    """

    layers: Sequence[str]
    unit_layers: np.ndarray
    axes: Mapping[str, Sequence[Axis]]
    consumers: Sequence[Consumer]
    compute_terms: Sequence[CostTerm]


@dataclass(frozen=True, eq=False)
class Network:
    """`keep_mask` [units] marks the remaining units. `weights` is already sliced to them."""

    dependencies: DependencyGraph
    weights: Mapping[str, np.ndarray]
    keep_mask: np.ndarray

    @cached_property
    def widths(self) -> np.ndarray:
        """The unit count of each layer."""
        return np.bincount(
            self.dependencies.unit_layers[self.keep_mask], minlength=len(self.dependencies.layers)
        )

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    def get_layer_units(self, layer: int) -> np.ndarray:
        return np.flatnonzero(self.keep_mask & (self.dependencies.unit_layers == layer))

    def filter_axis(self, axis: Axis) -> Axis:
        return axis[is_kept(self.keep_mask, axis)]

    def slice_weights(self, keep_mask: np.ndarray) -> Network:
        """Return a copy with only the units in `keep_mask`, without refitting."""
        weights = dict(self.weights)
        for name, axes in self.dependencies.axes.items():
            for axis_index, axis in enumerate(axes):
                if not (position_mask := is_kept(keep_mask, self.filter_axis(axis))).all():
                    weights[name] = weights[name].compress(position_mask, axis_index)
        return Network(self.dependencies, weights, keep_mask)


def is_kept(keep_mask: np.ndarray, axis: Axis) -> np.ndarray:
    return np.append(keep_mask, True)[axis]
