"""Downloads and validates a checkpoint's files, before any framework reads them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from whyserve_server.errors import InvalidInput, NotFound, UnusableModel
from whyserve_server.importing.process import ReportProgress

_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_METADATA_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken")
_CLASSIFIER_ARCHITECTURE = re.compile(r"\w+For(Sequence|Image)Classification\w*")
_MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Checkpoint:
    """`config` is the content of config.json. `revision` is the hub's commit, or "" for a directory."""

    directory: Path
    config: dict[str, Any]
    kind: str
    revision: str


def fetch_checkpoint(
    source: str,
    revision: str | None,
    report_progress: ReportProgress,
    detect_kind: Callable[[dict[str, Any], str], str] | None = None,
) -> Checkpoint:
    """Open a directory or download a hub id. Weights are downloaded only once config.json is accepted.

    `detect_kind(config, source)` returns the kind or raises. The default accepts classifiers.
    """
    is_local = Path(source).is_dir()
    if is_local and revision:
        raise InvalidInput("BAD_OPTION", f"--revision applies to a hub id, but `{source}` is a directory.")
    directory = Path(source).absolute() if is_local else _download_metadata(source, revision, report_progress)
    config = _read_config(directory, source)
    checkpoint = Checkpoint(
        directory, config, (detect_kind or _detect_kind)(config, source), "" if is_local else directory.name
    )
    for name in _list_weight_files(checkpoint):
        if not is_local:
            _download_weights(source, checkpoint.revision, name, report_progress)
        if not (directory / name).is_file():
            raise _create_missing_weights_error(source, name)
    return checkpoint


def read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dict if `path` does not exist."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UnusableModel("UNSUPPORTED_SOURCE", f"{path.name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UnusableModel("UNSUPPORTED_SOURCE", f"{path.name} must hold a JSON object.")
    return content


def _read_config(directory: Path, source: str) -> dict[str, Any]:
    # transformers would load the adapter's base model, by a name that the adapter's author chose.
    if (directory / "adapter_config.json").exists():
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"`{source}` is a PEFT adapter. Merge it into its base model with "
            "`model.merge_and_unload().save_pretrained(NEW_DIRECTORY)`, save the tokenizer or image "
            "processor there too, and import that directory.",
        )
    if config := read_json_object(directory / "config.json"):
        return config
    if any(directory.glob("saved_model.pb")) or any(directory.glob("*/saved_model.pb")):
        advice = (
            "It is a SavedModel, which needs no import: serve it as ROOT/NAME/1. If Keras exported it from "
            "the JAX backend, call `model.save('model.keras')` and import that file."
        )
    elif nested := sorted(directory.glob("*/config.json")):
        advice = f"Pass one of its checkpoints, such as `{Path(source, nested[-1].parent.name)}`."
    else:
        advice = "Pass the directory that `save_pretrained` wrote, or an .onnx or .keras file."
    raise UnusableModel("UNSUPPORTED_SOURCE", f"`{source}` has no config.json. {advice}")


def _detect_kind(config: dict[str, Any], source: str) -> Literal["text", "image", "timm"]:
    if "architecture" in config and "model_type" not in config:
        return "timm"
    if any("Classification" in name for name in config.get("auto_map") or {}):
        raise UnusableModel(
            "UNSAFE_SOURCE",
            f"`{source}` defines its classifier in its own Python code (`auto_map` in config.json), which "
            "whyserve never runs. If you trust the code, export the model with `torch.onnx.export` and "
            "import that file. If transformers has the same architecture, remove `auto_map` from a copy.",
        )
    if not (architectures := config.get("architectures")):
        raise UnusableModel(
            "NOT_A_CLASSIFIER",
            f"The config.json of `{source}` has no `architectures`, so it does not identify a classifier. "
            "Load it with its transformers class, and import what `save_pretrained` writes.",
        )
    if not (match := _CLASSIFIER_ARCHITECTURE.fullmatch(str(architectures[0]))):
        raise UnusableModel(
            "NOT_A_CLASSIFIER",
            f"`{source}` is a {architectures[0]}, which has no head that classifies a whole text or image. "
            "Import a fine-tuned ...ForSequenceClassification or ...ForImageClassification checkpoint.",
        )
    if config.get("problem_type") == "regression":
        raise UnusableModel(
            "NOT_A_CLASSIFIER",
            f'`{source}` is a regression model: config.json has problem_type "regression".',
        )
    if config.get("quantization_config"):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"`{source}` is quantized (`quantization_config` in config.json). Import its float checkpoint.",
        )
    return "text" if match[1] == "Sequence" else "image"


def _list_weight_files(checkpoint: Checkpoint) -> list[str]:
    directory, names = checkpoint.directory, [_WEIGHTS]
    if checkpoint.kind != "timm" and not (directory / _WEIGHTS).is_file():
        weight_map = read_json_object(directory / _WEIGHT_INDEX).get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if weight_map else names
    if explicit_name := checkpoint.config.get("transformers_weights"):
        names = [str(explicit_name)]
    for name in names:
        if not name.endswith(".safetensors") or Path(name).name != name:
            raise UnusableModel(
                "UNSAFE_SOURCE", f"Weights must be .safetensors files beside config.json; got {name!r}."
            )
    return names


def _create_missing_weights_error(source: str, name: str) -> UnusableModel:
    if name != _WEIGHTS:
        return UnusableModel("UNSUPPORTED_SOURCE", f"`{source}` lacks the weight file {name}.")
    return UnusableModel(
        "UNSAFE_SOURCE",
        f"`{source}` has no {_WEIGHTS}. Pickled weights, such as pytorch_model.bin, can run code, so "
        "whyserve never loads them. If you trust them, load the model yourself, call "
        "`save_pretrained(DIRECTORY)` on it and on its tokenizer or image processor, and import that "
        "directory. For timm, call `timm.models.save_for_hf(model, DIRECTORY, safe_serialization=True)`.",
    )


def _download_metadata(source: str, revision: str | None, report_progress: ReportProgress) -> Path:
    from huggingface_hub import snapshot_download

    report_progress("Reading the hub")
    with _convert_hub_errors(source):
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=list(_METADATA_PATTERNS), ignore_patterns="*/*"
            )
        )


def _download_weights(source: str, commit: str, name: str, report_progress: ReportProgress) -> None:
    """Download `name` beside the metadata, unless it is cached or the repository has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from tqdm import tqdm

    class DownloadProgress(tqdm):
        def display(self, *_args: Any, **_options: Any) -> None:
            report_progress(
                f"Downloading {name}", int(self.n // _MEGABYTE), int((self.total or 0) // _MEGABYTE)
            )

    with _convert_hub_errors(source):
        try:
            hf_hub_download(source, name, revision=commit, tqdm_class=DownloadProgress)
        except RemoteEntryNotFoundError:
            return


@contextmanager
def _convert_hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises OS, value and HTTP library errors.
        cause = " ".join(str(error).split())[:300]
        raise NotFound(
            "SOURCE_NOT_FOUND",
            f"`{source}` is not a directory, and cannot be downloaded from the Hugging Face hub. A private "
            f"or gated model needs HF_TOKEN. {type(error).__name__}: {cause}",
        ) from error
