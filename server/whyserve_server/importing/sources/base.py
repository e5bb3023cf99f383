"""The interface of an import source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from whyserve_server.importing.options import ImportOptions
from whyserve_server.importing.process import ReportProgress
from whyserve_server.text.preprocessing import TextInput


@dataclass(frozen=True)
class ImportContext:
    """Both directories start empty. `scratch_directory` is deleted after the import, however it ends."""

    options: ImportOptions
    version_directory: Path
    scratch_directory: Path
    report_progress: ReportProgress


@dataclass(frozen=True)
class ReferenceBatch:
    """What the source's own code computes for one batch. Each field that is set is verified.

    `description` completes "for ..." in a mismatch error, and contains no user data.
    `tensors` are the inputs of `serving_default` by alias, and `outputs` its raw outputs for them by alias.
    `texts` or `image_paths` are the raw inputs. whyserve must preprocess them to `tensors`, and predict
    `probabilities` [rows, classes], which has two columns for a single sigmoid.
    """

    description: str
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    texts: Sequence[TextInput] = ()
    image_paths: Sequence[Path] = ()
    probabilities: np.ndarray | None = None


@dataclass(frozen=True)
class Conversion:
    """`notes` are shown to the user. `provenance`, such as a revision, is stored with the version.

    A source without its own preprocessing sets `predict_outputs`, which maps tensors to outputs by alias. It
    is then also run on the tensors that whyserve builds from texts or image files, if the config suffices.
    """

    batches: Sequence[ReferenceBatch]
    notes: Sequence[str] = ()
    provenance: dict[str, str] = field(default_factory=dict)
    predict_outputs: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] | None = None


class Source(ABC):
    """A model format. Its module must be importable without `required_modules`."""

    description: ClassVar[str]
    """A noun phrase for errors, such as "an .onnx file"."""
    required_modules: ClassVar[tuple[str, ...]] = ()
    """The top-level modules that it needs from the extra `import`."""
    option_names: ClassVar[tuple[str, ...]] = ()
    """The format-specific fields of `ImportOptions` that it reads."""

    @abstractmethod
    def matches(self, source: str) -> bool:
        """Return whether `source` has this format, judging by its name and file type."""

    @abstractmethod
    def convert(self, context: ImportContext) -> Conversion:
        """Write the SavedModel and its files to `context.version_directory`, or raise a `ServiceError`."""
