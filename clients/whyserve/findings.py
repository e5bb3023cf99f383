"""Matches shortcuts across model versions, and against a file of accepted findings."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyserve.errors import InvalidArgument
from whyserve.v1 import audit_pb2

CONTEXT_KIND = "context"
"""The kind of a natural shortcut: a setting or a style."""

_KEYS = {"class": str, "kind": str, "text": str, "region": list, "reason": str}
_MIN_IOU = 0.25  # Intersection over union. A region keeps more than this across samples and seeds.


@dataclass(frozen=True)
class Finding:
    """The identity of a shortcut. An empty `region` matches any position."""

    label: str
    kind: str = ""
    text: str = ""
    region: tuple[int, ...] = ()
    """Top, left, height and width, in pixels."""

    @classmethod
    def from_shortcut(cls, audit: audit_pb2.Audit, shortcut: audit_pb2.Shortcut) -> Finding:
        label = audit.classes[shortcut.class_index].label
        if shortcut.text and shortcut.kind != CONTEXT_KIND:  # A context's name may change between audits.
            return cls(label, text=shortcut.text)
        region = shortcut.top, shortcut.left, shortcut.height, shortcut.width
        has_region = shortcut.kind in ("mark", "frame") and not shortcut.moves
        return cls(label, shortcut.kind, region=region if has_region else ())

    def matches_finding(self, other: Finding) -> bool:
        if (self.label, self.kind, self.text) != (other.label, other.kind, other.text):
            return False
        return not self.region or (bool(other.region) and _compute_iou(self.region, other.region) >= _MIN_IOU)

    def to_toml(self) -> str:
        values = {"class": self.label, "kind": self.kind, "text": self.text, "region": self.region}
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value)
        return "\n".join(["[[accept]]", *lines])


def find_unmatched_shortcuts(audit: audit_pb2.Audit, known: Sequence[Finding]) -> list[audit_pb2.Shortcut]:
    """Return the shortcuts of `audit` that match no finding in `known`."""
    return [
        shortcut
        for shortcut in audit.shortcuts
        if not any(finding.matches_finding(Finding.from_shortcut(audit, shortcut)) for finding in known)
    ]


def list_findings(audit: audit_pb2.Audit) -> list[Finding]:
    return [Finding.from_shortcut(audit, shortcut) for shortcut in audit.shortcuts]


def read_accepted_findings(path: Path) -> list[Finding]:
    """Read a TOML file of `[[accept]]` tables."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise _build_file_error(path, str(error)) from error
    entries = tables.pop("accept", [])
    if tables or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise _build_file_error(path, "it must hold only tables named `[[accept]]`.")
    for number, entry in enumerate(entries, start=1):
        if entry_error := _find_entry_error(entry):
            raise _build_file_error(path, f"entry {number} {entry_error}.")
    return [
        Finding(
            accepted["class"],
            accepted.get("kind", "").lower(),
            accepted.get("text", ""),
            tuple(accepted.get("region", ())),
        )
        for accepted in entries
    ]


def _find_entry_error(entry: dict[str, Any]) -> str:
    for key, value in entry.items():
        if key not in _KEYS:
            return f"has the key `{key[:40]}`. The keys are {', '.join(_KEYS)}"
        if not isinstance(value, _KEYS[key]):
            return f"needs {'a list' if _KEYS[key] is list else 'a string'} for `{key}`"
    if "class" not in entry or ("kind" in entry) == ("text" in entry):
        return "needs `class`, and either `kind` or `text`"
    region = entry.get("region", [0, 0, 1, 1])
    if len(region) != 4 or any(type(coordinate) is not int for coordinate in region) or min(region[2:]) < 1:
        return "needs top, left, height and width for `region`, as integers in pixels"
    return ""


def _build_file_error(path: Path, cause: str) -> InvalidArgument:
    return InvalidArgument(f"Cannot read the accepted findings in {path}: {cause}", "BAD_ACCEPT_FILE")


def _compute_iou(first: tuple[int, ...], second: tuple[int, ...]) -> float:
    rows, columns = (
        max(
            min(first[axis] + first[axis + 2], second[axis] + second[axis + 2])
            - max(first[axis], second[axis]),
            0,
        )
        for axis in (0, 1)
    )
    return rows * columns / max(first[2] * first[3] + second[2] * second[3] - rows * columns, 1)
