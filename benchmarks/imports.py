"""`whyserve import` on five hub models: its time and memory, and agreement with the source's own pipeline.

python -m benchmarks.imports [--root DIRECTORY] [--inputs N] [NAME...]

A model that the root already has is not imported again. The exit status is 1 if a limit is exceeded.
"""

import argparse
import hashlib
import importlib.util
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import whyserve
from benchmarks.harness import PRETRAINED, format_markdown_table
from tests.support.servers import SHARED, link_models, run_server
from whyserve.data import load_data
from whyserve.v1 import audit_pb2, text_pb2
from whyserve_server.importing.process import run_in_subprocess

TEXT, IMAGE = "text-classification", "image-classification"
MODELS = {
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXT),
    "toxic_bert": ("unitary/toxic-bert", TEXT),
    "vit": ("google/vit-base-patch16-224", IMAGE),
    "resnet50": ("microsoft/resnet-50", IMAGE),
    "resnet18": ("timm/resnet18.a1_in1k", IMAGE),
}
MAX_DIFFERENCES = {TEXT: 0.001, IMAGE: 0.01}
MAX_IMPORT_SECONDS, MAX_IMPORT_GIGABYTES = 180, 6
_REFERENCE_DIRECTORY = Path("out/imports/references")
_TIMED_COUNTS = {"sentences.test.csv": 40, "imdb.test.csv.gz": 4}


class Measurement(NamedTuple):
    description: str
    value: float
    limit: float | None = None


def sample_rows(rows: list[str], count: int) -> list[str]:
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]


def sample_texts(file_name: str, count: int) -> list[str]:
    return sample_rows(list(load_data(SHARED / "data/text" / file_name).texts), count)  # type: ignore[union-attr]


def sample_inputs(task: str, count: int) -> list[str]:
    """A tenth of the texts are whole reviews, some beyond 512 tokens. The images differ in size and style."""
    if task == IMAGE:
        paths = (path for path in (SHARED / "data/photos").rglob("*.*") if path.suffix != ".txt")
        return sample_rows(sorted(map(str, paths)), count)
    texts = sample_texts("imdb.test.csv.gz", count // 10) + sample_texts("sent140.test.csv", count // 2)
    return texts + sample_texts("sentences.test.csv", count - len(texts))


def measure_import(hub_id: str, model_directory: Path) -> Iterator[Measurement]:
    """Memory is the sum over the process tree. A model that is not cached is downloaded in this time."""
    command = [str(Path(sys.executable).with_name("whyserve")), "import", hub_id, "--out", model_directory]
    start_usage, start_time, peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime
    yield Measurement("Import, elapsed seconds", time.monotonic() - start_time, MAX_IMPORT_SECONDS)
    yield Measurement("Import, CPU seconds", cpu_seconds)
    yield Measurement("Import, peak GB", peak_bytes / 1e9, MAX_IMPORT_GIGABYTES)


def load_references(hub_id: str, task: str, inputs: list[str]) -> np.ndarray:
    """Return the source's probabilities [inputs, classes], which are cached."""
    arguments = {"hub_id": hub_id, "task": task, "inputs": inputs}
    path = _REFERENCE_DIRECTORY / f"{hashlib.sha256(json.dumps(arguments).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        target = "benchmarks.source_pipelines:predict_with_source"
        probabilities = run_in_subprocess(target, arguments, lambda *_: None)  # type: ignore[arg-type]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, probabilities)
    return np.load(path)


def measure_agreement(client: whyserve.Client, name: str, input_count: int) -> Iterator[Measurement]:
    """Each raw text or image file is explained, and the response's prediction is compared."""
    hub_id, task = MODELS[name]
    inputs = sample_inputs(task, input_count)
    expected = load_references(hub_id, task, inputs)
    responses: list[Any]
    if task == TEXT:
        responses = [client.explain_text(name, text, sets=False) for text in inputs]
        slow_count = sum(response.method != text_pb2.TEXT_METHOD_GUIDED for response in responses)
        yield Measurement("Truncated texts", sum(response.truncated for response in responses))
    else:
        responses = [client.explain_image(name, path) for path in inputs]
        slow_count = sum(
            response.heat_map_method != audit_pb2.HEAT_MAP_METHOD_GRADIENT for response in responses
        )
    actual = np.array([response.prediction.probabilities for response in responses])
    difference = np.abs(actual - expected).max()
    yield Measurement(
        f"Largest probability difference, {len(inputs)} inputs", difference, MAX_DIFFERENCES[task]
    )
    yield Measurement("Different top classes", np.count_nonzero(actual.argmax(1) != expected.argmax(1)))
    yield Measurement("Inputs not explained by the fast method", slow_count, 0)


def compare_with_export(model_directory: Path, export_directory: Path) -> Iterator[Measurement]:
    """Time default explanations in the CPU time of one server that has both models, in alternating order."""
    with tempfile.TemporaryDirectory() as root:
        for name, directory in (("imported", model_directory), ("exported", export_directory)):
            Path(root, name).symlink_to(directory.resolve())
        with run_server(root) as server, whyserve.Client(server.address, timeout=600) as client:
            workers = list(map(psutil.Process, server.get_worker_pids()))

            def measure_cpu_seconds(name: str, text: str) -> float:
                start_seconds = sum(sum(worker.cpu_times()[:2]) for worker in workers)
                client.explain_text(name, text)
                return sum(sum(worker.cpu_times()[:2]) for worker in workers) - start_seconds

            for file_name, count in _TIMED_COUNTS.items():
                seconds: dict[str, list[float]] = {"imported": [], "exported": []}
                for index, text in enumerate(sample_texts(file_name, count + 1)):
                    for name in sorted(seconds, reverse=index % 2 == 1):
                        seconds[name].append(measure_cpu_seconds(name, " ".join(text.split()[:200])))
                imported, exported = (1000 * np.mean(values[1:]) for values in seconds.values())
                case = f"{count} texts of {file_name}"
                yield Measurement(f"CPU ms per explanation, {case}", imported)
                yield Measurement(f"CPU ms per explanation by the TensorFlow export, {case}", exported)


def measure_model(name: str, root: Path, input_count: int) -> Iterator[Measurement]:
    if not (root / name / "1").is_dir():
        yield from measure_import(MODELS[name][0], root / name)
    if not input_count:
        return
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server(link_models(Path(directory), root / name)) as server,
        whyserve.Client(server.address, timeout=600) as client,
    ):
        yield from measure_agreement(client, name, input_count)
    if name == "distilbert" and (PRETRAINED / name).is_dir():
        yield from compare_with_export(root / name, PRETRAINED / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--root", type=Path, default=Path("out/imports/models"), help="the model root")
    parser.add_argument("--inputs", type=int, default=200, help="inputs per model; 0 only imports")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("transformers") or not (SHARED / "data").is_dir():
        print(f"Skipped: this needs the extra `import`, and {SHARED / 'data'} (set WHYSERVE_SHARED).")
        return
    exceeds_limit = False
    for name in arguments.names or MODELS:
        rows = []
        for description, value, limit in measure_model(name, arguments.root, arguments.inputs):
            rows.append([description, f"{value:.4g}", "" if limit is None else f"{limit:g}"])
            exceeds_limit |= limit is not None and not value <= limit
        print(format_markdown_table([MODELS[name][0], "Value", "Limit"], rows), end="\n\n", flush=True)
    sys.exit(exceeds_limit)


if __name__ == "__main__":
    main()
