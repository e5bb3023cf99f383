"""Detection rates, false alarms and time of `whyserve drift`, beside Evidently's text drift.

python -m benchmarks.drift [texts] [images]

Each trial draws 400 rows a side from one source, without overlap, and edits the current side. No constant
of the test was tuned on these trials.
"""

import copy
import csv
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import PRETRAINED, format_markdown_table
from benchmarks.peers import start_peer
from tests.support.servers import SHARED, link_models, serve_in_process
from whyserve import Client
from whyserve.v1 import dataset_pb2, model_pb2
from whyserve_server.jobs.batches import ModelRef, open_batch_session
from whyserve_server.usecases.compare_data.images import ImageAnalyzer
from whyserve_server.usecases.compare_data.job import detect_pool_drift
from whyserve_server.usecases.compare_data.request import DEFAULT_SIGNIFICANCE
from whyserve_server.usecases.compare_data.samples import Pool, Sample, draw_samples

TEXT_MODEL, IMAGE_MODEL = SHARED / "models/sentiment_cnn", PRETRAINED / "flowers"
ROW_COUNT, FIRST_SEED, NULL_TRIALS, TRIALS, TIMED_TRIALS, LEADING_CHANGES = 400, 100, 40, 10, 6, 3
# The same score as by default, without the bootstrap that only sets the threshold.
SCORE_ONLY = {"method": "abs_text_content_drift", "threshold": 1}
# Patterns of a change that names the cause.
TWEET, QUESTION, TYPO = "mention|hashtag|URL|^user$", "question mark|^(What|How|Who)", "typos"
CARTOON = "flat colour|white area|hard edge"

Edit = Callable[[list[str], np.random.Generator], list[str]]


def read_texts(*names: str) -> list[str]:
    tables = ((SHARED / f"data/text/{name}.csv").read_text().splitlines(keepends=True) for name in names)
    return [row["text"] for lines in tables for row in csv.DictReader(lines)]


def mix_texts(source: list[str], fraction: float, texts: list[str], random: np.random.Generator) -> list[str]:
    count = round(fraction * len(texts))
    return texts[count:] + [source[index] for index in random.permutation(len(source))[:count]]


def add_typos(rate: float, texts: list[str], random: np.random.Generator) -> list[str]:
    """Swap, delete, double or replace a letter in that fraction of the words with four or more letters."""

    def edit_word(match: re.Match[str]) -> str:
        if random.random() >= rate:
            return match[0]
        word, index = match[0], random.integers(1, len(match[0]) - 1)
        first, second = word[index : index + 2]
        edits = second + first, second, first * 2 + second, ascii_lowercase[random.integers(26)] + second
        return word[:index] + edits[random.integers(len(edits))] + word[index + 2 :]

    return [re.sub("[A-Za-z]{4,}", edit_word, text) for text in texts]


def split_texts(source: list[str], edit: Edit | None, seed: int) -> tuple[list[str], list[str]]:
    random = np.random.default_rng(seed)
    texts = [source[index] for index in random.permutation(len(source))[: 2 * ROW_COUNT]]
    return texts[:ROW_COUNT], edit(texts[ROW_COUNT:], random) if edit else texts[ROW_COUNT:]


@contextmanager
def serve_model(model: Path) -> Iterator[tuple[Any, Client]]:
    with (
        tempfile.TemporaryDirectory() as root,
        serve_in_process(link_models(Path(root), model), job_nice=0) as server,
        Client(server.address) as client,
    ):
        yield server.app, client


def summarize_trials(change_names: Sequence[Sequence[str] | None], cause: str) -> list[str]:
    """Return three cells. `change_names` has each trial's changes, or None if it detected no drift."""
    detected = [names[:LEADING_CHANGES] for names in change_names if names is not None]
    named_count = sum(any(re.search(cause, name) for name in names) for names in detected)
    first_names = Counter(re.sub(" [≥≤].*", "", names[0]) for names in detected if names)
    return [
        f"{len(detected)} of {len(change_names)}",
        str(named_count) if cause else "",
        "".join(name for name, _ in first_names.most_common(1)),
    ]


def get_cpu_seconds() -> float:
    """Of this process, which has the server and the client, and of its children, such as the job process."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def measure_texts() -> None:
    source = read_texts("sentences.train", "sentences.test")
    tweets, questions = read_texts("sent140.test"), read_texts("trec.train")
    cases: dict[str, tuple[Edit | None, str]] = {
        "No change": (None, ""),
        "Sentences to tweets": (partial(mix_texts, tweets, 1), TWEET),
        "Typos in 20% of longer words": (partial(add_typos, 0.2), TYPO),
        "Typos in 5% of longer words": (partial(add_typos, 0.05), TYPO),
        "15% tweets": (partial(mix_texts, tweets, 0.15), TWEET),
        "15% questions": (partial(mix_texts, questions, 0.15), QUESTION),
        "5% questions": (partial(mix_texts, questions, 0.05), QUESTION),
    }
    rows, threshold = [], np.inf
    with serve_model(TEXT_MODEL) as (_, client), start_peer("drift") as call_peer:
        for name, (edit, cause) in cases.items():
            seeds = range(FIRST_SEED, FIRST_SEED + (TRIALS if edit else NULL_TRIALS))
            splits = [split_texts(source, edit, seed) for seed in seeds]
            results = [client.compare_data(TEXT_MODEL.name, *split) for split in splits]
            scores = np.array([call_peer("measure_drift", *split, SCORE_ONLY)[1][1] for split in splits])
            if not edit:  # The lowest threshold that gives Evidently as many false alarms.
                threshold = np.sort(scores)[-1 - sum(result.drift_detected for result in results)]
            names = [
                [change.name for change in result.changes] if result.drift_detected else None
                for result in results
            ]
            rows.append(
                [name, *summarize_trials(names, cause), f"{(scores > threshold).sum()} of {len(scores)}"]
            )
        print(format_markdown_table(["Texts", "Detected", "Cause named", "First change", "Evidently"], rows))

        times = []
        for trial in range(TIMED_TRIALS):  # New seeds, so that nothing is cached. Half have drift.
            split = split_texts(source, cases["15% tweets"][0] if trial % 2 else None, 2 * FIRST_SEED + trial)
            start_cpu_seconds, start_time = get_cpu_seconds(), time.perf_counter()
            client.compare_data(TEXT_MODEL.name, *split)
            elapsed_seconds, cpu_seconds = (
                time.perf_counter() - start_time,
                get_cpu_seconds() - start_cpu_seconds,
            )
            peer_seconds, (peer_cpu_seconds, _) = call_peer("measure_drift", *split, {})
            times.append([cpu_seconds, peer_cpu_seconds, elapsed_seconds, peer_seconds])
    summary = "\nMedian, warm: {:.2f} CPU s against Evidently's {:.2f}; {:.2f} s elapsed against {:.2f}.\n"
    print(summary.format(*np.median(times, axis=0)))


def select_rows(analyzer: ImageAnalyzer, indices: np.ndarray) -> ImageAnalyzer:
    """Return an analyzer of the pooled rows `indices`, whose first half is the reference."""
    pool, subset = analyzer.pool, copy.copy(analyzer)

    def build_sample(rows: np.ndarray) -> Sample[Any]:
        arrays = {name: getattr(pool, name)[rows] for name in ("predicted", "probabilities", "activations")}
        return replace(pool.current, rows=rows, **arrays)

    subset.pool = Pool(*map(build_sample, np.split(indices, 2)))
    subset.properties = [replace(measure, values=measure.values[indices]) for measure in analyzer.properties]
    return subset


def measure_images() -> None:
    """The model runs once on every image, and each trial calls the job's test on its rows."""
    photos, random = SHARED / "data/photos", np.random.default_rng(FIRST_SEED)
    # PACS has 588 photos of dogs, elephants and horses. Flowers fill the two sides.
    sources = (
        sorted(photos.glob("pacs/photo/*/*")) + sorted(photos.glob("flowers/*/*/*"))[::9],
        sorted(photos.glob("pacs/cartoon/*/*"))[::4],
    )
    with serve_model(IMAGE_MODEL) as (app, client), tempfile.TemporaryDirectory() as directory:
        for side, paths in enumerate(sources):
            Path(directory, str(side)).mkdir()
            for index, path in enumerate(paths):
                Path(directory, f"{side}/{index}{path.suffix}").symlink_to(path.resolve())
        photo_id, cartoon_id = (client.upload_dataset(Path(directory, side)).id for side in "01")
        model = app.jobs.backend.resolve_model(model_pb2.ModelSpec(name=IMAGE_MODEL.name), None)
        job: Any = SimpleNamespace(report_progress=lambda *_: None)
        with open_batch_session(app.jobs.settings, app.jobs.datasets, job.report_progress):
            model_ref = ModelRef.from_model(model, dataset_pb2.ImageSettings())
            pool: Any = draw_samples(model_ref, (photo_id, cartoon_id), job.report_progress, random)
            analyzer = ImageAnalyzer(job, pool, random)
    rows = []
    for name, fraction in {"No change": 0, "15% cartoons": 0.15, "5% cartoons": 0.05}.items():
        names, count = [], round(fraction * ROW_COUNT)
        for _ in range(TRIALS if count else NULL_TRIALS):
            photo_rows = random.choice(np.flatnonzero(~pool.is_current), 2 * ROW_COUNT - count, replace=False)
            cartoon_rows = random.choice(np.flatnonzero(pool.is_current), count, replace=False)
            subset = select_rows(analyzer, np.concatenate([photo_rows, cartoon_rows]))
            p_value, changes = detect_pool_drift(subset, DEFAULT_SIGNIFICANCE)
            names.append(
                [change.attribute.name for change in changes] if p_value <= DEFAULT_SIGNIFICANCE else None
            )
        rows.append([name, *summarize_trials(names, CARTOON if count else "")])
    print(format_markdown_table(["Images", "Detected", "Cause named", "First change"], rows))


def main(names: Sequence[str]) -> None:
    benchmarks = {"texts": (measure_texts, TEXT_MODEL), "images": (measure_images, IMAGE_MODEL)}
    for measure, model in (benchmarks[name] for name in names or benchmarks):
        if absent := [path for path in (model, SHARED / "data") if not path.exists()]:
            print(f"Skipped: {absent[0]} is absent. See WHYSERVE_SHARED and WHYSERVE_PRETRAINED.")
        else:
            measure()


if __name__ == "__main__":
    main(sys.argv[1:])
