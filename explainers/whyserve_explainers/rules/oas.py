"""OAS: the smallest sets of on and off units that activate an output for any state of the other units."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.special import logit

from whyserve_explainers.network.activations import Activation, ActivationType
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.rules.ruleset import Premise, Rule, Ruleset
from whyserve_explainers.rules.thresholds import compute_on_thresholds

ACTIVE_LOGIT = logit(0.8)  # The paper's level for an active output.
MAX_CANDIDATES_PER_CLASS = 2000  # The count is exponential in the units. The strongest are enumerated first.


def extract_oas_rules(
    values: np.ndarray,
    units: np.ndarray,
    output: Dense,
    activation: Activation,
    classes: np.ndarray,
    *,
    max_rules: int,
) -> tuple[Ruleset, bool]:
    """Return the rules, and whether a limit truncated them.

    Args:
        values: [rows, len(units)].
        units: The unit index of each column.
        output: The layer that maps `values` to logits.
        activation: The activation function that produced `values`.
        classes: [rows] predicted class indices, which order the rules.
        max_rules: The maximum number of rules.
    """
    thresholds = compute_on_thresholds(values, activation)
    is_on = values > thresholds
    off_level, on_level = _compute_off_on_levels(values, is_on, activation)
    # Softmax is shift-invariant, so only centred logits are meaningful.
    weights, biases = (
        DecisionRule().normalize_logits(output.weights),
        DecisionRule().normalize_logits(output.bias),
    )

    candidates: list[Rule] = []
    budget_reached = False
    for class_index, (column, bias) in enumerate(zip(weights.T, biases, strict=True)):
        when_off, when_on = column * off_level, column * on_level
        gains = np.abs(when_on - when_off)
        required_gain = ACTIVE_LOGIT - bias - np.minimum(when_off, when_on).sum()
        required_gain = max(required_gain, 1e-9)  # Even an output that is always active needs a premise.
        sets = list(
            itertools.islice(iter_smallest_subsets(gains, required_gain), MAX_CANDIDATES_PER_CLASS + 1)
        )
        budget_reached |= len(sets) > MAX_CANDIDATES_PER_CLASS
        premises = [
            Premise(int(unit), bool(on), float(threshold))
            for unit, on, threshold in zip(units, when_on > when_off, thresholds, strict=True)
        ]
        candidates += [
            Rule.from_conjunction([premises[index] for index in subset], class_index) for subset in sets
        ]
    ordered = _select_rules_greedily(candidates, units, is_on, classes, max_rules)
    return Ruleset(tuple(ordered)), budget_reached or len(candidates) > max_rules


def iter_smallest_subsets(gains: np.ndarray, required_gain: float) -> Iterator[list[int]]:
    """Yield every smallest set of indices whose gains sum to `required_gain` or more, largest gains first."""
    order = np.argsort(-gains, kind="stable")
    totals = np.concatenate([[0], np.cumsum(gains[order], dtype=np.float64)])

    def extend_subset(start: int, remaining_size: int, required_gain: float) -> Iterator[list[int]]:
        if not remaining_size:
            yield []
            return
        for index in range(start, len(order) - remaining_size + 1):
            if totals[index + remaining_size] - totals[index] < required_gain:
                return  # The remaining gains are smaller.
            for rest in extend_subset(
                index + 1, remaining_size - 1, required_gain - float(gains[order[index]])
            ):
                yield [int(order[index]), *rest]

    if totals[-1] >= required_gain:
        yield from extend_subset(0, int(np.searchsorted(totals, required_gain)), required_gain)


def _compute_off_on_levels(values: np.ndarray, is_on: np.ndarray, activation: Activation) -> np.ndarray:
    """Return the value that represents each unit when off and when on, as [2, units]."""
    if activation.function == ActivationType.SIGMOID:
        return np.array([[0.0], [1.0]]).repeat(values.shape[1], axis=1)
    sides = np.array([~is_on, is_on])
    counts = sides.sum(axis=1)
    return np.where(counts, (sides * values).sum(axis=1) / np.maximum(counts, 1), values.mean(axis=0))


def _select_rules_greedily(
    rules: list[Rule], units: np.ndarray, is_on: np.ndarray, classes: np.ndarray, count: int
) -> list[Rule]:
    """Select `count` rules, each with the highest precision on the rows that no earlier rule matches."""
    if not rules:
        return []
    column_of = {int(unit): index for index, unit in enumerate(units)}
    bits = np.packbits([~is_on.T, is_on.T], axis=2)
    matches = np.array(
        [np.bitwise_and.reduce([bits[int(p.on), column_of[p.unit]] for p in rule.premises]) for rule in rules]
    )
    in_class = {index: np.packbits(classes == index) for index in {rule.class_index for rule in rules}}
    correct_matches = matches & np.array([in_class[rule.class_index] for rule in rules])
    # The smaller `count` is, the more support a rule needs to be selected.
    pseudo_count = len(classes) / count / 2
    hits = np.array([correct_matches, matches])
    counts = np.bitwise_count(hits).sum(axis=2, dtype=np.int64)
    chosen: list[int] = []
    for _ in range(min(count, len(rules))):
        precision = counts[0] / (counts[1] + pseudo_count)
        precision[chosen] = -1
        chosen.append(int(precision.argmax()))
        touched = np.flatnonzero(hits[1, chosen[-1]])
        taken = hits[:, :, touched] & hits[1, chosen[-1], touched]
        counts -= np.bitwise_count(taken).sum(axis=2, dtype=np.int64)
        hits[:, :, touched] ^= taken
    return [rules[index] for index in chosen]
