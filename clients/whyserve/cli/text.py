"""`whyserve text`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from whyserve import terminal
from whyserve.cli.options import Json, Model, Version, with_client
from whyserve.cli.text_view import build_terminal_legend, print_explanation, print_legend
from whyserve.client import Client
from whyserve.reports.text import TextView, render_text_page


@with_client
def text(
    client: Client,
    model: Model,
    texts: Annotated[list[str] | None, typer.Argument(metavar="TEXT", help="The texts.")] = None,
    pairs: Annotated[
        list[str] | None,
        Option(
            "--pair", metavar="TEXT", help="The second text, for a model that takes two. One for each TEXT."
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=VALUE", help="Another input of the model. Can be repeated."),
    ] = None,
    file: Annotated[
        Path | None,
        Option(
            metavar="PATH", help="Explain and summarize a file of texts, or traffic:7d. - is standard input."
        ),
    ] = None,
    text_column: Annotated[
        str | None,
        Option(metavar="NAME", help="The table's text column; its number if there is no header."),
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="OUT", dir_okay=False, help="Also write an HTML page.")
    ] = None,
    top: Annotated[int, Option(min=0, metavar="N", help="How many n-grams the table shows.")] = 10,
    version: Version = None,
    target_label: Annotated[
        str | None, Option("--target", "--target-label", metavar="CLASS", help="Explain this class, by name.")
    ] = None,
    target_class: Annotated[int | None, Option(metavar="INDEX", help="Explain this class, by index.")] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="lrp|guided|deletion",
            help="Default: lrp for a text CNN, guided (AttnLRP) for a Transformer, "
            "otherwise deletion (occlusion).",
        ),
    ] = None,
    ratio: Annotated[
        str | None, Option(metavar="absolute|zero|epsilon", help="The LRP rule. Default: absolute (LRP-A).")
    ] = None,
    epsilon: Annotated[float | None, Option(help="LRP-epsilon's stabiliser. Default: 0.01.")] = None,
    greedy_search: Annotated[
        bool, Option("--greedy-search", help="Find the sufficient set with the paper's greedy search.")
    ] = False,
    even_word_split: Annotated[
        bool, Option("--even-word-split", help="Split each n-gram's relevance evenly over its words.")
    ] = False,
    sets: Annotated[bool, Option(help="Find the sufficient and necessary sets, and not only scores.")] = True,
    verify: Annotated[
        bool, Option("--verify", help="Rerun the model with the reported words kept, and with them deleted.")
    ] = False,
    max_forward_passes: Annotated[
        int | None, Option(metavar="N", help="The maximum number of edited texts. Default: 1,000.")
    ] = None,
    below_confidence: Annotated[
        float | None, Option(metavar="P", help="Explain only predictions with a probability below this.")
    ] = None,
    only_classes: Annotated[
        list[str] | None,
        Option(
            "--only-class",
            "--only-classes",
            metavar="CLASS",
            help="Explain only these predicted classes. Repeatable.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Explain a text model's predictions: n-gram attributions, and the sufficient and necessary sets."""
    if target_label is not None and target_class is not None:
        raise typer.BadParameter("give --target or --target-class, not both.")
    if not all("=" in assignment for assignment in inputs or ()):
        raise typer.BadParameter("--input takes NAME=VALUE.")
    if pairs and len(pairs) != len(texts or ()):
        raise typer.BadParameter(f"give one --pair for each TEXT; got {len(pairs)} for {len(texts or ())}.")
    options: dict[str, Any] = {
        "version": version,
        "target": target_class if target_label is None else target_label,
        "method": method,
        "ratio": ratio,
        "epsilon": epsilon,
        "greedy_search": greedy_search,
        "even_word_split": even_word_split,
        "sets": None if sets else False,
        "inputs": dict(assignment.split("=", 1) for assignment in inputs or ()),
        "verify": verify,
        "max_forward_passes": max_forward_passes,
        "below_confidence": below_confidence,
        "only_classes": only_classes,
    }
    if file and not texts:
        from whyserve.cli.text_file import explain_file  # Single texts start faster without it.

        explain_file(
            client, model, file, column=text_column, options=options, top=top, html=html, as_json=as_json
        )
        return
    if file or not texts:
        raise typer.BadParameter("give either TEXT or --file.")
    if text_column is not None:
        raise typer.BadParameter("it applies only with --file.", param_hint="--text-column")

    views = []
    for index, result in enumerate(client.explain_texts(model, texts, text_pairs=pairs or (), **options)):
        if result.HasField("error"):
            terminal.print_line(f"Error: text {index + 1}: {result.error.message}", stderr=True)
            continue
        views.append(
            TextView.from_response(texts[index], pairs[index] if pairs else None, result.explanation)
        )
        if as_json:
            terminal.print_json(result.explanation)
        else:
            print_explanation(views[-1], top)
    if not as_json:
        print_legend(
            {term: meaning for view in views for term, meaning in build_terminal_legend(view, top).items()}
        )
    if html and views:
        html.write_text(render_text_page(views), encoding="utf-8")
        terminal.print_line(f"Wrote {html}", stderr=True)
    if len(views) < len(texts):
        raise typer.Exit(1)
