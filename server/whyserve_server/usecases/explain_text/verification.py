"""Runs the served model on the text with the reported words kept and deleted."""

import numpy as np

from whyserve.v1 import text_pb2
from whyserve_explainers.local.deletion import plan_verification
from whyserve_explainers.local.explanation import Explanation
from whyserve_server.classifier.scoring import ClassDecision
from whyserve_server.text.context import TextContext


def verify_explanation(
    context: TextContext, verdict: ClassDecision, explanation: Explanation
) -> text_pb2.Verification:
    editable, perturbations, scoring = context.editable, context.perturbations, context.runner.scoring
    decision, relevance = verdict.decision, explanation.word_relevance
    plan = plan_verification(
        perturbations, editable.spans, relevance, explanation.ngrams, decision, verdict.class_index
    )
    verification = text_pb2.Verification()
    for name, deleted_words in plan._asdict().items():
        if deleted_words is None:
            continue
        deleted = perturbations.create_masks([deleted_words])
        probabilities = perturbations.predict_masks(deleted)
        trial = getattr(verification, name)
        (edited,) = editable.delete_words(deleted)
        trial.text, trial.text_pair = (edited, "") if isinstance(edited, str) else edited
        trial.deleted_words.extend(np.flatnonzero(deleted[0]).tolist())
        if not np.isnan(probabilities).any():
            trial.prediction.CopyFrom(
                scoring.get_decision(probabilities[0], decision.output).to_message(probabilities[0].tolist())
            )
            trial.same_decision = bool(decision.compute_margin(probabilities)[0] > 0)
    return verification
