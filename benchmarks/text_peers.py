"""LIME and SHAP Partition on a served model, giving one score per character of the text."""

from collections.abc import Callable, Sequence

import numpy as np
import shap
from lime.lime_text import LimeTextExplainer

Classify = Callable[[Sequence[str]], np.ndarray]


def compute_lime_scores(classify: Classify, text: str, target: int, word_count: int = 10) -> np.ndarray:
    """`word_count` is how many distinct words LIME scores; 10 is its default."""
    explainer = LimeTextExplainer(random_state=0)
    explanation = explainer.explain_instance(text, classify, labels=(target,), num_features=word_count)
    indexed, scores = explanation.domain_mapper.indexed_string, np.zeros(len(text))
    for word, weight in explanation.as_map()[target]:
        length = len(indexed.word(word))
        for start in indexed.string_position(word):
            scores[start : start + length] = weight / length
    return scores


def create_shap_explainer(classify: Classify) -> shap.Explainer:
    return shap.Explainer(lambda texts: classify(list(texts)), shap.maskers.Text())


def compute_shap_scores(explainer: shap.Explainer, text: str, target: int) -> np.ndarray:
    explanation = explainer([text], silent=True)
    scores, start = np.zeros(len(text)), 0
    for token, value in zip(explanation.data[0], explanation.values[0][:, target], strict=True):
        start = text.index(token.strip(), start)
        letters = [start + offset for offset, letter in enumerate(token.strip()) if letter.isalnum()]
        scores[letters] = value / max(len(letters), 1)
        start += len(token.strip())
    return scores
