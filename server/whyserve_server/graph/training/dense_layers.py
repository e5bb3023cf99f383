"""Fine-tunes a stack of dense layers on the cached outputs of a frozen backbone."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from whyserve_explainers.network.dense import Dense
from whyserve_explainers.pruning.stages import RetrainingPlan
from whyserve_server.graph.edits.dense_ops import apply_activation
from whyserve_server.graph.training.trainer import ParameterGroup, Trainer

v1 = tf.compat.v1


def fine_tune_layers(
    layers: Sequence[Dense], plan: RetrainingPlan, on_step: Callable[[int, int], None]
) -> list[Dense]:
    """Return trained copies of `layers`, which map `plan.original.inputs` to logits.

    Inputs are standardized during training. `on_step` receives (completed steps, total steps).
    """
    sample = plan.original.sample_inputs(plan.rows)
    mean = sample.mean(axis=0)
    scale = np.full_like(mean, np.sqrt(sample.var(axis=0).mean()) or 1)
    layers = [layers[0].fold_input_affine(scale, mean), *layers[1:]]

    def update_progress(step: int, _: int) -> float:
        on_step(step, plan.steps)
        return step / plan.steps

    # The ops are so small that scheduling them on other threads costs more than running them.
    with (
        tf.Graph().as_default(),
        v1.Session(config=v1.ConfigProto(inter_op_parallelism_threads=-1)) as session,
    ):
        values, groups = [v1.placeholder(tf.float32, [None, len(mean)])], []
        for layer in layers:
            weights, bias = (tf.Variable(array, dtype=tf.float32) for array in (layer.weights, layer.bias))
            values.append(apply_activation(layer.activation, tf.nn.bias_add(values[-1] @ weights, bias)))
            groups.append(ParameterGroup([weights, bias], np.sqrt(np.square(layer.weights).mean())))
        session.run(v1.global_variables_initializer())
        distance = tf.reduce_mean(tf.minimum(values[1], 1 - values[1]))
        Trainer(
            session,
            values[:1],
            values[-1],
            groups,
            plan.original.decision_rule,
            plan.targets,
            example_weights=plan.example_weights,
            penalty=plan.clarification * distance if plan.clarification else 0.0,
        ).fit(
            _iter_batches(plan),
            lambda rows: [(plan.original.inputs[rows] - mean) / scale],
            lambda *_: plan.learning_rate,
            update_progress,
        )
        trained = zip(session.run([group.variables for group in groups]), layers, strict=True)
    first, *head = (Dense(weights, bias, layer.activation) for (weights, bias), layer in trained)
    return [first.fold_input_affine(1 / scale, -mean / scale), *head]


def _iter_batches(plan: RetrainingPlan) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(plan.seed)
    while True:
        yield from np.array_split(rng.permutation(plan.rows), math.ceil(len(plan.rows) / plan.batch_size))
