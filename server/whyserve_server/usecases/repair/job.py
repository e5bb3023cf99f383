"""The repair job: audits the model, selects and evaluates a repair, and exports and verifies the result."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from whyserve.model_directory import REPAIR_RECORD, hash_file
from whyserve.v1 import dataset_pb2, repair_pb2
from whyserve_explainers.confidence import CONFIDENCE
from whyserve_explainers.repair.evaluation import Evaluation
from whyserve_explainers.repair.examples import MIN_GROUP_SIZE, Examples
from whyserve_explainers.repair.head import HeadFitter
from whyserve_explainers.repair.search import Repair, search_repair
from whyserve_server.classifier.runner import Outputs
from whyserve_server.errors import UnusableModel
from whyserve_server.graph.edits.nodes import GraphEdit
from whyserve_server.graph.edits.writer import write_saved_model
from whyserve_server.jobs.batches import ModelRef, open_modality
from whyserve_server.jobs.context import JobContext
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.audit.job import ensure_audit
from whyserve_server.usecases.audit.messages import to_message
from whyserve_server.usecases.model_files import attach_files, copy_assets, write_record
from whyserve_server.usecases.repair.context import RepairContext
from whyserve_server.usecases.repair.rewriters import (
    EMBEDDINGS,
    FINE_TUNING,
    HeadRewriter,
    NetworkRewriter,
    to_class_logits,
)
from whyserve_server.usecases.repair.shortcuts import plan_repair

_MAX_FITTED_CLASSES = 10  # Above this, only the classes of the shortcuts are refitted.
_VERIFIED_EXAMPLES = 32  # An incorrect export changes the logits of nearly every example.
_MAX_REMAINING_FLIP_RATE = 0.1
# Unedited texts have no trigger, so a loss is avoidable. Unedited images have the artifact, which helped.
_MAX_TEXT_LOSS = 0.01


def run_repair(job: JobContext) -> repair_pb2.RepairResult:
    options, (model,) = job.parse_options(repair_pb2.RepairOptions), job.models
    assert model.servable
    subject, audit = ensure_audit(job, model, options.audit)
    random = np.random.default_rng(options.audit.seed)
    plan = plan_repair(subject, audit, options.triggers, random)
    context = RepairContext(job, subject, plan)
    result = repair_pb2.RepairResult(
        model=model.spec,
        dataset_id=job.dataset.info.id,
        shortcuts=plan.shortcuts,
        source_sha256=hash_file(model.servable.directory / "saved_model.pb"),
        notes=plan.notes,
    )
    repair, edit = _search_repair(context, result, random, has_edits=bool(plan.edits))
    evaluation = repair.evaluation
    result.MergeFrom(
        to_message(
            repair_pb2.RepairResult,
            evaluation,
            groups=[to_message(repair_pb2.GroupAccuracy, group) for group in evaluation.groups],
            repaired=evaluation.is_gain,
            protocol=repair.protocol,
            trials=[to_message(repair_pb2.RepairTrial, trial) for trial in repair.trials],
            training_count=repair.training_count,
        )
    )
    result.notes.extend(_list_notes(evaluation, context, has_shortcuts=bool(plan.shortcuts)))
    if not result.repaired:
        return result

    job.report_progress("Writing the model")
    version_directory = job.scratch_directory / "model" / "1"
    write_saved_model(model.servable, edit, version_directory)
    copy_assets(model, version_directory)
    del edit  # Free its weights before loading the exported model.
    _verify_exported_model(context, version_directory, options.audit.image, repair.logits, random)
    write_record(model, options, result, version_directory / REPAIR_RECORD)
    result.files.extend(attach_files(job, version_directory))
    return result


def _search_repair(
    context: RepairContext, result: repair_pb2.RepairResult, random: np.random.Generator, *, has_edits: bool
) -> tuple[Repair, GraphEdit]:
    """Only edited examples are plentiful enough to fine-tune on. Raises if no method applies to the model."""
    model, job, head_rewriter, fitter, head_error = context.model, context.job, None, None, ""
    try:
        head_rewriter = HeadRewriter(model)
    except UnusableModel as error:
        head_error = f"The last layer of `{model.name}` cannot be refitted. {error.message}"
        if not has_edits:
            raise UnusableModel("NOT_REPAIRABLE", model.add_import_advice(head_error)) from error
    logits, *tensors = context.run_original((head_rewriter.input_name,) if head_rewriter else ())
    examples = context.build_examples(to_class_logits(logits, model.scoring))
    if head_rewriter:
        classes = _select_fitted_classes(examples, result)
        fitter = HeadFitter(examples, tensors[0], head_rewriter.original, classes)
    network_rewriter = NetworkRewriter(context, examples.origins, logits, random)

    def fine_tune(method: str, train: np.ndarray, predicted: np.ndarray) -> np.ndarray | None:
        try:
            return network_rewriter.train_network(method, train, predicted)
        except UnusableModel as error:
            message = model.add_import_advice(f"`{model.name}` cannot be fine-tuned. {error.message}")
            if not fitter:
                raise UnusableModel("NOT_REPAIRABLE", f"{head_error} {message}") from error
            result.notes.extend({message} - set(result.notes))
            return None

    methods = [EMBEDDINGS] * job.dataset.info.holds_texts + [FINE_TUNING]
    repair = search_repair(
        examples,
        fitter,
        {method: partial(fine_tune, method) for method in methods if has_edits},
        context.holdout,
        random,
        lambda stage, fraction: job.report_progress(stage, round(100 * fraction), 100),
        is_test_split=bool(job.dataset.info.holdout_count),
        max_unedited_loss=_MAX_TEXT_LOSS if job.dataset.info.holds_texts else 1.0,
    )
    if head_rewriter and repair.head:
        return repair, head_rewriter.build_edit(repair.head)
    return repair, network_rewriter.build_edit(
        next(trial.method for trial in repair.trials if trial.selected)
    )


def _select_fitted_classes(examples: Examples, result: repair_pb2.RepairResult) -> np.ndarray:
    """Return the labelled classes or, of many, those with counterexamples or with the most errors."""
    labels, predicted, class_count = examples.labels, examples.logits.argmax(axis=1), examples.logits.shape[1]
    present = np.unique(labels)
    is_error = (labels != predicted) & (examples.is_minority | (not result.shortcuts))
    error_counts = np.bincount(np.r_[labels[is_error], predicted[is_error]], minlength=class_count)
    ranked = present[np.argsort(-error_counts[present], kind="stable")]
    return np.union1d(ranked[:_MAX_FITTED_CLASSES], examples.context_classes)


def _list_notes(evaluation: Evaluation, context: RepairContext, *, has_shortcuts: bool) -> list[str]:
    notes, noun = [], context.modality.noun
    if not has_shortcuts:
        advice = " If you know a trigger, pass it as --trigger." * context.job.dataset.info.holds_texts
        notes.append(f"No repairable shortcut was found, so the groups are the classes.{advice}")
    if absent_count := len(context.model.scoring.classes) - len(np.unique(context.labels)):
        notes.append(f"Classes without labelled {noun}, whose accuracy was not measured: {absent_count:,}.")
    if evaluation.is_gain:
        return notes + [
            f"The edit still flips {group.flip_rate_after:.0%} of the group {group.name}."
            for group in evaluation.groups
            if (group.flip_rate_after or 0) > _MAX_REMAINING_FLIP_RATE
        ]
    if evaluation.gain_bound > 0:
        cause = "the worst group does not improve"
    else:
        examples = "minority groups" if has_shortcuts else "worst class"
        cause = f"the {CONFIDENCE:.0%} lower bound on the gain for the {examples} is not above 0"
    return [
        *notes,
        f"No gain was shown: {cause}. More labelled {noun} of the weakest groups may show one; a group "
        f"needs at least {MIN_GROUP_SIZE}.",
    ]


def _verify_exported_model(
    context: RepairContext,
    version_directory: Path,
    image_settings: dataset_pb2.ImageSettings,
    expected_logits: np.ndarray,
    random: np.random.Generator,
) -> None:
    """Raise unless the files reproduce `expected_logits` [examples, classes], whose NaN rows are skipped."""
    context.job.report_progress("Running the saved model")
    exported = load_model(context.model.name, 1, version_directory, warm=False)
    model_ref = ModelRef.from_model(exported, image_settings, is_served=False)
    indices = random.permutation(np.flatnonzero(np.isfinite(expected_logits).all(axis=1)))[
        :_VERIFIED_EXAMPLES
    ]
    outputs = open_modality(model_ref, context.job.dataset.info.id).runner.run(
        context.modality.rows, Outputs(probabilities=False, logits=True), row_indices=indices
    )
    expected, actual = expected_logits[indices], to_class_logits(outputs.logits, exported.scoring)
    difference = np.abs(softmax(actual, axis=1) - softmax(expected, axis=1)).max()
    if not difference <= (tolerance := exported.scoring.precision.get_head_tolerance(np.abs(expected).max())):
        raise UnusableModel(
            "NOT_REPAIRABLE",
            f"The exported model's probabilities differ from the repaired graph's by {difference:.2g}; the "
            f"maximum is {tolerance:.2g}. No model was written.",
        )
