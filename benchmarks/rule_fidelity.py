"""Rule count against hold-out and off-data fidelity, for each method and for a scikit-learn tree.

python -m benchmarks.rule_fidelity [MODEL_DIRECTORY]
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.tree import DecisionTreeClassifier

from benchmarks.harness import format_markdown_table
from benchmarks.image_paper_models import DATA_SETS, DEFAULT_ROOT, ensure_trained
from tests.support.servers import SHARED
from whyserve_explainers.audits.audit import audit_rules
from whyserve_explainers.audits.options import Options, RandomStreams
from whyserve_explainers.batching import ignore_progress
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.features.sampling import MAX_UNITS, sample_units
from whyserve_explainers.rules.cred import convert_tree_to_rules
from whyserve_explainers.rules.off_data import OffDataSampler, measure_off_data
from whyserve_explainers.rules.sample import FeatureSample
from whyserve_server.classifier.runner import ModelRunner, Outputs
from whyserve_server.image.model import require_image_model
from whyserve_server.image.preprocessing import create_image_preprocessor
from whyserve_server.serving.loading import load_model

OUT = Path("out/bench")
PAPER = {"mnist": "MNIST", "notmnist": "notMNIST", "fashion": "Fashion-MNIST"}
PUBLISHED = {
    "mnist_relu_mlp": "mnist",
    "fashion_cnn": "fashion",
    "mnist_sigmoid_mlp": "mnist",
    "mnist_cnn": "mnist",
}
LIMITS = {"robust": (7, 10, None), "cred": (10, 20, None, 100), "oas": (10, 25, 70, None)}
COLOURS = {"robust": "#0072b2", "cred": "#d55e00", "oas": "#009e73", "tree": "#666666"}


@dataclass(frozen=True)
class Point:
    method: str
    is_default: bool
    rules: int
    premises: float
    holdout: float
    off_data: float | None


def precompute_features(version_directory: Path, data_name: str) -> tuple[SplitModel, Data]:
    """Run the backbone once, and return a model that looks up its activations by row index."""
    loaded = require_image_model(load_model(version_directory.parent.name, 1, version_directory))
    layer = loaded.get_layer()
    runner = ModelRunner(loaded, create_image_preprocessor(loaded, None, (28, 28)))
    train, test = (DATA_SETS[data_name].load(split)[0][..., None] for split in ("train", "test"))
    outputs = runner.run(np.concatenate([train, test]), Outputs(layer=layer.name))
    activations, classes = outputs.activations, loaded.scoring.predict_classes(outputs.probabilities)
    model = SplitModel(
        layer.head,
        layer.activation,
        features=lambda images: runner.run(images, Outputs(layer=layer.name)).activations,
        forward=lambda rows: (activations[rows], classes[rows]),
    )
    # Constant pixels have no correlation maps, so the audits generate no rule images.
    return model, Data(np.zeros((len(classes), 1, 1, 1)), None, np.arange(len(classes)) >= len(train))


def measure_methods(model: SplitModel, data: Data) -> list[Point]:
    """Off-data fidelity is measured here, as an audit withholds it if ablation has little effect."""
    points = []
    sample = sample_units(model, data, RandomStreams.from_seed(0).sample, ignore_progress)
    sampler = OffDataSampler(sample, model.head)
    for method, limits in LIMITS.items():
        # Each audit of a very wide layer repeats unit selection, so run only the default limits.
        for limit in limits if model.unit_count <= MAX_UNITS else [None]:
            result = audit_rules(model, data, Options(method, limit))
            quality = result.metrics.quality
            supports = np.array([rule.share for rule in result.metrics.rules])
            off_data = measure_off_data(
                result.ruleset, supports, sampler, RandomStreams.from_seed(0).evaluation
            )
            metrics = (
                quality.mean_premises,
                quality.holdout_fidelity,
                off_data.compute_fidelity(range(len(supports))),
            )
            points.append(Point(method, limit is None, len(result.metrics.rules), *metrics))
    defaults = {point.rules for point in points if point.is_default and point.method != "oas"}
    return points + measure_trees(model, data, sample, sampler, defaults | {8, 26, 100})


def measure_trees(
    model: SplitModel, data: Data, sample: FeatureSample, sampler: OffDataSampler, leaf_counts: set[int]
) -> list[Point]:
    """Fit trees on the whole layer and training split, and evaluate them on the audits' draws."""
    activations, classes = model.forward(np.arange(len(data.holdout)))
    train_mask = ~data.holdout
    points = []
    tree = DecisionTreeClassifier(max_leaf_nodes=max(leaf_counts), random_state=0)
    children = tree.fit(activations[train_mask], classes[train_mask]).tree_.children_left
    for leaves in sorted(leaf_counts, reverse=True):
        # The tree grew best-first, so its first nodes form the smaller tree.
        children[children >= 2 * leaves - 1] = -1
        ruleset = convert_tree_to_rules(tree, np.arange(model.unit_count), prune=False)
        rule_indices = ruleset.match_rules(activations)
        supports = np.bincount(rule_indices[train_mask], minlength=leaves) / train_mask.sum()
        off_data = None
        if len(sample.units) == model.unit_count:  # Draws cover only the selected units of a wide layer.
            off_data = measure_off_data(
                ruleset, supports, sampler, RandomStreams.from_seed(0).evaluation
            ).compute_fidelity(range(leaves))
        premises = float(np.mean([len(rule.premises) for rule in ruleset.rules]))
        holdout = float((ruleset.get_classes(rule_indices) == classes)[data.holdout].mean())
        points.append(Point("tree", False, leaves, premises, holdout, off_data))
    return points


def format_table(results: dict[str, list[Point]]) -> str:
    rows = []
    for name, points in results.items():
        tree = {point.rules: point for point in points if point.method == "tree"}
        for point in (point for point in points if point.is_default):
            peer = tree.get(point.rules) if point.method != "oas" else None
            fidelities = point.holdout, peer and peer.holdout, point.off_data, peer and peer.off_data
            metrics = ["" if fidelity is None else f"{fidelity:.1%}" for fidelity in fidelities]
            rows.append([name, point.method, str(point.rules), f"{point.premises:.1f}", *metrics])
    return format_markdown_table(
        ["Model", "Method", "Rules", "Premises", "Hold-out", "Tree", "Off-data", "Tree"], rows
    )


def plot_results(results: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(2.1 * len(results), 5.4), layout="constrained")
    grid = figure.subplots(2, len(results), sharex=True, sharey="row", squeeze=False)
    for column, (name, points) in zip(grid.T, results.items(), strict=True):
        for axes, metric_name in zip(column, ("holdout", "off_data"), strict=True):
            for method, colour in COLOURS.items():
                line = sorted((p.rules, getattr(p, metric_name)) for p in points if p.method == method)
                line = [(rules, 100 * fidelity) for rules, fidelity in line if fidelity is not None]
                style = ".--" if method == "tree" else ".-"
                axes.plot(*np.reshape(line, (-1, 2)).T, style, color=colour, label=method)
            axes.set_xscale("log")
            axes.set_xticks([10, 30, 100], ["10", "30", "100"])
            axes.grid(alpha=0.3)
        column[0].set_title(name, fontsize=10)
        column[1].set_xlabel("Rules")
    grid[0, 0].set_ylabel("Hold-out fidelity, %")
    grid[1, 0].set_ylabel("Off-data fidelity, %")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main(models: Path) -> None:
    cases = {title: (ensure_trained(name, models), name) for name, title in PAPER.items()}
    cases |= {name: (SHARED / "models" / name / "1", data) for name, data in PUBLISHED.items()}
    OUT.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Point]] = {}
    for title, case in cases.items():
        print(f"Measuring {title}", file=sys.stderr, flush=True)
        results[title] = measure_methods(*precompute_features(*case))
        record = {name: [asdict(point) for point in points] for name, points in results.items()}
        (OUT / "rule-fidelity.json").write_text(json.dumps(record, indent=1))
    print(format_table(results))
    plot_results(results, OUT / "rule-fidelity.png")


if __name__ == "__main__":
    if not (SHARED / "data").is_dir():
        sys.exit(f"No data sets and models found in {SHARED}. Set WHYSERVE_SHARED.")
    main(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_ROOT)
