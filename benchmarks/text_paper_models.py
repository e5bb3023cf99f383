"""Trains the models of the text paper's Table 3, and prints their test accuracy beside the paper's.

python -m benchmarks.text_paper_models [MODEL_ROOT]
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.servers import SHARED
from whyserve_server.classifier.config import get_config_path, read_config
from whyserve_server.graph.servable import Servable
from whyserve_server.models.training.labelled_texts import read_labelled_texts
from whyserve_server.models.training.text import TextCnnOptions, train_text

DATA = SHARED / "data" / "text"
DEFAULT_ROOT = Path("out/models/text")


@dataclass(frozen=True)
class PaperModel:
    data: str
    kernels: tuple[int, ...]
    paper_accuracy: float


MODELS = {
    "trec_3ch": PaperModel("trec", (1, 2, 3), 0.8452),
    "trec_1ch": PaperModel("trec", (1,), 0.7814),
    "trec1000_3ch": PaperModel("trec1000", (1, 2, 3), 0.748),
    "imdb_3ch": PaperModel("imdb", (1, 2, 3), 0.836),
    "sent140_3ch": PaperModel("sent140", (1, 2, 3), 0.889),
}


def ensure_trained(name: str, root: Path = DEFAULT_ROOT) -> Path:
    """Return the version directory of the model `name` in `root`, training it if it does not exist."""
    if not (root / name / "1").is_dir():
        rows = read_labelled_texts(get_data_path(MODELS[name].data, "train"))
        train_text(rows, root / name, TextCnnOptions(kernels=MODELS[name].kernels))
    return root / name / "1"


def get_data_path(data: str, split: str) -> Path:
    plain = DATA / f"{data}.{split}.csv"
    return plain if plain.exists() else plain.with_suffix(".csv.gz")


def measure_test_accuracy(name: str, version_directory: Path) -> tuple[float, int]:
    """Return the accuracy and the test row count. Rows of classes absent from training are excluded."""
    classes = read_config(get_config_path(version_directory)).classes or []
    rows = read_labelled_texts(get_data_path(MODELS[name].data, "test"))
    labels = np.array(rows.classes)[rows.labels]
    is_known_class = np.isin(labels, classes)
    texts = np.array(rows.texts, dtype=object)[is_known_class]
    model = Servable(version_directory)
    scores = [
        model.predict("serving_default", "output_0", {"text": texts[start : start + 500]})
        for start in range(0, len(texts), 500)
    ]
    return float(np.mean(np.array(classes)[np.concatenate(scores).argmax(1)] == labels[is_known_class])), len(
        texts
    )


def main(root: Path) -> None:
    if not DATA.is_dir():
        sys.exit(f"Skipped: {DATA} is absent. WHYSERVE_SHARED names the directory that holds data/text.")
    print("| Model | Kernels | Test rows | Accuracy | Paper |\n| --- | --- | ---: | ---: | ---: |")
    for name, model in MODELS.items():
        accuracy, rows = measure_test_accuracy(name, ensure_trained(name, root))
        kernels = ", ".join(map(str, model.kernels))
        print(
            f"| `{name}` | {kernels} | {rows:,} | {accuracy:.1%} | {model.paper_accuracy:.1%} |", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_ROOT)
