"""Allocates pruning across layers, greedily by saliency per unit of cost saved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from whyserve_explainers.pruning.dependency_graph import Consumer, CostTerm, DependencyGraph, Network, is_kept
from whyserve_explainers.pruning.elimination import compute_removal_order, refit_weight
from whyserve_explainers.pruning.moments import Moments

MIN_UNITS = 2  # An axis of size 1 is broadcast or squeezed, which would change the graph's behaviour.
# (minimum width, step size). SIMD units process 8 or 16 values at once, so widths between steps save little
# time.
_WIDTH_STEPS = ((512, 32), (32, 16), (16, 8), (0, 1))
_SIZE_WEIGHT = 0.3  # Weight of the parameter count in the cost. The remainder is inference time.


class CostModel:
    """Evaluates a sum of `CostTerm`s for arbitrary layer widths."""

    def __init__(self, dependencies: DependencyGraph, terms: Sequence[CostTerm]) -> None:
        unit_layers, layer_count = (
            np.append(dependencies.unit_layers, len(dependencies.layers)),
            len(dependencies.layers) + 1,
        )
        terms = [term for term in terms if term.amount]  # Keras 2 has empty arrays in its LayerNorm.
        self._original_widths = np.append(np.bincount(dependencies.unit_layers), 1)
        self._amounts = np.array([term.amount for term in terms])
        # [terms, axes, layers]: each layer's fraction of each axis. The last layer is for UNPRUNABLE.
        self._layer_fractions = np.zeros((len(terms), max(len(term.axes) for term in terms), layer_count))
        self._layer_fractions[..., -1] = 1
        for layer_fractions, term in zip(self._layer_fractions, terms, strict=True):
            for index, axis in enumerate(term.axes):
                layer_fractions[index] = np.bincount(unit_layers[axis], minlength=layer_count) / len(axis)

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        """Map `widths` [..., layers] to costs [...]."""
        keep_ratios = np.concatenate([widths, np.ones((*widths.shape[:-1], 1))], -1) / self._original_widths
        return np.tensordot(keep_ratios, self._layer_fractions, (-1, -1)).prod(-1) @ self._amounts


def build_cost_model(original: Network) -> CostModel:
    """Return a weighted sum of inference time and parameter count, normalized to 1 for `original`."""
    dependencies = original.dependencies
    sizes = [CostTerm(original.weights[name].size, axes) for name, axes in dependencies.axes.items()]
    terms = []
    for weight, component_terms in (_SIZE_WEIGHT, sizes), (1 - _SIZE_WEIGHT, dependencies.compute_terms):
        total = sum(term.amount for term in component_terms)
        terms += [replace(term, amount=weight * term.amount / total) for term in component_terms]
    return CostModel(dependencies, terms)


class UnitPruner:
    """Builds pruned copies of `network`. `moments` is keyed by each consumer's (weight, axis)."""

    def __init__(
        self,
        network: Network,
        moments: Mapping[tuple[str, int], Moments],
        on_layer: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self._network, self._moments, self._orders, self._cumulative_saliencies = network, moments, [], []
        for layer in range(len(network.widths)):
            on_layer(layer, len(network.widths))
            order, saliencies = compute_removal_order(network.get_layer_units(layer), list(moments.values()))
            self._orders.append(order)
            self._cumulative_saliencies.append(np.append(0, saliencies.cumsum()))
        for consumer_moments in moments.values():
            consumer_moments.release_gradients()

    def prune_network(self, cost: CostModel, keep_ratio: float) -> Network | None:
        """Return a copy with at most `keep_ratio` of the reducible cost, or None if none is reducible."""
        network = self._network
        widths = allocate_widths(network.widths, self._cumulative_saliencies, cost, keep_ratio)
        if (widths == network.widths).all():
            return None
        keep_mask, weights = network.keep_mask.copy(), dict(network.weights)
        for order, removed_count in zip(self._orders, network.widths - widths, strict=True):
            keep_mask[order[:removed_count]] = False
        for (name, axis), moments in self._moments.items():
            if not (column_mask := is_kept(keep_mask, moments.units)).all():
                weights[name] = refit_weight(weights[name], axis, moments, column_mask)
        return replace(network, weights=weights).slice_weights(keep_mask)


def create_moments(network: Network, consumers: Sequence[Consumer]) -> dict[tuple[str, int], Moments]:
    """Return empty accumulators keyed by (weight, axis), so consumers that share a weight share one."""
    return {
        (consumer.weight, consumer.axis): Moments(network.filter_axis(consumer.units))
        for consumer in consumers
    }


def allocate_widths(
    initial_widths: np.ndarray, saliencies: Sequence[np.ndarray], cost: CostModel, keep_ratio: float
) -> np.ndarray:
    """Return the new widths. `saliencies[layer][n]` is the cumulative saliency of removing n units."""
    widths, min_cost = initial_widths.copy(), float(cost(np.minimum(initial_widths, MIN_UNITS)))
    target_cost = min_cost + keep_ratio * (float(cost(initial_widths)) - min_cost)
    while (current_cost := float(cost(widths))) > target_cost and len(
        prunable_layers := np.flatnonzero(widths > MIN_UNITS)
    ):
        candidates = np.tile(widths, (len(prunable_layers), 1))
        saliency = np.empty(len(prunable_layers))
        for index, layer in enumerate(prunable_layers.tolist()):
            candidates[index, layer] = narrower = get_next_width(int(widths[layer]))
            saliency[index] = (
                saliencies[layer][initial_widths[layer] - narrower]
                - saliencies[layer][initial_widths[layer] - widths[layer]]
            )
        widths = candidates[(saliency / (current_cost - cost(candidates))).argmin()]
    return widths


def get_next_width(width: int) -> int:
    step = next(step for above, step in _WIDTH_STEPS if width > above)
    return (width - 1) // step * step
