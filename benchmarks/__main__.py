"""Runs the speed benchmarks, prints their table and plots it.

python -m benchmarks [NAME...]
"""

import importlib
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Row, format_markdown_table
from tests.support.servers import SHARED
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

NAMES = (
    "text_in_process",
    "text_calls",
    "drop_in",
    "text_faithfulness",
    "transformers",
    "images",
    "published_images",
    "image_calls",
    "photos",
    "start_up",
)
OUTPUT_DIRECTORY = Path("out/bench")
# These rows compare whyserve with itself.
NOT_PLOTTED = ("Memory", "Ten times", "p99", "Cached", "once idle", "client's call")


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"1/{1 / ratio:,.0f}"


def format_table(rows: list[Row]) -> str:
    cells = [
        [
            *(row.measure, row.case, f"{_format_value(row.value)} {row.unit}"),
            f"{_format_value(row.baseline)} {row.unit}" if row.baseline else "",
            _format_ratio(row.ratio) if row.ratio else "",
        ]
        for row in rows
    ]
    return format_markdown_table(["Measure", "Case", "whyserve", "Baseline", "Ratio"], cells)


def plot_ratios(rows: list[Row], path: Path) -> None:
    """Draw one bar for each time that has a baseline."""
    ratios = {
        f"{row.measure}: {row.case}".replace("`", ""): row.ratio
        for row in reversed(rows)
        if row.ratio and not any(words in row.measure for words in NOT_PLOTTED)
    }
    figure = Figure(figsize=(11, 1 + 0.25 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#2166ac")
    axes.bar_label(bars, [_format_ratio(ratio) for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("whyserve's time relative to the baseline (left is faster)")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.12, y=0.01)
    figure.savefig(path, dpi=110)


def main(names: list[str]) -> None:
    if not (SHARED / "data").is_dir():
        print(f"Skipped: the benchmarks need the data sets and models in {SHARED}. Set WHYSERVE_SHARED.")
        return
    with import_tensorflow_quietly():
        importlib.import_module("tensorflow")
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for name in names or NAMES:
        benchmark_rows = importlib.import_module(f"benchmarks.{name}").run()
        if benchmark_rows:
            print(f"\n{format_table(benchmark_rows)}", flush=True)
        rows += benchmark_rows
    (OUTPUT_DIRECTORY / "speed.md").write_text(format_table(rows) + "\n")
    plot_ratios(rows, OUTPUT_DIRECTORY / "speed.png")


if __name__ == "__main__":
    main(sys.argv[1:])
