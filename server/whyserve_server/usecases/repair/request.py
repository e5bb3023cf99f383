"""Validates a RepairModel request, and builds its job specification."""

from typing import cast

from whyserve.v1 import audit_pb2, repair_pb2
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import InvalidInput, UnusableModel
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.usecases.audit.specs import build_audit_spec

MAX_TRIGGERS, MAX_TRIGGER_CHARS = 20, 200

_TARGET = "whyserve_server.usecases.repair.job:run_repair"


def build_repair_spec(
    model: Classifier, dataset: StoredDataset, requested: repair_pb2.RepairOptions, settings: Settings
) -> JobSpec:
    if model.servable is None:
        raise model.create_no_local_files_error()
    if model.scoring.kind == "multi_label":
        raise UnusableModel(
            "NOT_REPAIRABLE", f"`{model.name}` is multi-label; a repair needs mutually exclusive classes."
        )
    audit = cast(audit_pb2.AuditOptions, build_audit_spec(model, dataset, requested.audit, settings).options)
    if not dataset.info.labelled_count:
        raise InvalidInput(
            "BAD_DATA",
            f"A repair needs labels, and none of the {len(dataset):,} rows of the data set has one.",
        )
    if not dataset.info.holds_texts:
        if requested.triggers:
            raise InvalidInput(
                "BAD_OPTION", f"`triggers` requires a text model, and `{model.name}` is not one."
            )
        if requested.audit.HasField("reliance") and not audit.reliance:
            raise InvalidInput("BAD_OPTION", "A repair needs the shortcut search; got `reliance` false.")
        audit.reliance = True
    triggers = sorted({" ".join(trigger.split()) for trigger in requested.triggers})
    if len(triggers) > MAX_TRIGGERS:
        raise InvalidInput(
            "BAD_OPTION", f"`triggers` may have {MAX_TRIGGERS} phrases; got {len(triggers):,}."
        )
    for trigger in triggers:
        if not 0 < len(trigger) <= MAX_TRIGGER_CHARS:
            raise InvalidInput(
                "BAD_OPTION",
                f"Each of `triggers` must have 1 to {MAX_TRIGGER_CHARS} characters; got {len(trigger):,}.",
            )
    options = repair_pb2.RepairOptions(audit=audit, triggers=triggers)
    return JobSpec("repair", _TARGET, [model], dataset.info.id, options, bool(settings.tf_serving))
