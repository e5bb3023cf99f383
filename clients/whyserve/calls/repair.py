"""Repair of shortcuts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from whyserve.calls.audit import AuditOptions, build_audit_options
from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import Data, OnProgress, ensure_dataset
from whyserve.calls.model_download import check_output_directory, download_model
from whyserve.columns import pop_column_options
from whyserve.request_fields import build_message, build_model_spec
from whyserve.v1 import repair_pb2


@dataclass(frozen=True)
class Repaired:
    """`directory` is the new version directory, or None if the repair showed no gain."""

    result: repair_pb2.RepairResult
    directory: Path | None


class RepairCalls(BaseClient):
    async def repair(
        self,
        model: str,
        data: Data,
        out: str | os.PathLike[str],
        *,
        version: int | str | None = None,
        triggers: str | Sequence[str] = (),
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[AuditOptions],
    ) -> Repaired:
        """Write a copy of the model that relies less on its shortcuts to `out`, as its next version.

        `out` is a new directory, the model's, or one that holds earlier copies of it. `triggers` are phrases
        that should have no effect on a text model; by default they are detected. `data` must have labels.
        It and the other arguments are those of `audit`, whose stored result is reused.
        """
        check_output_directory(Path(out), model)
        columns = pop_column_options(options)
        repair_options = build_message(
            repair_pb2.RepairOptions,
            audit=build_audit_options(options),
            triggers=[triggers] if isinstance(triggers, str) else list(triggers),
        )
        request = repair_pb2.RepairModelRequest(
            model=build_model_spec(model, version), options=repair_options
        )
        request.dataset_id = await ensure_dataset(self, data, on_progress, timeout, columns, model=model)
        return Repaired(*await download_model(self, "RepairModel", request, Path(out), on_progress, timeout))
