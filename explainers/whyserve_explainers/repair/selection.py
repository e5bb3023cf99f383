"""Chooses among head refits by cross-validation."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from whyserve_explainers.network.dense import Dense
from whyserve_explainers.repair.examples import Examples
from whyserve_explainers.repair.head import Candidate, HeadFitter

FOLD_COUNT = 5

_AVERAGED_COUNT = 3  # With ten counterexamples the best score is mostly luck, and an average is more stable.
_SMOOTHING = 0.3  # In standard deviations of the logit margin.
_AFR_CANDIDATES = (
    Candidate(2e-3, gamma=4),
    Candidate(5e-4, gamma=5),
    Candidate(1e-4, keeps_original=True, gamma=5),
)
_CONTEXT_CANDIDATES = (
    Candidate(2e-2, margin=0.5),
    Candidate(4e-3, margin=1),
    Candidate(4e-3, margin=1.5),
    Candidate(6e-4, margin=2.5),
    Candidate(1e-4, keeps_original=True, margin=3),
)
# All use pairing. A removal leaves traces, which an unpaired head learns as evidence for the class.
_EDIT_CANDIDATES = (
    Candidate(1e-4, keeps_original=True, pairing=0.3),
    Candidate(1e-3, keeps_original=True, pairing=0.3),
    Candidate(3e-3, keeps_original=True, pairing=0.3),
    Candidate(3e-3, keeps_original=True, pairing=3),
    Candidate(2e-4, pairing=1),
)


@dataclass(frozen=True)
class HeadSelection:
    head: Dense
    """The mean of the `selected` candidates' heads, each fitted on all folds."""
    scores: dict[Candidate, float]
    selected: list[Candidate]
    folds: list[np.ndarray]
    logits: np.ndarray
    """The out-of-fold logits of that mean, [examples, classes]. Selection makes them optimistic."""


def list_candidates(examples: Examples) -> list[Candidate]:
    has_edits, has_context = examples.is_edited.any(), len(examples.context_classes) > 0
    return [
        *(_CONTEXT_CANDIDATES if has_context else ()),
        *(_EDIT_CANDIDATES if has_edits else ()),
        *(_AFR_CANDIDATES if has_context or not has_edits else ()),
    ]


def select_head(fitter: HeadFitter, mask: np.ndarray, random: np.random.Generator) -> HeadSelection:
    """Cross-validate each candidate on the examples in `mask`, and average the best."""
    examples = fitter.examples
    folds = examples.split_folds(mask, FOLD_COUNT, random)
    logits = {candidate: examples.logits.copy() for candidate in list_candidates(examples)}
    for candidate, candidate_logits in logits.items():
        for fold in folds:
            candidate_logits[fold] = fitter.fit_head(candidate, mask & ~fold)(fitter.features[fold])
    scores = {candidate: score_logits(examples, values, mask) for candidate, values in logits.items()}
    selected = sorted(scores, key=scores.__getitem__, reverse=True)[:_AVERAGED_COUNT]
    heads = [fitter.fit_head(candidate, mask) for candidate in selected]
    mean_head = Dense(
        np.mean([head.weights for head in heads], axis=0), np.mean([head.bias for head in heads], axis=0)
    )
    mean_logits = np.mean([logits[candidate] for candidate in selected], axis=0)
    return HeadSelection(mean_head, scores, selected, folds, mean_logits)


def score_logits(examples: Examples, logits: np.ndarray, mask: np.ndarray) -> float:
    """Return the mean of the worst and the mean accuracy of the target groups in `mask`, from 0 to 1.

    Accuracy is smoothed over the logit margin, as a count of errors in a small group is mostly ties.
    """
    is_label = examples.labels[:, None] == np.arange(logits.shape[1])
    margins = logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)
    groups = [margins[group.mask & mask] for group in examples.target_groups if (group.mask & mask).any()]
    if not groups:
        return 0.0
    deviation = np.concatenate([group - group.mean() for group in groups]).std() or 1
    accuracies = [expit(group / (_SMOOTHING * deviation)).mean() for group in groups]
    return float(min(accuracies) + np.mean(accuracies)) / 2
