"""Audits of image and text models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import Data, DataOptions, ImageSettings, OnProgress, ensure_dataset, run_job
from whyserve.columns import pop_column_options
from whyserve.errors import InvalidArgument
from whyserve.request_fields import build_message, build_model_spec, parse_enum
from whyserve.results import Audit, Comparison
from whyserve.text_files import TextFileError, read_lines
from whyserve.text_files.neutral import read_neutral_groups
from whyserve.v1 import audit_pb2, compare_pb2

_MAX_LINE_LENGTH = 10_000  # Well above the server's limit for a term.


class AuditOptions(DataOptions, total=False):
    """The fields of the `AuditOptions` message, with those of its `image` and the column options."""

    method: Literal["robust", "cred", "oas"] | None
    features: Literal["units", "concepts"] | None
    max_rules: int | None
    layer: str | None
    reliance: bool | None
    seed: int | None
    target_label: str | None
    trust_labels: bool | None
    neutral: Sequence[Sequence[str]] | str | os.PathLike[str] | None
    """Groups of interchangeable words, or the path of a file of them."""
    names: bool | None
    vocabulary: Sequence[str] | str | os.PathLike[str] | None
    """Additional terms for names, or the path of a file with one per line."""
    contexts: Sequence[str] | str | os.PathLike[str] | None
    """As `vocabulary`, but also tested as context shortcuts."""
    naming_model: str | None


class AuditCalls(BaseClient):
    async def audit(
        self,
        model: str,
        data: Data,
        *,
        version: int | str | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[AuditOptions],
    ) -> Audit:
        """Audit a text or image model: its errors, shortcuts, rules and phrases.

        Args:
            model: The model's name.
            data: A path, a DataFrame, `x`, `(x, y)`, `(x, y, x_test, y_test)`, or a stored `Dataset` or its
                id. `x` is a list of texts, or images [N, height, width] or [N, height, width, channels].
            version: A number or a TF-Serving label. Default: the newest.
            on_progress: Receives a `Job` with `stage`, `done` and `total`.
            timeout: The deadline in seconds. It ends the call but not the job.
            **options: See `AuditOptions`.
        """
        columns = pop_column_options(options)
        request = audit_pb2.ExplainGlobalRequest(
            model=build_model_spec(model, version), options=build_audit_options(options)
        )
        request.dataset_id = await ensure_dataset(self, data, on_progress, timeout, columns, model=model)
        return Audit(await run_job(self, "ExplainGlobal", request, on_progress, timeout))

    async def compare_versions(
        self,
        model: str,
        before: int | str,
        after: int | str,
        data: Data,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[AuditOptions],
    ) -> Comparison:
        """Audit and compare the versions `before` and `after`. The other arguments are those of `audit`."""
        columns = pop_column_options(options)
        request = compare_pb2.CompareVersionsRequest(
            before=build_model_spec(model, before),
            after=build_model_spec(model, after),
            options=build_audit_options(options),
        )
        request.dataset_id = await ensure_dataset(self, data, on_progress, timeout, columns, model=model)
        return Comparison(await run_job(self, "CompareVersions", request, on_progress, timeout))


def build_audit_options(options: AuditOptions) -> audit_pb2.AuditOptions:
    fields: dict[str, Any] = dict(options)
    fields["image"] = {key: fields.pop(key) for key in ImageSettings.__annotations__ if key in fields}
    fields["method"] = parse_enum(audit_pb2.RuleMethod, "RULE_METHOD_", options.get("method"))
    fields["features"] = parse_enum(audit_pb2.FeatureKind, "FEATURE_KIND_", options.get("features"))
    fields["neutral"] = [{"words": group} for group in _read_word_groups(fields.get("neutral") or ())]
    fields |= {name: _read_terms(fields.get(name) or ()) for name in ("vocabulary", "contexts")}
    return build_message(audit_pb2.AuditOptions, **fields)


def _read_terms(terms: Any) -> list[str]:
    if not isinstance(terms, str | os.PathLike):
        return list(terms)
    try:
        with (path := Path(terms)).open("rb") as file:
            lines = [line.strip() for line in read_lines(file, path.name, _MAX_LINE_LENGTH)]
    except (TextFileError, OSError) as error:
        raise InvalidArgument(str(error), "BAD_OPTION") from None
    if not (terms := [line for line in lines if line and not line.startswith("#")]):
        raise InvalidArgument(f"{path.name} holds no terms. Write one on each line.", "BAD_OPTION")
    return terms


def _read_word_groups(neutral: Any) -> list[list[str]]:
    if isinstance(neutral, str | os.PathLike):
        try:
            return read_neutral_groups(Path(neutral))
        except (TextFileError, OSError) as error:
            raise InvalidArgument(str(error), "BAD_OPTION") from None
    groups = list(neutral)
    if any(isinstance(group, str) for group in groups):
        raise InvalidArgument('`neutral` must be a list of groups, such as [["he", "she"]].', "BAD_OPTION")
    return list(map(list, groups))
