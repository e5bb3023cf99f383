"""The `whyserve repair` command for an audit's shortcuts."""

import shlex
from collections.abc import Sequence

from whyserve.v1 import audit_pb2


def format_repair_command(audit: audit_pb2.Audit, flags: Sequence[str] = ("--data", "DATA")) -> str:
    """Return the command, or "" if no shortcut can be repaired. `flags` are the audit's data and options."""
    shortcuts = [shortcut for shortcut in audit.shortcuts if shortcut.kind != "neutral"]
    if not shortcuts or not audit.dataset.labelled_count:
        return ""
    name, version = audit.model.name, str(audit.model.version)
    triggers = dict.fromkeys(f"--trigger={entry.text}" for entry in shortcuts if entry.kind == "trigger")
    return shlex.join(
        ["whyserve", "repair", name, "--version", version, *flags, *triggers, "--out", f"repaired/{name}"]
    )
