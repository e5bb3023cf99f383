"""`whyserve image`."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from PIL import Image
from rich.style import Style
from rich.text import Text
from typer import Argument, Option

from whyserve import terminal
from whyserve.calls.audit import AuditOptions
from whyserve.calls.jobs import is_traffic
from whyserve.cli.audit import Report, parse_audit_flags
from whyserve.cli.jobs import open_progress_bar, read_data
from whyserve.cli.options import Json, Model, Version, parse_column_flags, with_client, with_flags
from whyserve.client import Client
from whyserve.columns import ColumnOptions, reject_options
from whyserve.errors import InvalidArgument
from whyserve.images.data import escape_file_name
from whyserve.reports.image import ImageView, describe_peak_location, page
from whyserve.terminal import print_line

_THUMBNAIL_COLUMNS = 32  # Two thumbnails fit in 80 columns.


@with_client
@with_flags("options", parse_audit_flags)
@with_flags("columns", parse_column_flags)
def image(
    client: Client,
    options: AuditOptions,
    columns: ColumnOptions,
    model: Model,
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="Image files, or .npy files of one image each.")
    ],
    data: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Also show the deciding rule of the audit on this data, running it if needed.",
        ),
    ] = None,
    html: Report = None,
    target: Annotated[
        str | None, Option(metavar="CLASS", help="The heat map's class, by name. Default: the predicted one.")
    ] = None,
    target_class: Annotated[
        int | None, Option(metavar="INDEX", help="The heat map's class, by index.")
    ] = None,
    heat_map_method: Annotated[
        Literal["gradient", "occlusion"] | None,
        Option(help="Default: gradient if it gives a map, otherwise occlusion."),
    ] = None,
    version: Version = None,
    as_json: Json = False,
) -> None:
    """Show each image's predicted class and heat map. With --data, also the rule that decides it."""
    if target is not None and target_class is not None:
        raise typer.BadParameter("give --target or --target-class, not both.")
    if data is None:
        reject_options(columns, "it applies only with --data")
    dataset = None if data is None else read_data(data, columns)
    if data and is_traffic(data):  # Resolved once, so that all files share one audit.
        dataset = client.create_traffic_dataset(model, data)
    elif dataset is not None and not isinstance(dataset, str):
        with open_progress_bar() as on_progress:
            dataset = client.upload_dataset(dataset, on_progress=on_progress)
    draw_thumbnails = not as_json and can_draw_thumbnails()
    responses, has_failed = {}, False
    for file in files:
        try:
            with open_progress_bar() as on_progress:
                response = client.explain_image(
                    model,
                    file,
                    dataset,
                    target=target_class if target is None else target,
                    with_picture=bool(html or draw_thumbnails),
                    heat_map_method=heat_map_method,
                    version=version,
                    on_progress=on_progress,
                    **options,
                )
        except (InvalidArgument, OSError) as error:
            print_line(f"Error: {file}: {error}", stderr=True)
            has_failed = True
            continue
        name = escape_file_name(str(file))
        if as_json:
            terminal.print_json(response)
        else:
            print_image_explanation(ImageView(name, response), draw_thumbnails)
        if html:
            responses[name] = response
    if html and responses:
        html.write_text(page(responses), encoding="utf-8")
        print_line(f"Wrote {html}", stderr=True)
    if has_failed:
        raise typer.Exit(1)


def can_draw_thumbnails() -> bool:
    return terminal.create_console().color_system in ("256", "truecolor")


def print_image_explanation(view: ImageView, draw_thumbnails: bool) -> None:
    response = view.response
    print_line(f"{view.name}: {view.headline}, predicted by {view.source}", "bold")
    if evidence := view.describe_attribution():
        if draw_thumbnails and view.thumbnail:
            terminal.create_console().print(
                _render_thumbnails(view.thumbnail, view.render_overlay(response.heat_map)), crop=True
            )
            evidence += " Red is positive attribution, and blue is negative."
        print_line(f"  {evidence}")
    if response.HasField("rule"):
        print_line(f"  {view.describe_rule()}")
        for premise, (text, is_satisfied, feature) in zip(
            response.rule.premises, view.list_premises(), strict=True
        ):
            location = (
                is_satisfied
                and premise.on
                and feature.HasField("map")
                and describe_peak_location(feature.map)
            )
            outcome = f"{'Met' if is_satisfied else 'Not met'}: {text}, value {feature.value:.3g}"
            print_line(f"    {outcome}{f', strongest {location}' if location else ''}")
    if view.has_audit:
        print_line(f"  {view.describe_rule_agreement()}", "green" if response.agrees else "yellow")
        for heading, is_on in (("Features with a high value", True), ("Features with a low value", False)):
            names = [feature.name for feature in response.features if feature.on == is_on]
            print_line(f"  {heading}: {' '.join(names) or 'none'}", "dim")
    for line in view.list_notes():
        print_line(f"  {line}", "dim")


def _render_thumbnails(*thumbnails: Image.Image) -> Text:
    """Render images side by side, at two pixels per character."""
    line_count = min(
        _THUMBNAIL_COLUMNS, max(1, round(_THUMBNAIL_COLUMNS * thumbnails[0].height / thumbnails[0].width / 2))
    )
    resized = [
        np.asarray(thumbnail.resize((_THUMBNAIL_COLUMNS, 2 * line_count), Image.Resampling.BOX))
        for thumbnail in thumbnails
    ]
    text = Text(no_wrap=True)
    for line in range(line_count):
        for pixels in resized:
            text.append("  ")
            for pair in pixels[2 * line : 2 * line + 2].swapaxes(0, 1):
                upper, lower = (f"#{bytes(pixel).hex()}" for pixel in pair)
                text.append("▀", Style(color=upper, bgcolor=lower))
        text.append("\n" * (line < line_count - 1))
    return text
