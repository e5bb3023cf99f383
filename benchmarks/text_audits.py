"""Measures audits of text models through a real server.

python -m benchmarks.text_audits planted [MODEL_DIRECTORY]
python -m benchmarks.text_audits speed MODEL_DIRECTORY TEXT_FILE COUNT...
"""

import sys
import tempfile
from itertools import permutations
from pathlib import Path

from benchmarks.harness import format_markdown_table, measure_seconds
from benchmarks.planted_texts import KINDS, NETWORKS, Study, add_models
from tests.support.servers import PROJECT, link_models, run_server
from whyserve import Client
from whyserve.text_data import TextData, from_texts, read_texts
from whyserve.v1 import phrases_pb2
from whyserve_server.serving.loading import load_model
from whyserve_server.text.model import require_text_model

# The search's constants were tuned on other data, words and seeds.
STUDY = Study("sent140.train.csv.gz", 8000, ("quorp", "blick", "vimmer"), 100)
CLEAN_SEEDS = 3
_WARM_UP_TEXTS = 14  # Enough to load the rule kernels, and too few for a phrase search.


def is_planted(phrase: phrases_pb2.Phrase | phrases_pb2.PhraseChange, kind: str) -> bool:
    words = [word for word in phrase.text.lower().split() if word in STUDY.words]
    expected = list(STUDY.get_shortcuts(kind)[phrase.class_index])
    return sorted(words) == sorted(expected) if kind == "pair" else words == expected


def measure_detection(root: Path) -> None:
    add_models(root, STUDY, CLEAN_SEEDS)
    clean, rows = range(len(KINDS) + 1, len(KINDS) + 1 + CLEAN_SEEDS), []
    with run_server(root, job_nice=0) as server, Client(server.address, timeout=600) as client:
        for network in NETWORKS:
            for version, kind in enumerate(KINDS, start=1):
                result = client.compare_versions(network, clean[0], version, _load_data(kind))
                rank_cells = []
                for index in (0, 1):
                    class_phrases = [entry for entry in result.after.phrases if entry.class_index == index]
                    ranks = (
                        f"{rank} ({entry.flip_share:.0%})"
                        for rank, entry in enumerate(class_phrases, 1)
                        if is_planted(entry, kind)
                    )
                    rank_cells.append(next(ranks, "none"))
                is_caught = any(
                    entry.is_new_trigger and is_planted(entry, kind) for entry in result.phrase_changes
                )
                rows.append([network, kind, *rank_cells, "yes" if is_caught else "no"])
                print(*rows[-1], sep=" | ", file=sys.stderr)
        print(
            format_markdown_table(["Model", "Shortcut", "Rank in class 0", "In class 1", "New trigger"], rows)
        )
        for network in NETWORKS:
            results = [
                client.compare_versions(network, *pair, _load_data(None)) for pair in permutations(clean, 2)
            ]
            passed = sum(not entry.after.shortcuts for entry in results)
            print(f"{network}: {passed} of {len(results)} comparisons of clean seeds pass.", flush=True)


def _load_data(kind: str | None) -> TextData:
    data = STUDY.generate_data(kind)
    return from_texts(data.texts, [data.classes[label] for label in data.labels])


def measure_speed(directory: Path, file: Path, counts: list[int]) -> None:
    """Time the audit with upload, between two runs of the baseline: batched forward passes."""
    version = max(int(entry.name) for entry in directory.iterdir() if entry.name.isdecimal())
    model, data = (
        require_text_model(load_model(directory.name, version, directory / str(version))),
        read_texts(file),
    )
    labels, rows = [data.class_names[label] for label in data.labels], []
    with (
        tempfile.TemporaryDirectory() as root,
        run_server(link_models(Path(root), directory), job_nice=0) as server,
        Client(server.address, timeout=600) as client,
    ):
        client.audit(directory.name, data.texts[-_WARM_UP_TEXTS:])  # Starts the job's process.
        for count in counts:
            subset = data.texts[:count], labels[:count]
            baseline = measure_seconds(
                lambda subset=subset: model.runner.predict_probabilities(subset[0], model.predict)
            )
            ours = measure_seconds(lambda subset=subset: client.audit(directory.name, subset))
            baseline = (
                baseline
                + measure_seconds(
                    lambda subset=subset: model.runner.predict_probabilities(subset[0], model.predict)
                )
            ) / 2
            rows.append(
                [
                    directory.name,
                    f"{len(subset[0]):,}",
                    f"{ours:.1f}",
                    f"{baseline:.1f}",
                    f"{ours / baseline:.1f}",
                ]
            )
    print(format_markdown_table(["Model", "Texts", "Audit, s", "Forward passes, s", "Ratio"], rows))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["planted", *directory]:
            measure_detection(Path(directory[0]) if directory else PROJECT / "out/planted-texts")
        case ["speed", directory, file, *counts]:
            measure_speed(Path(directory), Path(file), list(map(int, counts)))
        case _:
            sys.exit(__doc__)
