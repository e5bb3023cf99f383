"""The entry point of the PyTorch subprocess."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from whyserve_server.errors import UnusableModel
from whyserve_server.importing.process import ReportProgress


def export_checkpoint(
    report_progress: ReportProgress,
    kind: str,
    checkpoint_directory: str,
    output_directory: str,
    batches: list[list[Any]],
    options: dict[str, Any],
) -> dict[str, Any]:
    """Write the ONNX graph and an .npz file of references for each batch. Return their paths and metadata."""
    restrict_process()
    from whyserve_server.importing.sources.hugging_face.pytorch import export, images, texts

    loaders: dict[str, Callable[..., export.Pipeline]] = {
        "text": texts.load_text_pipeline,
        "image": images.load_image_pipeline,
        "timm": images.load_timm_pipeline,
    }
    with export.convert_errors("The checkpoint cannot be loaded"):
        pipeline = loaders[kind](Path(checkpoint_directory), **options)
    return export.export_pipeline(pipeline, batches, Path(output_directory), report_progress)


def restrict_process() -> None:
    """Disable downloads, hub kernels, unpickling and TensorFlow, whatever the checkpoint's files ask for."""
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", CUDA_VISIBLE_DEVICES="")
    sys.modules.update(dict.fromkeys(("kernels", "peft", "tensorflow")))  # type: ignore[arg-type]
    import torch

    torch.load = _refuse_pickle
    torch.set_grad_enabled(False)


def _refuse_pickle(*_args: Any, **_options: Any) -> NoReturn:
    raise UnusableModel("UNSAFE_SOURCE", "The checkpoint refers to pickled weights, which can run code.")
