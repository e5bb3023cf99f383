"""The caveats in `ExplainTextResponse.notes`."""

import numpy as np

from whyserve.reports.probabilities import format_probability
from whyserve_explainers.local.explanation import Explanation, Tokens
from whyserve_server.classifier.scoring import ClassDecision

CUT_SHORT = (
    "The search stopped at `max_forward_passes` or the deadline. The sets are valid, but may be incomplete."
)


def describe_input(tokens: list[Tokens] | None, unknown: np.ndarray, truncated: bool) -> tuple[str, ...]:
    if tokens is None:
        split_note = "This model's tokenizer is not known, so words were split at white space."
        truncation_note = f"The model read only {len(unknown)} words. Only that part is explained."
        return (split_note, truncation_note) if truncated else (split_note,)
    notes: tuple[str, ...] = ()
    for text_tokens, name in zip(tokens, ("this text", "its pair"), strict=False):
        if text_tokens.truncated:
            count = len(text_tokens.word_indices)
            notes += (f"The model read only {count} tokens of {name}. Only that part is explained.",)
        if text_tokens.dropped_count:
            words = (
                "1 word that is"
                if text_tokens.dropped_count == 1
                else f"{text_tokens.dropped_count} words that are"
            )
            notes += (f"The tokenizer dropped {words} not in its vocabulary.",)
    if not len(unknown):
        notes += ("The model's input contains no word, only padding.",)
    elif unknown.item(0) and unknown.all():
        notes += ("All words are out of vocabulary, and were encoded as the unknown token.",)
    return notes


def describe_unmeasured(word_relevance: np.ndarray) -> tuple[str, ...]:
    count = np.isnan(word_relevance).sum()
    note = f"{count} words were deleted only in blocks, so they have no score and are in no set."
    return (note,) if count else ()


def describe_sets(verdict: ClassDecision, target: int, is_tie: bool) -> tuple[str, ...]:
    if target != verdict.class_index:
        return ("Sufficient and necessary sets exist only for the predicted class.",)
    if is_tie:
        return ("The decision is within rounding error of a tie, so no sets are reported.",)
    if verdict.label_is_on is False:
        return ("The label is below the threshold, so the sets contain n-grams with negative attribution.",)
    return ()


def describe_empty_set(
    explanation: Explanation, verdict: ClassDecision, probabilities: np.ndarray, removal_verb: str
) -> str:
    """Describe the prediction with and without the supporting n-grams."""
    label, count = verdict.label, explanation.supporting_count
    decision = f"not {label}" if verdict.label_is_on is False else label
    if not count:
        return f"The sufficient set is empty: no n-gram has a score that supports {decision}."
    baseline = explanation.baseline_probabilities.item(verdict.class_index)
    probability = probabilities.item(verdict.class_index)
    subject = "the 1 supporting n-gram" if count == 1 else f"all {count} supporting n-grams"
    return (
        f"The sufficient set is empty: with {subject} {removal_verb}, the model still predicts {decision}. "
        f"{'It moves' if count == 1 else 'They move'} the probability of {label} "
        f"from {format_probability(baseline)} to {format_probability(probability)}."
    )
