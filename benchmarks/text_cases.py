"""The models and texts that the text benchmarks use."""

from dataclasses import replace
from pathlib import Path

from benchmarks.text_paper_models import DATA, DEFAULT_ROOT, ensure_trained, get_data_path
from tests.support.servers import link_models
from whyserve.v1.text_pb2 import TextOptions
from whyserve_server.api.grpc import wire
from whyserve_server.models.training.labelled_texts import read_labelled_texts
from whyserve_server.models.training.text import TextCnnOptions, train_text
from whyserve_server.serving.loading import load_model
from whyserve_server.text.context import TextContext
from whyserve_server.text.model import TextModel, require_text_model
from whyserve_server.usecases.explain_text.options import read_options
from whyserve_server.usecases.explain_text.result import explain_text

_DEFAULTS = TextOptions()
PUBLISHED = DATA.parents[1] / "models"
# The sizes of Kim's text CNN. One epoch is enough, as speed does not depend on accuracy.
KIM = {"kernels": (3, 4, 5), "filters": 100, "dimensions": 300, "vocabulary": 50_000, "epochs": 1}
KIM_LENGTHS = {"kim_short": 50, "kim_long": 400}


def load_texts(dataset_name: str, split: str = "test") -> list[str]:
    """Return distinct texts, so that none is timed twice."""
    return list(dict.fromkeys(read_labelled_texts(get_data_path(dataset_name, split)).texts))


def get_model_directory(name: str) -> Path:
    if (PUBLISHED / name).is_dir():
        return PUBLISHED / name
    if name not in KIM_LENGTHS:
        return ensure_trained(name).parent
    if not (DEFAULT_ROOT / name / "1").is_dir():
        rows = read_labelled_texts(get_data_path("imdb", "train"))
        rows = replace(rows, texts=rows.texts[:6000], labels=rows.labels[:6000])
        train_text(rows, DEFAULT_ROOT / name, TextCnnOptions(**KIM, length=KIM_LENGTHS[name]))
    return DEFAULT_ROOT / name


def load_text_model(name: str) -> TextModel:
    return require_text_model(load_model(name, 1, get_model_directory(name) / "1"))


def explain_in_process(model: TextModel, text: str, options: TextOptions = _DEFAULTS) -> bytes:
    """Explain a raw text in this process, and return the serialized response."""
    method, validated_options = read_options(options, model, {}, has_pair=False)
    return wire.encode_response(
        explain_text(
            model, method, TextContext(model.runner, text, validated_options, model.predict, None), None
        )
    )


def create_model_root(directory: str, *names: str) -> Path:
    return link_models(Path(directory), *map(get_model_directory, names))
