"""Finds sufficient and necessary n-grams by ablating filters.

Ablating an n-gram subtracts one vector, its effect, from the first dense layer's pre-activations. The
candidates are the positive n-grams, by descending relevance.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from whyserve_explainers.local.lrp.head import compute_logits

# The exhaustive search stops at this many multiplications, or trials, whichever comes first.
_MAX_MULTIPLICATIONS, _MIN_TRIALS, _MAX_TRIALS = 500_000, 200, 2_000
# Effects are subtracted in float32, so a margin below this fraction of the logits is a tie, not a decision.
_TIE_TOLERANCE = 1e-5
_UNUSED_INDEX = np.int64(0)  # For calls with sign 0. A literal 0 makes Numba compile a second specialization.


class AblationState(NamedTuple):
    """The decision is that `output` is the argmax or, if `side` is ±1, on that side of `logit_threshold`."""

    layers: np.ndarray
    parameters: np.ndarray
    effects: np.ndarray
    logits: np.ndarray
    buffer: np.ndarray
    output: int
    side: int
    logit_threshold: float
    tie_tolerance: float


@njit(cache=True, fastmath=True)
def mark_sets(
    ngrams: np.ndarray,
    groups: np.ndarray,
    trace: np.ndarray,
    ablated_features: np.ndarray,
    first_weights: np.ndarray,
    layers: np.ndarray,
    parameters: np.ndarray,
    output: int,
    side: int,
    logit_threshold: float,
    greedy: bool,
) -> tuple[int, bool, int, np.ndarray]:
    """Set the `sufficient` and `necessary` flags of `ngrams` in place.

    Returns the sufficient set's size (-1 if there is none), whether it is proved smallest, the candidate
    count and, only for an empty set, the logits with all candidates ablated.
    """
    # The decision that a label is off is supported by the n-grams with negative relevance.
    is_reversed = side < 0 and layers[-1].units > 1
    candidates, sign = (ngrams[::-1], -1.0) if is_reversed else (ngrams[::1], 1.0)
    support, count = np.empty(len(candidates)), 0
    while count < len(candidates) and sign * candidates[count].relevance > 0:
        support[count] = sign * candidates[count].relevance
        count += 1
    units = first_weights.shape[1]
    effects = np.zeros((count + 1, units), np.float32)
    for f, rank in enumerate(groups):
        candidate = len(ngrams) - 1 - rank if is_reversed else rank
        if rank >= 0 and candidate < count:
            amount = trace[1, 0, f] - ablated_features[f]
            for unit in range(units):
                effects[candidate, unit] += amount * first_weights[f, unit]

    buffers, pre_activations = np.empty((2, trace.shape[2]), np.float32), trace[0, 1][:units]
    tie_tolerance = 0.0
    for logit in trace[0, -1]:
        tie_tolerance = max(tie_tolerance, _TIE_TOLERANCE * abs(logit))
    state = AblationState(
        layers, parameters, effects, buffers[0], buffers[1], output, side, logit_threshold, tie_tolerance
    )
    # The unablated text is a tie, or the served model decided differently.
    if not _is_decision_preserved(state, pre_activations, _UNUSED_INDEX, 0.0):
        return -1, False, count, state.logits[:0]
    keep_mask = _remove_redundant(state, pre_activations, count, greedy)
    is_smallest = (
        False if greedy else _search_smallest_set(state, pre_activations, support[:count], keep_mask)
    )
    size = 0
    for candidate in range(count):
        size += keep_mask[candidate]
        candidates[candidate].sufficient = keep_mask[candidate]
        candidates[candidate].necessary = not _is_decision_preserved(state, pre_activations, candidate, -1.0)
    if size:
        return size, is_smallest, count, state.logits[:0]
    for unit in range(units):
        state.logits[unit] = pre_activations[unit]
    for candidate in range(count):
        for unit in range(units):
            state.logits[unit] -= effects[candidate, unit]
    _is_decision_preserved(state, state.logits[:units], _UNUSED_INDEX, 0.0)  # Writes `state.logits`.
    return size, is_smallest, count, state.logits[: layers[-1].units]


# Reference counting of the arrays would cost more than the computation.
@njit(cache=True, fastmath=True, _nrt=False)
def _is_decision_preserved(
    state: AblationState, pre_activations: np.ndarray, candidate: int, sign: float
) -> bool:
    """Return whether the decision holds with `sign` times `candidate`'s effect added to `pre_activations`."""
    logits = state.logits
    for unit in range(len(pre_activations)):
        logits[unit] = pre_activations[unit] + np.float32(sign) * state.effects[candidate, unit]
    compute_logits(logits, state.buffer, state.layers, state.parameters)
    if state.side:
        return (logits[state.output] - state.logit_threshold) * state.side > state.tie_tolerance
    outranking_count = 0
    for output in range(state.layers[-1].units):
        outranking_count += (
            output != state.output and logits[output] >= logits[state.output] - state.tie_tolerance
        )
    return outranking_count == 0


@njit(cache=True, fastmath=True)
def _remove_redundant(
    state: AblationState, pre_activations: np.ndarray, count: int, stop_at_first: bool
) -> np.ndarray:
    """Ablate candidates by ascending relevance while the decision is preserved, and return the keep mask.

    With `stop_at_first` this is Algorithm 1. Otherwise it repeats until the set is minimal.
    """
    keep_mask, pre_activations = np.ones(count, np.bool_), pre_activations.copy()
    has_dropped = True
    while has_dropped:
        has_dropped = False
        for candidate in range(count - 1, -1, -1):
            if not keep_mask[candidate]:
                continue
            if _is_decision_preserved(state, pre_activations, candidate, -1.0):
                keep_mask[candidate], has_dropped = False, True
                for unit in range(len(pre_activations)):
                    pre_activations[unit] -= state.effects[candidate, unit]
            elif stop_at_first:
                return keep_mask
    return keep_mask


@njit(cache=True, fastmath=True)
def _search_smallest_set(
    state: AblationState, pre_activations: np.ndarray, support: np.ndarray, keep_mask: np.ndarray
) -> bool:
    """Enumerate sets by ascending size within a budget, and write the best sufficient one to `keep_mask`.

    Returns whether no smaller set is sufficient. Among sets of equal size, the most relevant wins.
    """
    count, known_size, known_support = len(support), np.int64(0), 0.0
    for candidate in range(count):
        known_size += keep_mask[candidate]
        known_support += support[candidate] * keep_mask[candidate]
    if known_size == 0:
        return True
    baseline = pre_activations.copy()
    for candidate in range(count):
        for unit in range(len(pre_activations)):
            baseline[unit] -= state.effects[candidate, unit]
    if _is_decision_preserved(state, baseline, _UNUSED_INDEX, 0.0):
        keep_mask[:] = False
        return True
    cost = len(pre_activations) + len(state.parameters) - state.layers[0].bias
    budget = min(max(_MAX_MULTIPLICATIONS // cost, _MIN_TRIALS), _MAX_TRIALS) + count
    set_count = 1.0
    for size in range(1, known_size):
        set_count = set_count * (count - size + 1) / size
        if set_count > budget:
            return False
        budget -= int(set_count)
        if _search_sets_of_size(state, baseline, support, size, 0.0, int(set_count), keep_mask):
            return True
    _search_sets_of_size(state, baseline, support, known_size, known_support, budget, keep_mask)
    return True


@njit(cache=True, fastmath=True)
def _search_sets_of_size(
    state: AblationState,
    baseline: np.ndarray,
    support: np.ndarray,
    size: int,
    best_support: float,
    budget: int,
    keep_mask: np.ndarray,
) -> bool:
    """Branch and bound over sets of `size` members whose support can exceed `best_support`."""
    members = np.full(size, -1)
    partial = np.empty((size, len(baseline)), np.float32)
    for unit, total in enumerate(baseline):
        partial[0, unit] = total
    partial_support = np.zeros(size)
    depth, has_improved = 0, False
    while depth >= 0 and budget > 0:
        members[depth] += 1
        candidate, missing = members[depth], size - depth
        upper_bound = partial_support[depth]
        for following in range(candidate, min(candidate + missing, len(support))):
            upper_bound += support[following]
        if candidate + missing > len(support) or upper_bound <= best_support:
            depth -= 1
        elif missing > 1:
            for unit in range(len(baseline)):
                partial[depth + 1, unit] = partial[depth, unit] + state.effects[candidate, unit]
            partial_support[depth + 1], members[depth + 1] = (
                partial_support[depth] + support[candidate],
                candidate,
            )
            depth += 1
        else:
            budget -= 1
            if _is_decision_preserved(state, partial[depth], candidate, 1.0):
                has_improved, best_support = True, upper_bound
                keep_mask[:] = False
                for member in members:
                    keep_mask[member] = True
    return has_improved
