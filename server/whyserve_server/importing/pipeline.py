"""Imports a model as the next version of a model directory. The calling process loads no framework."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from whyserve import errors
from whyserve.importing import ImportResult
from whyserve.model_directory import add_version, check_model_directory
from whyserve_server.classifier.config import FILE_NAME, get_config_path
from whyserve_server.errors import InvalidInput, ServiceError
from whyserve_server.importing.options import ImportOptions
from whyserve_server.importing.process import ReportProgress, run_in_subprocess
from whyserve_server.runtime.settings import Settings

_CLASSIFIER_TARGET = "whyserve_server.importing.conversion:convert_and_verify"
_NAMING_TARGET = "whyserve_server.importing.naming.conversion:convert_and_verify"


def import_naming_model(
    model_directory: Path | None, options: dict[str, Any], report_progress: ReportProgress
) -> ImportResult:
    """Add a version of the naming model. `model_directory` defaults to the setting `naming_model`."""
    model_directory = model_directory or Path(Settings().naming_model).expanduser()
    return import_version(model_directory, options, report_progress, _NAMING_TARGET)


def import_version(
    model_directory: Path,
    options: dict[str, Any],
    report_progress: ReportProgress,
    target: str = _CLASSIFIER_TARGET,
) -> ImportResult:
    """Add a verified version, or raise a `WhyserveError` and leave the file system unchanged."""
    try:
        return _add_verified_version(
            model_directory, _parse_options(model_directory, options), report_progress, target
        )
    except ServiceError as error:
        error_classes = {kind.code.name: kind for kind in errors.WhyserveError.__subclasses__()}
        raise error_classes.get(error.code, errors.WhyserveError)(error.message, error.reason) from None


def _parse_options(model_directory: Path, options: dict[str, Any]) -> ImportOptions:
    try:
        check_model_directory(model_directory)
        return ImportOptions(**options)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InvalidInput(
            "BAD_OPTION", f"`{detail['loc'][0]}`: {detail['msg']}; got {detail['input']!r}."
        ) from error
    except ValueError as error:
        raise InvalidInput("BAD_OPTION", str(error)) from error


def _add_verified_version(
    model_directory: Path, options: ImportOptions, report_progress: ReportProgress, target: str
) -> ImportResult:
    verification: dict[str, Any] = {}

    def write_version(staging_directory: Path) -> None:
        # The scratch files are as large as the model, and the system's temporary directory may be in memory.
        with tempfile.TemporaryDirectory(
            prefix=".scratch-", dir=model_directory, ignore_cleanup_errors=True
        ) as scratch_directory:
            arguments = {
                "options": options.model_dump(),
                "version_directory": str(staging_directory.absolute()),
                "scratch_directory": str(Path(scratch_directory).absolute()),
            }
            verification.update(run_in_subprocess(target, arguments, report_progress))

    new_directories = [path for path in (model_directory, *model_directory.parents) if not path.exists()]
    report_progress("Starting")
    try:
        version_directory = add_version(model_directory, write_version)
    except BaseException:
        with suppress(OSError):  # Another import may be using them.
            for directory in new_directories:
                directory.rmdir()
        raise
    shared_config, version_config = model_directory / FILE_NAME, get_config_path(version_directory)
    if shared_config.is_file() and version_config != shared_config:
        verification["notes"].append(
            f"{shared_config} does not apply to this version: {version_config} does."
        )
    return ImportResult(version_directory, **verification)
