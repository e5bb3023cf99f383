"""The gate options of `whyserve audit` and `whyserve compare`, and the output of their verdict."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from whyserve.findings import read_accepted_findings
from whyserve.gates import GatePolicy
from whyserve.terminal import print_line
from whyserve.v1 import audit_pb2

GATE_FAILED_STATUS = 3
"""The exit status of a failed gate. An error is 1, and a usage error is 2."""


def _build_minimum_option(metric: str) -> Any:
    return Option(
        min=0, max=1, metavar="FRACTION", help=f"Exit with 3 if the 95% lower bound of {metric} is lower."
    )


def parse_gate_flags(
    min_accuracy: Annotated[
        float | None, _build_minimum_option("accuracy (on the test split, or else on all rows)")
    ] = None,
    min_recall: Annotated[float | None, _build_minimum_option("any class's recall")] = None,
    min_fidelity: Annotated[float | None, _build_minimum_option("the rules' hold-out fidelity")] = None,
    min_off_data_fidelity: Annotated[float | None, _build_minimum_option("off-data fidelity")] = None,
    fail_on_shortcut: Annotated[
        bool,
        Option(
            "--fail-on-shortcut",
            help="Exit with 3 on a shortcut (for compare, a new one), or a class that cannot be tested.",
        ),
    ] = False,
    accept: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of shortcuts that do not fail the gate.")
    ] = None,
    exempt_class: Annotated[
        list[str] | None, Option(metavar="LABEL", help="A class that may go unmeasured. Repeatable.")
    ] = None,
) -> GatePolicy:
    if accept and not fail_on_shortcut:
        raise typer.BadParameter("--accept applies only with --fail-on-shortcut.")
    return GatePolicy(
        min_accuracy=min_accuracy,
        min_recall=min_recall,
        min_fidelity=min_fidelity,
        min_off_data_fidelity=min_off_data_fidelity,
        fail_on_shortcut=fail_on_shortcut,
        accepted=read_accepted_findings(accept) if accept else (),
        exempt_classes=exempt_class or (),
    )


def enforce_policy(
    policy: GatePolicy,
    audit: audit_pb2.Audit,
    baseline: audit_pb2.Audit | None = None,
    *,
    repair_command: str = "",
) -> None:
    """Print the verdict and any `repair_command` on standard error, and exit if it failed."""
    verdict = policy.evaluate_audit(audit, baseline)
    for entry in policy.accepted:
        outcome = "Accepted, but not found" if entry in verdict.stale_accepted else "Accepted"
        print_line(f"{outcome}: {entry.kind or entry.text} in {entry.label}.", "yellow", stderr=True)
    for check in verdict.checks:
        if not check.passed:
            print_line(f"Gate failed: {check.failure}", "bold red", stderr=True)
    if repair_command and (verdict.failing_shortcuts or not policy.fail_on_shortcut):
        print_line("To write a repaired version, run:", stderr=True)
        print_line(repair_command, "bold", stderr=True)
    if verdict.failing_shortcuts:
        print_line("To accept a shortcut after review, save its entry and pass --accept FILE:", stderr=True)
    for finding in verdict.failing_shortcuts:
        for line in finding.to_toml().split("\n"):
            print_line(line, stderr=True)
    if not verdict.passed:
        raise typer.Exit(GATE_FAILED_STATUS)
