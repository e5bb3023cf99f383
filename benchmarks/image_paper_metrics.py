"""Measures one trained network as the image paper's tables do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components

from whyserve_explainers.audits.audit import Options, audit_rules
from whyserve_explainers.features.inputs import Data, SplitModel
from whyserve_explainers.network.decision import DecisionRule
from whyserve_explainers.network.dense import Dense, forward
from whyserve_explainers.network.merging import DUPLICATE_THRESHOLD, compute_similarities, merge_duplicates
from whyserve_explainers.pruning.similarity import prune_by_similarity
from whyserve_explainers.pruning.stages import LayerToPrune
from whyserve_explainers.rules.oas import extract_oas_rules
from whyserve_server.graph.dense_head import read_dense_head
from whyserve_server.graph.training.dense_layers import fine_tune_layers
from whyserve_server.serving.loading import load_model

Metrics = dict[str, float]
"""Keyed by "ROW COLUMN" of the tables. Fractions are in [0, 1]."""
Split = tuple[np.ndarray, np.ndarray]

THRESHOLDS = (0.95, 0.9, 0.85, 0.8, 0.75)
MAX_COUNTED_RULES = 5000


class Network:
    """One of the paper's networks, which are dense throughout, as arrays."""

    def __init__(self, version_directory: Path) -> None:
        flat = load_model(version_directory.parent.name, 1, version_directory).graph
        assert flat is not None
        layers = [layer.dense for layer in read_dense_head(flat)]
        self._backbone, self.top = layers[:-2], layers[-2:]

    def run_backbone(self, images: np.ndarray) -> np.ndarray:
        return forward(self._backbone, np.divide(images.reshape(len(images), -1), 255, dtype=np.float32))


def measure_network(version_directory: Path, train: Split, test: Split, seed: int) -> Metrics:
    network = Network(version_directory)
    problem = LayerToPrune(network.top, DecisionRule(), network.run_backbone(train[0]), train[1])
    splits = {"training": (problem.inputs, train[1]), "test": (network.run_backbone(test[0]), test[1])}
    metrics: Metrics = {}

    def record_layers(row: str, layers: Sequence[Dense]) -> None:
        metrics[f"{row} units"] = len(layers[0].bias)
        for name, (inputs, labels) in splits.items():
            metrics[f"{row} {name} accuracy"] = float(np.mean(forward(layers, inputs).argmax(1) == labels))

    record_layers("unpruned", network.top)
    metrics["network accuracy"] = metrics["unpruned training accuracy"]
    for threshold in THRESHOLDS:
        merged = prune_by_similarity(problem, fine_tune_layers, duplicate_threshold=threshold, epochs=0)
        record_layers(f"{threshold:g}", merged[0].layers if merged else network.top)

    stages = prune_by_similarity(problem, fine_tune_layers, seed=seed)
    for name in ("duplicates", "complements", "retrained"):
        layers = next((stage.layers for stage in stages if stage.name == name), network.top)
        record_layers(name, layers)
        metrics |= _count_oas_rules(name, layers, problem.inputs[:256])
    return metrics | _measure_rules(network, layers, train, seed)


def _count_oas_rules(row: str, layers: Sequence[Dense], inputs: np.ndarray) -> Metrics:
    """Count rules over all units. `inputs` only order the rules, so a few suffice."""
    values = layers[0](inputs)
    units, classes = np.arange(values.shape[1]), layers[1](values).argmax(1)
    ruleset, is_truncated = extract_oas_rules(
        values, units, layers[1], layers[0].activation, classes, max_rules=MAX_COUNTED_RULES
    )
    return {f"{row} OAS rules": len(ruleset.rules), f"{row} OAS rules cut short": bool(is_truncated)}


def _measure_rules(network: Network, pruned: Sequence[Dense], train: Split, seed: int) -> Metrics:
    """The rules use the pruned network's units, and fidelity is to the unpruned network."""

    def run_model(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = network.run_backbone(train[0][rows])
        return pruned[0](inputs), forward(network.top, inputs).argmax(1)

    model = SplitModel(
        pruned[1:], pruned[0].activation, lambda images: pruned[0](network.run_backbone(images)), run_model
    )
    data = Data(train[0][..., None], train[1], np.zeros(len(train[1]), bool))
    metrics = {}
    for method in ("oas", "cred"):
        result = audit_rules(model, data, Options(method=method, seed=seed))
        quality = result.metrics.quality
        row = {
            "accuracy": quality.accuracy,
            "fidelity": quality.fidelity,
            "mean share": quality.mean_rule_share,
            "Eq. 6": result.average_image_metric("map_distance"),
            "rules": len(result.ruleset.rules),
            "rules cut short": result.budget_reached,
            "sample fidelity": result.average_image_metric("sample_fidelity"),
            "off-data fidelity": quality.off_data_fidelity,
        }
        metrics |= {f"{method.upper()} {column}": float(value) for column, value in row.items()}
    return metrics


def measure_setting(version_directory: Path, train: Split, test: Split) -> Metrics:
    """Count the units left after merging duplicates, with complete and with single linkage."""
    (images, _), (test_images, test_labels), network = train, test, Network(version_directory)
    values = network.top[0](network.run_backbone(images))
    similarity, _ = compute_similarities(values, is_sigmoid=True)
    return {
        "test accuracy": float(
            np.mean(forward(network.top, network.run_backbone(test_images)).argmax(1) == test_labels)
        ),
        "all pairs units": len(merge_duplicates(values, network.top[1:], is_sigmoid=True).groups),
        "chained units": int(connected_components(similarity >= DUPLICATE_THRESHOLD)[0]),
    }
