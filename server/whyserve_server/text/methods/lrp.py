"""Explains a text CNN by layer-wise relevance propagation (LRP)."""

import numpy as np

from whyserve_explainers.local.explanation import Explanation
from whyserve_explainers.local.lrp.cnn import LrpOptions, TextCnn
from whyserve_explainers.network.decision import Decision
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph
from whyserve_server.text.context import TextContext
from whyserve_server.text.graph_cnn import extract_cnn
from whyserve_server.text.methods.base import Explain, TextMethod
from whyserve_server.text.preprocessing import PROBE_TEXTS
from whyserve_server.text.runner import TextRunner
from whyserve_server.text.tokenizers.base import Tokenizer


class Lrp(TextMethod):
    name = "lrp"
    specific_options = frozenset({"ratio", "epsilon", "greedy_search", "even_word_split"})
    unsupported_error = UnusableModel("NOT_A_CNN", "Not a supported text CNN")
    predicts_locally, supports_extra_inputs, runs_tensorflow = True, False, False
    removal_verb = "ablated"

    def __init__(self, runner: TextRunner, graph: InlinedGraph | None, predict: PredictFunction) -> None:
        super().__init__(runner, graph, predict)
        if graph is None or runner.tokenizer is None or runner.extraction_error:
            raise UnsupportedGraph(runner.extraction_error or "its files are not in the model root")
        if runner.preprocessor.needs_pair:
            raise UnsupportedGraph("it takes two texts")
        is_softmax = runner.scoring.kind == "softmax" and runner.scoring.activation != "sigmoid"
        self._cnn = cnn = extract_cnn(
            graph, "softmax" if is_softmax else "sigmoid", runner.tokenizer.padding.pad_id
        )
        _validate_cnn(cnn, runner, runner.tokenizer, predict)
        self._predict_graph = predict
        tokens = runner.tokenizer.tokenize(" ".join(PROBE_TEXTS * 3))
        cnn.explain(tokens, cnn.predict(tokens.ids), Decision(0), 0, LrpOptions())  # Compiles the kernels.

    def validate_input(self, context: TextContext) -> None:
        min_length = self._cnn.convolution.min_input_length
        if context.tokens and (length := len(context.tokens[0].ids)) < min_length:
            raise InvalidInput(
                "TEXT_TOO_SHORT",
                f"This model does not pad, and needs at least {min_length} tokens; got {length}.",
            )

    def predict(self, context: TextContext) -> tuple[np.ndarray, Explain]:
        assert context.tokens
        tokens = context.tokens[0]
        forward = self._cnn.predict(tokens.ids)

        def explain_prediction(decision: Decision, target: int, with_sets: bool) -> Explanation:
            return self._cnn.explain(
                tokens, forward, decision, target, context.options.lrp, with_sets=with_sets
            )

        # The extracted CNN computes in float32. It replaces TensorFlow only where rounding cannot show.
        scoring, probabilities = self.runner.scoring, forward.probabilities
        if scoring.precision.is_reduced or scoring.is_near_tie(probabilities):
            probabilities = self.runner.predict_probabilities([context.item], self._predict_graph)[0]
        return probabilities, explain_prediction


def _validate_cnn(cnn: TextCnn, runner: TextRunner, tokenizer: Tokenizer, predict: PredictFunction) -> None:
    """Compare the extracted CNN with the SavedModel on short, full-length and truncated texts."""
    if tokenizer.id_count > cnn.convolution.id_count:
        raise UnsupportedGraph(
            f"its vocabulary has {tokenizer.id_count} ids for {cnn.convolution.id_count} embedding rows"
        )
    random = np.random.default_rng(0)
    length, words = tokenizer.padding.length or 64, tokenizer.sample_words(random, 2000)
    sizes = [1, 2, 3, length - 1, length, length + 5, *random.integers(2, min(length, 20) + 2, 26)]
    texts = [*PROBE_TEXTS, *(" ".join(random.choice(words, size)) for size in sizes)]
    texts = [text for text in texts if len(tokenizer.tokenize(text).ids) >= cnn.convolution.min_input_length]
    passes = [cnn.predict(tokenizer.tokenize(text).ids) for text in texts]
    actual = np.array([forward.probabilities for forward in passes])
    expected, precision = runner.predict_probabilities(texts, predict), runner.scoring.precision
    max_logit = max(float(np.abs(cnn.get_logits(forward)).max()) for forward in passes)
    # Also compare logarithms. Otherwise any error that leaves a confident model confident would pass.
    is_exact = (expected > precision.min_probability) & (expected < 0.5)
    if runner.scoring.kind == "binary":
        is_exact[:, 0] &= expected[:, 0] > precision.min_complement
    logs_agree = np.allclose(
        np.log(actual[is_exact] + 1e-35),
        np.log(expected[is_exact]),
        rtol=1e-4,
        atol=precision.get_log_probability_tolerance(max_logit),
    )
    tolerance = precision.get_probability_tolerance(max_logit)
    if not (np.allclose(actual, expected, rtol=0, atol=tolerance) and logs_agree):
        raise UnsupportedGraph("the extracted layers do not reproduce the model's predictions")
