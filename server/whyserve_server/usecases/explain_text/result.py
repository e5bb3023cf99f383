"""Predicts and explains one text."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from whyserve.v1 import text_pb2
from whyserve_explainers.local.explanation import Explanation
from whyserve_server.classifier.agreement import require_agreement
from whyserve_server.classifier.scoring import ClassDecision
from whyserve_server.errors import InvalidInput
from whyserve_server.text.context import TextContext
from whyserve_server.text.methods.base import TextMethod
from whyserve_server.text.model import TextModel
from whyserve_server.text.preprocessing import TextInput
from whyserve_server.usecases.explain_text import notes
from whyserve_server.usecases.explain_text.verification import verify_explanation

_NO_WORDS = np.zeros((0, 2), np.int32), np.zeros(0, bool)


class ExplainedText(NamedTuple):
    """`spans` is [words, 2] and `unknown` is [words]. `explanation` is None if a filter excluded the text."""

    model: TextModel
    method: str
    item: TextInput
    truncated: bool
    verdict: ClassDecision
    probabilities: np.ndarray
    target: int
    spans: np.ndarray
    unknown: np.ndarray
    explanation: Explanation | None = None
    notes: tuple[str, ...] = ()
    spent: text_pb2.Spending | None = None
    verification: text_pb2.Verification | None = None
    get_read_ranges: Callable[[], list[slice]] | None = None
    """Set only if a filter excluded the text. Returns each text's character range that the model read."""


def explain_text(
    model: TextModel, method: TextMethod, context: TextContext, served_probabilities: np.ndarray | None
) -> ExplainedText:
    """`served_probabilities` [classes] is the served model's prediction, or None if `method` computes it."""
    options, words, explain = context.options, context.words, None
    if served_probabilities is None or method.predicts_locally:
        probabilities, explain = method.predict(context)
    else:
        probabilities = served_probabilities
    if math.isnan(probabilities.item(0)):
        raise InvalidInput(
            "NO_ANSWER", "The model returned no prediction for this text. It may contain too few known words."
        )
    if served_probabilities is not None and method.predicts_locally:
        probabilities = require_agreement(served_probabilities, probabilities, model.scoring.precision)
    verdict = model.scoring.get_decision(probabilities, options.target)
    predicted_class = verdict.class_index
    target = predicted_class if options.target is None else options.target
    prediction = model, method.name, context.item, words.truncated, verdict, probabilities, target
    if options.has_filters and not options.should_explain(predicted_class, probabilities[predicted_class]):
        return ExplainedText(*prediction, *_NO_WORDS, get_read_ranges=context.get_read_ranges)

    explanation = (explain or method.predict(context)[1])(
        verdict.decision, target, options.sets and target == predicted_class
    )
    size = explanation.sufficient_size
    is_tie = size < 0 and (
        not context.has_perturbations or verdict.decision.compute_margin(probabilities[None])[0] <= 0
    )
    messages = notes.describe_input(context.tokens, words.unknown, words.truncated)
    if options.sets:
        messages += notes.describe_sets(verdict, target, is_tie)
    if size == 0:
        messages += (notes.describe_empty_set(explanation, verdict, probabilities, method.removal_verb),)
    verification = verify_explanation(context, verdict, explanation) if options.verify and size >= 0 else None
    spent = None
    if options.verify or context.has_perturbations:
        perturbations = context.perturbations
        context.runner.seconds_per_text = perturbations.seconds_per_row
        messages += (
            notes.describe_unmeasured(explanation.word_relevance)
            + (notes.CUT_SHORT,) * perturbations.cut_short
        )
        spent = text_pb2.Spending(
            forward_passes=perturbations.forward_pass_count,
            batches=perturbations.batch_count,
            cut_short=perturbations.cut_short,
            out_of_time=perturbations.out_of_time,
        )
    return ExplainedText(*prediction, words.spans, words.unknown, explanation, messages, spent, verification)
