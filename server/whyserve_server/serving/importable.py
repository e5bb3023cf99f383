"""Recognizes, by file names alone, the models that `whyserve import` converts to a SavedModel."""

import posixpath
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

_CHECKPOINT = "a Hugging Face checkpoint"
_FILE_KINDS = {".keras": "a Keras file", ".onnx": "an ONNX file"}
_WEIGHTS_FILE = re.compile(r".+\.safetensors|pytorch_model.*\.bin")
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")


@dataclass(frozen=True)
class ImportableModel:
    """`path` is relative to the model root. `kind` is a noun phrase, such as "an ONNX file"."""

    path: str
    kind: str

    @property
    def is_checkpoint(self) -> bool:
        return self.kind == _CHECKPOINT


def recognize_file(path: str) -> ImportableModel | None:
    kind = _FILE_KINDS.get(posixpath.splitext(path)[1].lower())
    return ImportableModel(path, kind) if kind and not posixpath.basename(path).startswith(".") else None


def find_importable_model(
    directory: str, list_children: Callable[[str], list[str]]
) -> ImportableModel | None:
    """Search `directory` and the subdirectories in which the hub's cache, Trainer and Optimum save models."""
    children = list_children(directory)
    if "saved_model.pb" in children:
        return None
    if "config.json" in children and any(map(_WEIGHTS_FILE.fullmatch, children)):
        return ImportableModel(directory, _CHECKPOINT)
    # The shortest name is the unquantized model: model.onnx, not model_int8.onnx.
    for child in sorted(children, key=lambda name: (len(name), name)):
        if model := recognize_file(posixpath.join(directory, child)):
            return model
    steps = sorted(filter(_TRAINER_CHECKPOINT.fullmatch, children), key=lambda name: (len(name), name))
    subdirectories = [*steps[-1:], *({"onnx"} & set(children))]
    if "snapshots" in children:
        revisions = sorted(list_children(posixpath.join(directory, "snapshots")))
        subdirectories += [f"snapshots/{revision}" for revision in revisions]
    models = (
        find_importable_model(posixpath.join(directory, name), list_children) for name in subdirectories
    )
    return next(filter(None, models), None)


def suggest_model_name(path: str) -> str:
    """Return the name of a file without its suffix, of a directory, or of a repository in the hub's cache."""
    if repository := re.search(r"(?:^|/)models--(?:[^/]+--)?([^/]+)", path):
        return repository[1]
    name = posixpath.basename(path.rstrip("/"))
    return posixpath.splitext(name)[0] if recognize_file(name) else name


def format_import_advice(kind: str, source: str, model_directory: str) -> str:
    command = shlex.join(["whyserve", "import", source, "--out", model_directory])
    return f"It is {kind}, and the server runs only SavedModels. Convert it with:\n{command}"
