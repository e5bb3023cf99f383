"""A default audit of each published image model on a whole data set, from the command line."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, measure_seconds
from benchmarks.image_paper_models import DATA
from tests.support.array_models import generate_photo_crops
from tests.support.servers import SHARED, link_models, run_server

MEASURE = "`whyserve audit` with upload and report"
MODELS = {
    "mnist_sigmoid_mlp": "mnist.npz",
    "mnist_relu_mlp": "mnist.npz",
    "mnist_cnn": "mnist.npz",
    "fashion_cnn": "fashion-mnist.npz",
    "cifar_cnn": None,
}


def run() -> list[Row]:
    rows, executable = [], Path(sys.executable).with_name("whyserve")
    with tempfile.TemporaryDirectory() as directory:
        root = link_models(Path(directory, "models"), *(SHARED / "models" / name for name in MODELS))
        crops = Path(directory, "crops.npy")
        np.save(crops, generate_photo_crops(10_000))
        with run_server(root, job_nice=0) as server:
            for name, file in MODELS.items():
                data, count = (DATA / file, 70_000) if file else (crops, 10_000)
                command = [executable, "audit", name, "--server", server.address, "--data", data]
                command += ["--report", Path(directory, f"{name}.html")]
                seconds = measure_seconds(partial(subprocess.run, command, check=True, capture_output=True))
                rows.append(Row(MEASURE, f"`{name}`, {count:,} images", seconds, None, "s"))
    return rows
