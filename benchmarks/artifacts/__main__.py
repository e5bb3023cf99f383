"""python -m benchmarks.artifacts [MODEL_DIRECTORY]"""

import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.artifacts.cases import CASES
from benchmarks.artifacts.models import get_model_name, load_images, train_models
from benchmarks.harness import format_markdown_table
from tests.support.servers import SHARED, run_server
from whyserve import Client
from whyserve.v1 import audit_pb2


def describe_artifacts(artifacts: Iterable[audit_pb2.Shortcut]) -> str:
    return (
        "; ".join(
            f"{artifact.class_index}: {artifact.kind}, {artifact.evidence_share:.0%}"
            for artifact in artifacts
        )
        or "none"
    )


def main(root: Path) -> None:
    train_models(root)
    rows, detected_count, false_positives = [], 0, 0
    with run_server(root, job_nice=0) as server, Client(server.address) as client:
        for case in CASES:
            data = load_images(case, "test")
            planted, clean = (
                client.audit(
                    get_model_name(case, clean=is_clean),
                    data,
                    method="cred",
                    reliance=True,
                    trust_labels=True,
                )
                for is_clean in (False, True)
            )
            detected_count += any(
                artifact.class_index == case.label and artifact.kind in case.kinds
                for artifact in planted.shortcuts
            )
            false_positives += len(clean.shortcuts) + sum(
                artifact.class_index != case.label for artifact in planted.shortcuts
            )
            flags = map(describe_artifacts, (planted.shortcuts, planted.unused_cues, clean.shortcuts))
            rows.append([case.name, f"{case.data}, {case.network.upper()}", str(case.label), *flags])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(
        format_markdown_table(
            ["Artifact", "Data, model", "Class", "Shortcuts", "Unused", "Clean model"], rows
        )
    )
    print(f"\nDetected: {detected_count} of {len(rows)}. False positives: {false_positives}.")


if __name__ == "__main__":
    if not (SHARED / "data").is_dir():
        sys.exit(f"No data sets found in {SHARED}. Set WHYSERVE_SHARED.")
    main(Path(sys.argv[1]) if sys.argv[1:] else Path("out/models/artifacts"))
