"""Hashes the installed code, so that cached results of other code are never served."""

import hashlib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import whyserve
import whyserve_explainers
import whyserve_server

_LIBRARIES = ("numba", "numpy", "pillow", "scikit-learn", "scipy", "tensorflow")


def compute_code_version(packages: Iterable[Path]) -> str:
    """Hash every source file and the library versions. A file list or a version number could go stale."""
    versions = [
        distribution.version for name in _LIBRARIES for distribution in metadata.distributions(name=name)
    ]
    digest = hashlib.sha256(repr(versions).encode())
    for package in packages:
        for path in sorted(package.rglob("[!.]*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# Computed at import, since an upgrade may replace the files while the server runs.
CODE_VERSION = compute_code_version(
    Path(module.__path__[0]) for module in (whyserve, whyserve_explainers, whyserve_server)
)
