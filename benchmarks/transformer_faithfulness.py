"""The faithfulness and cost of `guided` on DistilBERT, compared with methods that take hundreds of passes."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

import whyserve
from benchmarks import transformers
from benchmarks.harness import Row
from benchmarks.text_peers import compute_shap_scores, create_shap_explainer
from benchmarks.transformers import DEFAULT, DELETION, NO_SETS, Scorer
from tests.support.servers import link_models, run_server
from whyserve_server.text.embeddings import find_word_lookups
from whyserve_server.text.model import TextModel

STEPS = 32
# The number of texts for `guided`, for deletion, and for the peers.
COUNTS = {"sentences": (200, 200, 50), "reviews": (50, 12, 4)}


def build_integrated_gradients_scorer(model: TextModel) -> Scorer:
    """Attributes the logit margin, from a baseline of zero word embeddings."""
    graph, runner = model.graph, model.runner
    assert graph and runner.tokenizer
    vectors = find_word_lookups(graph, "input_ids")[0].outputs[0]
    with graph.servable.graph.as_default():
        (gradient,) = tf.gradients(graph.output[:, 1] - graph.output[:, 0], vectors)

    def score_words(text: str, target: int) -> np.ndarray:
        tokens, embeddings = (
            runner.tokenize_input(text)[0],
            graph.run(vectors, graph.build_feeds(runner.preprocessor.create_inputs([text]))),
        )
        total = np.zeros_like(embeddings[0])
        for alphas in np.split((np.arange(STEPS) + 0.5) / STEPS, 4):
            feeds = graph.build_feeds(runner.preprocessor.create_inputs([text] * len(alphas))) | {
                vectors: alphas[:, None, None] * embeddings
            }
            total += graph.run(gradient, feeds).sum(axis=0)
        per_token = (total * embeddings[0]).sum(axis=1)[1:-1] * (1 if target else -1)
        return np.bincount(tokens.word_indices, per_token, len(tokens.spans))

    return score_words


def build_shap_scorer(model: TextModel) -> Scorer:
    explainer = create_shap_explainer(partial(model.runner.predict_probabilities, predict=model.predict))

    def score_words(text: str, target: int) -> np.ndarray:
        per_character = compute_shap_scores(explainer, text, target)
        return np.array(
            [per_character[start:end].sum() for start, end in model.runner.tokenize_input(text)[0].spans]
        )

    return score_words


def run() -> list[Row]:
    if not (model := transformers.load_pretrained_model()):
        return []
    peers = {
        f"Integrated Gradients, {STEPS} steps": build_integrated_gradients_scorer(model),
        "SHAP Partition": build_shap_scorer(model),
    }
    for score in peers.values():
        score("compile its kernels first", 0)
    with (
        tempfile.TemporaryDirectory() as root,
        run_server(link_models(Path(root), transformers.MODEL_DIRECTORY)) as server,
        whyserve.Client(server.address, timeout=600) as client,
    ):
        scorers, lines = transformers.build_scorers(client), []
        for case, sample in transformers.sample_texts().items():
            text_count, deletion_count, peer_count = COUNTS[case]
            counts = {DEFAULT: text_count, NO_SETS: text_count, DELETION: deletion_count}
            methods = {
                name: (score, counts.get(name, peer_count)) for name, score in (scorers | peers).items()
            }
            lines += transformers.compare_methods(model, case, sample, methods)
    transformers.print_comparison(lines)
    return []
