"""Writes a version of the naming model, and verifies it against PyTorch. It runs in its own process."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

from whyserve.model_directory import hash_file
from whyserve_explainers.findings.names.vocabulary import build_vocabulary
from whyserve_server.errors import UnusableModel
from whyserve_server.image.naming.manifest import (
    IMAGE_TOWER,
    MANIFEST_FILE,
    TERMS_FILE,
    TEXT_TOWER,
    TOKENIZER_FILE,
    Manifest,
)
from whyserve_server.importing.naming.export import REFERENCE_FILE
from whyserve_server.importing.options import ImportOptions
from whyserve_server.importing.process import ReportProgress, run_in_subprocess
from whyserve_server.importing.sources.hugging_face.checkpoint import Checkpoint, fetch_checkpoint
from whyserve_server.runtime.tensorflow_import import import_tensorflow_quietly

_VERIFIED_TERM_COUNT = 8
_MAX_LOGIT_DIFFERENCE = 0.1  # Resizing differs by a grey level. Terms that matter differ by several logits.


def convert_and_verify(
    report_progress: ReportProgress, options: dict[str, Any], version_directory: str, scratch_directory: str
) -> dict[str, Any]:
    """Return the fields of `ImportResult`, except for its path."""
    with import_tensorflow_quietly():
        from whyserve_server.importing.sources.hugging_face.source import HuggingFaceSource
        from whyserve_server.importing.sources.table import select_source
        from whyserve_server.importing.version_files import save_graph

    if not isinstance(select_source(ImportOptions(**options)), HuggingFaceSource):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f"A naming model must be {HuggingFaceSource.description}; got `{options['source']}`.",
        )
    from whyserve_server.importing.onnx_graph import convert_onnx

    directory, terms = Path(version_directory), list(build_vocabulary().terms)
    checkpoint = fetch_checkpoint(options["source"], options["revision"], report_progress, _require_siglip)
    if not (checkpoint.directory / TOKENIZER_FILE).is_file():
        raise UnusableModel("UNSUPPORTED_SOURCE", f"`{options['source']}` has no {TOKENIZER_FILE}.")
    report_progress("Loading the checkpoint")
    export = run_in_subprocess(
        "whyserve_server.importing.naming.export:export_towers",
        {
            "checkpoint_directory": str(checkpoint.directory),
            "output_directory": scratch_directory,
            "terms": terms,
        },
        report_progress,
    )
    for name in (IMAGE_TOWER, TEXT_TOWER):
        report_progress(f"Converting the {name} tower to TensorFlow")
        save_graph(convert_onnx(Path(scratch_directory, f"{name}.onnx")), directory / name)
    _write_tokenizer(checkpoint, directory, export["length"], export["pad_id"])
    manifest = Manifest(
        source=options["source"] if checkpoint.revision else checkpoint.directory.resolve().name,
        fingerprint=_compute_fingerprint(checkpoint),
        image_height=export["side"],
        image_width=export["side"],
        logit_scale=export["logit_scale"],
    )
    (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1) + "\n")
    with np.load(Path(scratch_directory, REFERENCE_FILE)) as file:
        references = dict(file)
    np.savez(directory / TERMS_FILE, terms=terms, embeddings=references["term_embeddings"])
    report_progress("Verifying")
    return {
        "input_count": len(references["images"]) + _VERIFIED_TERM_COUNT,
        "max_logit_difference": _verify_version(directory, manifest, terms, references),
        "max_probability_difference": None,
        "notes": [],
    }


def _require_siglip(config: dict[str, Any], source: str) -> str:
    if config.get("model_type") != "siglip":
        raise UnusableModel(
            "UNSUPPORTED_SOURCE",
            f'A naming model must have model_type "siglip"; `{source}` has {config.get("model_type")!r}.',
        )
    return "siglip"


def _write_tokenizer(checkpoint: Checkpoint, directory: Path, length: int, pad_id: int) -> None:
    tokenizer = Tokenizer.from_file(str(checkpoint.directory / TOKENIZER_FILE))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
    )
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))
    tokenizer.save(str(directory / TOKENIZER_FILE))


def _compute_fingerprint(checkpoint: Checkpoint) -> str:
    paths = sorted(
        path for path in checkpoint.directory.iterdir() if path.suffix in (".json", ".safetensors")
    )
    return hashlib.sha256("".join(map(hash_file, paths)).encode()).hexdigest()[:16]


def _verify_version(
    directory: Path, manifest: Manifest, terms: list[str], references: dict[str, np.ndarray]
) -> float:
    """Return the largest difference from PyTorch's image-term logits, by the code that an audit runs."""
    from whyserve_server.image.naming.model import NamingModel

    model = NamingModel(directory, manifest)
    token_ids = model.tokenize_terms(terms)
    if len(different := np.flatnonzero((token_ids != references["token_ids"]).any(axis=1))):
        raise UnusableModel(
            "IMPORT_MISMATCH",
            f"{TOKENIZER_FILE} and transformers tokenize {terms[different[0]]!r} differently.",
        )
    term_embeddings = references["term_embeddings"].copy()
    term_embeddings[:_VERIFIED_TERM_COUNT] = model.run_tower(TEXT_TOWER, token_ids[:_VERIFIED_TERM_COUNT])
    logits = model.compute_logits(model.embed_images(references["images"] / 255), term_embeddings)
    expected = model.compute_logits(references["image_embeddings"], references["term_embeddings"])
    if not (difference := float(np.abs(logits - expected).max())) <= _MAX_LOGIT_DIFFERENCE:
        raise UnusableModel(
            "IMPORT_MISMATCH",
            f"The converted towers' logits differ from the source's by {difference:.2g}; the maximum is "
            f"{_MAX_LOGIT_DIFFERENCE}. Nothing was written.",
        )
    return difference
