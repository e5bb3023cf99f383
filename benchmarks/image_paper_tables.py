"""Prints the image paper's Tables 2 to 5, ours beside its own, as Markdown.

    python -m benchmarks.image_paper_tables [--models ROOT] [--seeds 3]

Networks and their metrics are cached under ROOT, so an interrupted run resumes.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import image_paper_results as paper
from benchmarks.harness import format_markdown_table
from benchmarks.image_paper_metrics import Metrics, measure_network, measure_setting
from benchmarks.image_paper_models import DATA, DATA_SETS, DEFAULT_ROOT, ensure_trained
from whyserve_server.jobs.code_version import CODE_VERSION

Runs = dict[str, list[Metrics]]
"""For each data set, the metrics of each seed."""

# About 0.06 a unit, at which Table 2's unit counts come closest to the paper's.
FULL_CLARIFICATION, PARTIAL_CLARIFICATION = 3.0, 1.0
CLARIFICATIONS = (0.5, 2.0, 3.0, 4.0, 5.0, 25.0)


def format_cell(runs: Sequence[Metrics], key: str, published_value: float | None = None) -> str:
    """Format the mean and half the range over the seeds, then the published value in brackets."""
    values = np.array([run[key] for run in runs])
    is_count = key.endswith(("units", "rules"))
    scale, digits = (1, 0) if is_count else (100, 1)
    text = f"{scale * values.mean():,.{digits}f}"
    if np.ptp(values):
        text += f" ± {scale * np.ptp(values) / 2:,.{digits}f}"
    if any(run.get(f"{key} cut short") for run in runs):
        text += " †"
    return text if published_value is None else f"{text} ({published_value:,g})"


def _format_rows(runs: Runs, published: dict, columns: Sequence[str]) -> Iterator[list[str]]:
    for name in filter(runs.__contains__, published):
        for row, published_values in published[name].items():
            cells = [
                format_cell(runs[name], f"{row} {column}", value)
                if f"{row} {column}" in runs[name][0]
                else ""
                for column, value in zip(columns, published_values, strict=True)
            ]
            yield [name, row, *cells]


def format_tables(runs: Runs) -> Iterator[tuple[str, str]]:
    accuracies = ["units", "training accuracy", "test accuracy"]
    for title, row_name, published, columns in [
        ("Table 2: merging duplicates", "Threshold", paper.TABLE_2, accuracies),
        ("Table 3: the stages of pruning", "Stage", paper.TABLE_3, [*accuracies, "OAS rules"]),
        ("Table 4: rules", "Model", paper.TABLE_4, ["accuracy", "fidelity", "mean share", "Eq. 6", "rules"]),
        ("Table 5: sampled images", "Rules", paper.TABLE_5, ["sample fidelity", "off-data fidelity"]),
    ]:
        headers = ["Data", row_name, *(column[0].upper() + column[1:] for column in columns)]
        yield title, format_markdown_table(headers, list(_format_rows(runs, published, columns)))


def format_settings_table(root: Path) -> str:
    columns = ["test accuracy", "all pairs units", "chained units"]
    rows, data = [], DATA_SETS["notmnist"]
    train, test = data.load("train"), data.load("test")
    for strength in CLARIFICATIONS:
        version_directory = ensure_trained("notmnist", root, clarification=strength)
        metrics = measure_setting(version_directory, train, test)
        rows.append([f"{strength:g}", *(format_cell([metrics], column) for column in columns)])
    return format_markdown_table(
        ["Clarification", "Test accuracy", "Units, all pairs alike", "Units, chained"], rows
    )


def _load_or_measure(name: str, root: Path, seed: int) -> Metrics:
    strength = PARTIAL_CLARIFICATION if name.endswith("_partial") else FULL_CLARIFICATION
    version_directory, data = ensure_trained(name, root, seed, strength), DATA_SETS[name]
    path = version_directory.parent / f"figures-{CODE_VERSION[:12]}.json"
    if not path.exists():
        print(f"Measuring {version_directory.parent.name} ...", file=sys.stderr)
        path.write_text(
            json.dumps(measure_network(version_directory, data.load("train"), data.load("test"), seed))
        )
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=DEFAULT_ROOT)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"Skipped: {DATA} is absent. WHYSERVE_SHARED must name the directory with data/images.")
    runs: Runs = {name: [] for name in DATA_SETS}
    for seed in range(arguments.seeds):
        for name in DATA_SETS:
            runs[name].append(_load_or_measure(name, arguments.models, seed))
    for title, table in [
        *format_tables(runs),
        ("Other settings for Table 2", format_settings_table(arguments.models)),
    ]:
        print(f"## {title}\n\n{table}\n")


if __name__ == "__main__":
    main()
