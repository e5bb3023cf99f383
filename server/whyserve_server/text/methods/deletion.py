"""Explains any text model by occlusion (deleting words)."""

import numpy as np

from whyserve_explainers.local.deletion import explain_by_deletion
from whyserve_explainers.local.explanation import Explanation
from whyserve_explainers.local.word_effects import WordEffects
from whyserve_explainers.network.decision import Decision
from whyserve_server.text.context import TextContext
from whyserve_server.text.methods.base import Explain, TextMethod


class Deletion(TextMethod):
    name = "deletion"

    def predict(self, context: TextContext) -> tuple[np.ndarray, Explain]:
        perturbations, words = context.perturbations, context.editable
        word_effects = WordEffects(perturbations, words.word_ids, self.runner.scoring.kind == "softmax")

        def explain_prediction(decision: Decision, target: int, with_sets: bool) -> Explanation:
            effects = word_effects.estimate_effects(target, decision.get_sign(target))
            return explain_by_deletion(
                perturbations,
                words.spans,
                effects,
                decision,
                target,
                with_sets=with_sets,
                pair_start=words.pair_start,
            )

        return word_effects.probabilities, explain_prediction
