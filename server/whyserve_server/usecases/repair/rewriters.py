"""The two ways to change a model: replacing its last dense layer, and fine-tuning its graph."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import logit

from whyserve_explainers.network.dense import Dense
from whyserve_explainers.pruning.budget import Budget
from whyserve_explainers.pruning.dependency_graph import Network
from whyserve_explainers.pruning.iterative import TrainingBudget
from whyserve_server.classifier.log_odds import LogitReader
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.scoring import Scoring
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.channels.groups import ChannelAnalysis, analyze_channels
from whyserve_server.graph.channels.pruned_graph import build_pruned_model
from whyserve_server.graph.dense_head import read_dense_head
from whyserve_server.graph.edits.dense_swap import DenseSwap
from whyserve_server.graph.edits.nodes import GraphEdit
from whyserve_server.graph.inlined import LOOKUPS, InlinedGraph, UnsupportedGraph, describe_op, find_ancestors
from whyserve_server.graph.training.student import find_trainable_weights
from whyserve_server.usecases.audit.exclusive_classes import build_two_class_head
from whyserve_server.usecases.prune.distillation import Distiller
from whyserve_server.usecases.repair.context import MIN_ROWS, RepairContext

EMBEDDINGS, FINE_TUNING = "embeddings", "fine-tuning"

# Fine-tuning takes one epoch, about as long as an audit. A small network gets more, within these limits.
_MAX_EPOCHS, _MAX_EXAMPLES, _MAX_MULTIPLICATIONS = 20, 25_000, 3e11
_JOB_TIMEOUT_FRACTION = 0.3
_PROBE_EDITS, _MIN_INSERTIONS = 400, 8  # Each of 20 triggers is in about 20 of these edits.


def to_class_logits(logits: np.ndarray, scoring: Scoring) -> np.ndarray:
    """Convert [rows, outputs] to [rows, classes], whose argmax is the prediction."""
    if scoring.kind == "softmax":
        return logits
    return build_two_class_head([Dense(np.ones((1, 1)), np.zeros(1))], threshold=scoring.threshold)[0](logits)


class HeadRewriter:
    """`original` maps the values of the tensor `input_name` to class logits.

    The constructor raises UnusableModel if the last layer cannot be replaced.
    """

    def __init__(self, model: Classifier) -> None:
        assert model.graph
        try:
            last = read_dense_head(model.graph)[-1]
        except UnsupportedGraph as error:
            raise UnusableModel("NOT_REPAIRABLE", f"It has no dense head: {error}.") from error
        if last.matmul.type != "MatMul":
            raise UnusableModel("NOT_REPAIRABLE", f"Its last layer is {describe_op(last.matmul)}.")
        self._scoring, self._swap = model.scoring, DenseSwap(model.graph, model.signature, "head", [last])
        self.input_name, (self.original,) = self._swap.inputs.name, self._swap.layers
        if self._scoring.kind == "binary":
            (self.original,) = build_two_class_head([self.original], threshold=self._scoring.threshold)

    def build_edit(self, head: Dense) -> GraphEdit:
        if self._scoring.kind == "binary":
            head = Dense(np.diff(head.weights), np.diff(head.bias) + logit(self._scoring.threshold))
        return self._swap.build_edit([head])


class NetworkRewriter:
    """Distills the original into itself, with each edited example taught the logits of its origin."""

    def __init__(
        self, context: RepairContext, origins: np.ndarray, logits: np.ndarray, random: np.random.Generator
    ) -> None:
        """`origins` is as in `Examples`, and `logits` is the original's [examples, outputs]."""
        self._context, self._origins, self._logits, self._random = context, origins, logits, random
        self._networks: dict[str, Network] = {}

    def train_network(self, method: str, train: np.ndarray, predicted: np.ndarray) -> np.ndarray | None:
        """Train on the indices `train`, and return the class logits of the indices `predicted`.

        Returns None if `method` is EMBEDDINGS and the
        edits add no trainable embedding row.
        """
        context, channels, masks = self._context, self._channels, None
        if method == EMBEDDINGS and not (masks := self._find_inserted_rows(train)):
            return None
        if not (masks or find_trainable_weights(channels)):
            raise UnusableModel("NOT_REPAIRABLE", "It has no trainable weights.")
        seconds = _JOB_TIMEOUT_FRACTION * context.job.settings.job_seconds
        distiller = Distiller(
            context,
            channels,
            self._logit_reader,
            train,
            self._logits[self._origins[train]],
            predicted,
            Budget(seconds, seconds),
            len(train),
            self._random,
        )
        example_count = min(_MAX_EXAMPLES, _MAX_MULTIPLICATIONS / max(channels.multiplication_count, 1))
        epochs = float(np.clip(example_count / len(train), 1, _MAX_EPOCHS))
        # Gradient descent alone makes a large row's components cancel, which still hides the other words.
        weights = channels.original.weights
        reset = {
            name: np.where(mask, weights[name].mean(axis=0), weights[name])
            for name, mask in (masks or {}).items()
        }
        network, _ = distiller.retrain_network(
            replace(channels.original, weights={**weights, **reset}),
            TrainingBudget(epochs, seconds),
            "Training the triggers' embeddings" if masks else "Fine-tuning",
            masks,
        )
        self._networks[method] = network
        logits = distiller.predict_logits("Measuring the fine-tuned model", predicted, network)
        return to_class_logits(logits, context.model.scoring)

    def build_edit(self, method: str) -> GraphEdit:
        return build_pruned_model(self._channels, self._networks[method])

    @property
    def _graph(self) -> InlinedGraph:
        assert self._context.model.graph
        return self._context.model.graph

    @cached_property
    def _logit_reader(self) -> LogitReader:
        return LogitReader(self._graph, self._context.model.scoring)

    @cached_property
    def _channels(self) -> ChannelAnalysis:
        self._context.job.report_progress("Reading the graph")
        batches = self._context.modality.select_dissimilar_batches(np.arange(MIN_ROWS))
        return analyze_channels(self._graph, self._logit_reader.top, list(map(self._build_feeds, batches)))

    def _build_feeds(self, indices: np.ndarray) -> dict[Any, np.ndarray]:
        modality = self._context.modality
        return modality.runner.build_feeds(modality.rows[indices])

    def _find_inserted_rows(self, train: np.ndarray) -> dict[str, np.ndarray]:
        """Map each embedding table's name to a mask [rows, 1] of the rows that edits use far more often."""
        region, weights, masks = self._channels.region, self._channels.original.weights, {}
        edited = self._random.permutation(train[self._origins[train] != train])[:_PROBE_EDITS]
        for lookup in (op for op in region.weighted if op.type in LOOKUPS and op in region.ops):
            tables = [op for op in find_ancestors([lookup.inputs[0].op]) if op.name in weights]
            if len(tables) != 1 or tables[0] in region.frozen or weights[tables[0].name].dtype != np.float32:
                continue
            row_count = len(weights[tables[0].name])
            after, before = (
                self._count_lookups(lookup.inputs[1], indices, row_count)
                for indices in (edited, self._origins[edited])
            )
            if (mask := after >= 2 * before + _MIN_INSERTIONS).any():
                masks[tables[0].name] = mask.reshape(-1, *[1] * (weights[tables[0].name].ndim - 1))
        return masks

    def _count_lookups(self, ids: tf.Tensor, indices: np.ndarray, row_count: int) -> np.ndarray:
        counts = np.zeros(row_count, int)
        for batch in self._context.modality.plan_batches(indices):
            values = np.ravel(self._graph.run(ids, self._build_feeds(indices[batch])))
            counts += np.bincount(values[(values >= 0) & (values < row_count)], minlength=row_count)
        return counts
