"""Prunes every prunable layer, within a CPU time budget."""

import math
from dataclasses import replace

import numpy as np

from whyserve.v1 import prune_pb2
from whyserve_explainers.network.merging import UnitGroup
from whyserve_explainers.pruning.accuracy_constraint import AccuracyConstraint, build_targets, sort_stratified
from whyserve_explainers.pruning.allocation import MIN_UNITS
from whyserve_explainers.pruning.budget import Budget
from whyserve_explainers.pruning.dependency_graph import is_kept
from whyserve_explainers.pruning.iterative import IterativePruner
from whyserve_server.classifier.log_odds import LogitReader
from whyserve_server.classifier.runner import Outputs
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.channels.groups import analyze_channels
from whyserve_server.graph.channels.pruned_graph import build_pruned_model
from whyserve_server.graph.edits.nodes import count_parameters
from whyserve_server.graph.inlined import is_weight
from whyserve_server.usecases.prune.context import PruningContext
from whyserve_server.usecases.prune.distillation import Distiller
from whyserve_server.usecases.prune.outcome import (
    MIN_EXAMPLES,
    PruningOutcome,
    Splits,
    StageResult,
    build_trial_message,
)

DEFAULT_MINUTES, LARGE_MODEL_MINUTES, LARGE_MODEL_MULTIPLICATIONS = 10, 20, 4e9
"""The default budget, and the budget above this many multiplications per example (ResNet-50)."""
_TEACHER_BUDGET_FRACTION = 0.1  # For the original's predictions. A larger data set is sampled.
_JOB_TIMEOUT_FRACTION = 0.8  # The remainder is for exporting and verifying the model.
_PROBE_EXAMPLES = 64  # Enough to time the model.
_MIN_SAMPLED_ROWS = 200  # Per split, regardless of the budget: with fewer, the metrics are meaningless.
# Examples seen. A small network has converged by then.
_SHORT_EXAMPLES, _LONG_EXAMPLES = 128 * 1000, 128 * 15_000
_SHORT_EPOCHS, _LONG_EPOCHS = 30, 200  # More would overfit a small data set.
_MAX_LISTED_REASONS = 3


class WholeNetworkPruner:
    """Adds the method-specific fields to `result`."""

    def __init__(self, context: PruningContext, result: prune_pb2.PruneResult) -> None:
        self.context, self.result, self.options, self.model = context, result, context.options, context.model
        assert self.model.graph
        self.graph, self.logit_reader = self.model.graph, LogitReader(self.model.graph, self.model.scoring)
        self._budget = Budget(0, _JOB_TIMEOUT_FRACTION * context.job.settings.job_seconds)
        self.rng = np.random.default_rng(self.options.seed)

    def prune_model(self, splits: Splits) -> PruningOutcome:
        pruner, distiller, splits, original = self.prepare_search(splits)
        channels, result, decision_rule = distiller.channels, self.result, self.model.scoring.decision_rule
        pruner.run_search()
        best, dependencies = pruner.best, pruner.best.dependencies
        total_count = count_parameters(channels.region.copies.nodes)
        stored = (channels.original.weights[op.name] for op in channels.region.weights if is_weight(op))
        other_count, features = (
            total_count - sum(weight.size for weight in stored),
            dependencies.consumers[-1].units,
        )
        for trial in sorted(pruner.trials, key=lambda trial: trial.parameter_count):
            units, classes = int(is_kept(trial.keep_mask, features).sum()), self.model.scoring.classes
            result.trials.append(
                build_trial_message(trial.evaluation, classes, units, other_count + trial.parameter_count)
            )
            result.trials[-1].epochs.extend(trial.epochs)
        for name, before, after in zip(
            dependencies.layers, channels.original.widths, best.widths, strict=True
        ):
            result.layers.add(name=name, before=before, after=after)
        if pruner.budget_exhausted:
            result.notes.append(
                "The search stopped at the time budget. A larger --budget may give a smaller model."
            )

        stages = [
            StageResult("original", len(features), total_count, decision_rule.predict_from_logits(original))
        ]
        if best is channels.original:
            return PruningOutcome(splits, stages, None)
        edit, kept_features = (
            build_pruned_model(channels, best),
            np.flatnonzero(is_kept(best.keep_mask, features)).tolist(),
        )
        name = (
            "retrained"
            if any(trial.epochs for trial in pruner.trials if trial.evaluation.passed)
            else "selected"
        )
        last = StageResult(
            name,
            len(kept_features),
            other_count + best.parameter_count,
            distiller.predict_decisions(best),
            list(map(UnitGroup, kept_features)),
        )
        return PruningOutcome(splits, [*stages, last], edit)

    def prepare_search(self, splits: Splits) -> tuple[IterativePruner, Distiller, Splits, np.ndarray]:
        """Also return the splits after sampling, and the original's logits for their rows."""
        context, options, result = self.context, self.options, self.result
        modality, decision_rule = context.modality, self.model.scoring.decision_rule
        probe_rows = self.rng.permutation(splits.rows)[:_PROBE_EXAMPLES]
        probe_rows = probe_rows[np.isfinite(self._predict_logits(probe_rows)).all(axis=1)]
        self._require_rows(probe_rows, 3)
        context.job.report_progress("Reading the graph")
        feeds = [
            modality.runner.build_feeds(modality.rows[rows])
            for rows in modality.select_dissimilar_batches(probe_rows)
        ]
        channels = analyze_channels(self.graph, self.logit_reader.top, feeds)
        result.left_whole.extend(
            prune_pb2.LeftWhole(**skipped._asdict()) for skipped in channels.skipped_layers
        )
        if not (channels.original.widths > MIN_UNITS).any():
            reasons = "".join(
                f" `{skipped.name}`: {skipped.reason}."
                for skipped in channels.skipped_layers[::-1][:_MAX_LISTED_REASONS]
            )
            message = f"`{self.model.name}` has no prunable layer.{reasons}"
            raise UnusableModel("NOT_PRUNABLE", self.model.add_import_advice(message))

        result.budget_minutes = options.budget_minutes or (
            LARGE_MODEL_MINUTES
            if channels.multiplication_count > LARGE_MODEL_MULTIPLICATIONS
            else DEFAULT_MINUTES
        )
        budget = replace(self._budget, seconds=60 * result.budget_minutes)
        start_time = budget.elapsed_seconds
        self._predict_logits(probe_rows)
        max_rows = (
            _TEACHER_BUDGET_FRACTION
            * budget.seconds
            * len(probe_rows)
            / (budget.elapsed_seconds - start_time)
        )
        rows = self._sample_rows(splits, max_rows)
        logits = self._predict_logits(rows)
        is_finite = np.isfinite(logits).all(axis=1)
        rows, logits, splits = rows[is_finite], logits[is_finite], splits.filter_rows(rows[is_finite])
        result.notes.extend(context.check_original(rows, decision_rule.predict_classes(logits)))

        is_train, is_validation = splits.train[rows], splits.validation[rows]
        self._require_rows(rows[is_train], MIN_EXAMPLES // 2)
        self._require_rows(rows[is_validation], 1)
        result.training_images, result.selection_images = int(is_train.sum()), int(is_validation.sum())
        distiller = Distiller(
            context,
            channels,
            self.logit_reader,
            rows[is_train],
            logits[is_train],
            rows[is_validation],
            budget,
            max_rows,
            self.rng,
        )
        decisions = decision_rule.predict_from_logits(logits[is_validation])
        constraint = AccuracyConstraint(
            decisions, build_targets(decisions, context.labels[rows[is_validation]]), options.max_loss
        )
        epochs = (0.0, float(options.epochs))
        if not options.HasField("epochs"):
            count = result.training_images
            epochs = min(_SHORT_EPOCHS, _SHORT_EXAMPLES / count), min(_LONG_EPOCHS, _LONG_EXAMPLES / count)
        return (
            IterativePruner(channels.original, distiller, constraint, budget, epochs),
            distiller,
            splits,
            logits,
        )

    def _predict_logits(self, rows: np.ndarray) -> np.ndarray:
        return self.context.run_model(rows, Outputs(probabilities=False, logits=True)).logits

    def _sample_rows(self, splits: Splits, max_rows: float) -> np.ndarray:
        if len(splits.rows) <= max_rows:
            return splits.rows
        samples: list[np.ndarray] = []
        for mask in splits.validation, splits.holdout, splits.train:
            count = max_rows - sum(map(len, samples)) if mask is splits.train else max_rows / 5
            rows = self.rng.permutation(np.flatnonzero(mask))
            if mask is not splits.holdout:  # The hold-out must keep the data's class distribution.
                rows = sort_stratified(rows, self.context.labels)
            samples.append(rows[: max(_MIN_SAMPLED_ROWS, math.ceil(count))])
        if len(rows := np.sort(np.concatenate(samples))) < len(splits.rows):
            self.result.notes.append(
                f"To meet the budget, {len(rows):,} of the {len(splits.rows):,} {self.context.modality.noun} "
                "were sampled at random. All metrics refer to that sample."
            )
        return rows

    def _require_rows(self, rows: np.ndarray, count: int) -> None:
        if len(rows) < count:
            raise InvalidInput(
                "NO_ANSWER",
                f"`{self.model.name}` has finite outputs for only {len(rows):,} of the sampled "
                f"{self.context.modality.noun}; at least {count:,} are required.",
            )
