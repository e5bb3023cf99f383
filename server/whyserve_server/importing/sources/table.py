"""The import sources, in the order in which they are matched."""

import importlib.util
import os

from whyserve_server.errors import InvalidInput, NotFound, UnusableModel
from whyserve_server.importing.options import ImportOptions
from whyserve_server.importing.sources.base import Source
from whyserve_server.importing.sources.hugging_face.source import HuggingFaceSource
from whyserve_server.importing.sources.keras_file import KerasSource
from whyserve_server.importing.sources.onnx_file import OnnxSource

SOURCES: tuple[Source, ...] = (OnnxSource(), KerasSource(), HuggingFaceSource())


def select_source(options: ImportOptions) -> Source:
    """Return the source for `options`, if its dependencies are installed and it accepts the options."""
    source = next((source for source in SOURCES if source.matches(options.source)), None)
    if source is None:
        formats = "SOURCE must be " + ", or ".join(source.description for source in SOURCES)
        if not os.path.exists(options.source):
            raise NotFound("SOURCE_NOT_FOUND", f"`{options.source}` does not exist. {formats}.")
        raise UnusableModel("UNSUPPORTED_SOURCE", f"`{options.source}` has an unknown format. {formats}.")
    for name, field in ImportOptions.model_fields.items():
        if field.default is None and getattr(options, name) is not None and name not in source.option_names:
            raise InvalidInput(
                "BAD_OPTION", f"--{name.replace('_', '-')} does not apply to {source.description}."
            )
    if missing := [name for name in source.required_modules if not importlib.util.find_spec(name)]:
        raise UnusableModel(
            "MISSING_EXTRA",
            f"Importing {source.description} needs {', '.join(missing)}. Install whyserve with the extra "
            '`import`: pip install ".[import]"',
        )
    return source
