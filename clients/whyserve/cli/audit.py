"""`whyserve audit` and `whyserve compare`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from whyserve import terminal
from whyserve.calls.audit import AuditOptions
from whyserve.calls.jobs import ImageSettings
from whyserve.cli.audit_view import print_audit, print_comparison
from whyserve.cli.gates import enforce_policy, parse_gate_flags
from whyserve.cli.jobs import DataPath, open_progress_bar, read_data
from whyserve.cli.options import (
    Json,
    Model,
    Version,
    parse_column_flags,
    parse_image_flags,
    with_client,
    with_flags,
)
from whyserve.cli.repair_command import build_repair_command
from whyserve.client import Client
from whyserve.columns import ColumnOptions
from whyserve.gates import GatePolicy
from whyserve.results import Audit, Comparison, Drift

Report = Annotated[Path | None, Option(metavar="OUT", dir_okay=False, help="Also write an HTML report.")]
TrustLabels = Annotated[
    bool, Option("--trust-labels", help="Continue although the predictions do not match the labels.")
]


@with_flags("image", parse_image_flags)
def parse_audit_flags(
    image: ImageSettings,
    method: Annotated[
        str | None, Option(metavar="robust|cred|oas", help="The rule extraction method. Default: robust.")
    ] = None,
    features: Annotated[
        str | None,
        Option(metavar="units|concepts", help="The features that rules use. Default: concepts for photos."),
    ] = None,
    max_rules: Annotated[
        int | None, Option(metavar="N", help="The maximum number of rules, including the default rule.")
    ] = None,
    layer: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The feature layer; see `whyserve models`. Default: the penultimate one."
        ),
    ] = None,
    reliance: Annotated[
        bool | None,
        Option(
            help="Search for shortcuts, and compute reliance (occlusion) maps. Default: with robust only.",
            show_default=False,
        ),
    ] = None,
    seed: Annotated[
        int, Option(min=0, metavar="N", help="The random seed. It does not affect the hold-out.")
    ] = 0,
    target_label: Annotated[
        str | None, Option(metavar="LABEL", help="The label of a multi-label model to audit.")
    ] = None,
    trust_labels: TrustLabels = False,
    neutral: Annotated[
        Path | None,
        Option(metavar="FILE", help="Words that a text model should treat alike, one group per line."),
    ] = None,
    names: Annotated[
        bool | None,
        Option(
            help="Name findings in words. Default: if `whyserve setup-names` was run.", show_default=False
        ),
    ] = None,
    vocabulary: Annotated[
        Path | None, Option(metavar="FILE", help="Additional terms for names, one per line.")
    ] = None,
    contexts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Additional settings or styles to test and name, one per line."),
    ] = None,
) -> dict[str, Any]:
    return {
        "method": method,
        "max_rules": max_rules,
        "layer": layer,
        "reliance": reliance,
        "seed": seed,
        "features": features,
        "target_label": target_label,
        "trust_labels": trust_labels,
        "neutral": neutral,
        "names": names,
        "vocabulary": vocabulary,
        "contexts": contexts,
        **image,
    }


@with_client
@with_flags("options", parse_audit_flags)
@with_flags("policy", parse_gate_flags)
@with_flags("columns", parse_column_flags)
def audit(
    client: Client,
    context: typer.Context,
    options: AuditOptions,
    policy: GatePolicy,
    columns: ColumnOptions,
    model: Model,
    data: DataPath,
    version: Version = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Audit a text or image model: errors, shortcuts, and IF-THEN rules with their fidelity."""
    _require_search(policy, options)
    rows = read_data(data, columns)
    with open_progress_bar() as on_progress:
        result = client.audit(model, rows, version=version, on_progress=on_progress, **options)
    write_result(result, print_audit, as_json, report)
    enforce_policy(policy, result.message, repair_command=build_repair_command(context, result.message))


@with_client
@with_flags("options", parse_audit_flags)
@with_flags("policy", parse_gate_flags)
@with_flags("columns", parse_column_flags)
def compare(
    client: Client,
    context: typer.Context,
    options: AuditOptions,
    policy: GatePolicy,
    columns: ColumnOptions,
    model: Model,
    before: Annotated[str, Argument(metavar="V1", help="The first version: a number or TF-Serving label.")],
    after: Annotated[str, Argument(metavar="V2", help="The second version.")],
    data: DataPath,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Show which classes, features, rules and phrases changed between two versions of a model."""
    _require_search(policy, options)
    rows = read_data(data, columns)
    with open_progress_bar() as on_progress:
        result = client.compare_versions(model, before, after, rows, on_progress=on_progress, **options)
    write_result(result, print_comparison, as_json, report)
    command = build_repair_command(context, result.message.after)
    enforce_policy(policy, result.message.after, result.message.before, repair_command=command)


def _require_search(policy: GatePolicy, options: AuditOptions) -> None:
    if policy.fail_on_shortcut:
        if options["reliance"] is False:
            raise typer.BadParameter(
                "--fail-on-shortcut needs the shortcut search, which --no-reliance disables."
            )
        options["reliance"] = True


def write_result(
    result: Audit | Comparison | Drift,
    print_result: Callable[[Any], None],
    as_json: bool,
    report: Path | None,
) -> None:
    if report:  # First, as a reader such as `head` may end the command while it prints.
        result.save_html(report)
    (terminal.print_json if as_json else print_result)(result.message)
    if report:
        terminal.print_line(f"Wrote {report}", stderr=True)
