"""Sentences about context shortcuts and confounded classes, for the terminal, the gate and the reports."""

from whyserve.v1 import audit_pb2


def describe_context(shortcut: audit_pb2.Shortcut) -> str:
    return f"its usual context ({shortcut.text or 'a setting or style'})"


def get_labels(audit: audit_pb2.Audit, shortcut: audit_pb2.Shortcut) -> tuple[str, str]:
    """Return the names of the shortcut's class and of what it is compared with."""
    evidence = shortcut.context
    has_other = evidence.HasField("other_class_index")
    other = audit.classes[evidence.other_class_index].label if has_other else "the other classes"
    return audit.classes[shortcut.class_index].label, other


def describe_accuracy(group: audit_pb2.ContextGroup) -> str:
    accuracy = f"{group.accuracy:.0%}" if group.HasField("accuracy") else "not measured"
    return f"{accuracy} (n={group.images:,})"


def describe_shortcut(audit: audit_pb2.Audit, shortcut: audit_pb2.Shortcut) -> str:
    (label, other), evidence = get_labels(audit, shortcut), shortcut.context
    sentences = [
        f"The model predicts {label} from {describe_context(shortcut)}.",
        f"Accuracy on {'test ' * (shortcut.split == 'test')}images of {label} is "
        f"{describe_accuracy(evidence.usual)} in that context, and "
        f"{describe_accuracy(evidence.counterexamples)} in the context of {other}.",
    ]
    if count := evidence.other_counterexamples.images:
        sentences.append(
            f"{shortcut.flip_share:.0%} of the images of {other} in the context of {label} (n={count:,}) "
            f"are predicted {label}."
        )
    return " ".join(sentences)


def describe_confounding(audit: audit_pb2.Audit, finding: audit_pb2.Shortcut) -> str:
    label, other = get_labels(audit, finding)
    if not finding.context.usual.HasField("accuracy"):
        return (
            f"The predictions of {label} follow {describe_context(finding)}, which alone separates them from "
            f"those of {other}. Label the images to test whether the model uses the object or the context."
        )
    return (
        f"Class {label} is confounded with {describe_context(finding)}, which alone separates it from "
        f"{other}. This data cannot show whether the model uses the object or the context. Collect images of "
        f"{label} in the context of {other}, and images of {other} in the context of {label}."
    )


def list_confounded_labels(audit: audit_pb2.Audit) -> list[str]:
    return list(dict.fromkeys(audit.classes[finding.class_index].label for finding in audit.confounded))
