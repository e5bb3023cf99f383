"""Heat maps and concepts of `flowers`, beside Xplique and tf-keras-vis on the same weights and photos."""

import itertools
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import whyserve
from benchmarks.harness import PRETRAINED, Row, measure_seconds
from benchmarks.peers import start_peer
from tests.support.servers import SHARED, link_models, run_server
from whyserve_explainers.features.concepts import CONCEPTS_PER_CLASS
from whyserve_server.classifier.runner import ModelRunner
from whyserve_server.image.methods.table import explain_pixels
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model

PHOTOS = SHARED / "data/photos/flowers"
PHOTOS_PER_CLASS = 60  # For concepts. Time is linear in photos, and CRAFT takes minutes for all.
WARM_UP_CALLS, BATCH = 5, 32
PEERS = {"xplique": "Xplique's Grad-CAM", "keras_vis": "tf-keras-vis's Grad-CAM"}


def run() -> list[Row]:
    directory = PRETRAINED / "flowers"
    if not directory.is_dir():
        print(f"Skipped: there is no `flowers` in {PRETRAINED}. Set WHYSERVE_PRETRAINED.")
        return []
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_peer("images", directory.resolve() / "1") as call,
        run_server(link_models(Path(scratch, "models"), directory), job_nice=0) as server,
        whyserve.Client(server.address, timeout=300) as client,
    ):
        return [
            *_measure_heat_maps(directory, client, call),
            *_measure_heat_map_throughput(client, call),
            *_measure_concepts(client, call, Path(scratch)),
        ]


def _measure_heat_maps(directory: Path, client: whyserve.Client, call: Callable) -> Iterator[Row]:
    """The peers receive the class as input; whyserve also predicts it."""
    model = require_image_model(load_model("flowers", 1, directory / "1"))
    preprocessor, seconds = create_image_preprocessor(model).with_file_reader(10**8), defaultdict(list)
    runner = ModelRunner(model, preprocessor)
    for file in sorted(PHOTOS.glob("test/*/*.jpg"))[::6]:
        pixels = preprocessor.to_pixels([file.read_bytes()])
        class_index = int(model.predict(preprocessor.build_inputs(pixels)).argmax())
        seconds["map"].append(measure_seconds(partial(explain_pixels, runner, pixels, None)))
        seconds["call"].append(measure_seconds(partial(client.explain_image, "flowers", file)))
        seconds["read"].append(call("read", [file])[0])
        for name in PEERS:
            seconds[name].append(call(name, [class_index])[0])
    ms = {name: 1000 * float(np.median(durations[WARM_UP_CALLS:])) for name, durations in seconds.items()}
    for name, title in PEERS.items():
        yield Row(
            f"Heat map, against {title}", "`flowers`, from pixels, in process", ms["map"], ms[name], "ms"
        )
    case = "`flowers`, from a JPEG, ours through a server"
    yield Row(f"Heat map, against {PEERS['xplique']}", case, ms["call"], ms["read"] + ms["xplique"], "ms")


def _measure_heat_map_throughput(client: whyserve.Client, call: Callable) -> Iterator[Row]:
    files, ours, peer_seconds = sorted(PHOTOS.glob("train/*/*.jpg"))[::10], [], []
    explain_image = partial(client.explain_image, "flowers")
    with ThreadPoolExecutor(2) as pool:
        for start in range(0, 4 * BATCH, BATCH):
            batch = files[start : start + BATCH]
            ours.append(measure_seconds(lambda: list(pool.map(explain_image, batch))))  # noqa: B023
            peer_seconds.append(call("read", batch)[0] + call("xplique", [0] * BATCH)[0])
    medians = (1000 * float(np.median(durations[1:])) / BATCH for durations in (ours, peer_seconds))
    case = f"`flowers`, {BATCH} JPEGs: our two callers, its one batch"
    yield Row(f"Heat map per photo, against {PEERS['xplique']}", case, *medians, "ms")


def _measure_concepts(client: whyserve.Client, call: Callable, scratch: Path) -> Iterator[Row]:
    classes = [sorted(directory.iterdir()) for directory in sorted((PHOTOS / "train").iterdir())]
    for part, files in itertools.product(("warming", "timed"), classes):
        (class_directory := scratch / part / files[0].parent.name).mkdir(parents=True)
        for file in files[:PHOTOS_PER_CLASS] if part == "timed" else files[-12:]:
            shutil.copy(file, class_directory)
    client.audit("flowers", scratch / "warming")
    call("read", classes[0][-4:])
    call("craft", 0, CONCEPTS_PER_CLASS)

    peer_seconds, ours, full_audit_seconds = 0.0, [], []
    for index, files in enumerate(classes):
        peer_seconds += (
            call("read", files[:PHOTOS_PER_CLASS])[0] + call("craft", index, CONCEPTS_PER_CLASS)[0]
        )
        if index % 2 == 0:
            for times, reliance in ((ours, False), (full_audit_seconds, None))[: 1 + (index == 2)]:
                for stored in client.list_datasets().datasets:
                    client.delete_dataset(stored.id)
                times.append(
                    measure_seconds(partial(client.audit, "flowers", scratch / "timed", reliance=reliance))
                )
    case = f"`flowers`, {len(classes) * PHOTOS_PER_CLASS} JPEGs of {len(classes)} classes"
    yield Row(
        "Concepts with their rules, against Xplique's CRAFT", case, float(np.median(ours)), peer_seconds, "s"
    )
    yield Row(
        "Default audit, with shortcuts, against Xplique's CRAFT",
        case,
        full_audit_seconds[0],
        peer_seconds,
        "s",
    )
