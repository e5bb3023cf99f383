"""Only the default method is built at load."""

from whyserve_server.commands.demo import DEMO_MODELS
from whyserve_server.serving.loading import load_model
from whyserve_server.text.methods.guided import Guided


def test_an_error_in_a_non_default_method_disables_only_that_method(monkeypatch, caplog):
    def raise_key_error(*_):
        raise KeyError

    monkeypatch.setattr(Guided, "__init__", raise_key_error)
    model = load_model("sentiment", 1, DEMO_MODELS / "sentiment/1")
    assert model.get_default_method().name == "lrp" and "building a method failed" not in caplog.text
    assert model.get_info().methods == model.get_info().methods == ["lrp", "deletion"]
    assert (
        "KeyError" in model.unsupported_reasons["guided"]
        and caplog.text.count("building a method failed") == 1
    )
