"""Private TensorFlow APIs are confined to one module."""

import re
from pathlib import Path

import whyserve_server

PRIVATE_USE = re.compile(
    r"(from|import) (tensorflow\.|tensorflow import |keras\.src\b)"
    r"|\btf\.[\w.]*\b_\w"
    r"|\b\w*(graph|session|loader|op|tensor)\._[a-z]"
)


def test_only_tf_internals_uses_private_tensorflow_apis():
    root = Path(whyserve_server.__file__).parent
    matches = [path for path in root.rglob("*.py") if PRIVATE_USE.search(path.read_text("utf-8"))]
    assert matches == [root / "graph/tf_internals.py"]
