"""The faithfulness and latency of each method's word ranking, compared with LIME and SHAP Partition.

Faithfulness is the mean drop in the predicted class's probability as the top 1, 5, 10, 20 and 50% of the
words that the model reads are deleted. Every method calls the same model in this process.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from scipy.stats import spearmanr

from benchmarks.harness import Row, format_markdown_table
from benchmarks.text_cases import explain_in_process, load_text_model, load_texts
from benchmarks.text_peers import Classify, compute_lime_scores, compute_shap_scores, create_shap_explainer
from whyserve.v1.text_pb2 import TEXT_METHOD_DELETION, TEXT_METHOD_LRP, ExplainTextResponse, TextOptions
from whyserve_server.text.model import TextModel

CASES = [
    ("trec_3ch", "trec", 100),
    ("sentiment_cnn_3branch", "sentences", 50),
    ("imdb_bilstm", "sentences", 30),
    ("imdb_3ch", "imdb", 20),
    ("imdb_avgpool", "imdb", 20),
    ("imdb_bilstm", "imdb", 20),
]
DELETION_FRACTIONS = (0.01, 0.05, 0.1, 0.2, 0.5)
METHOD_OPTIONS = {
    "Deletion": TextOptions(method=TEXT_METHOD_DELETION),
    "LRP, default words": TextOptions(method=TEXT_METHOD_LRP),
    "LRP-A, even split": TextOptions(method=TEXT_METHOD_LRP, even_word_split=True),
}
LIME_ALL = "LIME, all words"


def measure_faithfulness(
    classify: Classify, text: str, spans: np.ndarray, scores: np.ndarray, target: int
) -> float:
    order, edited = np.argsort(-scores, kind="stable"), []
    for fraction in DELETION_FRACTIONS:
        characters = list(text)
        for start, end in spans[order[: int(np.ceil(fraction * len(spans)))]]:
            characters[start:end] = [""] * (end - start)
        edited.append("".join(characters))
    original_probability, *edited_probabilities = classify([text, *edited])[:, target]
    return float(original_probability - np.mean(edited_probabilities))


def _build_scorers(
    model: TextModel, classify: Classify
) -> dict[str, Callable[[str, int, np.ndarray], np.ndarray]]:
    """Each scorer maps a text, a class and the word spans [words, 2] to scores [words]."""

    def score_with_whyserve(options: TextOptions, text: str, *_: object) -> np.ndarray:
        response = ExplainTextResponse.FromString(explain_in_process(model, text, options))
        return np.array([word.relevance for word in response.words])

    def score_with_peer(
        score: Callable[[str, int], np.ndarray], text: str, target: int, spans: np.ndarray
    ) -> np.ndarray:
        per_character = score(text, target)
        return np.array([per_character[start:end].sum() for start, end in spans])

    cached_classify = lru_cache(maxsize=1)(classify)  # Both runs of LIME draw the same samples.
    lime = partial(compute_lime_scores, lambda samples: cached_classify(tuple(samples)))
    has_lrp = "lrp" in model.methods
    return {
        name: partial(score_with_whyserve, options)
        for name, options in METHOD_OPTIONS.items()
        if has_lrp or options.method != TEXT_METHOD_LRP
    } | {
        "SHAP Partition": partial(
            score_with_peer, partial(compute_shap_scores, create_shap_explainer(classify))
        ),
        "LIME": partial(score_with_peer, lime),
        LIME_ALL: partial(score_with_peer, partial(lime, word_count=10**6)),
    }


def _measure_case(name: str, data: str, count: int) -> tuple[list[list[str]], Row]:
    model = load_text_model(name)
    assert model.runner.tokenizer
    classify = partial(model.runner.predict_probabilities, predict=model.predict)
    methods = _build_scorers(model, classify)
    methods["SHAP Partition"]("compile its kernels first", 0, np.zeros((0, 2), int))
    drops, agreements, times = defaultdict(list), defaultdict(list), defaultdict(list)
    for text in load_texts(data)[:count]:
        spans = model.runner.tokenizer.tokenize(text).spans
        if len(spans) < 2:  # Nothing to rank, and SHAP fails on it.
            continue
        target, scores = int(model.scoring.predict_classes(classify([text])[0])), {}
        for method, score in methods.items():
            start_time = time.perf_counter()
            scores[method] = score(text, target, spans)
            times[method].append(1000 * (time.perf_counter() - start_time))
            drops[method].append(measure_faithfulness(classify, text, spans, scores[method], target))
        for method, word_scores in scores.items():
            agreements[method].append(
                spearmanr(word_scores, scores[LIME_ALL]).statistic if np.ptp(word_scores) else 0.0
            )
    case = f"`{name}`, {len(drops['LIME'])} of {data}"
    lines = [
        [
            *(case if method == "Deletion" else "", method, f"{np.mean(drops[method]):.3f}"),
            *(
                ["", ""]
                if method == LIME_ALL
                else [f"{np.nanmean(agreements[method]):.2f}", f"{np.mean(times[method]):,.2f}"]
            ),
        ]
        for method in methods
    ]
    means = (float(np.mean(times[method])) for method in ("Deletion", "SHAP Partition"))
    return lines, Row("Deletion, against SHAP Partition", case, *means, "ms")


def run() -> list[Row]:
    lines, rows = zip(*(_measure_case(*case) for case in CASES), strict=True)
    header = ["Model and texts", "Method", "Faithfulness", "Rank agreement with LIME", "Mean ms"]
    print(f"\n{format_markdown_table(header, [line for case_lines in lines for line in case_lines])}")
    return list(rows)
