"""Comparison of two data sets."""

from typing import Any, Unpack

from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import Data, DataOptions, OnProgress, ensure_dataset, is_stored_dataset, run_job
from whyserve.columns import ColumnOptions, pop_column_options
from whyserve.request_fields import build_message, build_model_spec
from whyserve.results import Drift
from whyserve.v1 import drift_pb2


class DriftCalls(BaseClient):
    async def compare_data(
        self,
        model: str,
        reference: Data,
        data: Data,
        *,
        version: int | str | None = None,
        significance: float | None = None,
        names: bool | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[DataOptions],
    ) -> Drift:
        """Test whether `data` differs from `reference`, and describe what changed. Labels are optional.

        `significance` is the maximum probability of a false alarm, 0.01 by default. `names` describes changes
        in images with the naming model, by default if the server has one. Column options apply to each data
        set that is not stored yet.
        """
        reference_columns, columns = assign_columns(pop_column_options(options), reference, data)
        image: dict[str, Any] = dict(options)
        request = drift_pb2.CompareDataRequest(
            model=build_model_spec(model, version),
            options=build_message(
                drift_pb2.DriftOptions, significance=significance, names=names, image=image
            ),
        )
        request.reference_id = await ensure_dataset(
            self, reference, on_progress, timeout, reference_columns, model=model
        )
        request.dataset_id = await ensure_dataset(self, data, on_progress, timeout, columns, model=model)
        return Drift(await run_job(self, "CompareData", request, on_progress, timeout))


def assign_columns(columns: ColumnOptions, *datasets: Data) -> list[ColumnOptions]:
    """Return the options of each data set. A stored one gets none, unless no other could use them."""
    is_stored = list(map(is_stored_dataset, datasets))
    return [ColumnOptions() if stored and not all(is_stored) else columns for stored in is_stored]
