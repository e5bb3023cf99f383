import pytest

from benchmarks.image_paper_metrics import measure_network
from benchmarks.image_paper_models import DATA_SETS, ensure_trained
from benchmarks.image_paper_tables import format_cell, format_tables


def test_cell_has_mean_half_range_and_published_value():
    assert format_cell([{"accuracy": 0.90}, {"accuracy": 0.94}], "accuracy", 97.5) == "92.0 ± 2.0 (97.5)"


@pytest.mark.slow
def test_the_smallest_data_set_from_training_to_tables(shared, tmp_path):
    name = "notmnist_partial"
    data = DATA_SETS[name]
    metrics = measure_network(ensure_trained(name, tmp_path), data.load("train"), data.load("test"), 0)
    assert metrics["retrained units"] <= metrics["duplicates units"] <= metrics["unpruned units"] == 16
    assert metrics["retrained test accuracy"] > 0.9
    assert metrics["CRED fidelity"] > 0.97
    assert metrics["OAS off-data fidelity"] > metrics["CRED off-data fidelity"]
    assert f"| {name} | CRED |" in dict(format_tables({name: [metrics]}))["Table 4: rules"]
