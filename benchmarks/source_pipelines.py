"""A hub model's predictions by its own library. It runs in a process without TensorFlow."""

from typing import Any

import timm
import torch
import transformers
from PIL import Image

from whyserve_server.importing.process import ReportProgress


def predict_with_source(_: ReportProgress, hub_id: str, task: str, inputs: list[str]) -> list[list[float]]:
    """Return the probabilities in class order. `inputs` is texts or image paths."""
    torch.set_grad_enabled(False)
    if hub_id.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{hub_id}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        images = (transform(Image.open(path).convert("RGB")) for path in inputs)
        return [model(image[None])[0].softmax(0).tolist() for image in images]
    pipeline: Any = transformers.pipeline(task, hub_id, dtype=torch.float32)  # type: ignore[call-overload]
    # The results are sorted by score, and ImageNet has two classes named "crane".
    indices = range(pipeline.model.config.num_labels)
    pipeline.model.config.id2label = {index: str(index) for index in indices}
    options = {"truncation": True} if task == "text-classification" else {}
    return [
        [score["score"] for score in sorted(scores, key=lambda score: int(score["label"]))]
        for scores in pipeline(inputs, top_k=len(indices), **options)
    ]
