"""Iterative pruning and fine-tuning of a whole network, under an accuracy constraint and a time budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from whyserve_explainers.pruning.accuracy_constraint import AccuracyConstraint, ConstraintResult
from whyserve_explainers.pruning.allocation import UnitPruner, build_cost_model
from whyserve_explainers.pruning.budget import Budget
from whyserve_explainers.pruning.dependency_graph import Network
from whyserve_explainers.pruning.moments import Moments

INITIAL_KEEP_RATIO = 0.7  # Of the cost, per step. Saliency estimates hold only for moderate steps.
_MAX_KEEP_RATIO = 0.93  # A smaller step is below the validation noise.
# Fractions of the total budget and of the remaining budget.
_SHORT_BUDGET_FRACTION, _LONG_BUDGET_FRACTION = 0.06, 0.55
_NONE, _SHORT, _LONG = range(3)


@dataclass(frozen=True)
class TrainingBudget:
    """Fine-tuning stops after `epochs` or `seconds`, whichever comes first."""

    epochs: float
    seconds: float
    learning_rate_scale: float = 1.0


class PruningBackend(Protocol):
    """Runs and trains networks on the data set. `stage` is the name under which progress is reported."""

    def estimate_moments(self, network: Network, stage: str) -> Mapping[tuple[str, int], Moments]: ...

    def retrain_network(
        self, network: Network, training_budget: TrainingBudget, stage: str
    ) -> tuple[Network, float]:
        """Return the fine-tuned network and the number of epochs run."""

    def predict_decisions(self, network: Network) -> np.ndarray:
        """Return boolean decisions [validation rows, outputs]."""

    def report_progress(self, stage: str, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class Trial:
    """One pruned size, with its last evaluation and the `epochs` of each fine-tuning run."""

    keep_mask: np.ndarray
    parameter_count: int
    evaluation: ConstraintResult
    epochs: tuple[float, ...]


@dataclass
class IterativePruner:
    """`epochs` is (short, long) fine-tuning length; 0 disables that level.

    After `run_search`, `best` is the smallest network that met the constraint.
    """

    best: Network
    backend: PruningBackend
    constraint: AccuracyConstraint
    budget: Budget
    epochs: tuple[float, float]
    trials: list[Trial] = field(default_factory=list)
    budget_exhausted: bool = False
    _learning_rate_scale: float = 1.0

    def run_search(self) -> None:
        """Halve the step when a size first needs long fine-tuning, and after each failed trial."""
        cost, original_count, keep_ratio = (
            build_cost_model(self.best),
            self.best.parameter_count,
            INITIAL_KEEP_RATIO,
        )
        unit_pruner, ranking_seconds, level, best_level = None, 0.0, _NONE, _LONG
        while keep_ratio <= _MAX_KEEP_RATIO:
            if (
                self.trials
                and self.budget.remaining_seconds
                < ranking_seconds + _SHORT_BUDGET_FRACTION * self.budget.seconds
            ):
                self.budget_exhausted = True
                break
            if unit_pruner is None:
                start_time, unit_pruner = self.budget.elapsed_seconds, self._rank_units()
                ranking_seconds = self.budget.elapsed_seconds - start_time
            if (network := unit_pruner.prune_network(cost, keep_ratio)) is None:
                break
            # Widths are quantized, so a smaller step can give the same mask.
            if self.trials and np.array_equal(network.keep_mask, self.trials[-1].keep_mask):
                keep_ratio = math.sqrt(keep_ratio)
                continue
            # Skip fine-tuning levels that were insufficient for a larger network.
            network, level = self._run_trial(
                network, level, f"Trying {network.parameter_count / original_count:.0%} of the weights"
            )
            if passed := self.trials[-1].evaluation.passed:
                self.best, unit_pruner, best_level = network, None, level
            if not passed or (level == _LONG and keep_ratio == INITIAL_KEEP_RATIO):
                keep_ratio = math.sqrt(keep_ratio)
            # After a failure the next size is larger, and may pass without retraining.
            level = min(level, _SHORT) if passed else _NONE
        del unit_pruner
        if (
            best_level != _LONG
            and self.epochs[1]
            and self.budget.remaining_seconds > _SHORT_BUDGET_FRACTION * self.budget.seconds
        ):
            self._fine_tune_best()

    def _rank_units(self) -> UnitPruner:
        moments = self.backend.estimate_moments(self.best, "Measuring the units")
        return UnitPruner(
            self.best, moments, lambda *counts: self.backend.report_progress("Ranking the units", *counts)
        )

    def _run_trial(self, network: Network, first_level: int, stage: str) -> tuple[Network, int]:
        """Fine-tune at increasing levels until the constraint is met. Return the network and last level."""
        epochs: tuple[float, ...] = ()
        max_expected_loss = math.inf
        levels = [level for level in (_SHORT, _LONG) if self.epochs[level - 1]]
        for level in [_NONE, *levels] if first_level == _NONE or not levels else levels:
            if level != _NONE:
                seconds = (
                    _SHORT_BUDGET_FRACTION * self.budget.seconds
                    if level == _SHORT
                    else _LONG_BUDGET_FRACTION * self.budget.remaining_seconds
                )
                network, epochs_run = self.backend.retrain_network(
                    network, TrainingBudget(self.epochs[level - 1], seconds, self._learning_rate_scale), stage
                )
                epochs += (epochs_run,)
            if (
                evaluation := self.constraint.evaluate_decisions(self.backend.predict_decisions(network))
            ).passed:
                break
            # Fine-tuning increased the loss, so the learning rate is too high.
            if evaluation.loss > max_expected_loss:
                self._learning_rate_scale /= 3
            max_expected_loss = evaluation.loss + 2 * evaluation.standard_error
        self.trials.append(Trial(network.keep_mask, network.parameter_count, evaluation, epochs))
        return network, level

    def _fine_tune_best(self) -> None:
        """Reduce the loss of a network that passed with little or no fine-tuning."""
        network, epochs_run = self.backend.retrain_network(
            self.best,
            TrainingBudget(self.epochs[1], self.budget.remaining_seconds, self._learning_rate_scale),
            "Retraining",
        )
        if (evaluation := self.constraint.evaluate_decisions(self.backend.predict_decisions(network))).passed:
            trial_index = max(index for index, trial in enumerate(self.trials) if trial.evaluation.passed)
            self.trials[trial_index] = replace(
                self.trials[trial_index],
                evaluation=evaluation,
                epochs=(*self.trials[trial_index].epochs, epochs_run),
            )
            self.best = network
