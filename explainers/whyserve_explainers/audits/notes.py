"""The warnings that a rule audit reports to users."""

from collections.abc import Iterator

import numpy as np

from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.rules.off_data import MIN_AGREEMENT

MIN_ROWS_PER_CLASS = 30  # With fewer, a class's metrics are uncertain by at least 15 points.


def generate_notes(model: SplitModel, data: Data, audit: RuleAudit) -> Iterator[str]:
    sample, off_data, noun = audit.sample, audit.metrics.off_data, data.noun
    class_count = len(np.unique(sample.classes))
    if len(sample.rows) < MIN_ROWS_PER_CLASS * class_count:
        yield (
            f"The rules were fitted to only {len(sample.rows):,} {noun}, under {MIN_ROWS_PER_CLASS} per "
            "class, so their metrics are imprecise."
        )
    if missing_count := model.class_count - class_count:
        yield (
            f"The model predicts {missing_count} of its {model.class_count} classes for none of the {noun} "
            "that the rules were fitted to."
        )
    if sample.has_concepts:
        concept_classes = {feature.concept.class_index for feature in audit.features if feature.concept}
        if (rare_count := class_count - len(concept_classes)) > 0:
            yield f"{rare_count:,} of the {class_count:,} predicted classes are too rare to have concepts."
    else:
        if len(sample.units) < model.unit_count:
            yield f"Feature selection kept {len(sample.units)} of the layer's {model.unit_count:,} units."
        if data.has_pixels and any(feature.correlation is None for feature in audit.features):
            yield "Correlation maps are omitted: the pixel correlations are near chance level."
    if off_data.match_counts.any():
        if audit.off_data_agreement < MIN_AGREEMENT:
            yield (
                f"The features sampled for off-data fidelity reproduce only {audit.off_data_agreement:.0%} "
                f"of the model's predictions; the target is {MIN_AGREEMENT:.0%}."
            )
        if (support := off_data.supports[off_data.match_counts == 0].sum()) >= 0.001:
            yield (
                "Off-data fidelity excludes rules that decided no off-data sample. "
                f"They decide {support:.1%} of the {noun}."
            )
    if audit.budget_reached:
        yield "OAS reached its search budget, so only its most useful rules are listed."
