"""Magnitude pruning (Torch-Pruning's default), with whyserve's slicing and fine-tuning.

Every layer keeps the same fraction of its units: those with the largest L2 weight norm. Nothing is refitted.
It uses the same number of steps and epochs as whyserve's result, to reach an equal speed.
"""

import math
import time
from contextlib import ExitStack

import numpy as np

from whyserve.v1 import prune_pb2
from whyserve_explainers.pruning.allocation import MIN_UNITS, get_next_width
from whyserve_explainers.pruning.dependency_graph import Network
from whyserve_explainers.pruning.iterative import TrainingBudget
from whyserve_server.graph.training.student import open_student
from whyserve_server.jobs.context import JobContext
from whyserve_server.usecases.prune.context import PruningContext
from whyserve_server.usecases.prune.distillation import Distiller
from whyserve_server.usecases.prune.outcome import split_examples
from whyserve_server.usecases.prune.whole_network import WholeNetworkPruner

_BISECTION_STEPS, _TIMING_ROUNDS = 6, 7


def prune_by_magnitude(network: Network, widths: np.ndarray) -> Network:
    sizes = np.zeros(len(network.keep_mask) + 1)
    for name, axes in network.dependencies.axes.items():
        squares = np.square(network.weights[name])
        for index, axis in enumerate(axes):
            other_axes = tuple(other_index for other_index in range(len(axes)) if other_index != index)
            if squares.ndim > 1:  # Torch-Pruning leaves out biases too.
                np.add.at(sizes, network.filter_axis(axis), squares.sum(other_axes))
    keep_mask = np.zeros_like(network.keep_mask)
    for layer, width in enumerate(widths):
        units = network.get_layer_units(layer)
        keep_mask[units[np.argsort(-sizes[units])[:width]]] = True
    return network.slice_weights(keep_mask)


def compute_uniform_widths(original: Network, keep_ratio: float) -> np.ndarray:
    """Return `keep_ratio` of each width, rounded to the nearest width that whyserve would use."""
    widths = []
    for original_width in original.widths.tolist():
        candidate_widths = [original_width]
        while candidate_widths[-1] > MIN_UNITS:
            candidate_widths.append(get_next_width(candidate_widths[-1]))
        widths.append(min(candidate_widths, key=lambda width: abs(width - keep_ratio * original_width)))
    return np.array(widths)


def measure_time_ratio(distiller: Distiller, first_network: Network, second_network: Network) -> float:
    """Return the ratio of the first network's CPU time to the second's, over interleaved runs."""
    rows = distiller.validation_rows[:512]
    batches = list(distiller.context.modality.plan_batches(rows))
    inputs, min_seconds = distiller.load_inputs(rows[batches[len(batches) // 2]]), [math.inf] * 2
    with ExitStack() as stack:
        students = (
            stack.enter_context(open_student(distiller.channels, network))
            for network in (first_network, second_network)
        )
        calls = [student.make_function([student.output]) for student in students]
        for round_index in range(2 * _TIMING_ROUNDS):
            start_time = time.process_time()
            calls[round_index % 2](*inputs)
            min_seconds[round_index % 2] = min(min_seconds[round_index % 2], time.process_time() - start_time)
    return min_seconds[0] / min_seconds[1]


def run_magnitude_baseline(job: JobContext, result: prune_pb2.PruneResult) -> tuple[float, float, float]:
    """Return the baseline's speed-up, and its accuracy loss and disagreement rate on the same hold-out."""
    context = PruningContext(job)
    _, distiller, splits, logits = WholeNetworkPruner(context, prune_pb2.PruneResult()).prepare_search(
        split_examples(context)
    )
    original = network = distiller.channels.original
    same_widths, (fast, slow) = (
        prune_by_magnitude(original, np.array([layer.after for layer in result.layers])),
        (0.0, 1.0),
    )
    for _ in range(_BISECTION_STEPS):
        keep_ratio = (fast + slow) / 2
        is_as_fast = (
            measure_time_ratio(
                distiller,
                prune_by_magnitude(original, compute_uniform_widths(original, keep_ratio)),
                same_widths,
            )
            <= 1
        )
        fast, slow = (keep_ratio, slow) if is_as_fast else (fast, keep_ratio)

    steps = [trial for trial in reversed(result.trials) if trial.passed]
    for index, trial in enumerate(steps, 1):
        network = prune_by_magnitude(network, compute_uniform_widths(original, fast ** (index / len(steps))))
        for epochs in trial.epochs:
            network, _ = distiller.retrain_network(network, TrainingBudget(epochs, math.inf), "Retraining")
    rows, classes = np.flatnonzero(splits.holdout), context.model.scoring.decision_rule.predict_classes
    before, after = (
        classes(logits[splits.holdout[splits.rows]]),
        classes(distiller.predict_logits("Testing", rows, network)),
    )
    loss = np.mean(before == context.labels[rows]) - np.mean(after == context.labels[rows])
    return (
        result.speedup / measure_time_ratio(distiller, network, same_widths),
        float(loss),
        float(np.mean(before != after)),
    )
