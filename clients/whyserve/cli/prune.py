"""`whyserve prune`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from whyserve import terminal
from whyserve.calls.jobs import ImageSettings
from whyserve.cli import jobs
from whyserve.cli.audit import TrustLabels
from whyserve.cli.gates import GATE_FAILED_STATUS
from whyserve.cli.options import (
    Json,
    Model,
    Version,
    parse_column_flags,
    parse_image_flags,
    with_client,
    with_flags,
)
from whyserve.cli.prune_view import print_prune_result
from whyserve.client import Client
from whyserve.columns import ColumnOptions


@with_client
@with_flags("image", parse_image_flags)
@with_flags("columns", parse_column_flags)
def prune(
    client: Client,
    image: ImageSettings,
    columns: ColumnOptions,
    model: Model,
    data: jobs.DataPath,
    out: Annotated[
        Path,
        Option(metavar="DIR", help="A new directory, or this model's. The next version is added to it."),
    ],
    method: Annotated[
        str,
        Option(
            metavar="auto|similarity",
            help="auto prunes all layers within --max-loss. similarity merges similar units of one layer.",
        ),
    ] = "auto",
    max_loss: Annotated[
        str | None,
        Option(
            metavar="POINTS",
            help="auto: the maximum accuracy drop, in percentage points. If the hold-out exceeds it, "
            "nothing is written and the exit status is 3. Default: 0.5.",
        ),
    ] = None,
    duplicate_threshold: Annotated[
        float | None, Option(help="similarity: the minimum similarity of merged duplicates. Default: 0.9.")
    ] = None,
    complement_threshold: Annotated[
        float | None, Option(help="similarity: the tolerance for merging complementary units. Default: 0.1.")
    ] = None,
    epochs: Annotated[
        int | None, Option(help="Fine-tuning epochs. Default: 1 for similarity; auto decides.")
    ] = None,
    layer: Annotated[
        str | None, Option(metavar="NAME", help="Prune only this dense layer. Default for auto: all layers.")
    ] = None,
    budget: Annotated[
        float | None,
        Option(
            metavar="MINUTES",
            help="auto: CPU time, summed over all cores. Default: 10, or 20 for a slow model.",
        ),
    ] = None,
    version: Version = None,
    seed: Annotated[int, Option(help="The random seed. It does not affect the hold-out.")] = 0,
    trust_labels: TrustLabels = False,
    as_json: Json = False,
) -> None:
    """Write a pruned copy of a model, and report its size, speed and accuracy."""
    with jobs.open_progress_bar() as on_progress:
        pruned = client.prune_model(
            model,
            jobs.read_data(data, columns),
            out,
            version=version,
            method=method,
            max_loss_points=None if max_loss is None else _parse_points(max_loss),
            duplicate_threshold=duplicate_threshold,
            complement_threshold=complement_threshold,
            epochs=epochs,
            layer=layer,
            budget_minutes=budget,
            seed=seed,
            trust_labels=trust_labels,
            on_progress=on_progress,
            **image,
        )
    terminal.print_json(pruned.result) if as_json else print_prune_result(pruned.result)
    for note in pruned.result.notes:
        terminal.print_line(note, "yellow", stderr=as_json)
    terminal.print_line(
        f"Wrote {pruned.folder}" if pruned.folder else "No model was written.", stderr=as_json
    )
    if pruned.result.limit_exceeded:
        raise typer.Exit(GATE_FAILED_STATUS)


def _parse_points(points: str) -> float:
    try:
        if 0 <= (value := float(points.removesuffix("%"))) <= 100:
            return value
    except ValueError:
        pass
    raise typer.BadParameter(
        f"expected points from 0 to 100, such as 0.5; got {points!r}.", param_hint="--max-loss"
    )
