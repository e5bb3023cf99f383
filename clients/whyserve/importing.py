"""Imports a model from another format. It runs locally, and needs the server package."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyserve.errors import InvalidArgument
from whyserve.server_package import import_object
from whyserve.v1 import job_pb2

MAX_DATA_ROWS = 200
DEFAULT_NAMING_MODEL = "google/siglip-base-patch16-224"


@dataclass(frozen=True)
class ImportResult:
    """`path` is the new version. The differences from the source are the largest on `input_count` inputs.

    `max_probability_difference` is None if the source has no preprocessing, so only tensors were compared.
    """

    path: Path
    input_count: int
    max_logit_difference: float | None
    max_probability_difference: float | None
    notes: list[str]

    @property
    def version(self) -> int:
        return int(self.path.name)


def import_model(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: Any = None,
    revision: str | None = None,
    max_length: int | None = None,
    on_progress: Callable[[job_pb2.Job], None] | None = None,
) -> ImportResult:
    """Convert `source` to a SavedModel, verify it, and add it to the model directory `out`.

    `source` is a Hugging Face id or directory, an .onnx file or a .keras file. Up to 200 texts or image files
    of `data`, given as to `Client.audit`, are verified too. `revision` is a hub branch, tag or commit, and
    `max_length` limits the tokens per text. On a `WhyserveError`, nothing is written.
    """
    import_version = import_object("whyserve_server.importing.pipeline:import_version")
    options = {"source": os.fspath(source), "revision": revision, "max_length": max_length}
    return import_version(Path(out), options | _sample_data(data), _adapt_progress(on_progress))


def set_up_names(
    source: str | os.PathLike[str] = DEFAULT_NAMING_MODEL,
    out: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    on_progress: Callable[[job_pb2.Job], None] | None = None,
) -> ImportResult:
    """Convert the SigLIP checkpoint `source`, a Hugging Face id or directory, to the naming model of audits.

    `out` defaults to the setting `naming_model`, where a server on this machine finds it.
    """
    import_naming_model = import_object("whyserve_server.importing.pipeline:import_naming_model")
    options = {"source": os.fspath(source), "revision": revision}
    return import_naming_model(Path(out) if out else None, options, _adapt_progress(on_progress))


def _adapt_progress(on_progress: Callable[[job_pb2.Job], None] | None) -> Callable[..., None]:
    def report_progress(stage: str, done: int = 0, total: int = 0) -> None:
        if on_progress:
            on_progress(job_pb2.Job(stage=stage, done=done, total=total))

    return report_progress


def _sample_data(data: Any) -> dict[str, list[str]]:
    """Return evenly spaced rows of `data`, as the option `texts` or `image_paths`."""
    if data is None:
        return {}
    from whyserve.data import load_data
    from whyserve.text_data import TextData

    dataset = load_data(data)
    if isinstance(dataset, TextData):
        option, rows = "texts", dataset.texts
    elif dataset.files:
        option, rows = "image_paths", [str(path.absolute()) for path in dataset.files.values()]
    else:
        raise InvalidArgument("An import is verified on texts or image files; got arrays.", "BAD_DATA")
    count = min(len(rows), MAX_DATA_ROWS)
    return {option: [rows[index * len(rows) // count] for index in range(count)]}
