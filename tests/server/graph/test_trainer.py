"""The trainer, compared with Adam written in NumPy."""

from itertools import cycle

import numpy as np
import pytest
import tensorflow as tf

from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.pruning.stages import LossTarget
from whyserve_server.graph.training.trainer import ParameterGroup, Trainer

v1 = tf.compat.v1
STEP_COUNT, LEARNING_RATE, SCALE = 80, 0.1, 0.5


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_selected_weights_follow_reference_adam_and_others_stay_frozen(threshold, is_weighted):
    rng, rule = np.random.default_rng(0), DecisionRule(threshold)
    inputs, backbone, head = (rng.normal(size=shape).astype("f") for shape in [(20, 4), (4, 5), (5, 3)])
    target = LossTarget(rng.dirichlet(np.ones(3), 20), weight=0.7, temperature=2)
    example_weights = rng.uniform(0, 3, 20) if is_weighted else None
    batches = np.array_split(rng.permutation(20), 3)

    with tf.Graph().as_default(), v1.Session() as session:
        placeholder = v1.placeholder(tf.float32, [None, 4])
        frozen, trainable, unused = variables = [tf.Variable(array) for array in (backbone, head, head)]
        session.run(v1.global_variables_initializer())
        groups = [ParameterGroup([trainable], SCALE), ParameterGroup([unused], 1)]
        logits = placeholder @ frozen @ trainable
        trainer = Trainer(
            session, [placeholder], logits, groups, rule, [target], example_weights=example_weights
        )
        example_count = trainer.fit(
            cycle(batches),
            lambda rows: [inputs[rows]],
            lambda *_: LEARNING_RATE,
            lambda step, _: step / STEP_COUNT,
        )
        actual_backbone, actual_head, actual_unused = session.run(variables)

    expected, mean, variance = head.astype(float), 0, 0
    for step, rows in zip(range(1, STEP_COUNT + 1), cycle(batches)):
        features = inputs[rows] @ backbone
        errors = rule.compute_probabilities(features @ expected / 2) - target.probabilities[rows]
        errors *= example_weights[rows, None] if is_weighted else 1
        gradient = 0.7 / 2 * features.T @ errors / len(rows)
        mean, variance = 0.9 * mean + 0.1 * gradient, 0.999 * variance + 0.001 * gradient**2
        rate = LEARNING_RATE * SCALE * min(step / 50, 1 - (step - 1) / STEP_COUNT)
        expected -= rate * mean / (1 - 0.9**step) / np.sqrt(variance / (1 - 0.999**step))
    np.testing.assert_allclose(actual_head, expected, atol=1e-4)
    assert np.array_equal(actual_backbone, backbone) and np.array_equal(actual_unused, head)
    assert (example_count, len(trainer.variables)) == (26 * 20 + 14, 1)
