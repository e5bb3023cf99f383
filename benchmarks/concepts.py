"""Concept audits of pretrained photo models: their quality, time and memory.

Run `python -m benchmarks.concepts ASSETS quality|time|memory`, where ASSETS holds the pretrained `models`
and their `data`. The constants were tuned on the three models with a planted artifact.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from scipy.optimize import linear_sum_assignment

from benchmarks.harness import format_markdown_table, measure_seconds
from tests.support.servers import SHARED, link_models, run_server
from whyserve import Client
from whyserve_explainers.audits.audit import RuleAudit, audit_rules
from whyserve_explainers.audits.options import Options
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import forward
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model
from whyserve_server.usecases.audit.exclusive_classes import ClassView

PHOTOS = SHARED / "data/photos/flowers"
MODELS = {"flowers": 1, "flowers_vit": 4, "flowers_caption": 1, "flowers_logo": 1, "flowers_frame": 1}
"""The subsampling step over the photos, by model."""
SEEDS = 3
BATCH = 16


def precompute_features(directory: Path, files: list[Path]) -> tuple[SplitModel, np.ndarray]:
    """Return a model that looks up precomputed outputs by row index, and the activations of all rows."""
    loaded = require_image_model(load_model(directory.name, 1, directory / "1"))
    preprocessor = create_image_preprocessor(loaded).with_file_reader(1 << 26)
    layer, view, runner = (
        loaded.get_layer(),
        ClassView(loaded.scoring, None),
        ModelRunner(loaded, preprocessor),
    )
    outputs = Outputs(layer=layer.name, cells=layer.pooled_cells is not None)
    batches = (files[start : start + BATCH] for start in range(0, len(files), BATCH))
    parts = [
        runner.run(preprocessor.to_pixels([file.read_bytes() for file in batch]), outputs)
        for batch in batches
    ]
    units, probabilities, cells = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("activations", "probabilities", "cells")
    )
    classes = view.predict_classes(probabilities)
    model = SplitModel(
        view.build_head(layer),
        layer.activation,
        lambda pixels: runner.run(pixels, outputs).activations,
        lambda rows: (units[rows], classes[rows]),
        (lambda rows: (units[rows], classes[rows], cells[rows])) if outputs.cells else None,
    )
    return model, units


def measure_model_quality(name: str, model: SplitModel, units: np.ndarray, holdout: np.ndarray) -> list[str]:
    def run_audit(seed: int, holdout: np.ndarray) -> tuple[RuleAudit, np.ndarray]:
        data = Data(np.zeros((len(units), 1, 1, 1)), None, holdout)
        result = audit_rules(model, data, Options(features="concepts", seed=seed))
        return result, units @ np.array([entry.concept.weights for entry in result.features]).T

    def compute_min_correlation(first: np.ndarray, second: np.ndarray) -> float:
        correlations = np.corrcoef(first.T, second.T)[: first.shape[1], first.shape[1] :]
        return float(correlations[linear_sum_assignment(correlations, maximize=True)].min())

    results, values = zip(*(run_audit(seed, holdout) for seed in range(SEEDS)), strict=True)
    _, subset_values = run_audit(0, holdout | (np.arange(len(units)) % 3 == 0))
    logits = DecisionRule().normalize_logits(forward(model.head, units))
    ablations = [ablation for entry in results for ablation in entry.metrics.class_ablations.values()]
    logit_correlations = [
        np.corrcoef(values[0][:, entry.unit], logits[:, entry.concept.class_index])[0, 1]
        for entry in results[0].features
    ]
    return [
        f"`{name}`",
        ", ".join(f"{entry.metrics.quality.holdout_fidelity:.1%}" for entry in results),
        str(max(len(entry.metrics.rules) for entry in results)),
        f"{max(entry.metrics.quality.mean_premises for entry in results):.1f}",
        f"{min(ablation.changed_without for ablation in ablations if ablation):.0%}",
        f"{min(logit_correlations):.2f} to {max(logit_correlations):.2f}",
        f"{min(compute_min_correlation(values[0], other) for other in values[1:]):.2f}",
        f"{compute_min_correlation(values[0], subset_values):.2f}",
    ]


def measure_quality(assets_directory: Path) -> str:
    rows = []
    for name, step in MODELS.items():
        photos = assets_directory / "data" / name if (assets_directory / "data" / name).is_dir() else PHOTOS
        files = [file for part in ("train", "test") for file in sorted(photos.glob(f"{part}/*/*.jpg"))][
            ::step
        ]
        holdout = np.array([file.parts[-3] == "test" for file in files])
        rows.append(
            measure_model_quality(
                name, *precompute_features(assets_directory / "models" / name, files), holdout
            )
        )
    header = [
        "Model",
        "Hold-out fidelity",
        "Max rules",
        "Max mean premises",
        "Min class ablation flip rate",
        "Correlation with logit",
        "Seed stability",
        "Subset stability",
    ]
    return format_markdown_table(header, rows)


def measure_audit_cost(assets_directory: Path, photos: Path) -> tuple[float, float, float]:
    """Return wall and CPU seconds from upload to response, and peak bytes above the idle server."""
    with tempfile.TemporaryDirectory() as directory:
        root = link_models(Path(directory, "models"), assets_directory / "models/flowers")
        with run_server(root, job_nice=0) as server, Client(server.address) as client:
            client.list_models()
            server_process, done = psutil.Process(server.process.pid), threading.Event()
            memory: list[int] = []
            cpu: dict[int, float] = {}

            def sample_usage() -> None:
                used = 0
                for process in [server_process, *server_process.children(recursive=True)]:
                    try:
                        used += process.memory_info().rss
                        cpu[process.pid] = sum(process.cpu_times()[:2])
                    except psutil.NoSuchProcess:
                        continue
                memory.append(used)

            def monitor_usage() -> None:
                while not done.wait(0.2):
                    sample_usage()

            sample_usage()
            idle, watcher = sum(cpu.values()), threading.Thread(target=monitor_usage, daemon=True)
            watcher.start()
            seconds = measure_seconds(lambda: client.audit("flowers", photos, timeout=3600))
            done.set()
            watcher.join()
    return seconds, sum(cpu.values()) - idle, max(memory) - memory[0]


def measure_time(assets_directory: Path) -> str:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(assets_directory / "models/flowers/1"))
    count, batch = len(list(PHOTOS.glob("*/*/*.jpg"))), tf.random.uniform((BATCH, 224, 224, 3), 0, 255)
    loaded.serve(batch)
    start_cpu_time = time.process_time()
    bare = measure_seconds(lambda: [loaded.serve(batch) for _ in range(count // BATCH)])
    bare_cpu = time.process_time() - start_cpu_time
    seconds, cpu, memory = measure_audit_cost(assets_directory, PHOTOS)
    return (
        f"{count:,} photos: {seconds:.1f} s, {seconds / bare:.2f} times their forward passes ({bare:.1f} s). "
        f"In CPU time {cpu:.1f} s, {cpu / bare_cpu:.2f} times. {memory / 1e9:.2f} GB above idle."
    )


def measure_memory(assets_directory: Path) -> str:
    """Audit ten crops of each photo, which are not duplicates of each other."""
    with tempfile.TemporaryDirectory() as directory:
        for file in PHOTOS.glob("*/*/*.jpg"):
            (class_directory := Path(directory, *file.parts[-3:-1])).mkdir(parents=True, exist_ok=True)
            with Image.open(file) as photo:
                for step in range(10):
                    photo.crop((4 * step, 4 * step, *photo.size)).save(
                        class_directory / f"{file.stem}-{step}.jpg"
                    )
        seconds, _, memory = measure_audit_cost(assets_directory, Path(directory))
    return f"Ten times the photos: {seconds:.0f} s, {memory / 1e9:.2f} GB above idle."


if __name__ == "__main__":
    print(
        {"quality": measure_quality, "time": measure_time, "memory": measure_memory}[sys.argv[2]](
            Path(sys.argv[1])
        )
    )
