"""The part of an import that needs TensorFlow, and so runs in its own process."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from whyserve_server.importing.options import ImportOptions
from whyserve_server.importing.process import ReportProgress
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

RECORD_NAME = "whyserve_import.json"
_RECORD_FORMAT = 1


def convert_and_verify(
    report_progress: ReportProgress, options: dict[str, Any], version_directory: str, scratch_directory: str
) -> dict[str, Any]:
    """Write and verify the version, and return the fields of `Verification`."""
    with import_tensorflow_quietly():
        from whyserve_server.importing.sources.base import ImportContext
        from whyserve_server.importing.sources.table import select_source
        from whyserve_server.importing.verification import verify_version
        from whyserve_server.importing.version_files import write_extra_file

    context = ImportContext(
        ImportOptions(**options), Path(version_directory), Path(scratch_directory), report_progress
    )
    conversion = select_source(context.options).convert(context)
    verification = verify_version(context, conversion)
    verification.notes[:0] = conversion.notes
    record = {
        "format": _RECORD_FORMAT,
        "source": context.options.source,
        **conversion.provenance,
        "verification": asdict(verification),
    }
    write_extra_file(context.version_directory, RECORD_NAME, json.dumps(record, indent=1) + "\n")
    return asdict(verification)
