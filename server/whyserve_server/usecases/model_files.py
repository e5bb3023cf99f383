"""The files of a model that a job writes: its assets, configuration and provenance record."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format
from google.protobuf.message import Message

from whyserve.model_directory import hash_file
from whyserve.v1 import prune_pb2
from whyserve_server.classifier.config import FILE_NAME
from whyserve_server.classifier.model import Classifier
from whyserve_server.classifier.transformers_files import find_transformers_files
from whyserve_server.jobs.context import JobContext

RECORD_FORMAT = 1
_EXTRAS = Path("assets.extra")
_ASSETS = ("assets", _EXTRAS)


def copy_assets(model: Classifier, version_directory: Path) -> None:
    """Copy assets, config and tokenizer into `version_directory`, so that it is self-contained."""
    assert model.servable and model.config_file
    source, text = model.servable.directory, model.config.text
    files = {path.relative_to(source): path for name in _ASSETS for path in (source / name).rglob("*")}
    files[_EXTRAS / FILE_NAME] = model.config_file
    named = {name: Path(name) for name in (text.tokenizer, text.vocabulary) if name}
    moved = {name: path.name for name, path in named.items() if path.is_absolute() or ".." in path.parts}
    files |= {_EXTRAS / moved.get(name, name): model.config_file.parent / name for name in named}
    for name, path in find_transformers_files(model.config_file, model.config, source).items():
        if path not in files.values() or not named:
            files[Path(name)] = path
    # File by file, as copytree would copy the permissions of a read-only model root.
    for target, path in files.items():
        if path.is_file():
            (version_directory / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, version_directory / target)
    for old, new in moved.items():
        config = version_directory / _EXTRAS / FILE_NAME
        config.write_bytes(config.read_bytes().replace(old.encode(), new.encode()))


def measure_model_bytes(version_directory: Path) -> int:
    """Return the size of the graph and the weights."""
    return sum(
        path.stat().st_size
        for path in (version_directory / "saved_model.pb", *version_directory.glob("variables/*"))
    )


def write_record(model: Classifier, options: Message, result: Message, path: Path) -> None:
    """The record of an earlier job of the same kind is nested under the key `earlier`."""
    record = {
        "format": RECORD_FORMAT,
        "source": {"name": model.name, "version": model.version, "fingerprint": model.fingerprint},
        "options": json_format.MessageToDict(options, preserving_proto_field_name=True),
        "result": json_format.MessageToDict(
            result, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        ),
    }
    if path.exists():
        with suppress(ValueError):
            record["earlier"] = json.loads(path.read_bytes())
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def attach_files(job: JobContext, version_directory: Path) -> list[prune_pb2.ModelFile]:
    """Store the files with the job's result, by their SHA-256, and return their list."""
    files = []
    for path in sorted(filter(Path.is_file, version_directory.rglob("*"))):
        digest = hash_file(path)
        files.append(prune_pb2.ModelFile(path=path.relative_to(version_directory).as_posix(), sha256=digest))
        job.attachments[digest] = path
    return files
