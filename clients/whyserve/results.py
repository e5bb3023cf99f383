"""Audit, comparison and drift results that render as HTML, in a notebook or to a file."""

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from google.protobuf.message import Message

from whyserve.json_encoding import to_dict
from whyserve.reports import drift as drift_wording
from whyserve.v1 import audit_pb2, compare_pb2, drift_pb2, phrases_pb2, records_pb2, text_pb2


class _Result[M: Message]:
    """Exposes every field of `message`, the protobuf message that the server sent."""

    def __init__(self, message: M) -> None:
        self.message = message

    def __getattr__(self, name: str) -> Any:
        if name == "message":  # Not set yet while the object is being copied.
            raise AttributeError(name)
        return getattr(self.message, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.message.DESCRIPTOR.fields_by_name]


class Record(_Result[records_pb2.Record]):
    """A recorded prediction."""

    @property
    def explanation(self) -> text_pb2.ExplainTextResponse | audit_pb2.ExplainImageResponse | None:
        name = self.message.WhichOneof("explanation")
        return getattr(self.message, name) if name else None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON that `--json` prints. An absent `prediction` or `explanation` is None."""
        fields = {"prediction": None} | to_dict(self.message)
        explanation = fields.pop(self.message.WhichOneof("explanation") or "", None)
        return fields | {"explanation": explanation}

    def __repr__(self) -> str:
        record = self.message
        return f"<Record {record.request_id}/{record.row_index} of {record.model.name}, {record.time}>"


class _Report[M: Message](_Result[M]):
    _NOTEBOOK_HEIGHT: ClassVar[int] = 720

    def html(self) -> str:
        """Return the report as a self-contained HTML page."""
        raise NotImplementedError

    def save_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        # An iframe isolates the report's styles from the notebook's.
        style = f"width: 100%; height: {self._NOTEBOOK_HEIGHT}px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'


class Audit(_Report[audit_pb2.Audit]):
    features: Sequence[audit_pb2.Feature]
    rules: Sequence[audit_pb2.Rule]
    classes: Sequence[audit_pb2.ClassAudit]
    shortcuts: Sequence[audit_pb2.Shortcut]
    phrases: Sequence[phrases_pb2.Phrase]
    quality: audit_pb2.Quality
    errors: audit_pb2.Errors

    def html(self) -> str:
        return _render_report(
            "text_audit.html" if self.message.HasField("text") else "audit.html", audit=self.message
        )

    def __repr__(self) -> str:
        model, quality = self.message.model, self.message.quality
        fidelity = (
            f"{quality.holdout_fidelity:.1%}" if quality.HasField("holdout_fidelity") else "not measured"
        )
        metrics = f"{quality.rule_count} rules, hold-out fidelity {fidelity}"
        return f"<Audit of {model.name}/{model.version}: {metrics}>"


class Comparison(_Report[compare_pb2.Comparison]):
    def html(self) -> str:
        return _render_report(
            "text_compare.html" if self.message.after.HasField("text") else "compare.html",
            comparison=self.message,
        )

    def __repr__(self) -> str:
        before, after = self.message.before.model, self.message.after.model
        versions = f"{before.name}/{before.version} and {after.version}"
        return f"<Comparison of {versions}: {self.message.agreement:.1%} agree>"


class Drift(_Report[drift_pb2.Drift]):
    drift_detected: bool
    changes: Sequence[drift_pb2.DataChange]
    evidence: Sequence[drift_pb2.DecisionEvidence]

    @property
    def passed(self) -> bool:
        """The verdict of `--fail-on-drift`: no drift was detected, in enough rows."""
        return self.message.has_enough_rows and not self.message.drift_detected

    def html(self) -> str:
        return _render_report("drift.html", drift=self.message)

    def __repr__(self) -> str:
        model = self.message.model
        return f"<Drift for {model.name}/{model.version}: {drift_wording.describe_verdict(self.message)}>"


def _render_report(template: str, **result: Message) -> str:
    # Imported here, so that callers who render no report need no NumPy.
    from whyserve.reports import artifacts, contexts, drawing, html, names, phrases, summary, wording

    return html.render_template(
        template,
        artifacts=artifacts,
        contexts=contexts,
        drawing=drawing,
        drift_wording=drift_wording,
        wording=wording,
        summary=summary,
        names=names,
        phrases=phrases,
        **result,
    )
