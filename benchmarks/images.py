"""Times uploads and audits through a server, against minimal baselines for the same work."""

import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sklearn.tree import DecisionTreeClassifier

import whyserve
from benchmarks import image_paper_models
from benchmarks.bare_server import STREAM, open_bare_channel
from benchmarks.harness import Row, measure_seconds, time_interleaved
from tests.support.servers import SHARED, ServerProcess, link_models, run_server
from whyserve.images.data import CHUNK_BYTES
from whyserve_server.image.model import require_image_model
from whyserve_server.serving.loading import load_model

# Each timed audit has a different seed, so none is served from the cache.
SEEDS = itertools.count(1)
SCRIPT = "against a forward pass, the maps and a 52-leaf tree"


def run() -> list[Row]:
    images, labels = image_paper_models.DATA_SETS["fashion"].load("train")
    directories = {
        "MLP": image_paper_models.ensure_trained("fashion"),
        "CNN": SHARED / "models/fashion_cnn/1",
    }
    with tempfile.TemporaryDirectory() as root:
        link_models(Path(root), *(version_directory.parent for version_directory in directories.values()))
        # Equal process priority, so that background load slows both sides equally.
        with run_server(root, job_nice=0) as server, whyserve.Client(server.address) as client:
            idle_mb = _read_memory_mb(server, "VmRSS")
            rows = [_measure_upload(client, images, labels)]
            for kind, count, repeats in (("MLP", 1000, 9), ("MLP", 60_000, 3)):
                rows += _measure_audits(
                    client, kind, directories[kind], images[:count], labels[:count], repeats
                )
            rows += _measure_scaling(client, server, idle_mb, images, labels)
            return [*rows, *_measure_audits(client, "CNN", directories["CNN"], images, labels, 2)]


def _measure_upload(client: whyserve.Client, images: np.ndarray, labels: np.ndarray) -> Row:
    flat = images.reshape(-1)
    ours, baseline = [], []
    with open_bare_channel() as channel:
        stream = channel.stream_unary(STREAM)
        for _ in range(21):
            chunks = (
                flat[offset : offset + CHUNK_BYTES].tobytes() for offset in range(0, len(flat), CHUNK_BYTES)
            )
            baseline.append(measure_seconds(lambda: stream(chunks)))  # noqa: B023
            ours.append(measure_seconds(lambda: client.upload_dataset((images, labels))))
            client.delete_dataset(client.list_datasets().datasets[0].id)
    medians = 1000 * np.median([ours, baseline], axis=1)
    return Row("Upload, against a bare gRPC stream", f"{len(images):,} images", *medians, "ms")


def _measure_audits(
    client: whyserve.Client,
    kind: str,
    version_directory: Path,
    images: np.ndarray,
    labels: np.ndarray,
    repeats: int,
) -> Iterator[Row]:
    name, stored, script = (
        version_directory.parent.name,
        client.upload_dataset((images, labels)),
        _build_baseline_script(version_directory),
    )
    script(images[:1000])
    client.audit(name, (images[:500], labels[:500]), seed=next(SEEDS))
    times = time_interleaved(
        {
            "script": lambda _: script(images),
            "cred": lambda seed: client.audit(name, stored, method="cred", seed=seed),
            "default": lambda seed: client.audit(name, stored, seed=seed),
            "cached": lambda seed: client.audit(name, stored, seed=seed),
        },
        list(itertools.islice(SEEDS, repeats)),
        block=1,
    )
    baseline, cred, default, cached = (float(np.median(values)) for values in times.values())
    case = f"{kind}, {len(images):,} images"
    yield Row(f"CRED audit, {SCRIPT}", case, cred, baseline, "ms")
    yield Row(f"Default audit, {SCRIPT}", case, default, baseline, "ms")
    if len(images) == 60_000:
        yield Row("Cached audit, against the first", case, cached, default, "ms")


def _build_baseline_script(version_directory: Path) -> Callable[[np.ndarray], object]:
    """A minimal implementation of the paper's method, with the model already loaded."""
    model = load_model(version_directory.parent.name, 1, version_directory)
    graph, layer = model.graph, require_image_model(model).get_layer()
    assert graph is not None
    (feed,) = graph.inputs.values()

    def run_script(images: np.ndarray) -> object:
        pixels = images.astype(np.float32)[..., None] / 255
        batches = np.array_split(pixels, len(pixels) // 1000)
        outputs = [graph.run([layer.tensor, graph.output], {feed: batch}) for batch in batches]
        units, scores = (np.concatenate(parts) for parts in zip(*outputs, strict=True))
        centred_units, centred = units - units.mean(0), (pixels - pixels.mean(0)).reshape(len(pixels), -1)
        norms = np.outer(np.linalg.norm(centred_units, axis=0), np.linalg.norm(centred, axis=0))
        maps = centred_units.T @ centred / np.maximum(norms, 1e-12)
        return maps, DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=52).fit(
            units, scores.argmax(1)
        )

    return run_script


def _measure_scaling(
    client: whyserve.Client, server: ServerProcess, idle_mb: float, images: np.ndarray, labels: np.ndarray
) -> Iterator[Row]:
    """The larger set is the images shifted by a pixel in each direction, and mirrored."""
    shifted = [np.roll(images, shift, axis=(1, 2)) for shift in itertools.product((0, 1, -1), repeat=2)]
    seconds, peaks = [], []
    for data in ((images, labels), (np.concatenate([*shifted, images[:, :, ::-1]]), np.tile(labels, 10))):
        stored = client.upload_dataset(data)
        seconds.append(measure_seconds(lambda: client.audit("fashion", stored, seed=next(SEEDS))))  # noqa: B023
        peaks.append(_read_memory_mb(server, "VmHWM") - idle_mb)
    case = "600,000 against 60,000, default audit"
    yield Row("Ten times the images: time", case, seconds[1], seconds[0], "s")
    yield Row("Ten times the images: memory above the idle server", case, peaks[1], peaks[0], "MB")


def _read_memory_mb(server: ServerProcess, field: str) -> float:
    """The sum over the server's workers and their job processes. VmHWM is each one's peak."""
    statuses = []
    for path in Path("/proc").glob("[0-9]*/status"):
        try:
            statuses.append(dict(re.findall(r"(\w+):\s+(\d+)", path.read_text())))
        except OSError:  # The process has ended.
            continue
    workers = set(map(str, server.get_worker_pids()))
    return (
        sum(int(status[field]) for status in statuses if workers & {status["Pid"], status["PPid"]}) * 1.024e-3
    )
