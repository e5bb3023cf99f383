"""Prunes whole networks through a server, and compares each result with magnitude pruning.

    python -m benchmarks.pruning [--keep DIRECTORY] [CASE...]

`WHYSERVE_PRETRAINED` names a model root that holds `flowers` and `distilbert`. The rest are trained once.
"""

import argparse
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import format_markdown_table
from benchmarks.pruning.cases import CASES, Case
from benchmarks.pruning.magnitude import run_magnitude_baseline
from benchmarks.pruning.reference import compute_reference_accuracy, get_reported_rows
from tests.support.servers import link_models, serve_in_process
from whyserve import Client
from whyserve.v1 import prune_pb2
from whyserve_server.jobs.context import JobContext
from whyserve_server.serving.loading import load_model

HEADERS = [
    *("Model", "Limit", "Compression", "Speed-up", "Loss", "Disagreement", "Minutes", "CPU minutes"),
    *("GB", "Magnitude pruning: speed-up", "Loss", "Disagreement"),
]


class JobMeter(threading.Thread):
    """Samples the maximum CPU time and RSS over child processes, which include the job's."""

    seconds = peak_bytes = 0.0
    is_done = False

    def run(self) -> None:
        while not self.is_done:
            with suppress(psutil.Error):
                for child in psutil.Process().children(recursive=True):
                    self.peak_bytes = max(self.peak_bytes, child.memory_info().rss)
                    self.seconds = max(self.seconds, sum(child.cpu_times()[:2]))
            time.sleep(0.5)


def check_accuracy(data: object, version_directory: Path, result: prune_pb2.PruneResult) -> None:
    if isinstance(data, Path) and data.suffix == ".npz" and not result.holdout_copies:
        with np.load(data) as arrays:
            rows = get_reported_rows(arrays["y_test"])
            accuracy = compute_reference_accuracy(
                version_directory, arrays["x_test"][rows], arrays["y_test"][rows]
            )
        assert abs(accuracy - result.stages[-1].holdout_accuracy) < 1e-9, (
            "the reported accuracy differs from the exported model's"
        )


def benchmark_case(name: str, case: Case, scratch: Path, output_root: Path) -> list[str]:
    model_directory, data, meter = case.model(), case.data(), JobMeter(daemon=True)
    root = link_models(scratch / name, model_directory)
    with (
        serve_in_process(root, job_nice=0) as server,
        Client(server.address) as client,
        ExitStack() as cleanup,
    ):
        dataset, start_time = client.upload_dataset(data), time.monotonic()
        meter.start()
        pruned = client.prune_model(name, dataset, output_root / name, max_loss=case.limit / 100)
        meter.is_done, minutes, result = True, (time.monotonic() - start_time) / 60, pruned.result
        assert pruned.folder, result.notes
        check_accuracy(data, pruned.folder, result)
        first, last = result.stages
        cells = [
            *(
                f"`{name}`",
                f"{case.limit:g}",
                f"{first.parameters / last.parameters:.2f}",
                f"{result.speedup:.2f}",
            ),
            *(
                f"{100 * (first.holdout_accuracy - last.holdout_accuracy):.2f}",
                f"{1 - last.holdout_agreement:.1%}",
            ),
            *(f"{minutes:.1f}", f"{meter.seconds / 60:.1f}", f"{meter.peak_bytes / 1e9:.1f}"),
        ]
        print(*cells, flush=True)
        job_payload = {
            "settings": server.app.settings.model_dump(mode="json"),
            "dataset_id": dataset.id,
            "models": [(name, 1, str(root / name / "1"), load_model(name, 1, root / name / "1").fingerprint)],
            "options": prune_pb2.PruneOptions(method=result.method).SerializeToString().hex(),
        }
        speedup, loss, changed = run_magnitude_baseline(
            JobContext(job_payload, lambda _: None, cleanup), result
        )
    return [*cells, f"{speedup:.2f}", f"{100 * loss:.2f}", f"{changed:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--keep", type=Path, help="a model root for the pruned models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            benchmark_case(name, CASES[name], Path(scratch), arguments.keep or Path(scratch, "out"))
            for name in arguments.cases
        ]
    print(format_markdown_table(HEADERS, rows))


if __name__ == "__main__":
    main()
