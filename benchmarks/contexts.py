"""Context shortcuts on four new cases, and on the pretrained models that the constants were set on.

python -m benchmarks.contexts [OUTPUT_DIRECTORY]

Each new case refits the head of `painted_dogs`, a ResNet-18, with one context per class, and a control with
both. The models and data are written for `whyserve audit`. The tables are from the context search alone.
"""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageOps
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import PRETRAINED, format_markdown_table
from tests.support.servers import SHARED
from whyserve_explainers.features.inputs import Data
from whyserve_explainers.findings.context import search
from whyserve_explainers.findings.context.descriptors import compute_descriptors
from whyserve_explainers.network.dense import forward
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model

BACKBONE = PRETRAINED / "painted_dogs/1"
PHOTOS = SHARED / "data/photos"
# Two classes, and the usual context of each: a PACS style, or a flower whose photos are the background.
CASES = {
    "sketched_elephants": (("dog", "elephant"), ("photo", "sketch")),
    "cartoon_dogs": (("dog", "elephant"), ("cartoon", "photo")),
    "sketched_horses": (("elephant", "horse"), ("art_painting", "sketch")),
    "dogs_on_dandelions": (("dog", "horse"), ("dandelion", "tulips")),
}
# Slices of a class's images in its usual context, and in the other.
SPLITS = {
    "train": (slice(0, 60), slice(0, 1)),
    "balanced": (slice(0, 60), slice(0, 60)),
    "audit": (slice(60, 148), slice(60, 69)),
    "majority": (slice(148, 188), slice(0)),
    "minority": (slice(0), slice(148, 188)),
}
SIDE, OBJECT_SIDE = 224, 150
TUNED_CASES = "painted_dogs", "sketched_dogs", "cartoon_elephants"

Head = Callable[[np.ndarray], np.ndarray]
"""Maps pooled features to logits."""


def list_images(label: str, context: str, output_directory: Path) -> list[Path]:
    """Return a class's images in a context. A background is composed with an oval crop of a PACS photo."""
    is_style = (PHOTOS / "pacs" / context).is_dir()
    paths = sorted((PHOTOS / "pacs" / (context if is_style else "photo") / label).iterdir())
    random = np.random.default_rng(0)
    paths = [paths[index] for index in random.permutation(len(paths))]
    if is_style:
        return paths
    backgrounds = sorted((PHOTOS / "flowers/train" / context).iterdir())
    random = np.random.default_rng(list(label.encode()))
    ImageDraw.Draw(mask := Image.new("L", (OBJECT_SIDE,) * 2)).ellipse((0, 0, *mask.size), 255)
    (directory := output_directory / "composed" / context / label).mkdir(parents=True, exist_ok=True)
    for path, index in zip(paths, random.permutation(len(backgrounds)), strict=False):
        with Image.open(backgrounds[index]) as background, Image.open(path) as photo:
            image = ImageOps.fit(background.convert("RGB"), (SIDE, SIDE))
            left, top = random.integers(SIDE - OBJECT_SIDE, size=2).tolist()
            image.paste(photo.resize(mask.size), (left, top), mask)
            image.save(directory / f"{path.stem}.jpg", quality=90)
    return [directory / f"{path.stem}.jpg" for path in paths]


class Backbone:
    """Caches the pooled features by path in `cache_file`."""

    def __init__(self, cache_file: Path) -> None:
        self._model = require_image_model(load_model("backbone", 1, BACKBONE, warm=False))
        self.preprocessor = create_image_preprocessor(self._model).with_file_reader(10**8)
        self._cache_file = cache_file
        stored = np.load(cache_file) if cache_file.exists() else {"paths": [], "features": []}
        self._cache = dict(zip(map(str, stored["paths"]), stored["features"], strict=True))

    def read_pixels(self, paths: Sequence[Path]) -> np.ndarray:
        return self.preprocessor.to_pixels([path.read_bytes() for path in paths])

    def extract_features(self, paths: Sequence[Path]) -> np.ndarray:
        if missing := [path for path in paths if str(path) not in self._cache]:
            outputs = Outputs(layer=self._model.get_layer().name)
            result = ModelRunner(self._model, self.preprocessor).run(self.read_pixels(missing), outputs)
            self._cache.update(zip(map(str, missing), result.activations, strict=True))
            np.savez(self._cache_file, paths=list(self._cache), features=list(self._cache.values()))
        return np.array([self._cache[str(path)] for path in paths])


def write_model(directory: Path, head: LogisticRegression, classes: Sequence[str]) -> None:
    """Copy the backbone's SavedModel, and replace the checkpoint's tensors that have the head's shapes."""
    shutil.copytree(BACKBONE, directory / "1", dirs_exist_ok=True)
    reader = tf.train.load_checkpoint(str(BACKBONE / "variables/variables"))
    replacements = {
        array.shape: array.astype(np.float32)
        for array in (head.coef_.T * [-0.5, 0.5], head.intercept_ * [-0.5, 0.5])
    }
    shapes = reader.get_variable_to_shape_map()
    tensors = [replacements.get(tuple(shape), reader.get_tensor(name)) for name, shape in shapes.items()]
    prefix = str(directory / "1/variables/variables")
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=list(shapes), shape_and_slices=[""] * len(shapes), tensors=tensors
    )
    (directory / "whyserve.toml").write_text(f"classes = {json.dumps(classes)}\n")


def describe_search(backbone: Backbone, paths: list[Path], labels: np.ndarray, head: Head) -> str:
    probabilities, random = softmax(head(backbone.extract_features(paths)), axis=1), np.random.default_rng(0)
    data = Data(backbone.read_pixels(paths), labels, np.zeros(len(paths), bool))
    sample = search.draw_sample(data, probabilities.argmax(axis=1), probabilities.max(axis=1), random)
    descriptors = compute_descriptors(data.inputs, sample.rows, backbone.preprocessor.to_unit_range)
    if search.find_context_shortcuts(sample, descriptors, random):
        return "shortcut"
    return "confounded" if any(search.find_confounded_classes(sample, descriptors, random)) else "none"


def run_case(name: str, backbone: Backbone, output_directory: Path) -> list[list[str]]:
    (classes, contexts), splits = CASES[name], {}
    images = [
        [list_images(label, context, output_directory) for context in (contexts[index], contexts[1 - index])]
        for index, label in enumerate(classes)
    ]
    for split, (usual, other) in SPLITS.items():
        first, second = (groups[0][usual] + groups[1][other] for groups in images)
        splits[split] = first + second, np.repeat([0, 1], [len(first), len(second)])
    for split in ("audit", "majority", "minority"):
        root = output_directory / "data" / (name if split == "audit" else f"{name}_test/{split}")
        for index, (path, label) in enumerate(zip(*splits[split], strict=True)):
            (root / classes[label]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, root / classes[label] / f"{index}.jpg")
    rows = []
    for model_name, split in ((name, "train"), (f"{name}_balanced", "balanced")):
        paths, labels = splits[split]
        head = LogisticRegression(alpha=10, max_iter=2000).fit(backbone.extract_features(paths), labels)
        write_model(output_directory / "models" / model_name, head, classes)
        paths, labels = splits["minority"]
        accuracy = head.score(backbone.extract_features(paths), labels)
        results = (
            describe_search(backbone, *splits[data], head.predict_log_proba) for data in ("audit", "majority")
        )
        rows.append([f"`{model_name}`", f"{accuracy:.0%}", *results])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    return rows


def run_tuned_cases(backbone: Backbone) -> Iterator[list[str]]:
    """These pretrained models differ only in their heads."""
    cases = {
        name + suffix: PRETRAINED.parent / "data" / name
        for name in TUNED_CASES
        for suffix in ("", "_balanced")
    }
    for name, directory in (cases | {"flowers": PHOTOS / "flowers"}).items():
        model = load_model(name, 1, PRETRAINED / name / "1", warm=False)
        paths = sorted(directory.rglob("*.jpg"))
        labels = np.array([model.scoring.classes.index(path.parent.name) for path in paths])
        row = [
            f"`{name}`",
            describe_search(backbone, paths, labels, partial(forward, model.get_layer("").head)),
        ]
        print(*row, sep=" | ", file=sys.stderr)
        yield row


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    backbone = Backbone(output_directory / "features.npz")
    rows = [row for name in CASES for row in run_case(name, backbone, output_directory)]
    header = ["Model", "Accuracy on counterexamples", "With 9% counterexamples", "With none"]
    print(format_markdown_table(header, rows), end="\n\n")
    print(format_markdown_table(["Tuned model", "Result"], list(run_tuned_cases(backbone))))


if __name__ == "__main__":
    if not (BACKBONE.is_dir() and PHOTOS.is_dir()):
        sys.exit(f"Skipped: this needs {BACKBONE} and {PHOTOS}. Set WHYSERVE_PRETRAINED and WHYSERVE_SHARED.")
    main(Path(sys.argv[1] if sys.argv[1:] else "out/contexts"))
