"""The training loop for all fine-tuning: Adam with a linear warm-up and a linear decay to zero."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.pruning.stages import LossTarget
from whyserve_server.graph.tf_internals import make_callable

v1 = tf.compat.v1

_WARM_UP_STEPS = (
    50  # Adam's first updates have full magnitude, and would undo a least-squares initialization.
)


class ParameterGroup(NamedTuple):
    """Variables whose learning rate is multiplied by `scale`, usually their RMS value.

    Only the entries where `mask` broadcasts to true are updated.
    """

    variables: Sequence[tf.Variable]
    scale: float
    mask: np.ndarray | None = None


class Trainer:
    """Minimizes the cross-entropy of `logits` over the variables in `groups`. All others stay frozen.

    Construct it with the session's graph as the default graph.

    Args:
        session: Holds the variables, already initialized.
        inputs: The placeholders that `logits` depends on.
        logits: float32 [batch, outputs].
        groups: Groups that the loss does not depend on are skipped.
        decision_rule: Selects softmax or sigmoid cross-entropy.
        targets: The terms of the loss, variable with a row for every example.
        example_weights: [examples]. Multiplies variable example's cross-entropy.
        penalty: A scalar that is added to the loss.
        beta2, epsilon: Adam's hyperparameters.
    """

    def __init__(
        self,
        session: Any,
        inputs: Sequence[tf.Tensor],
        logits: tf.Tensor,
        groups: Sequence[ParameterGroup],
        decision_rule: DecisionRule,
        targets: Sequence[LossTarget],
        *,
        example_weights: np.ndarray | None = None,
        penalty: tf.Tensor | float = 0.0,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        self._supervision = [target.probabilities for target in targets]
        self._supervision += [] if example_weights is None else [example_weights]
        batch = [v1.placeholder(tf.float32, [None, *array.shape[1:]]) for array in self._supervision]
        loss = penalty
        for (_, weight, temperature), probabilities in zip(targets, batch, strict=False):
            losses = _compute_cross_entropy(decision_rule, logits / temperature, probabilities)
            loss += weight * tf.reduce_mean(losses if example_weights is None else losses * batch[-1])

        variables = [variable for group in groups for variable in group.variables]
        gradients = {
            variable.ref(): tf.convert_to_tensor(gradient)
            for variable, gradient in zip(variables, tf.gradients(loss, variables), strict=True)
            if gradient is not None
        }
        self.variables: list[tf.Variable] = [reference.deref() for reference in gradients]
        learning_rate, updates = v1.placeholder(tf.float32, []), []
        backward_pass = tf.group(list(gradients.values()))  # Updates are in place, so they must wait for it.
        known_count = len(v1.global_variables())
        for group_variables, scale, mask in groups:
            if pairs := [
                (gradients[variable.ref()], variable)
                for variable in group_variables
                if variable.ref() in gradients
            ]:
                if mask is not None:
                    pairs = [(gradient * np.float32(mask), variable) for gradient, variable in pairs]
                optimizer = v1.train.AdamOptimizer(learning_rate * scale, beta2=beta2, epsilon=epsilon)
                with tf.control_dependencies([backward_pass]):
                    updates.append(optimizer.apply_gradients(pairs))
        session.run(v1.variables_initializer(v1.global_variables()[known_count:]))
        self._run_step = make_function(session, [learning_rate, *inputs, *batch], [], [tf.group(updates)])

    def fit(
        self,
        batches: Iterable[np.ndarray],
        load_inputs: Callable[[np.ndarray], Sequence[np.ndarray]],
        get_learning_rate: Callable[[int, int, float], float],
        update_progress: Callable[[int, int], float],
    ) -> int:
        """Train until the progress reaches 1, and return the number of examples seen.

        Args:
            batches: Example indices, one array per step.
            load_inputs: Maps a batch to the values of `inputs`.
            get_learning_rate: Maps (step from 1, batch size, progress) to the rate before warm-up and decay.
            update_progress: Maps (steps done, examples seen) to the progress, from 0 to 1.
        """
        example_count, progress = 0, 0.0
        for step, indices in enumerate(batches, 1):
            schedule = np.float32(min(step / _WARM_UP_STEPS, 1 - progress))
            learning_rate = schedule * np.float32(get_learning_rate(step, len(indices), progress))
            self._run_step(
                learning_rate, *load_inputs(indices), *(array[indices] for array in self._supervision)
            )
            example_count += len(indices)
            if (progress := update_progress(step, example_count)) >= 1:
                break
        return example_count


def make_function(
    session: Any,
    feeds: Sequence[tf.Tensor],
    fetches: Sequence[tf.Tensor],
    targets: Sequence[tf.Operation] = (),
) -> Callable[..., list[np.ndarray]]:
    """Like `make_callable`, but takes tensors and ops, and casts variable argument to its feed's dtype."""
    call = make_callable(session, *([item.name for item in items] for items in (feeds, fetches, targets)))
    dtypes = [tensor.dtype.as_numpy_dtype for tensor in feeds]
    return lambda *values: call(*map(np.asarray, values, dtypes, strict=True))


def _compute_cross_entropy(decision_rule: DecisionRule, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    if decision_rule.threshold is None:
        return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=targets).loss
    return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), 1)
