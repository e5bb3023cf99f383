"""Release gates: a policy's thresholds and an audit give a verdict. What was not measured does not pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from whyserve.findings import Finding, find_unmatched_shortcuts, list_findings
from whyserve.reports import artifacts, contexts, phrases, wording
from whyserve.reports.wording import MANY_CLASSES, get_row_noun, join_names
from whyserve.v1 import audit_pb2


@dataclass(frozen=True)
class GateCheck:
    """The outcome of one check.

    Attributes:
        name: Such as `accuracy`, `recall:LABEL` or `shortcuts`.
        failure: Why the check failed; "" if it passed.
        threshold: The minimum of a metric, or the maximum of a count. None for a precondition.
        value: The metric or the count. None for a precondition, or if it was not measured.
        lower_bound: A metric's 95% lower confidence bound, which must also reach `threshold`.
    """

    name: str
    failure: str
    threshold: float | None = None
    value: float | None = None
    lower_bound: float | None = None

    @property
    def passed(self) -> bool:
        return not self.failure


@dataclass(frozen=True)
class Verdict:
    checks: tuple[GateCheck, ...]
    failing_shortcuts: tuple[Finding, ...]
    stale_accepted: tuple[Finding, ...]
    """The policy's accepted findings that match no shortcut of the audit."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True, kw_only=True)
class GatePolicy:
    """The thresholds of a release. Each minimum is a fraction, or None to skip that check.

    Attributes:
        accepted: Shortcuts that do not fail `fail_on_shortcut`.
        exempt_classes: Classes that may go unmeasured. What is measured in them still counts.
    """

    min_accuracy: float | None = None
    min_recall: float | None = None
    min_fidelity: float | None = None
    min_off_data_fidelity: float | None = None
    fail_on_shortcut: bool = False
    accepted: Sequence[Finding] = ()
    exempt_classes: Sequence[str] = ()

    def evaluate_audit(self, audit: audit_pb2.Audit, baseline: audit_pb2.Audit | None = None) -> Verdict:
        """Check `audit`. In a comparison, `baseline` audits the earlier version, whose shortcuts pass."""
        checks = [*self._check_errors(audit), *self._check_fidelity(audit)]
        shortcuts = []
        if self.fail_on_shortcut:
            known = [*self.accepted, *(list_findings(baseline) if baseline else ())]
            shortcuts = find_unmatched_shortcuts(audit, known)
            failure = " ".join(
                f"{'New shortcut' if baseline else 'Shortcut'} detected for class "
                f"{audit.classes[shortcut.class_index].label}: "
                f"{_describe_cause(shortcut)}."
                for shortcut in shortcuts
            )
            checks += self._check_search(audit, is_comparison=baseline is not None)
            checks.append(GateCheck("shortcuts", failure, 0, len(shortcuts)))
        if checks:
            failure = ""
            if audit.errors.fails_test_split:
                failure = f"the model does not fit the test labels. {wording.describe_accuracy_gap(audit)}"
            checks.insert(0, GateCheck("test_labels", failure))
        findings = list_findings(audit)
        return Verdict(
            tuple(checks),
            tuple(Finding.from_shortcut(audit, shortcut) for shortcut in shortcuts),
            tuple(entry for entry in self.accepted if not any(map(entry.matches_finding, findings))),
        )

    def _check_errors(self, audit: audit_pb2.Audit) -> Iterator[GateCheck]:
        errors, thresholds = audit.errors, {"accuracy": self.min_accuracy, "recall": self.min_recall}
        source = "the test split" if audit.dataset.holdout_count else "the data"
        if not errors.images:
            yield from _fail_unmeasured(thresholds, f"duplicates aside, {source} has no labels")
            return
        note = wording.describe_duplicates(audit)
        if self.min_accuracy is not None:
            title, accuracy = (
                "hold-out " * (not errors.on_all_rows) + "accuracy",
                1 - errors.wrong / errors.images,
            )
            metric = _Metric("accuracy", title, accuracy, errors.accuracy_bound, errors.images)
            yield metric.check_minimum(self.min_accuracy, audit, note)
        if self.min_recall is not None:
            for entry in errors.recalls:
                label = audit.classes[entry.class_index].label
                metric = _Metric(
                    f"recall:{label}", f"recall of {label}", entry.recall, entry.recall_bound, entry.images
                )
                yield metric.check_minimum(self.min_recall, audit, note)
        if (self.min_accuracy, self.min_recall) != (None, None):
            measured = {entry.class_index for entry in errors.recalls}
            labels = (entry.label for entry in audit.classes if entry.class_index not in measured)
            cause = f"{source} has no label to measure accuracy or recall"
            yield self._check_coverage("label_coverage", audit, cause, labels)

    def _check_fidelity(self, audit: audit_pb2.Audit) -> Iterator[GateCheck]:
        quality, noun = audit.quality, get_row_noun(audit)
        holdout, off_data = {"fidelity": self.min_fidelity}, {"off_data_fidelity": self.min_off_data_fidelity}
        if not audit.rules:
            yield from _fail_unmeasured(holdout | off_data, "no rules could be extracted")
            return
        if not quality.holdout_images:
            yield from _fail_unmeasured(
                holdout,
                f"every hold-out {noun} is a duplicate of a training {noun}"
                if quality.holdout_copies
                else f"there are too few {noun}s for a hold-out",
            )
        elif self.min_fidelity is not None:
            value, bound = quality.holdout_fidelity, quality.holdout_fidelity_bound
            metric = _Metric("fidelity", "hold-out fidelity", value, bound, quality.holdout_images)
            yield metric.check_minimum(self.min_fidelity, audit)
            cause = f"no hold-out {noun} to measure fidelity"
            yield self._check_coverage("fidelity_coverage", audit, cause, audit.classes_not_held_out)
        if not quality.HasField("off_data_fidelity"):
            yield from _fail_unmeasured(off_data, "the model hardly uses the rules' features")
        elif self.min_off_data_fidelity is not None:
            value, bound = quality.off_data_fidelity, quality.off_data_fidelity_bound
            metric = _Metric("off_data_fidelity", "off-data fidelity", value, bound, quality.fitted_images)
            yield metric.check_minimum(self.min_off_data_fidelity, audit)

    def _check_search(self, audit: audit_pb2.Audit, *, is_comparison: bool) -> Iterator[GateCheck]:
        """Check that the shortcut search covered what the gate relies on."""
        noun = get_row_noun(audit)
        if untested := phrases.describe_untested_groups(audit):
            yield GateCheck(
                "neutral_words",
                f"neutral words were not tested: {untested}. Correct or remove them in the --neutral file.",
            )
        if audit.HasField("text") and not is_comparison:
            failure = (
                "the shortcut gate on one version of a text model needs neutral words: pass --neutral FILE. "
                "To detect new triggers, use `whyserve compare --fail-on-shortcut`."
            )
            yield GateCheck("shortcut_coverage", "" if audit.text.neutral_words else failure)
        elif len(audit.classes_not_searched) == len(audit.classes):
            names = join_names(audit.classes_not_searched, MANY_CLASSES)
            failure = f"no class has enough {noun}s to search for shortcuts: {names}."
            yield GateCheck("shortcut_coverage", failure, 0, len(audit.classes))
        else:
            cause = f"too few {noun}s to search for shortcuts"
            yield self._check_coverage("shortcut_coverage", audit, cause, audit.classes_not_searched)
        if audit.confounded:
            cause = "reliance on context was not measured, as class and context are confounded"
            labels = contexts.list_confounded_labels(audit)
            advice = "Add labelled images of each class in the others' contexts"
            yield self._check_coverage("context_coverage", audit, cause, labels, advice)

    def _check_coverage(
        self, name: str, audit: audit_pb2.Audit, cause: str, unmeasured: Iterable[str], advice: str = ""
    ) -> GateCheck:
        """Count the `unmeasured` classes that are not exempt."""
        if not (labels := [label for label in unmeasured if label not in self.exempt_classes]):
            return GateCheck(name, "", 0, 0)
        advice = f"{advice or f'Add {get_row_noun(audit)}s'}, or pass --exempt-class."
        return GateCheck(name, f"{cause} in {join_names(labels, MANY_CLASSES)}. {advice}", 0, len(labels))


@dataclass(frozen=True)
class _Metric:
    name: str
    title: str
    value: float
    lower_bound: float
    row_count: int

    def check_minimum(self, minimum: float, audit: audit_pb2.Audit, note: str = "") -> GateCheck:
        failure, noun, plural = "", get_row_noun(audit), "s" * (self.row_count != 1)
        if not self.value >= minimum:  # Negated, so that NaN fails.
            failure = f"{self.title} is {self.value:.2%}; the minimum is {minimum:.2%}."
        elif not self.lower_bound >= minimum:
            failure = (
                f"{self.title} is {self.value:.2%} on {self.row_count:,} {noun}{plural}, "
                f"with a 95% lower bound of {self.lower_bound:.2%}; the minimum is {minimum:.2%}. "
                f"Add {noun}s. {note}"
            )
        return GateCheck(self.name, failure.rstrip(), minimum, self.value, self.lower_bound)


def _describe_cause(shortcut: audit_pb2.Shortcut) -> str:
    if shortcut.HasField("context"):
        return contexts.describe_context(shortcut)
    return f"“{shortcut.text}”" if shortcut.text else artifacts.describe_artifact(shortcut)


def _fail_unmeasured(thresholds: dict[str, float | None], cause: str) -> Iterator[GateCheck]:
    for name, threshold in thresholds.items():
        if threshold is not None:
            yield GateCheck(
                name, f"{name.replace('off_data_', 'off-data ')} was not measured: {cause}.", threshold
            )
