"""Imports a checkpoint: PyTorch exports it to ONNX in a subprocess, and that graph is converted."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from whyserve_server.classifier.transformers_files import TransformersFiles
from whyserve_server.errors import InvalidInput
from whyserve_server.importing.image_fit import fit_processor, write_calibration_files
from whyserve_server.importing.probes import (
    MAX_RUN_LENGTH,
    check_data_kind,
    create_image_probes,
    create_text_probes,
)
from whyserve_server.importing.process import run_in_subprocess
from whyserve_server.importing.sources.base import Conversion, ImportContext, ReferenceBatch, Source
from whyserve_server.importing.sources.hugging_face.checkpoint import (
    Checkpoint,
    fetch_checkpoint,
    read_json_object,
)
from whyserve_server.importing.version_files import save_graph, write_config, write_extra_file

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.onnx)(?<!\.keras)", re.ASCII)
_DEFAULT_MAX_LENGTH = 512
_ROLES = {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "segments"}


class HuggingFaceSource(Source):
    description = "a Hugging Face id or directory"
    required_modules = ("huggingface_hub", "onnx", "onnxscript", "timm", "torch", "transformers")
    option_names = ("revision", "max_length")

    def matches(self, source: str) -> bool:
        return os.path.isdir(source) or bool(not os.path.exists(source) and _HUB_ID.fullmatch(source))

    def convert(self, context: ImportContext) -> Conversion:
        from whyserve_server.importing.onnx_graph import convert_onnx

        options = context.options
        checkpoint = fetch_checkpoint(options.source, options.revision, context.report_progress)
        check_data_kind(options, takes_texts=checkpoint.kind == "text")
        export_model = _export_text_model if checkpoint.kind == "text" else _export_image_model
        export, batches, config_sections = export_model(checkpoint, context)
        write_config(context.version_directory, _create_score_keys(export) | config_sections)
        context.report_progress("Converting to TensorFlow")
        save_graph(convert_onnx(Path(export["onnx_path"])), context.version_directory)
        return Conversion(
            batches, export["notes"], {"revision": checkpoint.revision} if checkpoint.revision else {}
        )


type _Export = tuple[dict[str, Any], list[ReferenceBatch], dict[str, Any]]
"""The result of the PyTorch process, its reference batches, and the sections of whyserve.toml."""


def _export_text_model(checkpoint: Checkpoint, context: ImportContext) -> _Export:
    options = context.options
    settings = checkpoint.config | read_json_object(checkpoint.directory / "tokenizer_config.json")
    model_limit = TransformersFiles(
        {key: value for key, value in settings.items() if value is not None}, None
    ).length
    if model_limit and (options.max_length or 0) > model_limit:
        raise InvalidInput(
            "BAD_OPTION", f"--max-length must be at most the model's {model_limit}; got {options.max_length}."
        )
    max_length = options.max_length or model_limit or _DEFAULT_MAX_LENGTH
    probes = create_text_probes(max_length, options.texts, with_pairs=True)
    export = _run_export(
        checkpoint,
        context,
        [probe.texts for probe in probes],
        max_length=max_length,
        max_run_length=MAX_RUN_LENGTH,
    )
    if not (model_limit or options.max_length):
        export["notes"].append(
            f"The checkpoint states no maximum length, so texts are truncated to {max_length} tokens. "
            "--max-length changes that."
        )
    write_extra_file(context.version_directory, "tokenizer.json", export["tokenizer"])
    write_extra_file(
        context.version_directory, "tokenizer_config.json", json.dumps(export["tokenizer_config"], indent=1)
    )
    batches = [
        _read_batch(
            probe.description,
            batch,
            texts=[text if isinstance(text, str) else tuple(text) for text in batch["rows"]],
        )
        for probe, batch in zip(probes, export["batches"], strict=True)
        if batch
    ]
    return export, batches, {"inputs": {alias: _ROLES[alias] for alias in batches[0].tensors}}


def _export_image_model(checkpoint: Checkpoint, context: ImportContext) -> _Export:
    if context.options.max_length:
        raise InvalidInput("BAD_OPTION", "--max-length applies to text models, but this one takes images.")
    probes = create_image_probes(context.scratch_directory, context.options.image_paths)
    calibration_paths = write_calibration_files(context.scratch_directory)
    export = _run_export(
        checkpoint,
        context,
        [list(map(str, probe.image_paths)) for probe in probes],
        calibration_paths=list(map(str, calibration_paths)),
    )
    batches = [
        _read_batch(probe.description, batch, image_paths=probe.image_paths)
        for probe, batch in zip(probes, export["batches"], strict=True)
    ]
    context.report_progress("Measuring the image preprocessing")
    value_keys, geometry = fit_processor(calibration_paths, np.load(export["calibration_path"]))
    write_extra_file(
        context.version_directory, "preprocessor_config.json", json.dumps(geometry.to_settings(), indent=1)
    )
    return export, batches, {"image": value_keys | {"exif_turn": export["applies_exif"]}}


def _run_export(checkpoint: Checkpoint, context: ImportContext, batches: list[Any], **options: Any) -> Any:
    context.report_progress("Loading the checkpoint")
    arguments = {
        "kind": checkpoint.kind,
        "checkpoint_directory": str(checkpoint.directory),
        "output_directory": str(context.scratch_directory),
        "batches": batches,
        "options": options,
    }
    target = "whyserve_server.importing.sources.hugging_face.pytorch.main:export_checkpoint"
    return run_in_subprocess(target, arguments, context.report_progress)


def _read_batch(description: str, batch: dict[str, Any], **raw_inputs: Any) -> ReferenceBatch:
    with np.load(batch["path"]) as file:
        tensors = dict(file)
    outputs = {"logits": tensors.pop("logits")} if "logits" in tensors else {}
    probabilities = tensors.pop("probabilities", None)
    return ReferenceBatch(description, tensors, outputs, probabilities=probabilities, **raw_inputs)


def _create_score_keys(export: dict[str, Any]) -> dict[str, Any]:
    classes = export["classes"]
    return {
        "classes": [f"not {classes[0]}", classes[0]] if len(classes) == 1 else classes,
        "scores": "sigmoid" if export["is_multi_label"] else "logits",
    }
