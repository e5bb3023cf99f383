"""Finds words that cause errors: over-represented in misclassified texts, and verified by deletion."""

from dataclasses import dataclass

import numpy as np

from whyserve_explainers.features.phrases import Corpus, HighlightedText
from whyserve_explainers.findings.texts.insertion import PredictFunction
from whyserve_explainers.findings.texts.key_phrases import PhraseSearchResult

_MAX_CANDIDATES, _MAX_TRIAL_TEXTS, _MAX_RESULTS = 40, 16, 10
_MIN_LIFT = 1.5  # Deleting a word that is not over-represented breaks as many predictions as it corrects.
_MIN_CORRECTED = 2, 0.25  # Count and fraction. Deleting any word corrects a few borderline texts.


@dataclass(frozen=True)
class ErrorPhrase:
    """Fields are named and documented as in phrases.proto."""

    text: str
    predicted: int
    mistakes: int
    tried: int
    mended: int
    example: HighlightedText


def find_error_phrases(
    corpus: Corpus,
    labels: np.ndarray,
    predicted: np.ndarray,
    search: PhraseSearchResult,
    predict: PredictFunction,
) -> list[ErrorPhrase]:
    """Return the words whose deletion corrects the most errors.

    Args:
        corpus: The tokenized texts.
        labels: [texts] class indices, -1 if unlabelled.
        predicted: [texts] class indices.
        search: The result of `find_phrases` on `corpus`, which supplies the word weights.
        predict: Runs the model on edited texts.
    """
    words, scored = corpus.term_matrix[:, : corpus.unigram_count], []
    for target in search.searched_classes:
        assert search.proposals
        is_other_class = (labels >= 0) & (labels != target)
        is_wrong = is_other_class & (predicted == target)
        mistakes, expected = (
            words.T @ is_wrong,
            words.T @ is_other_class * is_wrong.sum() / max(is_other_class.sum(), 1),
        )
        scores = (mistakes - expected) * search.proposals.get_weights(target)
        is_candidate = (mistakes >= np.maximum(_MIN_CORRECTED[0], _MIN_LIFT * expected)) & (scores > 0)
        scored += [(scores[term], int(term), target) for term in np.flatnonzero(is_candidate)]
    error_phrases = []
    for _, term, target in sorted(scored, reverse=True)[:_MAX_CANDIDATES]:
        positions = corpus.find_offsets(corpus.get_term(term))
        rows = corpus.document_indices[positions]
        wrong_rows = np.unique(
            rows[(predicted[rows] == target) & (labels[rows] >= 0) & (labels[rows] != target)]
        )
        marked = [
            HighlightedText(corpus.documents[row].text, tuple(map(corpus.get_span, positions[rows == row])))
            for row in wrong_rows[:_MAX_TRIAL_TEXTS]
        ]
        corrected = np.flatnonzero(
            predict(list(map(_delete_spans, marked))).classes == labels[wrong_rows[:_MAX_TRIAL_TEXTS]]
        )
        if len(corrected) >= max(_MIN_CORRECTED[0], _MIN_CORRECTED[1] * len(marked)):
            text = corpus.get_surface_form(corpus.get_term(term))
            error_phrases.append(
                ErrorPhrase(text, target, len(wrong_rows), len(marked), len(corrected), marked[corrected[0]])
            )
    return sorted(error_phrases, key=lambda phrase: -phrase.mistakes * phrase.mended / phrase.tried)[
        :_MAX_RESULTS
    ]


def _delete_spans(marked: HighlightedText) -> str:
    boundaries = [0, *(offset for span in marked.spans for offset in span), len(marked.text)]
    return "".join(
        marked.text[start:end] for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)
    )
