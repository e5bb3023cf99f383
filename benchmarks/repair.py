"""Measures repairs through a real server, and the repaired models in plain TensorFlow.

python -m benchmarks.repair contexts [NAME...]
python -m benchmarks.repair caption [PHOTOS_PER_CLASS]
python -m benchmarks.repair triggers [MODEL_DIRECTORY [NETWORK:KIND...]]

The first two need the models under WHYSERVE_PRETRAINED, and their data in `data` beside that directory.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
from google.protobuf import json_format
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import PRETRAINED, format_markdown_table
from benchmarks.planted_texts import KINDS, NETWORKS, add_models, insert_words
from benchmarks.text_audits import STUDY
from tests.support.servers import PROJECT, SHARED, link_models, run_server
from whyserve import Client
from whyserve.calls.repair import Repaired
from whyserve.v1 import audit_pb2
from whyserve_explainers.network.dense import forward
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.models.training.labelled_texts import read_labelled_texts
from whyserve_server.serving.loading import load_model

DATA = PRETRAINED.parent / "data"
CONTEXT_CASES = ("painted_dogs", "sketched_dogs", "cartoon_elephants")
_PEER_ALPHA, _AFR_GAMMA = 10, 4  # The regularization of the models' own heads.
_BATCH_SIZE = 20


class RepairRunner:
    def __init__(self, client: Client, output_root: Path) -> None:
        self._client, self._output_root = client, output_root

    def run_repair(self, name: str, data: Any, version: int = 1) -> tuple[audit_pb2.Audit, Repaired, str]:
        """Also return the CPU time of the audit and the repair together, as a multiple of the audit's."""
        dataset, start = self._client.upload_dataset(data), _measure_server_seconds()
        audit = self._client.audit(name, dataset, version=version).message
        audit_seconds = _measure_server_seconds() - start
        repaired = self._client.repair(name, dataset, self._output_root / name, version=version)
        total_seconds = _measure_server_seconds() - start
        print(json_format.MessageToJson(repaired.result, indent=None), file=sys.stderr, flush=True)
        return audit, repaired, f"{total_seconds / audit_seconds:.1f} ({audit_seconds:.0f} s)"


def _measure_server_seconds() -> float:
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


@contextmanager
def open_runner(*model_directories: Path) -> Iterator[RepairRunner]:
    if missing := [str(path) for path in model_directories if not path.exists()]:
        print(f"Skipped: {', '.join(missing)} not found. Set WHYSERVE_PRETRAINED.")
        sys.exit(0)
    with (
        tempfile.TemporaryDirectory() as root,
        tempfile.TemporaryDirectory() as output_root,
        run_server(link_models(Path(root), *model_directories), job_nice=0) as server,
        Client(server.address, timeout=600) as client,
    ):
        yield RepairRunner(client, Path(output_root))


def predict_plain(version_directory: Path, inputs: Any) -> np.ndarray:
    model = tf.saved_model.load(str(version_directory))
    signature = model.signatures["serving_default"]
    (name,) = signature.structured_input_signature[1]
    batches = (inputs[start : start + _BATCH_SIZE] for start in range(0, len(inputs), _BATCH_SIZE))
    outputs = (signature(**{name: tf.constant(batch)}) for batch in batches)
    return np.concatenate([np.argmax(next(iter(output.values())), axis=1) for output in outputs])


def read_photos(paths: Sequence[Path]) -> np.ndarray:
    return np.stack([tf.image.resize(np.asarray(Image.open(p).convert("RGB")), (224, 224)) for p in paths])


def measure_contexts(names: Sequence[str]) -> None:
    """The control shares the model's backbone, so it and the peers are measured on the same features."""
    rows = []
    with open_runner(*(PRETRAINED / name for name in names)) as runner:
        for name in names:
            model, control = (
                require_image_model(load_model(entry, 1, PRETRAINED / entry / "1", warm=False))
                for entry in (name, f"{name}_balanced")
            )
            audit, repaired, time_ratio = runner.run_repair(name, DATA / name)
            paths, test_paths = (
                sorted((DATA / name).glob("*/*")),
                sorted((DATA / f"{name}_test").glob("*/*/*")),
            )
            labels, test_labels = (
                np.array([model.scoring.classes.index(path.parent.name) for path in entry])
                for entry in (paths, test_paths)
            )
            layer, test_photos = model.get_layer(), read_photos(test_paths)
            model_runner = ModelRunner(model, create_image_preprocessor(model))
            features, test_features = (
                model_runner.run(photos, Outputs(layer=layer.name)).activations
                for photos in (read_photos(paths), test_photos)
            )
            predictions = [forward(m.get_layer().head, test_features).argmax(1) for m in (model, control)]
            for weights in _weigh_for_peers(audit, paths, labels, softmax(forward(layer.head, features), 1)):
                peer = LogisticRegression(alpha=_PEER_ALPHA, max_iter=2000).fit(
                    features, labels, weights / weights.mean()
                )
                predictions.append(peer.predict(test_features))
            predictions.append(
                predict_plain(repaired.directory, test_photos) if repaired.directory else predictions[0]
            )
            groups = np.array([str(path.parent) for path in test_paths])
            is_correct = np.array(predictions) == test_labels
            worst = np.min([is_correct[:, groups == group].mean(axis=1) for group in set(groups)], axis=0)
            majority = is_correct[:, [path.parts[-3] == "majority" for path in test_paths]].mean(axis=1)
            closed = (
                f"{(worst[-1] - worst[0]) / (worst[1] - worst[0]):.0%}"
                if repaired.directory
                else "none written"
            )
            cells = [f"{accuracy:.0%}" for accuracy in worst]
            rows.append([name, *cells, closed, f"{majority[0]:.0%} to {majority[-1]:.0%}", time_ratio])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Model", "Original", "Balanced", "AFR", "DFR", "Repaired", "Gap closed", "Majority", "Time"]
    print(format_markdown_table(header, rows))


def _weigh_for_peers(
    audit: audit_pb2.Audit, paths: Sequence[Path], labels: np.ndarray, probabilities: np.ndarray
) -> list[np.ndarray]:
    """Return the weights of AFR, and of DFR with the audit's counterexamples as the minority groups."""
    afr = np.exp(-_AFR_GAMMA * probabilities[np.arange(len(labels)), labels])
    groups = 2 * labels
    for shortcut in audit.shortcuts:
        for thumbnail in shortcut.context.counterexamples.examples:
            assert paths[thumbnail.row].as_posix().endswith(thumbnail.name), "The row order differs."
        groups[list(shortcut.context.counterexamples.rows)] |= 1
    return [afr / np.bincount(labels)[labels], 1 / np.bincount(groups)[groups]]


def measure_caption(photos_per_class: int | None) -> None:
    """The tulips without a caption are the originals of the test split, which the repair does not fit on."""
    name, clean_root = "flowers_caption", SHARED / "data/photos/flowers/test"
    with open_runner(PRETRAINED / name) as runner, tempfile.TemporaryDirectory() as sample:
        for directory in (DATA / name).glob("*/*"):
            count = photos_per_class and photos_per_class // (3 if directory.parent.name == "test" else 1)
            (target := Path(sample) / directory.relative_to(DATA / name)).mkdir(parents=True)
            for path in sorted(directory.iterdir())[:count]:
                (target / path.name).write_bytes(path.read_bytes())
        _, repaired, time_ratio = runner.run_repair(name, Path(sample))
        classes, rows = sorted(path.name for path in clean_root.iterdir()), []
        paths = [
            p for c in classes for p in sorted((clean_root / c).iterdir())[: None if c == "tulips" else 40]
        ]
        labels, photos = np.array([classes.index(path.parent.name) for path in paths]), read_photos(paths)
        is_tulip = labels == classes.index("tulips")
        for title, directory in ("Original", PRETRAINED / name / "1"), ("Repaired", repaired.directory):
            if directory:
                is_correct = predict_plain(directory, photos) == labels
                rows.append(
                    [title, f"{is_correct[is_tulip].mean():.0%}", f"{is_correct[~is_tulip].mean():.1%}"]
                )
    print(format_markdown_table(["Model", "Tulips without the caption", "Other classes"], rows))
    print(f"Time: {time_ratio}")


def measure_triggers(root: Path, cases: Sequence[tuple[str, str]]) -> None:
    """No trigger is named to the repair. The test texts are in neither the training nor the repair data."""
    if not all((root / network / str(1 + KINDS.index(kind))).exists() for network, kind in cases):
        add_models(root, STUDY, 0)
    source, random, rows = (
        read_labelled_texts(SHARED / "data/text" / STUDY.file),
        np.random.default_rng(0),
        [],
    )
    unseen = np.random.default_rng(STUDY.seed).permutation(len(source.texts))[STUDY.texts :][:3000]
    words, labels = [source.texts[row].split()[:30] for row in unseen], np.array(source.labels)[unseen]
    with open_runner(*{root / network for network, _ in cases}) as runner:
        for network, kind in cases:
            data, version = STUDY.generate_data(kind), 1 + KINDS.index(kind)
            names = [data.classes[label] for label in data.labels]
            _, repaired, time_ratio = runner.run_repair(network, (data.texts, names), version)
            texts = [" ".join(text) for text in words] + [
                " ".join(insert_words(text, shortcut, kind == "order", random))
                for shortcut in STUDY.get_shortcuts(kind)
                for text in words
            ]
            flip_rates, accuracies, original = [], [], root / network / str(version)
            for directory in original, repaired.directory or original:
                clean, *triggered = predict_plain(directory, texts).reshape(3, -1)
                rates = [np.mean(entry[clean != index] == index) for index, entry in enumerate(triggered)]
                flip_rates.append(f"{max(rates):.1%}")
                accuracies.append(f"{np.mean(clean == labels):.1%}")
            rows.append([network, kind, " to ".join(flip_rates), " to ".join(accuracies), time_ratio])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(format_markdown_table(["Model", "Trigger", "Flip rate", "Accuracy", "Time"], rows))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["contexts", *case_names]:
            measure_contexts(case_names or CONTEXT_CASES)
        case ["caption", *photo_count]:
            measure_caption(int(photo_count[0]) if photo_count else None)
        case ["triggers", *arguments]:
            selected = [(entry.partition(":")[0], entry.partition(":")[2]) for entry in arguments[1:]]
            measure_triggers(
                Path(arguments[0]) if arguments else PROJECT / "out/planted-texts",
                selected or [(network, kind) for network in NETWORKS for kind in KINDS],
            )
        case _:
            sys.exit(__doc__)
