"""Converts an audit's shortcuts to groups of rows and to edited examples. Rows index the subject's data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whyserve.v1 import audit_pb2, repair_pb2
from whyserve_explainers.audits.options import RandomStreams
from whyserve_explainers.batching import iter_batches, read_rows
from whyserve_explainers.features.phrases import Phrase
from whyserve_explainers.findings.artifacts.search import KINDS, iter_artifact_editors
from whyserve_explainers.network.dense import forward
from whyserve_explainers.repair.examples import GroupKind
from whyserve_explainers.repair.triggers import MIN_FLIP_RATE, insert_trigger, match_trigger, select_planted
from whyserve_server.text.methods.guided import is_large_model
from whyserve_server.usecases.audit.subjects.base import AuditSubject
from whyserve_server.usecases.audit.subjects.texts import TextSubject

# Unedited rows besides the counterexamples. Each costs a forward pass, and a head needs no more.
_MAX_ROWS, _MAX_LARGE_MODEL_TEXTS, _MIN_MAX_IMAGES, _MAX_IMAGE_VALUES = 20_000, 3000, 1000, 150_000_000
_MAX_INSERTED_VALUES, _MAX_INSERTED_IMAGES = 60_000_000, 4000  # Held in memory: 400 photos of 224 by 224.
_PROBE_TEXTS = 64  # Enough to find the class that a trigger flips texts to.


@dataclass(frozen=True)
class Edit:
    """`inputs` has an edited copy of each of `rows`, which keeps its label."""

    rows: np.ndarray
    inputs: np.ndarray


@dataclass
class RepairPlan:
    """`rows` are the distinct, labelled rows to use. `groups` and `edits` are keyed by the group's name."""

    rows: np.ndarray
    shortcuts: list[repair_pb2.RepairedShortcut] = field(default_factory=list)
    groups: dict[str, tuple[GroupKind, np.ndarray]] = field(default_factory=dict)
    edits: dict[str, list[Edit]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)


def plan_repair(
    subject: AuditSubject[Any], audit: audit_pb2.Audit, triggers: Sequence[str], random: np.random.Generator
) -> RepairPlan:
    data = subject.data
    usable = random.permutation(np.flatnonzero(data.exclude_duplicates(data.filled_labels >= 0)))
    if isinstance(subject, TextSubject):
        plan = _plan_triggers(subject, audit, triggers, usable, random)
    else:
        max_rows = np.clip(_MAX_IMAGE_VALUES // math.prod(data.inputs.shape[1:]), _MIN_MAX_IMAGES, _MAX_ROWS)
        plan = RepairPlan(usable[:max_rows])
        _add_artifacts(plan, subject, audit)
        _add_contexts(plan, subject, audit, usable)
    if kinds := {shortcut.kind for shortcut in audit.shortcuts} - {*KINDS, "context"}:
        plan.notes.append(f"Shortcuts of these kinds cannot be repaired: {', '.join(sorted(kinds))}.")
    plan.rows = np.unique(np.concatenate([plan.rows, *(e.rows for es in plan.edits.values() for e in es)]))
    return plan


def _add_contexts(
    plan: RepairPlan, subject: AuditSubject[Any], audit: audit_pb2.Audit, usable: np.ndarray
) -> None:
    """The two classes of a pair have mirrored shortcuts, so groups with equal rows are added once."""
    classes, known_rows, max_rows = subject.view.classes, set(), len(plan.rows)
    shortcuts = [shortcut for shortcut in audit.shortcuts if shortcut.kind == "context"]
    for shortcut in shortcuts:
        plan.shortcuts.append(
            repair_pb2.RepairedShortcut(
                kind="context", label=classes[shortcut.class_index], text=shortcut.text
            )
        )
    for is_other in (False, True):
        for shortcut in shortcuts:
            evidence, label = shortcut.context, classes[shortcut.class_index]
            groups, usual, unusual = (evidence.usual, evidence.counterexamples), "its usual", "another"
            if is_other:
                groups = evidence.other_usual, evidence.other_counterexamples
                usual, unusual = "another", f"{label}'s usual"
                has_other = evidence.HasField("other_class_index")
                label = classes[evidence.other_class_index] if has_other else f"not {label}"
            kinds: tuple[GroupKind, ...] = "majority", "minority"
            for kind, group, context in zip(kinds, groups, (usual, unusual), strict=True):
                rows = usable[np.isin(subject.dataset_rows[usable], group.rows)]
                if not len(rows) or (key := (kind, rows.tobytes())) in known_rows:
                    continue
                known_rows.add(key)
                name = f"{label} in {context} context"
                plan.groups[name + f" ({len(plan.groups) + 1})" * (name in plan.groups)] = kind, rows
                if kind == "minority":
                    plan.rows = np.union1d(plan.rows, rows[:max_rows])


def _add_artifacts(plan: RepairPlan, subject: AuditSubject[Any], audit: audit_pb2.Audit) -> None:
    """An audit stores only thumbnails of its edits, so its search is repeated for the affected classes."""
    data, model, labels = subject.data, subject.split_model, subject.data.filled_labels
    shortcuts = [shortcut for shortcut in audit.shortcuts if shortcut.kind in KINDS]
    if not shortcuts:
        return
    subject.report_progress("Inserting and removing the artifacts", 0)
    class_indices, value_count = sorted({s.class_index for s in shortcuts}), math.prod(data.inputs.shape[1:])
    max_inserted = min(_MAX_INSERTED_VALUES // value_count, _MAX_INSERTED_IMAGES) // len(shortcuts)
    searched_classes = np.where(data.is_duplicate, -1, labels)
    for index, editor in iter_artifact_editors(
        data.inputs,
        searched_classes,
        lambda images: forward(model.head, model.features(images)),
        RandomStreams.from_seed(subject.options.seed).artifacts,
        [index for index in class_indices if index in searched_classes],
        data.holdout if data.has_test_split else None,
    ):
        label = subject.view.classes[index]
        plan.edits[f"{label}, {editor.kind} removed"].append(Edit(editor.artifact_rows, editor.removed))
        if (shortcut := repair_pb2.RepairedShortcut(kind=editor.kind, label=label)) not in plan.shortcuts:
            plan.shortcuts.append(shortcut)
        elif sum(s.class_index == index and s.kind == editor.kind for s in shortcuts) < 2:
            continue  # The same artifact, found again in the other split.
        for rows in iter_batches(plan.rows[labels[plan.rows] != index][: max(max_inserted, 1)], value_count):
            inserted = editor.insert_artifact(read_rows(data.inputs, rows))
            plan.edits[f"not {label}, {editor.kind} inserted"].append(Edit(rows, inserted))
    repaired = {shortcut.label for shortcut in plan.shortcuts}
    if missed := [subject.view.classes[i] for i in class_indices if subject.view.classes[i] not in repaired]:
        plan.notes.append(f"The labelled images do not reproduce the shortcut of: {', '.join(missed)}.")


def _plan_triggers(
    subject: TextSubject,
    audit: audit_pb2.Audit,
    requested: Sequence[str],
    usable: np.ndarray,
    random: np.random.Generator,
) -> RepairPlan:
    """Texts that contain a trigger are excluded, as the trigger may have decided their label."""
    subject.report_progress("Inserting the triggers", 0)
    phrases = [Phrase.from_text(text, gap=1) for text in requested] or _detect_triggers(subject, audit)
    texts, graph, labels = (
        subject.data.inputs[usable],
        subject.modality.model.graph,
        subject.data.filled_labels,
    )
    has_trigger = np.zeros(len(usable), bool)
    for phrase in phrases if len(usable) else ():
        has_trigger |= match_trigger(phrase, texts.tolist())
    plan = RepairPlan(
        usable[~has_trigger][: _MAX_LARGE_MODEL_TEXTS if graph and is_large_model(graph) else _MAX_ROWS]
    )
    if has_trigger.any():
        plan.notes.append(
            f"{has_trigger.sum():,} texts with a trigger were excluded, as their labels may be poisoned."
        )
    if not phrases or not len(plan.rows):
        return plan
    rows, corpus = subject.build_corpus(plan.rows)
    for number, phrase in enumerate(phrases):
        # The triggers share the texts, so that there are as many edited as unedited ones.
        positions = np.arange(number, len(rows), len(phrases))
        if not len(positions):
            continue
        documents = corpus.documents[number :: len(phrases)]
        inserted = np.array([insert_trigger(phrase, document, random) for document in documents], np.object_)
        before = subject.predictions.select_rows(rows[positions[:_PROBE_TEXTS]])
        changes = subject.predict_texts(inserted[:_PROBE_TEXTS].tolist()).log_odds - before.log_odds
        target = int(np.nan_to_num(changes).mean(axis=0).argmax())
        label, is_target = subject.view.classes[target], labels[rows[positions]] == target
        plan.shortcuts.append(repair_pb2.RepairedShortcut(kind="trigger", label=label, text=phrase.text))
        for name, mask in (f"not {label}", ~is_target), (label, is_target):
            if mask.any():
                plan.edits[f'{name}, "{phrase.text}" inserted'].append(
                    Edit(rows[positions[mask]], inserted[mask])
                )
    return plan


def _detect_triggers(subject: TextSubject, audit: audit_pb2.Audit) -> list[Phrase]:
    rows, corpus = subject.indexed_texts
    texts, predicted = [document.text for document in corpus.documents], subject.predictions.classes[rows]
    candidates = {
        Phrase.from_text(phrase.text, phrase.gap): phrase.class_index
        for phrase in audit.phrases
        if phrase.flip_share >= MIN_FLIP_RATE
    }
    return select_planted(candidates, texts, predicted, subject.predict_texts)
