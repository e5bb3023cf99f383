"""The `PruningBackend` for real graphs: evaluates pruned networks, and distills the original into them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import tensorflow as tf

from whyserve_explainers.pruning.allocation import create_moments
from whyserve_explainers.pruning.budget import Budget
from whyserve_explainers.pruning.dependency_graph import Network
from whyserve_explainers.pruning.iterative import TrainingBudget
from whyserve_explainers.pruning.moments import Moments
from whyserve_explainers.pruning.stages import build_distillation_targets
from whyserve_server.classifier.log_odds import LogitReader
from whyserve_server.classifier.model import Classifier
from whyserve_server.graph.channels.groups import ChannelAnalysis
from whyserve_server.graph.training.student import find_trainable_weights, open_student
from whyserve_server.graph.training.trainer import ParameterGroup, Trainer
from whyserve_server.jobs.context import JobContext
from whyserve_server.modality.base import Modality

_MOMENTS_BUDGET_FRACTION = 0.015  # Per size.
_MOMENTS_EXAMPLES = 8192  # Several per unit of a wide dense layer.
_MOMENTS_TEMPERATURE = 4.0  # Keeps the gradients of confident predictions from vanishing.
_MAX_BATCH_MULTIPLICATIONS, _MAX_BATCH_ACTIVATIONS = 3e10, 1.5e8  # Under a second per step, and 600 MB.
_MAX_BATCH_SIZE = 128  # Up to this size, per-step overhead dominates for a narrow network.
_BUCKET_BATCHES = 16  # Texts are sorted by length within this many batches, which avoids most padding.
# The learning rate, relative to a weight's RMS, is this factor times sqrt(examples / parameters). A network
# with far more parameters than examples would otherwise forget its pretraining.
_LEARNING_RATE_FACTOR, _MAX_LEARNING_RATE = 0.1, 0.05
# Weights drift with sqrt(steps). Longer runs use a lower learning rate, or units would saturate.
_FULL_RATE_STEPS = 1000
_MIN_BIAS_SCALE = 0.05  # Biases start near zero, but must still be updated.


class TrainingContext(Protocol):
    """`labels` has a class index for each of `modality.rows`, or -1."""

    job: JobContext
    model: Classifier
    modality: Modality
    labels: np.ndarray


@dataclass
class Distiller:
    """`teacher_logits` has the original's logits for `train_rows`. `max_rows` is the budget's sample size."""

    context: TrainingContext
    channels: ChannelAnalysis
    logit_reader: LogitReader
    train_rows: np.ndarray
    teacher_logits: np.ndarray
    validation_rows: np.ndarray
    budget: Budget
    max_rows: float
    rng: np.random.Generator

    def report_progress(self, stage: str, done: int, total: int) -> None:
        self.context.job.report_progress(stage, done, total)

    def predict_decisions(self, network: Network) -> np.ndarray:
        logits = self.predict_logits("Checking the limit", self.validation_rows, network)
        return self.context.model.scoring.decision_rule.predict_from_logits(logits)

    def predict_logits(self, stage: str, rows: np.ndarray, network: Network) -> np.ndarray:
        logits, done = np.empty((len(rows), self.teacher_logits.shape[1]), np.float32), 0
        with open_student(self.channels, network) as student:
            predict = student.make_function([self.logit_reader.read_logits(student.output)])
            for indices in self.context.modality.plan_batches(rows):
                logits[indices] = predict(*self.load_inputs(rows[indices]))[0][: len(indices)]
                self.report_progress(stage, done := done + len(indices), len(rows))
        return logits

    def estimate_moments(self, network: Network, stage: str) -> dict[tuple[str, int], Moments]:
        """The gradient moments are a Monte Carlo estimate of the Fisher information."""
        consumers = network.dependencies.consumers
        moments, total = create_moments(network, consumers), min(_MOMENTS_EXAMPLES, len(self.train_rows))
        with open_student(self.channels, network) as student:
            seed, logits = tf.compat.v1.placeholder(tf.float32), self.logit_reader.read_logits(student.output)
            gradients = tf.gradients(logits, student.consumer_inputs, seed, unconnected_gradients="zero")
            fetch = student.make_function(
                [*student.consumer_inputs, *map(tf.convert_to_tensor, gradients)], [seed]
            )
            done, deadline = 0, math.inf
            for indices in self._iter_batches():
                fetched = fetch(
                    *self.load_inputs(self.train_rows[indices]), self._sample_logit_gradients(indices)
                )
                for index, (consumer, op) in enumerate(zip(consumers, self.channels.consumers, strict=True)):
                    accumulator, last_axes = moments[consumer.weight, consumer.axis], range(-len(op.axes), 0)
                    values, value_gradients = (
                        np.float32(np.moveaxis(array, op.axes, last_axes)).reshape(
                            -1, accumulator.positions.size
                        )
                        for array in fetched[index :: len(consumers)]
                    )
                    accumulator.add_batch(values, value_gradients, self.rng)
                deadline = min(
                    deadline, self.budget.elapsed_seconds + _MOMENTS_BUDGET_FRACTION * self.budget.seconds
                )
                self.report_progress(stage, min(done := done + len(indices), total), total)
                if done >= total or self.budget.elapsed_seconds > deadline:
                    break
        return moments

    def retrain_network(
        self,
        network: Network,
        training_budget: TrainingBudget,
        stage: str,
        masks: Mapping[str, np.ndarray] | None = None,
    ) -> tuple[Network, float]:
        """If training diverges, `network` is returned unchanged.

        With `masks`, by weight name, only the entries that they select are trained, at the maximum rate.
        """
        deadline, start_time = self.budget.elapsed_seconds + training_budget.seconds, 0.0
        decision_rule, labels = self.context.model.scoring.decision_rule, self.context.labels[self.train_rows]
        weight_names = list(masks or find_trainable_weights(self.channels))

        def update_progress(_: int, example_count: int) -> float:
            nonlocal start_time
            # Graph construction counts against the budget, but does not advance the learning rate decay.
            start_time = start_time or self.budget.elapsed_seconds
            time_fraction = (self.budget.elapsed_seconds - start_time) / max(deadline - start_time, 1e-9)
            progress = max(example_count / (training_budget.epochs * len(self.train_rows)), time_fraction)
            self.report_progress(stage, min(int(100 * progress), 100), 100)
            return progress

        with open_student(self.channels, network) as student:
            groups = [
                ParameterGroup(
                    [student.variables[name]],
                    _compute_scale(self.channels.original.weights[name]),
                    masks[name] if masks else None,
                )
                for name in weight_names
            ]
            logits = self.logit_reader.read_logits(student.output)
            targets = build_distillation_targets(decision_rule, self.teacher_logits, labels)
            trainer = Trainer(
                student.session,
                student.inputs,
                logits,
                groups,
                decision_rule,
                targets,
                beta2=0.99,
                epsilon=1e-8,
            )
            parameter_count = sum(variable.shape.num_elements() for variable in trainer.variables)
            rate = _LEARNING_RATE_FACTOR * math.sqrt(
                min(len(self.train_rows), self.max_rows) / parameter_count
            )
            rate = training_budget.learning_rate_scale * (
                _MAX_LEARNING_RATE if masks else min(_MAX_LEARNING_RATE, rate)
            )

            def get_learning_rate(step: int, batch_size: int, progress: float) -> float:
                return rate * math.sqrt(
                    batch_size / self._batch_size * min(1, _FULL_RATE_STEPS * progress / step)
                )

            example_count = trainer.fit(
                self._iter_batches(),
                lambda indices: self.load_inputs(self.train_rows[indices]),
                get_learning_rate,
                update_progress,
            )
            trained = student.session.run({name: student.variables[name] for name in weight_names})
        if all(np.isfinite(value).all() for value in trained.values()):
            network = replace(network, weights={**network.weights, **trained})
        return network, example_count / len(self.train_rows)

    def load_inputs(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the values of the region's inputs for the data set's `rows`."""
        modality, graph, inputs = self.context.modality, self.context.model.graph, self.channels.region.inputs
        assert graph
        feeds = modality.runner.build_feeds(modality.rows[rows])
        return (
            [feeds[tensor] for tensor in inputs] if feeds.keys() >= set(inputs) else graph.run(inputs, feeds)
        )

    @cached_property
    def _batch_size(self) -> int:
        time_limit = max(_MAX_BATCH_MULTIPLICATIONS / self.channels.multiplication_count, 8)
        batch_size = min(_MAX_BATCH_SIZE, time_limit, _MAX_BATCH_ACTIVATIONS / self.channels.activation_count)
        return self.context.modality.fixed_batch_size or max(1, int(batch_size))

    def _iter_batches(self) -> Iterator[np.ndarray]:
        """Yield shuffled indices into `train_rows`, indefinitely."""
        modality, bucket_count = (
            self.context.modality,
            math.ceil(len(self.train_rows) / (_BUCKET_BATCHES * self._batch_size)),
        )
        while True:
            for bucket in np.array_split(self.rng.permutation(len(self.train_rows)), bucket_count):
                batches = list(modality.plan_batches(self.train_rows[bucket], self._batch_size))
                for index in self.rng.permutation(len(batches)):
                    yield modality.pad_batch(bucket[batches[index]])

    def _sample_logit_gradients(self, indices: np.ndarray) -> np.ndarray:
        """Return noise [batch, outputs] whose covariance is the Fisher information of the logits."""
        decision_rule = self.context.model.scoring.decision_rule
        probabilities = decision_rule.compute_probabilities(
            self.teacher_logits[indices] / _MOMENTS_TEMPERATURE
        )
        signs = self.rng.choice([-1.0, 1.0], probabilities.shape)
        if decision_rule.threshold is not None:
            return np.sqrt(probabilities * (1 - probabilities)) * signs
        noise = np.sqrt(probabilities) * self.rng.standard_normal(probabilities.shape)
        return noise - probabilities * noise.sum(axis=1, keepdims=True)


def _compute_scale(weight: np.ndarray) -> float:
    is_vector = weight.size == max(weight.shape, default=1)
    return max(math.sqrt(np.square(weight).mean()), _MIN_BIAS_SCALE * is_vector)
