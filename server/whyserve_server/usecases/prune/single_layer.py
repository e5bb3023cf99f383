"""Prunes one dense layer. The backbone runs once, and the search uses its cached outputs."""

from typing import Any

import numpy as np

from whyserve.v1 import prune_pb2
from whyserve_explainers.batching import iter_batches
from whyserve_explainers.network.dense import forward
from whyserve_explainers.pruning.similarity import prune_by_similarity
from whyserve_explainers.pruning.size_search import search_min_units
from whyserve_explainers.pruning.stages import LayerToPrune, Stage
from whyserve_server.classifier.feature_layer import FeatureLayer
from whyserve_server.classifier.runner import Outputs
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.edits.dense_swap import DenseSwap
from whyserve_server.graph.training.dense_layers import fine_tune_layers
from whyserve_server.usecases.prune.context import PruningContext
from whyserve_server.usecases.prune.outcome import (
    MIN_EXAMPLES,
    PruningOutcome,
    Splits,
    StageResult,
    build_trial_message,
)

# The backbone's outputs are held in memory. Above these limits, training uses a seeded sample.
MAX_TRAINING_EXAMPLES = 100_000
MAX_TRAINING_VALUES = 1 << 28
_CHECKED_ROWS = 64  # An incorrectly extracted layer differs on nearly every example.
_CHECKED_HOLDOUT_LABELS = 2000  # Enough to detect wrong labels before training.


class SingleLayerPruner:
    """Adds the method-specific fields to `result`."""

    def __init__(
        self, context: PruningContext, feature_layer: FeatureLayer, result: prune_pb2.PruneResult
    ) -> None:
        self.context, self.feature_layer, self.result = context, feature_layer, result
        self.options, self.model = context.options, context.model
        assert self.model.graph and feature_layer.dense_layer
        self.decision_rule = self.model.scoring.decision_rule
        self.swap = DenseSwap(
            self.model.graph,
            self.model.signature,
            feature_layer.name,
            [feature_layer.dense_layer, *feature_layer.head_layers],
        )

    def prune_model(self, splits: Splits) -> PruningOutcome:
        width, rng = len(self.swap.layers[0].weights), np.random.default_rng(self.options.seed)
        max_rows = max(MIN_EXAMPLES, min(MAX_TRAINING_EXAMPLES, MAX_TRAINING_VALUES // width))
        samples = [
            rng.permutation(np.flatnonzero(mask))[:count]
            for mask, count in (
                (splits.train, max_rows),
                (splits.validation, max_rows),
                (splits.holdout, _CHECKED_HOLDOUT_LABELS),
            )
        ]
        rows = np.sort(np.concatenate(samples))
        inputs = self._compute_inputs("Running the model", rows)
        is_finite_row = np.isfinite(inputs).all(axis=1)
        self._check_extracted_layers(rows[is_finite_row][:_CHECKED_ROWS])
        original = LayerToPrune(self.swap.layers, self.decision_rule, inputs, self.context.labels[rows])
        predicted = self.decision_rule.predict_classes(original.logits)
        self.result.notes.extend(self.context.check_original(rows[is_finite_row], predicted[is_finite_row]))

        split_masks = (splits.train[rows] & is_finite_row, splits.validation[rows] & is_finite_row)
        stages = [
            Stage("original", self.swap.layers),
            *self._run_method(original, *map(np.flatnonzero, split_masks)),
        ]
        finite_rows, decisions = self._predict_stages(stages, splits.rows, rows, inputs)
        counts = [
            self.swap.original_parameter_count,
            *(self.swap.count_model_parameters(pruned_stage.layers) for pruned_stage in stages[1:]),
        ]
        stage_results = [
            StageResult(stage.name, len(stage.layers[0].bias), count, stage_decisions, stage.origins)
            for stage, count, stage_decisions in zip(stages, counts, decisions, strict=True)
        ]
        self.result.layers.add(
            name=self.feature_layer.name, before=stage_results[0].units, after=stage_results[-1].units
        )
        return PruningOutcome(
            splits.filter_rows(finite_rows),
            stage_results,
            self.swap.build_edit(stages[-1].layers) if stages[1:] else None,
        )

    def _run_method(
        self, original: LayerToPrune, train_rows: np.ndarray, validation_rows: np.ndarray
    ) -> list[Stage]:
        options, result = self.options, self.result
        result.training_images, result.selection_images = len(train_rows), len(validation_rows)
        epochs = options.epochs if options.HasField("epochs") else None
        common: dict[str, Any] = {
            "epochs": epochs,
            "seed": options.seed,
            "progress": self.context.job.report_progress,
        }
        if options.method == prune_pb2.PRUNE_METHOD_SIMILARITY:
            thresholds = options.duplicate_threshold, options.complement_threshold
            return prune_by_similarity(original, fine_tune_layers, *thresholds, rows=train_rows, **common)
        search = search_min_units(
            original, fine_tune_layers, train_rows, validation_rows, max_loss=options.max_loss, **common
        )
        for units, evaluation, layers in search.trials:
            classes = self.model.scoring.classes
            result.trials.append(
                build_trial_message(evaluation, classes, units, self.swap.count_model_parameters(layers))
            )
        return search.stages

    def _compute_inputs(self, stage: str, rows: np.ndarray) -> np.ndarray:
        outputs = Outputs(probabilities=False, tensors=(self.swap.inputs.name,))
        return self.context.run_model(rows, outputs, stage).tensors[0]

    def _check_extracted_layers(self, rows: np.ndarray) -> None:
        """Check the extracted layer against the graph. Requesting its activations checks the head."""
        outputs = self.context.run_model(
            rows, Outputs(layer=self.feature_layer.name, tensors=(self.swap.inputs.name,))
        )
        (inputs,), units = outputs.tensors, outputs.activations
        tolerance = self.context.model.scoring.precision.activations_tolerance
        if not np.allclose(self.swap.layers[0](inputs), units, atol=tolerance * (1 + np.abs(units).max())):
            raise UnusableModel(
                "UNSUPPORTED_MODEL",
                f"The extracted layer `{self.feature_layer.name}` does not match the graph.",
            )

    def _predict_stages(
        self, stages: list[Stage], rows: np.ndarray, cached_rows: np.ndarray, inputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `rows` with finite outputs, and decisions [stages, those rows, outputs].

        `inputs` has the backbone's outputs for `cached_rows`.
        """
        finite_rows, decisions = [], []
        for batch in iter_batches(rows, inputs.shape[1]):
            values = inputs[np.searchsorted(cached_rows, batch).clip(max=len(cached_rows) - 1)]
            if (is_new := ~np.isin(batch, cached_rows)).any():
                values[is_new] = self._compute_inputs("Measuring each stage", batch[is_new])
            finite_rows.append(batch[is_finite := np.isfinite(values).all(axis=1)])
            decisions.append(
                [
                    self.decision_rule.predict_from_logits(forward(stage.layers, values[is_finite]))
                    for stage in stages
                ]
            )
        return np.concatenate(finite_rows), np.concatenate(decisions, axis=1)
