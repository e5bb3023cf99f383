"""The PyTorch subprocess: exports both towers to ONNX, and computes their reference embeddings."""

from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from whyserve_server.errors import UnusableModel
from whyserve_server.image.naming.manifest import IMAGE_TOWER, TEXT_TOWER
from whyserve_server.importing.process import ReportProgress
from whyserve_server.importing.sources.hugging_face.pytorch.main import restrict_process

REFERENCE_FILE = "references.npz"
_TEXT_BATCH_SIZE = 16


def export_towers(
    report_progress: ReportProgress, checkpoint_directory: str, output_directory: str, terms: list[str]
) -> dict[str, Any]:
    """Write TOWER.onnx and `REFERENCE_FILE`, and return what reproduces the preprocessing."""
    restrict_process()
    import torch
    import transformers

    from whyserve_server.importing.sources.hugging_face.pytorch.export import convert_errors, export_onnx
    from whyserve_server.importing.sources.hugging_face.pytorch.loading import LOAD_OPTIONS

    with convert_errors("The checkpoint cannot be loaded"):
        model, loading_info = transformers.SiglipModel.from_pretrained(
            checkpoint_directory,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
            **LOAD_OPTIONS,
        )
        processor = transformers.AutoImageProcessor.from_pretrained(checkpoint_directory, **LOAD_OPTIONS)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint_directory, **LOAD_OPTIONS)
    if missing := sorted(loading_info["missing_keys"]):
        raise UnusableModel(
            "UNSUPPORTED_SOURCE", f"The checkpoint lacks {len(missing)} weights, such as `{missing[0]}`."
        )
    side, length = model.config.vision_config.image_size, model.config.text_config.max_position_embeddings
    mean, std = (torch.tensor(values).float() for values in (processor.image_mean, processor.image_std))

    def embed_images(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return model.vision_model(((inputs["inputs"] - mean) / std).permute(0, 3, 1, 2)).pooler_output

    def embed_texts(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return model.text_model(inputs["inputs"]).pooler_output

    # SigLIP was trained on lower-case texts, padded to full length, without an attention mask.
    token_ids = tokenizer(
        [term.lower() for term in terms], padding="max_length", truncation=True, max_length=length
    ).input_ids
    term_embeddings: list[torch.Tensor] = []
    for batch in batched(token_ids, _TEXT_BATCH_SIZE, strict=False):
        report_progress("Embedding the vocabulary", len(term_embeddings), len(terms))
        term_embeddings += embed_texts({"inputs": torch.tensor(batch)})
    images = _create_probe_images(side)
    pixel_values = processor(list(map(Image.fromarray, images)), return_tensors="pt").pixel_values
    np.savez(
        Path(output_directory, REFERENCE_FILE),
        images=images,
        image_embeddings=torch.nn.functional.normalize(model.vision_model(pixel_values).pooler_output),
        token_ids=token_ids,
        term_embeddings=torch.nn.functional.normalize(torch.stack(term_embeddings)),
    )
    for name, tower, embed, example in (
        (IMAGE_TOWER, model.vision_model, embed_images, torch.zeros(2, side, side, 3)),
        (TEXT_TOWER, model.text_model, embed_texts, torch.tensor(token_ids[:2])),
    ):
        report_progress(f"Exporting the {name} tower to ONNX")
        with convert_errors(f"PyTorch cannot export the {name} tower"):
            export_onnx(
                tower, embed, {"inputs": example}, (0,), "embeddings", Path(output_directory, f"{name}.onnx")
            )
    return {
        "side": side,
        "length": length,
        "pad_id": tokenizer.pad_token_id,
        "logit_scale": model.logit_scale.exp().item(),
    }


def _create_probe_images(side: int) -> np.ndarray:
    """Return smooth random colour fields [images, height, width, 3], which also need resizing."""
    grids = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
    return np.stack([np.asarray(Image.fromarray(grid).resize((side * 3 // 2, side + 7))) for grid in grids])
