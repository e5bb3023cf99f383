"""Compares two versions of a model on one data set. compare.proto documents the result fields."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from whyserve_explainers.batching import Progress, ignore_progress, iter_batches
from whyserve_explainers.features.feature_set import FeatureSet
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.features.maps import StreamingCorrelation
from whyserve_explainers.rules.quality import compute_masked_mean
from whyserve_explainers.rules.ruleset import Rule, Ruleset

MIN_FEATURE_CORRELATION = 0.8  # In magnitude. Such features have most of their variance in common.
MIN_RULE_OVERLAP = 0.5  # The Jaccard index of the rows that two rules decide.
MIN_CHANGED_FRACTION = 0.1  # Of the rows that either version predicts as the class. Retraining changes fewer.

_MAX_EXAMPLES = 24


@dataclass(frozen=True)
class ClassChange:
    class_index: int
    images_before: int
    images_after: int
    lost: int
    gained: int
    accuracy_before: float | None
    accuracy_after: float | None
    holdout_accuracy_before: float | None
    holdout_accuracy_after: float | None
    new_shortcut: bool
    dropped_shortcut: bool
    changed: bool


@dataclass(frozen=True)
class FeatureMatch:
    unit_before: int
    unit_after: int
    correlation: float


@dataclass(frozen=True)
class RuleMatch:
    """Two rules of one class, by index, that decide mostly the same rows."""

    rule_before: int
    rule_after: int
    overlap: float
    same_premises: bool


@dataclass(frozen=True)
class Disagreement:
    row: int
    class_before: int
    class_after: int


@dataclass(frozen=True)
class Comparison:
    images: int
    agreement: float
    classes: tuple[ClassChange, ...]
    matched_features: tuple[FeatureMatch, ...]
    vanished_features: tuple[int, ...]
    appeared_features: tuple[int, ...]
    matched_rules: tuple[RuleMatch, ...]
    vanished_rules: tuple[int, ...]
    appeared_rules: tuple[int, ...]
    examples: tuple[Disagreement, ...]


@dataclass(frozen=True)
class AuditedVersion:
    """A model version, its data, and the results of its audit."""

    model: SplitModel
    data: Data
    rows: np.ndarray
    """The ascending indices in `data` of the rows to compare. They align with the other version's."""
    ruleset: Ruleset
    shortcut_classes: frozenset[int] = frozenset()
    unsearched_classes: frozenset[int] = frozenset()
    concept_weights: np.ndarray | None = None
    """[concepts, units], if the features are concepts."""
    concept_classes: tuple[int, ...] = ()

    @property
    def features(self) -> FeatureSet:
        ids = self.ruleset.units if self.concept_weights is None else range(len(self.concept_weights))
        return FeatureSet(ids, self.concept_weights)


def compare_versions(
    before: AuditedVersion, after: AuditedVersion, progress: Progress = ignore_progress
) -> Comparison:
    """Both versions must have the same classes in the same order. Example rows index `after.data`."""
    predicted, deciding, correlation = _run_versions((before, after), progress)
    units = before.features.ids, after.features.ids
    features = tuple(
        FeatureMatch(units[0][first], units[1][second], float(correlation[first, second]))
        for first, second in _match_pairs(np.abs(correlation), MIN_FEATURE_CORRELATION)
    )
    rules = _match_rules(before.ruleset.rules, after.ruleset.rules, deciding, features)
    classes = _compute_class_changes(before, after, predicted)
    return Comparison(
        images=predicted.shape[1],
        agreement=float((predicted[0] == predicted[1]).mean()),
        classes=classes,
        matched_features=features,
        vanished_features=tuple(sorted(set(units[0]) - {match.unit_before for match in features})),
        appeared_features=tuple(sorted(set(units[1]) - {match.unit_after for match in features})),
        matched_rules=rules,
        vanished_rules=tuple(sorted(set(range(len(before.ruleset.rules))) - {m.rule_before for m in rules})),
        appeared_rules=tuple(sorted(set(range(len(after.ruleset.rules))) - {m.rule_after for m in rules})),
        examples=_select_disagreements(predicted, classes, after.rows),
    )


def _run_versions(
    versions: tuple[AuditedVersion, AuditedVersion], progress: Progress
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the classes [2, rows], the deciding rules [2, rows], and the features' correlation matrix."""
    row_count = len(versions[0].rows)
    predicted, deciding = np.empty((2, 2, row_count), np.int32)
    features = [version.features for version in versions]
    are_concepts = all(version.concept_classes for version in versions)
    # All concepts of a class are high on its rows, so they are correlated within those rows only.
    groups = set(versions[0].concept_classes) if are_concepts else {None}
    correlations: dict[int | None, StreamingCorrelation] = defaultdict(StreamingCorrelation)
    row_size = max(version.model.get_row_size(version.data) for version in versions)
    for rows in iter_batches(np.arange(row_count), row_size):
        progress("Comparing the versions", rows[0] / row_count)
        values = []
        for side, version in enumerate(versions):
            activations, predicted[side, rows] = version.model.run_forward(version.rows[rows])
            values.append(features[side].compute_values(activations))
            deciding[side, rows] = version.ruleset.match_rules(values[side], features[side].ids)
        for group in groups:
            if (group_mask := (predicted[:, rows] == group).any(axis=0) | (group is None)).any():
                correlations[group].add_batch(values[0][group_mask], values[1][group_mask])
    if not are_concepts:
        return predicted, deciding, correlations[None].compute_matrix()
    result = np.zeros([len(feature_set.ids) for feature_set in features])
    for group, correlation in correlations.items():
        in_group = np.outer(*(np.array(version.concept_classes) == group for version in versions))
        result[in_group] = correlation.compute_matrix()[in_group].clip(min=0)  # Opposites do not match.
    return predicted, deciding, result


def _match_pairs(similarity: np.ndarray, min_similarity: float) -> list[tuple[int, int]]:
    """Return the maximum-weight matching among the pairs with at least `min_similarity`."""
    firsts, seconds = linear_sum_assignment(
        np.where(similarity >= min_similarity, similarity, 0), maximize=True
    )
    pairs = zip(firsts.tolist(), seconds.tolist(), strict=True)
    return [pair for pair in pairs if similarity[pair] >= min_similarity]


def _match_rules(
    before: tuple[Rule, ...],
    after: tuple[Rule, ...],
    deciding: np.ndarray,
    features: tuple[FeatureMatch, ...],
) -> tuple[RuleMatch, ...]:
    intersection = np.zeros((len(before) + 1, len(after) + 1))
    np.add.at(intersection, tuple(deciding), 1)  # Undecided rows (-1) count in the last row or column.
    union = intersection.sum(axis=1, keepdims=True) + intersection.sum(axis=0) - intersection
    same_class = np.equal.outer([rule.class_index for rule in before], [rule.class_index for rule in after])
    overlap = (intersection / np.maximum(union, 1))[:-1, :-1] * same_class
    # Rules that decide no row have no overlap, so they are matched by their premises.
    both_unused = (
        np.outer(intersection.sum(axis=1)[:-1] == 0, intersection.sum(axis=0)[:-1] == 0) & same_class
    )
    match_by_unit = {match.unit_before: match for match in features}

    def has_same_premises(first: Rule, second: Rule) -> bool:
        mapped_premises = [
            (match.unit_after, premise.on == (match.correlation > 0))
            for premise in first.premises
            if (match := match_by_unit.get(premise.unit))
        ]
        second_premises = sorted((premise.unit, premise.on) for premise in second.premises)
        all_mapped = len(mapped_premises) == len(first.premises)
        return all_mapped and first.at_least == second.at_least and sorted(mapped_premises) == second_premises

    for first, second in np.argwhere(both_unused):
        overlap[first, second] = has_same_premises(before[first], after[second])
    return tuple(
        RuleMatch(
            first, second, float(overlap[first, second]), has_same_premises(before[first], after[second])
        )
        for first, second in _match_pairs(overlap, MIN_RULE_OVERLAP)
    )


def _compute_class_changes(
    before: AuditedVersion, after: AuditedVersion, predicted: np.ndarray
) -> tuple[ClassChange, ...]:
    labels = before.data.filled_labels[before.rows]
    changes = []
    # One mask per version, as which texts are duplicates depends on the tokenizer.
    before_mask, after_mask = (
        version.data.exclude_duplicates(version.data.evaluation_mask)[version.rows]
        for version in (before, after)
    )
    for index in range(before.model.class_count):
        predicted_before, predicted_after = predicted == index
        lost = int((predicted_before & ~predicted_after).sum())
        gained = int((predicted_after & ~predicted_before).sum())
        changed_fraction = (lost + gained) / max(int((predicted_before | predicted_after).sum()), 1)
        labelled = labels == index
        was_searched = index not in before.unsearched_classes and index not in after.unsearched_classes
        had_shortcut, has_shortcut = (
            was_searched and index in version.shortcut_classes for version in (before, after)
        )
        change = ClassChange(
            class_index=index,
            images_before=int(predicted_before.sum()),
            images_after=int(predicted_after.sum()),
            lost=lost,
            gained=gained,
            accuracy_before=compute_masked_mean(predicted_before, labelled),
            accuracy_after=compute_masked_mean(predicted_after, labelled),
            holdout_accuracy_before=compute_masked_mean(predicted_before, labelled & before_mask),
            holdout_accuracy_after=compute_masked_mean(predicted_after, labelled & after_mask),
            new_shortcut=has_shortcut and not had_shortcut,
            dropped_shortcut=had_shortcut and not has_shortcut,
            changed=had_shortcut != has_shortcut or changed_fraction >= MIN_CHANGED_FRACTION,
        )
        changes.append(((had_shortcut != has_shortcut, changed_fraction), change))
    return tuple(change for _, change in sorted(changes, key=lambda pair: pair[0], reverse=True))


def _select_disagreements(
    predicted: np.ndarray, classes: tuple[ClassChange, ...], row_indices: np.ndarray
) -> tuple[Disagreement, ...]:
    """Return a few rows of each class, starting with the most changed class."""
    differing_rows = np.flatnonzero(predicted[0] != predicted[1])
    count_per_class = max(_MAX_EXAMPLES // len(classes), 4)
    rows: dict[int, None] = {}
    for change in classes:
        class_rows = differing_rows[(predicted[:, differing_rows] == change.class_index).any(axis=0)]
        rows |= dict.fromkeys(class_rows[:count_per_class].tolist())
    selected = list(rows)[:_MAX_EXAMPLES]
    return tuple(Disagreement(int(row_indices[row]), *predicted[:, row].tolist()) for row in selected)
