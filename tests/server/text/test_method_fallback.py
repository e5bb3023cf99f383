"""An unexpected exception in reading a graph leaves the model usable through deletion."""

from whyserve_server.commands.demo import DEMO_MODELS
from whyserve_server.serving.loading import load_model
from whyserve_server.text.methods.deletion import Deletion
from whyserve_server.text.methods.table import METHODS


def raise_index_error(*_):
    raise IndexError


def test_exception_in_every_fast_method_falls_back_to_deletion(monkeypatch):
    for method_class in set(METHODS) - {Deletion}:
        monkeypatch.setattr(method_class, "__init__", raise_index_error)
    model = load_model("sentiment", 1, DEMO_MODELS / "sentiment/1")
    assert model.get_default_method().name == "deletion"
    assert "IndexError" in model.get_info().note
