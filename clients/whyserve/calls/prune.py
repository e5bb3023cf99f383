"""Pruning."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import Data, DataOptions, OnProgress, ensure_dataset
from whyserve.calls.model_download import check_output_directory, download_model
from whyserve.columns import pop_column_options
from whyserve.request_fields import build_message, build_model_spec, parse_enum
from whyserve.v1 import dataset_pb2, prune_pb2


@dataclass(frozen=True)
class Pruned:
    """`folder` is the new version directory, or None if nothing was pruned or `result.limit_exceeded`."""

    result: prune_pb2.PruneResult
    folder: Path | None


class PruneCalls(BaseClient):
    async def prune_model(
        self,
        model: str,
        data: Data,
        out: str | os.PathLike[str],
        *,
        version: int | str | None = None,
        method: str | None = None,
        max_loss: float | None = None,
        max_loss_points: float | None = None,
        duplicate_threshold: float | None = None,
        complement_threshold: float | None = None,
        epochs: int | None = None,
        layer: str | None = None,
        budget_minutes: float | None = None,
        seed: int = 0,
        trust_labels: bool = False,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **data_options: Unpack[DataOptions],
    ) -> Pruned:
        """Write a pruned copy of the model to the directory `out`, as its next version.

        `out` is a new directory, the model's, or one that holds earlier pruned copies of it.
        The accuracy limit is `max_loss_points` (0.5 is half a point, as for `--max-loss`) or `max_loss`, a
        fraction below 0.1 (0.005 is half a point). Nothing is written if the hold-out exceeds the limit.
        `budget_minutes` is CPU time. `data` is as for `audit`.
        """
        check_output_directory(Path(out), model)
        columns = pop_column_options(data_options)
        options = build_message(
            prune_pb2.PruneOptions,
            method=parse_enum(prune_pb2.PruneMethod, "PRUNE_METHOD_", method),
            max_loss=max_loss,
            max_loss_points=max_loss_points,
            duplicate_threshold=duplicate_threshold,
            complement_threshold=complement_threshold,
            epochs=epochs,
            layer=layer,
            budget_minutes=budget_minutes,
            seed=seed,
            trust_labels=trust_labels,
            image=build_message(dataset_pb2.ImageSettings, **data_options),
        )
        request = prune_pb2.PruneModelRequest(model=build_model_spec(model, version), options=options)
        request.dataset_id = await ensure_dataset(self, data, on_progress, timeout, columns, model=model)
        return Pruned(*await download_model(self, "PruneModel", request, Path(out), on_progress, timeout))
