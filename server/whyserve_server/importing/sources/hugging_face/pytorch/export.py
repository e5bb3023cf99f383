"""Runs a PyTorch classifier on the probes, and exports it to ONNX."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from whyserve_server.errors import ServiceError, UnusableModel
from whyserve_server.importing.process import ReportProgress

_OPSET = 20  # Later ones fuse attention into one op.


@dataclass
class Pipeline(ABC):
    """A classifier with its own preprocessing."""

    model: torch.nn.Module
    classes: list[str]
    is_multi_label: bool
    notes: list[str]

    @abstractmethod
    def preprocess(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def create_example(self) -> tuple[dict[str, torch.Tensor], tuple[int, ...]]:
        """Return inputs to trace, and their dynamic axes. The tracer fixes an axis of size 1."""

    @abstractmethod
    def export_preprocessing(self, output_directory: Path) -> dict[str, Any]:
        """Return what reproduces `preprocess` without PyTorch."""

    def select_rows(self, rows: Sequence[Any]) -> list[Any]:
        """Return the rows that the model accepts."""
        return list(rows)

    def compute_references(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        """Return the model's inputs, with `logits` and `probabilities`."""
        inputs = self.preprocess(rows)
        logits = self.compute_logits(inputs)
        return inputs | {"logits": logits, "probabilities": self.to_probabilities(logits)}

    def compute_logits(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**inputs).logits

    def to_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply the activation that the transformers pipeline does. One logit gives two classes."""
        if logits.shape[1] == 1:
            return torch.cat([-logits, logits], 1).sigmoid()
        return logits.sigmoid() if self.is_multi_label else logits.softmax(1)


type _Forward = Callable[[dict[str, torch.Tensor]], torch.Tensor]


class _ExportedModule(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, forward: _Forward) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self._forward(inputs)


def export_onnx(
    model: torch.nn.Module,
    forward: _Forward,
    example: dict[str, torch.Tensor],
    dynamic_axes: tuple[int, ...],
    output_name: str,
    path: Path,
) -> None:
    """Trace `forward`, which uses the weights of `model`, on `example`."""
    torch.onnx.export(
        _ExportedModule(model, forward).eval(),
        (),
        path,
        kwargs={"inputs": example},
        input_names=list(example),
        output_names=[output_name],
        dynamic_shapes={
            "inputs": {name: dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC) for name in example}
        },
        opset_version=_OPSET,
        external_data=True,
        verbose=False,
    )


def export_pipeline(
    pipeline: Pipeline, batches: list[list[Any]], output_directory: Path, report_progress: ReportProgress
) -> dict[str, Any]:
    """In the result, `batches` has None for a batch of which the model accepts no row."""
    references: list[dict[str, Any] | None] = []
    for index, batch in enumerate(batches):
        report_progress("Running the source model", index, len(batches))
        path, rows = output_directory / f"reference_{index}.npz", pipeline.select_rows(batch)
        references.append({"path": str(path), "rows": rows} if rows else None)
        if rows:
            with convert_errors("The source model fails in PyTorch"):
                tensors = pipeline.compute_references(rows)
            np.savez(path, allow_pickle=False, **{name: tensor.numpy() for name, tensor in tensors.items()})
    report_progress("Exporting to ONNX")
    onnx_path = output_directory / "model.onnx"
    with convert_errors(f"PyTorch cannot export {type(pipeline.model).__name__} with dynamic axes"):
        example, dynamic_axes = pipeline.create_example()
        export_onnx(pipeline.model, pipeline.compute_logits, example, dynamic_axes, "logits", onnx_path)
    return pipeline.export_preprocessing(output_directory) | {
        "onnx_path": str(onnx_path),
        "batches": references,
        "classes": pipeline.classes,
        "is_multi_label": pipeline.is_multi_label,
        "notes": pipeline.notes,
    }


@contextmanager
def convert_errors(summary: str) -> Iterator[None]:
    """Raise any library error as UNSUPPORTED_SOURCE, with the start of its root cause."""
    try:
        yield
    except ServiceError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = " ".join(str(cause).strip().partition("\n\n")[0].split())[:400]
        raise UnusableModel("UNSUPPORTED_SOURCE", f"{summary}. {type(cause).__name__}: {text}") from error
