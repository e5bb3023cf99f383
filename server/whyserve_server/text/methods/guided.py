"""Ranks words with one AttnLRP backward pass, and refines the top of the ranking by occlusion."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from whyserve_explainers.local.explanation import Explanation
from whyserve_explainers.local.guided import compute_ranking_agreement, explain_guided
from whyserve_explainers.local.perturbation import compute_log_odds
from whyserve_explainers.network.decision import Decision
from whyserve_server.classifier.model import PredictFunction
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.backward import has_attention
from whyserve_server.graph.inlined import InlinedGraph, UnsupportedGraph, get_weight_shape
from whyserve_server.graph.row_gradients import has_bfloat16
from whyserve_server.text.batching import MAX_SHORT_TEXT_TOKENS, get_batch_shape
from whyserve_server.text.context import Options, TextContext
from whyserve_server.text.embeddings import find_embedding_lookups, find_table_source
from whyserve_server.text.methods.base import Explain, TextMethod
from whyserve_server.text.packed import create_packed_model
from whyserve_server.text.preprocessing import POLARIZED_TEXTS, TextInput
from whyserve_server.text.runner import TextRunner
from whyserve_server.text.token_relevance import TokenRelevance

# Non-embedding weights. Above this count, the hundreds of passes of `deletion` take seconds.
_LARGE_MODEL_WEIGHT_COUNT = 2_000_000
_PROBE_COUNT, _PROBE_WORDS, _SAMPLED_WORDS = 8, 6, 32
_MIN_AGREEMENT = 0.3  # Random scores give 0 ± 0.15 on `_PROBE_COUNT` probes, and occlusion scores give 1.
_MAX_BFLOAT16_ERROR = 0.02  # Relative to the top score. Only words closer than this can swap ranks.


class Guided(TextMethod):
    name = "guided"
    unsupported_error = UnusableModel("NO_BACKWARD_PASS", "No backward pass for `guided`")
    predicts_locally = has_backward_pass = True

    def __init__(self, runner: TextRunner, graph: InlinedGraph | None, predict: PredictFunction) -> None:
        super().__init__(runner, graph, predict)
        if graph is None:
            raise UnsupportedGraph("its files are not in the model root")
        if not runner.tokenizers:
            raise UnsupportedGraph("its tokens cannot be mapped to words")
        self.packed = create_packed_model(graph, runner, predict)
        supports_bfloat16 = self.packed is not None and is_large_model(graph) and has_bfloat16()
        self._relevance = TokenRelevance(
            self.packed or graph, runner.preprocessor, runner.scoring, supports_bfloat16=supports_bfloat16
        )
        self._predict_locally = predict = self.packed.predict if self.packed else predict
        try:
            texts = _create_probe_texts(runner, predict)
            # The graph does not show whether a model that accepts pairs was trained on pairs.
            pairs = [(" ".join(words[::2]), " ".join(words[1::2])) for words in map(str.split, texts)]
            probe_sets: list[Sequence[TextInput]] = [] if runner.preprocessor.needs_pair else [texts]
            if runner.preprocessor.needs_pair or runner.preprocessor.pair_tokenizer:
                probe_sets.append(pairs)
            agrees = any(self._measure_agreement(items, predict) >= _MIN_AGREEMENT for items in probe_sets)
        except UnusableModel as error:
            raise UnsupportedGraph("TensorFlow cannot run it") from error
        if not agrees:
            raise UnsupportedGraph(
                f"its rank agreement with deletion on probe texts is below {_MIN_AGREEMENT}"
            )
        self.is_preferred = has_attention(graph) or is_large_model(graph)
        self._uses_bfloat16 = supports_bfloat16 and self._is_bfloat16_accurate(texts)

    def predict(self, context: TextContext) -> tuple[np.ndarray, Explain]:
        options, scoring = context.options, self.runner.scoring
        inputs = options.add_extra_inputs(self.runner.preprocessor.create_inputs([context.item]))
        assert context.tokens
        tokens, scores = context.tokens, None
        # bfloat16 is no faster on a short text, and its rounding would depend on the rest of the batch.
        is_long = get_batch_shape(inputs, self.runner.preprocessor)[1] > MAX_SHORT_TEXT_TOKENS
        relevance = partial(self._relevance, use_bfloat16=self._uses_bfloat16 and is_long)
        if options.has_filters:  # The text may need no explanation.
            output = self._predict_locally(inputs)
        else:
            output, scores = relevance(inputs, tokens, options.target)
        has_prediction = output.size and np.isfinite(output).all()
        probabilities = (
            scoring.to_probabilities(output)[0] if has_prediction else np.full(len(scoring.classes), np.nan)
        )

        def explain_prediction(decision: Decision, target: int, with_sets: bool) -> Explanation:
            target_scores = scores
            # At a near tie, the largest local logit may not be the class that the served model returned.
            if target_scores is None or (
                options.target is None
                and (target != scoring.predict_classes(probabilities) or scoring.is_near_tie(probabilities))
            ):
                target_scores = relevance(inputs, tokens, target)[1]
            perturbations = context.perturbations if options.sets else None
            return explain_guided(
                perturbations,
                context.words.spans,
                target_scores,
                probabilities,
                decision,
                target,
                with_sets=with_sets,
            )

        return probabilities, explain_prediction

    def _is_bfloat16_accurate(self, texts: list[str]) -> bool:
        """Return whether the bfloat16 backward pass matches the float32 one on `texts`."""
        for text in texts:
            probe = self.runner.preprocessor.create_inputs([text]), self.runner.tokenize_input(text) or [], 0
            try:
                exact, approximate = (
                    self._relevance(*probe, use_bfloat16=use_bfloat16)[1] for use_bfloat16 in (False, True)
                )
            except UnusableModel:
                return False
            if not np.allclose(approximate, exact, 0, _MAX_BFLOAT16_ERROR * np.abs(exact).max(initial=0)):
                return False
        return True

    def _measure_agreement(self, items: Sequence[TextInput], predict: PredictFunction) -> float:
        probes = []
        for item in items:
            context = TextContext(self.runner, item, Options(), predict, None)
            assert context.tokens
            _, scores = self._relevance(self.runner.preprocessor.create_inputs([item]), context.tokens, 0)
            probes.append((context.perturbations, scores, 0, self.runner.scoring.kind != "multi_label"))
        return compute_ranking_agreement(probes)


def _create_probe_texts(runner: TextRunner, predict: PredictFunction) -> list[str]:
    """Return texts that mix words with a large effect on this model and random words."""
    assert runner.tokenizer
    random = np.random.default_rng(0)
    pool = " ".join(POLARIZED_TEXTS).split() + runner.tokenizer.sample_words(random, _SAMPLED_WORDS)
    words = [word for word in dict.fromkeys(pool) if word.strip()]
    odds = compute_log_odds(
        runner.predict_probabilities(words, predict), runner.scoring.kind != "multi_label"
    )[:, 0]
    by_effect = np.array(words)[np.argsort(-np.nan_to_num(np.abs(odds - np.nanmedian(odds))))]
    pools = by_effect[:_PROBE_WORDS], by_effect
    texts = [
        random.permutation(
            np.concatenate([random.choice(candidates, _PROBE_WORDS // 2) for candidates in pools])
        ).tolist()
        for _ in range(_PROBE_COUNT)
    ]
    return [" ".join(text) for text in texts]


def is_large_model(graph: InlinedGraph) -> bool:
    tables = {find_table_source(lookup) for lookup in find_embedding_lookups(graph)}
    sources = (tensor.op.inputs[0] if tensor.op.inputs else tensor for tensor in graph.weights)
    per_token = sum(int(np.prod(get_weight_shape(tensor))) for tensor in sources if tensor.op not in tables)
    return per_token > _LARGE_MODEL_WEIGHT_COUNT
