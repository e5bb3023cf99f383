"""Names for concepts, error slices and contexts, and a search for context shortcuts by name."""

from collections.abc import Collection

import numpy as np

from whyserve.v1 import audit_pb2
from whyserve_explainers.audits.audit import RuleAudit
from whyserve_explainers.audits.options import RandomStreams
from whyserve_explainers.findings.context.search import can_describe_context, draw_sample
from whyserve_explainers.findings.names import attributes, selection
from whyserve_explainers.findings.names.vocabulary import build_vocabulary
from whyserve_explainers.rules.ruleset import Premise
from whyserve_server.image.naming.model import load_naming_model
from whyserve_server.image.naming.namer import MAX_IMAGES_PER_SET, ImageNamer
from whyserve_server.usecases.audit.checks.base import AuditContext
from whyserve_server.usecases.audit.checks.context import build_shortcuts, get_artifact_classes
from whyserve_server.usecases.audit.naming_options import resolve_naming_model
from whyserve_server.usecases.audit.subjects.images import ImageSubject, locate_concept

_SEARCH_IMAGES = 480
_REFERENCE_IMAGES = 160  # Confirm the names of concepts. Those of the search count towards them.
_MAX_IMAGES = 800  # In all, with crops.
_MAX_CONCEPTS, _CROPS_PER_CONCEPT = 30, 4


def check_names(context: AuditContext[ImageSubject]) -> audit_pb2.Audit:
    """Write names into the earlier checks' findings, and return the shortcuts that those missed."""
    subject, options = context.subject, context.subject.options
    if not options.names:
        return audit_pb2.Audit()
    if not can_describe_context(subject.data.inputs.shape[1:]):
        return audit_pb2.Audit(notes=["Nothing was named: the images are too small for the naming model."])
    model = load_naming_model(*resolve_naming_model(subject.settings, options.naming_model))
    concepts = sorted(
        (feature for feature in context.findings.features if feature.HasField("class_index")),
        key=lambda feature: -feature.evidence_share,
    )[:_MAX_CONCEPTS]
    class_names = sorted({subject.view.classes[feature.class_index] for feature in concepts})
    terms = [*options.vocabulary, *(name.replace("_", " ") for name in class_names if name[:2].isalpha())]
    namer = ImageNamer(model, build_vocabulary(terms, options.contexts), subject.report_progress)
    sample = _EmbeddedSample(context, namer)
    naming = audit_pb2.Naming(
        label_source="model-labelled",
        model=model.manifest.source,
        fingerprint=model.manifest.fingerprint,
        terms=len(namer.vocabulary.terms),
    )
    shortcuts = _search_contexts(context, sample, naming) if options.reliance else []
    if context.rules and concepts:
        naming.checks.append("concepts")
        _name_concepts(context.rules, concepts, sample)
    if context.rules and context.findings.errors.groups:
        naming.checks.append("error_slices")
        _name_error_slices(context.rules, context.findings.errors.groups[:], sample)
    known = [*context.findings.shortcuts, *context.findings.confounded]
    if contexts := [shortcut for shortcut in known if shortcut.HasField("context")]:
        _name_contexts(contexts, context.predicted, sample)
    if contexts or shortcuts:
        naming.checks.append("contexts")
    naming.images = namer.image_count
    return audit_pb2.Audit(naming=naming, shortcuts=shortcuts)


class _EmbeddedSample:
    """The rows that were embedded so far. Each step prefers these to new ones."""

    def __init__(self, context: AuditContext[ImageSubject], namer: ImageNamer) -> None:
        self.subject, self.namer = context.subject, namer
        self.random = RandomStreams.from_seed(self.subject.options.seed).names
        self._similarities: dict[int, np.ndarray] = {}

    def score_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, terms]."""
        missing = np.setdiff1d(rows, list(self._similarities))
        to_unit_range = self.subject.modality.preprocessor.to_unit_range
        scores = self.namer.score_images(self.subject.data.inputs, missing, to_unit_range)
        self._similarities.update(zip(missing.tolist(), scores, strict=True))
        return np.reshape([self._similarities[row] for row in rows.tolist()], (len(rows), scores.shape[1]))

    def draw_rows(self, mask: np.ndarray, min_count: int = MAX_IMAGES_PER_SET) -> np.ndarray:
        """Return the distinct embedded rows of `mask`, and new ones up to `min_count` or the budget."""
        rows = np.flatnonzero(self.subject.data.exclude_duplicates(mask))
        is_embedded = np.isin(rows, list(self._similarities))
        new_count = max(min(min_count - is_embedded.sum(), _MAX_IMAGES - self.namer.image_count), 0)
        return np.concatenate([rows[is_embedded], self.random.permutation(rows[~is_embedded])[:new_count]])

    def score_mask(self, mask: np.ndarray) -> np.ndarray:
        return self.score_rows(self.draw_rows(mask))

    def name_context(self, inside: np.ndarray, outside: np.ndarray, families: Collection[np.ndarray]) -> str:
        """A default such as a plain photo matches no term, so it is named as the other side's negation."""
        if terms := attributes.name_context(inside, outside, families, self.random):
            return self.namer.vocabulary.format_name(terms)
        terms = attributes.name_context(outside, inside, families, self.random)
        return self.namer.vocabulary.format_name(terms, "not ")


def _search_contexts(
    context: AuditContext[ImageSubject], sample: _EmbeddedSample, naming: audit_pb2.Naming
) -> list[audit_pb2.Shortcut]:
    subject, random = context.subject, sample.random
    labelled = draw_sample(subject.data, context.predicted, context.confidence, random)
    if not len(labelled.rows):
        return []
    labelled = attributes.limit_sample(labelled, _SEARCH_IMAGES, random)
    naming.checks.append("context_search")
    naming.searched_classes.extend(subject.view.classes[index] for index in np.unique(labelled.labels))
    similarities, families = sample.score_rows(labelled.rows), sample.namer.vocabulary.families
    known = context.findings.shortcuts
    explained = get_artifact_classes([shortcut for shortcut in known if not shortcut.HasField("context")])
    covered = {shortcut.class_index for shortcut in known if shortcut.HasField("context")}
    shortcuts = []
    for candidate in attributes.find_attribute_shortcuts(labelled, similarities, families, random):
        pair = candidate.finding.class_index, candidate.finding.other_class_index
        if covered.issuperset(pair) or not explained.isdisjoint(pair):
            continue
        scores = np.full(len(context.predicted), np.nan)
        scores[labelled.rows] = candidate.scores
        for shortcut in build_shortcuts(subject, candidate.finding, scores):
            # The groups were formed by these terms, so only the predictions can confirm a name.
            inside, outside = (
                similarities[np.isin(labelled.labels, np.array(pair)) & (labelled.predicted == index)]
                for index in (shortcut.class_index, shortcut.context.other_class_index)
            )
            shortcut.text = sample.name_context(inside, outside, [candidate.family])
            shortcuts.append(shortcut)
            covered.add(shortcut.class_index)
    return shortcuts


def _name_contexts(
    shortcuts: list[audit_pb2.Shortcut], predicted: np.ndarray, sample: _EmbeddedSample
) -> None:
    dataset_rows, labels = sample.subject.dataset_rows, sample.subject.data.filled_labels
    for shortcut in shortcuts:
        groups = shortcut.context
        if groups.usual.rows:
            has_context = np.isin(dataset_rows, [*groups.usual.rows, *groups.other_counterexamples.rows])
            lacks_context = np.isin(dataset_rows, [*groups.other_usual.rows, *groups.counterexamples.rows])
        else:  # A confounded class. Without an accuracy, it was found from the predictions.
            classes = labels if groups.usual.HasField("accuracy") else predicted
            has_context = classes == shortcut.class_index
            lacks_context = (classes >= 0) & ~has_context
        inside, outside = sample.score_mask(has_context), sample.score_mask(lacks_context)
        shortcut.text = sample.name_context(inside, outside, sample.namer.vocabulary.families.values())


def _name_concepts(rules: RuleAudit, features: list[audit_pb2.Feature], sample: _EmbeddedSample) -> None:
    subject, values = sample.subject, _get_feature_values(rules, len(sample.subject.dataset_rows))
    rows = sample.draw_rows(~np.isnan(values[:, 0]), _REFERENCE_IMAGES)
    similarities = sample.score_rows(rows)
    for feature in features:
        concept = rules.features[feature.unit].concept
        assert concept is not None
        centres = locate_concept(subject.modality, subject.layer, concept)
        crops = subject.modality.crop_rows(np.array(concept.rows), centres)
        crop_similarities = sample.namer.score_images(
            crops, np.arange(len(crops))[:_CROPS_PER_CONCEPT], subject.modality.preprocessor.to_unit_range
        )
        is_other = ~np.isin(rows, concept.rows)
        feature.description = sample.namer.vocabulary.format_name(
            selection.name_concept(
                crop_similarities, similarities[is_other], values[rows[is_other], feature.unit]
            )
        )


def _name_error_slices(
    rules: RuleAudit, groups: list[audit_pb2.FailingGroup], sample: _EmbeddedSample
) -> None:
    values = _get_feature_values(rules, len(sample.subject.dataset_rows))
    for group in groups:
        is_inside = np.logical_and.reduce(
            [
                Premise(premise.unit, premise.on, premise.threshold).is_satisfied(
                    values[:, list(rules.feature_set.ids).index(premise.unit)]
                )
                for premise in group.premises
            ]
        )
        is_outside = ~is_inside & ~np.isnan(values[:, 0])
        inside, outside = sample.score_mask(is_inside), sample.score_mask(is_outside)
        group.description = sample.namer.vocabulary.format_name(
            selection.name_difference(inside, outside, sample.random)
        )


def _get_feature_values(rules: RuleAudit, row_count: int) -> np.ndarray:
    """Return [rows, features], with NaN for the rows whose activations the audit did not keep."""
    features, evaluation = rules.feature_set, rules.evaluation
    values = np.full((row_count, len(features.ids)), np.nan, np.float32)
    values[rules.sample.rows] = rules.sample.values[:, rules.sample.get_columns(features.ids)]
    values[evaluation.holdout_rows] = features.compute_values(evaluation.holdout_units)
    return values
