"""Runs the selected rule extraction method on a feature sample."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from whyserve_explainers.audits.options import Options
from whyserve_explainers.batching import Progress
from whyserve_explainers.features.inputs import AuditError, SplitModel
from whyserve_explainers.network.activations import Activation
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import Dense
from whyserve_explainers.network.merging import MergeResult
from whyserve_explainers.network.selection import select_units_greedily
from whyserve_explainers.rules.cred import extract_cred_rules
from whyserve_explainers.rules.mixup import add_mixup_rows
from whyserve_explainers.rules.oas import extract_oas_rules
from whyserve_explainers.rules.off_data import OffDataSampler
from whyserve_explainers.rules.robust import (
    CONCEPT_LENGTH_TARGET,
    PHRASE_LENGTH_TARGET,
    UNIT_LENGTH_TARGET,
    extract_robust_rules,
)
from whyserve_explainers.rules.ruleset import MAX_RULES, Ruleset
from whyserve_explainers.rules.sample import FeatureSample, compute_head_logits

_OFF_DATA_SAMPLE_RANGE = (8000, 32_000)  # Enough for rules of low support, and fits the kernels' counters.
_OAS_UNITS = 16  # OAS is exponential in the units. The image paper's pruned networks have this many.
_TOTAL_RULE_BUDGET = 60  # Over all restarts. The best of six lists of ten gains half a point of fidelity.
_MAX_RESTARTS = 6


def fit_rules(
    model: SplitModel,
    sample: FeatureSample,
    merged: MergeResult,
    sampler: OffDataSampler,
    options: Options,
    random: np.random.Generator,
    progress: Progress,
    *,
    has_pixels: bool,
) -> tuple[Ruleset, bool]:
    """Return the rules, and whether OAS reached its search budget."""
    method, report_progress = options.method, functools.partial(progress, "Extracting rules")
    report_progress(0)
    values, units = sample.values.take(merged.kept_units, axis=1), sample.units[merged.kept_units]
    # Even two classes need rules for exceptions. Methods with less expressive rules get more of them.
    class_count = max(len(np.unique(sample.classes)), 4)
    default_max_rules = {
        "robust": 2 * class_count - (not sample.has_concepts),
        "cred": 5 * class_count,
        "oas": 20 * class_count,
    }[method]
    limit = options.max_rules or min(default_max_rules, MAX_RULES)
    if method == "cred":
        return extract_cred_rules(values, units, sample.classes, max_rules=limit, seed=options.seed), False
    if method == "robust" and sample.has_concepts:
        ruleset = _fit_concept_rules(sample, model.head, sampler, limit, random, report_progress, has_pixels)
        return ruleset, False
    if method == "robust":
        ruleset = extract_robust_rules(
            values,
            sample.classes,
            *_draw_off_data_samples(sampler, len(values), units, random),
            units,
            max_rules=limit,
            progress=report_progress,
            length_target=UNIT_LENGTH_TARGET if has_pixels else PHRASE_LENGTH_TARGET,
        )
        return ruleset, False
    logits = DecisionRule().normalize_logits(compute_head_logits(model.head, sample.pre_activations))
    columns = sorted(itertools.islice(select_units_greedily(values, logits), _OAS_UNITS)) or [0]
    (output,) = sample.fit_head([merged.kept_units[column] for column in columns], model.head)
    activation = Activation() if sample.has_concepts else model.activation
    ruleset, budget_reached = extract_oas_rules(
        values[:, columns], units[columns], output, activation, sample.classes, max_rules=limit
    )
    if not ruleset.rules:
        raise AuditError(
            "NO_RULES",
            "OAS found no rule: no combination of on and off units activates an output. Change `method`.",
        )
    return ruleset, budget_reached


def _fit_concept_rules(
    sample: FeatureSample,
    head: Sequence[Dense],
    sampler: OffDataSampler,
    limit: int,
    random: np.random.Generator,
    report_progress: Callable[[float], None],
    has_pixels: bool,
) -> Ruleset:
    """Return the best of several random restarts, validated on fresh mixup rows."""
    # For a small text model, restarts would take longer than all its forward passes.
    restart_count = int(np.clip(_TOTAL_RULE_BUDGET // limit, 1, _MAX_RESTARTS)) if has_pixels else 1
    rulesets: list[Ruleset] = []
    for _ in range(restart_count):
        ruleset = extract_robust_rules(
            *add_mixup_rows(sample, head, random),
            *_draw_off_data_samples(sampler, len(sample.rows), sample.units, random),
            sample.units,
            max_rules=limit,
            progress=lambda done: report_progress((len(rulesets) + done) / restart_count),
            length_target=CONCEPT_LENGTH_TARGET if has_pixels else PHRASE_LENGTH_TARGET,
        )
        rulesets.append(ruleset)
    values, classes = add_mixup_rows(sample, head, random)
    return max(
        rulesets,
        key=lambda candidate: np.sum(candidate.get_classes(candidate.match_rules(values)) == classes),
    )


def _draw_off_data_samples(
    sampler: OffDataSampler, row_count: int, units: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    return sampler.draw_samples(int(np.clip(4 * row_count, *_OFF_DATA_SAMPLE_RANGE)), units, random)
